"""The ID algorithm (Tian and Pearl, 2002), with conditional effects (Shpitser and Pearl, 2006).

A district is a group of nodes that hidden causes tie. Its kernel is its distribution when all other nodes are set. The
fitted conditionals of a whole district multiply to its kernel, and those of smaller ones are derived from that.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import networkx as nx

from pyro_causalnf.graph.condensation import Condensation, ancestry
from pyro_causalnf.graph.declaration import Declaration, Node
from pyro_causalnf.graph.estimand import Estimand, Factor, Ratio, Step, Variable, factors

__all__ = ["find_estimand"]


@dataclass(frozen=True)
class _Conditional:
    """A node's distribution under a `kernel`, with the `summed` nodes integrated out and the others given."""

    kernel: "_Kernel"
    summed: frozenset[Node]


_Term = _Conditional | Literal["fitted", "arbitrary"]
_Kernel = dict[Node, _Term]


def find_estimand(
    declared: Declaration,
    fitted: Condensation,
    targets: Collection[Node],
    outcomes: Collection[Node],
    given: Collection[Node] = (),
    natural: Collection[Node] = (),
) -> Estimand | None:
    """Return a formula for P(outcomes | do(targets), given), or None if there is none.

    The targets in `natural` are set by a function of their own values. For a target in `given`, that value is given.
    """
    graph, natural = _Projection(declared, fitted), {*natural, *set(targets).intersection(given)}
    estimand = graph.estimand(targets, outcomes, given, natural, ())
    if estimand is None and given and not natural:
        return graph.estimand(targets, outcomes, given, natural, graph.exchangeable(targets, outcomes, given))
    return estimand


