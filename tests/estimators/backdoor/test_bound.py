"""The bound's value, its standard error and its gradient, on a model small enough to enumerate."""

import itertools
import math

import pyro
import pytest
import torch
from pyro.distributions import Bernoulli, Normal

from pyro_causalnf.estimators.backdoor.bound import bound_loss, evaluate_bound

STATES = torch.tensor(list(itertools.product([0.0, 1.0], repeat=2)), dtype=torch.float64)
PRIOR = Bernoulli(torch.tensor([0.3, 0.6], dtype=torch.float64)).to_event(1)
LOGITS = torch.tensor([0.4, -0.8], dtype=torch.float64)


def decoder(x, z):
    return Normal(x + z[..., :1] - 2 * z[..., 1:], 0.8).to_event(1)


def model(x, y):
    with pyro.plate("rows", len(x), dim=-1):
        pyro.sample("y", decoder(x, pyro.sample("z", PRIOR)), obs=y)


def guide_with(logits):
    def guide(x, y):
        with pyro.plate("rows", len(x), dim=-1):
            pyro.sample("z", Bernoulli(logits=logits).to_event(1))

    return guide


def bound_of(count, seen, **options):
    (x, y), proposal = rows(count), Bernoulli(logits=LOGITS).to_event(1)

    def draw(rows, draws):
        z = proposal.sample((draws, len(x[rows])))
        seen.append(z.shape[:-1].numel())
        return torch.stack([PRIOR.log_prob(z), decoder(x[rows], z).log_prob(y[rows]), -proposal.log_prob(z)])

    return evaluate_bound(draw, x, **options)


def rows(count):
    return torch.ones(count, 1, dtype=torch.float64), torch.zeros(count, 1, dtype=torch.float64)


def enumerated(logits):
    x, y = rows(1)
    return PRIOR.log_prob(STATES), decoder(x, STATES).log_prob(y), Bernoulli(logits=logits).log_prob(STATES).sum(-1)


@pytest.mark.parametrize("draws", [2, 3])
def test_the_gradient_through_discrete_z_matches_enumeration(draws):
    logits = LOGITS.clone().requires_grad_()
    prior, likelihood, proposal = enumerated(logits)
    picks = torch.tensor(list(itertools.product(range(4), repeat=draws)))
    bounds = (prior + likelihood - proposal)[picks].logsumexp(1) - math.log(draws)
    exact = proposal[picks].sum(1).exp() @ bounds
    loss = bound_loss(model, guide_with(logits), *rows(100_000), num_samples=draws)
    assert -loss.item() == pytest.approx(exact.item(), abs=0.01)
    torch.testing.assert_close(*(torch.autograd.grad(side, logits)[0] for side in (-loss, exact)), atol=0.006, rtol=0)


def test_many_draws_are_taken_in_bounded_pieces_and_converge():
    seen = []
    bound = bound_of(2, seen, num_samples=50_000, capacity=4000)
    prior, likelihood, proposal = enumerated(LOGITS)
    assert max(seen) <= 4000 and sum(seen) == 100_000
    assert bound.log_prob.tolist() == pytest.approx([(prior + likelihood).logsumexp(0).item()] * 2, abs=0.02)
    terms = torch.stack([bound.log_prior[0], bound.log_likelihood[0], bound.entropy[0]])
    torch.testing.assert_close(terms, torch.stack([prior, likelihood, -proposal]) @ proposal.exp(), atol=0.02, rtol=0)


def test_the_standard_error_matches_the_spread_over_repeats():
    bound = bound_of(2000, [], num_samples=100, capacity=50_000)
    assert bound.standard_error.mean().item() == pytest.approx(bound.log_prob.std().item(), rel=0.06)
