"""One contract for every family in `pyro.distributions`. Each case is a site whose parameters depend on a parent."""

import inspect
from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch import tensor

import pyro_causalnf as cnf
from pyro_causalnf.noise import from_noise, sample_noise, to_noise

pytestmark = pytest.mark.filterwarnings("ignore:class LKJCorrCholesky", "ignore:Singular sample")

ROWS = 400
# About a thousand tests of this level run here.
LEVEL = 1e-5
RAMP, TRIL = tensor([-1.0, 0.0, 1.0]), tensor([[1.0, 0.0, 0.0], [0.5, 1.0, 0.0], [-0.5, 0.3, 0.7]])
PAIR = tensor([-1.0, 1.0])


def ramp(t):
    return t[..., None] * RAMP + tensor([0.0, 0.5, 0.0])


def pair(t):
    return t[..., None] * PAIR


def tril(t):
    return TRIL + t[..., None, None] * TRIL.tril(-1)


def locs(t):
    return ramp(t)[..., None, :] + PAIR[:, None]


def mixed(t, components):
    return dist.MixtureSameFamily(dist.Categorical(logits=pair(t)), components)


def gaussian_hmm(t):
    step = dist.MultivariateNormal(t[..., None, None], torch.eye(1))
    start = dist.MultivariateNormal(torch.zeros(1), torch.eye(1))
    return dist.GaussianHMM(start, 0.8 * torch.eye(1), step, torch.eye(1), start, duration=3)


