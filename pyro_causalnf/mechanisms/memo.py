"""Remembering what follows from a module's weights, for as long as they stay the same."""

from collections.abc import Callable
from functools import lru_cache, wraps
from itertools import chain
from operator import attrgetter, is_
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

__all__ = ["constant", "until_changed"]

ModuleT = TypeVar("ModuleT", bound=nn.Module)
T = TypeVar("T")

_REQUIRES_GRAD, _VERSION = attrgetter("requires_grad"), attrgetter("_version")


class _Snapshot:
    """What a module holds. It is read from the module's own dicts, since the public iterators are far slower."""

    def __init__(self, module: nn.Module) -> None:
        self.registries: list[Any] = [
            registry
            for member in module.modules()
            for registry in (member._modules, member._parameters, member._buffers)
            if registry
        ]
        self.members = self._members()
        self.weights = list(module.parameters())
        # By value, because a write through `.data` leaves no other trace.
        self.numbers = [weight.tolist() for weight in self.weights]
        self.buffers = [buffer for buffer in module.buffers() if not buffer.is_inference()]
        self.versions = list(map(_VERSION, self.buffers))

    def holds(self) -> bool:
        members = self._members()
        return (
            len(members) == len(self.members)
            and all(map(is_, members, self.members))
            and not any(map(_REQUIRES_GRAD, self.weights))
            and list(map(Tensor.tolist, self.weights)) == self.numbers
            and list(map(_VERSION, self.buffers)) == self.versions
        )

    def _members(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self.registries)))


def until_changed(derive: Callable[[ModuleT], T]) -> Callable[[ModuleT], T]:
    """Reuse a function's result while its module is frozen, on the CPU, and unchanged.

    The result must not refer to the module, or it would keep it alive.
    """
    kept: WeakKeyDictionary[ModuleT, tuple[_Snapshot, T]] = WeakKeyDictionary()

    @wraps(derive)
    def recall(module: ModuleT) -> T:
        entry = kept.get(module)
        if entry is not None and entry[0].holds():
            return entry[1]
        weights = (member.weight for member in module.modules() if hasattr(member, "weight"))
        if not all(type(weight) is nn.Parameter and weight.is_cpu and not weight.requires_grad for weight in weights):
            return derive(module)
        with torch.inference_mode(False):
            kept[module] = entry = _Snapshot(module), derive(module)
        return entry[1]

    return recall


@lru_cache(maxsize=4096)
def constant(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a shared tensor that must not be written to. Copying numbers to a GPU on every call would stall it."""
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=dtype, device=device)
