"""Latent sites from a guide, from posterior samples or by enumeration."""

from itertools import product

import arviz as az
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, config_enumerate
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal, AutoNormalMessenger
from pyro.nn import PyroModule, PyroSample

import pyro_causalnf as cnf

STANDARD, COIN = dist.Normal(0.0, 1.0), dist.Bernoulli(0.3)
DATA = {"t": torch.tensor([0.0, 1.0, 2.0]), "y": torch.tensor([0.5, 2.5, 3.0])}


def mediated():
    slope = pyro.sample("slope", STANDARD)
    with pyro.plate("rows", 3):
        state = pyro.sample("state", dist.Normal(slope * pyro.sample("t", STANDARD), 1.0))
        return pyro.sample("y", dist.Normal(pyro.deterministic("mean", 2 * state), 1.0))


def check_shifted_by_one(draws, slope, state=None):
    """Raising t by one raises the state by the slope, and y by twice that."""
    assert list(draws) == ["slope", "t", "state", "mean", "y"]
    torch.testing.assert_close(draws["slope"], slope)
    torch.testing.assert_close(draws["y"], DATA["y"] + 2 * slope[..., None])
    torch.testing.assert_close(draws["mean"], 2 * draws["state"])
    if state is not None:
        torch.testing.assert_close(draws["state"], state + slope[..., None])


def shifted(**options):
    return cnf.counterfactual(mediated, DATA, {"t": DATA["t"] + 1}, **options)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("shape", [(1,), (3,), (2, 3), (1, 4)])
def test_samples_keep_their_chains_and_draws(shape, parallel):
    samples = {"slope": torch.randn(shape), "state": torch.randn(*shape, 3)}
    draws = shifted(posterior_samples=samples, parallel=parallel)()
    check_shifted_by_one(draws, **samples)
    draws["total"] = draws["y"].sum(-1)
    exported = draws.to_arviz().posterior
    assert dict(exported.sizes) == dict(zip(("chain", "draw", "rows"), (1, *shape, 3)[-3:], strict=True))
    assert exported["mean"].dims == exported["y"].dims == ("chain", "draw", "rows")


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("family", [AutoNormal, AutoMultivariateNormal, AutoDelta, AutoNormalMessenger])
def test_guides_and_their_samples(family, parallel):
    observed = poutine.condition(mediated, DATA)
    guide = family(observed)
    SVI(observed, guide, pyro.optim.Adam({}), Trace_ELBO()).step()
    draws = shifted(guide=guide, num_samples=5, parallel=parallel)()
    check_shifted_by_one(draws, draws["slope"])
    assert draws["slope"].unique().numel() == (1 if family is AutoDelta else 5)
    outer = Predictive(shifted(guide=guide), num_samples=5, parallel=parallel)()
    torch.testing.assert_close(outer["y"], DATA["y"] + 2 * outer["slope"])
    padded = Predictive(observed, guide=guide, num_samples=4)()
    check_shifted_by_one(shifted(posterior_samples=padded, parallel=parallel)(), padded["slope"][:, 0], padded["state"])


