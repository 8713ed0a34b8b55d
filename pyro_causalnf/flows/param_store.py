"""Keeps a module's weights and Pyro's parameter store in step. SVI trains only what the store holds."""

import hashlib
from itertools import count
from typing import Any, cast

import pyro
import torch
from pyro.poutine.messenger import block_messengers
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

__all__ = ["register_weights", "require_trainable"]

# The name of each weight that has been registered. A tensor that is not here came into the store from a checkpoint.
_NAMES = WeakIdKeyDictionary()


def register_weights(module: nn.Module) -> None:
    """Make a module's weights Pyro parameters, under names that follow from its weights when it was first registered.

    So a checkpoint of the store fits the same starting model in another process, and no other model.
    """
    store, prefix = pyro.get_param_store(), ""
    stored = dict(store.named_parameters())
    for path, weight in module.named_parameters():
        name = _NAMES.get(weight)
        if name is None or stored.get(name) is not weight:
            if name is None:
                prefix = prefix or _fingerprint(module)
                name = f"{prefix}.{path}"
            # A copy of a model starts with the same names.
            candidates = (name + "'" * primes for primes in count())
            name = _NAMES[weight] = next(n for n in candidates if n not in stored or stored[n] not in _NAMES)
            # The store would train a copy of a weight that is not contiguous.
            weight.data = weight.data.contiguous()
            if name in stored:
                weight.data.copy_(stored[name].detach())
                del store[name]
        pyro.param(name, weight.requires_grad_())


def require_trainable(module: nn.Module) -> None:
    """Raise if SVI is about to train other tensors than the ones that `pyro.module` was given."""
    if not torch.is_grad_enabled() or not pyro.get_param_store():
        return
    # `SVI.step` traces the parameters alone, and trains what that trace holds.
    with block_messengers(lambda handler: getattr(handler, "param_only", False)) as handlers:
        traces = [cast(Any, handler).trace for handler in handlers]
    sites = [site for trace in traces for site in trace.nodes.values() if site["type"] == "param"]
    for site in sites:
        given = site["args"][-1]
        if isinstance(given, nn.Parameter) and given is not site["value"] and given in set(module.parameters()):
            raise ValueError(
                f"Pyro's parameter store already holds other weights under the name {site['name'].split('$$$')[0]!r}, "
                f"so this {type(module).__name__} would never be trained. Give it another name in pyro.module, or call "
                "pyro.clear_param_store(). To go on from the stored weights, pass update_module_params=True."
            )


def _fingerprint(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for path, weight in module.named_parameters():
        digest.update(f"{path}{tuple(weight.shape)}".encode())
        digest.update(weight.detach().to("cpu", torch.float64).numpy().tobytes())
    return digest.hexdigest()[:8]
