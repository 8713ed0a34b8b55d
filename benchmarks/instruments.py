"""Instruments on designs with strong confounding, and on two real studies.

python -m benchmarks.instruments coverage --repeats 100
python -m benchmarks.instruments demand
python -m benchmarks.instruments bounds --repeats 100
python -m benchmarks.instruments real
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import norm

import pyro_causalnf as cnf

JOBS = Path(__file__).parents[2] / "shared" / "data" / "jobs2" / "jobs.csv.gz"


def graph(instrument="z", treatment="t", outcome="y", covariates=("x",), tied=False):
    children = [treatment, outcome, *[instrument] * tied]
    edges = [(instrument, treatment), (treatment, outcome), *((x, child) for x in covariates for child in children)]
    return cnf.CausalGraph(edges, bidirected=[(treatment, outcome)])


def two_stage(df, instrument="z", treatment="t", outcome="y", covariates=("x",)):
    """Return the slope of two-stage least squares, and its robust standard error."""
    z, t = (
        np.column_stack([df[[first, *covariates]], np.ones(len(df))]).astype(float) for first in (instrument, treatment)
    )
    weights = np.linalg.solve(z.T @ t, z.T)
    slopes = weights @ df[outcome].to_numpy(float)
    return slopes[0], np.linalg.norm(weights[0] * (df[outcome] - t @ slopes))


def draw(name, rows, seed):
    """Return a design's table, and the true effect of t = 1 against t = 0 (on compliers, if t is binary)."""
    rng = np.random.default_rng(seed)
    z, x, u, a, b = rng.normal(size=(5, rows))
    if name in ("linear", "weak", "irrelevant"):
        t = {"linear": 0.5, "weak": 3 / rows**0.5, "irrelevant": 0}[name] * z + 0.5 * x + u + 0.3 * a
        y, truth = t + x + 2 * u + b, 1.0
    elif name == "skewed":
        u = rng.exponential(size=rows) - 1
        z = (z > 0) * 1.0
        t = z + 0.5 * x + u + 0.3 * a
        y, truth = t + x + 2 * u + b, 1.0
    elif name == "curved":
        t = z + 0.5 * x + u + 0.3 * a
        y, truth = 2 * np.sin(t) + 0.25 * t**2 + x + 3 * u + 0.5 * b, 2 * np.sin(1) + 0.25
    elif name == "interacting":
        t = np.tanh(2 * z) * 1.5 + np.cos(x) + np.exp(0.25 * z) * u - 0.5
        y, truth = t * (1 + 0.5 * x + 0.5 * u) + 2 * u + u**2 + 0.5 * b, 1.0
    elif name == "tied":
        z = np.sin(2 * x) + z
        t = z + x**2 / 2 + u - 0.5
        y, truth = 2 * np.tanh(t) + 2 * np.sin(2 * x) + 3 * u + b, 2 * np.tanh(1)
    elif name == "binary outcome":
        t = z + 0.5 * x + u
        y, truth = (0.5 * t + 0.5 * x + 1.5 * u + b > 0) * 1, norm.cdf(0.5 / 3.5**0.5) - 0.5
    elif name == "judges":
        codes = rng.integers(25, size=rows)
        z = np.array([f"judge {code}" for code in codes])
        t = 0.25 * np.sin(codes) + 0.5 * x + u + 0.3 * a
        y, truth = t + x + 2 * u + b, 1.0
    else:
        z = (np.sin(2 * x) + z > 0) * 1
        t = (1.5 * z + 0.5 * x + u > 0.75) * 1
        y = t * (1 + 0.5 * u + x**2) + 2 * np.sin(2 * x) + 2 * u + b
        many_x, many_u = np.random.default_rng(0).normal(size=(2, 10**6))
        truth = (1 + 0.5 * many_u + many_x**2)[np.abs(0.5 * many_x + many_u) < 0.75].mean()
    return pd.DataFrame({"z": z, "x": x, "t": t, "y": y}), truth


DESIGNS = [
    "linear",
    "skewed",
    "weak",
    "irrelevant",
    "judges",
    "curved",
    "interacting",
    "tied",
    "binary outcome",
    "compliers",
]


def coverage(names, rows, seeds):
    for name in names:
        records = []
        for seed in seeds:
            df, truth = draw(name, rows, seed)
            scm, start = cnf.fit(df, graph(tied=name in ("tied", "compliers")), progress=False), time.process_time()
            e = scm.effect(df, "y", do={"t": 1}, versus={"t": 0}, instrument="z")
            seconds = time.process_time() - start
            rival = np.nan if name == "judges" else two_stage(df)[0]
            naive = two_stage(df, instrument="t")[0]
            records.append(
                [
                    e.estimate - truth,
                    rival - truth,
                    naive - truth,
                    e.low <= truth <= e.high,
                    e.standard_error,
                    e.first_stage_f,
                    seconds,
                ]
            )
        error, rival, naive, covered, standard_error, strength, seconds = np.array(records, dtype=float).T
        print(
            f"{name}: covered {covered.mean():.0%} of {len(error)}; "
            f"bias {error.mean():.3f} (least squares {naive.mean():.3f}); "
            f"RMSE {np.mean(error**2) ** 0.5:.3f} (two-stage {np.mean(rival**2) ** 0.5:.3f}); "
            f"median standard error {np.median(standard_error):.3f}, "
            f"F {np.median(strength):.0f}, {np.median(seconds):.1f} CPU s",
            flush=True,
        )


