"""The default estimator against closed forms, enumeration and quadrature."""

import itertools

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from scipy import special, stats

import pyro_causalnf as cnf
from benchmarks.backdoor.linear_problem import LinearProblem, least_squares_log_prob
from benchmarks.backdoor.pitfall import train_jointly

FIGURE_7 = LinearProblem(*np.array([[3.0], [-6.0], [2.0], [0.5], [1.0]]))


def fitted(x, y, z, **options):
    return cnf.VariationalBackdoor(**options.pop("parts", {})).fit(x=x, y=y, z=z, **options)


def error(estimate, truth):
    return np.abs(estimate.numpy() - truth).mean()


@pytest.mark.filterwarnings("error::pyro_causalnf.CausalWarning")
@pytest.mark.parametrize("shifted", [False, True])
def test_linear_problems_match_least_squares_with_an_exact_encoder(shifted):
    problem = LinearProblem.draw(15, seed=1)
    train, (x, y, _) = problem.sample(10_000, seed=0), problem.sample(200, seed=1, shifted=shifted)
    bound = fitted(*train).bound(y, do=x)
    truth = problem.log_prob(y, do=x)
    assert error(bound.log_prob, truth) < 1.1 * np.abs(least_squares_log_prob(train, y, x) - truth).mean()
    torch.testing.assert_close(bound.elbo, bound.log_prob)
    assert bound.effective_samples.min() > 99.9


def test_setting_and_seeing_differ_as_in_the_closed_forms():
    vba, (x, y, _) = fitted(*FIGURE_7.sample(20_000, seed=0)), FIGURE_7.sample(200, seed=1)
    assert error(vba.log_prob(y, do=x), FIGURE_7.log_prob(y, do=x)) < 0.03
    assert error(vba.observational_log_prob(y, x), FIGURE_7.observational_log_prob(y, x)) < 0.03
    set_to, seen_at = vba.sample(3.0, 20_000, seed=0), vba.observational_sample(3.0, 20_000, seed=0)
    assert set_to.shape == seen_at.shape == (20_000, 1, 1)
    assert (set_to.mean(), set_to.std()) == pytest.approx((6, 37**0.5), abs=0.2)
    assert seen_at.mean() == pytest.approx(3 * 0.054, abs=0.05)


