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


PARTS = [("a", "total"), ("b", "total")]


def with_total(a, b):
    return pd.DataFrame({"a": a, "b": b, "total": a + b})


def test_the_order_of_columns_does_not_matter(chain_model, chain):
    rows = chain[:500].assign(b=np.nan, c=np.nan, d=np.nan)
    pd.testing.assert_frame_equal(
        chain_model.impute(rows[list("dcba")], seed=0)[list("abcd")], chain_model.impute(rows, seed=0)
    )


@pytest.mark.parametrize(
    ("parts", "total", "within"),
    [
        (lambda rng, n: (rng.poisson(30, n), rng.poisson(10, n)), 50, 0.5),
        (lambda rng, n: rng.gamma([[2], [3]], 1, (2, n)) * (rng.random((2, n)) < 0.6), 4.0, 0.05),
        (lambda rng, n: (rng.lognormal(0, 0.6, n), rng.beta(2, 5, n)), 1.0, 0.02),
    ],
    ids=["integers", "zero-inflated", "skewed"],
)
def test_learnt_parts_of_an_exact_total_match_rejection_sampling(rng, parts, total, within):
    model = cnf.fit(with_total(*parts(rng, 1000)), PARTS, progress=False)
    prior = model.sample(500_000, seed=0)
    kept = prior[(prior.total - total).abs() < within]
    drawn = model.impute({"total": total}, num_samples=2000, seed=0)
    np.testing.assert_allclose(drawn.a + drawn.b, total, atol=1e-5)
    assert moments(drawn.a) == pytest.approx(moments(kept.a), abs=0.1 * kept.a.std())
    assert model.log_prob({"total": total}).iloc[0] == pytest.approx(
        np.log(len(kept) / len(prior) / 2 / within), abs=0.12
    )


def moments(column):
    return column.mean(), column.std()


def test_no_row_that_the_model_drew_is_refused(rng):
    model = cnf.fit(with_total(*rng.gamma(2, 1, (2, 1000)) * (rng.random((2, 1000)) < 0.6)), PARTS, progress=False)
    drawn = model.sample(400, seed=0)
    filled = model.impute(drawn[["total"]], seed=0)
    assert (filled.a == 0).mean() == pytest.approx((drawn.a == 0).mean(), abs=0.08)


def test_a_value_just_off_an_atom_is_recovered(rng):
    price = np.where(rng.random(500) < 0.95, 10.0, rng.uniform(8, 10, 500))
    table = pd.DataFrame({"a": price, "b": rng.normal(size=500)}).eval("total = a + b")
    model = cnf.fit(table, PARTS, progress=False)
    rows = pd.DataFrame({"b": rng.normal(size=50)}).eval("total = b + 9.999")
    np.testing.assert_allclose(model.impute(rows, seed=0).a, 9.999, atol=1e-5)


def test_an_exact_relation_is_fitted_where_few_rows_are_complete(rng):
    full = with_total(rng.normal(100, 20, 600), rng.normal(50, 10, 600))
    model = cnf.fit(full.mask(rng.random(full.shape) < 0.5), PARTS, progress=False)
    drawn = model.sample(20_000, seed=0)
    assert (drawn.a + drawn.b - drawn.total).abs().max() < 1e-3
    assert (*moments(drawn.a), *moments(drawn.b)) == pytest.approx((*moments(full.a), *moments(full.b)), abs=1.5)


def test_a_fit_leaves_out_one_impossible_row_and_keeps_a_stated_mechanism(rng):
    x = rng.normal(size=300)
    table = pd.DataFrame({"x": np.r_[[np.nan] * 20, x[20:]], "y": np.r_[-1.0, np.exp(x[1:]) + rng.random(299) / 10]})
    stated = {"y": lambda parents: dist.Uniform(parents["x"].exp(), parents["x"].exp() + 0.1)}
    with pytest.warns(cnf.CausalWarning, match="Cannot infer 'x' from 'y' in 1 of the rows"):
        model = cnf.fit(table, [("x", "y")], mechanisms=stated, kinds={"y": cnf.Domain()}, progress=False)
    assert moments(model.sample(50_000, seed=0).x) == pytest.approx((x[1:].mean(), x[1:].std()), abs=0.02)


def test_a_shops_blanked_accounts_still_add_up(shared_data, rng):
    shop = pd.read_csv(shared_data / "root_causes" / "shop_2021.csv.gz").rename(columns=lambda name: name.split()[-1])
    edges = [("Price", "Units"), ("Price", "Revenue"), ("Units", "Revenue"), ("Units", "Cost"), ("Spend", "Cost")]
    model = cnf.fit(shop, [*edges, ("Revenue", "Profit"), ("Cost", "Profit")], progress=False)
    shop = shop[list(model.nodes)][:150]
    filled = model.impute(shop.mask(rng.random(shop.shape) < 0.1), seed=0)
    np.testing.assert_allclose(filled.Price * filled.Units, filled.Revenue, atol=1)
    np.testing.assert_allclose(filled.Revenue - filled.Cost, filled.Profit, atol=1)
