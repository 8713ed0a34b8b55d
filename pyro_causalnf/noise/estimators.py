"""The part of a gradient that comes from the jumps of discrete nodes, which autograd cannot see.

Two unbiased estimators give it. The better one moves each row's draw to a neighbouring value, and multiplies the change
in the outcome by the rate at which such moves happen (Arya et al., 2022). It needs the outcome in that other world.
Without it, the outcome less a baseline multiplies the gradient of the draw's log-probability (Williams, 1992).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from pyro_causalnf.noise.axes import Place, Slice

__all__ = ["MANY", "Draw", "Draws", "mixed_rows", "with_jumps"]

MANY = 100
"""A mean of this many draws stands for its expectation. An outcome that mixes more is too noisy to give a gradient."""
# A baseline from this many rows adds a tenth to the variance.
_FEW = 10


@dataclass(eq=False)
class Draw:
    """The draws of one discrete node, in all its rows.

    Attributes:
        name: The node.
        score: Their log-probabilities, if known.
        shared: The axes of the score along which the draws share their noise.
        rate: Its gradient is the rate at which each draw moves to its neighbour.
        refused: Tensors in which the score gives no gradient.
        reason: Says why not, and what to do.
    """

    name: str
    score: Tensor | None = None
    shared: frozenset[int] = frozenset()
    rate: Tensor | None = None
    refused: list[Tensor] = field(default_factory=list)
    reason: str = ""

    alive: ClassVar[WeakSet["Draw"]] = WeakSet()

    def __post_init__(self) -> None:
        shape = () if self.score is None else self.score.shape
        self.axes = tuple(axis for axis in range(-len(shape), 0) if shape[axis] != 1)
        self.sizes = tuple(shape[axis] for axis in self.axes)
        self.alive.add(self)


Draws = dict[Draw, tuple[Place, ...]]
"""For each draw that a tensor depends on, where in the tensor each axis of its rows lies."""


def mixed_rows(draw: Draw, places: tuple[Place, ...]) -> int:
    """Count the rows of a draw on which one entry may depend."""
    return math.prod(size for size, place in zip(draw.sizes, places, strict=True) if place is None)


def with_jumps(value: Tensor, draws: Draws, others: Mapping[Draw, Tensor]) -> Tensor:
    """Return a copy of a value whose gradient comes from these draws. `others` is the value in their other worlds."""
    value, refusals = value.detach() if value.is_floating_point() else value.double(), []
    terms: list[Any] = []
    for draw, places in draws.items():
        if any(isinstance(p, int) and value.shape[p:][:1] != (n,) for p, n in zip(places, draw.sizes, strict=True)):
            places = (None,) * len(places)
        if draw in others and None not in places:
            terms.append((draw, places, others[draw].to(value.dtype) - value))
            continue
        refusals += [(draw, draw.reason, draw.refused)] * bool(draw.refused)
        if draw.score is not None and None in places and (reason := _why_not(draw, places)):
            refusals.append((draw, reason, [draw.score]))
        elif draw.score is not None:
            terms.append((draw, places, None))
    with torch.enable_grad():
        result = _Jumps.apply(value, terms, *(draw.score if change is None else draw.rate for draw, _, change in terms))
        for draw, reason, inputs in refusals:
            message = f"This gradient passes through the discrete node {draw.name!r}, {reason}"
            result = result + _Refusal.apply(message, value, *inputs)
    return result


def _why_not(draw: Draw, places: tuple[Place, ...]) -> str:
    if any(axis in draw.shared and place is None for axis, place in zip(draw.axes, places, strict=True)):
        return "in scenarios that share their noise and meet in a nonlinear function. Take each scenario's mean first."
    if (count := mixed_rows(draw, places)) > MANY:
        return (
            f"and then through a nonlinear function that may mix {count} of its rows, which is too noisy to estimate. "
            "Compute each row's outcome with elementwise functions, and take their mean."
        )
    return ""


class _Refusal(torch.autograd.Function):
    """Raises in the backward pass, so that gradients which do not come this way are free."""

    @staticmethod
    def forward(ctx: Any, message: str, value: Tensor, *inputs: Tensor) -> Tensor:
        ctx.message, ctx.count = message, len(inputs)
        return torch.zeros_like(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        # A column that is stacked beside the one in question gets a gradient of zero.
        if gradient.any():
            raise ValueError(ctx.message)
        return (None,) * (2 + ctx.count)


class _Jumps(torch.autograd.Function):
    """The work waits for the backward pass, since most tensors are on the way to no gradient."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, terms: list[Any], *inputs: Tensor) -> Tensor:
        ctx.value, ctx.terms = value.clone(), terms
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        def by_row(outcome: Tensor, places: tuple[Place, ...], sizes: tuple[int, ...]) -> Tensor:
            kept = [place for place in places if isinstance(place, int)]
            terms = torch.where(gradient == 0, 0, gradient * outcome).movedim(kept, list(range(len(kept))))
            terms = terms.reshape(*terms.shape[: len(kept)], -1).sum(-1)
            terms = terms.reshape([size if isinstance(p, int) else 1 for p, size in zip(places, sizes, strict=True)])
            result = terms.new_zeros(sizes)
            result[
                tuple(slice(p.position, p.position + 1) if isinstance(p, Slice) else slice(None) for p in places)
            ] = terms
            return result

        @cache
        def centred(places: tuple[Place, ...], sizes: tuple[int, ...], rows: tuple[int, ...]) -> Tensor:
            # The mean of the other rows is a baseline that this row's draw cannot affect.
            value = ctx.value
            for axes in [[axis] for axis in rows if value.shape[axis] >= _FEW] or [list(rows)] * bool(rows):
                baseline = value.mean(axes, keepdim=True).nan_to_num(0, 0, 0)
                value = (value - baseline) / (1 - baseline.numel() / value.numel())
            return by_row(value, places, sizes)

        def of(draw: Draw, places: tuple[Place, ...], change: Tensor | None) -> Tensor | None:
            if draw.score is None:
                return None
            rows = tuple(
                p for p, axis in zip(places, draw.axes, strict=True) if isinstance(p, int) and axis not in draw.shared
            )
            found = centred(places, draw.sizes, rows) if change is None else by_row(change, places, draw.sizes)
            return found.to(draw.score).view_as(draw.score)

        return None, None, *(of(*term) for term in ctx.terms)
