import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from causaldata import nhefs_complete
from pyro.distributions import Normal
from scipy.special import expit
from scipy.stats import norm

import pyro_causalnf as cnf
from pyro_causalnf.estimators.effects import query, robust

pytestmark = pytest.mark.filterwarnings("error::pyro_causalnf.CausalWarning")
T = ("y", {"t": 1}, {"t": 0})


@pytest.mark.parametrize("seed", range(5))
def test_quitting_smoking_adds_the_textbook_weight(seed, fit):
    table = nhefs_complete.load_pandas().data
    causes = ["sex", "race", "age", "education", "smokeintensity", "smokeyrs", "exercise", "active", "wt71"]
    graph = [(cause, node) for cause in causes for node in ("qsmk", "wt82_71")] + [("qsmk", "wt82_71")]
    effect = fit(table, graph, seed=seed).effect(table, "wt82_71", {"qsmk": 1}, {"qsmk": 0}, seed=seed)
    assert effect.estimate == pytest.approx(3.46, abs=0.5)
    assert (effect.low, effect.high) == pytest.approx((2.6, 4.3), abs=0.35)


def test_the_standard_error_is_the_efficiency_bound(scm, table, near):
    effect, chance = scm.effect(table, *T), norm.cdf(0.6 * table.z)
    near(effect, 1, 0.06)
    bound = np.sqrt((1 + (1 / chance + 1 / (1 - chance)).mean()) / len(table))
    assert effect.standard_error == pytest.approx(bound, rel=0.1)
    assert effect.high - effect.low == pytest.approx(2 * 1.96 * effect.standard_error, rel=0.01)
    assert scm.effect(table, *T, level=0.5).low > effect.low


def test_subsets_groups_and_rows(scm, table, near):
    near(scm.effect(table, *T, among=table.t == 1), 1 + table.z[table.t == 1].mean(), 0.07)
    near(scm.effect(table, *T, by="g"), 1 + table.groupby("g").z.mean(), 0.08)
    crossed = scm.effect(table, *T, by=["g", "t"])
    near(crossed, 1 + table.groupby(["g", "t"]).z.mean(), 0.1)
    assert crossed.estimate.index.names == ["g", "t"]
    rows = table.iloc[[40, 7, 3]]
    own = scm.effect(rows, *T, per_row=True)
    near(own, 1 + rows.z, 0.15)
    imagined = [scm.counterfactual(rows, {"t": value}).y for value in (1, 0)]
    pd.testing.assert_series_equal(own.estimate, imagined[0] - imagined[1], check_names=False)


def test_other_rows_than_the_fitted_ones(scm, table, near):
    new = pd.DataFrame({"z": np.linspace(0, 1, 200)})
    near(scm.effect(new, *T), 1.5, 0.07)
    treated = table[table.t == 1]
    near(scm.effect(treated, *T), 1 + treated.z.mean(), 0.07)
    assert "model alone" in scm.effect(treated, *T).basis
    assert "doubly robust" in scm.effect(table[table.z > 0], *T).basis
    near(scm.effect(table.assign(y=0.0), *T), 1, 0.07)


def test_rows_picked_by_their_outcome_keep_their_noise(scm, table, near):
    picked = table.y > 2
    truth = (table.y - table.t * (1 + table.z))[picked].mean()
    for effect in (scm.effect(table, *T, among=picked), scm.effect(table[picked], *T)):
        assert effect.arms.estimate["versus"] == pytest.approx(truth, abs=0.2)
        near(effect, 1 + table.z[picked].mean(), 0.1)


def test_the_correction_repairs_a_wrong_model(scm, table, fit, near):
    wrong = scm.replace("y", fit(table.assign(y=table.y - table.t * table.z.abs())).mechanism("y"))
    assert wrong.effect(table, *T, method="model").estimate < 0.4
    near(wrong.effect(table, *T), 1, 0.06)


def test_a_hand_written_mechanism_is_not_overruled(scm, table, near):
    written = scm.replace("y", lambda x: Normal(5 * x["t"] + x["z"], 1.0))
    assert written.effect(table, *T).estimate == pytest.approx(5)
    with pytest.raises(ValueError, match="hand-written"):
        written.effect(table, *T, method="robust")


def test_policies(scm, table, near):
    near(scm.effect(table, "y", {"t": 1}), ((1 - table.t) * (1 + table.z)).mean(), 0.04)
    near(scm.effect(table, "y", {"t": {0: 0.7, 1: 0.3}}, {"t": 0}), 0.3, 0.04)
    near(scm.effect(table, "y", {"t": (table.z > 0) * 1}, {"t": 0}), 0.5 + norm.pdf(0), 0.05)


