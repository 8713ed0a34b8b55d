"""Sets of nodes whose adjustment turns p(y | x, z) into p(y | do(x))."""

from collections.abc import Collection, Iterable

import networkx as nx

from pyro_causalnf.errors import listing
from pyro_causalnf.graph.causal_graph import CausalGraph, read_nodes
from pyro_causalnf.graph.condensation import Hidden, ancestry, reachable
from pyro_causalnf.graph.conversion import GraphLike, as_graph
from pyro_causalnf.graph.declaration import Node
from pyro_causalnf.graph.identification import UnidentifiedError, draw_path, open_path

__all__ = ["adjustment_set", "check_adjustment_set", "read_nodes"]

Nodes = Node | Iterable[Node]


def adjustment_set(graph: GraphLike, treatment: Nodes, outcome: Nodes, among: Nodes | None = None) -> tuple[Node, ...]:
    """Find a valid adjustment set from which no node can be dropped, preferring nodes near the outcome.

    Args:
        graph: The causal graph, which may be partly known.
        treatment: The node or nodes to set.
        outcome: The node or nodes to predict.
        among: The nodes to choose from. The default is all observed ones.

    Raises:
        UnidentifiedError: No valid set exists. The message shows a path that cannot be blocked.

    >>> adjustment_set([("age", "t"), ("age", "y"), ("t", "dose"), ("dose", "y")], "t", "y")
    ('age',)
    """
    query = _Query(as_graph(graph), treatment, outcome)
    allowed = set(query.graph.nodes if among is None else read_nodes(query.graph, among))
    allowed -= query.treatments | query.outcomes | query.forbidden
    found = nx.find_minimal_d_separator(query.backdoor_dag, query.outcomes, query.treatments, restricted=allowed)
    if found is None:
        # If any set is valid, so is that of all allowed ancestors.
        path = query.open_path(allowed & ancestry(query.backdoor_dag, query.treatments | query.outcomes))
        raise UnidentifiedError(
            f"No set of observed nodes is a valid adjustment for {query}: the path "
            f"{draw_path(query.backdoor_dag, path)} cannot be blocked. "
            "Measure a node on it, or change the graph if you can rule it out."
        )
    return tuple(node for node in query.graph.nodes if node in found)


def check_adjustment_set(graph: GraphLike, treatment: Nodes, outcome: Nodes, adjust: Nodes) -> None:
    """Raise a `ValueError` that names the mediator, the collider or the open path, unless `adjust` is valid.

    >>> check_adjustment_set([("age", "t"), ("age", "y"), ("t", "y")], "t", "y", [])  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ValueError: ... the backdoor path t <- age -> y is open. Adjust for ['age'] instead.
    """
    query = _Query(as_graph(graph), treatment, outcome)
    if fault := query.fault(read_nodes(query.graph, adjust)):
        try:
            remedy = f"Adjust for {list(adjustment_set(query.graph, query.treatments, query.outcomes))} instead."
        except UnidentifiedError:
            remedy = "No set of observed nodes is valid."
        raise ValueError(f"This adjustment set is not valid for {query}: {fault}. {remedy}")


class _Query:
    """The adjustment criterion of Shpitser, VanderWeele and Robins (2010), for one treatment set and outcome set."""

    def __init__(self, graph: CausalGraph, treatment: Nodes, outcome: Nodes) -> None:
        self.graph = graph
        self.treatments, self.outcomes = set(read_nodes(graph, treatment)), set(read_nodes(graph, outcome))
        if not self.treatments or not self.outcomes:
            raise ValueError("Name at least one treatment and one outcome.")
        if both := self.treatments & self.outcomes:
            raise ValueError(f"{listing(both)} cannot be both a treatment and an outcome.")
        # Where the order is unknown, a node that may lie on a causal path counts as lying on one.
        self._possible = graph.declared.possible_causes()
        self.causal = self._on_causal_paths(self._possible)
        self.forbidden = reachable(self._possible, self.causal)
        self.backdoor_dag = nx.DiGraph(graph.latent_dag)
        causal = self._on_causal_paths(graph.latent_dag)
        self.backdoor_dag.remove_edges_from((start, node) for start in self.treatments for node in causal)

    def fault(self, adjust: Collection[Node]) -> str:
        """Say what is wrong with a set, or nothing."""
        for node in adjust:
            if node in self.treatments | self.outcomes:
                return f"{node!r} is itself a treatment or an outcome"
            if node in self.causal:
                return f"{node!r} is a mediator, so adjusting for it would remove part of the effect"
            if node in self.forbidden:
                kind = "a collider or a descendant of" if self._possible.in_degree[node] > 1 else "a descendant of"
                return f"{node!r} is {kind} the outcome or a mediator, so adjusting for it would add bias"
        dag, path = self.backdoor_dag, self.open_path(set(adjust))
        if not path:
            return ""
        steps = zip(path, path[1:], path[2:], strict=False)
        colliders = [node for before, node, after in steps if dag.has_edge(before, node) and dag.has_edge(after, node)]
        if not colliders:
            return f"the backdoor path {draw_path(dag, path)} is open"
        downstream = reachable(dag, colliders[:1])
        culprit = colliders[0] if colliders[0] in adjust else next(node for node in adjust if node in downstream)
        is_named = culprit == colliders[0] or isinstance(colliders[0], Hidden)
        kind = "is a collider" if is_named else f"descends from the collider {colliders[0]!r}"
        return f"{culprit!r} {kind}, and adjusting for it opens the path {draw_path(dag, path)}"

    def open_path(self, adjust: set[Node]) -> list[Node]:
        """Return a non-causal path from a treatment to an outcome that is open given `adjust`, if there is one."""
        sources = [node for node in self.graph.nodes if node in self.treatments]
        return open_path(self.backdoor_dag, sources, self.outcomes, adjust)

    def __str__(self) -> str:
        groups = (self.treatments, self.outcomes)
        return "the effect of {} on {}".format(*(listing(n for n in self.graph.nodes if n in own) for own in groups))

    def _on_causal_paths(self, causes: nx.DiGraph) -> set[Node]:
        """Return the nodes, treatments apart, on directed paths to an outcome that meet no second treatment."""
        reaching = ancestry(nx.restricted_view(causes, self.treatments, []), self.outcomes)
        return reaching & reachable(causes, self.treatments)
