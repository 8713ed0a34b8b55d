"""Tetrad's text format, which is also what a causal-learn graph prints as."""

import re

from pyro_causalnf.errors import unknown
from pyro_causalnf.graph.drawing import Drawing

__all__ = ["parse_tetrad"]

# Tetrad may add an edge's properties and its bootstrap frequencies.
_EDGE = re.compile(r"\d+\.\s+(.+?)\s+([-<o]-[->o])\s+(.+?)(?:\s+(?:dd|nl|pd|pl|\[.*))*")


def parse_tetrad(text: str) -> Drawing:
    """Read the sections `Graph Nodes:` and `Graph Edges:`. A node in parentheses is latent."""
    drawing, section = Drawing(), ""
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if re.fullmatch(r"Graph[\w ]*:|.*[Tt]riples.*:", line):
            section = line
        elif line and section == "Graph Nodes:":
            for name in filter(None, map(str.strip, line.split(";" if ";" in line else ","))):
                is_latent = name.startswith("(") and name.endswith(")")
                drawing.nodes[name[1:-1] if is_latent else name] = {"latent": is_latent}
        elif line and section == "Graph Edges:":
            if not (edge := _EDGE.fullmatch(line)):
                raise ValueError(f"Syntax error on line {number}: an edge in Tetrad's format looks like `1. a --> b`.")
            if strangers := [name for name in edge.group(1, 3) if name not in drawing.nodes]:
                raise ValueError(f"On line {number}: {unknown('node', strangers[0], drawing.nodes)}")
            drawing.connect(edge[1], edge[3], edge[2], {}, number)
    return drawing
