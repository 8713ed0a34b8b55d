"""Numbers that the fitted table never held, and numbers that it should not have held."""

import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf
from pyro_causalnf.tables.columns.wild import wild_values

GRAPH = [("x", "t"), ("x", "m"), ("x", "y"), ("t", "m"), ("t", "y"), ("m", "y")]
TREAT = {"do": {"t": 1}, "versus": {"t": 0}, "seed": 0}


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(1)
    x = rng.normal(size=1000)
    t = (rng.logistic(size=1000) < x) * 1
    m = 0.5 * t + 0.5 * x + rng.normal(size=1000)
    return pd.DataFrame({"x": x, "t": t, "m": m, "y": 0.5 * t + m + 2 * x + rng.normal(size=1000)})


@pytest.fixture(scope="module")
def clean(study):
    return cnf.fit(study, GRAPH, progress=False)


def spoilt(table, column, value):
    return table.assign(**{column: table[column].mask(table.index == 0, value)})


@pytest.mark.parametrize(("column", "value"), [("x", 9999), ("x", 61.3), ("t", 99), ("m", -999)])
def test_a_wild_cell_is_read_as_missing(study, clean, column, value, tmp_path):
    table = spoilt(study, column, value)
    with pytest.warns(UserWarning, match=f"'{column}' holds {value}.*missing"):
        cnf.fit(table, GRAPH, progress=False).save(tmp_path / "model")
    found, expected = cnf.load(tmp_path / "model").effect(table, "y", **TREAT), clean.effect(study, "y", **TREAT)
    assert (found.low, found.high) == pytest.approx((expected.low, expected.high), abs=0.03)


def test_a_wild_outcome_is_refused_until_it_is_called_real(study):
    table = spoilt(study, "y", 9999)
    with pytest.warns(UserWarning, match="9999"):
        scm = cnf.fit(table, GRAPH, progress=False)
    with pytest.raises(ValueError, match=r"'y' holds 9999.*NaN.*cnf.Domain"):
        scm.effect(table, "y", **TREAT)
    effect = cnf.fit(table, GRAPH, kinds={"y": cnf.Domain()}, progress=False).effect(table, "y", **TREAT)
    assert effect.high - effect.low > 10


@pytest.mark.parametrize("column", ["x", "y"])
def test_a_wild_cell_of_a_new_table_is_named(study, clean, column):
    with pytest.raises(ValueError, match=f"'{column}' holds 9999.*NaN"):
        clean.effect(spoilt(study, column, 9999), "y", **TREAT)


@pytest.mark.parametrize("rows", [30, 300, 3000])
def test_heavy_tails_and_rare_large_costs_are_not_wild(rows):
    rng = np.random.default_rng(7)
    for _ in range(20):
        costs = rng.lognormal(size=rows) * np.where(np.arange(rows) < 4, 1000, 1)
        claims = (rng.random(rows) < 0.1) * rng.lognormal(0, 1.5, rows)
        for values in (rng.lognormal(0, 2, rows), rng.pareto(1.5, rows), rng.poisson(0.1, rows) * 1.0, costs, claims):
            assert not wild_values(values, np.ones(rows))


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"z": rng.normal(size=2000), "t": rng.integers(2, size=2000)})
    table["x"] = np.array([0, 1, 2, 4])[np.digitize(table.z + rng.logistic(size=2000), [-1, 0, 1])]
    table["y"] = table.t * table.x + rng.normal(size=2000)
    return table, cnf.fit(table, [("z", "x"), ("x", "y"), ("t", "y")], progress=False)


@pytest.mark.filterwarnings("error")
def test_children_read_an_unseen_count_as_it_is(counts):
    table, scm = counts
    effect = scm.effect(pd.DataFrame({"x": [3]}), "y", per_row=True, **TREAT)
    assert effect.estimate.iloc[0] == pytest.approx(3, abs=0.3)
    assert scm.sample(2000, {"x": 1.5, "t": 1}, seed=0).y.mean() == pytest.approx(1.5, abs=0.15)
    effect = scm.effect(table, "y", do={"x": 3}, versus={"x": 0}, seed=0)
    assert effect.low < 3 * table.t.mean() < effect.high < effect.low + 0.5


def test_an_unseen_count_has_the_noise_and_the_mass_of_the_nearest_level(counts):
    scm, rows = counts[1], pd.DataFrame({"z": 0.0, "x": [3] * 2000})
    assert scm.log_prob({"x": 3}).iloc[0] == pytest.approx(scm.log_prob({"x": 2}).iloc[0])
    moved = scm.counterfactual(rows, {"z": 0.2}, seed=0).x
    assert set(moved) == {3, 4}
    # The thresholds are 0 and 1, and the noise is logistic.
    assert (moved == 4).mean() == pytest.approx(0.178, abs=0.05)


def test_the_handlers_take_an_unseen_count(counts):
    table, scm = counts
    assert cnf.do(scm, {"x": 3.0})()["x"] == 3
    world = cnf.counterfactual(scm, scm.encode(table[:1].assign(x=3, t=0, y=0.0)), {"t": 1.0})()
    assert (world["x"].item(), world["y"].item()) == pytest.approx((3, 3), abs=0.3)


def test_a_count_beyond_the_data_warns_and_codes_are_still_refused(counts):
    table, scm = counts
    with pytest.warns(UserWarning, match="outside the data"):
        assert scm.sample(2000, {"x": 5, "t": 1}, seed=0).y.mean() == pytest.approx(5, abs=0.3)
    for mistake in (2, 0.5):
        with pytest.raises(ValueError, match="'t' is binary"):
            scm.log_prob({"t": mistake})
    with pytest.raises(ValueError, match="never held x = 3"):
        scm.effect(table, "x", do={"z": 1}, versus={"z": 0}, event=3)
    with pytest.raises(ValueError, match="cannot be 3"):
        cnf.fit(table, [("x", "y")], kinds={"x": "ordinal"}, progress=False).sample(1, {"x": 3})
