"""The scales on which two means are compared."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from pyro_causalnf.errors import unknown
from pyro_causalnf.estimators.effects.outcome import Outcome

__all__ = ["Scale", "check_scale", "linked", "reporting", "scale_title"]

Scale = Literal["difference", "ratio", "odds_ratio"]


def check_scale(scale: Scale, outcome: Outcome) -> None:
    if scale not in get_args(Scale):
        raise ValueError(unknown("scale", scale, get_args(Scale)))
    if scale == "odds_ratio" and not outcome.is_probability:
        raise ValueError(
            f"An odds ratio compares probabilities, and the {outcome.name} is not one. Use event= or 'ratio'."
        )


def scale_title(scale: Scale, name: str) -> str:
    return {"difference": "Difference in", "ratio": "Ratio of", "odds_ratio": "Odds ratio of"}[scale] + f" {name}"


def linked(scale: Scale, mean: Tensor, deviations: Tensor) -> tuple[Tensor, Tensor]:
    """Move means and their deviations to where the comparison is a difference."""
    if scale == "difference":
        return mean, deviations
    rest = 1 - mean if scale == "odds_ratio" else torch.ones_like(mean)
    if (bad := (mean <= 0) | (rest <= 0)).any():
        raise ValueError(
            f"One estimated mean is {mean[bad][0]:.3g}, so the {scale.replace('_', ' ')} is not defined. "
            "Use scale='difference'."
        )
    return (mean / rest).log(), deviations / (mean * rest)


def reporting(scale: Scale, outcome: Outcome) -> dict[str, Any]:
    """Return the options of an `Effect` that is a difference of linked means."""
    return {"bounds": outcome.difference_bounds} if scale == "difference" else {"is_log": True}