CASES = {
    "AVFMultivariateNormal": lambda t: dist.AVFMultivariateNormal(ramp(t), TRIL, torch.zeros(2, 1, 3)),
    "AffineBeta": lambda t: dist.AffineBeta(2 + t, 3.0, 1.0, 2.0),
    "AsymmetricLaplace": lambda t: dist.AsymmetricLaplace(t, 2.0, 0.5 + t),
    "Bernoulli": lambda t: dist.Bernoulli(logits=t),
    "Beta": lambda t: dist.Beta(0.7 + t, 2.0),
    "BetaBinomial": lambda t: dist.BetaBinomial(0.7 + t, 2.0, 12),
    "BetaBinomial of many trials": lambda t: dist.BetaBinomial(0.7 + t, 2.0, 5000),
    "Binomial": lambda t: dist.Binomial(10, logits=t),
    "Binomial of a million": lambda t: dist.Binomial(10**6, 0.3 + t / 1000),
    "Binomial whose total moves": lambda t: dist.Binomial((20 * t).round(), 0.3),
    "Categorical": lambda t: dist.Categorical(logits=ramp(t)),
    "Categorical by rank": lambda t: cnf.noise.with_rule(dist.Categorical(logits=ramp(t)), "rank"),
    "Binomial by Gumbel-max": lambda t: cnf.noise.with_rule(dist.Binomial(3, logits=ramp(t)).to_event(1), "gumbel"),
    "Cauchy": lambda t: dist.Cauchy(t, 1 + t),
    "Chi2": lambda t: dist.Chi2(2 + t),
    "ContinuousBernoulli": lambda t: dist.ContinuousBernoulli(logits=3 * t),
    "Dirichlet": lambda t: dist.Dirichlet(ramp(t).exp()),
    "Dirichlet, sparse": lambda t: dist.Dirichlet(ramp(t).exp() / 5),
    "DirichletMultinomial": lambda t: dist.DirichletMultinomial(ramp(t).exp(), 9),
    "DiscreteHMM": lambda t: dist.DiscreteHMM(
        PAIR, 2 * torch.eye(2), dist.Normal(2 * PAIR + t[..., None, None], 1.0), duration=3
    ),
    "Empirical": lambda t: dist.Empirical(tensor([2.5, -1.0, 0.5]), ramp(t)),
    "Exponential": lambda t: dist.Exponential(1 + t),
    "ExtendedBetaBinomial": lambda t: dist.ExtendedBetaBinomial(1 + t, 2.0, 12),
    "ExtendedBinomial": lambda t: dist.ExtendedBinomial(10, logits=t),
    "FisherSnedecor": lambda t: dist.FisherSnedecor(2 + 3 * t, 5.0),
    "FoldedDistribution": lambda t: dist.FoldedDistribution(dist.StudentT(4.0, 2 * t, 1.0)),
    "Gamma": lambda t: dist.Gamma(0.7 + t, 2.0),
    "GammaPoisson": lambda t: dist.GammaPoisson(0.7 + t, 0.2),
    "GaussianHMM": gaussian_hmm,
    "GaussianScaleMixture": lambda t: dist.GaussianScaleMixture(RAMP.exp(), pair(t), PAIR.exp()),
    "GeneralizedPareto": lambda t: dist.GeneralizedPareto(0.0, 1 + t, t / 2),
    "Geometric": lambda t: dist.Geometric(logits=-t),
    "Gumbel": lambda t: dist.Gumbel(t, 1 + t),
    "HalfCauchy": lambda t: dist.HalfCauchy(1 + t),
    "HalfNormal": lambda t: dist.HalfNormal(1 + t),
    "Independent": lambda t: dist.Binomial(5, logits=ramp(t)).to_event(1),
    "IndependentHMM": lambda t: dist.IndependentHMM(gaussian_hmm(pair(t))),
    "InverseGamma": lambda t: dist.InverseGamma(2 + t, 2.0),
    "Kumaraswamy": lambda t: dist.Kumaraswamy(1 + t, 2.0),
    "LKJ": lambda t: dist.LKJ(3, 1 + 4 * t),
    "LKJCholesky": lambda t: dist.LKJCholesky(4, 1 + 4 * t),
    "LKJCorrCholesky": lambda t: dist.LKJCorrCholesky(3, 1 + 4 * t),
    "Laplace": lambda t: dist.Laplace(t, 1 + t),
    "LogNormal": lambda t: dist.LogNormal(t, 0.5),
    "LogNormalNegativeBinomial": lambda t: SampledLogNormalNegativeBinomial(3.0, t, 0.4),
    "Logistic": lambda t: dist.Logistic(t, 1 + t),
    "LogisticNormal": lambda t: dist.LogisticNormal(ramp(t), 1.0),
    "LowRankMultivariateNormal": lambda t: dist.LowRankMultivariateNormal(ramp(t), tril(t)[..., :1], RAMP.exp()),
    "MaskedDistribution": lambda t: dist.Binomial(10, logits=t).mask(True),
    "MaskedMixture": lambda t: dist.MaskedMixture(t > 0.5, dist.Normal(t, 1.0), dist.Gamma(1 + t, 1.0)),
    "MixtureOfDiagNormals": lambda t: dist.MixtureOfDiagNormals(locs(t), locs(t).sigmoid(), pair(t)),
    "MixtureOfDiagNormalsSharedCovariance": lambda t: dist.MixtureOfDiagNormalsSharedCovariance(
        locs(t), ramp(t).exp(), pair(t)
    ),
    "MixtureSameFamily": lambda t: mixed(t, dist.Normal(3 * PAIR + t[..., None], PAIR.exp())),
    "MixtureSameFamily of counts": lambda t: mixed(t, dist.Poisson((2 + PAIR + t[..., None]).exp())),
    "MixtureSameFamily of transforms": lambda t: mixed(t, dist.Weibull((PAIR + t[..., None]).exp(), 2.0)),
    "MixtureSameFamily of vectors": lambda t: mixed(t, dist.MultivariateNormal(locs(t), scale_tril=TRIL)),
    "MixtureSameFamily of bits": lambda t: mixed(t, dist.Bernoulli(logits=locs(t)).to_event(1)),
    "Multinomial": lambda t: dist.Multinomial(9, logits=ramp(t)),
    "MultivariateNormal": lambda t: dist.MultivariateNormal(ramp(t), scale_tril=tril(t)),
    "MultivariateStudentT": lambda t: dist.MultivariateStudentT(2 + t, ramp(t), tril(t)),
    "NanMaskedMultivariateNormal": lambda t: dist.NanMaskedMultivariateNormal(ramp(t), scale_tril=TRIL),
    "NanMaskedNormal": lambda t: dist.NanMaskedNormal(t, 2.0),
    "NegativeBinomial": lambda t: dist.NegativeBinomial(0.5 + t, logits=1 + t),
    "Normal": lambda t: dist.Normal(t, 1 + t),
    "OMTMultivariateNormal": lambda t: dist.OMTMultivariateNormal(ramp(t), TRIL),
    "OneHotCategorical": lambda t: dist.OneHotCategorical(logits=ramp(t)),
    "OneHotCategoricalStraightThrough": lambda t: dist.OneHotCategoricalStraightThrough(logits=ramp(t)),
    "OrderedLogistic": lambda t: dist.OrderedLogistic(t, RAMP),
    "Pareto": lambda t: dist.Pareto(1.0, 2 + t),
    "Poisson": lambda t: dist.Poisson((1 + t).exp()),
    "ProjectedNormal": lambda t: dist.ProjectedNormal(2 * ramp(t)),
    "RelaxedBernoulli": lambda t: dist.RelaxedBernoulli(tensor(1.5), logits=t),
    "RelaxedOneHotCategorical": lambda t: dist.RelaxedOneHotCategorical(tensor(1.5), logits=ramp(t)),
    "SkewLogistic": lambda t: dist.SkewLogistic(t, 2.0, 0.5 + t),
    "SoftAsymmetricLaplace": lambda t: dist.SoftAsymmetricLaplace(t, 2.0, 0.5 + t, 0.5),
    "SoftLaplace": lambda t: dist.SoftLaplace(t, 1 + t),
    "Stable": lambda t: dist.Stable(0.8 + t, 0.6, 2.0, t),
    "StableWithLogProb": lambda t: dist.StableWithLogProb(1.2 + t / 2, -0.5, coords="S"),
    "StudentT": lambda t: dist.StudentT(2 + t, t, 2.0),
    "TransformedDistribution": lambda t: dist.TransformedDistribution(
        dist.Gamma(1 + t, 1.0), [dist.transforms.AffineTransform(t, -2.0)]
    ),
    "TruncatedPolyaGamma": lambda t: dist.TruncatedPolyaGamma(t),
    "Uniform": lambda t: dist.Uniform(t, 1 + 2 * t),
    "VonMises": lambda t: dist.VonMises(2 + t, 1 + 3 * t),
    "Weibull": lambda t: dist.Weibull(1 + t, 2 + t),
    "Wishart": lambda t: dist.Wishart(6 + 3 * t, scale_tril=tril(t)),
    "ZeroInflatedDistribution": lambda t: dist.ZeroInflatedDistribution(dist.Normal(t, 1.0), gate_logits=-t),
    "ZeroInflatedNegativeBinomial": lambda t: dist.ZeroInflatedNegativeBinomial(2.0, logits=t, gate_logits=-t),
    "ZeroInflatedPoisson": lambda t: dist.ZeroInflatedPoisson(2 + t, gate=0.4 - t / 4),
    "a user's family with a cdf": lambda t: TruncatedNormal(t),
    "a user's count": lambda t: PositivePoisson(1 + 3 * t),
}
WITHOUT_RULE = {
    # Likelihoods that cannot sample.
    *("GaussianMRF", "GroupedNormalNormal", "ImproperUniform", "Unit", "VonMises3D"),
    # Their values are not what their densities describe.
    *("RelaxedBernoulliStraightThrough", "RelaxedOneHotCategoricalStraightThrough"),
    # No coordinate has a tractable distribution given the earlier ones.
    *("GammaGaussianHMM", "LinearHMM", "Rejector", "SineBivariateVonMises", "SineSkewed"),
    # Trees and matchings.
    *("CoalescentTimes", "CoalescentTimesWithRate", "OneOneMatching", "OneTwoMatching", "SpanningTree"),
}
# Pyro cannot expand these.
UNPLATED = {"AVFMultivariateNormal", "OMTMultivariateNormal", "LKJ", "LKJCorrCholesky", "SoftAsymmetricLaplace"}
NOT_FAMILIES = {"Delta", "ExpandedDistribution", "ExponentialFamily", "TorchDistribution"}