def test_units_change_the_answer_only_by_the_jacobian():
    problem = LinearProblem.draw(3, seed=0)
    (x, y, z), (do, outcome, _) = problem.sample(1000, seed=0), problem.sample(20, seed=1)
    rescaled = fitted(1e9 + 1e3 * x, 1e-8 * y, np.c_[1e12 * z]).log_prob(1e-8 * outcome, do=1e9 + 1e3 * do)
    torch.testing.assert_close(rescaled + 3 * np.log(1e-8), fitted(x, y, z).log_prob(outcome, do), atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")
def test_a_small_wide_linear_table_keeps_linear_parts():
    assert repr(fitted(*LinearProblem.draw(50, seed=1).sample(500, seed=0))).count("LinearGaussian") == 4


def test_more_columns_than_rows_stay_finite_and_warn():
    problem = LinearProblem.draw(30, seed=0)
    x, y, _ = problem.sample(50, seed=1)
    with pytest.warns(cnf.CausalWarning, match="overlap too little"):
        vba = fitted(*problem.sample(40, seed=0))
    assert error(vba.log_prob(y, do=x), problem.log_prob(y, do=x)) < 60


def test_the_naive_estimate_collapses_and_says_so():
    problem = LinearProblem.draw(10, seed=1)
    vba, (x, y, _) = fitted(*problem.sample(5000, seed=0)), problem.sample(50, seed=1)
    with pytest.warns(cnf.CausalWarning, match="effective sample size collapsed"):
        naive = vba.bound(y, do=x, naive=True)
    assert naive.log_prob.mean() < problem.log_prob(y, do=x).mean() - 10


def test_a_two_peaked_confounder_and_a_squared_outcome_match_quadrature():
    rng = np.random.default_rng(0)
    z = rng.choice([-1.5, 1.0], 4200) + 0.4 * rng.standard_normal(4200)
    x = z + 1.5 * rng.standard_normal(4200)
    y = x + z**2 + 0.3 * rng.standard_normal(4200)
    grid = np.linspace(-5, 5, 2001)[:, None]
    prior = (stats.norm.pdf(grid, -1.5, 0.4) + stats.norm.pdf(grid, 1.0, 0.4)) / 2 * 0.005
    truth = special.logsumexp(stats.norm.logpdf(y[:200], x[:200] + grid**2, 0.3), 0, b=prior)
    vba = fitted(x[200:], y[200:], z[200:], steps=200, refine_steps=10, parts={"observational": None})
    assert error(vba.log_prob(y[:200], do=x[:200], num_samples=300), truth) < 0.1


def test_an_interaction_that_no_single_input_shows_is_found():
    x, z, noise = np.random.default_rng(0).standard_normal((3, 5000))
    vba = fitted(x, 0.15 * x * z + noise, z, steps=0, refine_steps=0, parts={"observational": None})
    assert vba.decoder.describe() == "Chain"


def test_an_outcome_that_was_always_positive_may_turn_negative_under_do():
    z, noise, more = np.random.default_rng(0).standard_normal((3, 2000))
    x, y = z + 0.5 * noise, 2.6 + 0.5 * noise + 0.5 * more
    assert 0 < y.min() < y.std()
    vba = fitted(x, y, z, steps=0, refine_steps=0, parts={"decoder": "mechanisms", "observational": None})
    assert vba.log_prob(-0.5, do=-2.0).item() == pytest.approx(stats.norm.logpdf(-0.5, 0.6, 1.25**0.5), abs=0.2)


def test_the_appendix_bernoulli_example_is_reproduced():
    # Exact frequencies: z is fair, P(x | z) is 1/2 or 3/4, and P(y) is 3/4 if x = z = 0 and else 1/2.
    cells = np.array(list(itertools.product([0, 1], repeat=3)))
    x, y, z = cells.T
    shares = stats.bernoulli.pmf(x, 0.5 + 0.25 * z) * stats.bernoulli.pmf(y, np.where(x | z, 0.5, 0.75)) / 2
    vba = fitted(*cells.repeat((6400 * shares).astype(int), 0).T, steps=100, refine_steps=10)
    setting = vba.log_prob([1, 0, 1], do=[0, 0, 1], num_samples=2000).exp()
    seeing = vba.observational_log_prob([1, 0, 1], [0, 0, 1]).exp()
    assert setting.tolist() == pytest.approx([5 / 8, 3 / 8, 1 / 2], abs=0.01)
    assert seeing.tolist() == pytest.approx([2 / 3, 1 / 3, 1 / 2], abs=0.01)


def test_joint_training_drifts_to_the_observational_law():
    train, (x, y, _) = FIGURE_7.sample(5000, seed=0), FIGURE_7.sample(300, seed=1)
    vba, setting, seeing = fitted(*train), FIGURE_7.log_prob(y, do=x), FIGURE_7.observational_log_prob(y, x)
    assert error(vba.log_prob(y, do=x), setting) < 0.1
    for _ in train_jointly(vba, *train[:2], steps=300):
        pass
    assert error(vba.log_prob(y, do=x), seeing) < 0.2 < 1 < error(vba.log_prob(y, do=x), setting)


def test_plain_svi_on_model_and_guide_moves_only_the_encoder():
    x, y, z = map(torch.tensor, FIGURE_7.sample(2000, seed=0))
    vba = fitted(x, y, z, simulate=False, refine_steps=0)
    before, decoder = vba.bound(y, x, 1).elbo.mean(), vba.decoder.weight.clone()
    svi = SVI(vba.model, vba.guide, pyro.optim.Adam({"lr": 0.03}), Trace_ELBO())
    for _ in range(150):
        svi.step(x, y)
    truth = FIGURE_7.log_prob(y.numpy(), x.numpy()).mean()
    assert before + 0.2 < vba.bound(y, x, 1).elbo.mean().item() == pytest.approx(truth, abs=0.15)
    assert torch.equal(decoder, vba.decoder.weight)


@pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")
def test_phase_two_tightens_an_encoder_fitted_to_observed_rows():
    problem = LinearProblem(*np.array([[1.0], [-2.0], [1.0], [0.7], [2.0]]))
    x, y, z = problem.sample(2000, seed=0)
    parts = {"encoder": "mlp", "observational": None}
    vba = fitted(x, y, z, simulate=False, steps=0, refine_steps=0, parts=parts)
    before, prior = vba.bound(y, x, 5).log_prob.mean(), vba.prior.factor.clone()
    assert vba.refine(x=x, y=y, steps=300).bound(y, x, 5).log_prob.mean() > before + 0.05
    assert torch.equal(prior, vba.prior.factor) and vba.prior.factor.requires_grad


@pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")
def test_binary_images_get_binary_parts_and_keep_their_shape():
    z, x = torch.rand(2, 200, 12, 12) < 0.3
    vba = fitted(x, x ^ z, z, steps=3, refine_steps=2)
    assert repr(vba) == "VariationalBackdoor(prior=VAE, decoder=VAE, encoder=BernoulliMLP, observational=VAE)"
    drawn = vba.sample(x[0], 3)
    assert drawn.shape == (3, 1, 12, 12) and set(drawn.unique().tolist()) == {0, 1}
    assert (vba.log_prob(drawn[:, 0], do=x[0], num_samples=4) < 0).all()
