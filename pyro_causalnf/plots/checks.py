"""Draw the result of a model check."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_causalnf.diagnostics.checks import Checks
from pyro_causalnf.plots.canvas import FLAGGED, GREY, literal, new_grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["checks"]

_MAX_NODES = 30


def checks(result: Checks) -> Any:
    """Draw each noise's calibration, and how much it depends on each earlier node. Findings are red, or crossed.

    Of more than 30 nodes, those with the largest departures are shown.

    Returns:
        The two axes.

    >>> import pyro_causalnf as cnf
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> table = {"x": x, "y": x + noise}
    >>> scm = cnf.fit(table, [("x", "y")], progress=False)
    >>> len(checks(scm.check(table)))
    2
    """
    involved = set(pd.unique(result.tests[["node", "other"]].stack().dropna())[:_MAX_NODES])
    nodes = [node for node in result.fit.index if node in involved]
    side = 3.4 + 0.1 * len(nodes)
    axes = new_grid(1, 2, (2 * side + 1.5, side))[0]
    _calibration(axes[0], result, nodes)
    _dependence(axes[1], result.tests[result.tests["test"] != "calibration"], nodes)
    return axes


def _calibration(ax: "Axes", result: Checks, nodes: list[str]) -> None:
    flagged = set(result.tests.query("flagged and test == 'calibration'")["node"])
    quantiles = np.linspace(0, 1, 101)
    band = 1.96 * np.sqrt(quantiles * (1 - quantiles) / result.rows)
    ax.fill_between(quantiles, -band, band, color=GREY, alpha=0.15, linewidth=0)
    for node in nodes:
        ranks = np.sort(result.ranks[node], axis=None)
        excess = np.searchsorted(ranks, quantiles) / len(ranks) - quantiles
        ax.plot(quantiles, excess, color=FLAGGED if node in flagged else GREY, linewidth=1)
        if node in flagged:
            peak = np.abs(excess).argmax()
            ax.text(quantiles[peak], excess[peak], literal(node), color=FLAGGED)
    ax.set(title="Calibration, with a pointwise 95% band", xlabel="quantile", ylabel="excess share of rows below it")


def _dependence(ax: "Axes", tests: pd.DataFrame, nodes: list[str]) -> None:
    position = {node: index for index, node in enumerate(nodes)}
    # A test on the parents in combination goes on the diagonal.
    cells = pd.DataFrame(
        {"row": tests["node"].map(position), "column": tests["other"].fillna(tests["node"]).map(position)}
    )
    cells = cells.join(tests[["size", "flagged"]]).dropna().astype({"row": int, "column": int})
    sizes = np.full((len(nodes), len(nodes)), np.nan)
    np.fmax.at(sizes, (cells["row"], cells["column"]), cells["size"])
    image = ax.imshow(sizes, cmap="Oranges", vmin=0, vmax=np.nanmax(sizes, initial=0.3))
    found = cells[cells["flagged"]]
    ax.plot(found["column"], found["row"], "x", color="black")
    labels = list(map(literal, nodes))
    ax.set_xticks(range(len(nodes)), labels, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(nodes)), labels)
    ax.set(title="Dependence left in the noise", xlabel="on", ylabel="noise of")
    ax.figure.colorbar(image, ax=ax, label="size, as a correlation", shrink=0.8)
