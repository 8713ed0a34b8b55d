"""Moving a chunk's columns between the host and a model's device."""

from collections.abc import Mapping

import torch
from torch import Tensor

__all__ = ["moved"]


def moved(columns: Mapping[str, Tensor], device: torch.device | str) -> dict[str, Tensor]:
    """Move columns of one shape in a single copy, since every copy makes the host wait for the GPU."""
    if not columns or next(iter(columns.values())).device == torch.device(device):
        return dict(columns)
    return dict(zip(columns, torch.stack(list(columns.values())).to(device).unbind(), strict=True))
