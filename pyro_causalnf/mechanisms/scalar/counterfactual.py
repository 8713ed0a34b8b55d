"""A quick counterfactual for a continuous node, which skips the stages that its parents do not reach."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_causalnf.mechanisms.base import Mechanism, Values
from pyro_causalnf.mechanisms.scalar.distribution import converted
from pyro_causalnf.mechanisms.scalar.stages import Link, Stage, Standardise, back_through, through

__all__ = ["staged_counterfactual"]

# Up to this many rows, calling a mechanism costs more than its arithmetic.
_FEW_ROWS = 16_384


def staged_counterfactual(mechanism: Mechanism, value: Tensor, factual: Values, world: Values) -> Tensor | None:
    """`Mechanism.counterfactual_shortcut`, for a mechanism whose distribution is a list of stages."""
    if mechanism.domain.discrete:
        return None
    like, before, after = _stages(mechanism, value.shape, factual, world)
    value = converted(like, value)
    # Going through the last stages and back changes nothing, if they do not depend on the parents.
    while before and before[-1] is after[-1]:
        before, after = before[:-1], after[:-1]
    match before, after:
        case (Link(is_straight=True) as link, Standardise() as old), (_, Standardise() as new):
            # A scale that is one number beside a location per row is constant: the noise is additive.
            if old.location.dim() > old.log_scale.dim() == 0:
                return torch.add(value, new.location - old.location, alpha=link.spread)
    return back_through(after, through(before, value))


def _stages(
    mechanism: Mechanism, rows: torch.Size, factual: Values, world: Values
) -> tuple[Tensor, Sequence[Stage], Sequence[Stage]]:
    """Return a tensor in the mechanism's dtype, and its stages in each world."""
    if math.prod(rows) <= _FEW_ROWS:
        pairs = {name: (factual[name], new if new.dim() else new.expand(rows)) for name, new in world.items()}
        if all(before.shape == after.shape == rows for before, after in pairs.values()):
            both = mechanism({name: torch.stack(pair) for name, pair in pairs.items()})
            before, after = zip(*[stage.halves() for stage in both.stages], strict=True)
            return both.like, before, after
    distribution = mechanism(factual)
    return distribution.like, distribution.stages, mechanism(world).stages