def test_options():
    samples = {"slope": torch.arange(6.0), "state": torch.zeros(6, 3)}
    draws = shifted(posterior_samples=samples, num_samples=3, return_sites=["slope", "_RETURN"])()
    assert draws["slope"].tolist() == [0, 2, 4] and draws["_RETURN"].shape == (3, 3) and len(draws) == 2
    for parallel in (False, True):
        doses = {"t": torch.tensor([[0.0], [1.0]])}
        draws = cnf.counterfactual(mediated, DATA, doses, posterior_samples=samples, parallel=parallel)()
        torch.testing.assert_close(draws["y"].diff(dim=1), 2 * samples["slope"][:, None, None].expand(6, 1, 3))
        assert draws.to_arviz().posterior["y"].dims == ("chain", "draw", "scenario", "rows")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"posterior_samples": {"slope": torch.ones(2)}}, ValueError, "'y' depends on 'state'.*guide="),
        ({"posterior_samples": {"slope": torch.ones(2), "state": torch.ones(2, 4)}}, ValueError, "same rows"),
        ({"posterior_samples": {"slope": torch.ones(2), "state": torch.ones(3, 3)}}, ValueError, "equally many"),
        ({"posterior_samples": {"slope": torch.ones(9, 2)}}, ValueError, "'slope' has shape"),
        ({"posterior_samples": {}, "guide": mediated}, TypeError, "either"),
        ({"guide": AutoNormal(mediated)}, ValueError, "never been run"),
        ({"num_samples": 0}, ValueError, "positive integer"),
        ({"parallel": True}, TypeError, "num_samples"),
        ({"guide": mediated, "num_samples": 1, "return_sites": ["yy"]}, KeyError, "Did you mean 'y'"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        shifted(**options)()


def test_a_site_that_a_draw_does_not_reach_is_nan():
    def model():
        if pyro.sample("t", STANDARD) > pyro.sample("u", STANDARD):
            pyro.sample("extra", STANDARD)

    draws = cnf.counterfactual(model, {"t": 0.0}, {"t": 0.5}, num_samples=20)()
    assert torch.equal(draws["extra"].isnan(), draws["u"] >= 0.5)


class Backdoor(PyroModule):
    """Priors as attributes, confounders in a vector, a binary treatment and a folded outcome."""

    def __init__(self):
        super().__init__()
        self.centre = PyroSample(STANDARD.expand([2]).to_event(1))
        self.selection = PyroSample(STANDARD.expand([2]).to_event(1))
        self.weights = PyroSample(STANDARD.expand([2]).to_event(1))
        self.effect = PyroSample(dist.Normal(0.0, 3.0))
        self.scale = PyroSample(dist.HalfCauchy(1.0))

    def forward(self, count):
        centre, selection, weights, effect, scale = self.centre, self.selection, self.weights, self.effect, self.scale
        with pyro.plate("rows", count):
            x = pyro.sample("x", dist.Normal(centre, 1.0).to_event(1))
            t = pyro.sample("t", dist.Bernoulli(logits=(x * selection).sum(-1)))
            return pyro.sample("y", dist.FoldedDistribution(dist.Normal(8 + (x * weights).sum(-1) + effect * t, scale)))


def test_backdoor_adjustment_in_a_pyro_module():
    model, ones = Backdoor(), torch.ones(2)
    truth = {"centre": 0 * ones, "selection": ones, "weights": ones, "effect": 2 * ones[0], "scale": ones[0] / 2}
    trace = poutine.trace(poutine.condition(model, truth)).get_trace(200)
    data = {name: trace.nodes[name]["value"] for name in "xty"}
    observed = poutine.condition(model, data)
    guide = AutoNormal(observed)
    svi = SVI(observed, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    for _ in range(150):
        svi.step(200)
    draws = cnf.counterfactual(model, data, {"t": 1 - data["t"]}, guide=guide, num_samples=10)(200)
    effects = (draws["y"] - data["y"]) * (1 - 2 * data["t"])
    torch.testing.assert_close(effects, draws["effect"][:, None].expand(10, 200), atol=0.01, rtol=0)
    assert az.summary(draws.to_arviz(), "effect", kind="stats")["mean"].item() == pytest.approx(2, abs=0.3)


def test_samples_that_a_module_keeps_are_not_taken_for_a_posterior():
    class Query(Backdoor):
        def forward(self):
            return cnf.counterfactual(super().forward, {"x": torch.ones(2), "t": 1.0, "y": 9.0}, {"t": 0.0})(1)

    with pytest.raises(ValueError, match="outside the module"):
        Query()()


@pytest.mark.parametrize("parallel", [False, True])
def test_a_deterministic_site_is_solved_at_each_draw(parallel):
    def model():
        slope = pyro.sample("slope", STANDARD)
        with pyro.plate("rows", 3):
            pyro.deterministic("y", slope * pyro.sample("t", STANDARD) + pyro.sample("u", STANDARD))

    slope = torch.randn(4, 1)
    draws = cnf.counterfactual(model, DATA, {"t": 0.0}, posterior_samples={"slope": slope}, parallel=parallel)()
    torch.testing.assert_close(draws["y"], DATA["y"] - slope * DATA["t"])


def switch(read=lambda z: z):
    def model():
        t, z = pyro.sample("t", STANDARD), pyro.sample("z", COIN)
        return pyro.sample("y", dist.Normal(read(z) * t, 1.0))

    return model


def chance_of_the_switch(t, y):
    return torch.sigmoid(COIN.logits + y * t - t**2 / 2)


@pytest.mark.parametrize("declared", [False, True])
def test_each_row_is_enumerated_on_its_own(declared):
    model = config_enumerate(pyro.plate("rows", 3)(switch()) if declared else switch())
    draws = cnf.counterfactual(model, DATA, {"t": 0.0}, num_samples=4000, parallel=True)()
    torch.testing.assert_close(draws["z"].mean(0), chance_of_the_switch(**DATA), atol=0.03, rtol=0)
    torch.testing.assert_close(draws["y"], DATA["y"] - draws["z"] * DATA["t"])
    torch.testing.assert_close(cnf.exogenous(model, cnf.abduct(model, DATA)())(), DATA["y"])


def test_enumeration_weighs_all_evidence_and_no_padding():
    kept = torch.tensor([True, False])

    @config_enumerate
    def model():
        with pyro.plate("rows", 2), poutine.mask(mask=kept):
            a, b, c = (pyro.sample(name, COIN) for name in "abc")
            pyro.deterministic("total", a + b + c)
            pyro.factor("bonus", a)
            pyro.sample("ignored", dist.Normal(b, 0.1).mask(False), obs=torch.ones(2))
            pyro.sample("y", dist.Normal(b, 1.0).mask(False))

    draws = cnf.counterfactual(model, {"total": 1.0, "y": 0.0}, {}, num_samples=4000, parallel=True)()
    shares = torch.stack([draws[name].mean(0) for name in "abc"], -1)
    expected = torch.stack([torch.tensor([1.0, -0.5, 0.0]).softmax(0), torch.full((3,), 0.3)])
    torch.testing.assert_close(shares, expected, atol=0.03, rtol=0)


def test_a_hidden_markov_model_matches_a_sum_over_paths():
    y, moves = torch.tensor([0.2, 1.1, 0.4, 1.5]), torch.tensor([[0.8, 0.2], [0.3, 0.7]])

    def model():
        z, last = 0, 0.0
        for step in pyro.markov(range(4)):
            z = pyro.sample(f"z{step}", dist.Categorical(moves[z]), infer={"enumerate": "parallel"})
            last = pyro.sample(f"y{step}", dist.Normal(z + 0.3 * last, 0.5), obs=y[step])

    paths = torch.tensor(list(product([0, 1], repeat=4)))
    traces = (poutine.trace(poutine.condition(model, {f"z{i}": z for i, z in enumerate(path)})) for path in paths)
    expected = torch.stack([trace.get_trace().log_prob_sum() for trace in traces]).softmax(0) @ paths.float()
    draws = cnf.counterfactual(model, {}, {}, num_samples=4000, parallel=True)()
    assert [draws[f"z{step}"].float().mean().item() for step in range(4)] == pytest.approx(expected.tolist(), abs=0.03)


def test_what_nuts_summed_out_is_enumerated():
    def model():
        gain = pyro.sample("gain", dist.Normal(1.0, 0.01))
        with pyro.plate("rows", 3):
            switch(lambda z: gain * z)()

    mcmc = MCMC(NUTS(poutine.condition(model, DATA), max_tree_depth=2), 5, 5, disable_progbar=True)
    mcmc.run()
    samples = mcmc.get_samples(group_by_chain=True)
    draws = cnf.counterfactual(model, DATA, {"t": 0.0}, posterior_samples=samples)()
    torch.testing.assert_close(draws["y"], DATA["y"] - draws["z"] * samples["gain"][..., None] * DATA["t"])


def test_a_gradient_through_an_enumerated_posterior_is_refused():
    gain, dose = torch.ones((), requires_grad=True), torch.zeros((), requires_grad=True)
    model = config_enumerate(pyro.plate("rows", 2000)(switch(lambda z: gain * z)))
    y = cnf.counterfactual(model, {"t": 1.0, "y": 2.0}, {"t": dose})().mean()
    (slope,) = torch.autograd.grad(y, dose, retain_graph=True)
    torch.testing.assert_close(slope, chance_of_the_switch(1.0, 2.0), atol=0.04, rtol=0)
    with pytest.raises(ValueError, match="'z'"):
        torch.autograd.grad(y, gain)


def subsampled():
    z = pyro.sample("z", COIN)
    with pyro.plate("rows", 3, subsample_size=2):
        pyro.sample("y", dist.Normal(z * pyro.sample("t", STANDARD), 1.0))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (switch(lambda z: z.item()), "enumerating 'z' failed"),
        (switch(lambda z: 3 + z.mean()), "'y' does not broadcast"),
        (switch(lambda z: (1 - z) * pyro.sample("u", dist.Normal(100.0, 1.0))), "'y' depends on 'u'"),
        (subsampled, "only a minibatch"),
    ],
)
def test_what_enumeration_would_get_wrong_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        cnf.counterfactual(config_enumerate(model), {"t": 1.0, "y": 1.0}, {"t": 0.0})()


