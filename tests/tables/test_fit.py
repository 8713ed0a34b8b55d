import copy
import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from causaldata import nhefs_complete

import pyro_causalnf as cnf

pytestmark = pytest.mark.filterwarnings("error::pyro_causalnf.CausalWarning")


def fit(data, graph=(("x", "y"),), **options):
    return cnf.fit(pd.DataFrame(data), graph, progress=False, **options)


def effect(model, data, node="x", outcome="y", values=(1, 0)):
    treated, control = (model.counterfactual(data, {node: value}, seed=0)[outcome] for value in values)
    return (treated - control).mean()


@pytest.mark.parametrize("seed", range(5))
def test_nhefs_gives_the_textbook_effect_without_a_warning(seed):
    data = nhefs_complete.load_pandas().data
    confounders = ["sex", "race", "age", "education", "smokeintensity", "smokeyrs", "exercise", "active", "wt71"]
    graph = [("qsmk", "wt82_71"), *((cause, node) for cause in confounders for node in ("qsmk", "wt82_71"))]
    assert effect(fit(data, graph, seed=seed), data, "qsmk", "wt82_71") == pytest.approx(3.46, abs=0.5)


@pytest.mark.parametrize("local_params", [False, True])
def test_fits_are_repeatable_and_touch_nothing_global(chain, local_params):
    state = torch.get_rng_state()
    with pyro.settings.context(module_local_params=local_params):
        first = fit(chain[:300], [("a", "b")])
        before = first.sample(20, seed=0)
        other = fit(-5 * chain[300:600], [("a", "b")])
        again = fit(chain[:300], [("a", "b")])
    assert before.equals(first.sample(20, seed=0)) and before.equals(again.sample(20, seed=0))
    assert other.sample(2000, seed=0).a.std() == pytest.approx(5, rel=0.15)
    assert torch.equal(state, torch.get_rng_state()) and not pyro.get_param_store().keys()


def test_threads_do_not_change_the_fit(mixed, mixed_graph, mixed_model, monkeypatch):
    monkeypatch.setattr("pyro_causalnf.learning.cores._ROWS_FOR_THREADS", (0,))
    torch.set_num_threads(2)
    try:
        model = fit(mixed, mixed_graph)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert model.log_prob(mixed).equals(mixed_model.log_prob(mixed))


@pytest.mark.parametrize(("shift", "scale"), [(1e9, 1), (0, 1e-9), (0, 1e9)])
def test_units_do_not_matter(chain, shift, scale):
    data = chain[["a", "b"]][:500]
    plain, moved = fit(data, [("a", "b")]), fit(shift + scale * data, [("a", "b")])
    answer = moved.counterfactual(shift + scale * data, {"a": shift + scale * 0.5})
    np.testing.assert_allclose((answer - shift) / scale, plain.counterfactual(data, {"a": 0.5}), atol=1e-3)
    np.testing.assert_allclose(
        moved.log_prob(shift + scale * data) + 2 * np.log(scale), plain.log_prob(data), atol=1e-3
    )


@pytest.mark.parametrize("levels", [(0, 1), (0.0, 1.0), (False, True), ("no", "yes")])
def test_a_binary_outcome_in_any_storage(levels):
    events = np.r_[np.arange(1000) < 100, np.arange(1000) < 300]
    data = pd.DataFrame({"x": np.repeat([0, 1], 1000), "y": np.array(levels)[events.astype(int)]})
    model = fit(data)
    treated, control = (model.sample(40_000, {"x": value}, seed=0).y for value in (1, 0))
    assert set(treated) == set(levels) and treated.dtype == data.y.dtype
    assert (treated == levels[1]).mean() - (control == levels[1]).mean() == pytest.approx(0.2, abs=0.01)


