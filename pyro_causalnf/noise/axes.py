"""Where a torch function moves the axes of an argument. An axis that it may mix, or an unknown function, gives None."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

__all__ = ["LOSSES", "VIEWS", "Move", "Place", "Slice", "is_known", "moves", "names"]


class Slice(NamedTuple):
    """All that is left of an axis: one position."""

    position: int


Place = int | Slice | None
"""An axis, counted from the right, or what became of it."""
Move = Callable[[int], Place] | bool
"""What becomes of each axis. True means that they all stay, and False that they may all be mixed."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = names(
    "__get__ __getitem__ broadcast_to chunk expand flatten movedim narrow permute reshape select split squeeze "
    "swapaxes t transpose unbind unflatten unsqueeze view"
)
LOSSES = names("binary_cross_entropy binary_cross_entropy_with_logits huber_loss l1_loss mse_loss smooth_l1_loss")
# torch tags most of its elementwise functions, but not these.
_ELEMENTWISE = LOSSES | names(
    "and bool broadcast_tensors bucketize clone contiguous cpu cuda double "
    "expand_as float floordiv floor_divide int invert isclose log_sigmoid long masked_fill mod or rdiv rmod rpow "
    "rsub softplus to truediv type type_as where xor radd rmul iand ior ixor special_log_ndtr special_expit"
)
# These act along `dim`, which follows the tensor.
_ALONG = names(
    "all amax amin any argmax argmin cat cumprod cumsum flip gather log_softmax logcumsumexp logsumexp max mean min "
    "prod roll softmax sort stack std sum var"
)
_OTHERS = names("__matmul__ __setitem__ embedding linear matmul one_hot take")


@cache
def _is_elementwise(name: str) -> bool:
    name = name.strip("_")
    operator = getattr(torch.ops.aten, name, None) if name not in _ALONG else None
    tags = (getattr(operator, overload).tags for overload in operator.overloads()) if operator else ()
    return name in _ELEMENTWISE or any(torch.Tag.pointwise in found for found in tags)


def is_known(name: str) -> bool:
    """Whether `moves` can follow a function of this name. None of them is random."""
    return name in VIEWS or name in _ALONG or name in _OTHERS or _is_elementwise(name)


def moves(function: Any, args: Any, kwargs: Any, tensor: Tensor, result: Tensor, part: int) -> Move:
    """Map the axes of `tensor`, an argument, to those of `result`, which is this part of what the function returns."""
    name, rank = getattr(function, "__name__", ""), tensor.dim()
    is_first = bool(args) and tensor is args[0]
    if _is_elementwise(name) or (name in ("max", "min") and isinstance(args[-1], Tensor) and len(args) == 2):
        return result.dim() >= rank
    spot = 2 if name == "roll" else 1
    dim = kwargs.get(
        "dim", kwargs.get("dims", args[spot] if len(args) > spot else 0 if name in ("cat", "stack") else None)
    )
    if (
        name in _ALONG
        and isinstance(dim, int | tuple | list)
        and not isinstance(dim, bool)
        and (name, len(args)) != ("flip", 3)
    ):
        size = max(rank, result.dim(), 1)
        dims = [d % size - size for d in (dim if isinstance(dim, tuple | list) else [dim])]
        if name == "stack":
            return lambda axis: axis - (axis <= dims[0])
        return lambda axis: None if axis in dims else axis + (result.dim() < rank) * sum(d > axis for d in dims)
    if name in ("linear", "matmul", "__matmul__") and is_first and args[1].dim() <= 2:
        return lambda axis: None if axis == -1 else axis + rank - result.dim()
    if name in ("one_hot", "embedding") and is_first:
        return lambda axis: axis - 1
    if name == "take" and not is_first:
        return True
    if name in ("__getitem__", "__setitem__"):
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        is_basic = not any(isinstance(item, Tensor | list) for item in index)
        if name == "__setitem__":
            is_mask = isinstance(args[1], Tensor) and args[1].dtype == torch.bool and args[1].shape == result.shape
            if is_first or not is_basic:
                return is_first or (is_mask and tensor is args[1] and torch.as_tensor(args[2]).dim() == 0)
            probe = torch.empty(result.shape, dtype=torch.uint8)
            return {
                _by_stride(probe, probe[index], axis): axis
                for axis in range(-result.dim(), 0)
                if result.shape[axis] > 1
            }.get
        if not is_basic:
            return not is_first and _looked_up(args[0], index)
    if name in VIEWS and is_first:
        view = function(probe := torch.empty(tensor.shape, dtype=torch.uint8), *args[1:], **kwargs)
        view = view[part] if isinstance(view, tuple) else view
        return view._base is probe and (lambda axis: _by_stride(probe, view, axis)) if view is not probe else True
    return False


def _by_stride(probe: Tensor, view: Tensor, axis: int) -> Place:
    size, step = probe.shape[axis], probe.stride(axis)
    dims = [dim for dim in range(-view.dim(), 0) if view.shape[dim] > 1]
    along = [dim for dim in dims if view.stride(dim) * view.shape[dim] > step and view.stride(dim) % (step * size)]
    if not along:
        return Slice(int(view.storage_offset()) // step % size)
    return along[0] if len(along) == 1 and (view.shape[along[0]], view.stride(along[0])) == (size, step) else None


def _looked_up(table: Tensor, index: tuple[Any, ...]) -> Move:
    """In `table[..., kind, :]`, the axes of `kind` come before those of the table that follow it."""
    spots = [spot for spot, item in enumerate(index) if isinstance(item, Tensor)]
    before, after = index[: spots[-1] + 1], [item for item in index[spots[-1] + 1 :] if item is not ...]
    if spots[-1] - spots[0] >= len(spots) or any(index[spot].dtype == torch.bool for spot in spots):
        return False
    if not all(isinstance(item, slice) for item in after) or any(
        item is None or isinstance(item, list) for item in before
    ):
        return False
    later = len(after) if any(item is ... for item in before) else table.dim() - len(before)
    return lambda axis: axis - later
