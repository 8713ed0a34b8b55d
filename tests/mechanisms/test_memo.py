"""A frozen mechanism is prepared once, and must notice every way in which it can change afterwards."""

import copy
import gc
import weakref

import pytest
import torch

from pyro_causalnf.learning.search import fit_mechanism
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.mechanisms.scalar.spline import Spline
from pyro_causalnf.mechanisms.scalar.terms import HiddenUnits
from pyro_causalnf.observations import Rows
from pyro_causalnf.seeding import seeded

with seeded(0):
    X = torch.randn(2000).double()
    Y = torch.sin(2 * X) + torch.rand(2000).double()


@pytest.fixture(scope="module")
def original():
    return fit_mechanism(Domain(), {"x": Domain()}, Rows({"x": X}, Y), seed=0).requires_grad_(False)


def noise(mechanism):
    return mechanism({"x": X}).to_noise(Y)


def shifted_state(mechanism):
    return {
        name: value + 0.1 * name.endswith(("weight", "centre")) * (value != 0)
        for name, value in mechanism.state_dict().items()
    }


CHANGES = {
    "in place": lambda m: m.shape.weight.mul_(0.5),
    "through data": lambda m: m.shape.weight.data.mul_(0.5),
    "new data": lambda m: setattr(m.location.affine.weight, "data", m.location.affine.weight + 1),
    "idle units": lambda m: m.location.terms[-1].weight.add_(0.1),
    "buffer in place": lambda m: m.location.terms[-1].offsets.add_(0.1),
    "buffer through data": lambda m: m.location.terms[-1].directions.data.mul_(1.1),
    "buffer through numpy": lambda m: m.location.terms[-1].offsets.numpy().fill(0.1),
    "new data of a buffer": lambda m: setattr(m.location.terms[-1].offsets, "data", m.location.terms[-1].offsets + 1),
    "knots through data": lambda m: m.shape.knots.data.mul_(1.1),
    "new data of the knots": lambda m: setattr(m.shape.knots, "data", m.shape.knots * 1.1),
    "plain number": lambda m: setattr(m.shape, "height", 0.5),
    "shared memory": lambda m: m.share_memory().shape.weight.data.mul_(0.5),
    "state": lambda m: m.load_state_dict(shifted_state(m)),
    "assigned state": lambda m: m.load_state_dict(shifted_state(m), assign=True),
    "new member": lambda m: setattr(m, "log_scale", Regressor.constant(X[0]).requires_grad_(False)),
    "first of its kind": lambda m: setattr(m, "skew", Regressor.constant(X[0]).requires_grad_(False)),
    "dropped member": lambda m: setattr(m, "shape", None),
    "new term": lambda m: m.location.terms.append(HiddenUnits(X[:1], X[:1], X[None, :1], X[:1]).requires_grad_(False)),
    "single precision": lambda m: m.float(),
    "double precision": lambda m: m.double(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(original, name):
    used, fresh = copy.deepcopy(original), copy.deepcopy(original)
    before = noise(used)
    for mechanism in (used, fresh):
        CHANGES[name](mechanism)
    assert torch.equal(noise(used), noise(fresh))
    assert not torch.equal(noise(used).double(), before)


def test_a_spline_is_rebuilt_from_changed_knots(original):
    spline = copy.deepcopy(original.shape)
    spline.knots.data.mul_(2)
    rebuilt = Spline(spline.weight, spline.precision, spline.knots, spline.height, spline.level)
    assert torch.equal(spline(X)[0], rebuilt(X)[0])


def test_a_weight_that_is_no_parameter_is_read_on_every_call(original):
    mechanism = copy.deepcopy(original)
    before, weight = noise(mechanism), mechanism.shape.weight.detach()
    del mechanism.shape.weight
    for factor in (0.5, 1.0, 0.5):
        mechanism.shape.weight = factor * weight
        assert torch.equal(noise(mechanism), before) == (factor == 1)


def test_gradients_flow_after_use_in_inference_mode(original):
    mechanism, x = copy.deepcopy(original), X.clone().requires_grad_()
    with torch.inference_mode():
        mechanism({"x": X}).from_noise(noise(mechanism))
    mechanism({"x": x}).log_prob(Y).sum().backward()
    assert x.grad.abs().sum() > 0
    mechanism.requires_grad_()({"x": X}).log_prob(Y).sum().backward()
    assert mechanism.shape.weight.grad.abs().sum() > 0


def test_first_use_may_be_under_a_function_transform(original):
    mechanism = copy.deepcopy(original)
    slopes = torch.func.grad(lambda x: mechanism({"x": x}).from_noise(0.0).sum())(X)
    assert (slopes - 2 * torch.cos(2 * X)).abs().median() < 0.2
    assert torch.equal(noise(mechanism), noise(original))
    assert noise(mechanism).numpy().shape == X.shape


def test_a_used_mechanism_can_be_freed(original):
    mechanism = copy.deepcopy(original)
    noise(mechanism)
    reference = weakref.ref(mechanism)
    del mechanism
    gc.collect()
    assert reference() is None
