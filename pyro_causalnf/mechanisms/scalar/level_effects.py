"""An effect for each value of the parents whose values repeat."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from pyro_causalnf.mechanisms.domain import nearest_codes
from pyro_causalnf.mechanisms.scalar.distribution import converted
from pyro_causalnf.saving import saved_as

__all__ = ["Grouping", "LevelEffects"]

_ROUNDING = 1e-14  # lets 0.1 + 0.2 stand for 0.3


@saved_as("Grouping")
class Grouping(nn.Module):
    """Gives each listed value of some columns a slot, and each column one more for all its other values.

    Args:
        parents: The columns' names.
        sizes: How many slots each column has.
        values: For each column in turn, its increasing values and then infinity.
    """

    values: Tensor

    def __init__(self, parents: Sequence[str], sizes: Sequence[int], values: Tensor) -> None:
        super().__init__()
        self.parents, self.sizes = tuple(parents), tuple(sizes)
        self.register_buffer("values", values)

    @classmethod
    def of(cls, columns: Mapping[str, Tensor]) -> "Grouping":
        """List all the values that some columns hold."""
        listed = [torch.cat([column, column.new_full((1,), torch.inf)]).unique() for column in columns.values()]
        return cls(list(columns), list(map(len, listed)), torch.cat(listed))

    def by_parent(self, per_slot: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.parents, per_slot.split(list(self.sizes)), strict=True))

    def per_slot(self, per_parent: Tensor) -> Tensor:
        return torch.cat([entry.expand(size) for entry, size in zip(per_parent, self.sizes, strict=True)])

    def forward(self, columns: Mapping[str, Tensor]) -> Tensor:
        """Return each row's slots, with the parents on the first axis."""
        slots = []
        for (name, listed), end in zip(self.by_parent(self.values).items(), accumulate(self.sizes), strict=True):
            column = converted(listed, columns[name]).detach()
            code = nearest_codes(column, listed)
            nearest = listed.take(code)
            # A value may also have passed through single precision.
            is_listed = ((column - nearest).abs() <= _ROUNDING * column.abs()) | (column == nearest.float())
            slots.append(torch.where(is_listed, code + (end - len(listed)), end - 1))
        return torch.stack(torch.broadcast_tensors(*slots))


@saved_as("LevelEffects")
class LevelEffects(nn.Module):
    """Random intercepts: a sum of one weight per parent, chosen by its value. A value with no weight adds nothing.

    Args:
        grouping: The parents and their values.
        weight: The effect in each slot.
        variance: Per parent, the prior variance of its effects.
        doubt: The posterior variance in each slot, which the node's distribution takes in. Zero during a search.
    """

    variance: Tensor
    doubt: Tensor

    def __init__(self, grouping: Grouping, weight: Tensor, variance: Tensor, doubt: Tensor | None = None) -> None:
        super().__init__()
        self.grouping = grouping
        self.weight = nn.Parameter(weight.clone())
        self.register_buffer("variance", variance)
        self.register_buffer("doubt", torch.zeros_like(weight) if doubt is None else doubt)

    def forward(self, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return each row's effect, and its posterior variance."""
        slots = self.grouping(values)
        return self.weight[slots].sum(0), self.doubt[slots].sum(0)

    def regrouped(self, grouping: Grouping) -> "LevelEffects":
        """Return the same effects on other lists of values."""
        listed = grouping.by_parent(grouping.values)
        slots = [self.grouping(dict.fromkeys(listed, values))[place] for place, values in enumerate(listed.values())]
        return LevelEffects(grouping, self.weight.detach()[torch.cat(slots)], self.variance)
