"""The posterior of hand-written models, against closed forms, enumeration and quadrature."""

import itertools
import math

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pyro_causalnf.inference import complete, infer, marginal_log_prob
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.written import WrittenMechanism
from pyro_causalnf.observations import Observations
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import seeded

ONE = torch.ones((), dtype=torch.float64)
LINE = np.linspace(-15, 15, 200_000)
pdf = stats.norm.pdf


def normal(mean, scale=1.0):
    return dist.Normal(mean * ONE, scale * ONE)


def model_of(**equations):
    """Each node's equation takes its parents as arguments. A pair also holds its domain."""
    mechanisms = {}
    for node, entry in equations.items():
        equation, domain = entry if isinstance(entry, tuple) else (entry, None)
        parents = equation.__code__.co_varnames[: equation.__code__.co_argcount]
        mechanisms[node] = WrittenMechanism(parents, lambda values, equation=equation: equation(**values), domain)
    return StructuralModel([(parent, node) for node in mechanisms for parent in mechanisms[node].parents], mechanisms)


def rows_of(model, count, **observed):
    return Observations(
        {
            node: (observed.get(node, math.nan) * ONE).expand(count, *model.mechanism(node).domain.shape)
            for node in model.nodes
        }
    )


def check(model, observed, points, masses, count=1000):
    """Compare the draws of `a` and the evidence with the joint's `masses` at `points` of `a`."""
    total = masses.sum()
    mean = points @ masses / total
    spread = math.sqrt((points - mean) ** 2 @ masses / total)
    drawn = complete(model, rows_of(model, count, **observed)).values
    assert float(drawn["a"].mean()) == pytest.approx(mean, abs=4 * spread / math.sqrt(count))
    assert float(drawn["a"].std()) == pytest.approx(spread, rel=4 / math.sqrt(count))
    assert float(marginal_log_prob(model, rows_of(model, 1, **observed))) == pytest.approx(math.log(total), abs=0.12)
    return drawn


def on(points, density):
    return points, density * (points[1] - points[0])


@pytest.mark.parametrize("total", [2.0, 14.0])
@pytest.mark.parametrize("noise", [1.0, 0.03, 1e-7])
def test_parts_of_a_total_however_tight_or_far(noise, total):
    model = model_of(a=lambda: normal(0), b=lambda: normal(0), y=lambda a, b: normal(a + b, noise))
    drawn = check(model, {"y": total}, *on(LINE, pdf(LINE) * pdf(total - LINE, 0, math.hypot(1, noise))))
    assert len(drawn["a"].unique()) > 900


def test_a_difference_with_long_tailed_noise():
    model = model_of(a=lambda: normal(0), b=lambda: normal(0), y=lambda a, b: dist.Cauchy(a - b, 1e-5 * ONE))
    check(model, {"y": 2.0}, *on(LINE, pdf(LINE) * pdf(LINE - 2)))


def test_an_exact_product_has_two_branches():
    model = model_of(a=lambda: normal(1), b=lambda: normal(0.5), y=lambda a, b: dist.Delta(a * b))
    drawn = check(model, {"y": 1.0}, *on(LINE, pdf(LINE, 1) * pdf(1 / LINE, 0.5) / abs(LINE)))
    assert torch.allclose(drawn["a"] * drawn["b"], ONE)


def test_a_ratio():
    model = model_of(a=lambda: normal(1.7, 0.1), b=lambda: normal(75, 12), y=lambda a, b: normal(b / a**2, 1e-6))
    height = np.linspace(1, 2.5, 5000)
    check(model, {"y": 33.0}, *on(height, pdf(height, 1.7, 0.1) * pdf(33 * height**2, 75, 12) * height**2))


def test_bounded_and_skewed_parts():
    model = model_of(
        a=lambda: dist.LogNormal(0 * ONE, ONE), b=lambda: dist.Exponential(ONE), y=lambda a, b: dist.Delta(a + b)
    )
    part = np.linspace(0, 5, 20_000)
    check(model, {"y": 5.0}, *on(part, stats.lognorm(1).pdf(part) * np.exp(part - 5)))


