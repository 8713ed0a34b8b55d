import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pyro_causalnf as cnf

GRAPH = [(cause, "y") for cause in ("income", "saver", "region", "t")]


@pytest.fixture(scope="module")
def study():
    """Three causes depend on each other, which the graph does not say. The treatment is random."""
    rng = np.random.default_rng(0)
    x, u, v = rng.normal(size=(3, 4000))
    region = np.array(list("abc"))[(rng.gumbel(size=(4000, 3)) + np.outer(x, [1, 0, -1])).argmax(1)]
    table = pd.DataFrame(
        {"income": np.exp(x / 2), "saver": x + u > 0.5, "region": region, "t": rng.integers(2, size=4000)}
    )
    table["y"] = 3 * table.income * table.saver + table.t + v
    return cnf.fit(table, GRAPH, progress=False), table


def test_a_sample_keeps_the_dependence_among_causes(study, tmp_path):
    scm, table = study
    scm.save(tmp_path / "model")
    drawn = cnf.load(tmp_path / "model").sample(40_000, seed=0)
    assert drawn.y.mean() == pytest.approx(table.y.mean(), abs=0.1)  # Independent causes would give 0.45 less.
    for column in ("saver", "region"):
        np.testing.assert_allclose(drawn.groupby(column).income.mean(), table.groupby(column).income.mean(), atol=0.08)
        np.testing.assert_allclose(
            *(rows[column].value_counts(normalize=True).sort_index() for rows in (drawn, table)), atol=0.01
        )
    assert abs(drawn.t.corr(drawn.income)) < 0.02


def test_evidence_on_a_cause_tells_of_the_others_and_setting_it_does_not(study):
    scm, table = study
    seen, forced = (scm.sample(20_000, **{how: {"saver": True}}, seed=0) for how in ("given", "do"))
    assert seen.income.mean() == pytest.approx(table.income[table.saver].mean(), abs=0.06)
    assert forced.income.mean() == pytest.approx(table.income.mean(), abs=0.03)


def test_independent_causes_stay_independent():
    table = pd.DataFrame(
        np.random.default_rng(1).normal(size=(300, 5)), columns=["income", "saver", "region", "t", "y"]
    )
    assert not cnf.fit(table, GRAPH, progress=False).setup.copula


def test_evidence_on_an_effect_keeps_the_dependence_among_causes(study):
    scm, table = study
    drawn, near = scm.sample(3000, given={"y": 4.0, "region": "c"}, seed=0), scm.sample(400_000, seed=0)
    near = near[near.y.between(3.8, 4.2) & (near.region == "c")]
    assert drawn.income.mean() == pytest.approx(near.income.mean(), abs=0.06)
    # A root that a function sets still shows what it would have been.
    shifted = scm.sample(3000, do={"income": lambda income: income + 1}, given={"saver": True}, seed=0)
    assert shifted.income.mean() - 1 == pytest.approx(table.income[table.saver].mean(), abs=0.06)


@pytest.mark.parametrize("absent", [["income"], ["saver"], ["region"], ["income", "saver", "region"]])
@pytest.mark.parametrize("outcome", [[], ["y"]])
def test_imputed_causes_have_the_tables_correlations(study, absent, outcome):
    scm, table = study
    filled = scm.impute(table.drop(columns=absent + outcome), seed=0)[table.columns]
    found, expected = (pd.get_dummies(rows).astype(float) for rows in (filled, table))
    np.testing.assert_allclose(found.corr(), expected.corr(), atol=0.07)
    np.testing.assert_allclose((found.mean() - expected.mean()) / expected.std(), 0, atol=0.06)


def test_a_fit_lets_the_other_causes_tell_of_a_missing_one():
    rng = np.random.default_rng(0)
    a, u, v = rng.normal(size=(3, 2000))
    b = 0.8 * a + 0.6 * u
    table = pd.DataFrame({"a": a, "b": np.where(rng.random(2000) < 0.1 + 0.6 * (a > 0), np.nan, b), "y": 2 * b + v})
    scm = cnf.fit(table, [("a", "y"), ("b", "y")], progress=False)
    assert scm.sample(4000, do={"a": 1.0, "b": 0.0}, seed=0).y.mean() == pytest.approx(0, abs=0.2)
    # Given a, y is normal with mean 1.6 a and variance 2.44. Given y too, b has the mean 0.8 a + (y - 1.6 a) * 0.295.
    drawn = scm.impute({"a": 1.0, "y": 0.0}, num_samples=2000, seed=0).b
    assert (drawn.mean(), drawn.std()) == pytest.approx((0.328, 0.384), abs=0.08)
    with_a, alone = (scm.log_prob(row).iloc[0] for row in ({"a": 1.0, "y": 0.0}, {"a": 1.0}))
    assert with_a - alone == pytest.approx(stats.norm.logpdf(0, 1.6, 2.44**0.5), abs=0.1)


def test_a_missing_root_of_many_levels_is_enumerated():
    rng = np.random.default_rng(0)
    firm, effects = rng.integers(300, size=3000), 5 * rng.normal(size=300)
    table = pd.DataFrame({"firm": firm.astype(str), "x": rng.normal(size=3000)})
    table["y"] = effects[firm] + table.x + rng.normal(size=3000)
    scm = cnf.fit(table, [("firm", "y"), ("x", "y")], kinds={"firm": "categorical"}, progress=False)
    drawn = scm.impute(table[["x", "y"]][:300], seed=0).firm.astype(int)
    assert np.corrcoef(effects[drawn], effects[firm[:300]])[0, 1] > 0.9
