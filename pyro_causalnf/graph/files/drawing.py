"""What a graph file holds, whatever its format, and what its marks mean."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pyro_causalnf.graph.causal_graph import CausalGraph, Cycles
from pyro_causalnf.graph.declaration import check_size

__all__ = ["Drawing"]

# dagitty's marks, with their short forms.
_MARKS = {
    "unobserved": ("latent", "unobserved", "l", "u"),
    "selected": ("selected", "s"),
    "treatments": ("exposure", "e"),
}


@dataclass
class Drawing:
    """Nodes with their attributes, and lines with or without an arrowhead at each end."""

    nodes: dict[str, dict[str, Any]] = field(default_factory=dict)
    lines: list[tuple[str, str, bool, bool]] = field(default_factory=list)

    def connect(self, left: str, right: str, *, into_left: bool, into_right: bool) -> None:
        self.lines.append((left, right, into_left, into_right))
        check_size(len(self.nodes), len(self.lines))

    def to_graph(self, cycles: Cycles) -> CausalGraph:
        parts: dict[str, Any] = {"edges": [], "undirected": [], "bidirected": []}
        for left, right, into_left, into_right in self.lines:
            if into_left == into_right:
                parts["bidirected" if into_left else "undirected"].append((left, right))
            else:
                parts["edges"].append((left, right) if into_right else (right, left))
        for role, marks in _MARKS.items():
            parts[role] = [node for node, found in self.nodes.items() if any(_is_on(found, mark) for mark in marks)]
        # DoWhy writes observed="no".
        parts["unobserved"] += [node for node, found in self.nodes.items() if not _is_on(found, "observed", True)]
        return CausalGraph(nodes=self.nodes, cycles=cycles, **parts)


def _is_on(attributes: Mapping[str, Any], mark: str, default: bool = False) -> bool:
    return str(attributes.get(mark, default)).lower() in ("true", "yes", "1")