def test_no_path_means_no_effect(scm, table):
    effect = scm.effect(table, "z", {"t": 1}, {"t": 0})
    assert (effect.low, effect.high) == pytest.approx((0, 0), abs=1e-6)


def test_a_dose_response_curve_and_a_shift(fit, near):
    z, u, v = np.random.default_rng(1).normal(size=(3, 2000))
    table = pd.DataFrame({"z": z, "t": 0.5 * z + u}).assign(y=lambda x: x.t**2 + x.z + v)
    scm, doses = fit(table), np.array([-1, 0, 0.5, 1.5])
    near(scm.dose_response(table, "y", "t", doses), doses**2, 0.08)
    near(scm.dose_response(table, "y", "t", doses, versus=0), doses**2, 0.1)
    near(scm.effect(table, "y", {"t": lambda t: t + 0.5}), 0.25, 0.05)
    with pytest.warns(cnf.CausalWarning, match="'t' is set to 30"):
        scm.effect(table, "y", {"t": 30}, {"t": 0})


def test_ratios_of_a_labelled_outcome(table, fit, near):
    chances = [expit(table.z + value - 1) for value in (1, 0)]
    cured = np.random.default_rng(2).random(len(table)) < np.where(table.t, *chances)
    labelled = table.assign(y=np.where(cured, "yes", "no"))
    scm, (high, low) = fit(labelled), (chance.mean() for chance in chances)
    near(scm.effect(labelled, *T), high - low, 0.025)
    near(scm.effect(labelled, *T, event="no"), low - high, 0.025)
    near(scm.effect(labelled, *T, scale="ratio"), high / low, 0.06)
    near(scm.effect(labelled, *T, scale="odds_ratio"), high / (1 - high) * (1 - low) / low, 0.1)
    assert "P(y = 'yes')" in repr(scm.effect(labelled, *T))
    # A cured, treated row would have stayed ill with chance 1 - p0 / p1.
    rows = labelled[cured & (table.t == 1)].head(5)
    near(scm.effect(rows, *T, per_row=True), (1 - chances[1] / chances[0])[rows.index], 0.07)


@pytest.mark.parametrize("method", ["robust", "model"])
def test_quantile_effects(scm, table, near, method):
    ranks = np.array([0.1, 0.5, 0.9])
    near(scm.effect(table, *T, quantiles=ranks, method=method), 1 + (5**0.5 - 2**0.5) * norm.ppf(ranks), 0.15)


def test_an_outcome_with_a_mass_at_zero(table, fit, near):
    noise = np.random.default_rng(3).normal(size=len(table))
    earned = table.assign(y=np.maximum(table.t + table.z + noise - 0.5, 0))
    scm = fit(earned)
    near(scm.effect(earned, *T), 0.5, 0.05)
    quantiles = scm.effect(earned, *T, quantiles=[0.2, 0.8])
    assert quantiles.estimate.tolist() == pytest.approx([0, 1], abs=0.2)


def test_two_treatments_in_sequence(fit, near):
    u = np.random.default_rng(4).normal(size=(4, 2000))
    table = pd.DataFrame({"a": (u[0] > 0) * 1.0}).assign(
        m=lambda x: x.a + u[1], b=lambda x: (0.5 * x.m + u[2] > 0) * 1.0, y=lambda x: x.m + 2 * x.b + u[3]
    )
    scm = fit(table, [("a", "m"), ("m", "b"), ("m", "y"), ("b", "y")])
    near(scm.effect(table, "y", {"a": 1, "b": 1}, {"a": 0, "b": 0}), 3, 0.09)
    near(scm.effect(table, "y", {"a": 1}, {"a": 0}), 1 + 2 * (norm.cdf(0.5 / 1.25**0.5) - 0.5), 0.1)


def test_sampling_weights_undo_a_selection_on_the_outcome(table, fit, near):
    chance = np.where((table.y > 1) & (table.t == 1), 0.25, 1.0)
    sample = table.assign(w=1 / chance)[np.random.default_rng(5).random(len(table)) < chance]
    scm = fit(sample, weights="w")
    near(scm.effect(sample, *T), 1, 0.1)
    assert fit(sample, weights=sample.w).effect(sample, *T).low == scm.effect(sample, *T).low
    with pytest.raises(ValueError, match="weights="):
        scm.effect(sample.drop(columns="w"), *T)
    with pytest.warns(cnf.CausalWarning, match="weights="):
        scm.effect(sample[["z"]], *T)


