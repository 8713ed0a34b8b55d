"""Copies of distributions, whose tensors a model may overwrite before the noise is abducted."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import AffineTransform, Distribution

__all__ = ["snapshot"]

_WITH_PARAMETERS, _IMMUTABLE = (Distribution, AffineTransform), {torch.Size, bool, int, type(None)}


def snapshot(item: Any) -> Any:
    """Copy a tensor, or the tensors in a distribution."""
    if isinstance(item, Tensor):
        # An expanded tensor stays expanded, so that it takes no more memory and gives the same bits.
        if 0 not in (steps := item.stride()):
            return item.clone()
        return item[tuple([slice(None if step else 1) for step in steps])].clone().expand_as(item)
    if type(item) is list:
        return [snapshot(part) for part in item]
    if not isinstance(item, _WITH_PARAMETERS):
        return item
    copy = object.__new__(type(item))
    copy.__dict__ = {key: part if type(part) in _IMMUTABLE else snapshot(part) for key, part in vars(item).items()}
    if "_inv" in copy.__dict__:
        copy.__dict__["_inv"] = None
    return copy
