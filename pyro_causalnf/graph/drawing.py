"""What the marks on nodes and edges mean. Every file format and every library's graph is read through this module."""

import re
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from pyro_causalnf.errors import listing
from pyro_causalnf.graph.declaration import Node, check_size

__all__ = ["ARROWS", "NOT_DIRECT", "Attributes", "Drawing", "from_endpoints"]

Attributes: TypeAlias = Mapping[Any, Any]

# Directions go by Graphviz's names for them.
ARROWS = {"->": "forward", "-->": "forward", "<-": "back", "<--": "back", "<->": "both", "--": "none", "---": "none"}
NOT_DIRECT = "The arrows of a {} do not mean direct causes. State a DAG, with <-> for hidden causes."
_UNCLEAR = (
    "{} is marked {!r}, whose causal meaning is unclear. Use one arrowhead for a cause, two (dir=both) for a hidden "
    "common cause, or none (dir=none) for an unknown direction."
)

_DIRECTIONS = {(False, True): "forward", (True, False): "back", (True, True): "both", (False, False): "none"}
_EDGE_KINDS = ARROWS | {"bidirected": "both", "undirected": "none"}
_VAGUE_EDGE_KINDS = {"bidirectional", "confounded", "confounding", "latent", "mutual", "unobserved"}
_ROLES = {
    "unobserved": {"hidden", "latent", "latents", "unmeasured", "unobserved"},
    "selected": {"selected"},
    "treatments": {"exposure", "exposures"},
}
_NEGATIONS = {"observed": "unobserved", "measured": "unmeasured", "directed": "undirected"}
_TRUTH = dict.fromkeys(["true", "yes", "1", "1.0"], True) | dict.fromkeys(["false", "no", "0", "0.0"], False)
_ARROWHEAD = re.compile("normal|vee|open|empty|standard|delta|short|plain|concave|convex")  # Graphviz's, then yEd's
_CIRCLE_SHAPE = re.compile("dot|circle")
_CIRCLE_ARROW = re.compile("[o@*∘○◦]-*[->o@*∘○◦]|[<-]-*[o@*∘○◦]|circle")
# causal-learn's codes for a tail, an arrowhead and a circle. 4 and 5 add a bidirected edge to a tail or an arrowhead.
_ENDPOINTS = {-1: ["none"], 1: ["normal"], 2: ["circle"], 4: ["none", "normal"], 5: ["normal", "normal"]}


@dataclass
class Drawing:
    """Nodes and edges with their attributes, as a file or another library's graph holds them."""

    nodes: dict[Node, dict[Any, Any]] = field(default_factory=dict)
    edges: list[tuple[Node, Node, str, Attributes, str]] = field(default_factory=list)
    is_from_yed: bool = False

    def connect(self, source: Node, target: Node, arrow: str, attributes: Attributes, line: int | None = None) -> None:
        """Add an edge that runs as `arrow` does, unless its attributes say otherwise."""
        self.edges.append((source, target, arrow, attributes, f" on line {line}" if line else ""))
        check_size(len(self.nodes), len(self.edges))

    def name_by_labels(self, groups: Collection[Node] = ()) -> None:
        """Name each node by its `label`, else its `name`, else its identifier, and drop the boxes that group nodes."""
        names, nodes = {}, {}
        for key, attributes in self.nodes.items():
            if key not in groups:
                choices = (str(name).strip() for name in (attributes.get("label", ""), attributes.get("name", ""), key))
                name = names[key] = next(filter(None, choices), "")
                if name in nodes:
                    raise ValueError(f"Two nodes are named {name!r}. Give each its own label.")
                nodes[name] = attributes
        for end in (end for edge in self.edges for end in edge[:2] if end not in names):
            what = "a group of nodes" if end in groups else "not the id of a node"
            raise ValueError(f"An edge ends at {end!r}, which is {what}. Draw it between two nodes.")
        self.nodes, self.edges = nodes, [(names[edge[0]], names[edge[1]], *edge[2:]) for edge in self.edges]

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of the `CausalGraph` that this drawing shows."""
        parts: dict[str, list[Any]] = {name: [] for name in ("edges", "undirected", "bidirected", *_ROLES)}
        for node, attributes in self.nodes.items():
            words = _words(_lowered(attributes), set().union(*_ROLES.values()), f"The node {node!r}")
            for role, names in _ROLES.items():
                parts[role] += [node] * bool(words & names)
        unobserved = set(parts["unobserved"])
        is_from_yed = self.is_from_yed or any(_has_yed_arrows(_lowered(edge[3])) for edge in self.edges)
        for source, target, arrow, written, place in self.edges:
            marks, subject = _lowered(written), f"The edge from {source!r} to {target!r}{place}"
            if "invis" in _text(marks.get("style")):  # such an edge only steers the layout
                continue
            words = _words(marks, {"bidirected", "undirected", *_VAGUE_EDGE_KINDS}, subject)
            direction = _direction(arrow, marks, words, is_from_yed, subject)
            part = {"both": "bidirected", "none": "undirected"}.get(direction, "edges")
            if part == "edges" and (vague := words & _VAGUE_EDGE_KINDS) and unobserved.isdisjoint((source, target)):
                raise ValueError(_UNCLEAR.format(subject, min(vague)))
            parts[part].append((target, source) if direction == "back" else (source, target))
        return {"nodes": self.nodes, **parts}


def from_endpoints(matrix: np.ndarray, names: Sequence[Node]) -> Drawing:
    """Read causal-learn's matrix, whose entry `[i, j]` is the mark at node i of its edge with node j."""
    drawing = Drawing({name: {} for name in names})
    for i, j in np.argwhere(np.triu((matrix != 0) | (matrix.T != 0))):
        tails, heads = _ENDPOINTS.get(matrix[i, j], []), _ENDPOINTS.get(matrix[j, i], [])
        if not 0 < len(tails) == len(heads):
            raise ValueError(
                f"The entries {matrix[i, j]} and {matrix[j, i]} for {names[i]!r} and {names[j]!r} are not "
                "causal-learn's endpoints: -1 for a tail and 1 for an arrowhead, at both ends of each edge."
            )
        for tail, head in zip(tails, heads, strict=True):
            drawing.connect(names[i], names[j], "<->", {"arrowtail": tail, "arrowhead": head})
    return drawing


