"""What every learnt mechanism promises, checked on one fit of each kind against the distribution that made its rows."""

import copy
import json
import math
import pickle
from functools import cache

import numpy as np
import pyro
import pytest
import torch
from pyro import distributions as dist
from scipy.optimize import minimize

from pyro_causalnf.learning.search import fit_mechanism, refit_mechanism
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.centred import Centred
from pyro_causalnf.mechanisms.scalar.inflated import Inflated
from pyro_causalnf.mechanisms.scalar.reshaped import Reshaped
from pyro_causalnf.mechanisms.scalar.stepwise import Stepwise
from pyro_causalnf.noise import from_noise, sample_noise, to_noise
from pyro_causalnf.observations import Rows
from pyro_causalnf.saving import from_record, to_record
from pyro_causalnf.seeding import seeded

ROWS = 3000
PARENTS = {"a": Domain(), "g": Domain("categorical", levels=(0.0, 1.0, 2.0))}


class Hurdle:
    def __init__(self, chance, rest, atom=0.0):
        self.gate, self.rest, self.atom = dist.Bernoulli(chance), rest, atom

    def sample(self):
        return torch.where(self.gate.sample() == 1, self.atom, self.rest.sample())

    def log_prob(self, value):
        at_atom = value == self.atom
        rest = (1 - self.gate.probs) * self.rest.log_prob(value.clamp(min=1e-9) if not self.atom else value).exp()
        return (at_atom * self.gate.probs + rest * (self.rest.support.is_discrete | ~at_atom)).log()


def two_modes(a, weight):
    mixing = dist.Categorical(torch.stack([weight, 1 - weight], -1))
    return dist.MixtureSameFamily(mixing, dist.Normal(a[:, None] + torch.tensor([-1.0, 1.0]), 0.4))


CASES = {
    "linear": (Domain(), lambda a, g: dist.Normal(1e3 + 2 * a - g, 0.5)),
    "varying spread": (Domain(), lambda a, g: dist.Normal(torch.sin(2 * a) + (g == 1), 0.3 * (0.5 * a).exp())),
    "heavy tails": (Domain(), lambda a, g: dist.StudentT(1.5, a, 1.0)),
    "mild tails": (Domain(), lambda a, g: dist.StudentT(6.0, a + g, 1.0)),
    "two modes": (Domain(), lambda a, g: two_modes(a, torch.full_like(a, 0.3))),
    "varying skew": (Domain(), lambda a, g: two_modes(a, torch.sigmoid(a))),
    "noise inside": (
        Domain(),
        lambda a, g: dist.TransformedDistribution(dist.Normal(a, 0.5), torch.distributions.SoftplusTransform()),
    ),
    "positive": (Domain(lower=0), lambda a, g: dist.LogNormal(a + 0.3 * g, 0.5)),
    "bounded": (Domain(lower=0, upper=1), lambda a, g: dist.Beta(6 * a.sigmoid() + 1, 3.0)),
    "count": (Domain("integer", lower=0), lambda a, g: dist.Poisson((0.6 * a + 0.5 * g).exp())),
    "wide integer": (Domain("integer", lower=0), lambda a, g: dist.Poisson(5000 + 500 * a)),
    "zeros": (Domain(lower=0, atoms=(0.0,)), lambda a, g: Hurdle((a - 0.5).sigmoid(), dist.LogNormal(a, 0.5))),
    "heaped count": (
        Domain("integer", lower=0, atoms=(20.0,)),
        lambda a, g: Hurdle((a - 1).sigmoid(), dist.Poisson(20 * (0.3 * a).exp()), 20.0),
    ),
    "binary": (Domain("ordinal", levels=(0.0, 1.0)), lambda a, g: dist.Bernoulli(logits=a * a - 1 + (g == 2) * a)),
    "ordinal": (
        Domain("ordinal", levels=(0.0, 1.0, 2.0, 3.0)),
        lambda a, g: dist.OrderedLogistic(2 * a, torch.tensor([-1.0, 0.0, 2.0]).double()),
    ),
    "codes that are not ordered": (
        Domain("ordinal", levels=(0.0, 1.0, 2.0)),
        lambda a, g: dist.Categorical(logits=torch.stack([0 * a, 2 * a, -a], -1)),
    ),
    "categorical": (
        Domain("categorical", levels=(0.0, 1.0, 2.0, 3.0)),
        lambda a, g: dist.Categorical(logits=torch.stack([a, g - 1, -a, 0 * a], -1)),
    ),
}
every_case = pytest.mark.parametrize("case", CASES)


