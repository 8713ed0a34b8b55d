"""From partial knowledge to a DAG over the observed nodes that can express every model the knowledge allows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import networkx as nx
from networkx.utils import UnionFind

from pyro_causalnf.graph.declaration import Declaration, Node, check_size

__all__ = ["Condensation", "Hidden", "ancestry", "condense", "reachable"]


@dataclass(frozen=True)
class Hidden:
    """The unnamed common cause that stands for a bidirected edge, a block of unknown order, or selection."""

    kind: Literal["bidirected", "block", "selection"]
    index: int = 0


@dataclass(frozen=True)
class Condensation:
    """The DAG to fit, and what is needed to tell which of its answers hold.

    Attributes:
        parents: The fitted parents of each observed node. Keys and values are in topological order.
        blocks: The groups of observed nodes that are modelled jointly.
        unordered: The groups of nodes, observed or not, whose causal order is unknown.
        latent_dag: An ordinary DAG with the declared graph's independences, in which unobserved nodes and
            `Hidden` causes are explicit. A group of unknown order is a set of siblings under one hidden cause.
    """

    parents: dict[Node, tuple[Node, ...]]
    blocks: tuple[tuple[Node, ...], ...]
    unordered: tuple[tuple[Node, ...], ...]
    latent_dag: nx.DiGraph


def condense(declared: Declaration, preferred: Sequence[Node] = ()) -> Condensation:
    """Order the observed nodes, and give each the earlier nodes that it may depend on."""
    clusters = nx.condensation(declared.possible_causes())
    cluster_of = clusters.graph["mapping"]
    members = _grouped(declared.nodes, cluster_of)
    unordered = tuple(group for group in members.values() if len(group) > 1)
    dag = _latent_dag(declared, unordered, cluster_of)

    observed = set(declared.nodes) - set(declared.unobserved)
    priority = _priorities(declared, dag, observed, preferred)
    seen = {c: sorted(observed.intersection(group), key=priority.__getitem__) for c, group in members.items()}
    # Wholly unobserved clusters go first, so that they hold nothing up.
    by_priority = nx.lexicographical_topological_sort(clusters, key=lambda c: priority[seen[c][0]] if seen[c] else ())
    position = {node: index for index, node in enumerate(chain.from_iterable(seen[c] for c in by_priority))}

    pillows, districts = _markov_pillows(dag, position)
    parents, edge_count = {}, 0
    for node, pillow in pillows.items():
        # Edges out of a block of unknown order are block-wide too.
        upstream = {cluster_of[parent] for parent in pillow} - {cluster_of[node]}
        parents[node] = tuple(sorted(pillow.union(*(seen[c] for c in upstream)), key=position.__getitem__))
        edge_count += len(parents[node])
        check_size(0, edge_count)
    blocks = tuple(group for group in _grouped(position, districts).values() if len(group) > 1)
    return Condensation(parents, blocks, unordered, nx.freeze(dag))


def reachable(graph: nx.DiGraph, sources: Iterable[Node]) -> set[Node]:
    """Return the sources and every node that a directed path leads to from them."""
    return set(chain.from_iterable(nx.bfs_layers(graph, list(sources))))


def ancestry(graph: nx.DiGraph, nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes and every node from which a directed path leads to them."""
    return reachable(graph.reverse(copy=False), nodes)


def _grouped(nodes: Iterable[Node], group_of: dict[Node, Node] | UnionFind) -> dict[Node, tuple[Node, ...]]:
    groups: dict[Node, list[Node]] = {}
    for node in nodes:
        groups.setdefault(group_of[node], []).append(node)
    return {key: tuple(group) for key, group in groups.items()}


def _latent_dag(declared: Declaration, unordered: Sequence[Sequence[Node]], cluster_of: dict[Node, int]) -> nx.DiGraph:
    dag = nx.DiGraph()
    dag.add_nodes_from(declared.nodes)
    # Whatever enters one member of a block may reach them all, so it is routed through the block's hidden cause.
    entry = {}
    for index, group in enumerate(unordered):
        entry.update(dict.fromkeys(group, Hidden("block", index)))
    dag.add_edges_from((hidden, node) for node, hidden in entry.items())
    dag.add_edges_from((a, entry.get(b, b)) for a, b in declared.edges if cluster_of[a] != cluster_of[b])
    for index, pair in enumerate(declared.bidirected):
        dag.add_edges_from((Hidden("bidirected", index), entry.get(node, node)) for node in pair)
    # Selecting rows leaves the mechanisms alone, but makes the noises of the selector's ancestors dependent.
    selecting = ancestry(dag, declared.selected)
    dag.add_edges_from([(Hidden("selection"), node) for node in dag if node in selecting])
    return dag


def _priorities(
    declared: Declaration, dag: nx.DiGraph, observed: set[Node], preferred: Sequence[Node]
) -> dict[Node, tuple[int, int]]:
    """Rank the nodes for the ties that the edges leave.

    Any order fits the data. Under confounding the order decides which queries can be answered, since setting a node
    adjusts for just the nodes before it. So treatments go late, and only likely colliders (M-bias) go after them.
    """
    treatments = set(declared.treatments)
    wish = {node: index for index, node in enumerate(preferred)}

    def rank(node: Node, by_name: int) -> tuple[int, int]:
        if node in wish:
            return 1, wish[node]
        hidden_causes = sum(parent not in observed for parent in dag.pred[node])
        if hidden_causes and node in treatments:
            return 4, by_name
        if hidden_causes and not dag.succ[node]:
            return (2 if hidden_causes == 1 else 5), by_name
        return 3, by_name

    return {node: rank(node, index) for index, node in enumerate(declared.nodes) if node in observed}


def _markov_pillows(dag: nx.DiGraph, order: dict[Node, int]) -> tuple[dict[Node, set[Node]], UnionFind]:
    """Find, for each observed node, the earlier nodes that screen it off from all other earlier ones.

    They are its district (the earlier nodes tied to it by a chain of hidden causes) and the district's parents,
    as in Tian and Pearl's factorisation. Without hidden causes they are its parents.
    """
    districts = UnionFind()
    first_child: dict[Node, Node] = {}
    district_with_parents: dict[Node, set[Node]] = {}
    pillows, edge_count = {}, 0
    for node in order:
        pillow, joined, stack = set(), set(), [node]
        while stack:
            for parent in dag.pred[stack.pop()]:
                if parent in order:
                    pillow.add(parent)
                elif parent not in first_child:
                    first_child[parent] = node
                    stack.append(parent)
                elif first_child[parent] != node:
                    joined.add(districts[first_child[parent]])
        pillow.update(*(district_with_parents.pop(district) for district in joined))
        districts.union(node, *joined)
        district_with_parents[districts[node]] = pillow | {node}
        pillows[node] = pillow
        edge_count += len(pillow)
        check_size(0, edge_count)
    return pillows, districts
