"""Remembering what follows from a module's weights, for as long as they stay the same."""

import ctypes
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

_REQUIRES_GRAD = attrgetter("requires_grad")
_OF_EVERY_MODULE = set(vars(nn.Module()))
# These buffers say how uncertain the weights are. They can be large, and no derived function reads them.
_UNREAD = ("precision", "posterior_root")


class _Snapshot:
    """What a module holds. It is read from the module's own dicts, since the public iterators are far slower."""

    def __init__(self, module: nn.Module) -> None:
        self.registries: list[Any] = [
            registry
            for member in module.modules()
            for registry in (member._modules, member._parameters, member._buffers)
            if registry
        ]
        self.registries += [vars(member) for member in module.modules() if vars(member).keys() - _OF_EVERY_MODULE]
        self.members = self._members()
        buffers = [buffer for name, buffer in module.named_buffers() if not name.endswith(_UNREAD)]
        self.tensors = [*module.parameters(), *buffers]
        # A write through `.data` leaves no trace but the bytes or their address. Holding the storages keeps the views
        # valid. `Tensor.numpy` would give views too, but fails under `torch.func`.
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        self.storages = [tensor.untyped_storage() for tensor in self.tensors]
        self.views = [memoryview((ctypes.c_char * s.nbytes()).from_address(s.data_ptr())) for s in self.storages]
        self.contents = b"".join(self.views)

    def holds(self) -> bool:
        members = self._members()
        return (
            len(members) == len(self.members)
            and all(map(is_, members, self.members))
            and not any(map(_REQUIRES_GRAD, self.tensors))
            and list(map(Tensor.data_ptr, self.tensors)) == self.addresses
            and b"".join(self.views) == self.contents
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