def test_two_constraints_through_an_exact_mediator():
    model = model_of(
        a=lambda: normal(0),
        b=lambda: normal(1),
        c=lambda: normal(2, 0.5),
        total=lambda a, b: dist.Delta(a + b),
        y=lambda total: normal(2 * total, 1e-6),
        ratio=lambda b, c: normal(b / c, 1e-4),
    )
    density = pdf(LINE) * pdf(2 - LINE, 1) / 2 * pdf((2 - LINE) / 0.8, 2, 0.5) * abs(2 - LINE) / 0.64
    check(model, {"y": 4.0, "ratio": 0.8}, *on(LINE, density))


@pytest.mark.parametrize("square", [2.0, 0.04])
def test_both_roots_of_a_square_get_their_share(square):
    model = model_of(a=lambda: normal(0.6), y=lambda a: normal(a**2, 1e-5))
    roots = np.array([-1, 1]) * square**0.5
    check(model, {"y": square}, roots, pdf(roots, 0.6) / abs(2 * roots), count=500)


def test_integer_parts_of_an_exact_total():
    model = model_of(
        a=(lambda: dist.NegativeBinomial(3 * ONE, 0.8 * ONE), Domain("integer")),
        b=(lambda: dist.Poisson(10 * ONE), Domain("integer")),
        y=lambda a, b: dist.Delta(a + b),
    )
    part = np.arange(31)
    drawn = check(model, {"y": 30.0}, part, stats.nbinom(3, 0.2).pmf(part) * stats.poisson(10).pmf(30 - part), 500)
    assert (drawn["a"] + drawn["b"] == 30).all()


@pytest.mark.parametrize(("edge", "excess"), [(2.0, 0.002), (2.8, 0.3)])
def test_a_narrow_peak_beside_a_plateau_is_found(edge, excess):
    model = model_of(a=lambda: normal(0), y=lambda a: normal((a - edge).clamp(min=0), 1e-4))
    drawn = complete(model, rows_of(model, 20, y=excess)).values["a"]
    assert torch.allclose(drawn, (edge + excess) * ONE, atol=1e-3)


def test_a_peak_that_is_glimpsed_and_lost_is_refused():
    model = model_of(a=lambda: normal(0), y=lambda a: normal((a - 5).clamp(min=0), 1e-4))
    with pytest.raises(ValueError, match="Cannot infer 'a' from 'y'"):
        complete(model, rows_of(model, 1, y=0.3))


def test_discrete_cells_are_enumerated_however_rare():
    binary = Domain("ordinal", levels=(0, 1))
    model = model_of(
        a=(lambda: dist.Bernoulli(1e-4 * ONE), binary),
        b=(lambda a: dist.Bernoulli(0.3 + 0.4 * a), binary),
        y=lambda a, b: normal(6 * a + b),
    )
    a, b = np.array(list(itertools.product([0, 1], repeat=2))).T
    masses = stats.bernoulli(1e-4).pmf(a) * stats.bernoulli(0.3 + 0.4 * a).pmf(b) * pdf(5.5, 6 * a + b)
    check(model, {"y": 5.5}, a, masses)
    assert float(marginal_log_prob(model, rows_of(model, 1, y=5.5))) == pytest.approx(math.log(masses.sum()), abs=1e-9)


def test_a_vector_with_no_data():
    covariance, loading = np.array([[1.0, 0.5], [0.5, 2.0]]), np.array([[1.0, 0.0], [1.0, 1.0], [0.0, -2.0]])
    model = model_of(
        u=(lambda: dist.MultivariateNormal(torch.zeros(2).double(), torch.tensor(covariance)), Domain(shape=(2,))),
        y=(lambda u: normal(u @ torch.tensor(loading).T, 0.3).to_event(1), Domain(shape=(3,))),
    )
    y, marginal = np.array([1.0, 0.5, 1.2]), loading @ covariance @ loading.T + 0.09 * np.eye(3)
    gain = covariance @ loading.T @ np.linalg.inv(marginal)
    data = rows_of(model, 1000, y=torch.tensor(y))
    drawn = complete(model, data).values["u"].numpy()
    np.testing.assert_allclose(drawn.mean(0), gain @ y, atol=0.03)
    np.testing.assert_allclose(np.cov(drawn.T), covariance - gain @ loading @ covariance, atol=0.01)
    expected = stats.multivariate_normal(cov=marginal).logpdf(y)
    assert float(marginal_log_prob(model, data[:1])) == pytest.approx(expected, abs=0.12)


