"""A causal graph as the user stated it: checked, and free of the order it was listed in."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, TypeAlias

import networkx as nx

from pyro_causalnf.errors import unknown

__all__ = ["MAX_EDGES", "MAX_NODES", "Declaration", "Edge", "Node", "as_nodes", "check_size", "declare"]

Node: TypeAlias = Any  # any hashable label, usually a string
Edge: TypeAlias = tuple[Node, Node]

MAX_NODES = 100_000
MAX_EDGES = 1_000_000


@dataclass(frozen=True)
class Declaration:
    """What is known of a graph, before anything is condensed. `CausalGraph` explains the fields."""

    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]
    undirected: tuple[Edge, ...]
    bidirected: tuple[Edge, ...]
    blocks: tuple[tuple[Node, ...], ...]
    unobserved: tuple[Node, ...]
    selected: tuple[Node, ...]
    treatments: tuple[Node, ...]

    def possible_causes(self) -> nx.DiGraph:
        """Return a graph with a path wherever one node may cause another. Each block is a cycle in it."""
        graph = _digraph(self.nodes, self.edges)
        for group in chain(self.undirected, self.blocks):
            if len(group) > 1:
                graph.add_edges_from(pairwise((*group, group[0])))
        return graph

    def as_arguments(self, rename: Callable[[Node], Node] = lambda node: node) -> dict[str, Any]:
        """Return `CausalGraph`'s arguments as plain lists, with each node renamed."""
        grouped = {"edges", "undirected", "bidirected", "blocks"}
        return {
            name: [[rename(node) for node in item] if name in grouped else rename(item) for item in items]
            for name, items in vars(self).items()
        }


def declare(
    edges: Iterable[Edge],
    nodes: Iterable[Node],
    undirected: Iterable[Edge],
    bidirected: Iterable[Edge],
    blocks: Iterable[Iterable[Node]],
    unobserved: Iterable[Node],
    selected: Iterable[Node],
    treatments: Iterable[Node],
    allow_cycles: bool,
) -> Declaration:
    """Check the parts of a graph and sort them by name."""
    edges, undirected, bidirected = _pairs(edges), _pairs(undirected), _pairs(bidirected)
    groups = [set(as_nodes(block, "Each block")) for block in blocks]
    names = set(chain(as_nodes(nodes, "nodes"), *edges, *undirected, *bidirected, *groups))
    check_size(len(names), len(edges) + len(undirected) + len(bidirected))
    if None in names:
        raise ValueError("None cannot name a node. Give every node a name, such as its column's.")
    rank = {node: index for index, node in enumerate(sorted(names, key=_natural_key))}

    def in_order(group: Iterable[Node]) -> tuple[Node, ...]:
        return tuple(sorted(set(group), key=rank.__getitem__))

    def all_in_order(items: Iterable[tuple[Node, ...]]) -> tuple[Any, ...]:
        return tuple(sorted(set(items), key=lambda item: [rank[node] for node in item]))

    def marked(group: Iterable[Node], what: str) -> tuple[Node, ...]:
        group = as_nodes(group, what)
        for node in group:
            if node not in rank:
                raise KeyError(f"In {what}: {unknown('node', node, rank)}")
        return in_order(group)

    edges = all_in_order(edges)
    directed = _digraph(rank, edges)
    if allow_cycles:
        groups += nx.strongly_connected_components(directed)
    else:
        _refuse_cycles(directed, groups)
    return Declaration(
        nodes=tuple(rank),
        edges=edges,
        undirected=all_in_order(map(in_order, undirected)),
        bidirected=all_in_order(map(in_order, bidirected)),
        blocks=all_in_order(in_order(group) for group in groups if len(group) > 1),
        unobserved=marked(unobserved, "unobserved"),
        selected=marked(selected, "selected"),
        treatments=marked(treatments, "treatments"),
    )


def as_nodes(nodes: Iterable[Node], what: str) -> tuple[Node, ...]:
    """Read a collection of nodes, refusing a lone name, which would be read letter by letter."""
    if isinstance(nodes, str) or not isinstance(nodes, Iterable):
        raise TypeError(f"{what} must be a list of nodes, but got {nodes!r}. For one node, write [{nodes!r}].")
    return tuple(nodes)


def check_size(nodes: int, edges: int) -> None:
    """Refuse a graph past the limits."""
    if nodes > MAX_NODES:
        raise ValueError(f"The graph has {nodes:,} nodes; the limit is {MAX_NODES:,}. Keep the nodes you need.")
    if edges > MAX_EDGES:
        raise ValueError(
            f"The graph has over {MAX_EDGES:,} edges, counting those that blocks, tiers and orderings imply; "
            "that is the limit. Use fewer nodes or smaller blocks."
        )


def _natural_key(node: Node) -> tuple[str, str, str]:
    """Sort x2 before x10, and a label as its text."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(node)), str(node), type(node).__name__


def _digraph(nodes: Iterable[Node], edges: Iterable[Edge]) -> nx.DiGraph:
    graph = nx.DiGraph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from(edges)
    return graph


def _pairs(edges: Iterable[Edge]) -> list[Edge]:
    hint = "For an adjacency matrix, use CausalGraph.from_adjacency and state its orientation."
    pairs: list[Edge] = []
    for edge in edges:
        if not isinstance(edge, tuple | list) or len(edge) != 2:
            raise TypeError(
                f"An edge must be a (cause, effect) pair, but got {edge!r:.80}. {hint} For text, use read_graph."
            )
        if edge[0] == edge[1]:
            raise ValueError(f"The graph has a cycle: {edge[0]} -> {edge[1]}. A node cannot cause itself. {hint}")
        pairs.append((edge[0], edge[1]))
        check_size(0, len(pairs))
    return pairs


def _refuse_cycles(directed: nx.DiGraph, blocks: list[set[Node]]) -> None:
    """Refuse a directed cycle, unless it lies inside one declared block."""
    blocks_of = defaultdict(list)
    for block in blocks:
        for node in block:
            blocks_of[node].append(block)
    for component in nx.strongly_connected_components(directed):
        if len(component) == 1 or any(component <= block for block in blocks_of[next(iter(component))]):
            continue
        inside = nx.DiGraph([edge for edge in directed.edges if component.issuperset(edge)])
        steps = nx.find_cycle(inside)
        names = [str(cause) for cause, _ in [*steps, steps[0]]]
        cycle = " -> ".join(names if len(names) <= 40 else [*names[:30], "...", *names[-5:]])
        raise ValueError(
            f"The graph has a cycle: {cycle}. Remove one of its edges or, if the order of these nodes is "
            "unknown, pass cycles='unknown' to CausalGraph, from_adjacency, as_graph or read_graph to model "
            "them as one block."
        )
