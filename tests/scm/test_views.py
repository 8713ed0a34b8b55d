"""The per-node sites, the sweeps, the vector site and the transform are one model."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyro_causalnf as cnf

EDGES = [("z.1", "my t"), ("z.1", "y"), ("my t", "y")]


@pytest.fixture(params=["fitted", "affine flow", "spline flow"])
def views(request, continuous):
    """A model, and the same model as a flow's distribution."""
    if request.param == "fitted":
        base = dist.Normal(torch.zeros(3, dtype=torch.float64), 1.0).to_event(1)
        return continuous, dist.TransformedDistribution(base, [continuous.as_transform()])
    flow = cnf.CausalFlow(EDGES, transformer=request.param.split()[0], base="laplace", learn_base=True).double()
    for weight in flow.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return cnf.StructuralModel.from_flow(flow), flow.distribution()


def vector(values):
    return torch.stack(torch.broadcast_tensors(*values.values()), -1)


def site(law):
    return lambda: pyro.sample("all", law)


def score(model, data):
    trace = poutine.trace(pyro.plate("rows", 30)(poutine.condition(model, data))).get_trace()
    return trace.log_prob_sum()


@pytest.mark.parametrize("do", [{}, {"my t": 0.5}, {"z.1": -1.0, "my t": lambda t: t + 1}, {"z.1": torch.eye(2, 1)}])
def test_counterfactuals_and_samples_agree(views, do):
    scm, flow = views
    data = scm.simulate(30)
    noise = scm.infer_noise(data)
    expected = vector(scm.propagate(data, do))
    results = [
        vector(scm.simulate(30, do, noise=noise)),
        vector(cnf.counterfactual(scm, data, do)()),
        vector(cnf.do(cnf.exogenous(scm, noise), do)()),
    ]
    for law in (flow, scm.joint()):
        results.append(cnf.counterfactual(site(law), {"all": vector(data)}, do)())
        results.append(cnf.do(cnf.exogenous(site(law), {"all": vector(noise)}), do)())
    for result in results:
        torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("do", [{}, {"my t": 0.5}, {"my t": dist.Normal(0.0, 2.0)}])
def test_densities_agree(views, do):
    scm, flow = views
    data = scm.simulate(30, do)
    expected = sum(scm.log_probs(data, do).values()).sum()
    torch.testing.assert_close(score(cnf.do(scm, do), data), expected)
    for law in (flow, scm.joint()):
        torch.testing.assert_close(score(cnf.do(site(law), do), {"all": vector(data)}), expected)


def test_a_flow_survives_the_trip_through_a_model():
    flow = cnf.CausalFlow(EDGES, transformer="spline").double()
    again, x = cnf.StructuralModel.from_flow(flow).as_transform(), torch.randn(5, 3, dtype=torch.float64)
    with torch.no_grad():
        torch.testing.assert_close(again.normalize(x), flow.normalize(x))


def test_the_vector_site_holds_every_kind(mixed):
    data, model = mixed.simulate(30), site(mixed.joint())
    torch.testing.assert_close(score(model, {"all": vector(data)}), score(mixed, data))
    result = cnf.counterfactual(model, {"all": vector(data)}, {"category": 2})()
    torch.testing.assert_close(result, vector(mixed.propagate(data, {"category": 2})))
    assert (pyro.plate("rows", 9)(cnf.do(model, {"binary": 1}))()[:, mixed.nodes.index("binary")] == 1).all()
    with pytest.raises(ValueError, match="continuous nodes"):
        mixed.as_transform()
