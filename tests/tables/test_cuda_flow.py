"""Mechanisms that SVI trains, on a GPU. These tests skip where there is none."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.special import expit

import pyro_causalnf as cnf

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

DEVICE = "cuda"
GRAPH = [*(("x", node) for node in ("t", "count", "colour", "pay", "y")), ("t", "y"), ("colour", "y")]


def table(rows=2000):
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows)
    t = (rng.random(rows) < expit(x)).astype(int)
    return pd.DataFrame(
        {
            "x": x,
            "t": t,
            "count": rng.poisson(np.exp(1.5 + x / 2)),
            "colour": rng.choice(["red", "green", "blue"], rows),
            "pay": (rng.random(rows) < expit(x)) * rng.lognormal(10, 0.4, rows),
            "y": np.sin(2 * x) + 2 * t + rng.normal(0, 0.3, rows),
        }
    )


def fit(data, graph=GRAPH, mechanisms=None):
    return cnf.fit(data, graph, mechanisms=mechanisms or cnf.Flow(), device=DEVICE, progress=False)


@pytest.fixture(scope="module")
def scm():
    return fit(table())


def test_a_flow_trains_on_the_gpu_and_leaves_its_random_state():
    devices, state = set(), torch.cuda.get_rng_state()

    def loss(model, guide, *batch):
        value = pyro.infer.Trace_ELBO().differentiable_loss(model, guide, *batch)
        devices.add(value.device.type)
        return value

    fit(table(300), [("x", "t"), ("x", "y")], cnf.Flow(loss=loss))
    assert devices == {DEVICE}
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_flow_on_the_gpu_finds_the_effect(scm):
    df = table()
    assert {tensor.device.type for tensor in (*scm.parameters(), *scm.buffers())} == {DEVICE}
    effect = scm.effect(df, "y", do={"t": 1}, versus={"t": 0})
    assert effect.estimate == pytest.approx(2, abs=0.06)
    assert 0.03 < effect.high - effect.low < 0.15
    assert (scm.counterfactual(df, do={"t": 1}).y - df.y - 2 * (1 - df.t)).abs().mean() < 0.06
    assert scm.sample(20_000, seed=0)["count"].mean() == pytest.approx(df["count"].mean(), rel=0.05)


def test_a_saved_flow_gives_the_same_answers_on_either_device(scm, tmp_path):
    df = table(200)
    scm.save(tmp_path / "model")
    for device in ("cpu", DEVICE):
        loaded = cnf.load(tmp_path / "model", device=device)
        pd.testing.assert_series_equal(loaded.log_prob(df), scm.log_prob(df), rtol=1e-6)
        pd.testing.assert_frame_equal(*(m.counterfactual(df, do={"t": 1}) for m in (loaded, scm)), rtol=1e-6)


def line(parents):
    slope, spread = pyro.param("slope", torch.tensor(1.0)), pyro.param("log_spread", torch.tensor(0.0)).exp()
    return dist.Normal(slope * parents["x"], spread)


@pytest.mark.parametrize("mechanism", [cnf.Flow(), line])
@pytest.mark.parametrize("how", ["table", "stream", "missing"])
def test_streams_and_missing_cells_on_the_gpu(mechanism, how):
    x, noise = np.random.default_rng(0).normal(size=(2, 1000))
    df = pd.DataFrame({"x": x, "y": 50 * x + noise})
    data = {"table": df, "stream": lambda: [df[:400], df[400:]], "missing": df.assign(x=df.x.mask(df.index < 50))}[how]
    scm = fit(data, [("x", "y")], {"y": mechanism})
    assert scm.device.type == DEVICE
    assert (scm.counterfactual(df, do={"x": 1.0}).y - 50 - noise).abs().mean() < 0.15
    assert scm.effect(df, "y", do={"x": 1.0}, versus={"x": 0.0}).estimate == pytest.approx(50, abs=0.3)