def _direction(arrow: str, marks: Attributes, words: set[str], is_from_yed: bool, subject: str) -> str:
    """Tell which ends of an edge have an arrowhead, and refuse marks that are unclear or that disagree."""
    graphics = _lowered(marks.get("graphics"))
    tail = _text(graphics.get("sourcearrow", marks.get("arrowtail")))
    head = _text(graphics.get("targetarrow", marks.get("arrowhead")))
    if isinstance(marks.get("marks"), Mapping):  # only pgmpy's ancestral graphs have these
        raise ValueError(NOT_DIRECT.format("MAG or PAG"))
    if _CIRCLE_SHAPE.search(tail + head) or any(map(_CIRCLE_ARROW.fullmatch, (arrow, *words))):
        raise ValueError(
            f"{subject} has a PAG's circle mark, which leaves its meaning open. Choose ->, <-> for a hidden common "
            'cause, or -- for either. In text, a node called o may need quotes: "o".'
        )
    stated = {_EDGE_KINDS[word] for word in words & _EDGE_KINDS.keys()}
    for name, written in (("dir", _text(marks.get("dir"))), ("arrow", _text(graphics.get("arrow")))):
        if (value := {"last": "forward", "first": "back"}.get(written, written)) in _DIRECTIONS.values():
            stated.add(value)
        elif value:
            raise ValueError(f"{subject} has the unknown {name}={value!r}. Use forward, back, both or none.")
    # yEd leaves out the arrow of an end that has none, and writes `directed 1` whatever is drawn.
    if _has_yed_arrows(marks) or (is_from_yed and graphics and "arrow" not in graphics):
        stated.add(_DIRECTIONS[tail not in ("", "none"), head not in ("", "none")])
    if "both" in stated and "directed" in marks:  # a bidirected edge is not a directed one either
        stated.discard("none")
    if len(stated) > 1:
        raise ValueError(f"{subject} has marks that disagree on its direction: {listing(sorted(stated))}. Keep one.")
    default = "forward" if "directed" in words and ARROWS[arrow] == "none" else ARROWS[arrow]
    direction = stated.pop() if stated else default
    at_tail = direction in ("back", "both") and tail != "none"
    at_head = direction in ("forward", "both") and head != "none"
    # At the target alone, any shape (such as a bar for inhibition) agrees with the way that the edge runs.
    for shape in (tail, head * at_head) if at_tail else ():
        if shape and not _ARROWHEAD.search(shape):
            raise ValueError(_UNCLEAR.format(subject, shape))
    return _DIRECTIONS[at_tail, at_head]


def _words(marks: Attributes, flags: Collection[str], subject: str) -> set[str]:
    """Collect what something is said to be: by `latent=true`, `observed=no`, `type=latent` or `roles={"latents"}`."""
    words: set[str] = set()
    for name, value in marks.items():
        if name in ("type", "node_type", "edge_type", "kind", "role", "roles"):
            words.update(map(_text, value if isinstance(value, Set | list | tuple) else [value]))
        elif (name in flags or _NEGATIONS.get(name) in flags) and (text := _text(value)):
            if text not in _TRUTH:
                raise ValueError(f"{subject} has {name}={value!r:.40}, which is unclear. Use true or false.")
            words.add(name if _TRUTH[text] else _NEGATIONS.get(name, ""))
    return words


def _has_yed_arrows(marks: Attributes) -> bool:
    return not _lowered(marks.get("graphics")).keys().isdisjoint({"sourcearrow", "targetarrow"})


def _lowered(attributes: object) -> dict[str, Any]:
    return {str(name).lower(): value for name, value in attributes.items()} if isinstance(attributes, Mapping) else {}


def _text(value: object) -> str:
    """Spell a value one way, without the quotes that pydot keeps. A missing value is empty."""
    return "" if value is None or str(value) in ("nan", "<NA>") else str(value).strip('" \n\t').lower()
