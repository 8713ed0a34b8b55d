"""SciPy's special functions on tensors, for the distribution functions that torch lacks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["differentiable", "on_cpu"]

# A central difference of this relative size is good to about ten digits in float64.
_STEP = 1e-5


def on_cpu(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    """Apply a NumPy function in float64. The result has no gradient."""
    arrays = [np.asarray(argument.numpy(force=True), dtype=np.float64) for argument in arguments]
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.asarray(function(*arrays))).to(arguments[0].device)


def differentiable(function: Callable[..., Any], *arguments: Tensor, room: Callable[[], list[Any]]) -> Tensor:
    """Apply an elementwise NumPy function, and attach a gradient from central differences.

    `room` gives, for each argument, the distance over which the function is smooth, or None if it is a count.
    """
    result = on_cpu(function, *arguments)
    if not torch.is_grad_enabled() or not any(argument.requires_grad for argument in arguments):
        return result
    fixed = [argument.detach().double() for argument in arguments]
    for index, (argument, size) in enumerate(zip(arguments, room(), strict=True)):
        if argument.requires_grad and size is not None:
            step = _STEP * (size.detach().double() if isinstance(size, Tensor) else size)
            up, down = (on_cpu(function, *fixed[:index], fixed[index] + h, *fixed[index + 1 :]) for h in (step, -step))
            result = result + ((up - down) / (2 * step)).nan_to_num(0, 0, 0) * (argument - argument.detach())
    return result
