"""No evidence is dropped, and nothing else is taken for evidence."""

import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive

import pyro_causalnf as cnf

STANDARD = dist.Normal(0.0, 1.0)


def written_in_place(u):
    buffer = torch.zeros(2)
    buffer[1] = u
    return buffer.sum()


def rare(name):
    return pyro.sample(name, dist.Bernoulli(0.02))


READINGS = {
    "item": lambda: pyro.sample("u", STANDARD).item(),
    "numpy": lambda: float(pyro.sample("u", STANDARD).numpy()),
    "in place": lambda: written_in_place(pyro.sample("u", STANDARD)),
    "far threshold": lambda: 1.0 if pyro.sample("u", STANDARD) < -2.5 else 0.0,
    "rare index": lambda: [0.0, 1.0, 0.0][pyro.sample("u", dist.Categorical(torch.tensor([0.5, 0.001, 0.5])))],
    "sign": lambda: 2 * pyro.sample("u", dist.Bernoulli(0.5)) - 1,
    "one and not the other": lambda: rare("u") * (1 - pyro.sample("v", dist.Bernoulli(0.98))),
    "simplex": lambda: pyro.sample("u", dist.Dirichlet(torch.ones(3)))[1].item(),
    "through a deterministic site": lambda: pyro.deterministic("d", pyro.sample("u", STANDARD).exp()),
}


@pytest.mark.parametrize("name", READINGS)
def test_dependence_on_a_latent_site_is_seen(name):
    def model():
        return pyro.sample("y", dist.Normal(READINGS[name]() + pyro.sample("t", STANDARD), 1.0))

    for _ in range(5):
        with pytest.raises(ValueError, match="'y' depends on 'u'"):
            cnf.counterfactual(model, {"t": 0.0, "y": 0.0}, {"t": 1.0})()


@pytest.mark.parametrize(
    "evidence",
    [
        lambda u: pyro.factor("e", -u.square()),
        lambda u: u > 2 and pyro.factor("e", torch.tensor(5.0)),
        lambda u: u > 2 or pyro.sample("e", STANDARD, obs=torch.tensor(0.0)),
        lambda u: pyro.sample("e", STANDARD, obs=3 - u),
        lambda u: pyro.sample("e", dist.Uniform(u - 0.1, u + 0.1), obs=torch.tensor(1.0)),
        lambda u: pyro.sample("e", dist.Delta(u, log_density=-u.square())),
    ],
)
def test_every_form_of_evidence_counts(evidence):
    def model():
        t, u = pyro.sample("t", STANDARD), pyro.sample("u", STANDARD)
        evidence(u)
        return t + u

    query = cnf.counterfactual(model, {"t": 0.0}, {"t": 1.0})
    with pytest.raises(ValueError, match="'e' depends on 'u'"):
        query()
    assert poutine.condition(query, {"u": torch.tensor(1.0)})() == 2


def test_what_does_not_bear_on_the_data_is_free():
    def model():
        u = pyro.sample("u", dist.Normal(3.0, 1.0))
        t = pyro.sample("t", STANDARD)
        weight = pyro.param("weight", torch.randn(()))
        pyro.factor("penalty", -weight.square())
        with poutine.mask(mask=False):
            pyro.factor("off", u)
        # Undefined at an extreme u, and with no noise rule.
        count = pyro.sample("count", dist.Binomial(10, (u * (1 + t) / 100).clamp(max=1)))
        with poutine.scale(scale=0.1):
            return pyro.sample("y", dist.Normal(t + t * u, 1.0)), u, count

    query = cnf.counterfactual(model, {"t": 0.0, "y": 2.0}, {"t": 1.0})
    y, u, _ = query()
    assert y.item() == pytest.approx(3 + u.item())
    assert Predictive(query, num_samples=2)()["count"].shape == (2,)


@pytest.mark.parametrize(
    "noise",
    [
        lambda: torch.randn(()),
        np.random.normal,
        random.random,
        random.gauss,
        lambda: torch.nn.functional.dropout(torch.rand(50)).sum(),
    ],
)
def test_randomness_outside_sites_is_refused(noise):
    def model():
        return pyro.sample("y", dist.Normal(pyro.sample("t", STANDARD) + noise(), 1.0))

    # Normals are made in pairs, so every other one is a spare.
    for _ in range(2):
        with pytest.raises(ValueError, match=r"'y' depends on random numbers.*outside pyro\.sample"):
            cnf.counterfactual(model, {"t": 0.0, "y": 0.0}, {"t": 1.0})()
        noise()


KEPT = torch.arange(3000) % 2 == 0
MASKINGS = {
    "handler": lambda mean, y: poutine.mask(pyro.sample, KEPT)("y", dist.Normal(mean, 1.0), obs=y),
    "method": lambda mean, y: pyro.sample("y", dist.Normal(mean, 1.0).mask(KEPT), obs=y),
    "obs_mask": lambda mean, y: pyro.sample("y", dist.Normal(mean, 1.0), obs=y, obs_mask=KEPT),
    "nan": lambda mean, y: pyro.sample("y", dist.NanMaskedNormal(mean, 1.0), obs=y.where(KEPT, torch.nan)),
    "entries": lambda mean, y: pyro.sample(
        "y", dist.Normal(mean[:, None], 1.0).mask(KEPT[:, None]).to_event(1), obs=y[:, None]
    )[:, 0],
}


