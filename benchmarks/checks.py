"""False alarms and power of `scm.check`. Run `python -m benchmarks.checks`."""

import argparse
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

import pyro_causalnf as cnf
from benchmarks.study import Results, markdown, publish, threads

GRAPH = [("a", "b"), ("a", "c"), ("b", "d"), ("c", "d"), ("d", "e")]
DESIGNS = ("linear", "nonlinear", "mixed")
# Each fault ties a pair that the graph keeps apart.
FAULTS = {"none": set(), "missing edge": {"b", "e"}, "hidden cause": {"b", "c"}}
ROWS = 1_000
STRENGTH = 0.25


def simulate(design: str, fault: str, rows: int, rng: np.random.Generator) -> pd.DataFrame:
    a, noise_b, noise_c, noise_d, noise_e = rng.normal(size=(5, rows))
    if fault == "hidden cause":
        noise_c = STRENGTH * noise_b + np.sqrt(1 - STRENGTH**2) * noise_c
    if design == "linear":
        b, c = a + noise_b, -0.5 * a + noise_c
        d = b + c + noise_d
    elif design == "nonlinear":
        b, c = np.sin(2 * a) + np.exp(0.3 * a) * noise_b, 0.5 * a**2 + np.exp(0.5 * noise_c)
        d = np.tanh(b) * c + noise_d
    else:
        b, c = (a + noise_b > 0).astype(int), np.floor(np.exp(1 + 0.3 * a + 0.5 * noise_c)).astype(int)
        d = (np.stack([b, 0.3 * c - 1, 0 * b]) + rng.gumbel(size=(3, rows))).argmax(0)
    e = d + noise_e + (fault == "missing edge") * STRENGTH * b / b.std()
    return pd.DataFrame({"a": a, "b": b, "c": c, "d": np.array(["x", "y", "z"])[d] if design == "mixed" else d, "e": e})


def run(design: str, fault: str, seed: int) -> dict[str, float]:
    rng = np.random.default_rng([seed, DESIGNS.index(design), list(FAULTS).index(fault)])
    draw = partial(simulate, design, fault, rng=rng)
    tables = {"training": draw(ROWS), "new": draw(ROWS), "many new": draw(5 * ROWS)}
    model = cnf.fit(tables["training"], GRAPH, seed=seed, progress=False)
    scores = {}
    for name, table in tables.items():
        result = model.check(table, seed=seed)
        largest = result.tests.iloc[0]
        scores[f"alarm {name}"] = float(not result.passed)
        scores[f"named {name}"] = float(not result.passed and {largest["node"], largest["other"]} == FAULTS[fault])
    return scores


def tabulate(runs: pd.DataFrame, scores: list[str]) -> str:
    groups = runs.groupby(["fault", "design"])
    table = groups.size().rename("Studies").to_frame()
    for name, title in {"training": "Training rows", "new": "1,000 new rows", "many new": "5,000 new rows"}.items():
        counts = groups[[f"{score} {name}" for score in scores]].sum().astype(int).astype(str)
        table[title] = counts.agg(" / ".join, axis=1)
    return markdown(table.reset_index().rename(columns=str.capitalize))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--right", type=int, default=40, help="studies per design on the right graph")
    parser.add_argument("--faulty", type=int, default=10, help="studies per design and fault")
    options = parser.parse_args()
    results = Results("checks", ["design", "fault", "seed"])
    with threads(1):
        for seed, design, fault in product(range(max(options.right, options.faulty)), DESIGNS, FAULTS):
            if seed < (options.right if fault == "none" else options.faulty):
                results.ensure((design, fault, seed), partial(run, design, fault, seed))
    runs = results.table()
    right = runs["fault"] == "none"
    sections = {"alarms": tabulate(runs[right], ["alarm"]), "power": tabulate(runs[~right], ["alarm", "named"])}
    publish("checks", sections, quick=False)


if __name__ == "__main__":
    main()
