"""Totals, products and copies are fitted as the functions that they are, and nothing else is taken for one."""

import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf

pytestmark = pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")

GRAPH = [("a", "y"), ("b", "y")]
COLUMNS = {
    "skewed": lambda rng, n: rng.lognormal(0, 1.5, n),
    "single precision": lambda rng, n: rng.normal(50, 10, n).astype("float32"),
    "near zero": lambda rng, n: rng.gamma(0.2, size=n),
    "with zeros": lambda rng, n: rng.lognormal(size=n) * rng.integers(2, size=n),
    "count": lambda rng, n: rng.poisson(3, n),
    "binary": lambda rng, n: rng.integers(2, size=n),
}
RELATIONS = {"total": lambda a, b: a + b, "product": lambda a, b: a * b, "copy": lambda a, b: b}


def table_of(column, relation, rows=400):
    rng = np.random.default_rng(0)
    a, b = (COLUMNS[column](rng, rows) for _ in "ab")
    return pd.DataFrame({"a": a, "b": b, "y": relation(a, b)})


@pytest.mark.parametrize("relation", RELATIONS.values(), ids=RELATIONS)
@pytest.mark.parametrize("column", COLUMNS)
def test_samples_and_counterfactuals_keep_the_relation(column, relation):
    table = table_of(column, relation)
    scm = cnf.fit(table, GRAPH, progress=False)
    for rows in (scm.sample(5000, seed=0), scm.counterfactual(table, {"b": table.b.to_numpy()[::-1].copy()}, seed=0)):
        np.testing.assert_allclose(rows.y, relation(rows.a, rows.b), atol=1e-5 * table.y.std())
        assert rows.y.min() >= 0
        assert (rows.y[relation(rows.a, rows.b) == 0] == 0).all()


@pytest.mark.parametrize("relation", RELATIONS.values(), ids=RELATIONS)
def test_thirty_rows_give_a_relation_that_holds_far_off_them_and_is_saved(relation, tmp_path):
    table = table_of("skewed", relation, rows=30)
    cnf.fit(table, GRAPH, progress=False).save(tmp_path / "model")
    answer = cnf.load(tmp_path / "model").counterfactual(table, {"a": 300.0, "b": 500.0})
    np.testing.assert_allclose(answer.y, relation(300, 500), rtol=1e-6)


def test_a_difference_that_was_always_positive_can_turn_negative():
    revenue = np.random.default_rng(0).lognormal(size=300)
    table = pd.DataFrame({"a": revenue, "b": revenue * np.random.default_rng(1).uniform(0.2, 0.9, 300)})
    table["y"] = table.a - table.b
    scm = cnf.fit(table, [("a", "b"), *GRAPH], progress=False)
    np.testing.assert_allclose(scm.counterfactual(table, {"b": 2.0}).y, table.a - 2, atol=1e-6)


def test_a_label_that_another_determines():
    country = {"Lyon": "France", "Nice": "France", "Bonn": "Germany", "Bari": "Italy"}
    table = pd.DataFrame({"city": np.random.default_rng(0).choice(list(country), 200)})
    scm = cnf.fit(table.assign(country=table.city.map(country)), [("city", "country")], progress=False)
    rows = scm.sample(20_000, seed=0)
    assert (rows.country == rows.city.map(country)).all()


def test_slight_noise_is_kept_beside_a_wild_row():
    table = table_of("skewed", np.add)
    table.loc[0, ["a", "y"]] += 1e9
    table["y"] += 1e-3 * np.random.default_rng(1).normal(size=len(table))
    rows = cnf.fit(table, GRAPH, progress=False).sample(2000, {"a": 1.0, "b": 1.0}, seed=0)
    assert rows.y.std() > 5e-4


def test_a_small_trial_with_no_exception_is_not_taken_for_certainty():
    table = pd.DataFrame({"t": [0, 1] * 10, "y": [0, 1] * 10})
    assert cnf.fit(table, [("t", "y")], progress=False).sample(5000, {"t": 1}, seed=0).y.mean() < 0.999
