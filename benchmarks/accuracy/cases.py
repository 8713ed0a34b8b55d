"""Hard cases: small and wide tables, queries off the data, wild tails, extreme units, and real networks.

Each takes a method and a seed, and gives its `error`.
"""

from collections.abc import Mapping
from dataclasses import replace

import networkx as nx
import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.accuracy.protocol import evaluate
from benchmarks.study import ROOT
from benchmarks.task import Estimator, Fit, Task
from benchmarks.truth.linear import linear_equation, read_network
from benchmarks.truth.paper import paper_scm
from benchmarks.truth.scm import TrueSCM
from pyro_causalnf import FlowSCM

__all__ = ["DATA", "far_intervention", "ihdp", "network", "refit_spread", "rescaled", "small_linear", "wild_tails"]

DATA = ROOT.parent / "shared" / "data"


def _task(truth: TrueSCM, rows: int, seed: int) -> Task:
    return Task(truth.graph, truth.draw(rows, np.random.default_rng([seed, 0])), seed, truth=truth)


def _chain(law: object = None) -> TrueSCM:
    links = {"b": linear_equation({"a": 2.0}, law=law), "c": linear_equation({"b": -0.5}, law=law)}
    return TrueSCM({"a": linear_equation({})} | links, targets=["a"])


def _dense_linear(seed: int) -> TrueSCM:
    rng = np.random.default_rng(seed)
    names = list("abcde")
    equations = {
        name: linear_equation({parent: rng.uniform(-1.5, 1.5) for parent in names[:index]})
        for index, name in enumerate(names)
    }
    return TrueSCM(equations, targets=names[:3])


def _row_effects(
    estimator: Estimator, table: pd.DataFrame, outcome: str, do: Mapping[str, float], versus: Mapping[str, float]
) -> pd.Series:
    return estimator.counterfactual(table, do=do)[outcome] - estimator.counterfactual(table, do=versus)[outcome]


def _expected_effects(estimator: Estimator, table: pd.DataFrame) -> np.ndarray:
    """E[y | t=1, covariates] - E[y | t=0, covariates]. The baselines' noise is additive, so it cancels by itself."""
    if not isinstance(estimator, FlowSCM):
        return _row_effects(estimator, table, "y", {"t": 1}, {"t": 0}).to_numpy()
    treated, control = (estimator.mechanism("y")(estimator.encode(table.assign(t=arm))).mean for arm in (1, 0))
    return (treated - control).numpy()


def ihdp(fit: Fit, seed: int) -> dict[str, float]:
    """Root mean squared error of the expected effect per person. The seed picks one of the five files."""
    covariates = [f"x{index}" for index in range(1, 26)]
    path = sorted((DATA / "ihdp").glob("*.csv"))[seed]
    table = pd.read_csv(path, names=["t", "y", "y_counterfactual", "mu0", "mu1", *covariates])
    graph = nx.DiGraph([("t", "y"), *((covariate, child) for covariate in covariates for child in "ty")])
    train = table[list(graph)]
    effects = _expected_effects(fit(Task(graph, train, seed)), train)
    return {"error": float(np.sqrt(np.mean((effects - (table.mu1 - table.mu0)) ** 2)))}


def small_linear(fit: Fit, seed: int) -> dict[str, float]:
    """Counterfactual error on 200 rows of a random linear SCM with all ten edges among five nodes."""
    return {"error": evaluate(fit, _task(_dense_linear(seed), 200, seed))["counterfactual"]}


def refit_spread(fit: Fit, seed: int) -> dict[str, float]:
    """The range of one effect over three fits that differ only in their seed, in standard errors of a mean."""
    task = _task(_dense_linear(seed), 200, seed)
    fits = [fit(replace(task, seed=fit_seed)) for fit_seed in range(3)]
    effects = [_row_effects(estimator, task.train, "e", {"a": 1.0}, {"a": 0.0}).mean() for estimator in fits]
    return {"error": float(np.ptp(effects) / task.train["e"].sem())}


def far_intervention(fit: Fit, seed: int) -> dict[str, float]:
    """Relative error of the mean of c under do(a=20), on a linear chain where a is standard normal."""
    task = _task(_chain(), 2000, seed)
    return {"error": float(abs(fit(task).counterfactual(task.train, do={"a": 20.0})["c"].mean() / -20 - 1))}


def wild_tails(fit: Fit, seed: int) -> dict[str, float]:
    """Relative error of the mean effect of a on c, on a linear chain with Student-t(1.5) noise."""
    task = _task(_chain(stats.t(1.5)), 5000, seed)
    return {"error": float(abs(_row_effects(fit(task), task.train, "c", {"a": 1.0}, {"a": 0.0}).mean() / -1 - 1))}


def rescaled(fit: Fit, seed: int, scale: float = 1.0, shift: float = 0.0) -> dict[str, float]:
    """The largest change, in standard deviations, of any counterfactual when every column changes units."""
    task = _task(paper_scm("simpson-symprod"), 2000, seed)
    expected = fit(task).counterfactual(task.train, do={"x1": 0.5})
    train = task.train * scale + shift
    answer = fit(replace(task, train=train)).counterfactual(train, do={"x1": 0.5 * scale + shift})
    return {"error": float((((answer - shift) / scale - expected) / task.train.std()).abs().max(axis=None))}


def network(fit: Fit, seed: int, name: str) -> dict[str, float]:
    """Counterfactual error on 5,000 rows of a linear-Gaussian gene network."""
    task = _task(read_network(DATA / "networks" / f"{name}.json"), 5000, seed)
    return {"error": evaluate(fit, task)["counterfactual"]}
