"""Draw how the fit of each node went."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

from pyro_causalnf.plots.canvas import axes_or_new, legend
from pyro_causalnf.tables import TableModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["training"]

_NAMED_CURVES = 10


def training(model: TableModel, *, nodes: Iterable[Hashable] | None = None, ax: "Axes | None" = None) -> "Axes":
    """Draw, for each node, the log-density per training row that each step of its fit had gained over the first.

    Returns:
        The axes.

    >>> import numpy as np
    >>> import pyro_causalnf as cnf
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> table = {"x": x, "y": x + noise}
    >>> scm = cnf.fit(table, [("x", "y")], progress=False)
    >>> len(training(scm).lines)
    2
    """
    names = model.nodes if nodes is None else map(model.schema.node, nodes)
    histories = {node: history for node in names if (history := getattr(model.mechanism(node), "history", None))}
    if not histories:
        raise ValueError("These nodes have no record of their training. Draw the curve of a model fresh from fit.")
    ax = axes_or_new(ax)
    # The legend names the nodes that gained most.
    ranked = sorted(histories, key=lambda node: histories[node][0][1] - histories[node][-1][1])
    lines = []
    for rank, node in enumerate(ranked):
        gains = [density - histories[node][0][1] for _, density in histories[node]]
        lines += ax.plot(gains, ".-", color=f"C{rank}" if rank < _NAMED_CURVES else "#cccccc", zorder=-rank)
    legend(ax, lines[:_NAMED_CURVES], ranked[:_NAMED_CURVES], fontsize=8)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="step of the fit", ylabel="log-density gained per row (nats)")
    return ax
