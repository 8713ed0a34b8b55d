"""Other starts for a fit whose own start, in the data's units, leads to no good maximum."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyro_causalnf.learning.svi.quasi_newton import QuasiNewton

__all__ = ["best_of_starts"]

_SHRINKAGES = (*(10.0**-power for power in range(1, 13)), 0.0)
# Values to try for a weight: over many orders if it is in the data's units, or a few if it is a logarithm.
_VALUES = [sign * size for sign in (1, -1) for size in (*(10.0**power for power in range(-8, 9)), 2, 3, 5, 7, 13, 16)]
_ROUNDS = 4


def best_of_starts(
    landscape: QuasiNewton, maximise: Callable[[], str | None], errors: Callable[[], Tensor] | None, least_gain: float
) -> str | None:
    """Maximise from the present weights and, where that ends badly, from others. Leave the weights at the best end.

    Args:
        landscape: Reads and sets the weights, and gives their loss.
        maximise: Moves the weights to a maximum, and returns why it failed, if so.
        errors: Gives the present weights' standard errors, which show a plateau. With None, none is looked for.
        least_gain: By how much a later end must lower the loss to be preferred.

    Returns:
        Why the best end is a failure, if so.
    """
    start = landscape.point
    best: tuple[float, Tensor, str | None] = (math.inf, start, None)

    def attempt(point: Tensor) -> bool:
        nonlocal best
        if not math.isfinite(landscape.loss_at(point)):
            return False
        failure = maximise()
        if is_better := (loss := landscape.loss_at(landscape.point)) < best[0] - least_gain:
            best = loss, landscape.point, failure
        return is_better

    def scanned(point: Tensor, is_free: Tensor) -> Tensor:
        for index in is_free.nonzero():
            point = min([point, *(point.index_fill(0, index, value) for value in _VALUES)], key=landscape.loss_at)
        return point

    attempt(start)
    # In large units a start may overflow, or saturate a sigmoid. A smaller one does not.
    if landscape.loss_at(shrunk := min((start * factor for factor in _SHRINKAGES), key=landscape.loss_at)) < best[0]:
        attempt(shrunk)
    for _ in range(_ROUNDS):
        landscape.point = point = best[1]
        if errors is None or best[0] == math.inf:
            break
        # A constant that ran off to 0, say, has no gradient left that would bring it back once the rest is in place.
        is_stuck = ~(errors() < point.abs().clamp(min=1)) | (best[2] is not None)
        every = torch.ones_like(is_stuck)
        if not is_stuck.any() or not (
            attempt(torch.where(is_stuck, start, point))
            or attempt(scanned(point, is_stuck))
            or attempt(scanned(scanned(start, every), every))
            or attempt(scanned(torch.where(is_stuck, start, point), is_stuck))
        ):
            break
    landscape.point = best[1]
    return best[2]
