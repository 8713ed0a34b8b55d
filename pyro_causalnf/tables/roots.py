"""Noise for new rows that keeps the dependence among a table's roots."""

import torch
from torch import Tensor
from torch.special import log_ndtr

from pyro_causalnf.inference.copula import Copula
from pyro_causalnf.inference.ties import tied_places
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import normal

__all__ = ["tied_noise"]


def tied_noise(model: StructuralModel, copula: Copula, count: int) -> dict[str, Tensor]:
    """Draw the tied roots' noises for `count` rows."""
    if not (places := tied_places(model)):
        return {}
    correlation = torch.tensor(copula["correlation"], dtype=torch.float64, device=model.device)
    draws = normal([count, len(correlation)], correlation) @ torch.linalg.cholesky(correlation).T
    return {node: -(-log_ndtr(draws[:, at])).log() if len(at) > 1 else draws[:, at[0]] for node, at in places.items()}
