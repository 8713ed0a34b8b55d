"""A structural equation built from weighted terms of the parents, with its inverse and its density."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.truth.laws import CURVES, WRAPS
from benchmarks.truth.scm import Columns

__all__ = ["Term", "TermEquation"]

_CAP = 2.5


@dataclass(frozen=True)
class Term:
    """A curve of one parent, times a saturating function of another where the two interact."""

    parent: str
    curve: str
    stretch: float = 1.0
    shift: float = 0.0
    partner: str | None = None
    capped: bool = False

    def __call__(self, columns: Columns) -> np.ndarray:
        x = np.asarray(columns[self.parent])
        term = CURVES[self.curve](self.stretch * (_CAP * np.tanh(x / _CAP) if self.capped else x) + self.shift)
        return term if self.partner is None else term * np.tanh(np.asarray(columns[self.partner]))


def _design(terms: Sequence[Term], columns: Columns, rows: int) -> np.ndarray:
    return np.column_stack([np.ones(rows), *(term(columns) for term in terms)])


@dataclass(frozen=True)
class TermEquation:
    """x = (wrap(location + exp(log_spread) * noise) - centre) / unit, with both inner sums weighted terms."""

    parents: tuple[str, ...]
    law: Any
    location_terms: Sequence[Term]
    location_weights: np.ndarray
    spread_terms: Sequence[Term]
    spread_weights: np.ndarray
    wrap: str = "none"
    centre: float = 0.0
    unit: float = 1.0

    def designs(self, columns: Columns, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Give the matrices that the location's and the log spread's weights multiply."""
        return _design(self.location_terms, columns, rows), _design(self.spread_terms, columns, rows)

    def unwrap(self, value: np.ndarray) -> np.ndarray:
        return WRAPS[self.wrap].inverse(value * self.unit + self.centre)

    def draw_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray:
        return self.law.rvs(size=rows, random_state=rng)

    def value(self, columns: Columns, noise: np.ndarray) -> np.ndarray:
        location, spread = self._location_and_spread(columns, len(noise))
        return (WRAPS[self.wrap].forward(location + spread * noise) - self.centre) / self.unit

    def abduct(self, columns: Columns, value: np.ndarray) -> np.ndarray:
        location, spread = self._location_and_spread(columns, len(value))
        return (self.unwrap(value) - location) / spread

    def log_prob(self, columns: Columns, value: np.ndarray) -> np.ndarray:
        _, spread = self._location_and_spread(columns, len(value))
        log_slope = WRAPS[self.wrap].log_slope(self.unwrap(value)) + np.log(spread / self.unit)
        return self.law.logpdf(self.abduct(columns, value)) - log_slope

    def describe(self) -> str:
        law = getattr(self.law, "dist", self.law)
        curves = sorted({term.curve for term in self.location_terms})
        spread = "varying" if self.spread_terms else "constant"
        return f"{len(self.parents)} parents, curves {curves}, {type(law).__name__}, {spread} spread, wrap {self.wrap}"

    def _location_and_spread(self, columns: Columns, rows: int) -> tuple[np.ndarray, np.ndarray]:
        location, log_spread = self.designs(columns, rows)
        return location @ self.location_weights, np.exp(log_spread @ self.spread_weights)
