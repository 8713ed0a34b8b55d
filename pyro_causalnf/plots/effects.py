"""Plots of effects and their intervals."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pyro_causalnf.estimators.effects import Effect, Sensitivity
from pyro_causalnf.plots.canvas import DATA, FLAGGED, GREY, axes_or_new, legend, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

__all__ = ["dose_response", "sensitivity"]

_LEAST_POINTS_FOR_A_BAND = 5


def dose_response(curve: Effect, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the result of `FlowSCM.dose_response`: a line and a band per group, or bars for a few levels.

    Returns:
        The axes.

    >>> import pyro_causalnf as cnf
    >>> table = {"dose": np.arange(50.0), "y": np.arange(50.0) + np.random.default_rng(0).normal(size=50)}
    >>> scm = cnf.fit(table, [("dose", "y")], progress=False)
    >>> dose_response(scm.dose_response(table, "y", "dose")).get_ylabel()
    'Mean of y'
    """
    if curve.index is None:
        raise ValueError("This result is a single effect. Pass the result of dose_response().")
    ax, table = axes_or_new(ax), curve.to_frame()
    dose, *grouping = curve.index.names
    if grouping:
        codes, groups = pd.factorize(curve.index.droplevel(0), use_na_sentinel=False)
        nudges = 0.4 * ((np.arange(len(groups)) + 0.5) / len(groups) - 0.5)
        lines = [_curve(ax, table[codes == code], f"C{code}", nudge) for code, nudge in enumerate(nudges)]
        legend(ax, lines, list(groups), title=literal(tuple(grouping)))
    else:
        _curve(ax, table, DATA)
    ax.set(xlabel=literal(dose), ylabel=literal(curve.title))
    return ax


def sensitivity(result: Sensitivity, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the result of `FlowSCM.sensitivity`, and mark the correlation at which the effect vanishes.

    Returns:
        The axes.

    >>> import pyro_causalnf as cnf
    >>> treated = np.arange(100) % 2
    >>> table = {"t": treated, "y": treated + np.random.default_rng(0).normal(size=100)}
    >>> scm = cnf.fit(table, [("t", "y")], progress=False)
    >>> ax = sensitivity(scm.sensitivity(table, "y", do={"t": 1}, versus={"t": 0}, correlations=[0, 0.4, 0.8]))
    """
    ax = dose_response(result, ax=ax)
    ax.axhline(0, color=GREY, linewidth=1)
    ax.plot(result.tipping_point, 0, "o", color=FLAGGED)
    ax.set_xlabel("Correlation of the treatment's noise with the outcome's")
    return ax


def _curve(ax: "Axes", table: pd.DataFrame, colour: str, nudge: float = 0.0) -> "Line2D":
    doses = table.index.get_level_values(0)
    if doses.dtype.kind in "iuf" and len(doses) >= _LEAST_POINTS_FOR_A_BAND:
        table = table.set_axis(doses).sort_index()
        ax.fill_between(table.index, table["low"], table["high"], color=colour, alpha=0.2, linewidth=0)
        return ax.plot(table.index, table["estimate"], color=colour)[0]
    places = np.arange(len(doses))
    ax.vlines(places + nudge, table["low"], table["high"], color=colour)
    ax.set_xticks(places, [literal(dose) for dose in doses])
    ax.set_xlim(-0.5, len(doses) - 0.5)
    return ax.plot(places + nudge, table["estimate"], "o", color=colour)[0]
