"""SciPy's special functions on tensors, for the distribution functions that torch lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

__all__ = ["differentiable", "on_cpu"]


def on_cpu(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    """Apply a NumPy function in float64. The result has no gradient."""
    arrays = [argument.detach().cpu().double().numpy() for argument in arguments]
    return torch.as_tensor(function(*arrays), device=arguments[0].device)


def differentiable(function: Callable[..., Tensor], *arguments: Tensor, steps: list[Tensor]) -> Tensor:
    """Apply an elementwise function that has no gradient, and attach one from central differences of these sizes."""
    fixed = [argument.detach().double() for argument in arguments]
    result = function(*fixed)
    for index, (argument, step) in enumerate(zip(arguments, steps, strict=True)):
        if argument.requires_grad and torch.is_grad_enabled():
            step = step.detach().double()
            up, down = (function(*fixed[:index], fixed[index] + move, *fixed[index + 1 :]) for move in (step, -step))
            result = result + ((up - down) / (2 * step)).nan_to_num(0, 0, 0) * (argument - argument.detach())
    return result
