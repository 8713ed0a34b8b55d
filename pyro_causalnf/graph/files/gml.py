"""GML. networkx's reader refuses yEd's parallel edges, and loses the ends of an arrow in an undirected graph."""

from functools import cache
from typing import Any

from lark import Lark, Tree
from networkx.readwrite.gml import unescape

from pyro_causalnf.graph.drawing import Drawing

__all__ = ["parse_gml"]

_GRAMMAR = r"""
start: entry*
entry: WORD (WORD | QUOTED | "[" start "]")
WORD: /[\w.+-]+/
QUOTED: /"[^"]*"/
%ignore /\s+|#.*/
"""


def parse_gml(text: str) -> Drawing:
    """Read GML."""
    file = _entries(_parser().parse(text))
    graph, *others = (_entries(value) for name, value in file if name == "graph")
    if others:
        raise ValueError("The GML holds several graphs. Keep one.")
    settings = dict(file + graph)
    drawing = Drawing(is_from_yed="hierarchic" in settings or str(settings.get("Creator")).startswith(("yF", "yEd")))
    arrow = "--" if str(settings.get("directed", "0")).lower() in ("0", "false") else "->"
    for kind, section in graph:
        if kind == "node":
            node = _section(section, "id")
            if node["id"] in drawing.nodes:
                raise ValueError(f"Two nodes have the id {node['id']}. Give each its own.")
            drawing.nodes[node["id"]] = {"label": dict(_entries(node.get("LabelGraphics"))).get("text", "")} | node
        elif kind == "edge":
            edge = _section(section, "source", "target")
            edge["graphics"] = dict(_entries(edge.get("graphics")))
            drawing.connect(edge["source"], edge["target"], arrow, edge)
    drawing.name_by_labels(groups={key for key, node in drawing.nodes.items() if node.get("isGroup") == "1"})
    return drawing


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr")


def _entries(section: Any) -> list[tuple[str, Any]]:
    pairs = (entry.children for entry in getattr(section, "children", ()))
    return [(str(name), value if isinstance(value, Tree) else unescape(value.strip('"'))) for name, value in pairs]


def _section(section: Any, *required: str) -> dict[str, Any]:
    found = dict(_entries(section))
    if not all(isinstance(found.get(name), str) for name in required):
        raise ValueError('Write a GML node as `node [ id 0 label "age" ]` and an edge as `edge [ source 0 target 1 ]`.')
    return found
