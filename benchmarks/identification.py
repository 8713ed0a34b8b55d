"""Bias and coverage of effects that no adjustment identifies: python -m benchmarks.identification [designs]."""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import pyro_causalnf as cnf


def front_door(rng, n, t=None):
    u, a, b, c = rng.normal(size=(4, n))
    t = u + 0.7 * a if t is None else np.full(n, t)
    m = np.tanh(t) + 0.3 * t + 0.7 * b
    return {"t": t, "m": m, "y": m + 0.4 * m**2 + 2 * u + 0.5 * m * u + 0.5 * c}


def binary_front_door(rng, n, t=None):
    u, z, a, b, c = rng.normal(size=(5, n))
    t = 1.0 * (1.5 * u + 0.5 * z + a > 0) if t is None else np.full(n, t)
    m = 1.0 * (1.5 * t - 0.7 + 0.5 * z + b > 0)
    return {"z": z, "t": t, "m": m, "y": 1.0 * (m * (1 + 0.5 * z) + 1.5 * u - 0.5 + c > 0)}


def napkin(rng, n, t=None):
    u, v, a, b, c, d = rng.normal(size=(6, n))
    w = u + v + 0.5 * a
    z = np.tanh(w) + b
    t = z + 1.5 * v + 0.7 * c if t is None else np.full(n, t)
    return {"w": w, "z": z, "t": t, "y": np.sin(t) + 0.2 * t**2 - 3 * u + 0.5 * d}


def binary_napkin(rng, n, t=None):
    u, v, a, b, c = rng.normal(size=(5, n))
    w = u + v + 0.5 * a
    z = 1.0 * (rng.random(n) < expit(w))
    t = 1.0 * (2 * z - 1 + 0.5 * v + b > 0) if t is None else np.full(n, t)
    return {"w": w, "z": z, "t": t, "y": t * (1 + 0.5 * u) + 3 * u + 0.5 * c}


def decaflow_napkin(rng, n, t=None):
    u, v, a, b, c, d = rng.normal(size=(6, n))
    w = 4 * u - 2 * v + a
    z = w + 0.5 * b
    t = -0.5 * z + 1.75 * v * c if t is None else np.full(n, t)
    return {"w": w, "z": z, "t": t, "y": 4 * u + t**2 + d}


FRONT_DOOR, NAPKIN = "t -> m -> y; t <-> y", "w -> z -> t -> y; t <-> w <-> y"
# Each design's graph, and the two values of t to compare.
DESIGNS = {
    front_door: (FRONT_DOOR, 1.0, -1.0),
    binary_front_door: (FRONT_DOOR + "; z -> {t m y}", 1.0, 0.0),
    napkin: (NAPKIN, 1.5, -1.5),
    binary_napkin: (NAPKIN, 1.0, 0.0),
    decaflow_napkin: (NAPKIN, 3.6, -3.6),
}


def run(design, rows, seed):
    text, high, low = DESIGNS[design]
    truth = np.subtract(*(design(np.random.default_rng(0), 10**6, t)["y"].mean() for t in (high, low)))
    table = pd.DataFrame(design(np.random.default_rng(seed), rows))
    query = table, "y", {"t": high}, {"t": low}
    scm = cnf.fit(table, cnf.read_graph(f"dag {{ {text} }}"), progress=False)
    start = time.process_time()
    effect = scm.effect(*query)
    return {
        "truth": truth,
        "error": effect.estimate - truth,
        "standard_error": effect.standard_error,
        "covered": effect.low < truth < effect.high,
        "seconds": time.process_time() - start,
    }


def naive_bias(design, truth):
    """Compare the rows whose t is near each value."""
    table = pd.DataFrame(design(np.random.default_rng(0), 10**6))
    return np.subtract(*(table.y[(table.t - t).abs() < 0.05].mean() for t in DESIGNS[design][1:])) - truth


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1000)
    args = parser.parse_args()
    warnings.simplefilter("ignore", cnf.CausalWarning)
    for design in (design for design in DESIGNS if not args.designs or design.__name__ in args.designs):
        runs = pd.DataFrame([run(design, args.rows, args.seed + index) for index in range(args.runs)])
        mean = runs.mean()
        print(
            f"{design.__name__}: truth {mean.truth:.3f}, naive bias {naive_bias(design, mean.truth):.3f}, "
            f"bias {mean.error:.3f}, RMSE {(runs.error**2).mean() ** 0.5:.3f}, SE {mean.standard_error:.3f}, "
            f"covered {runs.covered.sum()} of {len(runs)}, {mean.seconds:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
