"""Undoes the rounding of a trip from a value to noise and back."""

import torch
from torch import Tensor

__all__ = ["keep_where"]


def keep_where(unchanged: Tensor, factual: Tensor, recomputed: Tensor) -> Tensor:
    """Take the factual value where nothing changed, and the recomputed one elsewhere.

    The gradient is always the recomputed value's, so an optimizer can start from the null intervention.
    """
    factual = factual.to(recomputed.dtype)
    if recomputed.requires_grad:
        factual = factual.detach() + (recomputed - recomputed.detach())
    return torch.where(unchanged, factual, recomputed)
