"""Accept a graph in the forms people have it."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import networkx as nx

from pyro_causalnf.graph.causal_graph import CausalGraph, Cycles
from pyro_causalnf.graph.declaration import Edge
from pyro_causalnf.graph.drawing import NOT_DIRECT, Drawing, from_endpoints

__all__ = ["GraphLike", "as_graph"]

GraphLike: TypeAlias = CausalGraph | nx.Graph | Iterable[Edge]


def as_graph(graph: GraphLike, *, cycles: Cycles = "error") -> CausalGraph:
    """Return a `CausalGraph` for a list of `(cause, effect)` pairs, or a networkx, pgmpy or causal-learn graph.

    >>> as_graph(nx.DiGraph([("t", "y", {"dir": "both"})])).declared.bidirected
    (('t', 'y'),)
    """
    if isinstance(graph, CausalGraph):
        return graph
    if isinstance(graph, nx.Graph):
        return CausalGraph(**_from_networkx(graph), cycles=cycles)
    # causal-learn's `pc` returns its graph inside another object, as `G`.
    if hasattr(learnt := getattr(graph, "G", graph), "get_graph_edges"):
        return CausalGraph(**_from_causal_learn(learnt), cycles=cycles)
    if hasattr(graph, "shape"):
        raise TypeError(
            "An adjacency matrix needs its orientation stated: use CausalGraph.from_adjacency(matrix, nodes, "
            "rows='causes') if matrix[i, j] means i -> j, rows='effects' if it means j -> i, or rows='endpoints' for "
            "causal-learn's. For a table of edges, pass zip(causes, effects)."
        )
    if isinstance(graph, str | dict) or not isinstance(graph, Iterable):
        raise TypeError(
            f"Cannot read a {type(graph).__name__} as a graph. Pass a list of (cause, effect) pairs, "
            "a networkx DiGraph, a CausalGraph, or the result of read_graph."
        )
    return CausalGraph(graph, cycles=cycles)


def _from_networkx(graph: nx.Graph) -> dict[str, Any]:
    def defaults(kind: str) -> dict[Any, Any]:
        """Return the attributes that networkx's readers of GraphML and DOT keep on the graph."""
        found = graph.graph.get(f"{kind}_default", graph.graph.get(kind))
        return found if isinstance(found, dict) else {}

    nodes = {node: defaults("node") | attributes for node, attributes in graph.nodes(data=True)}
    if "node_default" in graph.graph and any("shape_type" in attributes for attributes in nodes.values()):
        raise ValueError("networkx dropped the arrowheads of this GraphML file from yEd. Read it with read_graph.")
    drawing = Drawing(nodes, is_from_yed="hierarchic" in graph.graph)
    # pgmpy's PDAG holds an undirected edge as two directed ones, and lists it apart.
    undirected = set(map(frozenset, getattr(graph, "undirected_edges", ())))
    for source, target, attributes in graph.edges(data=True):
        is_directed = graph.is_directed() and frozenset((source, target)) not in undirected
        drawing.connect(source, target, "->" if is_directed else "--", defaults("edge") | attributes)
    arguments = drawing.arguments()
    if arguments["edges"] and not graph.is_directed():
        raise ValueError(
            f"The edge {arguments['edges'][0]} has an arrowhead, but an undirected networkx graph forgets which end "
            "is which. Use a DiGraph, or read the file with read_graph."
        )
    arguments["unobserved"] += getattr(graph, "latents", graph.graph.get("latents", ()))
    return arguments


def _from_causal_learn(graph: Any) -> dict[str, Any]:
    if graph.is_pag():
        raise ValueError(NOT_DIRECT.format("PAG, with or without circle marks,"))
    drawing = from_endpoints(graph.graph, graph.get_node_names())
    for node in graph.get_nodes():
        drawing.nodes[node.get_name()]["type"] = node.get_node_type()
    return drawing.arguments()