@pytest.mark.parametrize("padding", [0.0, torch.nan])
@pytest.mark.parametrize("name", MASKINGS)
def test_masked_entries_are_drawn_from_the_model(name, padding):
    def model(child=None):
        with pyro.plate("rows", len(KEPT)):
            y = MASKINGS[name](50 + 2 * pyro.sample("t", STANDARD), torch.where(KEPT, 55.0, padding))
            with poutine.mask(mask=KEPT):
                pyro.sample("masked child", dist.Normal(y, 1.0), obs=torch.zeros(()))
            pyro.sample("child", dist.Normal(y, 1.0), obs=child)
            return y

    for t in (0.0, 1.0):
        y = cnf.counterfactual(model, {"t": 1.0}, {"t": t})()
        assert (y[KEPT] == 53 + 2 * t).all()
        assert [y[~KEPT].mean().item(), y[~KEPT].std().item()] == pytest.approx([50 + 2 * t, 1], abs=0.1)
    with pytest.raises(ValueError, match=r"'child' depends on .*'y"):
        cnf.counterfactual(model, {"t": 1.0}, {"t": 0.0})(torch.zeros(()))


def test_a_mask_may_enclose_the_query():
    def model():
        return pyro.sample("y", dist.Normal(50 + pyro.sample("t", STANDARD), 1e-3))

    with pyro.plate("rows", 2), poutine.mask(mask=torch.tensor([True, False])):
        y = cnf.counterfactual(model, {"t": 0.0, "y": 0.0}, {"t": 1.0})()
    assert y.tolist() == pytest.approx([1, 51], abs=0.01)


def test_an_unscored_observation_is_an_input_and_not_evidence():
    def model():
        t = pyro.sample("t", STANDARD)
        x = pyro.sample("x", STANDARD.mask(False), obs=torch.tensor(7.0))
        ignored = pyro.sample("ignored", dist.Normal(50 + t, 1e-3).mask(False), obs=torch.tensor(0.0))
        return x.item(), ignored.item(), pyro.sample("y", dist.Normal(x * t, 1.0).mask(False)).item()

    assert cnf.counterfactual(model, {"t": 0.0, "y": 1.0}, {"t": 1.0})() == pytest.approx((7, 51, 8), abs=0.01)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_latent_mediator_is_recorded_in_its_counterfactual_state(parallel):
    def model():
        state = pyro.sample("state", dist.Normal(pyro.sample("a", STANDARD), 0.3))
        return pyro.sample("y", dist.Normal(2 * state, 0.2))

    query, states = cnf.counterfactual(model, {"a": 0.0, "y": 0.0}, {"a": 1.0}), torch.randn(4)
    draws = Predictive(query, {"state": states}, return_sites=["state", "y"], parallel=parallel)()
    torch.testing.assert_close(draws, {"state": states + 1, "y": torch.full((4,), 2.0)})
    guide = poutine.trace(lambda: pyro.sample("state", STANDARD)).get_trace()
    replayed = poutine.trace(poutine.replay(query, guide)).get_trace()
    torch.testing.assert_close(replayed.nodes["state"]["value"], guide.nodes["state"]["value"] + 1)


def test_the_observation_of_another_branch_is_not_reused():
    def model(y):
        t = pyro.sample("t", dist.Bernoulli(0.5))
        return pyro.sample(f"y{t:.0f}", dist.Normal(50 * t, 1.0), obs=y)

    assert cnf.counterfactual(model, {"t": 0}, {"t": 1})(torch.tensor(0.0)) > 40


def test_noise_does_not_pass_between_families_that_draw_it_differently():
    def model(other):
        return pyro.sample("y", other if pyro.sample("t", dist.Bernoulli(0.5)) else STANDARD)

    query = cnf.counterfactual(model, {"t": 0, "y": -1.0}, {"t": 1})
    assert query(dist.LogNormal(1.0, 1.0)) == 1
    for other in (dist.Exponential(1.0), dist.HalfNormal(1.0)):
        with pytest.raises(ValueError, match="'y' is a Normal in the data"):
            query(other)


def test_a_model_may_write_in_place():
    def model():
        level = torch.zeros(1)
        level += pyro.sample("t", STANDARD)
        for step in range(3):
            y = pyro.sample(f"y{step}", dist.Normal(level, 1.0))
            y *= 2
            level[:] = y
        return level

    data = {"t": torch.tensor(0.0), "y0": torch.tensor([1.0]), "y1": torch.tensor([5.0]), "y2": torch.tensor([7.0])}
    dose = torch.tensor([2.0])
    assert cnf.counterfactual(model, data, {"t": 1.0})() == 22
    assert cnf.counterfactual(model, data, {"y0": dose})() == 22
    assert [value.item() for value in (*data.values(), dose)] == [0, 1, 5, 7, 2]
