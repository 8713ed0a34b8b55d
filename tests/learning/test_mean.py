"""A cause that acts through a tail moves the fitted mean as it moves the true one."""

import numpy as np
import pytest
import torch

from pyro_causalnf.learning.search import fit_mechanism, refit_mechanism
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.observations import Rows

ROWS = 6000
PARENTS = {"x": Domain(), "t": Domain("ordinal", levels=(0.0, 1.0))}
# Each outcome is a function of x, normal noise and a rare event, whose chance the treatment raises from 3% to 9%.
OUTCOMES = {
    "additive": (Domain(), lambda x, u, event: x + 0.5 * u + 5 * event),
    "lower tail": (Domain(), lambda x, u, event: x + 0.5 * u - 5 * event),
    "lognormal": (Domain(lower=0), lambda x, u, event: np.exp(0.4 * x + 0.3 * u + 1.5 * event)),
    "warped": (Domain(), lambda x, u, event: np.sinh(0.5 * x + 0.3 * u + 1.5 * event)),
    "count": (Domain("integer", lower=0), lambda x, u, event: np.round(np.exp(1 + 0.3 * x + 0.3 * u + 1.5 * event))),
}


def mean_effect(mechanism, x):
    treated, untreated = (mechanism({"x": torch.tensor(x), "t": arm}).mean for arm in (1.0, 0.0))
    return (treated - untreated).mean().item()


def fitted(domain, x, t, y):
    rows = Rows({"x": torch.tensor(x), "t": torch.tensor(t).double()}, torch.tensor(y))
    return fit_mechanism(domain, PARENTS, rows, seed=0).requires_grad_(False), rows


@pytest.mark.parametrize("name", OUTCOMES)
def test_an_effect_through_a_rare_event(name):
    (domain, outcome), rng = OUTCOMES[name], np.random.default_rng(50)
    (x, u), t = rng.normal(size=(2, ROWS)), rng.integers(2, size=ROWS)
    mechanism, rows = fitted(domain, x, t, outcome(x, u, rng.random(ROWS) < 0.03 + 0.06 * t))
    truth = 0.06 * (outcome(x, u, 1) - outcome(x, u, 0)).mean()
    assert mean_effect(mechanism, x) == pytest.approx(truth, rel=0.35)
    refit_mechanism(mechanism, lambda: [rows[:1000], rows[1000:]])
    assert mean_effect(mechanism, x) == pytest.approx(truth, rel=0.35)


@pytest.mark.parametrize("seed", range(4))
def test_two_modes_keep_their_shares(seed):
    rng = np.random.default_rng(seed)
    value = torch.tensor(rng.normal(np.where(rng.random(1000) < 0.6, 1, -1), 0.25))
    mechanism = fit_mechanism(Domain(), {}, Rows({}, value), seed=0).requires_grad_(False)
    assert mechanism({}).cdf(0.0).item() == pytest.approx((value < 0).double().mean().item(), abs=0.025)


def test_noise_with_a_sharp_edge_keeps_its_edge_over_least_squares():
    rng = np.random.default_rng(50)
    x, t = rng.normal(size=ROWS), rng.integers(2, size=ROWS)
    mechanism, _ = fitted(Domain(), x, t, x + t + rng.exponential(size=ROWS))
    least_squares_error = 2 / ROWS**0.5
    assert mean_effect(mechanism, x) == pytest.approx(1, abs=least_squares_error / 4)


def test_one_wild_value_does_not_pass_for_an_effect():
    rng = np.random.default_rng(50)
    x, t = rng.normal(size=ROWS), rng.integers(2, size=ROWS)
    y = x + t + rng.normal(size=ROWS)
    y[0] = 1e5
    assert mean_effect(fitted(Domain(), x, t, y)[0], x) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("rows", "num_parents"), [(60, 1), (200, 50)])
def test_rare_large_values_count_where_no_shape_can_be_learnt(rows, num_parents):
    parents = {str(index): torch.randn(rows).double() for index in range(num_parents)}
    value = sum(parents.values()) + 0.1 * torch.randn(rows) + 5 * (torch.arange(rows) % 20 == 0)
    mechanism = fit_mechanism(Domain(), dict.fromkeys(parents, Domain()), Rows(parents, value), seed=0)
    assert mechanism(parents).mean.mean().item() == pytest.approx(value.mean().item(), abs=0.05)
    assert mechanism(parents).log_prob(value).min() > -20
