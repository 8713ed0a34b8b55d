"""What an intervention can be, and the value it gives a node. The handlers and the tensor sweeps share this."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, constraints

from pyro_causalnf.errors import listing, warn
from pyro_causalnf.mechanisms.domain import nearest_codes
from pyro_causalnf.noise.gradients import guarded, guarded_like, sampled
from pyro_causalnf.noise.wrappers import representative

__all__ = [
    "Intervention",
    "as_tensor",
    "broadcast",
    "intervened_value",
    "is_function",
    "moves_with_parents",
    "named",
    "require_possible",
    "support_of",
]

Intervention: TypeAlias = Tensor | float | Callable[[Tensor], Tensor] | Distribution
"""A value (one, one per row, or a batch of scenarios), a function of the natural value, or a distribution."""


def is_function(intervention: object) -> TypeGuard[Callable[[Tensor], Tensor]]:
    """Whether the intervention reads the node's natural value. Pyro's distributions are callable, and do not."""
    return callable(intervention) and not isinstance(intervention, Distribution)


def named(values: object, what: str) -> dict[Any, Any]:
    """Copy a mapping from names to values, or say that one was expected."""
    if not isinstance(values, Mapping):
        raise TypeError(f"{what} must be a dict from names to values, like {{'t': 1.0}}, not {type(values).__name__}.")
    return dict(values)


def as_tensor(name: object, value: Any, device: torch.device | None = None) -> Tensor:
    """Read numbers as a tensor, without rounding Python's floats to float32."""
    if isinstance(value, Tensor):
        return value if device is None else value.to(device)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"The value for {name!r} must be a number or a tensor, not {value!r:.60}. "
            "Labels belong to the table methods; here a category is its code."
        )
    return torch.as_tensor(array.astype(np.float64), device=device)


def broadcast(name: object, given: Sequence[int], expected: Sequence[int]) -> torch.Size:
    """Broadcast the shape of a user's value with its site's."""
    if given == expected or not given:
        return torch.Size(expected)
    if not expected:
        return torch.Size(given)
    try:
        return torch.Size(np.broadcast_shapes(given, expected))
    except ValueError:
        raise ValueError(
            f"The value for {name!r} has shape {tuple(given)}, which does not broadcast with {tuple(expected)}. "
            "Give one value or one per row, and put scenarios on an axis to the left of the rows."
        ) from None


def intervened_value(
    name: object, intervention: Intervention, natural: Tensor, allowed: Distribution | Sequence[float] = ()
) -> Tensor:
    """Return the value that an intervention gives a node. It broadcasts with `natural`, and has its dtype.

    Args:
        name: The node, for messages.
        intervention: A value, a function or a distribution.
        natural: The value the node would have had. Only a function reads more than its shape and dtype.
        allowed: The node's levels, or its distribution. The default allows any finite number.
    """
    if isinstance(intervention, Distribution):
        rows = natural.shape[: natural.dim() - len(intervention.event_shape)]
        lottery = intervention.expand(broadcast(name, intervention.batch_shape, rows))
        drawn = lottery.rsample() if lottery.has_rsample else lottery.sample()
        return intervened_value(name, sampled(str(name), drawn, lottery), natural, allowed)
    given = intervention(natural) if is_function(intervention) else intervention
    value = as_tensor(name, given, natural.device)
    shape = broadcast(name, value.shape, natural.shape)
    levels = _levels(allowed, natural.device)
    if levels is not None:
        level = guarded_like(_nearest_level(name, value, levels).to(natural.dtype), [value])
        return guarded(str(name), level, [value] if value.requires_grad and torch.is_grad_enabled() else [])
    if natural.is_floating_point():
        value = value.to(natural.dtype)
    distribution = representative(allowed) if isinstance(allowed, Distribution) else None
    support = _lasting_support(distribution)
    require_possible(f"Cannot set {name!r} to", value.expand(shape) if support.event_dim else value, support)
    if _is_learnt(distribution) and not (inferred := _inferred_range(distribution)).check(value).all():
        warn(f"{name!r} is set outside the values of its data, {inferred}. The answer is an extrapolation.")
    return value.to(natural.dtype)


def require_possible(complaint: str, value: Tensor, support: constraints.Constraint) -> None:
    """Raise unless every entry is finite and in the support. The message starts with `complaint` and the entry."""
    if value.is_floating_point() and not math.isfinite(value.detach().sum()):
        _require(complaint, value, value.isfinite(), "It must be a finite number.")
    if support is not constraints.real and not (valid := support.check(value)).all():
        _require(complaint, value, valid, f"It must lie in the site's support, {support}.")


def support_of(distribution: Distribution) -> Any:
    """Return a distribution's support, or the real numbers if it states none or its levels are open."""
    try:
        example = representative(distribution)
        return constraints.real if _is_open(example) else example.support or constraints.real
    except NotImplementedError:
        return constraints.real


def _levels(allowed: Distribution | Sequence[float], device: torch.device) -> Tensor | None:
    """List the possible values. A node that was constant in the data is taken to have others too."""
    if isinstance(allowed, Distribution):
        distribution = representative(allowed)
        listed = isinstance(distribution, Bernoulli | Categorical) or (
            distribution.has_enumerate_support and hasattr(distribution, "levels")
        )
        listed = listed and not _is_open(distribution)
        allowed = distribution.enumerate_support(expand=False).flatten().tolist() if listed else ()
    return torch.tensor(allowed, dtype=torch.float64, device=device) if len(allowed) > 1 else None


def moves_with_parents(support: constraints.Constraint) -> bool:
    """Whether a support's bounds are tensors, as those of Uniform(x, x + 1) are."""
    return any(isinstance(bound, Tensor) for bound in vars(getattr(support, "base_constraint", support)).values())


def _is_learnt(distribution: object) -> TypeGuard[Distribution]:
    """A learnt distribution carries the `Domain` that was inferred from its column."""
    return hasattr(distribution, "domain")


def _is_open(distribution: Any) -> bool:
    return _is_learnt(distribution) and distribution.domain.is_open  # type: ignore[attr-defined]


def _inferred_range(distribution: Any) -> constraints.Constraint:
    levels = distribution.domain.levels
    return constraints.interval(levels[0], levels[-1]) if _is_open(distribution) else support_of(distribution)


def _lasting_support(distribution: Distribution | None) -> constraints.Constraint:
    """Drop bounds that were only inferred from data, and those that go with the old mechanism."""
    if distribution is None or _is_learnt(distribution):
        return constraints.real
    support = support_of(distribution)
    return constraints.real if moves_with_parents(support) and not support.is_discrete else support


def _nearest_level(name: object, value: Tensor, levels: Tensor) -> Tensor:
    """Snap to the sorted levels, since 0.1 in float32 is not the level 0.1."""
    exact = value.double()
    nearest = levels.take(nearest_codes(exact, levels))
    matches = value == nearest.float() if value.dtype == torch.float32 else exact == nearest
    if not matches.all():
        _require(f"Cannot set {name!r} to", value, matches, f"Valid choices: {listing(map(_plain, levels.tolist()))}.")
    return nearest


def _require(complaint: str, value: Tensor, valid: Tensor, rule: str) -> None:
    if not valid.all():
        culprit = value.expand(valid.shape + value.shape[valid.dim() :])[~valid][0]
        raise ValueError(f"{complaint} {_plain(culprit.tolist())}. {rule}")


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, float) and number.is_integer() else number