class SampledLogNormalNegativeBinomial(dist.LogNormalNegativeBinomial):
    """Pyro's has no sampler to compare with."""

    def sample(self, sample_shape=()):
        logits = dist.Normal(self.logits, self.multiplicative_noise_scale).sample(sample_shape)
        return dist.NegativeBinomial(self.total_count, logits=logits).sample()


cnf.noise.rank.cdf_of.register(
    SampledLogNormalNegativeBinomial, cnf.noise.rank.cdf_of.dispatch(dist.LogNormalNegativeBinomial)
)


class TruncatedNormal(dist.Rejector):
    support = dist.constraints.positive
    arg_constraints = {}  # noqa: RUF012

    def __init__(self, loc):
        normal = dist.Normal(loc, 1.0)
        super().__init__(normal, lambda x: (x > 0).float().log(), (1 - normal.cdf(tensor(0.0))).log())

    def cdf(self, value):
        cut = self.propose.cdf(torch.zeros_like(value))
        return (self.propose.cdf(value) - cut) / (1 - cut)


class PositivePoisson(dist.Poisson):
    support = dist.constraints.positive_integer

    def sample(self, sample_shape=()):
        draws = super().sample((50, *sample_shape))
        return draws.gather(0, (draws > 0).byte().argmax(0, keepdim=True))[0]

    def log_prob(self, value):
        return super().log_prob(value) - (-(-self.rate).expm1()).log()


