"""The floor: the true functional form, with its constants fitted on the same rows, starting from their true values.

It shows how much error is owed to the sample. It is a reference and no strict bound: where the noise is bounded,
a fit that reads the edges of the support can beat it.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import optimize, stats
from scipy.special import expit

from benchmarks.methods import least_squares
from benchmarks.methods.least_squares import Form
from benchmarks.task import Estimator, Task
from benchmarks.truth.equation import TermEquation
from benchmarks.truth.scm import TrueSCM
from pyro_causalnf.paper_scms import PAPER_SCMS

__all__ = ["fit"]


def _softplus(x: pd.Series) -> pd.Series:
    return np.logaddexp(0, x)


def _softplus_link(parent: str, gain: float = 1.0) -> Form:
    return Form(lambda x, a, b, c: a * _softplus(x[parent] + b) + c, (gain, 1, 0))


# Every node of the paper's SCMs has additive noise. Those not listed are linear.
_PAPER_FORMS = {
    "chain3-nlin": {
        "x2": Form(lambda x, a, b, c: a * np.exp(b * x.x1) + c, (1, 0.5, 0)),
        "x3": Form(lambda x, a, b, c: a * (x.x2 - b) ** 3 + c, (1 / 15, 5, 0)),
    },
    "fork-nlin": {
        "x3": Form(lambda x, a, b, c, d, e: a * expit(b * x.x1 + c * x.x2) + d * x.x2**2 + e, (4, 1, 1, -1, 0)),
        "x4": Form(lambda x, a, b, c, d: a * expit(b * x.x3 + c * x.x3**2) + d, (20, 1, -0.5, 0)),
    },
    "largebd-nlin": {
        "x2": _softplus_link("x1", gain=1.5),
        "x3": _softplus_link("x1"),
        **{f"x{index}": _softplus_link(f"x{index - 2}") for index in range(4, 9)},
        "x9": Form(lambda x, a, b, c: c - _softplus(a * x.x7 + b * x.x8 + 1), (1.3 / 3, 1 / 3, 2)),
    },
    "simpson-nlin": {
        "x2": Form(lambda x, a, b, c: a * _softplus(b - x.x1) + c, (1, 1, 0)),
        "x3": Form(lambda x, a, b, c, d: a * np.tanh(b * x.x2) + c * x.x1 + d, (1, 2, 1.5, -1)),
    },
    "simpson-symprod": {
        "x2": Form(lambda x, a, b, c: a * np.tanh(b * x.x1) + c, (2, 2, 0)),
        "x3": Form(lambda x, a, b: a * x.x1 * x.x2 + b, (0.5, 0)),
        "x4": Form(lambda x, a, b, c: a * np.tanh(b * x.x1) + c, (1, 1.5, 0)),
    },
    "triangle-nlin": {
        "x2": Form(lambda x, a, b: a * x.x1**2 + b, (2, 0)),
        "x3": Form(lambda x, a, b, c, d: a * expit(b * x.x2**2 + c * x.x1) + d, (20, 1, -1, 0)),
    },
}


class _Refitted:
    """It gives no density, which is zero beyond a refitted edge."""

    def __init__(self, scm: TrueSCM) -> None:
        self.scm = scm

    def counterfactual(self, table: pd.DataFrame, do: Mapping[str, float]) -> pd.DataFrame:
        noise = {node: equation.abduct(table, table[node].to_numpy()) for node, equation in self.scm.equations.items()}
        return self.scm.simulate(noise, do)


def _refit(equation: TermEquation, train: pd.DataFrame, node: str) -> TermEquation:
    """Maximise the likelihood over the weights, knowing the terms, the wrap and the noise law."""
    location, log_spread = equation.designs(train, len(train))
    target = equation.unwrap(train[node].to_numpy())
    law, split, step = equation.law, [location.shape[1]], 1e-5
    if np.isfinite(law.support()).any():
        # A likelihood with an edge defeats gradient methods; match the law's two moments instead.
        law = stats.norm(law.mean(), law.std())

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        location_weights, spread_weights = np.split(weights, split)
        spread = np.exp(log_spread @ spread_weights)
        noise = (target - location @ location_weights) / spread
        above, below = law.logpdf(noise + step), law.logpdf(noise - step)
        score = (above - below) / (2 * step)
        gradient = np.concatenate([(score / spread) @ location, (score * noise + 1) @ log_spread])
        return np.mean(np.log(spread) - (above + below) / 2), gradient / len(train)

    start = np.concatenate([equation.location_weights, equation.spread_weights])
    weights = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B").x
    location_weights, spread_weights = np.split(weights, split)
    return replace(equation, location_weights=location_weights, spread_weights=spread_weights)


def fit(task: Task) -> Estimator:
    if task.name in PAPER_SCMS:
        return least_squares.fit(task, _PAPER_FORMS.get(task.name))
    equations = {node: _refit(equation, task.train, node) for node, equation in task.truth.equations.items()}
    return _Refitted(TrueSCM(equations, task.truth.targets))
