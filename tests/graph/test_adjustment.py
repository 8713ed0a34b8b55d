from itertools import combinations

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_causalnf import CausalGraph, UnidentifiedError
from pyro_causalnf.graph.adjustment import adjustment_set, check_adjustment_set
from pyro_causalnf.graph.identification import open_path

CLINIC = [("age", "t"), ("age", "y"), ("t", "m"), ("m", "y"), ("t", "c"), ("y", "c"), ("draw", "t"), ("m", "log")]
M_BIAS = CausalGraph([("t", "y"), ("m", "echo")], bidirected=[("t", "m"), ("m", "y")])


def test_the_set_found_is_minimal_and_near_the_outcome():
    assert adjustment_set(CLINIC, "t", "y") == ("age",)
    assert adjustment_set(M_BIAS, "t", "y") == ()
    fork = [("a", "t"), ("a", "b"), ("b", "y"), ("t", "y")]
    assert adjustment_set(fork, "t", "y") == ("b",)
    assert adjustment_set(fork, "t", "y", among=["a"]) == ("a",)


@pytest.mark.parametrize(
    ("graph", "adjust", "message"),
    [
        (CLINIC, ["age", "m"], "'m' is a mediator"),
        (CLINIC, ["age", "c"], "'c' is a collider"),
        (CLINIC, ["age", "log"], "'log' is a descendant"),
        (CLINIC, ["draw"], r"backdoor path t <- age -> y is open. Adjust for \['age'\]"),
        (CLINIC, ["y"], "'y' is itself"),
        (M_BIAS, ["m"], "'m' is a collider, and adjusting for it opens the path t <-> m <-> y"),
        (M_BIAS, ["echo"], "'echo' descends from the collider 'm', .* the path t <-> m <-> y"),
    ],
)
def test_a_wrong_set_is_refused_with_its_fault(graph, adjust, message):
    with pytest.raises(ValueError, match=message):
        check_adjustment_set(graph, "t", "y", adjust)


def test_hidden_confounding_is_refused():
    graph = CausalGraph([("u", "t"), ("u", "y"), ("t", "y")], unobserved=["u"])
    with pytest.raises(UnidentifiedError, match="t <- u -> y"):
        adjustment_set(graph, "t", "y")
    with pytest.raises(KeyError, match="'u'"):
        check_adjustment_set(graph, "t", "y", ["u"])


def test_a_node_that_may_be_a_mediator_is_not_adjusted_for():
    with pytest.raises(UnidentifiedError):
        adjustment_set(CausalGraph([("t", "y"), ("w", "y")], undirected=[("t", "w")]), "t", "y")
    confounders = CausalGraph([("a", "t"), ("b", "y"), ("t", "y")], undirected=[("a", "b")])
    assert adjustment_set(confounders, "t", "y") == ("b",)


@given(st.integers(0, 10_000))
def test_an_open_path_is_found_exactly_when_networkx_sees_dependence(seed):
    rng = np.random.default_rng(seed)
    dag = nx.DiGraph(np.triu(rng.random((9, 9)) < 0.3, 1))
    source, end, *adjusted = rng.permutation(9)[: rng.integers(2, 7)].tolist()
    path = open_path(dag, [source], {end}, adjusted)
    assert bool(path) != nx.is_d_separator(dag, source, end, set(adjusted))
    assert not path or ((path[0], path[-1]) == (source, end) and nx.is_simple_path(dag.to_undirected(), path))
    for before, node, after in zip(path, path[1:], path[2:], strict=False):
        if dag.has_edge(before, node) and dag.has_edge(after, node):
            assert {node, *nx.descendants(dag, node)} & set(adjusted)
        else:
            assert node not in adjusted


@settings(max_examples=40)
@given(st.integers(0, 10_000))
def test_a_set_is_accepted_exactly_when_regression_on_it_gives_the_effect(seed):
    rng = np.random.default_rng(seed)
    weights = np.tril(rng.uniform(0.5, 1.5, (6, 6)) * (rng.random((6, 6)) < 0.45), -1)
    graph = CausalGraph.from_adjacency(weights, rows="effects")
    total = np.linalg.inv(np.eye(6) - weights)
    covariance = total @ np.diag(rng.uniform(0.5, 2, 6)) @ total.T
    x, y, *others = rng.permutation(6).tolist()
    valid = []
    for adjust in (set(group) for size in range(5) for group in combinations(others, size)):
        inputs = [x, *adjust]
        slope = np.linalg.solve(covariance[np.ix_(inputs, inputs)], covariance[inputs, y])[0]
        if abs(slope - total[y, x]) < 1e-9:
            check_adjustment_set(graph, x, y, adjust)
            valid.append(adjust)
        else:
            with pytest.raises(ValueError, match="not valid"):
                check_adjustment_set(graph, x, y, adjust)
    if valid:
        assert set(adjustment_set(graph, x, y)) in valid
    else:
        with pytest.raises(UnidentifiedError):
            adjustment_set(graph, x, y)
