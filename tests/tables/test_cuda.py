"""A GPU must give what the CPU gives. These tests skip where there is none."""

import copy
import warnings
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from sklearn.linear_model import LogisticRegression

import pyro_causalnf as cnf

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

CURVED_GRAPH = [("a", "b"), ("a", "c"), ("b", "c"), ("c", "d")]
CHAIN_GRAPH = list(pairwise("abcd"))


@contextmanager
def host_syncs():
    """Collect a warning for each time that the host waits for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


def on_gpu(model):
    return copy.deepcopy(model).cuda()


def assert_close(first, second):
    pd.testing.assert_frame_equal(pd.DataFrame(first), pd.DataFrame(second), rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def curved():
    rng, n = np.random.default_rng(0), 3000
    a = rng.gumbel(size=n)
    b = np.sin(2 * a) + np.exp(np.tanh(a)) * rng.normal(size=n) / 4
    c = np.exp((np.tanh(a) * b + rng.uniform(-1, 1, n)) / 2)
    return pd.DataFrame({"a": a, "b": b, "c": c, "d": c**2 + rng.standard_t(4, n) / 3})


@pytest.fixture(scope="module")
def curved_model(curved):
    return cnf.fit(curved, CURVED_GRAPH, progress=False)


@pytest.fixture(scope="module")
def mixed_on_gpu(mixed_model):
    return on_gpu(mixed_model)


def test_exact_queries_agree(curved, curved_model, mixed, mixed_model, mixed_on_gpu):
    model = on_gpu(curved_model)
    assert_close(model.log_prob(curved), curved_model.log_prob(curved))
    assert_close(model.abduct(curved), curved_model.abduct(curved))
    for do in ({"a": 0.5}, {"b": curved["a"] / 9}, {"b": lambda b: b + 0.1}):
        assert_close(model.counterfactual(curved, do), curved_model.counterfactual(curved, do))
    assert_close(mixed_on_gpu.log_prob(mixed), mixed_model.log_prob(mixed))
    pd.testing.assert_frame_equal(mixed_on_gpu.counterfactual(mixed, {"t": mixed["t"]}), mixed, check_exact=True)


@pytest.mark.parametrize("do", [{"t": True}, {"t": {True: 0.3, False: 0.7}}, {"z": torch.distributions.Normal(0, 0.5)}])
def test_draws_have_the_same_law_and_repeat(mixed, mixed_model, mixed_on_gpu, do):
    for query in (
        lambda m: m.sample(60_000, do, seed=0),
        lambda m: m.counterfactual(mixed, do, num_samples=100, seed=0),
    ):
        expected, found = (pd.get_dummies(query(model)).astype(float) for model in (mixed_model, mixed_on_gpu))
        assert ((found.mean() - expected.mean()).abs() <= 0.03 * expected.std()).all()
        pd.testing.assert_frame_equal(query(mixed_on_gpu), query(mixed_on_gpu))


def test_the_fit_agrees(curved, curved_model, mixed, mixed_graph, mixed_model):
    for table, graph, expected in ((curved, CURVED_GRAPH, curved_model), (mixed, mixed_graph, mixed_model)):
        model = cnf.fit(table, graph, device="cuda", progress=False)
        assert model.device.type == "cuda"
        assert_close(model.log_prob(table), expected.log_prob(table))


@pytest.mark.parametrize("as_stream", [False, True])
def test_the_fit_to_many_rows_agrees(curved_model, curved, as_stream):
    table = curved_model.sample(250_000, seed=0)[["a", "b"]].assign(t=lambda rows: rows["b"] + rows["a"].shift(1) > 1)
    data = (lambda: (table[start : start + 50_000] for start in range(0, len(table), 50_000))) if as_stream else table
    found, expected = (cnf.fit(data, [("a", "b"), ("b", "t")], device=d, progress=False) for d in ("cuda", "cpu"))
    assert found.summary().equals(expected.summary())
    assert (found.log_prob(table) - expected.log_prob(table)).abs().mean() < 1e-3


def test_gaps_weights_and_experiments(chain, rng):
    table = chain.mask(rng.random(chain.shape) < 0.1)
    options = {"weights": rng.uniform(0.5, 2, len(chain)), "intervened": {"b": (chain["b"] > 9) & table["b"].notna()}}
    found, expected = (cnf.fit(table, CHAIN_GRAPH, device=d, progress=False, **options) for d in ("cuda", "cpu"))
    assert (found.log_prob(table) - expected.log_prob(table)).abs().mean() < 0.02
    assert (found.impute(table, seed=0) - chain).std().max() < 0.6


def test_files_and_checkpoints_move_between_devices(chain, chain_model, tmp_path):
    for _ in range(2):
        model = cnf.fit(chain, CHAIN_GRAPH, device="cuda", checkpoint=tmp_path / "steps", progress=False)
        model.save(tmp_path / "model")
        for device in ("cpu", "cuda"):
            assert_close(cnf.load(tmp_path / "model", device=device).log_prob(chain), chain_model.log_prob(chain))


def test_host_syncs_do_not_grow_with_the_graph(mixed, mixed_model):
    def count(copies):
        """Repeat every kind of node that many times, below the same causes."""
        leaves = mixed.columns.drop(["z", "t"])
        wide = pd.concat([mixed[["z", "t"]], *(mixed[leaves].add_suffix(str(k)) for k in range(copies))], axis=1)
        graph = [("z", "t"), *((cause, name) for name in wide.columns[2:] for cause in "zt")]
        model, totals = cnf.fit(wide, graph, progress=False).cuda(), {}
        queries = {
            "sample": lambda: model.sample(5000, {"t": True}),
            "counterfactual": lambda: model.counterfactual(pd.concat([wide] * 3), {"t": True}),
            "log_prob": lambda: model.log_prob(wide),
            "abduct": lambda: model.abduct(wide),
            "pyro": Predictive(cnf.do(model, {"t": 1.0}), num_samples=10, parallel=True),
        }
        for name, query in queries.items():
            query()
            with host_syncs() as syncs:
                query()
            totals[name] = [f"{sync.filename}:{sync.lineno}" for sync in syncs]
        return totals

    few = count(1)
    assert few["log_prob"]
    assert list(count(3).items()) == list(few.items())


def test_sweeps_over_curved_nodes_never_wait(curved, curved_model):
    model = on_gpu(curved_model)
    values = model.encode(curved)
    for _ in range(2):
        with host_syncs() as syncs:
            model.log_probs(model.simulate(100)), model.infer_noise(values)
    assert not syncs


def test_handlers_agree(curved, curved_model):
    model = on_gpu(curved_model)
    with pyro.plate("rows", len(curved)):
        world = cnf.counterfactual(model, model.encode(curved), {"a": 0.5})()
    assert world["d"].is_cuda
    assert_close(model.decode(world), curved_model.counterfactual(curved, {"a": 0.5}))


ESTIMATORS = {
    "effect": lambda m, rows: m.effect(rows, "y", {"t": True}, {"t": False}),
    "by group": lambda m, rows: m.effect(rows, "visits", {"t": True}, {"t": False}, by="dose"),
    "per row": lambda m, rows: m.effect(rows, "y", {"t": True}, {"t": False}, per_row=True),
    "quantiles": lambda m, rows: m.effect(rows, "y", {"t": True}, {"t": False}, quantiles=[0.5]),
    "new rows": lambda m, rows: m.effect(rows[["z"]], "y", {"t": True}, {"t": False}),
    "doses": lambda m, rows: m.dose_response(rows, "y", "z", [-1, 0, 1]),
    "mediation": lambda m, rows: m.mediation(rows, "y", {"z": 1}, {"z": 0}),
    "attribution": lambda m, rows: m.attribution(rows, "colour", {"t": True}, {"t": False}, event="red"),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimates_agree_within_their_intervals(mixed, mixed_model, mixed_on_gpu, name):
    found, expected = (ESTIMATORS[name](model, mixed) for model in (mixed_on_gpu, mixed_model))
    width = np.asarray(expected.high) - np.asarray(expected.low)
    assert (np.abs(np.asarray(found.estimate) - np.asarray(expected.estimate)) <= width / 4 + 1e-6).all()
    assert np.asarray(found.high) - np.asarray(found.low) == pytest.approx(width, rel=0.3)


DIAGNOSTICS = {
    "check": lambda m, rows: m.check(rows).fit,
    "sensitivity": lambda m, rows: m.sensitivity(rows, "y", {"t": True}, {"t": False}),
    "placebo": lambda m, rows: m.placebo(rows, "y", {"t": True}, {"t": False}, repeats=2),
    "arviz": lambda m, rows: m.to_arviz(rows, draws=5),
    "unfairness": lambda m, rows: m.unfairness(LogisticRegression().fit(rows[["y", "visits"]], rows["t"]), rows, "t"),
}


@pytest.mark.parametrize("name", DIAGNOSTICS)
def test_diagnostics_give_the_same_kind_of_report(mixed, mixed_model, mixed_on_gpu, name):
    found, expected = (str(DIAGNOSTICS[name](model, mixed)) for model in (mixed_on_gpu, mixed_model))
    assert len(found.splitlines()) == len(expected.splitlines())
    assert "nan" not in found.lower() or "nan" in expected.lower()


@pytest.mark.parametrize("transformer", ["affine", "spline"])
def test_flows_agree_and_train(curved, transformer):
    flow, x = cnf.CausalFlow(CURVED_GRAPH, transformer=transformer), torch.tensor(curved.to_numpy()).float()
    twin, rows = on_gpu(flow), x.cuda()
    with host_syncs() as syncs:
        log_density, back = twin.distribution().log_prob(rows), twin(twin.inv(rows))
    assert not syncs
    assert torch.allclose(log_density.cpu(), flow.distribution().log_prob(x), rtol=1e-3, atol=1e-3)
    assert torch.allclose(back, rows, atol=1e-3)

    def model():
        pyro.module("flow", twin)
        with pyro.plate("rows", len(rows)):
            pyro.sample("x", twin.distribution(), obs=rows)

    svi = SVI(model, lambda: None, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    losses = [svi.step() for _ in range(30)]
    assert losses[-1] < losses[0]


def test_backdoor_agrees():
    z = torch.randn(2000, 2)
    x = z + torch.randn(2000, 2)
    y = 2 * x - z.abs() + torch.randn(2000, 2)
    expected = cnf.VariationalBackdoor().fit(x=x, y=y, z=z, seed=0).log_prob(y, do=x)
    found = cnf.VariationalBackdoor().fit(x=x.cuda(), y=y.cuda(), z=z.cuda(), seed=0).log_prob(y, do=x)
    assert found.is_cuda
    assert (found.cpu() - expected).abs().mean() < 0.1
