import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch.distributions import AbsTransform, AffineTransform, ExpTransform

import pyro_causalnf as cnf
from pyro_causalnf import noise
from pyro_causalnf.noise import from_noise, sample_noise, to_noise


def double(*numbers):
    return torch.tensor(numbers, dtype=torch.float64).squeeze(0)


CONTINUOUS = {
    "normal": (dist.Normal(double(1), 2), stats.norm(1, 2)),
    "laplace": (dist.Laplace(double(1), 2), stats.laplace(1, 2)),
    "cauchy": (dist.Cauchy(double(1), 2), stats.cauchy(1, 2)),
    "gumbel": (dist.Gumbel(double(1), 2), stats.gumbel_r(1, 2)),
    "logistic": (dist.Logistic(double(1), 2), stats.logistic(1, 2)),
    "uniform": (dist.Uniform(double(1), 3), stats.uniform(1, 2)),
    "exponential": (dist.Exponential(double(2)), stats.expon(0, 0.5)),
    "half-normal": (dist.HalfNormal(double(2)), stats.halfnorm(0, 2)),
    "half-cauchy": (dist.HalfCauchy(double(2)), stats.halfcauchy(0, 2)),
    "log-normal": (dist.LogNormal(double(0), 0.5), stats.lognorm(0.5)),
    "weibull": (dist.Weibull(double(2), 3), stats.weibull_min(3, 0, 2)),
    "gamma": (dist.Gamma(double(0.7), 2), stats.gamma(0.7, 0, 0.5)),
    "beta": (dist.Beta(double(2), 0.8), stats.beta(2, 0.8)),
    "student": (dist.StudentT(double(3), 1, 2), stats.t(3, 1, 2)),
    "masked": (dist.Gamma(double(2), 1).mask(False), stats.gamma(2)),
    "transformed": (
        dist.TransformedDistribution(dist.Normal(double(0), 0.5), [ExpTransform(), AffineTransform(1, 2)]),
        stats.lognorm(0.5, 1, 2),
    ),
}
DISCRETE = {
    "bernoulli": dist.Bernoulli(0.3),
    "poisson": dist.Poisson(3.5),
    "large poisson": dist.Poisson(1e5),
    "categorical": dist.Categorical(torch.tensor([0.2, 0.0, 0.5, 0.3])),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_noise_has_the_right_law_and_round_trips(name):
    law, truth = CONTINUOUS[name]
    drawn = sample_noise(law, torch.Size([2000]))
    value = from_noise(law, drawn)
    assert stats.kstest(value, truth.cdf).pvalue > 1e-3
    torch.testing.assert_close(to_noise(law, value), drawn, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_abduction_reproduces_the_value_and_averages_to_the_prior(name):
    law = DISCRETE[name].expand([4000])
    prior = sample_noise(law, law.batch_shape)
    value = law.sample()
    assert stats.ks_2samp(from_noise(law, prior), value).pvalue > 1e-3
    posterior = to_noise(law, value)
    assert torch.equal(from_noise(law, posterior), value)
    assert (stats.ks_2samp(posterior.reshape(4000, -1), prior.reshape(4000, -1)).pvalue > 1e-3).all()


@pytest.mark.parametrize(
    ("law", "value"),
    [
        (dist.Normal(0.0, 1.0), [-30.0, 7.0, 30.0]),
        (dist.Gamma(2.0, 1.0), [1e-20, 60.0, 600.0]),
        (dist.Beta(3.0, 30.0), [1e-20, 0.99]),
        (dist.StudentT(4.0, 0.0, 1.0), [-1e12, 1e-3, 1e12]),
        (dist.Binomial(10**6, 0.3), [0.0, 283_000.0, 320_000.0, 1e6]),
        (dist.Binomial(10**6, logits=torch.tensor([-60.0, 60.0])), [5e5, 5e5]),
        (dist.NegativeBinomial(2.0, 0.5), [0.0, 5000.0]),
        (dist.Poisson(2.0), [0.0, 40.0, 150.0]),
        (dist.Poisson(500.0), [0.0, 1.0, 1200.0]),
        (dist.Bernoulli(logits=torch.tensor([-60.0, 60.0])), [1.0, 0.0]),
        (dist.Bernoulli(torch.tensor([0.0, 1.0])), [1.0, 0.0]),
        (dist.Categorical(logits=torch.tensor([0.0, -200.0])), [1, 0]),
    ],
)
def test_far_tails_round_trip_in_single_precision(law, value):
    value = torch.tensor(value)
    torch.testing.assert_close(from_noise(law, to_noise(law, value)), value, atol=0, rtol=1e-4)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_ranks_match_scipy_in_both_tails(name):
    law, truth = CONTINUOUS[name]
    ranked, probits = noise.with_rule(law, "rank"), double(-5, -0.3, 0.8, 5)
    values = from_noise(ranked, probits)
    assert values.tolist() == pytest.approx(truth.ppf(stats.norm.cdf(probits)).tolist(), rel=1e-6)
    torch.testing.assert_close(to_noise(ranked, values), probits, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("law", "truth"),
    [
        (dist.Binomial(10**6, 0.25), stats.binom(10**6, 0.25)),
        (dist.Binomial(0, 0.25), stats.binom(0, 0.25)),
        (dist.Binomial(5, 1.0), stats.binom(5, 1.0)),
        (dist.NegativeBinomial(0.5, 0.75), stats.nbinom(0.5, 0.25)),
        (dist.GammaPoisson(3.0, 1 / 1024), stats.nbinom(3, 1 / 1025)),
        (dist.Geometric(0.25), stats.geom(0.25, loc=-1)),
        (dist.BetaBinomial(2.0, 0.5, 30), stats.betabinom(30, 2, 0.5)),
    ],
)
def test_counts_are_scipys_quantiles(law, truth):
    probits = torch.linspace(-5, 5, 40, dtype=torch.float64)
    assert from_noise(law, probits).tolist() == truth.ppf(stats.norm.cdf(probits)).tolist()


def test_a_site_chooses_its_rule():
    def model(rule):
        t = pyro.sample("t", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 2000):
            return pyro.sample("y", dist.Categorical(logits=t * torch.arange(3.0)), infer={"noise": rule})

    query = cnf.counterfactual(model, {"t": 0.0, "y": 0}, {"t": 0.5})
    assert set(query("rank").tolist()) == {0, 1} and set(query("gumbel").tolist()) == {0, 1, 2}
    assert cnf.exogenous(model, {"t": 0.0, "y": 2.0})("rank").tolist() == [2] * 2000
    with pytest.raises(ValueError, match="'rank', 'gumbel'"):
        query("ranks")


def test_counts_must_add_up_to_their_total():
    with pytest.raises(ValueError, match="cannot produce"):
        cnf.abduct(lambda: pyro.sample("x", dist.Multinomial(5, torch.ones(2))), {"x": [1, 2]})()


def test_impossible_values_are_never_drawn():
    assert from_noise(dist.Bernoulli(torch.tensor([0.0, 1.0])), double(9, -9)).tolist() == [0, 1]
    assert from_noise(dist.Categorical(torch.tensor([1.0, 0.0])), double(0, 30)) == 0


def test_vector_noise_round_trips():
    scale = torch.tensor([[1.0, 0.0], [2.0, 3.0]])
    for law in (dist.MultivariateNormal(torch.ones(2), scale_tril=scale), dist.Laplace(scale[1], 2).to_event(1)):
        drawn = sample_noise(law, torch.Size([5]))
        assert drawn.shape == (5, 2)
        torch.testing.assert_close(to_noise(law, from_noise(law, drawn)), drawn)


@pytest.mark.parametrize("family", [dist.Gamma, dist.Beta, dist.StudentT])
def test_gradients_reach_shape_parameters_and_noise(family):
    inputs = [double(number).requires_grad_() for number in (2.5, 1.5, 0.4)]
    for rule in (from_noise, to_noise):
        assert torch.autograd.gradcheck(lambda a, b, x, rule=rule: rule(family(a, b), x), inputs, eps=1e-4, atol=1e-5)


def test_other_distributions_say_how_to_register_them():
    class Angle(dist.VonMises):
        def log_prob(self, value):
            return super().log_prob(2 * value)

    with pytest.raises(TypeError, match=r"register\(Angle\)"):
        to_noise(Angle(0.0, 1.0), torch.zeros(()))
    with pytest.raises(TypeError, match="not bijective"):
        to_noise(dist.TransformedDistribution(dist.Normal(1.0, 1.0), [AbsTransform()]), torch.ones(()))
    noise.to_noise.register(Angle, lambda law, value: value - law.loc)
    assert to_noise(Angle(1.0, 1.0), torch.zeros(())) == -1


def test_ordered_levels_move_by_rank():
    before, after = (dist.OrderedLogistic(torch.tensor(t), torch.tensor([0.0, 1.0, 2.0])) for t in (0.0, 0.5))
    moved = from_noise(after, to_noise(before, torch.ones(4000)))
    # A logistic noise between 0 and 1 stays in that level if it is below 0.5.
    cdf = stats.logistic.cdf
    assert set(moved.tolist()) == {1, 2}
    assert (moved == 1).float().mean().item() == pytest.approx((cdf(0.5) - 0.5) / (cdf(1) - 0.5), abs=0.03)


class Censored(dist.Normal):
    def rsample(self, sample_shape=()):
        return super().rsample(sample_shape).clamp(max=2.5)


class Rounded(dist.Laplace):
    def sample(self, sample_shape=()):
        return super().sample(sample_shape).round()


class Truncated(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) - self.cdf(torch.tensor(2.0)).log()


class Shifted(dist.Poisson):
    def sample(self, sample_shape=()):
        return super().sample(sample_shape) + 1


@pytest.mark.parametrize("distribution", [Censored(0.0, 1.0), Rounded(0.0, 1.0), Truncated(0.0, 1.0), Shifted(2.0)])
def test_a_subclass_with_another_distribution_inherits_no_rule(distribution):
    for wrapped in (distribution, distribution.mask(True), dist.TransformedDistribution(distribution, [])):
        with pytest.raises(TypeError, match=rf"register\({type(distribution).__name__}\)"):
            to_noise(wrapped, torch.ones(()))


def test_a_harmless_subclass_inherits_its_rule():
    class ByPrecision(dist.Normal):
        def __init__(self, loc, precision):
            super().__init__(loc, precision**-0.5)

    class Logged(ByPrecision):
        def rsample(self, sample_shape=()):
            return super().rsample(sample_shape)

        def log_prob(self, value):
            return super().log_prob(value)

    for family in (ByPrecision, Logged):
        assert to_noise(family(1.0, 4.0), torch.tensor(2.0)) == 2
