"""GraphML. networkx's reader drops yEd's arrowheads and refuses Gephi's mix of directed and undirected edges."""

from typing import Any
from xml.etree import ElementTree

from pyro_causalnf.graph.drawing import Drawing

__all__ = ["parse_graphml"]


def parse_graphml(text: str) -> Drawing:
    """Read GraphML."""
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise ValueError(f"Syntax error in the GraphML: {error}.") from None
    if len(root.findall("{*}graph")) != 1 or root.find(".//{*}hyperedge") is not None:
        raise ValueError("The GraphML must hold one graph, with no hyperedges.")
    keys = root.findall("{*}key")
    names = {key.get("id"): key.get("attr.name", key.get("id")) for key in keys}

    def attributes(element: ElementTree.Element, kind: str) -> dict[Any, Any]:
        own_keys = (key for key in keys if key.get("for", "all") in (kind, "all"))
        defaults = {names[key.get("id")]: key.findtext("{*}default", "") for key in own_keys}
        data = element.findall("{*}data")
        return defaults | {names.get(item.get("key"), item.get("key")): item.text or "" for item in data}

    drawing, groups = Drawing(), set()
    for graph in root.iterfind(".//{*}graph"):
        for node in graph.iterfind("{*}node"):
            drawing.nodes[node.get("id")] = found = attributes(node, "node")
            if drawn := "".join(label.text or "" for label in node.findall("{*}data//{*}NodeLabel")[:1]).strip():
                found["label"] = drawn
            if node.find("{*}graph") is not None:
                groups.add(node.get("id"))
        for edge in graph.iterfind("{*}edge"):
            found = attributes(edge, "edge") | edge.attrib
            if (ends := edge.find(".//{*}Arrows")) is not None:
                found["graphics"] = {f"{end}Arrow": ends.get(end, "none") for end in ("source", "target")}
            elif any("yworks.com" in part.tag for part in edge.iter()):
                raise ValueError("Cannot read the arrowheads of this yFiles GraphML. Save it from yEd for the desktop.")
            arrow = "--" if graph.get("edgedefault", "undirected") == "undirected" else "->"
            drawing.connect(edge.get("source"), edge.get("target"), arrow, found)
    drawing.name_by_labels(groups)
    return drawing
