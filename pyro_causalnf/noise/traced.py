"""A tensor that knows which discrete draws each entry depends on, so that the gradient of its average includes them.

The estimators need the final outcome, after the last nonlinear function, and they need it row by row. So a `Traced`
tensor follows the rows through torch's functions, and joins the jumps to autograd's graph at the very end.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from pyro_causalnf.noise.axes import LOSSES, VIEWS, Move, Place, is_known, moves, names
from pyro_causalnf.noise.estimators import MANY, Draw, Draws, mixed_rows, with_jumps

__all__ = ["MOST_WORLDS", "Traced", "in_world", "mapped", "merged", "moved", "plain", "worlds_of"]

MOST_WORLDS = 8
"""Each other world repeats the work of a model, so a tensor follows this many at most."""

_ADDITIVE = names("add radd iadd sub rsub isub cat stack")
_SCALING = names("mul rmul imul div truediv idiv itruediv matmul")
_LINEAR = names("clone contiguous cpu cuda cumsum double float mean neg sum to") | {v.strip("_") for v in VIEWS}
# What these give does not depend on the entries, or is meant to leave the gradient behind.
_UNTRACED = names(
    "detach empty_like full_like new_empty new_full new_ones new_tensor new_zeros ones_like requires_grad_ zeros_like"
)
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def moved(draws: Draws, move: Move) -> Draws:
    if move is True:
        return draws

    @cache
    def shifted(places: tuple[Place, ...]) -> tuple[Place, ...]:
        return tuple((move(place) if move else None) if isinstance(place, int) else place for place in places)

    return {draw: shifted(places) for draw, places in draws.items()}


def merged(first: Draws, second: Draws) -> Draws:
    both = first | second
    if not first.items() <= both.items():
        for draw in first.keys() & second.keys():
            both[draw] = tuple(a if a == b else None for a, b in zip(first[draw], second[draw], strict=True))
    return both


def mapped(function: Callable[[Tensor], Any], item: Any) -> Any:
    if type(item) is dict:
        return {key: mapped(function, part) for key, part in item.items()}
    if isinstance(item, list | tuple) and not isinstance(item, torch.Size):
        parts = [mapped(function, part) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    return function(item) if isinstance(item, Tensor) else item


def plain(value: Tensor) -> Tensor:
    return value.plain if type(value) is Traced else value


def in_world(draw: Draw, value: Tensor) -> Tensor:
    """Return a tensor as it is where one node's draws have moved to their neighbours."""
    return value.others[draw] if type(value) is Traced and draw in value.draws else plain(value).detach()


def worlds_of(tensors: list["Traced"]) -> list[Draw]:
    """List the draws in whose other worlds all these tensors are known."""
    found = {draw: None for tensor in tensors for draw in tensor.others}
    return list(islice((d for d in found if all(d in t.others or d not in t.draws for t in tensors)), MOST_WORLDS))


