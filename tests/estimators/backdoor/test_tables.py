"""The two table entry points: `fit_backdoor`, and a fitted model's marginal."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pyro_causalnf as cnf
from pyro_causalnf.estimators.backdoor import TableBackdoor

EDGES = [("z", "t"), ("z", "y"), ("t", "m"), ("m", "y"), ("t", "c"), ("y", "c")]


@pytest.fixture(scope="module")
def table():
    z, *noise = np.random.default_rng(0).standard_normal((5, 4000))
    t = z + noise[0]
    m = 2 * t + noise[1]
    y = m - 3 * z + 0.1 * noise[2]
    return pd.DataFrame({"z": z, "t": t, "m": m, "y": y, "c": t + y + noise[3]}, index=np.arange(4000)[::-1])


@pytest.fixture(scope="module")
def regions():
    rng = np.random.default_rng(0)
    shift = pd.Series({"north": 0.0, "east": 4.0, "west": -2.0})
    region = rng.choice(shift.index, 3000)
    arm = np.where(rng.random(3000) < 0.4 + 0.1 * shift[region], "drug", "placebo")
    frame = pd.DataFrame({"region": region, "arm": arm, "y": rng.normal(shift[region] + (arm == "drug"))})
    truth = np.log(stats.norm.pdf(frame[["y"]][:100], shift.to_numpy() + 1).mean(1))
    return frame, [("region", "arm"), ("region", "y"), ("arm", "y")], truth


def test_the_graph_picks_the_columns(table):
    fitted, rows = cnf.fit_backdoor(table, EDGES, "t", "y"), table[:100]
    assert fitted.adjustment_set == ("z",)
    for do, t in [(None, rows.t), ({"t": 1.0}, 1.0)]:
        answer = fitted.log_prob(rows[["t", "y"]], do)
        assert answer.index.equals(rows.index)
        assert (answer - stats.norm.logpdf(rows.y, 2 * t, 10**0.5)).abs().mean() < 0.03
    assert fitted.sample(5000, {"t": 1.0}, seed=0).y.mean() == pytest.approx(2, abs=0.2)
    seeing = stats.norm.logpdf(rows.y, 0.5 * rows.t, 5.5**0.5)
    assert (fitted.observational_log_prob(rows) - seeing).abs().mean() < 0.03


def test_with_nothing_to_adjust_for_setting_is_seeing(table):
    fitted = cnf.fit_backdoor(table, EDGES, "t", "m", steps=0, refine_steps=0)
    assert fitted.adjustment_set == ()
    np.testing.assert_allclose(fitted.log_prob(table[:20]), fitted.observational_log_prob(table[:20]), atol=1e-3)


def test_labelled_columns_match_enumeration_and_survive_saving(regions, tmp_path):
    frame, edges, truth = regions
    estimator = cnf.VariationalBackdoor(observational=None)
    fitted = cnf.fit_backdoor(frame, edges, "arm", "y", estimator=estimator, steps=100, refine_steps=0)
    answer = fitted.log_prob(frame[:100], {"arm": "drug"})
    assert (answer - truth).abs().mean() < 0.08
    fitted.save(tmp_path / "fitted")
    assert TableBackdoor.load(tmp_path / "fitted").log_prob(frame[:100], {"arm": "drug"}).equals(answer)


def test_table_mistakes_are_named(table):
    with pytest.raises(ValueError, match="'m' is a mediator"):
        cnf.fit_backdoor(table, EDGES, "t", "y", adjust=["z", "m"])
    with pytest.raises(cnf.UnidentifiedError, match="t <- z -> y"):
        cnf.fit_backdoor(table.drop(columns="z"), EDGES, "t", "y")
    with pytest.raises(ValueError, match="'z' has missing values"):
        cnf.fit_backdoor(table.assign(z=table.z.shift()), EDGES, "t", "y")
    with pytest.raises(ValueError, match="exactly the treatments"):
        cnf.fit_backdoor(table, EDGES, "t", "y").log_prob(table, {"z": 0.0})
    with pytest.raises(TypeError, match="no function or distribution"):
        cnf.fit_backdoor(table, EDGES, "t", "y").log_prob(table, {"t": lambda t: t + 1})


def test_a_models_marginal_matches_the_closed_form(table):
    scm, rows = cnf.fit(table, EDGES, progress=False), table[:100]
    alone = scm.marginal_log_prob(rows, "y", {"t": rows.t}, num_samples=20)
    assert (alone - stats.norm.logpdf(rows.y, 2 * rows.t, 10**0.5)).abs().mean() < 0.03
    both = scm.marginal_log_prob(rows, ["y", "m"], {"t": rows.t}, num_samples=20)
    exact = scm.marginal_log_prob(rows, "m", {"t": rows.t})
    assert (exact - stats.norm.logpdf(rows.m, 2 * rows.t)).abs().mean() < 0.03
    assert (both - exact - stats.norm.logpdf(rows.y, rows.m, 3)).abs().mean() < 0.03
    with pytest.raises(TypeError, match="no function or distribution"):
        scm.marginal_log_prob(rows, "y", {"t": lambda t: t + 1})


def test_a_models_marginal_integrates_categories_out(regions):
    frame, edges, truth = regions
    answer = cnf.fit(frame, edges, progress=False).marginal_log_prob(frame[:100], "y", {"arm": "drug"})
    assert (answer - truth).abs().mean() < 0.08
