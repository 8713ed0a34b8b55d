"""The ID algorithm: its verdicts against y0, and its formulas against enumeration of binary models."""

from itertools import combinations, permutations, product
from math import prod

import networkx as nx
import numpy as np
import pytest

from pyro_causalnf.graph import CausalGraph, UnidentifiedError, read_graph
from pyro_causalnf.graph.estimand import Ratio, Variable

NAPKIN = "w -> b -> t -> y; t <-> w <-> y"
# Its formula has a ratio inside a ratio.
NESTED = "a -> b -> c -> d -> e -> f; a <-> c; a <-> e; a <-> f; c <-> f; c <-> e"


def random_query(seed, size=5, **chances):
    rng = np.random.default_rng(seed)
    names = [str(name) for name in rng.permutation(list("abcdefg"[:size]))]
    pairs = list(combinations(range(size), 2))

    def some(chance):
        return [(names[i], names[j]) for i, j in pairs if rng.random() < chance(j - i)]

    edges = some(lambda gap: 0.8 if gap == 1 else 0.12)
    bidirected = some(lambda gap: 0.1 if gap == 1 else 0.45)
    undirected = some(lambda gap: chances.get("undirected", 0) * (gap == 1))
    hidden = [name for name in names[:2] if rng.random() < chances.get("unobserved", 0)]
    graph = CausalGraph(edges, nodes=names, bidirected=bidirected, undirected=undirected, unobserved=hidden)
    rest = [str(name) for name in rng.permutation([name for name in names[:-1] if name not in hidden])]
    count = 1 + (rng.random() < 0.3)
    return graph, rest[:count], names[-1:], rest[count : count + rng.integers(3)], names


class Binary:
    """A random model that a graph allows, with one binary cause behind each edge that has no single direction."""

    def __init__(self, graph, order, seed):
        declared, rng = graph.declared, np.random.default_rng(seed)
        self.graph, pairs = graph, [*declared.bidirected, *declared.undirected]
        edges = [*declared.edges, *(sorted(pair, key=order.index) for pair in declared.undirected)]
        edges += [(index, node) for index, pair in enumerate(pairs) for node in pair]
        self.parents = {node: [a for a, b in edges if b == node] for node in [*range(len(pairs)), *order]}
        self.tables = {node: rng.uniform(0.05, 0.95, [2] * len(own)) for node, own in self.parents.items()}
        self.states = dict(
            zip(self.parents, np.indices([2] * len(self.parents)).reshape(len(self.parents), -1), strict=True)
        )
        self.observed, self.known = self.joint({}), {}

    def joint(self, do):
        """The chance of each state. A target's state is the value that it would have had."""
        read = self.states | {node: rule(self.states[node]) for node, rule in do.items()}
        ones = {node: table[tuple(read[p] for p in self.parents[node])] for node, table in self.tables.items()}
        return prod(np.where(self.states[node], one, 1 - one) for node, one in ones.items())

    def chance(self, joint, event, given):
        def mass(values):
            return (joint * prod(self.states[node] == value for node, value in values.items())).sum()

        return mass(event | given) / mass(given)

    def total(self, steps, values, do):
        """Sum a formula over the variables that have no value."""
        if not steps:
            return 1.0
        step, *rest = steps
        if isinstance(step, Ratio):
            return self.total([*step.weights, *step.target, *rest], values, do) / self.total(step.weights, values, do)
        variable = step.variable
        if step.role == "set":
            value = do[variable.node](values[step.parents[0]] if step.parents else 0)
            return self.total(rest, values | {variable: value}, do)
        parents = {parent.node: values[parent] for parent in step.parents}
        if (key := (variable.node, *parents.items())) not in self.known:
            self.known[key] = self.chance(self.observed, {variable.node: 1}, parents)
        chances = 1 - self.known[key], self.known[key]
        states = [values[variable]] if variable in values else [0, 1]
        return sum(chances[state] * self.total(rest, values | {variable: state}, do) for state in states)

    def check(self, estimand, do):
        for states in product([0, 1], repeat=len(estimand.given)):
            given = dict(zip(estimand.given, states, strict=True))
            rules = do | {node: lambda _, value=given[node]: value for node in estimand.exchanged}
            values = {estimand.variable(node): value for node, value in given.items()}
            event = dict.fromkeys(estimand.outcomes, 1)
            found = self.total(estimand.steps, values | {Variable(node): 1 for node in event}, rules)
            found /= self.total(estimand.steps, values, rules) if given else 1
            assert found == pytest.approx(self.chance(self.joint(do), event, given)), (self.graph.declared, estimand)


