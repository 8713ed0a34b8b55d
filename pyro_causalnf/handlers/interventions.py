"""What an intervention can be, and the value it gives a node. The handlers and the tensor sweeps share this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from pyro_causalnf.errors import listing

__all__ = ["Intervention", "as_tensor", "broadcast", "intervened_value", "is_function", "named"]

Intervention: TypeAlias = Tensor | float | Callable[[Tensor], Tensor] | Distribution
"""A value (one, one per row, or a batch of scenarios), a function of the natural value, or a distribution."""


def is_function(intervention: object) -> TypeGuard[Callable[[Tensor], Tensor]]:
    """Whether the intervention reads the node's natural value. Pyro's distributions are callable, and do not."""
    return callable(intervention) and not isinstance(intervention, Distribution)


def named(values: object, what: str) -> dict[Any, Any]:
    """Copy a mapping from names to values, or say that one was expected."""
    if not isinstance(values, Mapping):
        raise TypeError(
            f"{what} must be a dict from names to values, such as {{'t': 1.0}}, not {type(values).__name__}."
        )
    return dict(values)


def as_tensor(name: object, value: Any, device: torch.device | None = None) -> Tensor:
    """Read numbers as a tensor, without rounding Python's floats to float32."""
    if isinstance(value, Tensor):
        return value if device is None else value.to(device)
    try:
        return torch.tensor(value, dtype=torch.float64, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"The value for {name!r} must be a number or a tensor, not {value!r:.60}. "
            "Labels belong to the table methods; here a category is its code."
        ) from error


def broadcast(name: object, given: Sequence[int], expected: Sequence[int]) -> torch.Size:
    """Broadcast the shape of a user's value with its site's."""
    if given == expected or not given:
        return torch.Size(expected)
    width = max(len(given), len(expected))
    pairs = list(zip(*([1] * (width - len(shape)) + list(shape) for shape in (given, expected)), strict=True))
    if any(one != other and 1 not in (one, other) for one, other in pairs):
        raise ValueError(
            f"The value for {name!r} has shape {tuple(given)}, which does not broadcast with {tuple(expected)}. "
            "Give one value or one per row, and put scenarios on an axis to the left of the rows."
        )
    return torch.Size(other if one == 1 else one for one, other in pairs)


def intervened_value(
    name: object,
    intervention: Intervention,
    natural: Tensor,
    levels: Tensor | None = None,
    support: constraints.Constraint = constraints.real,
) -> Tensor:
    """Return the value that an intervention gives a node. It broadcasts with `natural`, and has its dtype.

    Args:
        name: The node, for messages.
        intervention: A value, a function or a distribution.
        natural: The value the node would have had. Only a function reads more than its shape and dtype.
        levels: The node's possible values, if they can be listed.
        support: Where the value must lie otherwise.
    """
    if isinstance(intervention, Distribution):
        rows = natural.shape[: natural.dim() - len(intervention.event_shape)]
        law = intervention.expand(broadcast(name, intervention.batch_shape, rows))
        given: Any = law.rsample() if law.has_rsample else law.sample()
    else:
        given = intervention(natural) if is_function(intervention) else intervention
    value = as_tensor(name, given, natural.device)
    broadcast(name, value.shape, natural.shape)
    if levels is not None:
        return _nearest_level(name, value, levels).to(natural.dtype)
    if natural.is_floating_point():
        value = value.to(natural.dtype)
    _require(name, value, value.isfinite(), "It must be a finite number.")
    if support is not constraints.real:
        full = value.expand(broadcast(name, value.shape, natural.shape)) if support.event_dim else value
        _require(name, full, support.check(full), f"It must lie in the site's support, {support}.")
    return value.to(natural.dtype)


def _nearest_level(name: object, value: Tensor, levels: Tensor) -> Tensor:
    """Snap to the sorted levels, since 0.1 in float32 is not the level 0.1."""
    levels, exact = levels.double(), value.double()
    nearest = levels[torch.bucketize(exact.detach().contiguous(), (levels[1:] + levels[:-1]) / 2)]
    matches = (exact == nearest) | (value == nearest.to(value.dtype)) & value.is_floating_point()
    if not matches.all():
        _require(name, value, matches, f"Valid choices: {listing(map(_plain, levels.tolist()))}.")
    return nearest


def _require(name: object, value: Tensor, valid: Tensor, rule: str) -> None:
    if not valid.all():
        culprit = value.expand(valid.shape + value.shape[valid.dim() :])[~valid][0]
        raise ValueError(f"Cannot set {name!r} to {_plain(culprit.tolist())}. {rule}")


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, float) and number.is_integer() else number