def case(name):
    if name.isidentifier() and not hasattr(dist, name):
        pytest.skip("This version of torch lacks the family.")
    return CASES[name]


def summaries(values):
    """Each entry, and the product of neighbours, which shows their dependence."""
    entries = values.double().reshape(ROWS, -1)
    return torch.cat([entries, entries * entries.roll(1, -1)], -1).round(decimals=5)


def assert_same_distribution(first, second):
    assert (first.shape, first.dtype) == (second.shape, second.dtype)
    assert (stats.ks_2samp(summaries(first), summaries(second), method="asymp").pvalue > LEVEL).all()


def test_every_family_is_accounted_for():
    classes = {name: item for name in dist.__all__ if inspect.isclass(item := getattr(dist, name))}
    families = {name for name, item in classes.items() if issubclass(item, torch.distributions.Distribution)}
    assert families - set(CASES) == WITHOUT_RULE | NOT_FAMILIES


@pytest.mark.parametrize("name", sorted(WITHOUT_RULE))
def test_the_rest_say_how_to_register_a_rule(name):
    distribution = object.__new__(getattr(dist, name))
    if "Relaxed" in name:
        distribution.__init__(tensor(1.0), logits=PAIR)
    else:
        vars(distribution).update(_batch_shape=torch.Size(), _event_shape=torch.Size([] if name == "Rejector" else [2]))
    with pytest.raises(TypeError, match=rf"register\({name}\)"):
        sample_noise(distribution, torch.Size())


@pytest.mark.parametrize("name", CASES)
def test_contract(name):
    family = case(name)

    def model():
        t = pyro.sample("t", dist.Normal(0.0, 1.0))
        with nullcontext() if name in UNPLATED else pyro.plate("rows", ROWS):
            return pyro.sample("y", family(t))

    data = {"t": tensor(0.0), "y": family(tensor(0.0)).sample(torch.Size([ROWS]))}
    noise = cnf.abduct(model, data)()["y"]
    assert_same_distribution(noise, sample_noise(family(tensor(1.0)), torch.Size([ROWS])))
    torch.testing.assert_close(from_noise(family(data["t"]), noise), data["y"], atol=1e-4, rtol=1e-3)
    null, tiny, large = (cnf.counterfactual(model, data, {"t": t})() for t in (0.0, 1e-5, 1.0))
    assert torch.equal(null, data["y"])
    assert torch.isclose(tiny, data["y"], atol=1e-3, rtol=1e-3).float().mean() > 0.98
    assert_same_distribution(large, family(tensor(1.0)).sample(torch.Size([ROWS])))


UNBATCHED = {
    "AVFMultivariateNormal",
    "Empirical",
    "GaussianScaleMixture",
    "OMTMultivariateNormal",
    "TruncatedPolyaGamma",
}


@pytest.mark.parametrize("name", [name for name in CASES if name not in UNBATCHED])
def test_a_batch_gives_what_its_rows_give(name):
    family, t = case(name), tensor([[0.1], [0.9]]) + tensor([0.0, 0.02, 0.04])
    noise = sample_noise(family(t), torch.Size([3]))
    values = from_noise(family(t), noise)
    assert values.shape == family(t).shape()
    torch.testing.assert_close(values[1, 2], from_noise(family(t[1, 2]), noise[2]), atol=1e-4, rtol=1e-4)
    assert to_noise(family(t), values).shape == (2, *noise.shape)
    assert sample_noise(family(t), torch.Size([0])).shape == (0, *noise.shape[1:])


@pytest.fixture
def double():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", CASES)
def test_gradients_of_values_that_move_smoothly_match_differences(name, double, monkeypatch):
    for constant in ("RAMP", "TRIL", "PAIR"):
        monkeypatch.setitem(globals(), constant, globals()[constant].double())
    family = case(name)
    values = family(tensor(0.2)).sample(torch.Size([4]))

    def counterfactual(before, after):
        torch.manual_seed(0)
        return from_noise(family(after), to_noise(family(before), values))

    inputs = tensor(0.2, requires_grad=True), tensor(0.7, requires_grad=True)
    if (moved := counterfactual(*inputs)).requires_grad:
        weights = torch.arange(moved.numel()).cos().reshape(moved.shape)
        assert torch.autograd.gradcheck(lambda *t: (counterfactual(*t) * weights).sum(), inputs, eps=1e-5, atol=1e-4)
    else:
        assert torch.equal(moved, counterfactual(tensor(0.2 + 1e-9), tensor(0.7 + 1e-9)))
