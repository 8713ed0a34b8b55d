"""Chi-squared tests on low-order polynomials of ranks.

Ranks are bounded, so outliers do not sway these tests and their small p-values can be trusted. Columns are described
by *bases*: `(rows, width)` matrices whose columns have mean zero and are orthonormal or all zero.
"""

from dataclasses import dataclass

import numpy as np
import scipy
from numpy.polynomial.legendre import legvander

__all__ = ["Statistic", "association", "basis", "orthonormal", "residuals", "uniformity"]

# Directions with less than this share of a unit variance are rounding error, or already explained.
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Statistic:
    """The summed squares of `dof` correlations or standardised means, for one test or an array of tests."""

    squares: np.ndarray
    dof: np.ndarray

    def p_value(self, rows: float) -> np.ndarray:
        return scipy.stats.chi2.sf(rows * self.squares, np.maximum(self.dof, 1))

    def size(self, rows: float) -> np.ndarray:
        """Estimate the departure on the scale of a correlation, less what chance contributes."""
        return np.sqrt(np.maximum(self.squares - self.dof / rows, 0))


def basis(column: np.ndarray, degree: int) -> np.ndarray:
    """Span the polynomials of a column's ranks. A matrix gives the span of its columns' ranks."""
    ranks = (scipy.stats.rankdata(column, axis=0) - 0.5) / len(column)
    return orthonormal(_polynomials(ranks, degree if column.ndim == 1 else 1))


def orthonormal(features: np.ndarray) -> np.ndarray:
    """Make a basis from any features."""
    centred = features - features.mean(0)
    whitened = centred @ _whitener(centred.T @ centred / len(centred))
    return whitened[:, whitened.any(0)] / np.sqrt(len(centred))


def uniformity(ranks: np.ndarray) -> Statistic:
    """Neyman's smooth test: are ranks uniform in place, spread, skew and tails? A matrix is tested for place only."""
    means = _polynomials(ranks, 4 if ranks.ndim == 1 else 1).mean(0)
    return Statistic(np.square(means).sum(), np.array(len(means)))


def residuals(target: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Regress one basis out of another. What is left keeps the variance of a basis in each direction that remains."""
    target = target - given @ (given.T @ target)
    return target @ _whitener(target.T @ target) * np.sqrt(max(1 - given.shape[1] / len(target), 0))


def association(target: np.ndarray, others: np.ndarray, given: np.ndarray | None = None) -> Statistic:
    """Test the basis `target` against each basis in the stack `others`, after regressing `given` out of both."""
    overlap = others.swapaxes(1, 2)
    gram = np.eye(others.shape[2]) * np.expand_dims(others.any(1), 1)
    if given is not None:
        target, explained = residuals(target, given), overlap @ given
        gram = gram - explained @ explained.swapaxes(1, 2)
    whitener = _whitener(gram)
    correlations = whitener.swapaxes(1, 2) @ (overlap @ target)
    return Statistic(np.square(correlations).sum((1, 2)), whitener.any(1).sum(1) * target.any(0).sum())


def _polynomials(ranks: np.ndarray, degree: int) -> np.ndarray:
    """Evaluate the Legendre polynomials that have mean zero and unit variance on uniform ranks."""
    scaled = legvander(2 * ranks - 1, degree) * np.sqrt(2 * np.arange(degree + 1) + 1)
    return scaled[..., 1:].reshape(len(ranks), -1)


def _whitener(gram: np.ndarray) -> np.ndarray:
    variances, directions = np.linalg.eigh(gram)
    scales = np.where(variances > _NEGLIGIBLE, np.maximum(variances, _NEGLIGIBLE) ** -0.5, 0.0)
    return directions * scales[..., None, :]
