"""Find the cells that lie far beyond the rest of their column, or far from what their parents predict."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_causalnf.errors import listing
from pyro_causalnf.noise import from_noise, sample_noise
from pyro_causalnf.observations import Observations
from pyro_causalnf.tables import TableModel
from pyro_causalnf.tables.columns import NumericColumn, to_numbers
from pyro_causalnf.tables.columns.wild import wild_values

__all__ = ["wild_cells"]

# What an exact mechanism leaves below this share of the column's range is rounding.
_ROUNDING = 1e-6
_NOISE_DRAWS = 1001
_FEW_ROWS = 3


def wild_cells(model: TableModel, frame: pd.DataFrame, table: Observations) -> Iterator[dict[str, Any]]:
    """Yield a finding per node with wild cells. Its size is the root of their share of the squared distances."""
    repeats = np.ones(len(table)) if table.counts is None else table.counts.cpu().numpy()
    repeats = repeats * (1 if table.weight is None else table.weight.cpu().numpy() > 0)
    is_known = np.zeros(len(table), dtype=bool)
    for node, cells in sorted(model.schema.find(frame).items(), key=lambda item: model.nodes.index(item[0])):
        if not isinstance(column := model.schema.columns[node], NumericColumn):
            continue
        # The encoded column lacks the cells that the fit took for wild.
        values, natural = (
            to_numbers(cells, node),
            repeats * ~table.excluded.get(node, torch.tensor(False)).cpu().numpy(),
        )
        distances, beside = values - np.nanmedian(values), "the column's other values"
        is_wild = np.isin(values, [*column.wild, *wild_values(values, natural)]) & (natural > 0)
        if not is_wild.any() and model.mechanism(node).parents and not column.domain.levels:
            # A wild parent makes its children look wild too.
            distances, beside = np.where(is_known, np.nan, _residuals(model, node, table)), "what its parents predict"
            distances[np.abs(distances) < _ROUNDING * np.ptp(column.span)] = 0
            is_off = (np.abs(distances) > 0) & (natural > 0)
            # The few rows that break an exact relation have no tail to be judged by.
            is_exact = not column.domain.discrete and is_off.sum() <= _FEW_ROWS < np.sum(distances == 0)
            is_wild = is_off & (is_exact | np.isin(distances, wild_values(distances, natural)))
        if is_wild.any():
            is_known |= is_wild
            squares, rows = np.nan_to_num(distances) ** 2 * natural, frame.index[is_wild].tolist()
            found = ", ".join(f"{value:.7g}" for value in np.unique(values[is_wild]))
            where = f"{found} in row{'s' * (len(rows) > 1)} {listing(rows, _FEW_ROWS)}, far from {beside}"
            yield {
                "node": node,
                "test": "wild cells",
                "where": where,
                "size": (squares @ is_wild / squares.sum()) ** 0.5,
            }


def _residuals(model: TableModel, node: str, table: Observations) -> np.ndarray:
    """Return each value less its conditional median, or NaN where the row lacks it or a parent."""
    mechanism, found = model.mechanism(node), torch.full_like(table.values[node], torch.nan)
    shown = ~torch.stack([table.values[name] for name in (node, *mechanism.parents)]).isnan().any(0)
    for chunk in model.chunks(int(shown.sum())):
        rows = shown.nonzero()[chunk, 0]
        distribution = mechanism({parent: table.values[parent][rows] for parent in mechanism.parents})
        if (noise := sample_noise(distribution, torch.Size([_NOISE_DRAWS]))).dim() == 1:
            found[rows] = table.values[node][rows] - from_noise(distribution, noise.median().expand(len(rows)))
    return found.cpu().numpy()
