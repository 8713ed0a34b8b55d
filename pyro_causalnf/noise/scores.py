"""How a discrete counterfactual value depends on the two distributions: its probability, and its rate of jumping."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.distributions import Categorical
from torch import Tensor
from torch.distributions import Independent, OneHotCategorical

from pyro_causalnf.noise.choice import ByGumbel, WithRule
from pyro_causalnf.noise.gumbel import logits_of
from pyro_causalnf.noise.normal import FAR, normal_log_mass
from pyro_causalnf.noise.protocol import from_noise
from pyro_causalnf.noise.rank import NEVER, ByRank, cdf_of
from pyro_causalnf.noise.wrappers import WRAPPERS
from pyro_causalnf.seeding import uniform

__all__ = ["Transition", "transition"]

# A category this unlikely never wins, and ratios of such chances still fit in float64.
_LEAST_LOGIT = -150.0
# This share of a value's interval past its edge is clear of rounding, and within the next value's.
_NUDGE = 1e-3


class Transition(NamedTuple):
    """What the estimators of a gradient need, for each independent entry of a value.

    Attributes:
        log_prob: Given the factual value.
        has_moved: Whether the distribution differs from the factual one.
        ties: Zeros, for the edges between values that lie just where they did. Moving one of them is a kink.
        noise: Gives a neighbouring value.
        rate: Its gradient is the rate of jumps to that neighbour. At a kink it is the mean of the two sides'.
    """

    log_prob: Tensor
    has_moved: bool
    ties: Tensor
    noise: Tensor | None = None
    rate: Tensor | None = None


def transition(old: Any, before: Tensor, new: Any, after: Tensor) -> Transition | None:
    """With no `old` distribution, the value is a fresh draw. Returns None if the noise rule is a user's own."""
    second = _cell(new, after)
    if old is None and second is not None and second.logits is not None:
        log_chances = second.logits.expand(*np.broadcast_shapes(second.low.shape, second.logits.shape[:-1]), -1)
        after = second.low.expand(log_chances.shape[:-1])[..., None]
        return _to_another(lambda winner: log_chances.gather(-1, winner)[..., 0].exp(), after, log_chances.shape[-1])
    first = _Cell(*after.new_tensor([-NEVER, NEVER], dtype=torch.float64)) if old is None else _cell(old, before)
    if first is None or second is None:
        return None
    if first.logits is not None and second.logits is not None:
        return _between_winners(first.logits, first.low, second.logits, second.low)
    low, high, start, end = edges = torch.stack(torch.broadcast_tensors(*first[:2], *second[:2]))
    log_mass = normal_log_mass(low, high)
    is_inner, shifts = ~torch.isin(edges[2:].abs(), edges.new_tensor([FAR, NEVER])), edges[2:] - edges[:2]
    found = Transition(
        (normal_log_mass(low.maximum(start), high.minimum(end)) - log_mass).sum(-1),
        bool((is_inner & (shifts != 0)).any()),
        shifts[is_inner & (shifts == 0)],
    )
    if low.shape[-1] > 1:
        return found
    # Only an edge within the factual interval can pass the noise. If both can, one is chosen.
    can_fall, can_rise = is_inner & (low <= edges[2:]) & (edges[2:] <= high)
    is_rise = can_rise & (~can_fall | (uniform(low.shape, low) < 0.5))
    edge, side = torch.where(is_rise, end, start), torch.where(is_rise, 1, -1)
    with torch.no_grad():
        noise = (edge + side * _NUDGE * (end - start).clamp(max=1))[..., 0]
        beyond: Any = _cell(new, from_noise(new, noise))
        # The values on the edge's two sides both count its jumps, so that a rare one gets no great weight.
        log_pair = normal_log_mass(low.maximum(start.minimum(beyond.low)), high.minimum(end.maximum(beyond.high)))
        share = (normal_log_mass(low, edge) - log_mass).exp().clamp(max=1)
        weight = side * (can_fall.double() + can_rise) / (1 + ((edge == low) | (edge == high)))
        slopes = [
            (-(x**2) / 2 - math.log(2 * math.pi) / 2 - log_pair).exp().nan_to_num(0, 0, 0) for x in (low, high, edge)
        ]
    rate = weight * ((1 - share) * slopes[0] * low + share * slopes[1] * high - slopes[2] * edge)
    return found._replace(noise=noise, rate=rate[..., 0])


