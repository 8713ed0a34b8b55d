"""Missing cells, parts of an exact relation, and large fits. Writes its tables into docs/benchmarks/tables.md."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import pyro_causalnf as cnf
from benchmarks.speed.clock import peak_gigabytes, timed
from benchmarks.study import Results, markdown, publish, threads

NODES = [f"x{index}" for index in range(10)]
CURVES = {"linear": lambda x: x, "curved": lambda x: x + np.sin(2 * x), "even": lambda x: x**2 + 0.5 * x - 1}
BATCH = 100_000
# How two parts are drawn, and what is computed from them.
RELATIONS = {
    "sum of normals": (lambda rng, n: (rng.normal(100, 20, n), rng.normal(50, 20, n)), np.add),
    "sum of counts": (lambda rng, n: (rng.poisson(30, n), rng.poisson(10, n)), np.add),
    "sum with zeros": (lambda rng, n: rng.gamma(2, 1, (2, n)) * (rng.random((2, n)) < 0.6), np.add),
    "product": (lambda rng, n: (rng.gamma(4, 1, n), rng.uniform(0, 1, n)), np.multiply),
    "body mass index": (lambda rng, n: (rng.lognormal(4.3, 0.2, n), rng.normal(1.7, 0.1, n)), lambda a, b: a / b**2),
}


def missing_cause(curve: str, seed: int, rows: int) -> dict[str, float]:
    """Errors in the mean of a cause that is missing in 70% of rows where its child is positive, and 5% elsewhere."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    y = CURVES[curve](x) + rng.normal(size=rows)
    data = pd.DataFrame({"x": np.where(rng.random(rows) < np.where(y > 0, 0.7, 0.05), np.nan, x), "y": y})
    record = {"dropped": data.x.mean() - x.mean()}
    with threads(1), timed(record, "seconds"):
        scm = cnf.fit(data, [("x", "y")], seed=seed, progress=False)
    return record | {"fitted": float(scm.mechanism("x")({}).mean) - x.mean()}


def parts(relation: str, rows: int) -> dict[str, float]:
    """Impute both parts of rows that the fitted model drew. A right posterior gives back the model's distribution."""
    draw, combine = RELATIONS[relation]
    a, b = draw(np.random.default_rng(100), rows)
    record: dict[str, float] = {}
    with threads(1):
        scm = cnf.fit(pd.DataFrame({"a": a, "b": b, "y": combine(a, b)}), [("a", "y"), ("b", "y")], progress=False)
        drawn = scm.sample(rows, seed=101)
        with timed(record, "seconds"):
            filled = scm.impute(drawn[["y"]], seed=102)
    return record | {
        "miss": float((combine(filled.a, filled.b) - filled.y).abs().median() / drawn.y.std()),
        "distance": float(stats.ks_2samp(filled.a, scm.sample(100_000, seed=103).a).statistic),
    }


def chain_batches(rows: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    return (rng.normal(size=(min(BATCH, rows - start), len(NODES))).cumsum(1) for start in range(0, rows, BATCH))


def large_fit(source: str, rows: int) -> dict[str, float]:
    """Fit a linear chain. A table in memory is then queried on all its rows."""
    record: dict[str, float] = {}
    with threads(1), tempfile.TemporaryDirectory() as folder:
        if source == "parquet":
            data = folder
            for number, batch in enumerate(chain_batches(rows)):
                pd.DataFrame(batch, columns=NODES).to_parquet(Path(folder) / f"{number}.parquet")
        else:
            data = pd.DataFrame(np.concatenate(list(chain_batches(rows))), columns=NODES, copy=False)
        with timed(record, "fit"):
            scm = cnf.fit(data, list(pairwise(NODES)), progress=False)
        if source == "memory":
            with timed(record, "counterfactual"):
                scm.counterfactual(data, {"x0": 0.5})
    return record | {"peak_gb": peak_gigabytes()}


def in_new_process(source: str, rows: int) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(large_fit, source, rows).result()


def missing_table(runs: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "Seeds": ("fitted", "size"),
        "Bias": ("fitted", "mean"),
        "Its standard error": ("fitted", "sem"),
        "Bias if rows are dropped": ("dropped", "mean"),
        "CPU seconds per fit": ("seconds", "mean"),
    }
    return runs.groupby("curve").agg(**columns).round(3).rename_axis("Child").reset_index()


def parts_table(runs: pd.DataFrame) -> pd.DataFrame:
    names = {"relation": "Relation", "miss": "Miss", "distance": "Distance", "seconds": "CPU seconds"}
    return runs[list(names)].rename(columns=names)


def sizes_table(runs: pd.DataFrame) -> pd.DataFrame:
    names = {"source": "Source", "rows": "Rows", "fit": "Fit", "counterfactual": "Counterfactual", "peak_gb": "Peak GB"}
    return runs.astype({"rows": float}).sort_values(["source", "rows"])[list(names)].rename(columns=names)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, kept apart; the report is printed")
    quick = parser.parse_args(arguments).quick
    missing, sizes = Results("missing", ["curve", "seed"], quick), Results("sizes", ["source", "rows"], quick)
    for curve in CURVES:
        for seed in range(1 if quick else 10):
            missing.ensure([curve, seed], partial(missing_cause, curve, seed, 300 if quick else 3000))
    relations = Results("parts", ["relation"], quick)
    for relation in list(RELATIONS)[: 1 if quick else None]:
        relations.ensure([relation], partial(parts, relation, 300 if quick else 2000))
    for rows in [1000] if quick else [10**6, 10**7]:
        for source in ("parquet", "memory"):
            sizes.ensure([source, rows], partial(in_new_process, source, rows))
    sections = {
        "missing": missing_table(missing.table()),
        "parts": parts_table(relations.table()),
        "sizes": sizes_table(sizes.table()),
    }
    publish("tables", {name: markdown(table) for name, table in sections.items()}, quick)


if __name__ == "__main__":
    main()
