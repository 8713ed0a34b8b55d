"""Parents' values as one standardised matrix."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from pyro_causalnf.mechanisms.scalar.distribution import converted
from pyro_causalnf.saving import saved_as

__all__ = ["LEFT_OUT", "Inputs", "Reader"]

LEFT_OUT = -1

Reader = Callable[[Mapping[str, Tensor]], tuple[Tensor, torch.Size]]


@saved_as("Inputs")
class Inputs(nn.Module):
    """Stacks the parents as (inputs, rows): a number is one input, an unordered category one per level.

    Args:
        parents: The parents' names.
        num_levels: Per parent, its number of unordered levels, 0 for a number, or `LEFT_OUT` if it gives no input.
        centre: Per input, what to subtract.
        spread: Per input, what to divide by.
        low: Per standardised input, where the bulk of the data starts.
        high: Per standardised input, where the bulk of the data ends.
    """

    centre: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor

    def __init__(
        self,
        parents: Sequence[str],
        num_levels: Sequence[int],
        centre: Tensor,
        spread: Tensor,
        low: Tensor,
        high: Tensor,
    ) -> None:
        super().__init__()
        self.parents = tuple(parents)
        self.num_levels = tuple(num_levels)
        for name, column in {"centre": centre, "spread": spread, "low": low, "high": high}.items():
            self.register_buffer(name, column.reshape(-1, 1).clone())

    def forward(self, values: Mapping[str, Tensor]) -> tuple[Tensor, torch.Size]:
        """Return the matrix, and the batch shape that its rows flatten."""
        return self.function()(values)

    def function(self) -> Reader:
        """Return `forward` as a plain function, which is cheaper to call than a module."""
        return partial(_standardised, self.parents, self.num_levels, self.centre, self.spread)

    def places(self) -> dict[str, int]:
        """Return the position of each parent's first input."""
        widths = (max(count or 1, 0) for count in self.num_levels)
        return dict(zip(self.parents, accumulate(widths, initial=0), strict=False))

    def confine(self, inputs: Tensor) -> Tensor:
        """Move each input to the nearest point of the bulk of the data."""
        return inputs.clamp(self.low, self.high)


def _standardised(
    parents: Sequence[str], num_levels: Sequence[int], centre: Tensor, spread: Tensor, values: Mapping[str, Tensor]
) -> tuple[Tensor, torch.Size]:
    if not parents:
        return centre, torch.Size()
    columns: Sequence[Tensor] = [converted(centre, values[parent]) for parent in parents]
    if len({column.shape for column in columns}) > 1:
        columns = torch.broadcast_tensors(*columns)
    shape = torch.Size(columns[0].shape)
    if any(num_levels):
        blocks = zip(columns, num_levels, strict=True)
        stacked = torch.cat([_indicators(column, count) if count else column[None] for column, count in blocks])
    else:
        stacked = torch.stack(list(columns)) if len(columns) > 1 else columns[0]
    if len(shape) != 1:
        stacked = stacked.reshape(len(centre), shape.numel())
    return (stacked - centre).div_(spread), shape


def _indicators(codes: Tensor, count: int) -> Tensor:
    return (codes == torch.arange(max(count, 0), device=codes.device)[(..., *[None] * codes.dim())]).to(codes.dtype)
