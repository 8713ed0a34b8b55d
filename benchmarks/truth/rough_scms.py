"""Seeded SCMs of forms that the default model does not contain, with discrete nodes. Develop on seeds 0 to 99.

>>> scm = rough_scm(1)
>>> table = scm.draw(1000, np.random.default_rng(0))
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from benchmarks.truth.scm import Columns, TrueSCM

__all__ = ["rough_rows", "rough_scm"]

_ROWS, _MOST_PARENTS, _PILOT_ROWS = (500, 2000, 8000), 4, 4000

# Each maps two random mixtures of the standardised parents to a location.
_FORMS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "oblique threshold": lambda a, b: (a > 0.3) * (2 + np.tanh(b)),
    "bottleneck": np.minimum,
    "distance": np.hypot,
    "ratio": lambda a, b: a / (0.5 + b**2),
    "staircase": lambda a, b: np.floor(1.5 * a) + b / 2,
    "chirp": lambda a, b: np.sin(a * (1 + np.abs(a))) + b / 2,
}
# The shares of the rows below each cut. Each value of a code pulls its children at random.
_CUTS = {"continuous": [], "binary": [0.6], "count": [0.35, 0.65, 0.83, 0.93, 0.98], "code": np.arange(1, 15) / 15}


@dataclass(frozen=True)
class _Equation:
    """A location plus logistic noise. A discrete node gives the number of the interval that this falls in."""

    parents: Sequence[str]
    location: Callable[[Columns], np.ndarray]
    noise_scale: float
    cuts: np.ndarray

    def draw_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray:
        return rng.logistic(0, self.noise_scale, rows)

    def value(self, columns: Columns, noise: np.ndarray) -> np.ndarray:
        latent = self.location(columns) + noise
        return np.searchsorted(self.cuts, latent) * 1.0 if len(self.cuts) else latent

    def log_prob(self, columns: Columns, value: np.ndarray) -> np.ndarray:
        law = stats.logistic(self.location(columns), self.noise_scale)
        if not len(self.cuts):
            return law.logpdf(value)
        edges, place = np.r_[-np.inf, self.cuts, np.inf], value.astype(int)
        return np.log(law.cdf(edges[place + 1]) - law.cdf(edges[place]))


def rough_rows(seed: int) -> int:
    return _ROWS[seed % len(_ROWS)]


def rough_scm(seed: int) -> TrueSCM:
    """Draw an SCM of eight nodes. Its two roots are a code and a binary node, and two others are discrete."""
    rng = np.random.default_rng([seed, 1])
    kinds = ["code", "binary", "continuous", *rng.permutation(["continuous"] * 2 + ["binary", "count"]), "continuous"]
    pilot: dict[str, np.ndarray] = {}
    equations = {}
    for index, kind in enumerate(kinds):
        count = 0 if index < 2 else rng.integers(2, min(index, _MOST_PARENTS) + 1)
        parents = [f"x{pick}" for pick in np.sort(rng.permutation(index)[:count])]
        equation = _Equation(parents, _location(parents, pilot, rng), rng.uniform(0.15, 0.4), np.empty(0))
        noise = equation.draw_noise(_PILOT_ROWS, rng)
        cuts = np.quantile(equation.value(pilot, noise), _CUTS[kind])
        equations[f"x{index}"] = equation = replace(equation, cuts=cuts)
        pilot[f"x{index}"] = equation.value(pilot, noise)
    causes = [node for node in list(equations)[1:] if any(node in each.parents for each in equations.values())]
    return TrueSCM(equations, causes[:3])


def _location(parents: Sequence[str], pilot: Columns, rng: np.random.Generator) -> Callable[[Columns], np.ndarray]:
    """Draw a function of the parents whose mean is near zero and whose spread is near one."""
    if not parents:
        return lambda columns: 0.0
    form, mixing = _FORMS[rng.choice(list(_FORMS))], rng.normal(size=(2, len(parents)))
    mixing /= np.linalg.norm(mixing, axis=1, keepdims=True)
    pull_of_code = rng.normal(size=len(_CUTS["code"]) + 1)

    def read(columns: Columns) -> np.ndarray:
        return np.array([pull_of_code[np.asarray(columns[p], int)] if p == "x0" else columns[p] for p in parents]).T

    centre, spread = read(pilot).mean(0), read(pilot).std(0)

    def raw(columns: Columns) -> np.ndarray:
        return form(*(mixing @ ((read(columns) - centre) / spread).T))

    mean, unit = raw(pilot).mean(), raw(pilot).std() or 1.0
    return lambda columns: (raw(columns) - mean) / unit
