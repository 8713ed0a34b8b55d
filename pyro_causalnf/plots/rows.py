"""Plots of a table's rows beside the model's."""

from collections.abc import Hashable, Iterable
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_causalnf.errors import unknown
from pyro_causalnf.plots.canvas import DATA, GREY, MODEL, axes_or_new, literal, new_grid
from pyro_causalnf.tables import Table, TableModel, queries
from pyro_causalnf.tables.columns import Column
from pyro_causalnf.tables.frames import named_columns, to_pandas
from pyro_causalnf.tables.interventions import Do

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

__all__ = ["counterfactual", "pairs"]

MAX_COLUMNS = 12
_MAX_POINTS = 1_500
_MODEL_ROWS = 5_000
_MAX_TICKS = 8


def pairs(
    model: TableModel, data: Table, do: Do | None = None, *, columns: Iterable[Hashable] | None = None, seed: int = 0
) -> Any:
    """Draw each pair of columns, and each column's histogram, for the data and for samples of the model.

    Args:
        data: The rows to compare with. Under `do`, rows from that experiment or the observed ones.
        do: Sample the model under this intervention.
        columns: At most 12 nodes. The default is all.
        seed: For the samples, and the jitter of discrete values.

    Returns:
        A square array of axes, whose lower triangle is drawn.

    >>> import pyro_causalnf as cnf
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> table = {"x": x, "y": x + noise}
    >>> scm = cnf.fit(table, [("x", "y")], progress=False)
    >>> pairs(scm, table).shape
    (2, 2)
    """
    nodes = list(model.schema.columns if columns is None else dict.fromkeys(map(model.schema.node, columns)))
    if not 0 < len(nodes) <= MAX_COLUMNS:
        raise ValueError(f"A pair plot shows 1 to {MAX_COLUMNS} nodes, not {len(nodes)}. Choose some with columns=.")
    rng = np.random.default_rng(seed)
    scales = [_Scale(model.schema.columns[node]) for node in nodes]
    tables = [to_pandas(data), to_pandas(queries.sample(model, _MODEL_ROWS, do, outcomes=nodes, seed=seed))]
    sources = [np.array([scale.places(table) for scale in scales]) for table in tables]
    shown = min(len(tables[0]), _MAX_POINTS)
    points = [
        [
            scale.jittered(row, rng)
            for scale, row in zip(scales, rng.permutation(source, axis=1)[:, :shown], strict=True)
        ]
        for source in sources
    ]
    grid = new_grid(len(nodes), len(nodes), (1.6 * len(nodes) + 1.2, 1.5 * len(nodes) + 1), sharex="col")
    for row, column in product(range(len(nodes)), repeat=2):
        ax = grid[row, column]
        ax.set_visible(row >= column)
        ax.tick_params(labelsize=8, labelleft=column == 0)
        if row == column:
            _histograms(ax, scales[row], [source[row] for source in sources], "model under do" if do else "model")
        elif row > column:
            for places, colour in zip(points, (DATA, MODEL), strict=True):
                ax.plot(places[column], places[row], ".", color=colour, markersize=3, alpha=0.35, markeredgewidth=0)
            scales[row].mark(ax.yaxis, named=column == 0)
        scales[column].mark(ax.xaxis, named=row == len(nodes) - 1)
    grid[0, 0].figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="upper right", frameon=False)
    return grid


def counterfactual(
    model: TableModel, data: Table, outcome: Hashable, do: Do, *, seed: int = 0, ax: "Axes | None" = None
) -> "Axes":
    """Draw each row's counterfactual `outcome` under `do` against its factual one. Unchanged rows lie on the line.

    Returns:
        The axes.

    >>> import pyro_causalnf as cnf
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> table = {"x": x, "y": x + noise}
    >>> scm = cnf.fit(table, [("x", "y")], progress=False)
    >>> counterfactual(scm, table, "y", do={"x": 0.0}).get_ylabel()
    'y, counterfactual'
    """
    scale, rng = _Scale(model.schema.columns[model.schema.node(outcome)]), np.random.default_rng(seed)
    frame = to_pandas(data)
    factual = scale.places(frame)
    imagined = scale.places(queries.counterfactual(model, frame, do, outcomes=[outcome], seed=seed))
    shown = rng.permutation(len(frame))[:_MAX_POINTS]
    ax = axes_or_new(ax, (4.2, 4.0))
    x, y = scale.jittered(factual[shown], rng), scale.jittered(imagined[shown], rng)
    ax.plot(x, y, ".", color=DATA, alpha=0.4, markeredgewidth=0)
    middle = sum(ax.get_xlim()) / 2
    ax.locator_params(nbins=5)
    ax.axline((middle, middle), slope=1, color=GREY, linewidth=1)
    for axis, world in ((ax.xaxis, "factual"), (ax.yaxis, "counterfactual")):
        scale.mark(axis, named=False)
        axis.set_label_text(f"{literal(outcome)}, {world}")
    return ax


class _Scale:
    """Places a column's values on an axis: numbers as they are, and levels at 0, 1, ..."""

    def __init__(self, column: Column) -> None:
        self.column: Column = getattr(column, "discrete", column)
        self.levels = np.array(self.column.domain.levels)

    def places(self, table: pd.DataFrame) -> np.ndarray:
        node = str(self.column.label)
        if not (cells := named_columns(table, [node])):
            raise KeyError(unknown("column", self.column.label, table.columns))
        values = self.column.encode(cells[node])
        return np.interp(values, self.levels, np.arange(len(self.levels))) if len(self.levels) else values

    def jittered(self, places: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return places + rng.uniform(-0.3, 0.3, len(places)) * (self.column.domain.kind != "continuous")

    def bins(self, places: np.ndarray) -> np.ndarray:
        if len(self.levels):
            return np.arange(len(self.levels) + 1) - 0.5
        low, high = np.nanquantile(places, [0.001, 0.999], method="nearest")
        if self.column.domain.kind == "integer":
            # Bins of unequal numbers of integers would look like a comb.
            step = np.ceil((high - low + 1) / 30)
            return np.arange(low - 0.5, high + step, step)
        return np.histogram_bin_edges([low, high], 30)

    def mark(self, axis: "Axis", named: bool) -> None:
        if named:
            axis.set_label_text(literal(self.column.label))
        if len(self.levels):
            ticks = np.arange(len(self.levels))[:: -(-len(self.levels) // _MAX_TICKS)]
            labels = [literal(level) for level in self.column.readable(self.levels[ticks])]
            axis.set_ticks(ticks, labels, rotation=45 * (axis is axis.axes.xaxis and len("".join(labels)) > 14))


def _histograms(ax: "Axes", scale: _Scale, sources: list[np.ndarray], model_name: str) -> None:
    bins = scale.bins(np.concatenate(sources))
    for places, name, colour, filled in zip(sources, ("data", model_name), (DATA, MODEL), (True, False), strict=True):
        shown = places[~np.isnan(places)]
        shares = np.histogram(shown, bins)[0] / max(len(shown), 1)
        ax.stairs(shares, bins, fill=filled, color=colour, alpha=0.45 if filled else 1, linewidth=1.5, label=name)
    ax.set_yticks([])
