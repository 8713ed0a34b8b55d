"""Parents' values as one standardised matrix."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

__all__ = ["Inputs"]


class Inputs(nn.Module):
    """Stacks the parents as (inputs, rows): a number is one input, an unordered category one per level.

    Args:
        parents: The parents' names.
        num_levels: Per parent, its number of unordered levels, or 0 for a number.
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
        centre = self.centre
        if not self.parents:
            return centre, torch.Size()
        columns = torch.broadcast_tensors(
            *(torch.as_tensor(values[parent], dtype=centre.dtype, device=centre.device) for parent in self.parents)
        )
        blocks = [
            _indicators(column.flatten()[None], count) if count else column.flatten()[None]
            for column, count in zip(columns, self.num_levels, strict=True)
        ]
        stacked = torch.cat(blocks) if len(blocks) > 1 else blocks[0]
        return (stacked - centre).div_(self.spread), columns[0].shape

    def confine(self, inputs: Tensor) -> Tensor:
        """Move each input to the nearest point of the bulk of the data."""
        return inputs.clamp(self.low, self.high)


def _indicators(codes: Tensor, count: int) -> Tensor:
    return (codes == torch.arange(count, device=codes.device)[:, None]).to(codes.dtype)
