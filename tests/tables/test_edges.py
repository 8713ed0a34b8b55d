"""Bounds are inferred where the data stop abruptly at a round number, and nowhere else."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

import pyro_causalnf as cnf
from pyro_causalnf.tables.schema import Schema

INF = math.inf
N = 2000
EDGE = cnf.CausalGraph([("x", "y")])


def domain(y, x=None, counts=None, intervened=None):
    cells = {"y": pd.Series(y, name="y")} | ({} if x is None else {"x": pd.Series(x, name="x")})
    graph = cnf.CausalGraph(nodes=["y"]) if x is None else EDGE
    return Schema.infer(cells, {}, intervened or {}, False, "pandas", counts, graph).columns["y"].domain


@pytest.mark.parametrize(
    ("make", "bounds"),
    [
        (lambda r: r.uniform(2, 5, N), (2, 5)),
        (lambda r: r.uniform(2, 5, N).round(2), (2, 5)),
        (lambda r: r.uniform(-1, 1, N).astype("float32"), (-1, 1)),
        (lambda r: r.uniform(2e-9, 5e-9, N), (2e-9, 5e-9)),
        (lambda r: r.integers(300, 851, N), (300, 850)),
        (lambda r: 50 + r.exponential(size=N), (50, INF)),
        (lambda r: r.uniform(-7, 0, N), (-7, 0)),
    ],
)
def test_an_abrupt_round_edge_is_a_bound(rng, make, bounds):
    found = domain(make(rng))
    assert (found.lower, found.upper) == pytest.approx(bounds, rel=1e-8, abs=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda r: r.normal(r.uniform(20, 50), size=N),
        lambda r: r.normal(r.uniform(20, 50), size=N).round(1),
        lambda r: r.lognormal(r.uniform(0, 4), size=N),
        lambda r: r.normal(20, 0.3, N) + r.choice([-4, 0, 4], N, p=[0.1, 0.8, 0.1]),
        lambda r: r.normal(20, 2, 20).round(1).repeat(100),
        lambda r: r.uniform(20, 50, 60),
    ],
    ids=["normal", "rounded", "lognormal", "outlying clusters", "repeated", "few rows"],
)
def test_no_bound_is_made_up(rng, make):
    assert all(found.lower <= 0 and found.upper == INF for found in (domain(make(rng)) for _ in range(30)))


def test_edges_depend_on_neither_the_order_of_rows_nor_their_tallying(rng):
    x, noise = rng.normal(size=(2, N))
    y, counts = np.round(2 + 3 * ndtr(0.6 * x + 0.8 * noise), 2), rng.integers(0, 4, N)
    order = rng.permutation(counts.sum())
    assert domain(y, x, counts) == domain(y.repeat(counts)[order], x.repeat(counts)[order])
    assert domain(y, x, counts).upper == 5


def test_the_range_of_an_experiment_is_no_bound(rng):
    was_set = np.arange(N) < N / 2
    y = np.where(was_set, rng.uniform(10, 30, N), rng.normal(20, size=N))
    assert domain(y, intervened={"y": was_set}) == cnf.Domain()


def test_samples_and_counterfactuals_stay_inside_and_new_rows_are_possible(rng):
    x, noise = rng.normal(size=(2, N))
    table = pd.DataFrame({"x": x, "y": 2 + 3 * ndtr(0.6 * x + 0.8 * noise)})
    model = cnf.fit(table, EDGE, progress=False)
    shifted = model.counterfactual(table, {"x": lambda x: x + 0.5}).y
    assert model.sample(20_000, seed=0).y.between(2, 5).all() and shifted.between(2, 5).all()
    assert np.abs(shifted - 2 - 3 * ndtr(0.6 * (x + 0.5) + 0.8 * noise)).mean() < 0.03
    assert np.isfinite(model.log_prob(pd.DataFrame({"x": [-2.0, 2.0], "y": [2 + 1e-6, 5 - 1e-6]}))).all()


@pytest.mark.parametrize(("start", "slope"), [(30, 0.5), (30, 2), (30, 20), (0, 2)])
def test_bounded_noise_still_extrapolates(rng, start, slope):
    x = rng.random(N)
    model = cnf.fit(pd.DataFrame({"x": x, "y": start + slope * x + 2 * rng.random(N)}), EDGE, progress=False)
    for far in (-1.0, 5.0):
        with pytest.warns(cnf.CausalWarning, match="extrapolation"):
            assert model.sample(2000, {"x": far}, seed=0).y.mean() == pytest.approx(start + 1 + slope * far, abs=0.4)
