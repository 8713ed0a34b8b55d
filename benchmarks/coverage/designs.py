"""Simulated observational studies whose true effects are known."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
from scipy.special import expit

__all__ = ["CONFOUNDERS", "DESIGNS", "Design", "lottery"]

CONFOUNDERS = ["a", "b", "c"]
_TRUTH_ROWS = 2_000_000

Equation = Callable[[pd.DataFrame, np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class Design:
    """Correlated confounders a, b and c, then an equation for the treatment t, any mediator m, and the outcome y.

    Attributes:
        sizes: The numbers of rows, which studies take in turn.
        among_treated: Whether the effect of t = 1 against t = 0 is averaged over the treated rather than all rows.
        missing: The share of the cells of a, b and y that are deleted at random.
    """

    equations: dict[str, Equation]
    sizes: tuple[int, ...] = (300, 1000, 300, 1000, 5000)
    among_treated: bool = False
    missing: float = 0.0

    @property
    def graph(self) -> list[tuple[str, str]]:
        order = [*CONFOUNDERS, *self.equations]
        return [(cause, node) for node in self.equations for cause in order[: order.index(node)]]

    def simulate(self, rows: int, seed: int, **do: float | pd.Series) -> pd.DataFrame:
        """Draw rows. Calls with the same seed share their noise, whatever is set."""
        rng = np.random.default_rng(seed)
        first, second, third = rng.normal(size=(3, rows))
        table = pd.DataFrame({"a": first, "b": 0.4 * first + 0.9 * second, "c": (third + 0.3 * first > 0.2) * 1.0})
        for node, equation in self.equations.items():
            table[node] = do.get(node, equation(table, rng))
        return table

    def study(self, seed: int) -> pd.DataFrame:
        """Return the table that one study observes."""
        table = self.simulate(self.sizes[seed % len(self.sizes)], seed)
        gaps = np.random.default_rng([seed, 1]).random((len(table), 3)) < self.missing
        return table.assign(**table[["a", "b", "y"]].mask(gaps))

    @cached_property
    def truth(self) -> dict[str, float]:
        """The average effect, those on the upper quartile and on `lottery` rows, and the direct and indirect ones."""
        world = partial(self.simulate, _TRUTH_ROWS, 2**32)
        treated, control = world(t=1.0), world(t=0.0)
        rows = world()["t"] == 1 if self.among_treated else slice(None)
        mixed = world(t=1.0, m=control.get("m"))
        return {
            "average": float((treated["y"] - control["y"])[rows].mean()),
            "quartile": float(treated["y"][rows].quantile(0.75) - control["y"][rows].quantile(0.75)),
            "lottery": float((treated["y"] - control["y"])[lottery(world(), 0)].mean()),
            "direct": float((mixed["y"] - control["y"])[rows].mean()),
            "indirect": float((treated["y"] - mixed["y"])[rows].mean()),
        }


def lottery(table: pd.DataFrame, seed: int) -> np.ndarray:
    """Pick rows with a chance that rises with their outcome."""
    return np.random.default_rng([seed, 3]).random(len(table)) < expit(table["y"].to_numpy() - 1)


def _normal(mean: Callable[[pd.DataFrame], pd.Series]) -> Equation:
    return lambda table, rng: mean(table) + rng.normal(size=len(table))


def _binary(logit: Callable[[pd.DataFrame], pd.Series]) -> Equation:
    return lambda table, rng: (rng.random(len(table)) < expit(logit(table))) * 1.0


def _skewed(table: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    """Noise whose skew and spread change with the treatment, so that its mode moves but its mean does not."""
    noise = (rng.gamma(2, size=len(table)) - 2) * np.where(table.t == 1, 1.0, -0.6)
    return table.t + table.a + 0.5 * table.b + noise


_ASSIGNED = _binary(lambda x: 0.6 * x.a - 0.4 * x.b + 0.5 * x.c - 0.4)
_LINEAR = _normal(lambda x: x.t + x.a + 0.5 * x.b - x.c)

DESIGNS = {
    "linear": Design({"t": _ASSIGNED, "y": _LINEAR}),
    "nonlinear-confounding": Design(
        {
            "t": _binary(lambda x: np.sin(2 * x.a) + 0.7 * np.abs(x.b) + 0.5 * np.tanh(x.a * x.b) - 0.8),
            "y": _normal(lambda x: x.t + np.sin(2 * x.a) + np.abs(x.b) + 0.4 * x.a * x.b + 0.5 * x.c),
        }
    ),
    "heterogeneous": Design(
        {"t": _ASSIGNED, "y": _normal(lambda x: x.t * (1 + 0.8 * x.a + 0.3 * x.b**2 - 0.4 * x.c) + x.a + 0.5 * x.b)}
    ),
    "binary-outcome": Design({"t": _ASSIGNED, "y": _binary(lambda x: 0.8 * x.t + x.a - 0.3 * x.b**2 + 0.5 * x.c - 1)}),
    "rare-treatment": Design(
        {
            "t": _binary(lambda x: 1.5 * x.a + 0.7 * x.b + x.c - 7),
            "y": _normal(lambda x: x.t * (0.5 + 0.3 * x.a) + np.logaddexp(0, 2 * x.a - 2) + 0.5 * x.b - x.c),
        },
        sizes=(3000, 5000),
        among_treated=True,
    ),
    "mediator": Design(
        {
            "t": _ASSIGNED,
            "m": _normal(lambda x: x.t + 0.5 * x.a),
            "y": _normal(lambda x: 0.3 * x.t + np.logaddexp(0, x.m) + 0.2 * x.t * x.m + x.a - 0.5 * x.b),
        }
    ),
    "continuous-treatment": Design(
        {
            "t": _normal(lambda x: 0.5 * x.a + 0.4 * np.abs(x.b)),
            "y": _normal(lambda x: np.tanh(x.t) + 0.15 * x.t * x.a + x.a + 0.6 * np.abs(x.b)),
        }
    ),
    "thresholds": Design(
        {"t": _ASSIGNED, "y": _normal(lambda x: x.t * (1 + 1.5 * (x.a > 0.4) * (x.b < 0.7)) + 1.5 * (x.a > -0.3) + x.b)}
    ),
    "oblique-modifier": Design(
        {"t": _ASSIGNED, "y": _normal(lambda x: x.t * (0.5 + np.sin(1.5 * x.a - x.b)) + x.a + np.abs(x.b))}
    ),
    "kinked-dose": Design(
        {"t": _normal(lambda x: 0.5 + 0.5 * x.a), "y": _normal(lambda x: 1.5 * np.abs(x.t - 1) + x.a + 0.5 * x.b)}
    ),
    "skewed-noise": Design({"t": _ASSIGNED, "y": _skewed}),
    "missing-cells": Design({"t": _ASSIGNED, "y": _LINEAR}, sizes=(300, 1000), missing=0.15),
}
