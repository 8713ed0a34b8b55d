"""The default fit against known truth: the paper's SCMs, least squares, and data that break simpler fits."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch

import pyro_causalnf as cnf
from pyro_causalnf.learning.search import fit_mechanism
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.observations import Rows
from pyro_causalnf.paper_scms import PAPER_SCMS
from pyro_causalnf.uncertainty import Laplace, stored_steps

CHAIN = [("a", "b"), ("b", "c")]
pytestmark = pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")


def chain(seed, rows=2000, noise=lambda rng, rows: rng.normal(size=rows)):
    rng = np.random.default_rng(seed)
    a = noise(rng, rows)
    b = 2 * a + noise(rng, rows)
    return pd.DataFrame({"a": a, "b": b, "c": b + noise(rng, rows)})


def shift_of_c(scm, rows, low, high):
    return (scm.counterfactual(rows, {"a": high}).c - scm.counterfactual(rows, {"a": low}).c).mean()


@pytest.mark.parametrize(("name", "bound"), [("chain3-nlin", 0.05), ("fork-nlin", 0.15), ("simpson-nlin", 0.03)])
def test_counterfactuals_of_the_papers_scms(name, bound):
    truth = PAPER_SCMS[name]
    model = pyro.plate("rows", 4000)(truth)
    factual = model()
    table = pd.DataFrame(factual)
    scm = cnf.fit(table, truth.graph, seed=0, progress=False)
    node = truth.targets[0]
    value = table[node].median()
    expected = pd.DataFrame(cnf.counterfactual(model, factual, {node: value})())
    assert np.linalg.norm(scm.counterfactual(table, {node: value}) - expected, axis=1).mean() < bound


def test_small_linear_tables_match_least_squares():
    for seed in range(8):
        table = chain(seed, rows=200)
        scm = cnf.fit(table, CHAIN, seed=seed, progress=False)
        slope = np.polyfit(table.a, table.b, 1)[0] * np.polyfit(table.b, table.c, 1)[0]
        assert shift_of_c(scm, table, 0.0, 1.0) == pytest.approx(slope, rel=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_a_linear_chain_stays_linear_twenty_deviations_out(seed):
    table = chain(seed)
    assert shift_of_c(cnf.fit(table, CHAIN, progress=False), table, 0.0, 20.0) == pytest.approx(40, rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_noise_without_a_variance_leaves_the_effect_right(seed):
    table = chain(seed, noise=lambda rng, rows: rng.standard_t(1.5, rows))
    assert shift_of_c(cnf.fit(table, CHAIN, progress=False), table, 0.0, 1.0) == pytest.approx(2, rel=0.05)


def test_noise_inside_a_nonlinearity_is_abducted_there():
    rng = np.random.default_rng(0)
    a, noise = rng.normal(size=(2, 4000))
    table = pd.DataFrame({"a": a, "b": np.arcsinh(3 * np.sin(a) + noise)})
    scm = cnf.fit(table, [("a", "b")], progress=False)
    expected = np.arcsinh(3 * np.sin(1.0) + noise)
    additive = table.b + expected.mean() - np.arcsinh(3 * np.sin(a)[:, None] + noise[:200]).mean(1)
    assert abs(scm.counterfactual(table, {"a": 1.0}).b - expected).mean() < abs(additive - expected).mean() / 5


@pytest.mark.parametrize("seed", range(2))
def test_a_treatment_that_flips_the_skew_keeps_its_mean_effect(seed):
    rng = np.random.default_rng(seed)
    t = rng.integers(2, size=4000)
    table = pd.DataFrame({"t": t, "y": t + (rng.gamma(2, size=len(t)) - 2) * np.where(t, 1, -0.6)})
    scm = cnf.fit(table, [("t", "y")], progress=False)
    treated, untreated = (scm.sample(100_000, {"t": value}, seed=0).y.mean() for value in (1, 0))
    assert treated - untreated == pytest.approx(table.y[t == 1].mean() - table.y[t == 0].mean(), abs=0.03)


def test_posterior_draws_spread_like_the_least_squares_standard_error():
    table = chain(0, rows=500)
    rows = Rows({"a": torch.tensor(table.a.values)}, torch.tensor(table.b.values))
    mechanism = fit_mechanism(Domain(), {"a": Domain()}, rows, seed=0)
    ends = {"a": torch.tensor([0.0, 1.0])}
    errors = Laplace(stored_steps(mechanism)).deviations(lambda: mechanism(ends).mean.detach().diff())
    assert torch.cat(list(errors)).norm().item() == pytest.approx(
        np.polyfit(table.a, table.b, 1, cov=True)[1][0, 0] ** 0.5, rel=0.12
    )


@pytest.mark.parametrize(("rows", "num_parents"), [(2, 2), (3, 2), (60, 100)])
def test_a_weight_per_row_is_not_mistaken_for_a_noiseless_node(rows, num_parents):
    def draw():
        parents = {str(index): torch.randn(rows).double() for index in range(num_parents)}
        return Rows(parents, parents["0"] + torch.randn(rows))

    fitted, new = draw(), draw()
    mechanism = fit_mechanism(Domain(), dict.fromkeys(fitted.parents, Domain()), fitted, seed=0)
    assert mechanism(new.parents).log_prob(new.value).mean() > -1000
