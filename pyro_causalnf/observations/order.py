"""What identifies a set of rows, whatever order they come in."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

__all__ = ["SKETCH_SIZE", "canonical_order", "count_sketch", "hashed"]

# A sketch's squared length estimates a number of rows to within sqrt(2 / size), which is 9%.
SKETCH_SIZE = 256
# An odd constant with well-mixed bits, as a signed 64-bit integer.
_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64


def canonical_order(columns: Sequence[Tensor]) -> Tensor:
    """Return the order that sorts rows by the first column, then the second, and so on. Missing cells come last.

    It is quickest when the first column has few ties.
    """
    first, *rest = (column.cpu().numpy() for column in columns)
    order = first.argsort()
    differs = first[order[:-1]] < first[order[1:]]
    tied = ~(np.r_[differs, True] & np.r_[True, differs])[: len(order)]
    order[tied] = (rows := np.sort(order[tied]))[np.lexsort([column[rows] for column in (*reversed(rest), first)])]
    return torch.from_numpy(order).to(columns[0].device)


def count_sketch(columns: Sequence[Tensor], counts: Tensor | None = None) -> Tensor:
    """Add each row, with a hashed sign, to a hashed bucket (Charikar, Chen and Farach-Colton, 2002).

    The sketches of batches add up, and the squared distance of two sketches estimates how many rows their tables do not
    share. Values are rounded to single precision, which a trip through a text file keeps.
    """
    # Adding zero turns -0.0 into 0.0.
    bits = [(column + 0.0).float().nan_to_num(torch.inf).view(torch.int32) for column in columns]
    keys = hashed(bits) * _MULTIPLIER >> 40
    signs = (keys // SKETCH_SIZE % 2 * 2 - 1).double()
    return (keys % SKETCH_SIZE).bincount(signs if counts is None else signs * counts, SKETCH_SIZE).cpu()


def hashed(columns: Sequence[Tensor]) -> Tensor:
    """Mix each row of some columns of integers into 64 bits."""
    keys = torch.ones_like(columns[0], dtype=torch.int64)
    for column in columns:
        keys = (keys + column) * _MULTIPLIER
        keys ^= keys >> 32
    return keys
