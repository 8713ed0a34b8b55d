"""The values a node can take."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from pyro_causalnf.mechanisms.memo import constant
from pyro_causalnf.saving import saved_as

__all__ = ["Domain", "nearest_codes"]


@saved_as("Domain")
@dataclass(frozen=True)
class Domain:
    """The values a node can take, as numbers in the data's own units.

    Attributes:
        kind: `"ordinal"` covers binary nodes (two levels) and constant ones (one level).
        lower: The bound below. A continuous value lies strictly inside its bounds, an integer may equal them.
        upper: The bound above.
        levels: The increasing values of an ordinal node, or the codes 0, 1, ... of a categorical one.
        atoms: Values of a continuous or integer node that hold a mass of their own, such as zero earnings.
            An atom may lie on a bound.
        shape: The shape of one row's value. A table's column has none.
        is_open: Whether numbers other than `levels` may be observed or set, such as a count that the data never held.
            Children read such a number as it is. Its own noise and probability are those of the nearest level.

    >>> Domain(lower=0, atoms=(0,)).discrete
    True
    """

    kind: Literal["continuous", "integer", "ordinal", "categorical"] = "continuous"
    lower: float = -math.inf
    upper: float = math.inf
    levels: tuple[float, ...] = ()
    atoms: tuple[float, ...] = ()
    shape: tuple[int, ...] = ()
    is_open: bool = field(default=False, compare=False, repr=False)

    @property
    def discrete(self) -> bool:
        """Whether some value has positive probability, so that abduction is random."""
        return self.kind != "continuous" or bool(self.atoms)

    def codes(self, value: Tensor) -> Tensor:
        """Return the position of the nearest of `levels`."""
        return nearest_codes(value, constant(self.levels, value.dtype, value.device))

    def nearest(self, value: Tensor) -> Tensor:
        """Return the nearest of `levels`."""
        return constant(self.levels, value.dtype, value.device).take(self.codes(value))

    def keeping(self, factual: Tensor, value: Tensor) -> Tensor:
        """Give a counterfactual value that stays at its factual level the very number that was observed."""
        return torch.where(value == self.nearest(factual.to(value.dtype)), factual, value) if self.is_open else value


def nearest_codes(value: Tensor, levels: Tensor) -> Tensor:
    """Return the position of the nearest of the increasing levels."""
    return torch.bucketize(value.detach().contiguous(), (levels[1:] + levels[:-1]) / 2)