class _Projection:
    """The declared graph, seen from its observed nodes."""

    def __init__(self, declared: Declaration, fitted: Condensation) -> None:
        self.fitted, self.causes = fitted, declared.possible_causes()
        self.position = {node: index for index, node in enumerate(fitted.parents)}
        self.confounding = nx.DiGraph(edge for edge in fitted.latent_dag.edges if edge[0] not in self.position)
        self.confounding.add_nodes_from(self.position)
        self.uses: Counter[Node] = Counter()

    def estimand(
        self,
        targets: Collection[Node],
        outcomes: Collection[Node],
        given: Collection[Node],
        natural: set[Node],
        exchanged: Collection[Node],
    ) -> Estimand | None:
        """Multiply the kernels of the districts of the outcomes' remaining ancestors."""
        cut = {*targets, *exchanged} - natural
        bearing = self.ancestors({*outcomes, *given} - cut, self.position.keys() - cut)
        known, wholes = bearing | cut, self.districts(self.position)
        # Summing over a district that the query does not touch keeps its nodes at values that the data show.
        aside = {node for whole in wholes if whole.isdisjoint(known) for node in whole}
        whole_of = {node: whole for whole in wholes for node in whole}
        self.uses = Counter(known)
        shared, own = {node: Variable(node) for node in known}, self.fresh(natural & bearing)
        terms: list[tuple[int, bool, list[Step]]] = [
            (self.position[node], True, [Factor(shared[node], (own[node],) if node in own else (), "set")])
            for node in cut | own.keys()
        ]
        for district in self.districts(bearing):
            # A kernel cannot hold a target's own value, and give its children another.
            if any(t in self.ancestors(district - {t}, {t}) for t in district & natural):
                return None
            if (kernel := self.kernel(district, whole_of[next(iter(district))], aside)) is None:
                return None
            kernel = self.closed(kernel, district, known)
            scope = shared | {t: own[t] for t in district & natural} | self.fresh(kernel.keys() - district)
            terms += [(self.position[v], v not in district, self.steps(v, kernel[v], scope)) for v in kernel]
        steps = tuple(step for *_, some in sorted(terms, key=lambda term: term[:2]) for step in some)
        return Estimand(
            self.sorted(targets), self.sorted(outcomes), self.sorted(given), steps, self.sorted(exchanged), own
        )

    def exchangeable(self, targets: Collection[Node], outcomes: Collection[Node], given: Collection[Node]) -> set[Node]:
        """Return the given nodes that may be set instead, by rule 2 of the do-calculus."""
        dag, found = self.fitted.latent_dag, set[Node]()
        for node in set(given).difference(*self.fitted.unordered):
            severed = nx.restricted_view(dag, [*targets, *found], dag.out_edges(node))
            if nx.is_d_separator(severed, {node}, set(outcomes) - set(targets), set(given) - found - {node}):
                found.add(node)
        return found

    def kernel(self, district: set[Node], whole: set[Node], aside: set[Node]) -> _Kernel | None:
        """Return terms whose product, summed over the other nodes, is the district's kernel. None means a hedge."""
        kernel: _Kernel = dict.fromkeys(self.sorted(whole if whole == district else whole | aside), "fitted")
        while (ancestral := self.ancestors(district, kernel)) != district:
            smaller = next(nodes for nodes in self.districts(ancestral) if nodes >= district)
            if len(smaller) == len(kernel):
                return None
            kernel = {node: self.conditional(kernel, node, ancestral) for node in self.sorted(smaller)}
        return self.pruned(kernel, district)

    def conditional(self, kernel: _Kernel, node: Node, ancestral: set[Node]) -> _Term:
        """Return a node's distribution given the earlier ones of `ancestral`, with only the terms that bear on it."""
        kernel = self.pruned(kernel, {v for v in ancestral if self.position[v] <= self.position[node]})
        families = {v: ({v} | self.reads(v, term)) & kernel.keys() - ancestral for v, term in kernel.items()}
        summed = set(families[node])
        while more := {v for family in families.values() if family & summed for v in family} - summed:
            summed |= more
        terms = {v: term for v, term in kernel.items() if families[v] & summed}
        return _Conditional(terms, frozenset(summed)) if summed else kernel[node]

    def closed(self, kernel: _Kernel, district: set[Node], known: set[Node]) -> _Kernel:
        """Add a term for each node that the terms read, although their sum does not depend on it."""

        def with_free(terms: _Kernel) -> _Kernel:
            free = set().union(*map(self.reads, terms, terms.values())) - known - terms.keys()
            return {node: terms.get(node, "arbitrary") for node in self.sorted({*terms, *free})}

        if kernel.keys() == district:
            # Then no single term depends on it either. Inside a ratio it is weighted towards values with overlap.
            for node, term in kernel.items():
                if isinstance(term, _Conditional):
                    terms = with_free(term.kernel)
                    kernel[node] = _Conditional(terms, term.summed | (terms.keys() - term.kernel.keys()))
        return with_free(kernel)

    def steps(self, node: Node, term: _Term, scope: Mapping[Node, Variable], is_scored: bool = False) -> list[Step]:
        """Write a term out, with new variables for the nodes that it sums over."""
        if term == "arbitrary":
            return [Factor(scope[node], (), "arbitrary")]
        if not isinstance(term, _Conditional):
            factor = Factor(scope[node], tuple(scope[parent] for parent in self.fitted.parents[node]), "drawn")
            return [replace(factor, role="scored") if is_scored else factor]
        summed = self.fresh(term.summed)
        scope = {**scope, **summed}
        earlier = (self.steps(v, inner, scope, v not in summed) for v, inner in term.kernel.items() if v != node)
        weights = tuple(step for some in earlier for step in some)
        target = self.steps(node, term.kernel[node], scope, is_scored)
        if is_scored or any(factor.role == "scored" for factor in factors(weights)):
            return [Ratio(tuple(summed.values()), weights, tuple(target))]
        return [*weights, *target]

    def reads(self, node: Node, term: _Term) -> set[Node]:
        """Return the other nodes that a term is a function of."""
        if isinstance(term, _Conditional):
            return set(term.kernel).union(*map(self.reads, term.kernel, term.kernel.values())) - term.summed - {node}
        return set(self.fitted.parents[node] if term == "fitted" else ())

    def pruned(self, kernel: _Kernel, wanted: set[Node]) -> _Kernel:
        """Drop the terms that sum to one."""
        needed = set(wanted)
        for node in reversed(kernel):
            if node in needed:
                needed |= self.reads(node, kernel[node])
        return {node: term for node, term in kernel.items() if node in needed}

    def fresh(self, nodes: Iterable[Node]) -> dict[Node, Variable]:
        variables = {node: Variable(node, self.uses[node]) for node in self.sorted(nodes)}
        self.uses.update(iter(variables))
        return variables

    def ancestors(self, nodes: Collection[Node], within: Collection[Node]) -> set[Node]:
        """Return the nodes, and their ancestors by paths whose other observed nodes lie `within`."""
        view = nx.subgraph_view(self.causes, filter_node=lambda v: v in nodes or v in within or v not in self.position)
        return ancestry(view, nodes) & self.position.keys()

    def districts(self, nodes: Collection[Node]) -> list[set[Node]]:
        tied = self.confounding.subgraph(ancestry(self.confounding, nodes))
        groups = (group & self.position.keys() for group in nx.weakly_connected_components(tied))
        return sorted(groups, key=lambda group: min(map(self.position.__getitem__, group)))

    def sorted(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        return tuple(sorted(nodes, key=self.position.__getitem__))