def test_a_frequency_table_is_as_good_as_its_rows(table, fit):
    rows = pd.DataFrame({"z": table.z > 0, "t": table.t, "y": table.y > 0.5})
    tally = rows.value_counts().reset_index()
    long, short = fit(rows).effect(rows, *T), fit(tally, counts="count").effect(tally, *T)
    assert (short.low, short.high) == pytest.approx((long.low, long.high), abs=0.003)


def test_missing_cells_widen_the_interval(table, fit, near):
    whole = table.head(800)
    gaps = np.random.default_rng(6).random((2, len(whole))) < 0.3
    holed = whole.assign(z=whole.z.mask(gaps[0] & (whole.y > 0)), y=whole.y.mask(gaps[1] & whole.t.eq(0)))
    effect = fit(holed).effect(holed, *T)
    near(effect, 1, 0.15)
    assert effect.standard_error > fit(whole).effect(whole, *T).standard_error


def test_the_answer_survives_saving_and_chunking(scm, table, tmp_path, monkeypatch):
    state, effect = torch.get_rng_state(), scm.effect(table, *T)
    assert torch.equal(state, torch.get_rng_state())
    scm.save(tmp_path / "model")
    assert cnf.load(tmp_path / "model").effect(pl.from_pandas(table), *T).low == pytest.approx(effect.low)
    monkeypatch.setattr(robust, "CHUNK_ROWS", 1000)
    monkeypatch.setattr(robust, "_CACHED_CHUNKS", 1)
    other = scm.effect(table, *T, seed=1)
    assert (other.low, other.high) == pytest.approx((effect.low, effect.high), abs=0.15 * effect.standard_error)


def test_a_pilot_on_some_rows_leaves_the_answer_as_it_is(fit, near, monkeypatch):
    z, u, v = np.random.default_rng(8).normal(size=(3, 6000))
    table = pd.DataFrame({"z": z, "t": 0.5 * z + u}).assign(y=lambda x: np.sin(2 * x.t) + x.z.abs() + v)
    scm = fit(table)
    full = scm.effect(table, *T, among=z > 0)
    monkeypatch.setattr(query, "_PILOT_ROWS", 1200)
    quick = scm.effect(table, *T, among=z > 0)
    near(quick, np.sin(2), 0.06)
    assert quick.estimate != full.estimate
    assert (quick.low, quick.high) == pytest.approx((full.low, full.high), abs=0.3 * full.standard_error)


def test_a_hidden_confounder_is_refused(table, fit):
    scm = fit(table, cnf.CausalGraph([("t", "y")], bidirected=[("t", "y")]))
    with pytest.raises(cnf.UnidentifiedError):
        scm.effect(table, *T)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outcome": "why"}, "Unknown node 'why'"),
        ({"do": {"t": 7}}, "cannot be 7"),
        ({"do": {"y": 1}}, "'y' is the outcome"),
        ({"do": {}, "versus": None}, "at least one node"),
        ({"among": "g"}, "True or False"),
        ({"among": lambda rows: rows.z > 99}, "No rows"),
        ({"by": "z"}, "3000 groups"),
        ({"by": "gg"}, "Did you mean 'g'"),
        ({"scale": "odds_ratio"}, "probabilities"),
        ({"scale": "log"}, "Unknown scale"),
        ({"level": 95}, "level must"),
        ({"quantiles": [50]}, "quantiles must"),
        ({"event": 1}, "continuous"),
        ({"method": "fast"}, "Unknown method"),
        ({"per_row": True, "by": "g"}, "cannot be combined"),
    ],
)
def test_mistakes_are_named(scm, table, options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        scm.effect(table, **{"outcome": "y", "do": {"t": 1}, "versus": {"t": 0}, **options})


def test_the_model_alone_covers_a_bend_that_its_fit_left_out(fit):
    t, noise = np.random.default_rng(7).normal(size=(2, 300))
    table = pd.DataFrame({"t": t, "y": np.tanh(t) + noise})
    scm = fit(table, [("t", "y")])
    assert scm.mechanism("y").describe().startswith("linear")
    effect = scm.effect(table[["t"]], *T)
    assert effect.low < np.tanh(1) < effect.high
    # It knows no more than least squares with a quartic would, and not far less.
    powers, contrast = np.vander(t, 5), np.array([1, 1, 1, 1, 0])
    assert 1 < effect.standard_error / np.sqrt(contrast @ np.linalg.inv(powers.T @ powers) @ contrast) < 1.6
