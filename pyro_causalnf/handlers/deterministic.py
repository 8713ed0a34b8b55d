"""Sites whose value the model computes: `pyro.deterministic`, a Delta, or what a reparametriser leaves."""

from typing import Any

from pyro.distributions import Delta, MaskedDistribution
from torch import Tensor

__all__ = ["as_delta", "computed_value"]


def computed_value(msg: Any) -> Tensor | None:
    """Return the value that the model computed for a site, whatever handlers did to it. None if the site is random."""
    delta = msg["fn"]
    while isinstance(delta, MaskedDistribution):
        delta = delta.base_dist
    if not isinstance(delta, Delta):
        return None
    value = delta.v
    if isinstance(msg["value"], Tensor):
        # Plates have expanded the Delta, but not the value that `pyro.deterministic` returns.
        while value.dim() > max(delta.event_dim, msg["value"].dim()) and (value.stride(0) == 0 or len(value) == 1):
            value = value[0]
    return value


def as_delta(value: Tensor, event_dim: int, sizes: dict[int, int]) -> Delta:
    """Return a Delta with batch dimensions of these sizes. By default `pyro.deterministic` declares none."""
    if sizes and event_dim == value.dim():
        event_dim = next(dims for dims in range(event_dim + 1) if _fits(value.shape[: value.dim() - dims], sizes))
    return Delta(value, event_dim=event_dim, validate_args=False)


def _fits(rows: tuple[int, ...], sizes: dict[int, int]) -> bool:
    return all(len(rows) < -dim or rows[dim] in (1, size) or size == -1 for dim, size in sizes.items())
