"""The estimator's parts are the package's mechanisms, and its model and guide are ordinary Pyro programs."""

import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive

import pyro_causalnf as cnf
from pyro_causalnf.estimators.backdoor import bound_loss
from pyro_causalnf.mechanisms import Mechanism
from tests.estimators.backdoor.saved.make_fixtures import Regression

pytestmark = pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")

Z, NOISE, MORE = torch.randn(3, 2000, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
X = Z + NOISE
Y = X - 2 * Z + MORE


def test_the_model_has_the_sites_z_and_y_and_draws_under_do():
    vba = cnf.VariationalBackdoor().fit(x=X, y=Y, z=Z)
    drawn = Predictive(vba.model, num_samples=4000, parallel=True)(torch.ones(3, 2))
    assert {site: value.shape for site, value in drawn.items()} == {"z": (4000, 3, 2), "y": (4000, 3, 2)}
    assert (drawn["y"].mean(), drawn["y"].var()) == pytest.approx((1, 5), abs=0.3)
    assert not list(pyro.get_param_store().keys())


def test_a_part_is_a_vector_node_of_a_structural_model():
    vba = cnf.VariationalBackdoor().fit(x=X, y=Y, z=Z)
    assert isinstance(vba.decoder, Mechanism) and vba.decoder.parents == ("x", "z")
    scm = cnf.StructuralModel([("x", "y"), ("z", "y")], {"x": vba.prior, "z": vba.prior, "y": vba.decoder})
    truth = dist.Normal(0.0, 1.0).log_prob(MORE).sum(1)
    assert (scm.log_probs({"x": X, "z": Z, "y": Y})["y"] - truth).abs().mean() < 0.08


def test_a_users_subclass_of_part_is_started_and_trained():
    own = Regression(2, 4)
    own.learning_rate = 0.1
    vba = cnf.VariationalBackdoor(decoder=own, observational=None).fit(x=X, y=Y, z=Z, steps=300, refine_steps=0)
    assert vba.decoder is own and torch.allclose(own.scale, Y.std(0), rtol=0.05)
    torch.testing.assert_close(
        own.mean.weight, torch.cat([torch.eye(2), -2 * torch.eye(2)], 1).double(), atol=0.15, rtol=0
    )


def test_an_estimator_that_svi_has_stepped_can_be_pickled():
    vba = cnf.VariationalBackdoor(decoder="mechanisms", encoder="mlp").fit(x=X, y=Y, z=Z, steps=2, refine_steps=2)
    SVI(vba.model, vba.guide, pyro.optim.Adam({"lr": 1e-3}), bound_loss).step(X[:50], Y[:50])
    assert torch.equal(pickle.loads(pickle.dumps(vba)).log_prob(Y[:5], X[:5]), vba.log_prob(Y[:5], X[:5]))


def test_the_callers_default_dtype_and_inference_mode_do_not_change_the_answer():
    def answer():
        vba = cnf.VariationalBackdoor("mixture", "vae", "mlp", None)
        return vba.fit(x=X, y=Y, z=Z, steps=5, refine_steps=2, simulate=False).log_prob(Y[:5], X[:5])

    expected = answer()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            torch.testing.assert_close(answer(), expected, atol=1e-4, rtol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_guide_still_trains_after_the_parameter_store_is_restored():
    vba = cnf.VariationalBackdoor(encoder="mlp").fit(x=X, y=Y, z=Z, steps=0, refine_steps=0, simulate=False)
    svi = SVI(vba.model, vba.guide, pyro.optim.Adam({"lr": 1e-2}), bound_loss)
    svi.step(X[:50], Y[:50])
    pyro.get_param_store().set_state(copy.deepcopy(pyro.get_param_store().get_state()))
    before = copy.deepcopy(vba.encoder.state_dict())
    svi.step(X[:50], Y[:50])
    moved = {name.split(".")[0] for name, new in vba.encoder.state_dict().items() if not torch.equal(new, before[name])}
    assert moved == {"network"}
