"""The scales on which two means are compared."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from pyro_causalnf.errors import unknown
from pyro_causalnf.estimators.effects.outcome import Outcome

__all__ = ["Scale", "check_scale", "difference", "linked", "reporting", "scale_title"]

Scale = Literal["difference", "ratio", "odds_ratio"]

# A square root of a covariance keeps only half of float64's digits.
_ROUNDING = 1e-6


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


def difference(mean: Tensor, deviations: Tensor, first: Any, second: Any) -> tuple[Tensor, Tensor]:
    """Subtract some estimates from others. Two that agree in every error but for rounding are the same quantity."""
    centre, errors = mean[first] - mean[second], deviations[:, first] - deviations[:, second]
    rounding = _ROUNDING * deviations[:, first].norm(dim=0) + _ROUNDING**2 * mean[first].abs()
    differs = (centre.abs() > rounding) | (errors.norm(dim=0) > rounding)
    return centre * differs + 0.0, errors * differs


def reporting(scale: Scale, outcome: Outcome) -> dict[str, Any]:
    """Return the options of an `Effect` that is a difference of linked means."""
    return {"bounds": outcome.difference_bounds} if scale == "difference" else {"is_log": True}
