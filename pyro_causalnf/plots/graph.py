"""Draw a causal graph as it was declared."""

from math import dist
from statistics import fmean
from typing import TYPE_CHECKING, Any

import networkx as nx

from pyro_causalnf.graph import CausalGraph, Node, as_graph
from pyro_causalnf.graph.declaration import Declaration
from pyro_causalnf.plots.canvas import DATA, FLAGGED, GREY, axes_or_new, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["graph"]

MAX_NODES = 200
MAX_EDGES = 2_000
_LINE_INCHES = 0.16
_LETTER_INCHES = 0.08
_GAP_INCHES = 0.9


def graph(source: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a graph, or that of a model or a flow, with causes to the left of their effects.

    Blocks of unknown order are shaded, hidden common causes are dashed arcs, unobserved nodes have dashed outlines and
    selection nodes have square ones.

    Returns:
        The axes.

    >>> [label.get_text() for label in graph([("age", "income")]).texts[:2]]
    ['age', 'income']
    """
    from matplotlib.patches import FancyBboxPatch

    own: Any = getattr(source, "graph", None)  # on a networkx graph, this is a dict of attributes
    declared = as_graph(own if isinstance(own, CausalGraph) else source).declared
    if len(declared.nodes) > MAX_NODES or len(declared.edges) + len(declared.bidirected) > MAX_EDGES:
        raise ValueError(
            f"The limit for drawing is {MAX_NODES} nodes and {MAX_EDGES:,} edges. Draw a part of the graph."
        )
    labels = [literal(node).split("\n") for node in declared.nodes]
    width = max(len(line) for lines in labels for line in lines) * _LETTER_INCHES + 0.3
    height = max(map(len, labels)) * _LINE_INCHES + 0.1
    places, blocks = _layout(declared, width + _GAP_INCHES, height + 0.3)
    right, top = (max(abs(place[axis]) for place in places.values()) for axis in (0, 1))
    margin = width / 2 + 0.4
    ax = axes_or_new(ax, (right + 2 * margin, 2 * top + 1.4))
    ax.set(xlim=(-margin, right + margin), ylim=(-top - 0.7, top + 0.7))
    ax.set_axis_off()

    for block in blocks:
        x, bottom = places[block[-1]]
        corner, span = (x - width / 2, bottom - height / 2), places[block[0]][1] - bottom + height
        ax.add_patch(FancyBboxPatch(corner, width, span, boxstyle="round,pad=0.1", color=DATA, alpha=0.15, lw=0))
    outlines = {}
    for node, place in places.items():
        style = {"fc": "white", "ec": DATA} | ({"ec": GREY, "ls": "--"} if node in declared.unobserved else {})
        shape = "square,pad=0.4" if node in declared.selected else "round,pad=0.4,rounding_size=0.7"
        text = ax.text(*place, literal(node), ha="center", va="center", size=10, bbox={"boxstyle": shape, **style})
        outlines[node] = text.get_bbox_patch()

    def join(start: Node, end: Node, bend: float, **style: str) -> None:
        ends = {"patchA": outlines[start], "patchB": outlines[end], "connectionstyle": f"arc3,rad={bend}"}
        ax.annotate("", places[end], places[start], arrowprops={**ends, **style}, zorder=2).set_in_layout(False)

    for cause, effect in declared.edges:
        (x, y), (to_x, to_y) = places[cause], places[effect]
        # An edge that skips a column bows outwards, away from the nodes in it.
        skips = to_x - x > 1.5 * (width + _GAP_INCHES)
        bow = min(0.25, 0.6 / (to_x - x) + 0.1, 1.4 / (to_x - x)) * (-1 if y + to_y >= 0 else 1) if skips else 0.0
        join(cause, effect, 0.5 if x == to_x else bow, arrowstyle="-|>", color="#444444")
    for pair in declared.bidirected:
        first, second = sorted(pair, key=places.__getitem__)
        bend = -min(1.6, 1.1 / dist(places[first], places[second]))
        join(first, second, bend, arrowstyle="<|-|>", color=FLAGGED, linestyle="--")
    return ax


def _layout(
    declared: Declaration, step: float, drop: float
) -> tuple[dict[Node, tuple[float, float]], list[list[Node]]]:
    """Place nodes in columns by depth, each near its causes, with the members of a block stacked together."""
    clusters = nx.condensation(declared.possible_causes())
    members: dict[int, list[Node]] = {}
    for node in declared.nodes:
        members.setdefault(clusters.graph["mapping"][node], []).append(node)
    places: dict[Node, tuple[float, float]] = {}

    def pull(cluster: int) -> float:
        return fmean([places[node][1] for cause in clusters.pred[cluster] for node in members[cause]] or [0.0])

    for depth, generation in enumerate(nx.topological_generations(clusters)):
        by_name = [cluster for cluster in members if cluster in generation]
        column = [node for cluster in sorted(by_name, key=pull, reverse=True) for node in members[cluster]]
        for row, node in enumerate(column):
            places[node] = (depth * step, ((len(column) - 1) / 2 - row) * drop)
    return places, [group for group in members.values() if len(group) > 1]
