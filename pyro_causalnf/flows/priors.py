"""Flows that `to_pyro_module_` has converted, whose weights may be `PyroSample`s or `PyroParam`s.

Reading such a weight is a Pyro statement. A distribution is scored after the model has returned, so it holds a plain
copy of the flow, with each weight read once.
"""

from collections.abc import Collection
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from pyro.nn import PyroModule, pyro_method
from pyro.poutine.messenger import block_messengers
from pyro.poutine.plate_messenger import PlateMessenger
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn

__all__ = ["require_fixed", "with_weights_read"]

# The plates that the ELBOs and `Predictive` put around a model.
_PARTICLES = ("num_particles_vectorized", "_num_predictive_samples")


def with_weights_read(flow: Any) -> Any:
    """Return a plain copy of a flow that holds a draw of its weights, or the flow if it is plain already."""
    if not any(isinstance(module, PyroModule) for module in flow.modules()):
        return flow
    # All rows share the weights, also where the model makes its distribution inside their plate.
    plates = {frame.name: frame.dim for frame in get_plates() if frame.name not in _PARTICLES}
    hidden = plates if -1 in plates.values() else {}
    with block_messengers(lambda handler: isinstance(handler, PlateMessenger) and handler.name in hidden):
        copy = _plain(flow, "", flow.weight_shapes)
    shapes = (attrgetter(name)(copy).shape[: -len(shape)] for name, shape in flow.weight_shapes.items())
    copy.network.batch_shape = torch.Size(np.broadcast_shapes(*shapes))
    return copy


def require_fixed(owner: nn.Module, weight: Tensor) -> None:
    """Raise if a weight was drawn from its prior with no site to record it."""
    if isinstance(owner, PyroModule) and not isinstance(weight, nn.Parameter) and not hasattr(weight, "unconstrained"):
        raise ValueError(
            "This flow has priors on its weights, and only flow.distribution() samples them. Call that in the model, "
            "and use its .transforms[0] where you need the flow itself."
        )


def _plain(module: Any, prefix: str, names: Collection[str]) -> Any:
    def copied(module: Any) -> Any:
        copy = object.__new__(next(cls for cls in type(module).__mro__ if not issubclass(cls, PyroModule)))
        own = [name for path, _, name in (name.rpartition(".") for name in names) if path == prefix[:-1]]
        weights = {name: getattr(module, name) for name in own}
        children = {name: _plain(child, f"{prefix}{name}.", names) for name, child in module.named_children()}
        vars(copy).update(vars(module), _modules=children, _parameters=weights)
        return copy

    return (pyro_method(copied) if isinstance(module, PyroModule) else copied)(module)