class _Cell(NamedTuple):
    """The noises that give a value: intervals on a last axis, or those with which the category `low` wins."""

    low: Tensor
    high: Tensor
    logits: Tensor | None = None


def _cell(distribution: Any, value: Tensor) -> _Cell | None:
    rule: Any = None
    while isinstance(distribution, (*WRAPPERS, Independent)):
        rule = distribution.rule if rule is None and isinstance(distribution, WithRule) else rule
        distribution = distribution.base_dist
    function = from_noise.dispatch(type(distribution)) if rule is None else rule.from_noise
    rule = getattr(function, "__self__", None)
    if isinstance(rule, ByRank):
        ends = [cdf_of(distribution).interval(value)]
    elif hasattr(distribution, "noise_interval"):
        ends = [distribution.noise_interval(value)]
    elif hasattr(rule, "intervals"):
        ends = rule.intervals(distribution, value)
    else:
        if isinstance(rule, ByGumbel):
            distribution, value = rule.as_choice(distribution, value)
        elif isinstance(distribution, OneHotCategorical):
            distribution, value = distribution._categorical, value.argmax(-1)
        elif hasattr(distribution, "codes"):
            distribution, value = Categorical(logits=distribution.logits), distribution.codes(value)
        elif function is not from_noise.dispatch(Categorical):
            return None
        return _Cell(value.long(), value.long(), logits_of(distribution).clamp(min=_LEAST_LOGIT))
    low, high = (torch.stack(torch.broadcast_tensors(*side), -1).double() for side in zip(*ends, strict=True))
    return _Cell(low, high)


def _between_winners(old: Tensor, before: Tensor, new: Tensor, after: Tensor) -> Transition:
    """Gumbel-max is a race of exponential clocks, with rates p in one world and q in the other.

    With D(r) = sum(max(p, r q)), the winner i stays with chance 1 / D(p_i / q_i), and gives way to j with q_j times the
    integral of 1 / D(r)^2 from p_j / q_j to p_i / q_i. D is a line between neighbouring ratios.
    """
    old, new, before, after = torch.broadcast_tensors(old, new, before[..., None], after[..., None])
    ratios, order = (old - new).exp().sort(-1)
    p, q = old.exp().gather(-1, order), new.exp().gather(-1, order)
    heights = ratios * (q.cumsum(-1) - q) + p.flip(-1).cumsum(-1).flip(-1)
    is_before, is_same = order == before, (old == new).all(-1)

    def chance(winner: Tensor) -> Tensor:
        is_after = order == winner
        is_between = (is_after.cumsum(-1) > is_before.cumsum(-1))[..., :-1]
        integral = (is_between * ratios.diff() / (heights[..., 1:] * heights[..., :-1])).sum(-1)
        integral = torch.where(is_same, ((is_before.double() - is_after.double()) * ratios).sum(-1) / 2, integral)
        return torch.where(
            (is_before & is_after).any(-1), (is_before / heights).sum(-1), (is_after * q).sum(-1) * integral
        )

    found = _to_another(chance, after[..., :1], old.shape[-1])
    return found._replace(has_moved=not is_same.all(), ties=(new - old)[is_same].flatten())


def _to_another(chance: Callable[[Tensor], Tensor], winner: Tensor, size: int) -> Transition:
    """Every other category is a neighbour, and one is chosen."""
    other = (winner + 1 + (uniform(winner.shape, winner.double()) * (size - 1)).long()) % size
    noise = (other == torch.arange(size, device=winner.device)).double() * -2 * _LEAST_LOGIT
    return Transition(chance(winner).clamp(min=1e-300).log(), True, noise[..., :0], noise, (size - 1) * chance(other))
