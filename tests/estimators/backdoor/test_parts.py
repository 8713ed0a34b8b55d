"""Every form of part is a distribution, can be plugged in, and survives saving."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_causalnf as cnf
from pyro_causalnf.estimators.backdoor.blocks import Block
from pyro_causalnf.estimators.backdoor.parts import Mixture
from pyro_causalnf.estimators.backdoor.selection import PartFit
from pyro_causalnf.estimators.backdoor.training import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")

Z, NOISE, MORE = np.random.default_rng(0).standard_normal((3, 600, 2))
DATA = {"x": Z + NOISE, "y": NOISE - Z + MORE, "z": Z}
TRUTH = stats.norm.logpdf(DATA["y"], DATA["x"], 5**0.5).sum(1)


def fitted_part(form, value, context):
    return PartFit("decoder", Block.read("y", value), Block.read("x", context), Schedule(30)).run(form)


@pytest.mark.parametrize("form", ["linear", "mechanisms", "mixture", "flow", "mlp", "vae"])
def test_a_density_integrates_to_one_and_agrees_with_its_draws(form):
    value = np.c_[100 + 10 * (Z[:, 0] + NOISE[:, 0] ** 2 / 4), (Z[:, 0] + MORE[:, 0]) / 10]
    law = fitted_part(form, value, NOISE[:, 0])(torch.tensor([0.5]))
    grid = torch.cartesian_prod(torch.arange(20, 180.0, 1.0), torch.arange(-1, 1, 0.0125)).double()
    mass, drawn = law.log_prob(grid).detach().exp() * 0.0125, law.sample([20_000])
    assert mass.sum() == pytest.approx(1, abs=0.03)
    mass, spread = mass / mass.sum(), drawn.std(0)
    torch.testing.assert_close(mass @ grid / spread, drawn.mean(0) / spread, atol=0.05, rtol=0)
    torch.testing.assert_close((mass @ (grid - mass @ grid) ** 2).sqrt(), spread, atol=0, rtol=0.05)


@pytest.mark.parametrize("form", ["mechanisms", "mixture", "bernoulli", "vae"])
def test_a_mass_sums_to_one_and_agrees_with_its_draws(form):
    law = fitted_part(form, Z + NOISE[:, :1] > 0.3, NOISE[:, 0])(torch.tensor([0.5]))
    states = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    mass = law.log_prob(states.expand(2000, -1, -1)).detach().exp().mean(0)
    shares = (law.sample([20_000])[:, None] == states).all(-1).double().mean(0)
    torch.testing.assert_close(mass.double(), shares, atol=0.02, rtol=0)
    assert law.log_prob(torch.tensor([0.5, 1.0])) == -torch.inf


def test_a_mixture_takes_levels_and_continuous_columns_together():
    value = np.c_[np.digitize(Z[:, 0], [-0.5, 0.5]) * 0.1, Z[:, 0] + MORE[:, 0]]
    part = fitted_part("mixture", value, NOISE[:, 0])
    assert isinstance(part, Mixture) and part.levels == [(0, 0.1, 0.2), ()]
    grid = torch.cartesian_prod(torch.tensor([0, 0.1, 0.2]), torch.arange(-10, 10, 0.05))
    assert part(torch.zeros(1)).log_prob(grid).exp().sum().item() * 0.05 == pytest.approx(1, abs=1e-3)
    assert set(part(torch.zeros(1)).sample([500])[:, 0].tolist()) == {0, 0.1, 0.2}


@pytest.mark.parametrize("form", ["linear", "mechanisms", "mixture", "flow", "mlp", "vae"])
def test_a_saved_estimator_gives_the_same_answers(form, tmp_path):
    vba = cnf.VariationalBackdoor(form, form, "linear", form).fit(**DATA, steps=3, refine_steps=2, simulate=False)
    vba.save(tmp_path / "vba")
    loaded, (x, y) = cnf.VariationalBackdoor.load(tmp_path / "vba"), (DATA["x"][:5], DATA["y"][:5])
    assert torch.equal(loaded.log_prob(y, x), vba.log_prob(y, x))
    assert torch.equal(loaded.observational_log_prob(y, x), vba.observational_log_prob(y, x))
    assert torch.equal(loaded.sample(x, seed=1), vba.sample(x, seed=1))


def test_known_distributions_are_used_as_they_are():
    def decoder(context):
        return dist.Normal(context[..., :2] - 2 * context[..., 2:], 1.0)

    vba = cnf.VariationalBackdoor(prior=dist.Normal(0.0, 1.0), decoder=decoder).fit(**DATA, refine_steps=0)
    np.testing.assert_allclose(vba.log_prob(DATA["y"], do=DATA["x"]), TRUTH, atol=0.02)


def test_proposals_outside_a_bounded_prior_get_no_weight():
    z = np.random.default_rng(0).random(600)
    vba = cnf.VariationalBackdoor(
        dist.Uniform(0.0, 1.0), lambda context: dist.Normal(context[..., 1:], 0.3), "linear", None
    ).fit(x=NOISE[:, 0], y=z + 0.3 * MORE[:, 0], z=z, refine_steps=10)
    truth = np.log(stats.norm.cdf(1, 0.2, 0.3) - stats.norm.cdf(0, 0.2, 0.3))
    assert vba.log_prob(0.2, do=0.0, num_samples=20_000).item() == pytest.approx(truth, abs=0.02)


def causal_flows():
    return cnf.CausalFlow(ordering=["a", "b"]), cnf.ConditionalCausalFlow(ordering=["a", "b"], context_dim=4)


def pyro_flows():
    base = dist.Normal(torch.zeros(2), 1.0).to_event(1)
    prior = dist.TransformedDistribution(base, [dist.transforms.spline(2)])
    return prior, dist.ConditionalTransformedDistribution(
        base, [dist.transforms.conditional_affine_autoregressive(2, 4)]
    )


def zuko_flows():
    # Importing zuko switches off torch's argument validation for the whole process.
    validating = torch.distributions.Distribution._validate_args
    flows = pytest.importorskip("zuko.flows")
    torch.distributions.Distribution.set_default_validate_args(validating)
    return flows.CNF(2, hidden_features=[8], atol=1e-2, rtol=1e-2), flows.MAF(2, 4, transforms=1, hidden_features=[8])


@pytest.mark.parametrize("build", [causal_flows, pyro_flows, zuko_flows])
def test_a_users_flows_are_trained_and_reloaded(build, tmp_path):
    (prior, encoder), (x, y) = build(), (DATA["x"][:3], DATA["y"][:3])
    vba = cnf.VariationalBackdoor(prior, "linear", encoder, None)
    rows = DATA | {"z": Z + 1}
    untrained = [weight.clone() for weight in vba.fit(**rows, steps=0, refine_steps=0, simulate=False).parameters()]
    vba.fit(**rows, steps=5, refine_steps=1, simulate=False)
    moved = {
        name.split(".")[0]
        for (name, new), old in zip(vba.named_parameters(), untrained, strict=True)
        if (new != old).any()
    }
    assert moved == {"prior", "encoder"}

    vba.save(tmp_path / "vba")
    with pytest.raises(ValueError, match="pass prior= to load"):
        cnf.VariationalBackdoor.load(tmp_path / "vba")
    prior, encoder = build()
    loaded = cnf.VariationalBackdoor.load(tmp_path / "vba", prior=prior, encoder=encoder)
    torch.testing.assert_close(loaded.log_prob(y, x, 5), vba.log_prob(y, x, 5))