def draw(case, seed):
    with seeded(seed):
        parents = {"a": torch.randn(ROWS).double(), "g": torch.randint(3, (ROWS,)).double()}
        distribution = CASES[case][1](**parents)
        value = distribution.sample()
    return Rows(parents, value.double()), distribution.log_prob(value)


@cache
def fitted(case):
    return fit_mechanism(CASES[case][0], PARENTS, draw(case, 0)[0], seed=0).requires_grad_(False)


@every_case
def test_held_out_density_is_close_to_the_true_one(case):
    rows, true_log_density = draw(case, 1)
    divergence = (true_log_density - fitted(case)(rows.parents).log_prob(rows.value)).mean()
    assert -0.01 < divergence < (0.08 if case == "varying skew" else 0.025)


@every_case
def test_noise_maps_back_to_the_value_and_has_its_prior(case):
    rows, _ = draw(case, 1)
    distribution = fitted(case)(rows.parents)
    assert torch.allclose(from_noise(distribution, to_noise(distribution, rows.value)), rows.value, atol=1e-8)
    abducted, prior = to_noise(distribution, distribution.sample()), sample_noise(distribution, torch.Size([ROWS]))
    assert torch.allclose(abducted.sort(0).values[300:-300], prior.sort(0).values[300:-300], atol=0.2)


@every_case
def test_samples_follow_the_density_and_stay_possible(case):
    domain, mechanism = CASES[case][0], fitted(case)
    distribution = mechanism({"a": torch.tensor(0.3), "g": 1})
    samples = distribution.sample((40_000,))
    assert distribution.support.check(samples).all()
    low, high = samples.quantile(0.1).item(), samples.quantile(0.8).item()
    if domain.kind == "continuous":
        grid = torch.linspace(low + 1e-9, high, 20_001, dtype=torch.float64)
        mass = torch.trapezoid(distribution.log_prob(grid).exp(), grid)
    else:
        mass = distribution.log_prob(torch.arange(low + 1, high + 1)).exp().sum()
    assert abs(mass - ((samples > low) & (samples <= high)).double().mean()) < 0.01
    if case != "heavy tails":
        assert abs(distribution.mean - samples.mean()) < 0.03 * samples.std()


@every_case
def test_far_parents_give_finite_possible_values(case):
    distribution = fitted(case)({"a": torch.tensor([-1e4, -30.0, 30.0, 1e4]), "g": 0})
    samples = distribution.sample((50,))
    assert samples.isfinite().all()
    assert distribution.support.check(samples).all()
    assert samples.abs().median(0).values.max() < 1e9


@every_case
def test_records_and_copies_give_the_same_density(case):
    rows, _ = draw(case, 1)
    mechanism = fitted(case)
    record, tensors = to_record(mechanism)
    rebuilt = from_record(json.loads(json.dumps(record)), tensors)
    for duplicate in (rebuilt, pickle.loads(pickle.dumps(mechanism))):
        assert torch.equal(duplicate(rows.parents).log_prob(rows.value), mechanism(rows.parents).log_prob(rows.value))
        assert (duplicate.describe(), duplicate.history) == (mechanism.describe(), mechanism.history)


def shortfall(regression, rows):
    """Return the nats that L-BFGS adds to Pyro's log-density plus the prior, by moving the weights in use."""
    regression = copy.deepcopy(regression).double().requires_grad_()
    blocks = regression.parameter_blocks()
    start = regression.weights()
    in_use = start != 0
    # Any basis has the same optimum. In this one L-BFGS needs few steps.
    inverse = regression.posterior_root.inverse()[:, in_use]
    basis = torch.linalg.qr(inverse).R.inverse()

    def model():
        with pyro.plate("rows", len(rows)):
            pyro.sample("x", regression(rows.parents), obs=rows.value)

    def loss(position):
        regression.set_weights(start.masked_scatter(in_use, start[in_use] + basis @ torch.tensor(position)))
        log_prior = sum(-block.precision @ block.weight.square() / 2 for block in blocks)
        value = -pyro.poutine.trace(model).get_trace().log_prob_sum() - log_prior
        gradient = torch.cat(torch.autograd.grad(value, [block.weight for block in blocks], materialize_grads=True))
        return value.item(), (gradient[in_use] @ basis).numpy()

    origin = np.zeros(len(basis))
    return loss(origin)[0] - minimize(loss, origin, jac=True, method="L-BFGS-B", options={"maxiter": 100}).fun