class Traced(Tensor):
    """A discrete value, or anything computed from one.

    Attributes:
        plain: The same tensor, with what autograd can see of its gradient.
        draws: What it depends on.
        others: Its entries in the other worlds of some of these draws.
        linear: Its entries again, with the rest of its gradient. Linear functions carry it along.
    """

    plain: Tensor
    draws: Draws
    others: dict[Draw, Tensor]
    linear: Tensor | None

    @classmethod
    def of(
        cls, value: Tensor, draws: Draws, others: dict[Draw, Tensor] | None = None, in_place: bool = False
    ) -> Tensor:
        """Say what a tensor depends on. In place, all who hold it learn that too."""
        if not draws:
            return plain(value)
        traced: Any = value if in_place else plain(value).as_subclass(cls)
        if type(traced) is not cls:
            with torch.enable_grad():
                traced.plain = value.as_subclass(Tensor)
            traced.__class__ = cls
        elif not in_place:
            traced.plain = plain(value)
        traced.draws, traced.others, traced.linear = (
            draws,
            {draw: other.to(traced.plain.dtype) for draw, other in (others or {}).items()},
            None,
        )
        return traced

    def estimator(self) -> Tensor:
        """Return the entries, with only the part of their gradient that comes from the draws."""
        if self.linear is None:
            self.linear = with_jumps(self.plain, self.draws, self.others)
        return self.linear

    def settled(self) -> Tensor:
        """Return a plain tensor with the whole gradient. It is right for linear functions of the result."""
        estimator = self.estimator()
        with torch.enable_grad():
            return self.plain + (estimator - estimator.detach()).nan_to_num(0).to(self.plain.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            name = "permute" if function.__self__.__name__ in ("T", "mT") else "detach"
        if function in _BACKWARD:
            outputs = mapped(lambda tensor: tensor.settled() if type(tensor) is cls else tensor, args[0])
            return function(outputs, *mapped(plain, args[1:]), **mapped(plain, kwargs))
        if (
            (reduction := kwargs.get("reduction")) in ("mean", "sum")
            and name in LOSSES
            and kwargs.get("weight") is None
        ):
            return getattr(function(*args, **kwargs | {"reduction": "none"}), reduction)()
        ours: list[Traced] = []

        def unwrap(tensor: Tensor) -> Tensor:
            if type(tensor) is Traced:
                ours.append(tensor)
            return plain(tensor)

        bare = mapped(unwrap, args), mapped(unwrap, kwargs)
        is_in_place = name in ("__setitem__", "__iand__", "__ior__") or (name[-1:] == "_" and name[-2:] != "__")
        linear = _linear(function, name, args, kwargs, ours)
        others = _in_other_worlds(function, args, kwargs, ours, is_in_place) if args and is_known(name) else {}
        result = function(*bare[0], **bare[1])
        if name in _UNTRACED:
            return result
        parts = count()

        def follow(found: Tensor) -> Tensor:
            part, draws = next(parts), Draws()
            for tensor in [args[part]] * (type(args[part]) is cls) if name == "broadcast_tensors" else ours:
                move = not any(tensor.draws.values()) or moves(function, *bare, tensor.plain, found, part)
                draws = merged(draws, moved(tensor.draws, move)) if draws else moved(tensor.draws, move)
            kept = {draw: other[part] for draw, other in others.items() if None not in draws.get(draw, [None])}
            traced: Any = cls.of(args[0] if is_in_place else found, draws, kept, is_in_place)
            if linear is not None and (found.is_floating_point() or not ours[0].plain.is_floating_point()):
                traced.linear = linear[part] if isinstance(linear, tuple) else linear
            return traced.settled() if name == "mean" and _is_expectation(ours[0], traced) else traced

        if is_in_place and isinstance(args[0], Tensor):
            base = None if type(args[0]) is cls else args[0]._base
            written: Any = follow(bare[0][0])
            if base is not None:
                # A write to a view is a write to the tensor that it shows.
                cls.of(base, merged(getattr(base, "draws", {}), moved(written.draws, False)), in_place=True)
            return None if result is None else args[0]
        return mapped(follow, result)


def _in_other_worlds(function: Any, args: Any, kwargs: Any, ours: list[Traced], is_in_place: bool) -> dict[Draw, Any]:
    found = {}
    for draw in worlds_of(ours):
        swapped, keywords = mapped(lambda tensor, draw=draw: in_world(draw, tensor), (args, kwargs))  # type: ignore[misc]
        # The function may be undefined there, which must not stop the model.
        with suppress(RuntimeError, IndexError):
            target = swapped[0].clone() if is_in_place else swapped[0]
            result = function(target, *swapped[1:], **keywords)
            found[draw] = [target] if is_in_place else result if isinstance(result, tuple) else [result]
    return found


def _is_expectation(entries: Traced, mean: Traced) -> bool:
    """Whether a mean is over many rows of every draw. A draw that all its entries share does not average out."""
    is_many = (draw.score is None or mixed_rows(draw, places) >= MANY for draw, places in mean.draws.items())
    return entries.plain.numel() >= MANY * mean.plain.numel() and all(is_many)


def _linear(function: Any, name: str, args: Any, kwargs: Mapping[str, Any], ours: list[Traced]) -> Any:
    """Apply a function to the estimators of its traced arguments, if it is linear in them."""
    short = name.strip("_")
    if not torch.is_grad_enabled() or not args or kwargs.keys() & {"out", "rounding_mode", "dtype"}:
        return None
    if short in _SCALING:
        is_linear = len(ours) == 1 and (ours[0] is args[0] or "div" not in short)
    else:
        is_linear = short in _ADDITIVE or (short in _LINEAR and len(ours) == 1 and ours[0] is args[0])
    if not is_linear:
        return None
    if short in ("to", "float", "double", "cpu", "cuda"):
        return ours[0].estimator().to(function(ours[0].plain, *mapped(plain, args[1:]), **kwargs).device)
    if name[-1] == "_" and name[-2] != "_":
        function = getattr(Tensor, short)
    args, kwargs = mapped(
        lambda tensor: tensor.estimator() if type(tensor) is Traced else tensor.detach(), (args, kwargs)
    )
    return function(*args, **kwargs)
