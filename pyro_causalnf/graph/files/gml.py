"""GML, through networkx."""

import re

import networkx as nx

from pyro_causalnf.graph.files.drawing import Drawing

__all__ = ["is_gml", "parse_gml"]

# Comments and entries such as `Creator "yEd"` may come before `graph [`.
_OPENING = re.compile(r'(?:\s++|#.*+|\w++\s++(?:"[^"]*+"|[\d.]++))*+graph\s*+\[')


def is_gml(text: str) -> bool:
    """Tell GML from DOT and dagitty by how it opens."""
    return _OPENING.match(text) is not None


def parse_gml(text: str) -> Drawing:
    """Read GML. A node is named by its `label`, or else its `name`, or else its `id`."""
    try:
        graph = nx.parse_gml(text, label=None)
    except nx.NetworkXError as error:
        message = re.sub(r"at \((\d+), (\d+)\)", r"on line \1, column \2", str(error))
        raise ValueError(f"Cannot read the GML: {message}.") from None
    except (AttributeError, IndexError, RecursionError, TypeError) as error:
        # networkx lets these through when the tokens are valid but the structure is not.
        raise ValueError('Cannot read the GML: write each node as `node [ id 0 label "age" ]`.') from error
    drawing = Drawing()
    names = {}
    for identifier, attributes in graph.nodes(data=True):
        name = names[identifier] = str(attributes.get("label", attributes.get("name", identifier)))
        if name in drawing.nodes:
            raise ValueError(f"Two nodes in the GML are named {name!r}. Give each its own label.")
        drawing.nodes[name] = attributes
    for source, target in graph.edges():
        drawing.connect(names[source], names[target], into_left=False, into_right=graph.is_directed())
    return drawing
