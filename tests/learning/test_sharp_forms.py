"""Thresholds, cycles and far arms, against the functions that made the rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import pyro_causalnf as cnf
from pyro_causalnf.learning.search.regression import Problem, fit_line
from pyro_causalnf.learning.search.regression.cycles import find_waves
from pyro_causalnf.noise import from_noise, to_noise

TREAT = {"do": {"t": 1}, "versus": {"t": 0}}
pytestmark = pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")


def fit(table):
    return cnf.fit(table, [(cause, "y") for cause in table.drop(columns="y")], progress=False)


def mean(scm, rows):
    return scm.mechanism("y")(scm.encode(rows.assign(y=np.nan))).mean.numpy()


def gain(rows):
    return 1 + 3 * (rows.a > 0.4) * (rows.b < -0.1) - 2 * (rows.c > 1)


@pytest.fixture(scope="module")
def stepped():
    rng = np.random.default_rng(5)
    table = pd.DataFrame(rng.normal(size=(2300, 6)), columns=list("abcdef"))
    table["t"] = (rng.random(len(table)) < expit(table.a - table.d)) * 1
    table["y"] = gain(table) * table.t + 2 * (table.d > 0) * table.e + rng.normal(size=len(table))
    return fit(table[:2000]), table[2000:].drop(columns=["t", "y"])


def test_rows_effects_with_thresholds_are_found_and_covered(stepped):
    scm, rows = stepped
    effect = scm.effect(rows, "y", per_row=True, **TREAT)
    assert np.sqrt(np.mean((effect.estimate - gain(rows)) ** 2)) < 0.35
    assert ((effect.low <= gain(rows)) & (gain(rows) <= effect.high)).mean() > 0.9
    assert (effect.high - effect.low).mean() < 1.5


def test_a_loaded_model_gives_the_same_intervals_for_rows(stepped, tmp_path):
    scm, rows = stepped
    scm.save(tmp_path / "model")
    before, after = (
        model.effect(rows[:20], "y", per_row=True, **TREAT) for model in (scm, cnf.load(tmp_path / "model"))
    )
    pd.testing.assert_frame_equal(before.to_frame(), after.to_frame())


def test_a_threshold_in_a_logit():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(3000, 3)), columns=list("abc"))
    chance = expit(3 * (table.a > 0.3) * (table.b > -0.5) - 1.5)
    scm = fit(table.assign(y=(rng.random(3000) < chance) * 1))
    assert np.abs(mean(scm, table) - chance).mean() < 0.035


def test_a_line_that_the_rows_bear_out_runs_on_beside_a_step():
    x, z, noise = np.random.default_rng(2).normal(size=(3, 2000))
    scm = fit(pd.DataFrame({"x": x, "z": z, "y": 2 * x + 3 * (z > 0.5) + noise}))
    assert mean(scm, pd.DataFrame({"x": [15.0, 15.0], "z": [0.0, 12.0]})) == pytest.approx([30, 33], abs=1.5)


def test_a_cycle_with_a_harmonic_goes_on_past_the_rows():
    def season(day):
        return np.sin(2 * np.pi * day / 7) + 0.5 * np.cos(4 * np.pi * day / 7) + day / 200

    rng = np.random.default_rng(3)
    day, later = rng.uniform(0, 400, 2000), np.linspace(400, 420, 50)
    scm = fit(pd.DataFrame({"day": day, "y": season(day) + rng.normal(size=2000)}))
    assert np.abs(mean(scm, pd.DataFrame({"day": later})) - season(later)).max() < 0.35


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("curve", [np.zeros_like, np.square, np.sign, lambda x: np.exp(-9 * x * x)])
def test_noise_trends_steps_and_bumps_are_no_cycles(curve, seed):
    x, noise = torch.from_numpy(np.random.default_rng(seed).normal(size=(2, 3000)))
    problem = Problem(x[None], 3 * torch.from_numpy(curve(x.numpy())) + noise, torch.ones_like(x), 3000)
    with torch.no_grad():
        assert not find_waves(problem, fit_line(problem))


def cornered(own_slope, seed=4):
    """The treated have low incomes. The others' outcome follows income closely."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"income": rng.gamma(2, size=2500), "a": rng.normal(size=2500), "b": rng.normal(size=2500)})
    table["t"] = (rng.random(2500) < expit(1.5 - 4 * table.income)) * 1
    slope = np.where(table.t == 1, own_slope, 2.0)
    return table.assign(y=slope * table.income + table.t + rng.normal(size=2500))


@pytest.fixture(scope="module")
def flat_arm():
    table = cornered(own_slope=0.0)
    return fit(table), table


def test_an_arm_in_a_corner_does_not_follow_the_others_line_and_is_unsure_far_away(flat_arm):
    scm, _ = flat_arm
    effect = scm.effect(pd.DataFrame({"income": [0.5, 8.0], "a": 0.0, "b": 0.0}), "y", per_row=True, **TREAT)
    assert effect.estimate.tolist() == pytest.approx([0, -15], abs=0.4)
    near, far = effect.high - effect.low
    assert near < 0.6 < 3 < far


@pytest.mark.parametrize("own_slope", [2.0, -1.0])
def test_an_arm_whose_rows_bear_a_line_out_follows_it(own_slope):
    scm = fit(cornered(own_slope))
    rows = pd.DataFrame({"income": [5.0], "a": 0.0, "b": 0.0, "t": 1})
    assert mean(scm, rows)[0] == pytest.approx(5 * own_slope + 1, abs=2)


def test_a_separate_arm_is_a_density_with_invertible_noise_that_saves(flat_arm, tmp_path):
    scm, table = flat_arm
    scm.save(tmp_path / "model")
    mechanism, values = cnf.load(tmp_path / "model").mechanism("y"), scm.encode(table)
    assert torch.equal(mechanism(values).log_prob(values["y"]), scm.mechanism("y")(values).log_prob(values["y"]))
    mechanism.tilt.location.affine.weight.data.fill_(0.3)
    distribution = mechanism(values)
    assert torch.allclose(from_noise(distribution, to_noise(distribution, values["y"])), values["y"])
    grid = torch.linspace(-15, 30, 4001).double()[:, None]
    few = mechanism(
        {node: column[np.argsort(table.income.to_numpy())[::250].copy()] for node, column in values.items()}
    )
    assert torch.trapezoid(few.log_prob(grid).exp(), grid, dim=0) == pytest.approx(1, abs=1e-3)


def test_a_weekly_cycle_is_found_with_one_row_per_day():
    rng, day = np.random.default_rng(0), np.arange(730)
    table = pd.DataFrame({"day": day, "t": (rng.random(730) < np.where(day % 7 > 3, 0.8, 0.2)) * 1})
    table["y"] = table.t + np.array([0, 0, 0, 0, 1, 3, 2])[day % 7] + 0.5 * rng.normal(size=730)
    scm = cnf.fit(table, [("day", "t"), ("day", "y"), ("t", "y")], kinds={"day": "integer"}, progress=False)
    assert scm.effect(table, "y", **TREAT).estimate == pytest.approx(1, abs=0.15)
