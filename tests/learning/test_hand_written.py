"""Hand-written mechanisms in `fit`, against least squares and other estimates made outside the package."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.nn import PyroModule, PyroParam, PyroSample
from scipy import optimize, special
from torch import nn
from torch.distributions import constraints

import pyro_causalnf as cnf

ONE = torch.tensor(1.0)
XY = [("x", "y")]


def weight(name):
    return pyro.param(name, ONE)


def spread(name="sigma"):
    return pyro.param(name, ONE, constraint=constraints.positive)


def line(parents):
    return dist.Normal(weight("a") + weight("b") * parents["x"], spread())


def table(rows=300, seed=0):
    x, noise = np.random.default_rng(seed).normal(size=(2, rows))
    return pd.DataFrame({"x": x, "y": 1 + 2 * x + 0.5 * noise})


def fit(df, equation, graph=XY, **options):
    return cnf.fit(df, graph, mechanisms={"y": equation}, progress=False, **options)


def params(scm, node="y"):
    return {name: value.tolist() for name, value in scm.mechanism(node).params.items()}


def least_squares(df, weights=None):
    root = np.ones(len(df)) if weights is None else np.sqrt(weights)
    b, a = np.polyfit(df.x, df.y, 1, w=root)
    return {"a": a, "b": b, "sigma": np.average((df.y - a - b * df.x) ** 2, weights=root**2) ** 0.5}


def mean_at(scm, x):
    return scm.mechanism("y")({"x": torch.tensor(x, dtype=torch.float64)}).mean.tolist()


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(-6, 6), st.integers(-6, 6), st.sampled_from([0, 200]))
def test_a_line_reaches_least_squares_in_any_units(x_power, y_power, shift):
    df = (table() + shift) * [10.0**x_power, 10.0**y_power]
    found, truth = params(fit(df, line)), least_squares(df)
    assert [found["b"], found["sigma"]] == pytest.approx([truth["b"], truth["sigma"]], rel=1e-3, abs=0)


@pytest.mark.parametrize("family", ["logistic", "poisson"])
def test_a_start_that_saturates_or_overflows_still_reaches_the_maximum(family):
    rng = np.random.default_rng(0)
    z = rng.normal(size=600)
    inverse_link = special.expit if family == "logistic" else np.exp
    y = rng.binomial(1, inverse_link(z)) if family == "logistic" else rng.poisson(inverse_link(z))

    def equation(parents):
        index = weight("a") + weight("b") * parents["x"]
        return dist.Bernoulli(index.sigmoid()) if family == "logistic" else dist.Poisson(index.exp())

    design = np.c_[np.ones_like(z), z]
    truth = optimize.fsolve(lambda beta: design.T @ (y - inverse_link(design @ beta)), [0, 0])
    found = params(fit(pd.DataFrame({"x": 50_000 + 10_000 * z, "y": y}), equation))
    assert [found["a"] + 50_000 * found["b"], 10_000 * found["b"]] == pytest.approx(truth, abs=1e-3)


def test_a_start_that_the_distribution_refuses_still_reaches_the_maximum():
    x, noise = table().x.abs() * 1000, np.random.default_rng(1).exponential(size=300)
    df = pd.DataFrame({"x": x, "y": np.exp(x / 1000) * noise})
    truth = optimize.brentq(lambda b: x @ (df.y * np.exp(-b * x) - 1), 0, 0.01)
    found = params(fit(df, lambda parents: dist.Exponential((-weight("b") * parents["x"]).exp())))
    assert found["b"] == pytest.approx(truth, rel=1e-3)


@pytest.mark.parametrize(("half", "top"), [(200, 5000), (0.01, 1e4), (5e4, 0.01)])
def test_a_constant_that_first_runs_off_to_a_plateau_comes_back(half, top):
    rng = np.random.default_rng(0)
    x = rng.gamma(4, half / 4, 300)
    y = top * (x / (half + x) + rng.normal(0, 0.01, 300))
    truth = optimize.curve_fit(lambda x, top, half: top * x / (half + x), x, y, [top, half])[0]
    scm = fit(
        pd.DataFrame({"x": x, "y": y}),
        lambda parents: dist.Normal(spread("top") * parents["x"] / (spread("half") + parents["x"]), spread()),
    )
    assert [params(scm)["top"], params(scm)["half"]] == pytest.approx(truth, rel=1e-3)


def test_weights_that_multiply_leave_their_saddle():
    def product(parents):
        return dist.Normal(1 + pyro.param("u", 0 * ONE) * pyro.param("v", 0 * ONE) * parents["x"], 0.5)

    df = table()
    found = params(fit(df, product))
    assert found["u"] * found["v"] == pytest.approx(df.x @ (df.y - 1) / (df.x @ df.x), rel=1e-4)


def test_laplace_noise_gives_the_median_regression():
    df = table()
    found = params(fit(df, lambda p: dist.Laplace(weight("a") + weight("b") * p["x"], spread())))
    best = optimize.minimize(lambda w: (df.y - w[0] - w[1] * df.x).abs().mean(), [1, 2], method="Nelder-Mead")
    assert found["sigma"] == pytest.approx(best.fun, rel=1e-3)


def test_many_coefficients_in_raw_units_reach_least_squares():
    rng = np.random.default_rng(0)
    group, x = np.arange(900) % 60, rng.normal(2000, 10, 900)
    df = pd.DataFrame({"g": [f"g{code:02}" for code in group], "x": x, "y": 50 * group + 30 * x + rng.normal(size=900)})

    def fixed_effects(parents):
        levels = pyro.param("levels", torch.zeros(60))
        return dist.Normal(levels[parents["g"].long()] + weight("b") * parents["x"], spread())

    within = df[["x", "y"]] - df.groupby("g")[["x", "y"]].transform("mean")
    found = params(fit(df, fixed_effects, [("g", "y"), ("x", "y")]))
    assert found["b"] == pytest.approx(within.x @ within.y / (within.x @ within.x), abs=1e-4)


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.log_sigma = nn.Linear(1, 1), nn.Parameter(torch.zeros(()))

    def forward(self, parents):
        return dist.Normal(self.layer(parents["x"][..., None])[..., 0], self.log_sigma.exp())


class SinglePrecision(Linear):
    def forward(self, parents):
        return super().forward({"x": parents["x"].float()})


class PyroLinear(PyroModule):
    def __init__(self):
        super().__init__()
        self.layer, self.sigma = PyroModule[nn.Linear](1, 1), PyroParam(ONE, constraints.positive)

    def forward(self, parents):
        return dist.Normal(self.layer(parents["x"][..., None])[..., 0], self.sigma)


class OwnMechanism(cnf.Mechanism):
    def __init__(self):
        super().__init__(["x"], cnf.Domain())
        self.inner = Linear()

    def forward(self, values):
        return self.inner(values)


@pytest.mark.parametrize("kind", [Linear, SinglePrecision, PyroLinear, OwnMechanism, "pyro.module"])
def test_a_copy_of_a_module_is_trained(kind):
    df, module = table() * [1, 1000], Linear() if isinstance(kind, str) else kind()
    before = copy.deepcopy(module.state_dict())
    scm = fit(df, (lambda parents: pyro.module("net", module)(parents)) if isinstance(kind, str) else module)
    truth = least_squares(df)
    for model in (scm, copy.deepcopy(scm)):
        assert mean_at(model, [0, 1]) == pytest.approx([truth["a"], truth["a"] + truth["b"]], rel=1e-3)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert isinstance(scm.mechanism("y"), OwnMechanism) == (kind is OwnMechanism)
    assert not pyro.get_param_store()


def test_a_frozen_weight_stays_through_em():
    module, df = Linear(), table()
    module.layer.bias.requires_grad_(False).fill_(0.25)
    df.loc[:40, "x"] = np.nan
    assert mean_at(fit(df, module), 0.0) == 0.25


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("equation", [line, PyroLinear()])
def test_a_fit_is_apart_from_the_global_store_random_state_and_handlers(equation, local):
    pyro.param("b", torch.tensor(-7.0))
    state, df = torch.get_rng_state(), table()
    with pyro.settings.context(module_local_params=local), pyro.poutine.trace() as outside:
        first, second = fit(df, equation), fit(df * [1, -1], equation)
        assert mean_at(first, 1.0) == pytest.approx(-mean_at(second, 1.0), rel=1e-4)
    assert {name: value.item() for name, value in pyro.get_param_store().items()} == {"b": -7}
    assert torch.equal(torch.get_rng_state(), state)
    assert not outside.trace.nodes
    pyro.clear_param_store()
    assert mean_at(pickle.loads(pickle.dumps(first)), 1.0) == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("how", ["table", "stream", "missing"])
def test_a_shared_param_gets_the_pooled_estimate(how):
    rng = np.random.default_rng(0)
    x, w, first, second = rng.normal(size=(4, 400))
    df = pd.DataFrame({"x": x, "w": w, "y": x + first, "z": 3 * w + second})
    pooled = (x @ df.y + w @ df.z) / (x @ x + w @ w)
    if how == "missing":
        df.loc[:3, "x"] = np.nan
    mechanisms = {
        "y": lambda parents: dist.Normal(weight("b") * parents["x"], 1.0),
        "z": lambda parents: dist.Normal(weight("b") * parents["w"], 1.0),
    }
    data = (lambda: [df[:150], df[150:]]) if how == "stream" else df
    scm = copy.deepcopy(cnf.fit(data, [("x", "y"), ("w", "z")], mechanisms=mechanisms, progress=False))
    assert params(scm)["b"] == pytest.approx(pooled, abs=0.02 if how == "missing" else 1e-4)
    assert next(scm.mechanism("y").parameters()) is next(scm.mechanism("z").parameters())


def test_weights_and_experiments_enter_the_likelihood():
    df, rng = table(), np.random.default_rng(1)
    weights, is_set = rng.lognormal(size=len(df)), np.arange(len(df)) < 50
    df.loc[is_set, "y"] = 40.0
    scm = fit(df, line, weights=weights, intervened={"y": is_set})
    assert params(scm) == pytest.approx(least_squares(df[~is_set], weights[~is_set]), rel=1e-3)


def test_em_undoes_selection_on_the_outcome():
    df = table(1500)
    df = df.assign(y=df.y + np.random.default_rng(1).normal(0, 2, len(df)))
    holed = df.assign(x=df.x.mask((df.y > 1) & (np.arange(len(df)) % 4 > 0)))
    assert least_squares(df)["a"] - least_squares(holed.dropna())["a"] > 0.6
    assert params(fit(holed, line)) == pytest.approx(least_squares(df), abs=0.15)


def test_a_function_with_no_params_is_stated():
    df = table()
    df.loc[:30, "x"] = np.nan
    for data in (df, lambda: [df]):
        scm = fit(data, lambda parents: dist.Normal(1 + 2.5 * parents["x"], 0.5))
        assert scm.mechanism("y").learner is None
        assert mean_at(scm, 2.0) == 6


def test_a_resumed_fit_follows_the_new_function(tmp_path):
    df = table()
    df.loc[df.y > 2, "x"] = np.nan
    fit(df, lambda parents: dist.Normal(20 * parents["x"], 0.5), checkpoint=tmp_path)
    resumed, fresh = fit(df, line, checkpoint=tmp_path), fit(df, line)
    pd.testing.assert_series_equal(resumed.log_prob(df.dropna()), fresh.log_prob(df.dropna()))


def test_a_fitted_learner_serves_its_own_node_again():
    def root(_):
        return dist.Normal(weight("centre"), 1.0)

    scm = cnf.fit(table(), XY, mechanisms={"x": root, "y": line}, progress=False)
    assert params(fit(table(1000), scm.mechanism("y").learner)) == pytest.approx(least_squares(table(1000)), rel=1e-3)


def test_a_refit_of_one_node_starts_from_scratch():
    df, other = table(), table(seed=1) * [1, -3]
    scm = fit(df, line)
    rows = cnf.observations.Observations(scm.encode(other)).rows("y", ["x"])
    refitted = scm.mechanism("y").learner.fit_one("y", cnf.Domain(), {"x": cnf.Domain()}, rows)
    assert refitted.params["b"].item() == pytest.approx(least_squares(other)["b"], rel=1e-4)
    assert params(scm) == pytest.approx(least_squares(df), rel=1e-3)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 48), nn.Tanh(), nn.Linear(48, 2))

    def forward(self, parents):
        location, log_scale = self.layers(parents["x"][..., None]).unbind(-1)
        return dist.Normal(location, log_scale.exp())


@pytest.mark.parametrize("optimizer", [None, pyro.optim.Adam({"lr": 0.02})])
def test_a_network_learns_a_curve_and_stops_before_it_learns_the_noise(optimizer):
    x, noise = np.random.default_rng(0).normal(size=(2, 400))
    torch.manual_seed(0)
    scm = fit(pd.DataFrame({"x": x, "y": np.sin(2 * x) + 0.3 * noise}), Network(), optimizer=optimizer)
    grid = np.linspace(-1.5, 1.5, 30)
    assert np.abs(mean_at(scm, grid) - np.sin(2 * grid)).mean() < 0.1


def test_the_optimizer_and_the_loss_are_the_users():
    def ridge(model, guide, *batch):
        return pyro.infer.Trace_ELBO().differentiable_loss(model, guide, *batch) + pyro.param("b") ** 2 / 2

    def slope(parents):
        return dist.Normal(weight("b") * parents["x"], 1.0)

    df = table()
    shrunk = pytest.approx(df.x @ df.y / (df.x @ df.x + len(df)), abs=0.01)
    assert params(fit(df, slope, loss=ridge))["b"] == shrunk
    adam = pyro.optim.Adam(lambda name: {"lr": 0.0 if name == "a" else 0.05})
    found = params(fit(df, cnf.HandWritten(line, optimizer=adam), optimizer=pyro.optim.SGD({"lr": 0.0})))
    assert found["a"] == 1
    assert found["b"] == pytest.approx(df.x @ (df.y - 1) / (df.x @ df.x), abs=0.01)
    assert params(fit(df * [1, 0.5], slope, loss=ridge, optimizer=pyro.optim.Adam({"lr": 0.05})))["b"] == pytest.approx(
        shrunk.expected / 2, abs=0.01
    )


class Bayesian(PyroModule):
    def __init__(self):
        super().__init__()
        self.slope = PyroSample(dist.Normal(0.0, 1.0))


STRAY = nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        (Bayesian(), "PyroSample 'slope'"),
        (lambda p: dist.Normal(pyro.sample("u", dist.Normal(0.0, 1.0)), 1.0), "sample site 'u'"),
        (lambda p: dist.Gamma(spread(), 1.0), "Column 'y' holds -.* outside"),
        (lambda p: dist.Normal(weight("b") * p["x"][:, None], 1.0), "squeeze"),
        (lambda p: dist.Normal(weight("a") + weight("b").item() * p["x"], 1.0), "No gradient reaches 'b'"),
        (lambda p: dist.Normal(STRAY.bias * p["x"], 1.0), "does not own"),
        (lambda p: dist.Normal(pyro.param("b") * p["x"], 1.0), "no value to start from"),
        (lambda p: dist.Normal(p["z"], 1.0), "only its parents"),
        (lambda p: dist.Normal((weight("b") * 0 * p["x"]).abs().sqrt(), 1.0), "gradient is not finite"),
        (lambda p: dist.Uniform(-100 * weight("a"), 100 * weight("b")), "distribution refuses"),
        (lambda p: dist.Normal(weight("b") * (p["x"] - p["x"].mean()), 1.0), "parents alone"),
        (lambda p: dist.Normal(weight("b") * p["x"] / p["x"].std(), 1.0), "parents alone"),
        (lambda p: dist.Normal(weight("b") * p["x"] / p["x"].max(), 1.0), "parents alone"),
        (lambda p: dist.Normal(p["x"].roll(1), 1.0), "parents alone"),
        (lambda p: dist.Normal(weight("b") * torch.tensor(table().x), 1.0), "parents alone"),
        (lambda x, z: dist.Normal(x, z), "'y' is called with one dict"),
        (lambda p: p["x"], "not torch.Tensor"),
        (dist.Normal(0.0, 1.0), "got a Normal"),
        (cnf.Flow, "got the class Flow"),
        (cnf.CausalFlow(XY), "got a CausalFlow"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(equation, message):
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        fit(table(), equation)


def test_a_param_may_have_the_name_of_a_node():
    df = table()
    scm = fit(df, lambda p: dist.Normal(weight("y") + weight("x") * p["x"], spread()))
    assert list(params(scm).values()) == pytest.approx(list(least_squares(df).values()), rel=1e-4)
    assert "'sigma': tensor(0.4" in repr(scm.mechanism("y").params)


def test_other_mistakes_are_refused_by_name():
    df = table()
    with pytest.raises(ValueError, match="units of 'x'"):
        fit(df.assign(x=df.x + 2000), Network())
    with pytest.raises(ValueError, match="holds the labels"):
        fit(df.assign(y=np.where(df.y > 1, "high", "low")), line)
    with pytest.raises(KeyError, match="Unknown node 'why'"):
        cnf.fit(df, XY, mechanisms={"why": line})
    with pytest.raises(ValueError, match="optimizer= is for the nodes that SVI trains"):
        cnf.fit(df, XY, optimizer=pyro.optim.Adam({}))
    with pytest.raises(TypeError, match="must be a Pyro optimizer"):
        fit(df, line, optimizer=torch.optim.Adam)


WORKER = """
import sys
import numpy as np, pandas as pd, pyro, pyro.distributions as dist, pytest, torch
import pyro_causalnf as cnf

def slope(parents):
    return dist.Normal(pyro.param("b", torch.tensor(1.0)) * parents["x"], 1.0)

rank = int(sys.argv[2])
torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/meeting", rank=rank, world_size=2)
x, noise = np.random.default_rng(0).normal(size=(2, 300))
df = pd.DataFrame({"x": x, "y": x * np.repeat([1, 5], 150) + noise})
options = {"data": df[150 * rank :][:150], "graph": [("x", "y")], "distributed": True, "progress": False}
scm = cnf.fit(mechanisms={"x": cnf.Flow(), "y": slope}, **options)
assert scm.mechanism("y").params["b"].item() == pytest.approx(x @ df.y / (x @ x), abs=1e-3)
assert scm.mechanism("x")({}).mean.item() == pytest.approx(x.mean(), abs=0.05)
with pytest.raises(TypeError, match="not as a lambda"):
    cnf.fit(mechanisms={"y": lambda parents: slope(parents)}, **options)
torch.distributed.destroy_process_group()
"""


def test_two_processes_reach_the_pooled_estimate(tmp_path):
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, tmp_path, str(rank)]) for rank in range(2)]
    try:
        assert [worker.wait(180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
