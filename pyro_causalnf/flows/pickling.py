"""Modules that can still be pickled once Pyro has trained them."""

from typing import Any

from torch import nn

__all__ = ["PicklableModule"]


class PicklableModule(nn.Module):
    """Before pickling, drops the weak reference that `pyro.param` puts on a weight each time it is called."""

    def __getstate__(self) -> dict[str, Any]:
        for weight in self.parameters():
            vars(weight).pop("unconstrained", None)
        return super().__getstate__()
