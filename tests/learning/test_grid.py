"""Rounded and heaped values keep their parents' effects, and what a continuous column promises."""

import numpy as np
import pandas as pd
import pytest
import torch

import pyro_causalnf as cnf
from pyro_causalnf.learning.search.grid import find_grid
from pyro_causalnf.observations import Rows


def ratings(rng, trait, share_skipped=0.0):
    answers = np.clip(np.round(4 + 0.8 * trait[:, None] + 0.4 * rng.normal(size=(len(trait), 6))), 1, 5)
    answers[:, 4:][rng.random((len(trait), 2)) < share_skipped] = np.nan
    return np.nanmean(answers, 1)


def heaped(rng, amount, steps):
    step = rng.choice(steps, len(amount))
    return np.round(amount / step) * step


RECORDS = {
    "mean of ratings": ratings,
    "some items skipped, two decimals": lambda rng, trait: ratings(rng, trait, 0.25).round(2),
    "cigarettes": lambda rng, trait: heaped(rng, np.exp(2.8 + 0.55 * trait), [1, 5, 10, 10, 20]).clip(1),
    "weights": lambda rng, trait: heaped(rng, 75 + 12 * trait, [0.1, 1, 5, 5, 5]),
}


def trial(record, seed=0, rows=900):
    rng = np.random.default_rng(seed)
    t = rng.integers(2, size=rows)
    return pd.DataFrame({"t": t, "score": RECORDS[record](rng, 0.25 * t + rng.normal(size=rows))})


def fit(table):
    return cnf.fit(table, [("t", "score")], progress=False)


@pytest.mark.parametrize("record", RECORDS)
def test_the_effect_is_that_of_the_arms_means(record):
    for seed in range(4):
        table = trial(record, seed)
        low, high = fit(table).mechanism("score")({"t": torch.tensor([0.0, 1.0])}).mean.tolist()
        difference, error = table.groupby("t").score.mean().diff().iloc[1], 2 * table.score.std() / len(table) ** 0.5
        assert high - low == pytest.approx(difference, abs=error)


def test_samples_of_whole_numbers_have_the_heaps(tmp_path):
    table = trial("cigarettes", rows=3000)
    fit(table).save(tmp_path / "model")
    scm = cnf.load(tmp_path / "model")
    shares, seen = (rows.score.value_counts(normalize=True) for rows in (scm.sample(50_000, seed=0), table))
    assert (shares - seen).abs().max() < 0.02
    masses = scm.mechanism("score")({"t": torch.tensor(0.0)}).log_prob(torch.arange(-5.0, 2000)).exp()
    assert masses.sum() == pytest.approx(1, abs=1e-3)
    assert masses[6:100].min() > 0


def test_a_rounded_measurement_keeps_its_certain_counterfactuals():
    x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    table = pd.DataFrame({"x": x, "y": np.round(2 * (0.5 * x + noise)) / 2})
    scm = cnf.fit(table, [("x", "y")], progress=False)
    assert "on a grid" in scm.mechanism("y").describe()
    np.testing.assert_allclose(scm.counterfactual(table, {"x": lambda x: x + 0.1}).y - table.y, 0.05, atol=0.005)
    np.testing.assert_allclose(scm.counterfactual(table, {"y": lambda y: y + 0.1}).y, table.y + 0.1)


def test_rounding_that_is_all_the_noise_is_fitted_as_noise():
    x = np.random.default_rng(0).uniform(-5, 5, 1000)
    table = pd.DataFrame({"x": x, "y": np.round(2 * x) / 2})
    scm = cnf.fit(table, [("x", "y")], kinds={"y": cnf.Domain()}, progress=False)
    assert scm.abduct(table).y.std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("record", RECORDS)
def test_cells_lie_in_order_and_hold_what_they_round_to(record):
    value = torch.tensor(trial(record).score.to_numpy())
    grid, distinct = find_grid(cnf.Domain(), Rows({}, value)), value.round(decimals=6).unique()
    low, high = grid.cell(distinct)
    assert (low < high).all()
    assert (high[:-1] <= low[1:]).all()
    assert (grid.unrounded((low + high) / 2) - distinct).abs().max() <= grid.step


def test_smooth_values_and_plain_counts_have_no_grid():
    rng = np.random.default_rng(0)
    assert find_grid(cnf.Domain(), Rows({}, torch.tensor(rng.normal(size=2000)))) is None
    assert find_grid(cnf.Domain("integer"), Rows({}, torch.tensor(rng.poisson(4, 2000)).double())) is None
