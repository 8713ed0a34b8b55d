"""The causal graph that every model is built on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import combinations, product
from typing import Any, Literal

import networkx as nx
import numpy as np
from numpy.typing import ArrayLike

from pyro_causalnf.errors import listing, unknown
from pyro_causalnf.graph.condensation import condense, reachable
from pyro_causalnf.graph.declaration import Edge, Node, as_nodes, check_size, declare
from pyro_causalnf.graph.drawing import from_endpoints
from pyro_causalnf.graph.estimand import Estimand
from pyro_causalnf.graph.identification import UnidentifiedError, check_identified, find_instruments, identify

__all__ = ["CausalGraph", "Cycles", "read_nodes"]

Cycles = Literal["error", "unknown"]


class CausalGraph:
    """An immutable causal graph, fully or partly known.

    What you state is kept in `declared`. `nodes`, `edges`, `parents` and the like describe the DAG that is fitted:
    unobserved nodes are projected out, and nodes that are confounded or of unknown order are joined in `blocks`.
    For a plain DAG the two are the same.

    Args:
        edges: `(cause, effect)` pairs. A node is any hashable label.
        nodes: Further nodes, which need no edge.
        undirected: Pairs where either node may cause the other, or both may share a hidden cause.
        bidirected: Pairs that share a hidden cause.
        blocks: Groups with any relations inside, even cycles and hidden causes.
        unobserved: Nodes that have no data.
        selected: Nodes that decided which rows are in the data.
        treatments: Nodes you mean to set. Confounded nodes are ordered so as to favour queries on them.
        order: The order to put nodes in wherever the edges leave a choice. The default is by name.
        cycles: `"unknown"` makes each directed cycle a block instead of an error.

    >>> graph = CausalGraph([("t", "y"), ("age", "t"), ("income", "y")], undirected=[("age", "income")])
    >>> graph.nodes, graph.blocks
    (('age', 'income', 't', 'y'), (('age', 'income'),))
    """

    def __init__(
        self,
        edges: Iterable[Edge] = (),
        *,
        nodes: Iterable[Node] = (),
        undirected: Iterable[Edge] = (),
        bidirected: Iterable[Edge] = (),
        blocks: Iterable[Iterable[Node]] = (),
        unobserved: Iterable[Node] = (),
        selected: Iterable[Node] = (),
        treatments: Iterable[Node] = (),
        order: Iterable[Node] = (),
        cycles: Cycles = "error",
    ) -> None:
        if cycles not in ("error", "unknown"):
            raise ValueError(unknown("value of cycles", cycles, ["error", "unknown"]))
        self.declared = declare(
            edges, nodes, undirected, bidirected, blocks, unobserved, selected, treatments, cycles == "unknown"
        )
        order = as_nodes(order, "order")
        self._fitted = condense(self.declared, order)
        self.nodes: tuple[Node, ...] = tuple(self._fitted.parents)
        self.blocks = self._fitted.blocks
        self._position = {node: index for index, node in enumerate(self.nodes)}
        if not self.nodes:
            raise ValueError("The graph has no observed nodes. Give it edges, or list its nodes with nodes=[...].")
        read_nodes(self, order)

    @classmethod
    def from_ordering(cls, ordering: Iterable[Node]) -> "CausalGraph":
        """Return the graph in which each node may cause every later one.

        >>> CausalGraph.from_ordering(["c", "a", "b"]).edges
        (('c', 'a'), ('c', 'b'), ('a', 'b'))
        """
        return cls.from_tiers([node] for node in as_nodes(ordering, "The ordering"))

    @classmethod
    def from_tiers(cls, tiers: Iterable[Iterable[Node]]) -> "CausalGraph":
        """Return the graph in which each tier may cause every later one, and the order inside a tier is unknown.

        >>> CausalGraph.from_tiers([["age", "sex"], ["pay"]]).blocks
        (('age', 'sex'),)
        """
        groups = [as_nodes(tier, "Each tier") for tier in tiers]
        nodes = _distinct(node for group in groups for node in group)
        check_size(len(nodes), len(nodes) * (len(nodes) - 1) // 2)
        edges = (edge for earlier, later in combinations(groups, 2) for edge in product(earlier, later))
        return cls(edges, nodes=nodes, blocks=groups)

    @classmethod
    def from_adjacency(
        cls,
        matrix: ArrayLike,
        nodes: Iterable[Node] | None = None,
        *,
        rows: Literal["causes", "effects", "endpoints"] | None = None,
        cycles: Cycles = "error",
    ) -> "CausalGraph":
        """Return the graph of the nonzero entries of a square matrix. Its rows give the `order` of the nodes.

        Args:
            matrix: An array, a tensor, or a DataFrame with the same labels on both axes.
            nodes: A name for each row. The default is the DataFrame's labels, or else 0, 1, ...
            rows: Required. `"causes"` if `matrix[i, j]` means i -> j, as in networkx; `"effects"` if it means j -> i,
                as in a Jacobian; `"endpoints"` if it is causal-learn's mark at i: -1 for a tail, 1 for an arrowhead.
            cycles: `"unknown"` makes each directed cycle a block, such as an edge that is listed both ways.

        >>> CausalGraph.from_adjacency([[0, -1], [1, 0]], ["t", "y"], rows="endpoints").edges
        (('t', 'y'),)
        """
        if rows not in ("causes", "effects", "endpoints"):
            raise ValueError(
                "State the adjacency matrix's orientation: rows='causes' if matrix[i, j] means i -> j, "
                "rows='effects' if it means j -> i, or rows='endpoints' for causal-learn's signed matrix."
            )
        entries = np.asarray(matrix)
        if entries.ndim != 2 or len(entries) != entries.shape[1]:
            raise ValueError(f"An adjacency matrix must be square, but its shape is {entries.shape}.")
        if entries.dtype.kind not in "biuf" or not np.isfinite(entries).all():
            raise ValueError("An adjacency matrix must hold finite numbers, with 0 where there is no edge.")
        labels = list(getattr(matrix, "columns", range(len(entries))))
        if hasattr(matrix, "loc") and list(getattr(matrix, "index", labels)) != labels:
            raise ValueError("The adjacency table's index must list the same nodes as its columns, in the same order.")
        names = _distinct(labels if nodes is None else as_nodes(nodes, "nodes"))
        if len(names) != len(entries):
            raise ValueError(f"The adjacency matrix has {len(entries)} rows, but {len(names)} nodes were named.")
        check_size(len(names), int(np.count_nonzero(entries)))
        if rows == "endpoints":
            return cls(**from_endpoints(entries, names).arguments(), order=names, cycles=cycles)
        # Every edge of a matrix of endpoints has an entry at both ends, and they are not all 1.
        codes = set(np.unique(entries).tolist())
        if {-1, 0, 1, 2, 3, 4, 5} >= codes > codes & {0, 1} and np.array_equal(entries != 0, entries.T != 0):
            raise ValueError(
                "This matrix seems to hold a mark for each end of an edge. For causal-learn's, with -1 for a tail and "
                "1 for an arrowhead, pass rows='endpoints'. If the entries are weights, pass matrix != 0."
            )
        pairs = np.argwhere(entries if rows == "causes" else entries.T)
        return cls(((names[i], names[j]) for i, j in pairs), nodes=names, order=names, cycles=cycles)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "CausalGraph":
        """Return the graph that `to_dict` described.

        >>> CausalGraph.from_dict({"edges": [["a", "b"]]}).nodes
        ('a', 'b')
        """
        return cls(**record)

    def to_dict(self) -> dict[str, Any]:
        """Return the graph as plain lists, ready for JSON if the labels are.

        >>> CausalGraph([("a", "b")]).to_dict()["edges"]
        [['a', 'b']]
        """
        return self.declared.as_arguments() | {"order": list(self.nodes)}

    def relabel(self, rename: Callable[[Node], Node]) -> "CausalGraph":
        """Return the same graph, in the same order, with `rename(node)` for each node.

        >>> CausalGraph([("a", "b")]).relabel(str.upper).edges
        (('A', 'B'),)
        """
        _distinct(map(rename, self.declared.nodes))
        return type(self)(**self.declared.as_arguments(rename), order=map(rename, self.nodes))

    def with_order(self, order: Iterable[Node]) -> "CausalGraph":
        """Return the same graph with these nodes first, in this order, as far as the edges allow.

        >>> CausalGraph(nodes=["a", "b"]).with_order(["b", "a"]).nodes
        ('b', 'a')
        """
        return type(self)(**self.declared.as_arguments(), order=order)

    def with_unobserved(self, nodes: Iterable[Node]) -> "CausalGraph":
        """Return the same graph with these nodes unobserved too.

        >>> CausalGraph([("a", "b"), ("b", "c")]).with_unobserved(["b"]).edges
        (('a', 'c'),)
        """
        unobserved = [*self.declared.unobserved, *as_nodes(nodes, "The unobserved nodes")]
        return self.from_dict(self.declared.as_arguments() | {"unobserved": unobserved})

    @cached_property
    def edges(self) -> tuple[Edge, ...]:
        """The `(parent, child)` pairs of the fitted DAG."""
        return tuple((parent, node) for node, parents in self._fitted.parents.items() for parent in parents)

    @cached_property
    def generations(self) -> tuple[tuple[Node, ...], ...]:
        """The nodes grouped by depth; a node's parents all lie in earlier groups.

        >>> CausalGraph([("a", "c"), ("b", "c")]).generations
        (('a', 'b'), ('c',))
        """
        return tuple(map(self._sorted, nx.topological_generations(self._dag)))

    @property
    def latent_dag(self) -> nx.DiGraph:
        """The declared graph as a DAG for d-separation. Its nodes that are not in `nodes` are hidden."""
        return self._fitted.latent_dag

    def parents(self, node: Node) -> tuple[Node, ...]:
        """Return the nodes that a node's mechanism reads, in topological order.

        >>> CausalGraph([("a", "b"), ("b", "c")]).parents("c")
        ('b',)
        """
        read_nodes(self, [node])
        return self._fitted.parents[node]

    def children(self, node: Node) -> tuple[Node, ...]:
        """Return the nodes whose mechanisms read a node, in topological order.

        >>> CausalGraph([("a", "b"), ("b", "c")]).children("a")
        ('b',)
        """
        read_nodes(self, [node])
        return tuple(self._dag.succ[node])

    def descendants(self, nodes: Node | Iterable[Node]) -> tuple[Node, ...]:
        """Return the nodes one or more edges downstream of a node, or of any of several, in topological order.

        >>> CausalGraph([("a", "b"), ("b", "c")]).descendants("a")
        ('b', 'c')
        """
        return self._beyond(self._dag, nodes)

    def ancestors(self, nodes: Node | Iterable[Node]) -> tuple[Node, ...]:
        """Return the nodes one or more edges upstream of a node, or of any of several, in topological order.

        >>> CausalGraph([("a", "b"), ("b", "c")]).ancestors("c")
        ('a', 'b')
        """
        return self._beyond(self._dag.reverse(copy=False), nodes)

    def to_networkx(self) -> nx.DiGraph:
        """Return a copy of the fitted DAG. Edges inside a block need not be causal, and have `dir="none"`.

        >>> list(CausalGraph([("a", "b")]).to_networkx().edges)
        [('a', 'b')]
        """
        dag = self._dag.copy()
        for block in self.blocks:
            nx.set_edge_attributes(dag.subgraph(block), "none", "dir")
        return dag

    def check_intervention(self, targets: Iterable[Node], outcomes: Iterable[Node] | None = None) -> None:
        """Raise unless setting `targets` in the fitted DAG has the true effect on `outcomes` (default: all nodes).

        The test is the sequential back-door criterion (Pearl and Robins, 1995), in the order of `nodes`. Where it
        fails, `identify` may still find a formula.

        Raises:
            KeyError: A name is not an observed node.
            UnidentifiedError: The answer depends on an unknown order or on a hidden cause. It is a `ValueError`.

        >>> CausalGraph([("t", "m"), ("m", "y")], bidirected=[("t", "y")]).check_intervention(["t"], ["m"])
        """
        asked = self.nodes if outcomes is None else read_nodes(self, outcomes)
        check_identified(self.declared, self._fitted, read_nodes(self, targets), asked)

    def identify(
        self,
        targets: Node | Iterable[Node],
        outcomes: Node | Iterable[Node],
        given: Node | Iterable[Node] = (),
        *,
        natural: Node | Iterable[Node] = (),
    ) -> Estimand:
        """Find a formula for P(outcomes | do(targets), given), by the ID algorithm (Shpitser and Pearl, 2006).

        Args:
            targets: The node or nodes to set.
            outcomes: The node or nodes whose joint distribution is asked for.
            given: Nodes observed after the intervention. A target stands for the value that it would have had, as in
                the effect on the treated.
            natural: The targets that are set by a function of the value that they would have had.

        Returns:
            An estimand that prints as a formula. Each of its factors is a fitted mechanism.

        Raises:
            UnidentifiedError: There is no formula. The message says why, and what can be asked instead.

        >>> CausalGraph([("t", "m"), ("m", "y")], bidirected=[("t", "y")]).identify("t", "y")
        P(y | do(t)) = sum_{t', m} P(t') P(m | t) P(y | t', m)
        """
        targets, outcomes, given, natural = (read_nodes(self, nodes) for nodes in (targets, outcomes, given, natural))
        if both := set(outcomes) & set(given):
            raise ValueError(f"{listing(both)} cannot be both an outcome and given.")
        if strays := set(natural) - set(targets):
            raise ValueError(f"natural must list targets, but {listing(strays)} is not set.")
        return identify(self.declared, self._fitted, targets, outcomes, given, natural)

    def adjustment_set(self, treatment: Node | Iterable[Node], outcome: Node | Iterable[Node]) -> tuple[Node, ...]:
        """Return a valid adjustment set from which no node can be dropped (Shpitser, VanderWeele and Robins, 2010).

        Raises:
            UnidentifiedError: No valid set exists. The message shows a path that cannot be blocked.

        >>> CausalGraph([("age", "t"), ("age", "y"), ("t", "y")]).adjustment_set("t", "y")
        ('age',)
        """
        from pyro_causalnf.graph.adjustment import adjustment_set  # which reads any graph, and so imports this module

        return adjustment_set(self, treatment, outcome)

    def instruments(self, treatment: Node, outcome: Node) -> dict[Node, tuple[Node, ...]]:
        """Find the observed nodes that bear on the treatment, and on the outcome only through it.

        These are the ancestral instruments of van der Zander, Textor and Liskiewicz (2015). They leave out a node
        that is tied to the treatment only once a collider is conditioned on.

        Returns:
            Each instrument, with a minimal set of nodes to condition on. The set is empty if none is needed.

        >>> edges = [("z", "t"), ("t", "y"), ("age", "z"), ("age", "y")]
        >>> CausalGraph(edges, bidirected=[("t", "y")]).instruments("t", "y")
        {'z': ('age',)}
        """
        if len(read_nodes(self, [treatment, outcome])) < 2:
            raise ValueError(f"{outcome!r} cannot be both a treatment and an outcome.")
        return find_instruments(self.declared, self._fitted, treatment, outcome)

    def check_paths(self, treatments: Iterable[Node], outcome: Node, mediators: Iterable[Node] = ()) -> None:
        """Raise unless the fitted paths from `treatments` to `outcome` are causal ones, as mediation needs.

        Paths among `mediators` need not be, since the indirect effect takes these nodes together.

        >>> CausalGraph([("a", "b"), ("b", "c")]).check_paths(["a"], "c")
        """
        treatments, mediators = read_nodes(self, treatments), set(read_nodes(self, mediators))
        self.check_intervention(treatments, [outcome])
        between = set(self.descendants(treatments)) & {outcome, *self.ancestors(outcome)}
        for block in self.blocks:
            tied = [node for node in block if node in between or node in treatments]
            if len(tied) > 1 and between.intersection(tied) and not mediators.issuperset(tied):
                joint = "" if {outcome, *treatments} & set(tied) else f", or for their joint one with mediators={tied}"
                raise UnidentifiedError(
                    f"Cannot split the effect on {outcome!r} by path: {listing(tied)} lie on its paths and share a "
                    f"hidden cause or have no known order. Ask for the total effect instead{joint}."
                )

    def __contains__(self, node: Node) -> bool:
        return node in self._position

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CausalGraph) and (self.declared, self.nodes) == (other.declared, other.nodes)

    def __hash__(self) -> int:
        return hash(self.nodes)

    def __repr__(self) -> str:
        extras = {"blocks": self.blocks, "unobserved": self.declared.unobserved, "selected": self.declared.selected}
        shown = {"nodes": self.nodes, "edges": self.edges} | {name: items for name, items in extras.items() if items}
        return f"CausalGraph({', '.join(f'{name}=[{listing(items)}]' for name, items in shown.items())})"

    @cached_property
    def _dag(self) -> nx.DiGraph:
        dag = nx.DiGraph()
        dag.add_nodes_from(self.nodes)
        dag.add_edges_from(self.edges)
        return dag

    def _sorted(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        return tuple(sorted(nodes, key=self._position.__getitem__))

    def _beyond(self, dag: nx.DiGraph, nodes: Node | Iterable[Node]) -> tuple[Node, ...]:
        return self._sorted(reachable(dag, {step for node in read_nodes(self, nodes) for step in dag.succ[node]}))


def read_nodes(graph: CausalGraph, nodes: Node | Iterable[Node]) -> tuple[Node, ...]:
    """Read one observed node or several."""
    is_lone = isinstance(nodes, str) or not isinstance(nodes, Iterable) or (isinstance(nodes, tuple) and nodes in graph)
    names = (nodes,) if is_lone else tuple(dict.fromkeys(nodes))
    for node in names:
        if node not in graph:
            note = f"Node {node!r} is declared unobserved. " if node in graph.declared.unobserved else ""
            raise KeyError(note + unknown("node", node, graph.nodes))
    return names


def _distinct(nodes: Iterable[Node]) -> Sequence[Node]:
    seen: dict[Node, None] = {}
    for node in nodes:
        if node in seen:
            raise ValueError(f"Node {node!r} appears twice. Give each node one name and one place.")
        seen[node] = None
    return list(seen)