def demand(rows, seeds):
    """The design of Hartford et al. (2017). Each row is set to a random point of their grid."""

    def season(t):
        return 2 * ((t - 5) ** 4 / 600 + np.exp(-4 * (t - 5) ** 2) + t / 10 - 2)

    def sales(p, t, s):
        return 100 + (10 + p) * s * season(t) - 2 * p

    for seed in seeds:
        rng = np.random.default_rng(seed)
        s, t, (c, v, e) = rng.integers(1, 8, rows), rng.uniform(0, 10, rows), rng.normal(size=(3, rows))
        p = 25 + (c + 3) * season(t) + v
        df = pd.DataFrame({"c": c, "t": t, "s": s, "p": p, "y": sales(p, t, s) + 0.5 * v + 0.75**0.5 * e})
        edges = [("c", "p"), ("t", "p"), ("t", "y"), ("s", "y"), ("p", "y")]
        scm, start = cnf.fit(df, cnf.CausalGraph(edges, bidirected=[("p", "y")]), progress=False), time.process_time()
        axes = {"p": np.linspace(10, 25, 20), "t": np.linspace(0, 10, 20), "s": np.arange(1, 8)}
        grid = {name: rng.choice(axis, rows) for name, axis in axes.items()}
        found = scm.effect(df, "y", do=grid, instrument="c", per_row=True).arms.estimate["do"]
        print(f"MSE {np.mean((found - sales(**grid)) ** 2):.1f}, {time.process_time() - start:.1f} CPU s", flush=True)


def bounds(rows, seeds):
    """How often the interval holds the whole true range, for random mixes of the 16 types of row."""
    cells = pd.MultiIndex.from_product([[0, 1]] * 3, names=["z", "t", "y"]).to_frame(index=False)
    scm = cnf.fit(cells.assign(n=10), graph(covariates=()), counts="n", progress=False)
    covered, margins = [], []
    for seed in seeds:
        rng, shares = np.random.default_rng(seed), np.zeros((2, 2, 2))
        for (*takes, y0, y1), share in np.ndenumerate(rng.dirichlet(np.full(16, 0.3)).reshape(2, 2, 2, 2)):
            for z, t in enumerate(takes):
                shares[z, t, (y0, y1)[t]] += share / 2
        true, found = (
            scm.bounds(cells.assign(n=counts), "y", do={"t": 1}, versus={"t": 0}, instrument="z")
            for counts in ((1e8 * shares.ravel()).round(), rng.multinomial(rows, shares.ravel()))
        )
        covered.append(found.low <= true.lower and true.upper <= found.high)
        margins.append((found.high - found.upper + found.lower - found.low) / 2)
    print(f"covered {np.mean(covered):.0%} of {len(covered)}; mean margin {np.mean(margins):.3f}")


def real(jobs):
    from causaldata import close_college

    card = close_college.load_pandas().data.dropna()
    studies = [
        (
            card,
            ("nearc4", "educ", "lwage", ("exper", "black", "south", "married", "smsa")),
            True,
            {"educ": lambda years: years + 1},
            None,
        ),
        (
            pd.read_csv(jobs),
            ("treat", "comply", "depress2", ("depress1", "econ_hard", "sex", "age")),
            False,
            {"comply": 1},
            {"comply": 0},
        ),
    ]
    for df, roles, tied, do, versus in studies:
        scm = cnf.fit(df, graph(*roles, tied), progress=False)
        print(scm.effect(df, roles[2], do, versus, instrument=roles[0]))
        print("Two-stage least squares: {:.3f}, standard error {:.3f}\n".format(*two_stage(df, *roles)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["coverage", "demand", "bounds", "real"])
    parser.add_argument("--designs", nargs="+", default=DESIGNS, choices=DESIGNS)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=Path, default=JOBS, help="the JOBS II table")
    given = parser.parse_args()
    warnings.simplefilter("ignore", cnf.CausalWarning)
    repeats = range(given.first_seed, given.first_seed + given.repeats)
    if given.study == "coverage":
        coverage(given.designs, given.rows, repeats)
    elif given.study == "demand":
        demand(given.rows, repeats)
    elif given.study == "bounds":
        bounds(given.rows, repeats)
    else:
        real(given.jobs)
