"""A node in two worlds that share its noise."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.mechanisms.centred import Centred
from pyro_causalnf.mechanisms.numeric import Continuous, Numeric
from pyro_causalnf.mechanisms.reshaped import Reshaped
from pyro_causalnf.noise import from_noise, to_noise

__all__ = ["carry"]

# Up to this many rows, calling a mechanism costs more than its arithmetic.
_FEW_ROWS = 4096


def carry(mechanism: Mechanism, value: Tensor, factual: Mapping[str, Tensor], world: Mapping[str, Tensor]) -> Tensor:
    """Return the node's value in `world`, given that the `factual` parents gave `value`."""
    before, after = _laws(mechanism, value.shape, factual, world)
    if isinstance(before, Continuous) and isinstance(after, Continuous):
        return before.carry(value, after)
    return from_noise(after, to_noise(before, value))


def _laws(
    mechanism: Mechanism, rows: torch.Size, factual: Mapping[str, Tensor], world: Mapping[str, Tensor]
) -> list[Distribution]:
    if type(mechanism) in (Numeric, Centred, Reshaped) and rows.numel() <= _FEW_ROWS:
        pairs = {
            name: (value, world[name] if world[name].dim() else world[name].expand(rows))
            for name, value in factual.items()
        }
        if all(before.shape == after.shape == rows for before, after in pairs.values()):
            return mechanism({name: torch.stack(pair) for name, pair in pairs.items()}).halves()
    return [mechanism(factual), mechanism(world)]
