"""Accept a graph in the forms people have it."""

from collections.abc import Iterable
from typing import TypeAlias

import networkx as nx

from pyro_causalnf.graph.causal_graph import CausalGraph, Cycles
from pyro_causalnf.graph.declaration import Edge

__all__ = ["GraphLike", "as_graph"]

GraphLike: TypeAlias = CausalGraph | nx.Graph | Iterable[Edge]


def as_graph(graph: GraphLike, *, cycles: Cycles = "error") -> CausalGraph:
    """Turn a networkx graph or a list of `(cause, effect)` pairs into a `CausalGraph`."""
    if isinstance(graph, CausalGraph):
        return graph
    if isinstance(graph, nx.Graph):
        kind = "edges" if graph.is_directed() else "undirected"
        return CausalGraph.from_dict({kind: graph.edges(), "nodes": graph.nodes, "cycles": cycles})
    if hasattr(graph, "shape"):
        raise TypeError(
            "An adjacency matrix needs its orientation stated: use CausalGraph.from_adjacency(matrix, nodes, "
            "rows='causes') if matrix[i, j] means i -> j, or rows='effects' if it means j -> i."
        )
    if isinstance(graph, str | dict) or not isinstance(graph, Iterable):
        raise TypeError(
            f"Cannot read a {type(graph).__name__} as a graph. Pass a list of (cause, effect) pairs, "
            "a networkx DiGraph, a CausalGraph, or the result of read_graph."
        )
    return CausalGraph(graph, cycles=cycles)
