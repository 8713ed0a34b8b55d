"""Answers must not depend on how a table, its graph or its weights were written down, nor on the calling thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyro_causalnf as cnf
from pyro_causalnf.observations import canonical_order
from pyro_causalnf.observations.order import count_sketch

pytestmark = pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")

EDGES = [("age", "t"), ("site", "t"), ("age", "y"), ("site", "y"), ("t", "m"), ("m", "y"), ("t", "y"), ("y", "cured")]
T = ({"t": 1}, {"t": 0})
LIBRARIES = {"pandas": lambda frame: frame, "polars": pl.from_pandas, "pyarrow": pa.Table.from_pandas}


@cache
def table(has_missing):
    rng, n = np.random.default_rng(0), 240
    age, site = rng.integers(20, 70, n).astype(float), rng.choice(["north", "east", "south"], n)
    t = (rng.logistic(size=n) + (age - 45) / 20 + (site == "east") > 0) * 1
    m = t + rng.normal(size=n)
    y = t + m + age / 20 + (site == "south") + rng.normal(size=n)
    cured = np.where(y + rng.logistic(size=n) > 3.5, "yes", "no")
    frame = pd.DataFrame({"age": age, "site": site, "t": t, "m": m, "y": y, "cured": cured})
    if has_missing:
        frame[["site", "m", "y"]] = frame[["site", "m", "y"]].mask(rng.random((n, 3)) < 0.05)
    return frame.assign(w=rng.integers(500, 5000, n), row=np.arange(n))


def as_pandas(result):
    return result if isinstance(result, pd.DataFrame | pd.Series) else result.to_pandas()


def answers(data, edges):
    """Every answer about the whole table, and every exact answer about its rows, in the rows' first order."""
    scm, rows = cnf.fit(data, edges, weights="w", progress=False), as_pandas(data)
    back, whole = rows.row.argsort().to_numpy(), rows.notna().all(axis=1).to_numpy()
    effects = {
        "effect": scm.effect(data, "y", *T),
        "treated": scm.effect(data, "cured", *T, among=(rows.t == 1).to_numpy()),
        "policy": scm.effect(data, "y", {"t": (rows.age > 40).to_numpy() * 1}, method="model"),
        "shift": scm.effect(data, "y", {"age": lambda age: age + rows.row.to_numpy() % 3}, method="model"),
        "quantile": scm.effect(data, "y", *T, quantiles=0.5, method="model"),
        "doses": scm.dose_response(data, "y", "site", method="model"),
        "mediation": scm.mediation(data, "y", *T),
        "attribution": scm.attribution(data, "cured", *T),
        "sensitivity": scm.sensitivity(data, "m", *T, correlations=[0.3]),
    }
    found = {name: effect.to_frame().sort_index().to_numpy() for name, effect in effects.items()}
    found["per row"] = scm.effect(data, "y", *T, per_row=True).to_frame().to_numpy()[back]
    found["placebo"] = scm.placebo(data, "m", *T, repeats=1).effects.to_numpy()
    found["check"] = scm.check(data, held_out=True).to_frame().sort_index().astype(float).to_numpy()
    drawn = as_pandas(scm.sample(50, {"t": 1}, seed=0))
    found["sample"] = np.c_[drawn[["age", "m", "y"]].astype(float), drawn.site == "east", drawn.cured == "yes"]
    found["log_prob"] = np.where(whole, np.asarray(scm.log_prob(data)), 0)[back]
    found["counterfactual"] = np.where(whole, as_pandas(scm.counterfactual(data, T[0], seed=0)).y, 0)[back]
    found["abduct"] = np.where(whole, as_pandas(scm.abduct(data, seed=0)).y, 0)[back]
    return found


@cache
def reference(has_missing):
    return answers(table(has_missing), EDGES)


@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize(("seed", "library", "scale"), [(0, "pandas", 1e-3), (1, "polars", 7.3), (2, "pyarrow", 1e9)])
def test_no_answer_depends_on_how_the_input_is_written(has_missing, seed, library, scale):
    rng = np.random.default_rng(seed)
    frame = table(has_missing).sample(frac=1, random_state=rng).sample(frac=1, axis=1, random_state=rng)
    data = LIBRARIES[library](frame.assign(w=frame.w * scale).reset_index(drop=True))
    found = answers(data, [EDGES[at] for at in rng.permutation(len(EDGES))])
    expected = reference(has_missing)
    assert not [name for name in found if not np.allclose(found[name], expected[name], 1e-5, 1e-7, equal_nan=True)]


def test_imputed_cells_have_one_distribution_in_any_order():
    frame = table(False).drop(columns=["w", "row"])
    scm, rows = cnf.fit(frame, EDGES, progress=False), frame.head(3).assign(m=np.nan, y=np.nan)
    straight, turned = (scm.impute(part, num_samples=2000, seed=0) for part in (rows, rows.iloc[::-1, ::-1]))
    for summary in ("mean", "std"):
        first, second = (draws[["m", "y"]].groupby(level=0).agg(summary) for draws in (straight, turned))
        np.testing.assert_allclose(first, second, atol=0.15)


def test_a_seed_holds_while_other_threads_ask_and_draw():
    frame, stop = table(True), threading.Event()

    def ask(_=None):
        scm = cnf.fit(frame, EDGES[:4], progress=False)
        rows = scm.counterfactual(frame, {"age": 30}, seed=0)
        return scm.sample(1000, seed=0).y.sum(), rows.y.sum(), rows.t.sum(), scm.effect(frame, "y", {"age": 30}).low

    def draw():
        while not stop.wait(0.0005):
            torch.randn(3)

    alone = ask()
    with ThreadPoolExecutor(3) as pool:
        pool.submit(draw)
        try:
            assert [ask(), *pool.map(ask, range(2))] == [alone] * 3
        finally:
            stop.set()


cells = st.lists(st.tuples(*[st.sampled_from([0.0, -0.0, 1.0, 2.5, np.nan])] * 3), min_size=1, max_size=30)


@given(rows=cells, random=st.randoms())
def test_order_and_sketch_depend_only_on_the_rows(rows, random):
    first, second = (torch.tensor(some).double() for some in (rows, random.sample(rows, len(rows))))
    sorted_first, sorted_second = (x[canonical_order(x.T)].nan_to_num(9).tolist() for x in (first, second))
    assert sorted_first == sorted_second == sorted(first.nan_to_num(9).tolist())
    assert torch.equal(count_sketch(first.T), count_sketch(second.T + 0.0))


def test_the_distance_of_two_sketches_counts_the_rows_that_differ():
    columns = torch.randn(3, 5000, dtype=torch.float64)
    assert (count_sketch(columns) - count_sketch(columns[:, 1:])).square().sum() == 1
    assert (count_sketch(columns) - count_sketch(columns[:, 2000:])).square().sum() == pytest.approx(2000, rel=0.3)