def test_a_family_with_no_quantile_function():
    model = model_of(
        shares=(lambda: dist.Dirichlet(torch.ones(3).double()), Domain(shape=(3,))),
        counts=(lambda shares: dist.Multinomial(6, shares), Domain("integer", shape=(3,))),
    )
    drawn = complete(model, rows_of(model, 1000, counts=torch.tensor([4.0, 2.0, 0.0]))).values["shares"]
    np.testing.assert_allclose(drawn.mean(0), np.array([5, 3, 1]) / 9, atol=0.02)


def test_a_support_that_depends_on_the_parent():
    model = model_of(a=lambda: normal(0), y=lambda a: dist.Uniform(a, a + 1))
    check(model, {"y": 2.0}, *on(LINE, pdf(LINE) * ((LINE > 1) & (LINE < 2))))


def test_a_subclass_is_not_drawn_as_its_family():
    class Shifted(dist.Laplace):
        def rsample(self, sample_shape=()):
            return super().rsample(sample_shape) + 3

        def log_prob(self, value):
            return super().log_prob(value - 3)

    model = model_of(a=lambda: Shifted(0 * ONE, ONE), y=lambda a: normal(a))
    check(model, {"y": 2.0}, *on(LINE, stats.laplace(3).pdf(LINE) * pdf(2 - LINE)))


def test_impossible_evidence_is_refused_by_name_and_spares_other_rows():
    model = model_of(a=lambda: normal(0), y=lambda a: dist.Delta(a.abs()))
    data = Observations({"a": ONE.expand(2) * math.nan, "y": torch.tensor([-1.0, 2.0]).double()})
    posterior = infer(model, data)
    assert posterior.failed.tolist() == [True, False] and float(posterior.draw.values["a"][1].abs()) == pytest.approx(2)
    for query in (complete, marginal_log_prob):
        with pytest.raises(ValueError, match="Cannot infer 'a' from 'y' in 1 of the rows"):
            query(model, data)


def test_a_partly_missing_vector_is_refused():
    model = model_of(u=(lambda: normal(torch.zeros(2)).to_event(1), Domain(shape=(2,))), y=lambda u: normal(u.sum(-1)))
    with pytest.raises(ValueError, match="'u' is only partly missing"):
        complete(model, rows_of(model, 1, u=torch.tensor([1.0, math.nan]), y=0.0))


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_random_gaussian_networks_in_any_order(seed):
    rng, size, count = np.random.default_rng(seed), 6, 300
    weights = np.tril(rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.5), -1)
    weights[np.arange(1, size), rng.integers(np.arange(1, size))] = 1
    scales = rng.choice([1.0, 0.3, 1e-4], size, p=[0.5, 0.3, 0.2])
    mixing = np.linalg.solve(np.eye(size) - weights, np.diag(scales))

    def equation(node):
        return lambda parents: normal(sum(weights[node, int(name)] * parents[name] for name in parents), scales[node])

    edges = [(str(parent), str(child)) for child, parent in rng.permutation(np.argwhere(weights))]
    model = StructuralModel(edges, {str(node): equation(node) for node in rng.permutation(size)})
    truth = rng.normal(size=(count, size)) @ mixing.T
    missing = rng.random(truth.shape) < 0.4
    missing[missing.all(1), 0] = False
    cells = torch.tensor(np.where(missing, np.nan, truth))
    data = Observations({str(node): cells[:, node] for node in rng.permutation(size)})
    with seeded(seed):
        drawn, log_prob = complete(model, data).values, marginal_log_prob(model, data[:30])
    # Rows that are filled from the posterior follow the model, so their noise is standard normal.
    noise = np.linalg.solve(mixing, np.stack([drawn[str(node)] for node in range(size)]))
    np.testing.assert_allclose(noise @ noise.T / count, np.eye(size), atol=5 * math.sqrt(2 / count))
    for row, seen, found in zip(truth, ~missing, log_prob.tolist(), strict=False):
        root = np.linalg.qr(mixing[seen].T).R.T
        expected = stats.norm.logpdf(np.linalg.solve(root, row[seen])).sum() - np.linalg.slogdet(root)[1]
        assert found == pytest.approx(expected, abs=0.2)
