"""Orders of rows and columns that depend only on the numbers, so that the order they came in cannot change a fit."""

import math

import numpy as np
import torch
from torch import Tensor

from pyro_causalnf.observations import canonical_order
from pyro_causalnf.observations.sampling import spread_rows

__all__ = ["column_order", "row_order"]

_ROWS_TO_COMPARE = 2000
# Keeps a bin in which a discrete column is constant from counting as an infinite gain.
_LEAST_VARIANCE = 0.0025


def row_order(*blocks: Tensor) -> Tensor:
    """Return the order in which to fit the rows of some blocks."""
    return canonical_order([block[:, column] for block in blocks for column in _by_size(block)])


def column_order(value: Tensor, context: Tensor) -> list[int]:
    """Order the columns of the context and then those of the value, numbered side by side, for an autoregression.

    Mechanisms fit best with causes first. Knowing a cause usually narrows its effect more than the reverse does, so
    columns are sorted by how much the others narrow them, less how much they narrow the others.
    """
    rows, columns = spread_rows(len(value), _ROWS_TO_COMPARE).to(value.device), _by_size(value)
    sample, bins = value[rows][:, columns], math.isqrt(len(rows))
    sample = ((sample - sample.mean(0)) / sample.std(0).clamp(min=1e-300)).float()
    moments, narrowing = torch.stack([sample, sample.square()], 1), sample.new_empty(len(columns), len(columns))
    for index, ranked in enumerate(sample.T.argsort(stable=True)[:, : len(rows) // bins * bins]):
        mean, square = moments.index_select(0, ranked).unflatten(0, (bins, -1)).mean(1).unbind(1)
        narrowing[index] = -(square - mean.square()).clamp(min=_LEAST_VARIANCE).log().mean(0)
    lateness = (narrowing - narrowing.T).sum(0)
    return [*_by_size(context), *(context.shape[1] + columns[index] for index in lateness.argsort(stable=True))]


def _by_size(block: Tensor) -> list[int]:
    return np.lexsort(torch.stack([block.sum(0), block.amax(0)]).cpu().numpy()).tolist()
