"""The few things that processes of one torch.distributed job say to each other during a fit."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

__all__ = ["Cluster"]

T = TypeVar("T")


class Cluster:
    """The default process group, or this process alone if `distributed` is false."""

    def __init__(self, distributed: bool = False) -> None:
        if distributed and not dist.is_initialized():
            raise ValueError("distributed=True needs a process group: call torch.distributed.init_process_group first.")
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)

    def gather(self, item: T) -> list[T]:
        """Return every process's item, in the order of their ranks."""
        items: list[Any] = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item)
        return items

    def from_first(self, compute: Callable[[], T]) -> T:
        """Compute in the first process only, and give all of them the result, or the error."""
        if self.size == 1:
            return compute()
        box: list[Any] = [None, None]
        if self.rank == 0:
            try:
                box[0] = _pickled(compute())
            except Exception as error:
                # Otherwise the other processes would wait for ever.
                box[1] = error
        dist.broadcast_object_list(box)
        if box[1] is not None:
            raise box[1]
        return pickle.loads(box[0])

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up a tensor over the processes."""
        if self.size > 1:
            tensor = tensor.contiguous().clone()
            dist.all_reduce(tensor)
        return tensor


def _pickled(item: object) -> bytes:
    try:
        return pickle.dumps(item)
    except (pickle.PicklingError, AttributeError) as error:
        raise TypeError(
            f"A distributed fit must send its mechanisms to every process, but: {error}. Define a hand-written "
            "mechanism at the top level of a module, not as a lambda or inside a function."
        ) from None
