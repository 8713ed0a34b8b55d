"""Plots of effects and their intervals."""

from typing import TYPE_CHECKING

import pandas as pd

from pyro_causalnf.estimators.effects import Effect, Sensitivity
from pyro_causalnf.plots.canvas import DATA, FLAGGED, GREY, axes_or_new, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["dose_response", "sensitivity"]

_LEAST_POINTS_FOR_A_BAND = 5


def dose_response(curve: Effect, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the result of `FlowSCM.dose_response`: a line and a band per group, or bars for a few levels."""
    if curve.index is None:
        raise ValueError("This result is a single effect. Pass the result of dose_response().")
    ax, table = axes_or_new(ax), curve.to_frame()
    dose, *grouping = curve.index.names
    if grouping:
        levels = list(range(1, curve.index.nlevels))
        groups = list(table.groupby(level=levels if len(levels) > 1 else 1, sort=False, dropna=False, observed=True))
        for place, (group, part) in enumerate(groups):
            _curve(ax, part, f"C{place}", literal(group), nudge=0.4 * ((place + 0.5) / len(groups) - 0.5))
        ax.legend(title=literal(", ".join(map(str, grouping))), frameon=False)
    else:
        _curve(ax, table, DATA)
    ax.set(xlabel=literal(dose), ylabel=literal(curve.title.split(", ")[0]))
    return ax


def sensitivity(result: Sensitivity, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the result of `FlowSCM.sensitivity`, and mark the correlation at which the effect vanishes."""
    ax = dose_response(result, ax=ax)
    ax.axhline(0, color=GREY, linewidth=1)
    ax.plot(result.tipping_point, 0, "o", color=FLAGGED)
    ax.set_xlabel("Correlation of the treatment's noise with the outcome's")
    return ax


def _curve(ax: "Axes", table: pd.DataFrame, colour: str, label: str | None = None, nudge: float = 0.0) -> None:
    doses = table.index.get_level_values(0)
    if doses.dtype.kind in "iuf" and len(doses) >= _LEAST_POINTS_FOR_A_BAND:
        table = table.set_axis(doses).sort_index()
        ax.fill_between(table.index, table["low"], table["high"], color=colour, alpha=0.2, linewidth=0)
        ax.plot(table.index, table["estimate"], color=colour, label=label)
        return
    places = pd.RangeIndex(len(doses))
    ax.vlines(places + nudge, table["low"], table["high"], color=colour)
    ax.plot(places + nudge, table["estimate"], "o", color=colour, label=label)
    ax.set_xticks(places, [literal(dose) for dose in doses])
    ax.set_xlim(-0.5, len(doses) - 0.5)
