"""Two real tables with accepted answers, both shipped by `causaldata`."""

import time

import pandas as pd
from causaldata import cps_mixtape, nhefs_complete, nsw_mixtape

import pyro_causalnf as cnf

__all__ = ["SEEDS", "run_real"]

SEEDS = {"nhefs": range(5), "lalonde": range(1)}


def run_real(name: str, seed: int) -> dict[str, float]:
    """Fit a table, and return its effect with the time that both steps took."""
    if name == "nhefs":
        table, treatment, outcome, among = nhefs_complete.load_pandas().data, "qsmk", "wt82_71", None
        causes = ["sex", "race", "age", "education", "smokeintensity", "smokeyrs", "exercise", "active", "wt71"]
    else:
        table = pd.concat([nsw_mixtape.load_pandas().data.query("treat == 1"), cps_mixtape.load_pandas().data])
        treatment, outcome, among = "treat", "re78", "treat"
        causes = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
    graph = [(cause, node) for cause in causes for node in (treatment, outcome)] + [(treatment, outcome)]
    start = time.process_time()
    scm = cnf.fit(table, graph, seed=seed, progress=False)
    effect = scm.effect(table, outcome, {treatment: 1}, {treatment: 0}, among=among, seed=seed)
    return {
        "Estimate": effect.estimate,
        "Low": effect.low,
        "High": effect.high,
        "CPU seconds": time.process_time() - start,
    }
