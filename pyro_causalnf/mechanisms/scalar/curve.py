"""An increasing piecewise quadratic, as a stage."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_causalnf.mechanisms.scalar.stages import Stage

__all__ = ["Curve", "Edges"]

# From this many points on, a grid finds their pieces faster than the CPU's binary search.
_MANY_POINTS = 1500
_CELLS = 1024


class Edges:
    """Increasing numbers that cut the line into pieces."""

    def __init__(self, edges: Tensor) -> None:
        self.edges = edges.detach()

    def pieces(self, points: Tensor) -> Tensor:
        """Count the edges below each of a vector's points."""
        if points.numel() < _MANY_POINTS or not points.is_cpu:
            return torch.bucketize(points.contiguous(), self.edges)
        below_cell, ends, most_per_cell = self._grid
        points = points.detach()
        piece = below_cell.index_select(0, self._cells(points))
        for _ in range(most_per_cell):
            piece += points > ends.index_select(0, piece)
        return piece

    def _cells(self, points: Tensor) -> Tensor:
        offset, scale = self._to_cells
        # The second clamp catches NaN.
        return torch.add(offset, points, alpha=scale).clamp_(0, _CELLS).int().clamp_(0, _CELLS)

    @cached_property
    def _to_cells(self) -> tuple[Tensor, float]:
        width = float(self.edges[-1] - self.edges[0])
        scale = _CELLS / width if width > 1e-30 else 0.0
        return -scale * self.edges[0], scale

    @cached_property
    def _grid(self) -> tuple[Tensor, Tensor, int]:
        counts = self._cells(self.edges).bincount(minlength=_CELLS + 1)
        return counts.cumsum(0) - counts, pad(self.edges, (0, 1), value=torch.inf), int(counts.max())


class Curve(Stage):
    """The rows of `table` hold each piece's start, and its height, slope and bend there.

    The first piece runs backwards from its start.
    """

    def __init__(self, table: Tensor, knots: Edges) -> None:
        self.table = table
        self.knots = knots

    def __call__(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]:
        outputs, slope = self._at(inputs)
        return outputs, slope.log()

    def apply(self, inputs: Tensor, /) -> Tensor:
        return self._at(inputs)[0]

    def inverse(self, outputs: Tensor, /) -> Tensor:
        start, height, slope, bend = self._look_up(outputs, self._heights)
        rise = outputs - height
        end_slope = torch.addcmul(slope * slope, bend, rise, value=2).relu_().sqrt()
        return torch.addcdiv(start, rise, slope + end_slope, value=2)

    @cached_property
    def _heights(self) -> Edges:
        return Edges(self.table[1, 1:])

    def _at(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        start, height, slope, bend = self._look_up(inputs, self.knots)
        run = inputs - start
        end_slope = torch.addcmul(slope, bend, run)
        return torch.addcmul(height, run, slope + end_slope, value=0.5), end_slope

    def _look_up(self, points: Tensor, edges: Edges) -> tuple[Tensor, ...]:
        if points.dim() == 1:
            return self.table.gather(1, edges.pieces(points).expand(4, -1)).unbind()
        return tuple(column.view_as(points) for column in self._look_up(points.reshape(-1), edges))
