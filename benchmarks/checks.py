"""False alarms and power of `scm.check`. Run `python -m benchmarks.checks`."""

import argparse
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_causalnf as cnf
from benchmarks.study import Results, markdown, publish, threads

GRAPH = [("a", "b"), ("a", "c"), ("b", "d"), ("c", "d"), ("d", "e")]
DESIGNS = ("linear", "nonlinear", "mixed")
# Each fault ties a pair that the graph keeps apart.
FAULTS = {"none": set(), "missing edge": {"b", "e"}, "hidden cause": {"b", "c"}}
ROWS = 1_000
STRENGTH = 0.25
PARENTS = ["t", "x", "z", "code", "day"]
# Each adds a term that a linear mechanism misses, which is then scaled to a standard deviation of STRENGTH.
FORMS = {
    "code": lambda table, rng: rng.normal(size=30)[table["code"]],
    "season": lambda table, rng: np.sin(2 * np.pi * (table["day"] / 365 + rng.random())),
    "threshold": lambda table, rng: table["x"] > rng.uniform(-1.5, 1.5),
    "band": lambda table, rng: (table["x"] - rng.uniform(-1, 1)).abs() < 0.25,
    "two thresholds": lambda table, rng: (table["x"] > rng.uniform(0, 1)) & (table["z"] < rng.uniform(-1, 0)),
    "treatment and two thresholds": lambda table, rng: table["t"] * (table["x"] > 0.5) * (table["z"] < -0.5),
}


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


def linear(parents: dict[str, torch.Tensor]) -> dist.Distribution:
    inputs = torch.stack(torch.broadcast_tensors(*(parents[name] for name in PARENTS)), -1)
    weights = pyro.param("weights", torch.zeros(len(PARENTS) + 2, dtype=torch.float64))
    return dist.Normal(inputs / inputs.new_tensor([1, 1, 1, 10, 500]) @ weights[2:] + weights[0], weights[1].exp())


def run_form(form: str, seed: int) -> dict[str, float]:
    """Fit a linear mechanism to an outcome that has one more term, or one wild cell, or neither."""
    rng = np.random.default_rng([seed, *form.encode()])
    x, z, noise = rng.normal(size=(3, 2 * ROWS))
    table = pd.DataFrame({"x": x, "z": z, "code": rng.integers(30, size=len(x)), "day": rng.uniform(0, 1825, len(x))})
    table["t"] = (x + rng.logistic(size=len(x)) > 0).astype(int)
    table["y"] = table["t"] + 10 * x - z + noise
    if form in FORMS:
        term = np.asarray(FORMS[form](table, rng), dtype=float)
        table["y"] += STRENGTH * term / term.std()
    elif form == "wild cell":
        table.loc[[0, ROWS], "y"] += 20
    graph = [("x", "t"), *((parent, "y") for parent in PARENTS)]
    model = cnf.fit(table[:ROWS], graph, mechanisms={"y": linear}, seed=seed, progress=False)
    scores = {}
    for name, rows in {"training": table[:ROWS], "new": table[ROWS:]}.items():
        tests = model.check(rows, seed=seed).tests.query("flagged")
        scores[f"alarm {name}"] = float(len(tests) > 0)
        scores[f"named {name}"] = float((tests["node"] == "y").any())
    return scores


def tabulate(runs: pd.DataFrame, scores: list[str]) -> str:
    groups = runs.groupby([key for key in ("fault", "design", "form") if key in runs])
    table = groups.size().rename("Studies").to_frame()
    for name, title in {"training": "Training rows", "new": "1,000 new rows", "many new": "5,000 new rows"}.items():
        if f"alarm {name}" in runs:
            counts = groups[[f"{score} {name}" for score in scores]].sum().astype(int).astype(str)
            table[title] = counts.agg(" / ".join, axis=1)
    return markdown(table.reset_index().rename(columns=str.capitalize))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--right", type=int, default=40, help="studies per design on the right graph")
    parser.add_argument("--faulty", type=int, default=10, help="studies per design and fault")
    options = parser.parse_args()
    results, forms = Results("checks", ["design", "fault", "seed"]), Results("checks-forms", ["form", "seed"])
    with threads(1):
        for seed, design, fault in product(range(max(options.right, options.faulty)), DESIGNS, FAULTS):
            if seed < (options.right if fault == "none" else options.faulty):
                results.ensure((design, fault, seed), partial(run, design, fault, seed))
        for form in ("none", *FORMS, "wild cell"):
            for seed in range(options.right if form == "none" else options.faulty):
                forms.ensure((form, seed), partial(run_form, form, seed))
    runs = results.table()
    right = runs["fault"] == "none"
    sections = {"alarms": tabulate(runs[right], ["alarm"]), "power": tabulate(runs[~right], ["alarm", "named"])}
    sections["forms"] = tabulate(forms.table(), ["alarm", "named"])
    publish("checks", sections, quick=False)


if __name__ == "__main__":
    main()
