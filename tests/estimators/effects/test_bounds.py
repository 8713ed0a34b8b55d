"""Bounds against their closed forms, and the benchmarks of a sensitivity analysis against a hidden confounder."""

import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf

GRAPH = cnf.CausalGraph([("z", "t"), ("t", "y")], bidirected=[("t", "y")])
ONE = {"do": {"t": 1}, "versus": {"t": 0}}


def counted(counts):
    cells = pd.MultiIndex.from_product([[0, 1]] * 3, names=["z", "t", "y"]).to_frame(index=False)
    return cells.assign(n=np.ravel(counts))


# Sommer and Zeger's trial of vitamin A, as Balke and Pearl (1997) tabulate it.
VITAMIN = counted([74, 11514, 0, 0, 34, 2385, 12, 9663])


@pytest.fixture(scope="module")
def scm(fit):
    return fit(VITAMIN, GRAPH, counts="n")


def test_the_published_bounds_for_vitamin_a(scm):
    found = scm.bounds(VITAMIN, "y", **ONE, instrument="z")
    assert (found.lower, found.upper) == pytest.approx((-0.1946, 0.0054), abs=1e-4)
    assert -0.21 < found.low < found.lower - 0.005 and found.upper + 0.001 < found.high < 0.01


def test_manskis_bounds_and_their_sampling_error(scm):
    found, rows = scm.bounds(VITAMIN, "y", **ONE), VITAMIN.n.sum()
    agree = VITAMIN.n[VITAMIN.t == VITAMIN.y].sum() / rows
    assert (found.lower, found.upper) == pytest.approx((agree - 1, agree))
    assert found.high - found.upper == pytest.approx(1.96 * (agree * (1 - agree) / rows) ** 0.5, rel=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_the_bounds_hold_the_effect_of_any_mix_of_types(scm, seed):
    types = np.random.default_rng(seed).dirichlet(np.full(16, 0.2)).reshape(2, 2, 2, 2)
    shares = np.zeros((2, 2, 2))
    for (*takes, y0, y1), share in np.ndenumerate(types):
        for z, t in enumerate(takes):
            shares[z, t, (y0, y1)[t]] += share
    table, truth = counted((1e7 * shares).round()), types[..., 0, 1].sum() - types[..., 1, 0].sum()
    wide, narrow = (scm.bounds(table, "y", **ONE, instrument=instrument) for instrument in (None, "z"))
    assert (np.diff([wide.lower, narrow.lower, truth, narrow.upper, wide.upper]) > -1e-6).all()


def test_rows_that_contradict_the_instrument_are_refused(scm):
    with pytest.raises(ValueError, match="instrumental inequality"):
        scm.bounds(counted([800, 50, 100, 50, 50, 800, 50, 100]), "y", **ONE, instrument="z")


def test_a_numeric_outcome_needs_limits(fit):
    z, u = np.random.default_rng(0).normal(size=(2, 500))
    df = pd.DataFrame({"z": z, "t": (3 * z + u > 0) * 1}).assign(y=lambda df: df.t + np.tanh(u))
    scm = fit(df, GRAPH)
    found = scm.bounds(df, "y", **ONE, limits=(-1, 2))
    assert found.lower == pytest.approx((df.y.where(df.t == 1, -1) - df.y.where(df.t == 0, 2)).mean())
    narrow = scm.bounds(df, "y", **ONE, limits=(-1, 2), instrument="z")
    assert 0 < narrow.low < 1 < narrow.high < found.upper
    with pytest.raises(ValueError, match="limits="):
        fit(df.assign(y=u), GRAPH).bounds(df.assign(y=u), "y", **ONE)
    with pytest.raises(ValueError, match="outside limits"):
        scm.bounds(df, "y", **ONE, limits=(0, 1))
    with pytest.raises(ValueError, match="'z' is continuous"):
        scm.bounds(df, "t", {"z": 1}, {"z": 0})


@pytest.mark.parametrize("selected", [False, True])
def test_tian_and_pearls_bounds(fit, selected):
    df = pd.DataFrame({"t": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [6000, 4000, 3000, 7000]})
    found = fit(df, [("t", "y")], counts="n").attribution(df, "y", **ONE, selected_on_outcome=selected)
    assert found.lower.tolist() == pytest.approx([3 / 7, 3 / 6, 0.3], abs=0.01)
    assert found.upper.tolist() == pytest.approx([6 / 7, 1, 0.6], abs=0.01)
    assert "upper bound" in repr(found)


@pytest.mark.parametrize("is_binary", [False, True])
def test_a_benchmark_is_the_correlation_that_hiding_the_confounder_leaves(fit, is_binary):
    a, b, u, v = np.random.default_rng(0).normal(size=(4, 3000))
    t = a + 0.3 * b + u
    df = pd.DataFrame({"a": 0.8 * b + a, "b": b, "t": (t > 0) * 1 if is_binary else t})
    df["y"] = df.t - a + 0.3 * b + v
    edges = [("b", "t"), ("b", "y"), ("t", "y")]
    found = fit(df, [*edges, ("b", "a"), ("a", "t"), ("a", "y")]).sensitivity(df, "y", **ONE, correlations=[0])
    assert found.benchmarks["a"] == pytest.approx(-0.5, abs=0.04) and " a -0." in repr(found)
    hidden = fit(df, edges).sensitivity(df, "y", **ONE, correlations=[found.benchmarks["a"]])
    assert hidden.estimate.iloc[0] == pytest.approx(1, abs=0.15)
