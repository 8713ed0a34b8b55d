"""Sites whose value the model computes."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import Predictive
from pyro.infer.reparam import DiscreteCosineReparam, LocScaleReparam, TransformReparam

import pyro_causalnf as cnf

STANDARD = dist.Normal(0.0, 1.0)


def equation(function, noise=STANDARD, site=pyro.deterministic):
    def model():
        t = pyro.sample("t", STANDARD)
        return {"t": t, "y": site("y", function(t, pyro.sample("u", noise)))}

    return model


def in_rows(count, model):
    return pyro.plate("rows", count)(model)


EQUATIONS = {
    "additive": (lambda t, u: 2 * t + u, STANDARD),
    "falling": (lambda t, u: t - u * t.exp(), dist.Laplace(3.0, 0.01)),
    "cubic": (lambda t, u: (t + u) ** 3 + u, STANDARD),
    "exponential": (lambda t, u: (t + u).exp(), STANDARD),
    "undefined below": (lambda t, u: t + (u + 6).log(), STANDARD),
    "inverse cdf": (lambda t, u: -u.log() * t.exp(), dist.Uniform(0.0, 1.0)),
    "positive": (lambda t, u: t + u.square(), dist.Gamma(2.0, 1.0)),
    "no noise rule": (lambda t, u: t * u + 5 * u, dist.Geometric(0.3)),
    "numpy": (lambda t, u: t + torch.as_tensor(np.sinh(u.numpy())), STANDARD),
    "exclusive or": (lambda t, u: ((t > 0) ^ (u > 0)).float(), dist.Bernoulli(0.2)),
    "lookup": (lambda t, u: t + torch.tensor([5.0, -1.0, 2.0])[u], dist.Categorical(torch.ones(3))),
}


@pytest.mark.parametrize("name", EQUATIONS)
def test_the_noise_of_an_equation_is_solved_for(name):
    function, noise = EQUATIONS[name]
    t, u = torch.randn(40), noise.sample([40])
    data, model = {"t": t, "y": function(t, u)}, equation(function, noise)
    for query in (model, in_rows(40, model)):
        result = cnf.counterfactual(query, data, {"t": 0.5})()["y"]
        torch.testing.assert_close(result, function(torch.tensor(0.5), u), atol=1e-3, rtol=1e-3)
    assert torch.equal(cnf.counterfactual(model, data, {"t": t})()["y"], data["y"])


@given(st.floats(-3, 3), st.floats(-50, 50), st.floats(-3, 3))
def test_an_equation_and_a_sample_site_are_one_model(t, y, new):
    def sampled():
        t = pyro.sample("t", STANDARD)
        return {"y": pyro.sample("y", dist.Normal(t.sin(), t.exp()))}

    written = equation(lambda t, u: t.sin() + t.exp() * u, site=lambda name, y: pyro.sample(name, dist.Delta(y)))
    first, second = (cnf.counterfactual(model, {"t": t, "y": y}, {"t": new})()["y"] for model in (sampled, written))
    assert second.item() == pytest.approx(first.item(), rel=1e-3, abs=1e-3)


def textbook():
    u = {name: pyro.sample(f"u_{name}", STANDARD) for name in "ztym"}
    z = pyro.deterministic("z", u["z"])
    t = pyro.deterministic("t", z + u["t"])
    m = pyro.sample("m", dist.Normal(t, 1.0))
    return pyro.deterministic("y", m * t - z + u["y"] + u["t"])


def test_equations_are_solved_one_after_another():
    data = {"z": 1.0, "t": 3.0, "m": 2.0, "y": 10.0}
    noise = cnf.abduct(textbook, data)()
    assert {name: value.item() for name, value in noise.items()} == pytest.approx(
        {"u_z": 1, "u_t": 2, "u_y": 3, "m": -1}
    )
    assert cnf.exogenous(textbook, noise)().item() == pytest.approx(10)
    doses = torch.tensor([0.0, 5.0])
    assert cnf.counterfactual(textbook, data, {"t": doses})().tolist() == pytest.approx([4, 24])


def test_each_row_solves_for_the_noise_that_it_used():
    def model():
        with pyro.plate("rows", 4000):
            t = pyro.sample("t", dist.Bernoulli(0.5))
            untreated, treated = pyro.sample("u0", STANDARD), pyro.sample("u1", dist.Normal(10.0, 1.0))
            return pyro.deterministic("y", torch.where(t == 1, treated, untreated))

    t = torch.arange(4000.0) % 2
    result = cnf.counterfactual(model, {"t": t, "y": 7 * t}, {"t": 1.0})()
    assert (result[t == 1] == 7).all()
    assert [result[t == 0].mean().item(), result[t == 0].std().item()] == pytest.approx([10, 1], abs=0.1)


def test_data_may_come_from_obs_condition_or_an_outer_handler():
    five, model = torch.tensor(5.0), equation(lambda t, u: 2 * t + u)
    observed = equation(lambda t, u: 2 * t + u, site=lambda name, y: pyro.sample(name, dist.Delta(y), obs=five))
    for query in (
        cnf.counterfactual(observed, {"t": 1.0}, {"t": 0.0}),
        cnf.counterfactual(poutine.condition(model, {"y": five}), {"t": 1.0}, {"t": 0.0}),
        poutine.condition(cnf.counterfactual(model, {"t": 1.0}, {"t": 0.0}), {"y": five}),
    ):
        assert query()["y"].item() == pytest.approx(3)


@pytest.mark.parametrize("parallel", [False, True])
def test_noise_is_solved_for_at_each_posterior_sample(parallel):
    def model():
        slope = pyro.sample("slope", STANDARD)
        return in_rows(3, equation(lambda t, u: slope * t + u))()

    t, y, slopes = torch.randn(3), torch.randn(3), torch.tensor([1.0, 2.0])
    query = cnf.counterfactual(model, {"t": t, "y": y}, {"t": t + 1})
    draws = Predictive(query, {"slope": slopes}, parallel=parallel)()
    torch.testing.assert_close(draws["y"].reshape(2, 3), y + slopes[:, None])


def test_gradients_pass_through_the_solution():
    scale, y = torch.tensor(2.0, requires_grad=True), torch.tensor(7.0, requires_grad=True)
    # u = (y - t) / scale, so the answer is 3 + 3 (y - 1) whatever the scale.
    result = cnf.counterfactual(equation(lambda t, u: t + scale * t * u), {"t": 1.0, "y": y}, {"t": 3.0})()["y"]
    assert [g.item() for g in torch.autograd.grad(result, [scale, y])] == pytest.approx([0, 3], abs=1e-5)


@pytest.mark.parametrize(
    ("function", "noise", "y", "message"),
    [
        (lambda t, u: t + u.square(), STANDARD, 2.0, "not monotone in 'u'"),
        (lambda t, u: u + 0.3 * (9 * u).sin(), STANDARD, 0.3, "not monotone in 'u'"),
        (lambda t, u: (t + u > 0).float(), STANDARD, 1.0, "several values of 'u'"),
        (lambda t, u: (t + u).relu(), STANDARD, 0.0, "several values of 'u'"),
        (lambda t, u: (t + u).floor(), STANDARD, 2.0, "several values of 'u'"),
        (lambda t, u: (t + u).floor(), STANDARD, 2.5, "no value of 'u'"),
        (lambda t, u: t + u, dist.Uniform(0.0, 1.0), 5.0, "no value of 'u'"),
        (lambda t, u: t + u, dist.Poisson(2.0), 2.5, "no value of 'u'"),
        (lambda t, u: t + u % 2, dist.Binomial(4, 0.5), 1.0, "several values of 'u'"),
        (lambda t, u: t + u.cumsum(0), STANDARD, 2.0, "matching entry of 'u'"),
        (lambda t, u: t + u.sum(-1), STANDARD.expand([2]).to_event(1), 2.0, "matching entry of 'u'"),
        (lambda t, u: t + u + pyro.sample("v", STANDARD), STANDARD, 2.0, "'y' depends on 'u', 'v'"),
        (lambda t, u: pyro.sample("v", dist.Normal(u, 1.0)), STANDARD, 2.0, "'v' depends on 'u'"),
        (lambda t, u: 2 * t, STANDARD, 2.01, "'y' holds 2.01.*make it 2"),
    ],
)
def test_what_cannot_be_solved_is_refused(function, noise, y, message):
    with pytest.raises(ValueError, match=message):
        cnf.counterfactual(in_rows(3, equation(function, noise)), {"t": 1.0, "y": y}, {"t": 0.0})()


def test_one_latent_site_for_all_rows_stays_one():
    def model():
        slope = pyro.sample("slope", STANDARD)
        with pyro.plate("rows", 2):
            return pyro.deterministic("y", slope * pyro.sample("t", STANDARD))

    t = torch.tensor([1.0, -1.0])
    assert cnf.counterfactual(model, {"t": t, "y": 3 * t}, {"t": 2.0})().tolist() == pytest.approx([6, 6])
    with pytest.raises(ValueError, match="no value of 'slope'"):
        cnf.counterfactual(model, {"t": t, "y": torch.tensor([3.0, 1.0])}, {"t": 2.0})()


@pytest.mark.parametrize(
    ("reparam", "family"),
    [
        (LocScaleReparam(0.0), lambda t: dist.Normal(t, t.exp())),
        (LocScaleReparam(0.3), lambda t: dist.StudentT(3.0, t, t.exp())),
        (TransformReparam(), lambda t: dist.LogNormal(t, 2.0)),
        (DiscreteCosineReparam(), lambda t: dist.Normal(t[..., None] * torch.arange(3.0), 1.0).to_event(1)),
    ],
)
@pytest.mark.parametrize("as_obs", [False, True])
def test_a_reparametriser_changes_no_answer(reparam, family, as_obs):
    def model(y=None):
        with pyro.plate("rows", 5):
            return pyro.sample("y", family(pyro.sample("t", STANDARD)), obs=y)

    t = torch.randn(5)
    y = family(t).sample()
    expected = cnf.counterfactual(model, {"t": t, "y": y}, {"t": 0.5})()
    query = cnf.counterfactual(
        poutine.reparam(model, {"y": reparam}), {"t": t} | ({} if as_obs else {"y": y}), {"t": 0.5}
    )
    torch.testing.assert_close(query(y if as_obs else None), expected, atol=1e-4, rtol=1e-4)
    draws = Predictive(query, num_samples=1)(y if as_obs else None)
    torch.testing.assert_close(draws["y"][0], expected, atol=1e-4, rtol=1e-4)


def chain():
    t = pyro.sample("t", STANDARD)
    y = pyro.sample("y", dist.Normal(t, 2.0))
    return torch.stack([t, y, pyro.sample("z", dist.Normal(y, 1e-6))])


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(
    "query",
    [
        cnf.counterfactual(chain, {"t": 1.0, "y": 3.0}, {"t": 0.0}),
        cnf.do(chain, {"t": 0.0, "y": 2.0}),
        cnf.do(cnf.exogenous(chain, {"t": 5.0, "y": 1.0}), {"t": 0.0}),
    ],
)
def test_an_outer_reparametriser_acts_only_on_what_is_still_random(query, as_function):
    config = dict.fromkeys("tyz", LocScaleReparam(0.0))
    reparametrised = poutine.reparam(query, (lambda site: config.get(site["name"])) if as_function else config)
    trace = poutine.trace(reparametrised).get_trace()
    torch.testing.assert_close(trace.nodes["_RETURN"]["value"], torch.tensor([0.0, 2.0, 2.0]), atol=1e-4, rtol=0)
    assert [trace.nodes[name]["value"] for name in "ty"] == [0.0, 2.0]
    assert trace.stochastic_nodes == ["z_decentered"]


def test_an_outer_reparametriser_leaves_minibatches_and_errors_alone():
    def model():
        with pyro.plate("rows", 4, subsample=torch.tensor([3, 1])):
            return pyro.sample("y", dist.Normal(pyro.sample("t", STANDARD), 2.0))

    data, config = {"t": torch.zeros(4), "y": torch.ones(4)}, dict.fromkeys("ty", LocScaleReparam(0.0))
    assert poutine.reparam(cnf.counterfactual(model, data, {"t": torch.arange(4.0)}), config)().tolist() == [4.0, 2.0]
    with poutine.trace() as tracer, poutine.reparam(config=config):
        with pytest.raises(ValueError, match="finite"):
            cnf.counterfactual(model, data, {"t": torch.nan})()
        pyro.sample("y", STANDARD)
    assert "y_decentered" in tracer.trace


def regression():
    slope = pyro.sample("slope", STANDARD)
    with pyro.plate("rows", 3):
        z, t = pyro.sample("z", STANDARD), pyro.sample("t", STANDARD)
        mean = pyro.deterministic("mean", slope * t + 1e-4 * z)
        return pyro.sample("y", dist.Normal(mean, 1e-4))


@pytest.mark.parametrize("parallel", [False, True])
def test_stored_deterministic_values_are_recomputed(parallel):
    posterior = {"slope": torch.tensor([1.0, 2.0]), "mean": torch.zeros(2, 3)}
    data = dict.fromkeys("zty", torch.zeros(3))
    for query in (
        cnf.do(regression, {"t": 5.0}),
        cnf.exogenous(regression, {"t": 5.0}),
        cnf.counterfactual(regression, data, {"t": 5.0}),
    ):
        for value in Predictive(query, posterior, return_sites=["mean", "y"], parallel=parallel)().values():
            assert value.flatten().tolist() == pytest.approx([5] * 3 + [10] * 3, abs=0.01)
    inside = cnf.do(poutine.condition(regression, {name: x[1] for name, x in posterior.items()}), {"t": 5.0})
    assert inside().tolist() == pytest.approx([10] * 3, abs=0.01)
    with pytest.raises(ValueError, match="deterministic site 'mean'"):
        Predictive(cnf.do(regression, {"t": 5.0}), {"mean": posterior["mean"]})()


def test_a_trace_records_the_set_value_and_not_the_stored_one():
    with pytest.warns(cnf.CausalWarning, match="'slope'"):
        draws = Predictive(cnf.do(regression, {"slope": 0.0}), {"slope": torch.ones(2)}, return_sites=["slope"])()
    assert not draws["slope"].any()


@pytest.mark.parametrize(
    ("intervention", "shape"),
    [
        (1.0, (3,)),
        (torch.ones(3), (3,)),
        (torch.ones_like, (3,)),
        (dist.Normal(1.0, 1e-4), (3,)),
        (torch.ones(2, 1), (2, 3)),
    ],
)
def test_a_deterministic_site_in_a_plate_can_be_set(intervention, shape):
    y = cnf.do(regression, {"mean": intervention})()
    torch.testing.assert_close(y, torch.ones(shape), atol=0.01, rtol=0)
    assert torch.equal(y, y.reshape(-1, 3)[0].expand(shape))
    assert Predictive(cnf.do(regression, {"mean": intervention}), num_samples=4, parallel=True)()["y"].shape == (
        4,
        *shape,
    )


def test_other_libraries_can_set_a_deterministic_site():
    query = cnf.counterfactual(regression, dict.fromkeys(["slope", "z", "t", "y"], 0.0), {})
    assert poutine.do(query, {"mean": torch.ones(3)})().tolist() == pytest.approx([1] * 3)


def test_correlated_noise_is_solved_for_only_as_a_whole():
    noise = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1.0, 0.5], [0.5, 1.0]]))
    data = {"t": 1.0, "y": torch.tensor([3.0, 1.0])}
    whole, half = (equation(lambda t, u, w=weights: t + torch.tensor(w) * u, noise) for weights in ([1, 2], [1, 0]))
    assert cnf.counterfactual(whole, data, {"t": 2.0})()["y"].tolist() == pytest.approx([4, 2])
    with pytest.raises(ValueError, match="entries of 'u' depend on each other"):
        cnf.counterfactual(half, data, {"t": 2.0})()