def test_samples_keep_their_zeros_and_their_support(rng):
    x = rng.normal(size=1500)
    data = {
        "x": x,
        "earnings": (rng.random(1500) > 0.4) * rng.lognormal(9 + 0.3 * x),
        "share": 1 / (1 + np.exp(x + rng.normal(size=1500))),
        "count": rng.poisson(np.exp(x / 2)),
        "credit": rng.lognormal(8, 0.7, 1500).astype(int),
    }
    drawn = fit(data, [("x", node) for node in list(data)[1:]]).sample(20_000, seed=0)
    assert (drawn.earnings == 0).mean() == pytest.approx(np.mean(data["earnings"] == 0), abs=0.015)
    assert drawn.drop(columns="x").min().min() == 0 and drawn.share.between(0, 1, "neither").all()
    assert drawn["count"].dtype == drawn.credit.dtype == np.int64


def test_unseen_whole_numbers_are_accepted(rng):
    x = 2 * rng.integers(10, 40, 400)
    model = fit({"x": x, "y": x + rng.normal(size=400)})
    assert model.counterfactual({"x": 47, "y": 47.0}, {"x": 49}).y[0] == pytest.approx(49, abs=0.1)


def test_renaming_and_reordering_levels_changes_nothing(mixed):
    # Seeded draws pair with labels in sorted order, which these names keep.
    names = {"red": "z", "green": "m", "blue": "a"}
    renamed = mixed.assign(colour=pd.Categorical(mixed.colour.map(names), ["m", "z", "unused", "a"]))
    one, other = (
        fit(data, [("t", "colour"), ("colour", "y")]).counterfactual(data, {"t": True}, seed=0)
        for data in (mixed, renamed)
    )
    assert one.y.equals(other.y) and list(one.colour.map(names)) == list(other.colour)
    shuffled = mixed.assign(colour=mixed.colour.map({"red": "a", "green": "z", "blue": "m"}))
    scores = (fit(data, [("t", "colour"), ("colour", "y")]).log_prob(data) for data in (mixed, shuffled))
    np.testing.assert_allclose(*scores, atol=1e-6)


def test_a_level_with_three_rows(rng):
    x = np.array(["rare"] * 3 + ["a", "b"] * 300)
    model = fit({"x": x, "y": (x == "b") + rng.normal(size=603)})
    assert (model.sample(20_000, seed=0).x == "rare").mean() == pytest.approx(3 / 603, abs=0.003)
    drawn = model.sample(2000, {"x": "rare"}, seed=0).y
    assert abs(drawn.mean()) < 1.5 and 0.7 < drawn.std() < 1.4


def test_a_constant_column_fits_and_setting_it_warns(rng):
    data = pd.DataFrame({"x": 3, "y": rng.normal(size=100)})
    model = fit(data)
    assert (model.sample(5).x == 3).all()
    with pytest.warns(cnf.CausalWarning, match="'x' is constant"):
        answer = model.counterfactual(data, {"x": 4})
    pd.testing.assert_frame_equal(answer, data.assign(x=4))


def test_dequantized_columns_are_fitted_as_continuous_and_floored(mixed):
    data = mixed[["t", "colour", "visits"]]
    model = fit(data, [("t", "colour"), ("t", "visits")], dequantize=True)
    assert not any(model.mechanism(node).domain.discrete for node in model.nodes)
    drawn = model.sample(5000, {"t": True}, seed=0)
    assert drawn.dtypes.equals(data.dtypes) and drawn.t.all() and set(drawn.colour) == set(data.colour)
    assert drawn.visits.mean() == pytest.approx(6, abs=0.5)
    pd.testing.assert_frame_equal(model.counterfactual(data[data.t], {"t": True}), data[data.t])
    pd.testing.assert_frame_equal(model.counterfactual(data, {"t": data.t}), data)


def test_weights_undo_a_biased_selection(rng):
    x = rng.normal(size=6000)
    data = pd.DataFrame({"x": x, "y": x + rng.normal(size=6000)})
    data["w"] = np.where(data.y > 0, 4.0, 1.0)
    data = data[rng.random(6000) < 1 / data.w]
    model = fit(data, weights="w")
    assert model.sample(20_000, seed=0).mean().abs().max() < 0.08 < -data.y.mean()
    np.testing.assert_allclose(fit(data, weights=1000 * data.w).log_prob(data), model.log_prob(data), atol=1e-6)


