from itertools import pairwise

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_causalnf as cnf
from pyro_causalnf.inference import complete, marginal_log_prob
from pyro_causalnf.observations import Observations
from pyro_causalnf.scm import StructuralModel

pytestmark = pytest.mark.filterwarnings("error::pyro_causalnf.CausalWarning")


def test_a_cause_missing_where_its_child_is_positive_is_fitted_without_bias(rng):
    x = rng.normal(size=3000)
    y = x + rng.normal(size=3000)
    data = pd.DataFrame({"x": np.where(rng.random(3000) < np.where(y > 0, 0.7, 0.05), np.nan, x), "y": y})
    drawn = cnf.fit(data, [("x", "y")], progress=False).sample(100_000, seed=0)
    assert data.x.mean() < -0.25
    assert (drawn.x.mean(), drawn.x.std(), drawn.x.cov(drawn.y)) == pytest.approx((x.mean(), 1, 1), abs=0.06)


def test_a_missing_label_is_fitted_without_bias(rng):
    x = rng.choice(["a", "b", "c"], 2000, p=[0.5, 0.3, 0.2])
    y = 2.0 * (x == "a") + rng.normal(size=2000)
    data = pd.DataFrame({"x": np.where(rng.random(2000) < 0.7 * (y > 1), None, x), "y": y})
    drawn = cnf.fit(data, [("x", "y")], progress=False).sample(50_000, seed=0)
    assert (drawn.x == "a").mean() == pytest.approx((x == "a").mean(), abs=0.025)


@pytest.mark.parametrize("noise", [1.0, 0.15, 0.01])
def test_posterior_draws_match_gaussian_conditioning(rng, noise):
    mixing = np.tril(np.ones((3, 3))) * [1, noise, noise]
    data = pd.DataFrame(rng.normal(size=(3000, 3)) @ mixing.T, columns=list("abc"))
    model = cnf.fit(data, [("a", "b"), ("b", "c")], progress=False)
    draws = model.impute({"c": 1.5}, num_samples=3000, seed=0)[["a", "b"]]
    joint = mixing @ mixing.T
    gain = joint[:2, 2] / joint[2, 2]
    np.testing.assert_allclose(draws.mean(), 1.5 * gain, atol=0.12 * noise)
    np.testing.assert_allclose(draws.cov(), joint[:2, :2] - np.outer(gain, joint[2, :2]), atol=0.15 * noise**2)


def test_evidence_reaches_the_top_of_a_long_missing_chain(rng):
    names = list("abcdefgh")
    data = pd.DataFrame((rng.normal(size=(2000, 8)) * [1, *[0.3] * 7]).cumsum(1), columns=names)
    model = cnf.fit(data, list(pairwise(names)), progress=False)
    draws = model.impute({"h": 2.5}, num_samples=500, seed=0).a
    assert (draws.mean(), draws.std()) == pytest.approx((2.5 / 1.63, (1 - 1 / 1.63) ** 0.5), abs=0.12)


def test_a_counterfactual_from_some_columns(chain_model):
    # d moves by 2 (1 - a), and a given d = 3.5 is normal with mean 1 and variance 3 / 7.
    answer = chain_model.counterfactual({"d": 3.5}, {"a": 1.0}, num_samples=4000, seed=0)
    assert list(answer) == list("dabc")
    assert (answer.d.mean(), answer.d.var()) == pytest.approx((3.5, 12 / 7), abs=0.15)


def test_imputation_keeps_what_was_observed(mixed_model, mixed, rng, monkeypatch):
    monkeypatch.setattr("pyro_causalnf.tables.model._CHUNK_ROWS", 400)
    gaps = (rng.random(mixed.shape) < 0.3) & (np.arange(len(mixed)) > 450)[:, None]
    data = mixed.astype({"t": "boolean", "visits": "Int16"}).mask(gaps)
    filled = mixed_model.impute(data, seed=0)
    assert filled.notna().all().all()
    pd.testing.assert_frame_equal(filled.mask(gaps), data)


def test_log_prob_integrates_missing_cells_out(chain_model, chain, mixed_model, mixed):
    rows = chain[:100]
    expected = stats.multivariate_normal(cov=[[5, 5], [5, 7]]).logpdf(rows[["b", "d"]])
    assert (chain_model.log_prob(rows[["b", "d"]]) - expected).abs().mean() < 0.08
    after = chain_model.log_prob(rows[["d"]] / 2, do={"b": 1.0})
    assert (after - stats.norm(1, 2**0.5).logpdf(rows.d / 2)).abs().mean() < 0.1
    summed = np.logaddexp(*(mixed_model.log_prob(mixed[:50].assign(t=value)) for value in (False, True)))
    np.testing.assert_allclose(mixed_model.log_prob(mixed[:50].drop(columns="t")), summed, atol=0.02)


def test_hand_written_mechanisms_have_posteriors_too():
    equations = {"rate": lambda _: dist.Gamma(3.0, 1.0), "count": lambda parents: dist.Poisson(parents["rate"])}
    model = StructuralModel([("rate", "count")], equations)
    data = Observations({"rate": torch.full((4000,), torch.nan).double(), "count": torch.full((4000,), 6.0).double()})
    assert complete(model, data).values["rate"].mean() == pytest.approx(9 / 2, abs=0.1)
    assert marginal_log_prob(model, data[:200]).mean() == pytest.approx(stats.nbinom(3, 0.5).logpmf(6), abs=0.02)


def test_an_edge_whose_ends_are_never_seen_together_warns(chain):
    data = pd.concat([chain[["a"]][:30], chain[["b"]][30:60]])
    with pytest.warns(cnf.CausalWarning, match="'a' and 'b' are both observed in only 0 rows"):
        cnf.fit(data, [("a", "b")], progress=False)


@pytest.mark.parametrize("b", [3.0, 9.0, 11.0])
def test_the_posterior_is_found_far_in_a_tail(chain_model, b):
    a = chain_model.impute({"b": b}, num_samples=400, seed=0)["a"]
    assert a.mean() == pytest.approx(0.4 * b, abs=0.15) and a.std() == pytest.approx(0.2**0.5, abs=0.07)
