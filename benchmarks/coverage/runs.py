"""One simulated study: fit, ask each query, and compare its interval with the truth."""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

import pyro_causalnf as cnf
from benchmarks.coverage.aipw import aipw
from benchmarks.coverage.designs import CONFOUNDERS, DESIGNS, lottery
from benchmarks.coverage.learners import mechanisms

__all__ = ["run_study"]

_CONTRAST = {"outcome": "y", "do": {"t": 1.0}, "versus": {"t": 0.0}}
# In these designs the confounders determine each row's effect.
_ADDITIVE = ("linear", "heterogeneous", "continuous-treatment", "thresholds", "oblique-modifier", "kinked-dose")
_NEW_ROWS = 200


def run_study(name: str, seed: int, learner: str = "search") -> dict[str, float]:
    """Return each query's error, the width of its interval, and whether that covers the truth."""
    design, scores = DESIGNS[name], {}
    table, truth = design.study(seed), design.truth

    def score(query: str, estimate: float, low: float, high: float, target: str = "average") -> None:
        found = {"error": estimate - truth[target], "width": high - low, "covers": low <= truth[target] <= high}
        scores.update({f"{query}.{figure}": float(value) for figure, value in found.items()})

    def effect(rows: pd.DataFrame, among: object = None, **options: object) -> tuple[float, float, float]:
        found = scm.effect(rows, **_CONTRAST, among=rows["t"] == 1 if design.among_treated else among, **options)
        return found.estimate, found.low, found.high

    with warnings.catch_warnings(action="ignore", category=cnf.CausalWarning):
        start = time.process_time()
        chosen = mechanisms(learner, design, table["y"].nunique() == 2, seed)
        scm = cnf.fit(table, design.graph, mechanisms=chosen, seed=seed, progress=False)
        score("fitted", *effect(table))
        scores |= {"rows": len(table), "seconds": time.process_time() - start}
        score("new", *effect(design.simulate(len(table), seed + 10**6).drop(columns=["y", "m"], errors="ignore")))
        if name in _ADDITIVE:
            world = partial(design.simulate, _NEW_ROWS, seed + 2 * 10**6)
            own = world(t=1.0)["y"] - world(t=0.0)["y"]
            found = scm.effect(world()[CONFOUNDERS], **_CONTRAST, per_row=True)
            scores["rows.error"] = float(((found.estimate - own) ** 2).mean() ** 0.5)
            scores["rows.width"] = float((found.high - found.low).mean())
            scores["rows.covers"] = float(((found.low <= own) & (own <= found.high)).mean())
        if learner != "search":
            return scores
        if name == "nonlinear-confounding":
            score("half", *effect(table.iloc[::2]))
        if name == "heterogeneous":
            score("quartile", *effect(table, quantiles=0.75), "quartile")
            coin, picked = np.random.default_rng([seed, 2]).random(len(table)) < 0.5, lottery(table, seed)
            score("coin", *effect(table, coin))
            score("lottery", *effect(table, picked), "lottery")
            score("filtered", *effect(table[picked]), "lottery")
        if name == "mediator":
            parts = scm.mediation(table, **_CONTRAST).to_frame()
            for part in ("direct", "indirect"):
                score(part, *parts.loc[part].iloc[:3], part)
    if table["t"].nunique() == 2:
        estimate, error = aipw(table, design.among_treated, seed)
        score("aipw", estimate, *stats.norm.interval(0.95, estimate, error))
    return scores
