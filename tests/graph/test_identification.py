"""The fitted DAG and its refusals, against linear-Gaussian closed forms."""

from itertools import combinations, permutations

import numpy as np
import pytest

from pyro_causalnf.graph import CausalGraph, UnidentifiedError, read_graph


class Linear:
    """x = B x + u, with u ~ N(mean, noise)."""

    def __init__(self, nodes, weights, noise, mean):
        self.index = {node: i for i, node in enumerate(nodes)}
        self.weights, self.noise, self.mean = weights, noise, mean

    def law(self, nodes, targets=()):
        free = np.array([node not in targets for node in self.index])
        solve = np.linalg.inv(np.eye(len(free)) - free[:, None] * self.weights)[[self.index[n] for n in nodes]]
        shifted = self.mean.copy()
        shifted[[self.index[node] for node in sorted(targets)]] = 1.0 + np.arange(len(targets))
        return np.column_stack([solve @ shifted, solve @ (np.outer(free, free) * self.noise) @ solve.T])


def true_model(graph, rng):
    """Draw a model that the declared graph allows. Blocks get feedback and confounding at once."""
    declared = graph.declared
    index = {node: i for i, node in enumerate(declared.nodes)}
    weights, noise = np.zeros((len(index), len(index))), np.eye(len(index))
    groups = declared.undirected + declared.blocks
    for cause, effect in [*declared.edges, *(pair for group in groups for pair in permutations(group, 2))]:
        weights[index[effect], index[cause]] = rng.uniform(0.2, 0.6) * rng.choice([-1, 1])
    for group in declared.bidirected + groups:
        loading = np.isin(declared.nodes, group) * rng.uniform(0.5, 1.5, len(index))
        noise += np.outer(loading, loading)
    mean = np.zeros(len(index))
    for node in declared.selected:  # keep the rows in which a noisy reading of the node is 1
        reading = np.linalg.inv(np.eye(len(index)) - weights)[index[node]]
        gain = noise @ reading / (reading @ noise @ reading + 0.1)
        mean, noise = mean + gain * (1 - reading @ mean), noise - np.outer(gain, reading @ noise)
    return Linear(declared.nodes, weights, noise, mean)


def fitted_model(graph, truth):
    """Regress each node on its fitted parents, with unlimited data."""
    law = truth.law(graph.nodes)
    mean, covariance = law[:, 0], law[:, 1:]
    weights = np.zeros_like(covariance)
    for i, node in enumerate(graph.nodes):
        parents = [graph.nodes.index(parent) for parent in graph.parents(node)]
        weights[i, parents] = np.linalg.solve(covariance[np.ix_(parents, parents)], covariance[parents, i])
    residual = np.eye(len(mean)) - weights
    return Linear(graph.nodes, weights, np.diag(np.diag(residual @ covariance @ residual.T)), residual @ mean)


def is_right(graph, targets, outcomes, seed=0):
    truth = true_model(graph, np.random.default_rng(seed))
    return np.allclose(fitted_model(graph, truth).law(outcomes, targets), truth.law(outcomes, targets), 1e-7, 1e-9)


def is_accepted(graph, targets, outcomes):
    try:
        graph.check_intervention(targets, outcomes)
    except UnidentifiedError:
        return False
    return True


def random_graph(seed, partial):
    rng = np.random.default_rng(seed)
    names = [str(name) for name in rng.permutation(list("abcdef"))]

    def some(items, chance):
        return [item for item in items if rng.random() < chance]

    pairs = list(combinations(names, 2))
    return CausalGraph(
        some(pairs, 0.3),
        nodes=names,
        bidirected=some(pairs, 0.12),
        unobserved=some(names[:4], 0.25),
        undirected=some(pairs, 0.1 * partial),
        selected=some(names, 0.07 * partial),
    )


@pytest.mark.parametrize(
    ("text", "targets", "outcomes", "answered"),
    [
        pytest.param("t -> y; t <-> a <-> y", "t", "y", True, id="M-bias"),
        pytest.param("t -> y; t <- u -> a <- v -> y; u [latent]; v [latent]", "t", "y", True, id="M-bias, named"),
        pytest.param("t -> y; t <-> a <-> y", "t", "ay", False, id="M-bias, with the collider"),
        pytest.param("t -> y; t <-> y", "t", "y", False, id="confounded pair"),
        pytest.param("t -> m -> y; t <-> y", "t", "y", False, id="front door"),
        pytest.param("t -> m -> y; t <-> y", "t", "m", True, id="front door, first step"),
        pytest.param("t -> m -> y; t <-> y", "m", "ty", True, id="front door, second step"),
        pytest.param("z -> t -> y; t <-> y", "z", "ty", True, id="instrument"),
        pytest.param("t -> u -> y; u [latent]", "t", "y", True, id="hidden mediator"),
        pytest.param("t -> u -> {a b}; u [latent]", "t", "ab", True, id="hidden mediator of two"),
        pytest.param("u -> t -> y; u [latent]", "t", "y", True, id="hidden parent of one"),
        pytest.param("t [exposure]; t <-> z; {t z} -> y", "t", "yz", True, id="back door through a hidden cause"),
        pytest.param("a -- b; {a b} -> t -> y; a -> y", "t", "aby", True, id="block of confounders"),
        pytest.param("x -> a; a -- b; {a b} -> y", "x", "aby", True, id="upstream of a block"),
        pytest.param("a -- b; {a b} -> y", "ab", "y", True, id="whole block"),
        pytest.param("a -- b; {a b} -> y", "a", "y", False, id="first of a block"),
        pytest.param("a -- b; {a b} -> y", "b", "y", False, id="last of a block"),
        pytest.param("a -- b; a -> y", "a", "y", True, id="rest of the block is irrelevant"),
        pytest.param("a -- b; a -> y; b <-> y", "ab", "y", False, id="whole block, confounded"),
        pytest.param("a -- b; a -> c -> b; b -> y", "abc", "y", True, id="block that grows when condensed"),
        pytest.param("a -- u; {a u} -> y; u [latent]", "a", "y", False, id="hidden member"),
        pytest.param("t -> y -> s; s [selected, latent]", "t", "y", False, id="selection on the outcome"),
        pytest.param("z -> {t y s}; t -> y; s [selected, latent]", "t", "y", True, id="selection on a confounder"),
    ],
)
def test_named_cases(text, targets, outcomes, answered):
    graph = read_graph(f"dag {{ {text} }}")
    assert is_accepted(graph, list(targets), list(outcomes)) == answered
    assert is_right(graph, list(targets), list(outcomes)) == answered