def stages(mechanism, rows):
    """Pair each regression with its rows, as docs/mechanisms.md states them."""
    parents, value = rows.parents, rows.value
    if isinstance(mechanism, Inflated):
        is_atom = value == mechanism.domain.atoms[0]
        return [(mechanism.gate, Rows(parents, is_atom.double())), *stages(mechanism.rest, rows[~is_atom])]
    if isinstance(mechanism, Stepwise):
        rank = mechanism.ranks[value.long()]
        return [(step, Rows(parents, (rank == j).double())[rank >= j]) for j, step in enumerate(mechanism.steps)]
    if isinstance(mechanism, Reshaped):
        return [(mechanism.base, rows), (mechanism.noise, Rows({}, mechanism.base(parents).to_noise(value)))]
    if isinstance(mechanism, Centred):
        distribution, noise = mechanism(parents), torch.special.ndtri((torch.arange(400.0).double() + 0.5) / 400)
        values = distribution.from_noise(noise[:, None])
        residual = (value - values.mean(0)) / (noise @ values / len(noise))
        return [*stages(mechanism.base, rows), (mechanism.error, Rows(parents, mechanism.shift(parents) + residual))]
    return [(mechanism, rows)]


@every_case
def test_an_independent_optimizer_cannot_improve_any_stage(case):
    assert max(shortfall(*stage) for stage in stages(fitted(case), draw(case, 0)[0])) < 2


def test_the_independent_optimizer_sees_a_fit_that_stopped_short():
    mechanism, rows = copy.deepcopy(fitted("linear")), draw("linear", 0)[0]
    mechanism.location.affine.weight[0] += 0.1 * mechanism.log_scale.affine.weight[0].exp()
    assert shortfall(mechanism, rows) == pytest.approx(ROWS * math.log(1.01) / 2, abs=0.2)


def test_a_shape_with_sharp_edges_is_fitted_to_the_end():
    rows = Rows({}, dist.Exponential(1.0).sample((20_000,)).double())
    assert max(shortfall(*stage) for stage in stages(fit_mechanism(Domain(), {}, rows, seed=0), rows)) < 2


@every_case
def test_a_refit_reaches_the_optimum_on_other_rows(case):
    mechanism, rows = copy.deepcopy(fitted(case)), draw(case, 1)[0]
    refit_mechanism(mechanism, lambda: [rows[:1000], rows[1000:]])
    assert max(shortfall(*stage) for stage in stages(mechanism, rows)) < 2


@every_case
def test_weights_have_finite_gradients_for_svi(case):
    rows, _ = draw(case, 1)
    mechanism = copy.deepcopy(fitted(case)).requires_grad_(True)
    mechanism(rows.parents).log_prob(rows.value).sum().backward()
    # Only the mean of a centring error is used.
    used = [weight for name, weight in mechanism.named_parameters() if "error.log_scale" not in name]
    gradients = torch.cat([weight.grad for weight in used if weight.numel()])
    assert gradients.isfinite().all()
    assert gradients.abs().sum() > 0


@every_case
def test_no_rows_and_single_precision_work(case):
    mechanism = fitted(case)
    assert mechanism({"a": torch.zeros(0), "g": torch.zeros(0)}).sample().shape == (0,)
    samples = copy.deepcopy(mechanism).float()({"a": torch.zeros(100), "g": 0}).sample()
    assert samples.dtype == torch.float32
    assert samples.isfinite().all()


@pytest.mark.parametrize(("case", "value"), [("positive", -1), ("count", -1), ("count", 0.5), ("binary", 7)])
def test_impossible_values_have_no_density(case, value):
    assert fitted(case)({"a": 0.0, "g": 0}).log_prob(torch.tensor(value)) == -math.inf
