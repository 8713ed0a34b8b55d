"""Flows as Pyro modules, with priors on their weights."""

import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_median
from pyro.nn import PyroSample
from pyro.nn.module import to_pyro_module_
from scipy import stats

import pyro_causalnf as cnf

GRAPH = [("z", "t"), ("z", "y"), ("t", "y")]
FLOWS = {
    "linear": lambda: cnf.CausalFlow(GRAPH, hidden=()),
    "spline": lambda: cnf.CausalFlow(GRAPH, transformer="spline", base="student", learn_base=True),
    "carefl": lambda: cnf.CAREFL(list("zty"), layers=2),
    "conditional": lambda: cnf.ConditionalCausalFlow(GRAPH, 2),
}


def with_priors(module, scale=1.0):
    to_pyro_module_(module)
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            setattr(part, name, PyroSample(dist.Normal(torch.zeros_like(weight), scale).to_event()))
    return module


def model_of(flow):
    context = [torch.linspace(-1, 1, 10).view(5, 2)] * isinstance(flow, cnf.ConditionalCausalFlow)

    def model(rows=None):
        with pyro.plate("rows", 5):
            return pyro.sample("x", flow.distribution(*context), obs=rows)

    return model


@pytest.mark.parametrize("name", FLOWS)
def test_each_draw_of_the_weights_acts_as_a_plain_flow_with_them(name):
    plain = FLOWS[name]().double()
    flow = pickle.loads(pickle.dumps(with_priors(copy.deepcopy(plain), 0.3)))
    rows, model = torch.randn(5, 3, dtype=torch.float64), model_of(flow)
    trace = poutine.trace(pyro.plate("num_particles_vectorized", 4, dim=-2)(model)).get_trace(rows)
    weights = {name: trace.nodes[name]["value"] for name, _ in plain.named_parameters()}
    scores = trace.nodes["x"]["fn"].log_prob(rows)
    query = cnf.counterfactual(model, {}, {"t": 1.0})
    worlds = [Predictive(query, weights, parallel=p)(rows)["x"] for p in (0, 1)]
    for draw in range(4):
        plain.load_state_dict({name: weight[draw, 0] for name, weight in weights.items()}, strict=False)
        expected = poutine.trace(model_of(plain)).get_trace(rows).nodes["x"]["fn"].log_prob(rows)
        torch.testing.assert_close(scores[draw], expected)
        for world in worlds:
            torch.testing.assert_close(world[draw], cnf.counterfactual(model_of(plain), {}, {"t": 1.0})(rows))


def test_weights_without_a_prior_are_trained():
    flow = cnf.CausalFlow(GRAPH, hidden=(4,))
    to_pyro_module_(flow.network)
    last = flow.network.groups[1].layers[0].weights
    setattr(last, "1", PyroSample(dist.Normal(0.0, 1.0).expand(last[1].shape).to_event()))
    model, before = model_of(flow), copy.deepcopy(dict(flow.named_parameters()))
    guide = AutoNormal(model)
    SVI(model, guide, pyro.optim.Adam({}), Trace_ELBO(3, vectorize_particles=True)).step(torch.randn(5, 3))
    assert list(guide()) == ["groups.1.layers.0.weights.1"]
    assert all(not torch.equal(weight, before[name]) for name, weight in flow.named_parameters())


def test_priors_are_never_sampled_without_a_site():
    flow = with_priors(cnf.CausalFlow(GRAPH))
    for use in (flow, flow.inv, dist.TransformedDistribution(flow.base().to_event(1), [flow]).log_prob):
        with pytest.raises(ValueError, match=r"flow.distribution\(\) samples them"):
            use(torch.zeros(3))
    assert cnf.StructuralModel.from_flow(flow.distribution().transforms[0])().keys() == {"z", "t", "y"}


def test_nuts_gives_a_linear_flow_the_interval_of_least_squares():
    t = torch.randn(200)
    rows, flow = torch.stack([t, t + torch.randn(200)], -1), with_priors(cnf.CausalFlow([("t", "y")], hidden=()))

    def model():
        with pyro.plate("rows", len(rows)):
            pyro.sample("x", flow.distribution(), obs=rows)

    mcmc = MCMC(NUTS(model, max_tree_depth=3, init_strategy=init_to_median), 80, 40, disable_progbar=True)
    mcmc.run()
    draws = cnf.counterfactual(model, {}, {"t": lambda t: t + 1}, posterior_samples=mcmc.get_samples(), parallel=True)()
    effect = (draws.to_arviz().posterior["x"].sel(x_node="y") - rows[:, 1].numpy()).mean("rows")
    line = stats.linregress(*rows.T)
    assert effect.mean().item() == pytest.approx(line.slope, abs=0.5 * line.stderr)
    assert effect.std().item() == pytest.approx(line.stderr, rel=0.4)
