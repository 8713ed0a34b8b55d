"""Instruments, against two-stage least squares, Anderson and Rubin's test, and designs with a known effect."""

import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf
from benchmarks.instruments import draw, graph, two_stage

ONE = {"do": {"t": 1}, "versus": {"t": 0}, "instrument": "z"}
PLAIN = graph(covariates=())


@pytest.fixture(scope="module")
def linear(fit):
    df, _ = draw("linear", 1500, 0)
    return df, fit(df, graph())


def test_a_linear_design_agrees_with_two_stage_least_squares(linear):
    df, scm = linear
    effect, (slope, error) = scm.effect(df, "y", **ONE), two_stage(df)
    assert effect.estimate == pytest.approx(slope, abs=0.2 * error)
    assert effect.standard_error == pytest.approx(error, rel=0.15)
    assert effect.first_stage_f == pytest.approx(np.divide(*two_stage(df, "z", "z", "t")) ** 2, rel=0.05)
    assert effect.arms.estimate["do"] - effect.arms.estimate["versus"] == pytest.approx(effect.estimate)
    assert "instrument z" in repr(effect) and "first-stage F" in repr(effect)


def test_doses_groups_shifts_and_rows_tell_one_story(linear, near):
    df, scm = linear
    effect = scm.effect(df, "y", **ONE)
    curve = scm.dose_response(df, "y", "t", [-1, 1], versus=0, instrument="z")
    assert curve.estimate[1] == pytest.approx(effect.estimate) and curve.low[1] == pytest.approx(effect.low)
    near(scm.dose_response(df, "y", "t", [-1, 1], instrument="z"), [-1, 1], 0.3)
    near(scm.effect(df, "y", **ONE, by=df.x > 0), 1, 0.3)
    near(scm.effect(df, "y", do={"t": lambda t: t + 2}, instrument="z"), 2, 0.5)
    rows = scm.effect(df, "y", do={"t": 0}, instrument="z", per_row=True)
    assert rows.estimate.index.equals(df.index) and np.corrcoef(rows.estimate, df.t)[0, 1] < -0.99


def test_a_curve_is_recovered_under_strong_confounding(fit, near):
    df, _ = draw("curved", 2000, 0)
    doses = np.array([-2.0, -1, 0, 1, 2])
    near(fit(df, graph()).dose_response(df, "y", "t", doses, instrument="z"), 2 * np.sin(doses) + doses**2 / 4, 0.3)


def test_an_instrument_that_acts_only_through_its_square_is_found(fit, near):
    z, u, a, b = np.random.default_rng(0).normal(size=(4, 1000))
    df = pd.DataFrame({"z": z, "t": z**2 + u + a / 2}).assign(y=lambda df: df.t + 2 * u + b)
    near(fit(df, PLAIN).effect(df, "y", **ONE), 1, 0.15)


def test_a_treatment_that_its_instrument_determines(fit, near):
    z, u = np.random.default_rng(0).normal(size=(2, 500))
    df = pd.DataFrame({"z": z, "t": 2 * z, "y": 2 * z + u})
    near(fit(df, PLAIN).effect(df, "y", **ONE), 1, 0.05)


def test_a_weak_instrument_gets_the_interval_of_anderson_and_rubin(fit):
    df, _ = draw("weak", 1000, 3)
    effect = fit(df, graph()).effect(df, "y", **ONE)
    assert 4 < effect.first_stage_f < 30
    for end in (effect.low, effect.high):
        assert abs(np.divide(*two_stage(df.assign(y=df.y - end * df.t), "z", "z"))) == pytest.approx(1.96, abs=0.05)
    df, _ = draw("irrelevant", 1000, 0)
    effect = fit(df, graph()).effect(df, "y", **ONE)
    assert (effect.low, effect.high) == (-np.inf, np.inf) and "weak" in repr(effect)


@pytest.fixture(scope="module")
def trial(fit):
    """Compliers gain 2 from a mean of 0; those who always take the treatment gain 5."""
    rng = np.random.default_rng(0)
    z, kind = rng.integers(2, size=3000), rng.choice([-1, 0, 0, 1], 3000)
    t = np.where(kind == 0, z, kind > 0)
    df = pd.DataFrame({"z": z, "t": t, "y": t * (2 + 3 * kind) + 2 * kind + rng.normal(size=3000)})
    return df, fit(df, PLAIN)


def test_a_binary_treatment_gets_the_effect_on_compliers(trial, near):
    df, scm = trial
    effect, (slope, error) = scm.effect(df, "y", **ONE), two_stage(df, covariates=())
    assert (effect.estimate, effect.standard_error) == pytest.approx((slope, error), rel=0.01)
    assert "compliers" in effect.title
    near(effect.arms, [2, 0], 0.3)
    assert scm.effect(df, "y", {"t": 0}, {"t": 1}, instrument="z").low == pytest.approx(-effect.high)
    assert scm.dose_response(df, "y", "t", instrument="z").estimate[1] == pytest.approx(effect.arms.estimate["do"])


def test_an_instrument_that_needs_covariates(fit, near):
    df, truth = draw("compliers", 2000, 0)
    near(fit(df, graph(tied=True)).effect(df, "y", **ONE), truth, 0.4)


def test_counts_are_rows_and_gaps_widen_the_interval(trial, fit):
    df = trial[0].assign(y=lambda df: (df.y > 1) * 1)
    cells = df.value_counts().rename("n").reset_index()
    scm = fit(df, PLAIN)
    whole, counted = scm.effect(df, "y", **ONE), fit(cells, PLAIN, counts="n").effect(cells, "y", **ONE)
    assert (counted.low, counted.high) == pytest.approx((whole.low, whole.high), abs=1e-3)
    gaps = df.assign(y=df.y.mask(df.index % 2 == 0))
    assert fit(gaps, PLAIN).effect(gaps, "y", **ONE).standard_error > whole.standard_error


def test_refusals_name_the_cause(linear, trial, fit):
    df, scm = linear
    with pytest.raises(cnf.UnidentifiedError, match=r"x -> y.*offers 'z'"):
        scm.effect(df, "y", **ONE | {"instrument": "x"})
    with pytest.raises(KeyError, match="zz"):
        scm.effect(df, "y", **ONE | {"instrument": "zz"})
    with pytest.raises(ValueError, match="no values of the instrument"):
        scm.effect(df.drop(columns="z"), "y", **ONE)
    with pytest.raises(ValueError, match="picked by 'y'"):
        scm.effect(df, "y", **ONE, among=df.y > 0)
    with pytest.raises(ValueError, match="quantiles"):
        scm.effect(df, "y", **ONE, quantiles=0.5)
    df, scm = trial
    with pytest.raises(ValueError, match="depends on 'z'"):
        scm.effect(df, "y", **ONE, among=df.t == 1)
    with pytest.raises(ValueError, match="compliers"):
        scm.effect(df, "y", do={"t": 1}, instrument="z")