@pytest.mark.parametrize("across_draws", [torch.sum, torch.mean, lambda weights: weights[0].sum(-1)])
def test_parallel_draws_refuse_a_model_that_mixes_them(across_draws):
    def model(total):
        weights = pyro.sample("weights", STANDARD.expand([3]).to_event(1))
        pyro.sample("y", dist.Normal(total(weights) * pyro.sample("t", STANDARD), 1.0))

    samples = {"weights": torch.tensor([[1.0] * 3, [2.0] * 3])}
    query = cnf.counterfactual(model, {"t": 1.0, "y": 5.0}, {"t": 0.0}, posterior_samples=samples, parallel=True)
    assert query(lambda weights: weights.sum(-1))["y"].tolist() == [2.0, -1.0]
    with pytest.raises(ValueError, match="'y' does not broadcast"):
        query(across_draws)


def test_parallel_draws_refuse_a_summary_over_them():
    def model(summary):
        pyro.deterministic("average", summary(mediated()))

    samples = {"slope": torch.tensor([1.0, 2.0]), "state": torch.zeros(2, 3)}
    query = cnf.counterfactual(model, DATA, {"t": lambda t: t + 1}, posterior_samples=samples, parallel=True)
    assert query(lambda y: y.mean(-1))["average"].tolist() == [4.0, 6.0]
    with pytest.raises(ValueError, match="'average' does not broadcast"):
        query(torch.mean)