@pytest.mark.parametrize("partial", [False, True])
def test_fitted_dag_holds_the_observed_law_and_accepted_answers_are_right(partial):
    accepted = 0
    for seed in range(120):
        graph = random_graph(seed, partial)
        assert is_right(graph, [], graph.nodes, seed), graph.declared
        for targets in [*combinations(graph.nodes, 1), *combinations(graph.nodes, 2)]:
            rest = [node for node in graph.nodes if node not in targets]
            for outcomes in [rest, rest[-1:]]:
                if outcomes and is_accepted(graph, targets, outcomes):
                    accepted += 1
                    assert is_right(graph, targets, outcomes, seed), (graph.declared, targets, outcomes)
    assert accepted > 1000


def test_under_hidden_causes_only_wrong_answers_are_refused():
    refused = 0
    for seed in range(150):
        graph = random_graph(seed, partial=False)
        for target, outcome in permutations(graph.nodes, 2):
            if not is_accepted(graph, [target], [outcome]):
                refused += 1
                assert not is_right(graph, [target], [outcome], seed), (graph.declared, target, outcome)
    assert refused > 100


def test_refusals_give_their_reason():
    with pytest.raises(UnidentifiedError, match=r"'t' does to 'y'.*t <- u -> y.*not identified"):
        read_graph("dag { u [latent]; t <- u -> y; t -> y }").check_intervention(["t"])
    with pytest.raises(UnidentifiedError, match=r"order inside the block 'a', 'b' is unknown.*whole block"):
        read_graph("dag { a -- b }").check_intervention(["b"])
    with pytest.raises(UnidentifiedError, match="selected on 's'"):
        read_graph("dag { t -> y -> s; s [selected] }").check_intervention(["t"], ["y"])


def test_a_refusal_that_another_order_would_lift_names_that_order():
    graph = read_graph("dag { t <-> z; {t z} -> y }")
    with pytest.raises(UnidentifiedError, match=r"with_order\(\['z', 't'\]\)"):
        graph.check_intervention(["t"], ["y"])
    reordered = graph.with_order(["z", "t"])
    assert is_accepted(reordered, ["t"], ["y"]) and is_right(reordered, ["t"], ["y"])


@pytest.mark.parametrize(
    ("text", "causal"),
    [
        ("a -- b; {a b} -> {t m y}; t -> m -> y; t -> y", True),
        ("t -> m -> y; t -> y; m <-> y", False),
        ("t -> {m n} -> y; m -- n", False),
        ("t -> m -> y; t -> y; m <-> a <-> y; a -> m", False),
    ],
)
def test_paths_are_split_only_where_they_are_causal(text, causal):
    graph = read_graph(f"dag {{ {text} }}")
    graph.check_intervention(["t"], ["y"])
    if causal:
        graph.check_paths(["t"], "y")
    else:
        with pytest.raises(UnidentifiedError, match="by path"):
            graph.check_paths(["t"], "y")


def test_the_front_door_is_not_called_unidentifiable():
    with pytest.raises(UnidentifiedError, match=r"identifies the distribution.*effect, dose_response and sample"):
        CausalGraph([("t", "m"), ("m", "y")], bidirected=[("t", "y")]).check_intervention(["t"], ["y"])


def instrument_ratio(truth, z, t, y, given):
    covariance = truth.law([z, t, y, *given])[:, 1:]
    _, first, reduced = covariance[0, :3] - covariance[0, 3:] @ np.linalg.solve(covariance[3:, 3:], covariance[3:, :3])
    return reduced / first if abs(first) > 1e-9 else np.nan


@pytest.mark.parametrize("partial", [False, True])
def test_instruments_give_the_true_effect_and_one_is_found_if_any_exists(partial):
    found = 0
    for seed in range(60):
        graph = random_graph(seed, partial)
        truth = true_model(graph, np.random.default_rng(seed))
        centred = Linear(truth.index, truth.weights, truth.noise, 0 * truth.mean)
        for t, y in ((a, b) for a in graph.nodes for b in graph.descendants(a)):
            slope, instruments = centred.law([y], [t])[0, 0], graph.instruments(t, y)
            found += len(instruments)
            for z, given in instruments.items():
                assert np.isclose(instrument_ratio(truth, z, t, y, given), slope), (graph.declared, t, y)
            if not instruments and not partial:
                before = [node for node in graph.nodes if node not in (t, *graph.descendants(t))]
                for z, *given in (nodes for k in (1, 2, 3) for nodes in permutations(before, k)):
                    assert not np.isclose(instrument_ratio(truth, z, t, y, given), slope), (graph.declared, t, y)
    assert found > 30
