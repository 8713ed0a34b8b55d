"""An estimate, or several, with intervals."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy

from pyro_causalnf.inference_data import inference_data

__all__ = ["Effect", "checked_level"]


def checked_level(level: float) -> float:
    """Check the coverage that is asked of an interval."""
    if not isinstance(level, Real) or not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, like 0.95, not {level!r}.")
    return float(level)


@dataclass(frozen=True, eq=False, repr=False)
class Effect:
    """The answer to an effect query.

    `estimate`, `low`, `high` and `standard_error` are floats, or Series if there are several groups, doses or rows.

    Attributes:
        title: What was estimated.
        basis: On which rows, and by which method.
        level: The intervals' coverage. Each holds for its own estimate, not for all at once.
        index: The estimates' labels, or None for a single one.
        centre: The estimates, or their logarithms if `is_log`.
        deviations: Independent errors of `centre`, a row each, whose products add up to its covariance.
        freedom: The degrees of freedom of each estimate's Student t distribution.
        bounds: Where the quantity must lie.
        arms: For a comparison of two scenarios, the outcome under each.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> t, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> df = pd.DataFrame({"t": t, "y": 2 * t + noise})
    >>> scm = cnf.fit(df, [("t", "y")], progress=False)
    >>> effect = scm.effect(df, "y", do={"t": 1}, versus={"t": 0})
    >>> effect.low < 2 < effect.high, list(effect.to_frame())
    (True, ['estimate', 'low', 'high', 'standard_error'])
    """

    title: str
    basis: str
    level: float
    index: pd.Index | None
    centre: np.ndarray
    deviations: np.ndarray
    freedom: np.ndarray
    is_log: bool = False
    bounds: tuple[float, float] = (-math.inf, math.inf)
    arms: "Effect | None" = None

    @classmethod
    def _extending(cls, effect: "Effect", **more: Any) -> Self:
        return cls(**{field.name: getattr(effect, field.name) for field in fields(effect)} | more)

    @property
    def estimate(self) -> Any:
        return self._labelled(self._reported(self.centre), "estimate")

    @property
    def low(self) -> Any:
        return self._labelled(self._reported(self.centre - self._margins()[0]), "low")

    @property
    def high(self) -> Any:
        return self._labelled(self._reported(self.centre + self._margins()[1]), "high")

    @property
    def standard_error(self) -> Any:
        """For a ratio or an odds ratio, that of its logarithm."""
        return self._labelled(self._error(), "standard_error")

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the estimates, a row each."""
        columns = {name: np.atleast_1d(getattr(self, name)) for name in ("estimate", "low", "high", "standard_error")}
        return pd.DataFrame(columns, pd.Index([self.title]) if self.index is None else self.index)

    def draws(self, count: int = 4000, seed: int | None = 0) -> np.ndarray:
        """Draw independently from the joint distribution behind the intervals. The first axis holds the draws."""
        rng = np.random.default_rng(seed)
        normal = rng.standard_normal((count, len(self.deviations))) @ self.deviations
        freedom, slot = np.unique(self.freedom.clip(max=1e6), return_inverse=True)
        tails = np.sqrt(freedom / scipy.stats.chi2.ppf(rng.random((count, 1)), freedom))[:, slot]
        values = self._reported(self.centre + normal * tails)
        return values[:, 0] if self.index is None else values

    def to_arviz(self, count: int = 4000, seed: int | None = 0) -> Any:
        """Return `draws` as the variable `effect` of an ArviZ posterior, for `az.summary` and `az.plot_forest`."""
        draws = self.draws(count, seed)
        if self.index is None:
            return inference_data({"posterior": {"effect": draws}}, {"effect": []}, {})
        is_nested = isinstance(self.index, pd.MultiIndex)
        dim = "_".join(str(name) for name in self.index.names if name is not None) or "row"
        dim = f"{dim}_level" if dim == "effect" else dim
        labels = [", ".join(map(str, key)) for key in self.index] if is_nested else self.index.to_numpy()
        return inference_data({"posterior": {"effect": draws}}, {"effect": [dim]}, {dim: labels})

    def __float__(self) -> float:
        if self.index is not None:
            raise TypeError(f"This result holds {len(self.index)} estimates. Pick one from .estimate.")
        return self.estimate

    def __repr__(self) -> str:
        interval = f"{100 * self.level:g}% interval"
        if self.index is None:
            text = self._formatter()
            return (
                f"{self.title}: {text(self.estimate)}, {interval} [{text(self.low)}, {text(self.high)}]\n{self.basis}"
            )
        table = self._printed().to_string(float_format=self._formatter(), max_rows=30)
        return f"{self.title}, with {interval}s\n{table}\n{self.basis}"

    def _printed(self) -> pd.DataFrame:
        return self.to_frame().iloc[:, :3]

    def _formatter(self) -> Any:
        """Round to the second digit of the typical interval's width."""
        width = float(np.median(np.atleast_1d(self.high - self.low)))
        if not 1e-6 < width < 1e9:
            return "{:.4g}".format
        return f"{{:.{max(2 - math.floor(math.log10(width)), 0)}f}}".format

    def _error(self) -> np.ndarray:
        return np.linalg.norm(self.deviations, axis=0)

    def _critical(self) -> np.ndarray:
        return scipy.stats.t.ppf((1 + self.level) / 2, self.freedom)

    def _margins(self) -> tuple[np.ndarray, np.ndarray]:
        """Return how far the intervals reach below the estimates, and above them."""
        margin = self._critical() * self._error()
        return margin, margin

    def _reported(self, values: np.ndarray) -> np.ndarray:
        return np.exp(values.clip(max=700)) if self.is_log else values.clip(*self.bounds)

    def _labelled(self, values: np.ndarray, name: str) -> Any:
        return float(values[0]) if self.index is None else pd.Series(values, self.index, name=name)
