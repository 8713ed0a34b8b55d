"""The cells that rounded or heaped values stand for."""

import torch
from torch import Tensor, nn

from pyro_causalnf.saving import saved_as

__all__ = ["Grid", "interpolate"]


@saved_as("Grid")
class Grid(nn.Module):
    """Divides the latent line into a cell for each multiple of `step`, wide for a heap and narrow beside it.

    Args:
        step: The distance between possible values.
        edges: Some of the points halfway between two values, in rising order.
        cuts: Where each lies on the latent line. The others are interpolated, and stay in place beyond the ends.
    """

    edges: Tensor
    cuts: Tensor

    def __init__(self, step: float, edges: Tensor, cuts: Tensor) -> None:
        super().__init__()
        self.step = step
        self.register_buffer("edges", edges)
        self.register_buffer("cuts", cuts)

    def cell(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest latent number that is recorded as the value."""
        steps = (value / self.step).round()
        low, high = (_moved((steps + side) * self.step, self.edges, self.cuts) for side in (-0.5, 0.5))
        return low, high

    def unrounded(self, latent: Tensor) -> Tensor:
        """Return a number that rounds to the value in whose cell the latent number lies."""
        return _moved(latent, self.cuts, self.edges)


def _moved(points: Tensor, old: Tensor, new: Tensor) -> Tensor:
    return points + interpolate(points.clamp(old[0], old[-1]), old, new - old)


def interpolate(points: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Evaluate the straight lines between values at rising knots."""
    right = torch.searchsorted(knots, points.detach().contiguous()).clamp(1, len(knots) - 1)
    return torch.lerp(values[right - 1], values[right], (points - knots[right - 1]) / (knots[right] - knots[right - 1]))