def to_one(value):
    return 0 * value + 1


def flipped(value):
    return 1 - value


def attempt(graph, *query, **options):
    try:
        return graph.identify(*query, **options)
    except UnidentifiedError:
        return None


def is_separated(graph, a, b, *, conditions):
    dag = nx.DiGraph(graph.directed)
    dag.add_edges_from((pair, node) for pair in graph.undirected.edges for node in pair)
    return nx.is_d_separator(dag, {a}, {b}, set(conditions))


def test_verdicts_agree_with_y0(monkeypatch):
    y0 = pytest.importorskip("y0.algorithm.identify")
    from y0.dsl import Variable as Name
    from y0.graph import NxMixedGraph

    # The d-separation of y0 0.2, which only conditional effects use, is wrong at colliders of bidirected edges.
    monkeypatch.setattr(y0.id_c, "are_d_separated", is_separated)
    verdicts = []
    for seed in range(300):
        graph, targets, outcomes, given, names = random_query(seed, size=5 + seed % 3)
        # y0 loses a node that has no edge left, so each gets a cause of its own, which changes no verdict.
        edges = [*graph.declared.edges, *((name + "_noise", name) for name in names)]
        theirs = NxMixedGraph.from_str_edges(directed=edges, undirected=graph.declared.bidirected)
        if seed % 2:
            outcomes, given = outcomes + given, []
        sets = [set(map(Name, nodes)) or None for nodes in (targets, outcomes, given)]
        verdicts.append(attempt(graph, targets, outcomes, given) is not None)
        assert verdicts[-1] == (y0.identify_outcomes(theirs, *sets) is not None), (graph.declared, targets, given)
    assert 60 < sum(verdicts) < 240


@pytest.mark.parametrize("chances", [{}, {"unobserved": 0.4}, {"undirected": 0.2}])
def test_formulas_agree_with_enumeration(chances):
    answered = 0
    for seed in range(150):
        graph, targets, outcomes, given, names = random_query(seed, **chances)
        truth = Binary(graph, names, seed)
        for rule, natural, own in [(to_one, [], []), (flipped, targets, []), (to_one, [], targets[:1])]:
            if estimand := attempt(graph, targets, outcomes, given + own, natural=natural):
                answered += 1
                truth.check(estimand, dict.fromkeys(targets, rule))
    assert answered > 100


@pytest.mark.parametrize(
    ("text", "order"), [(NAPKIN, "wbty"), (NAPKIN + "; z -> {w t y}", "zwbty"), (NESTED, "abcdef")]
)
def test_ratios_agree_with_enumeration(text, order):
    graph = read_graph(f"dag {{ {text} }}")
    truth = Binary(graph, list(order), 0)
    estimands = list(filter(None, (attempt(graph, *pair) for pair in permutations(order, 2))))
    assert any(isinstance(step, Ratio) for estimand in estimands for step in estimand.steps)
    for estimand in estimands:
        truth.check(estimand, dict.fromkeys(estimand.targets, to_one))


def test_formulas_are_printed():
    assert str(read_graph(f"dag {{ {NAPKIN} }}").identify("t", "y")) == (
        "P(y | do(t)) = [sum_{w, b} P(w) P(b) P(t | w, b) P(y | w, b, t)] / [sum_{w, b} P(w) P(b) P(t | w, b)]"
    )


def test_refusals_say_what_can_be_asked():
    with pytest.raises(UnidentifiedError, match=r"t <-> y.*instrument='z'\).*scm.bounds\(df, 'y'"):
        read_graph("dag { z -> t -> y; t <-> y }").identify("t", "y")
    napkin = read_graph(f"dag {{ {NAPKIN} }}")
    with pytest.raises(UnidentifiedError, match=r"outcomes=\['y'\]"):
        napkin.identify("t", ["w", "b", "y"])
    with pytest.raises(UnidentifiedError, match=r"open given 'w'.*whole population"):
        napkin.identify("t", "y", given="w")
