"""Picking a few rows to stand for many."""

import torch
from torch import Tensor

__all__ = ["draw_rows", "leverage", "spread_rows"]


def spread_rows(num_rows: int, count: int) -> Tensor:
    """Pick about `count` rows from all over a table, in golden-ratio steps that match no period it may have."""
    if num_rows <= 2 * count:
        return torch.arange(num_rows)
    return (torch.arange(count, dtype=torch.float64).mul((5**0.5 - 1) / 2).frac() * num_rows).long()


def leverage(inputs: Tensor) -> Tensor:
    """Return a rough leverage per row. Outlying rows alone pin a function down there, so a sample must keep them."""
    if not len(inputs):
        return inputs.new_ones(inputs.shape[1])
    size = inputs.square().amax(0).clamp_(min=1).square_()
    return size + size[spread_rows(len(size), 500)].median()


def draw_rows(importance: Tensor, count: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw about `count` rows by Poisson sampling in proportion to `importance`. Returns them and their weights."""
    chance = importance
    for _ in range(4):  # Capping at one lowers the total, so rescale a few times.
        chance = (chance * (count / chance.sum())).clamp_(max=1)
    rows = (torch.rand(len(chance), generator=generator) < chance).nonzero()[:, 0]
    return rows, 1 / chance[rows]