def test_a_frequency_table_counts_its_rows():
    table = {"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [900, 100, 700, 300]}
    np.testing.assert_allclose(np.exp(fit(table, counts="n").log_prob(table)), np.divide(table["n"], 2000), atol=0.002)
    with pytest.raises(ValueError, match="weights are the counts"):
        fit(table, counts="n").dataset(table, weights="n")


def test_rows_of_weight_zero_have_no_say(chain):
    data = pd.concat([chain[:200], chain[:5] + 1e6])
    weighted = fit(data, [("a", "b")], weights=np.arange(205) < 200)
    np.testing.assert_allclose(weighted.log_prob(chain), fit(chain[:200], [("a", "b")]).log_prob(chain), atol=1e-6)


@pytest.mark.parametrize("as_masks", [False, True])
def test_experiments_teach_the_children_and_not_the_node_that_was_set(rng, as_masks):
    z, is_set = rng.normal(size=2000), np.arange(2000) < 1000
    x = np.where(is_set, 6.0, z + rng.normal(size=2000))
    data = pd.DataFrame({"z": z, "x": x, "y": x + rng.normal(size=2000), "arm": np.where(is_set, "x", None)})
    model = fit(data, [("z", "x"), ("x", "y")], intervened={"x": is_set} if as_masks else "arm")
    drawn = model.sample(20_000, seed=0)
    assert drawn.x.mean() == pytest.approx(0, abs=0.15) and drawn.x.cov(drawn.z) == pytest.approx(1, abs=0.12)
    assert model.sample(5000, {"x": 6.0}, seed=0).y.mean() == pytest.approx(6, abs=0.1)


@pytest.mark.parametrize(
    ("change", "graph", "options", "message"),
    [
        (lambda data: data, [("a", "bb")], {}, "no column: 'bb'.*Did you mean 'b'.*'a', 'b', 'c', 'd'"),
        (lambda data: data[:0], [("a", "b")], {}, "empty"),
        (lambda data: data.set_index("a"), [("a", "b")], {}, "reset_index"),
        (lambda data: data[["a", "b", "a"]], [("a", "b")], {}, "more than one column named 'a'"),
        (lambda data: data.to_numpy(), [("a", "b")], {}, "DataFrame"),
        (lambda data: data, np.eye(4), {}, "orientation"),
        (lambda data: data, [("a", "b")], {"kinds": {"e": "integer"}}, "kinds.*'e'"),
        (lambda data: data, [("a", "b")], {"weights": "c"}, "at least 0"),
        (lambda data: data, [("a", "b")], {"weights": [1, 2]}, "one entry per row"),
        (lambda data: data, [("a", "b")], {"intervened": ["e"] * 50}, "intervened.*'e'"),
        (lambda data: data, [("a", "b")], {"intervened": ["a"] * 50}, "'a' is set in every row"),
    ],
)
def test_mistakes_are_named(chain, change, graph, options, message):
    with pytest.raises((KeyError, ValueError, TypeError), match=message):
        cnf.fit(change(chain[:50]), graph, progress=False, **options)


def test_labels_need_not_be_strings(chain):
    data = chain[:100].set_axis([0, 1, 2, 3], axis=1)
    assert list(fit(data, nx.DiGraph([(0, 1)])).sample(3, {0: 0.5})) == [0, 1]


def test_progress_is_shown_only_on_request(chain, capsys):
    fit(chain[:50], [("a", "b")])
    assert not capsys.readouterr().err
    cnf.fit(chain[:50], [("a", "b")], progress=True)
    assert "Fitting" in capsys.readouterr().err


def test_the_print_out_shows_kinds_and_mechanisms(mixed_model):
    lines = {line.split()[0]: line for line in repr(mixed_model).splitlines()}
    assert "categorical" in lines["colour"] and "'low', 'mid', 'high'" in lines["grade"] and "mass at 0" in lines["pay"]
    assert mixed_model.mechanism("y").describe() in lines["y"]
    assert mixed_model.summary().kind.to_dict() == mixed_model.kinds


def test_a_model_can_be_copied_and_pickled(mixed_model):
    for twin in (copy.deepcopy(mixed_model), pickle.loads(pickle.dumps(mixed_model))):
        assert twin.sample(20, seed=0).equals(mixed_model.sample(20, seed=0))
