"""Products of steps, hinges and lines, the features of multivariate adaptive regression splines (Friedman, 1991)."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_causalnf.mechanisms.scalar.terms import Function, Term, continued_products, in_blocks
from pyro_causalnf.saving import saved_as

__all__ = ["Product", "Ramp", "Ramps", "ramp_values"]


class Ramp(NamedTuple):
    """The line along one input that is 0 at `start` and 1 at `end`, held between `floor` and `ceiling`.

    As it stands it is a step. With no ceiling it is a hinge, and with no floor either, a line.
    """

    input: int
    start: float
    end: float
    floor: float = 0.0
    ceiling: float = 1.0

    @property
    def is_step(self) -> bool:
        return self.ceiling == 1

    @property
    def sides(self) -> tuple["Ramp", ...]:
        """The ramp and, if it is a step, one minus that step."""
        return (self, self._replace(start=self.end, end=self.start)) if self.is_step else (self,)


Product = tuple[Ramp, ...]

_ONE = Ramp(0, 0.0, 1.0, 1.0, 1.0)  # pads a product of fewer factors


def ramp_values(table: Tensor, inputs: Tensor) -> Tensor:
    """Evaluate a matrix with a `Ramp` in each row, as a (ramps, rows) matrix."""
    index, start, end, floor, ceiling = table.T[..., None]
    return inputs.index_select(0, index[:, 0].long()).sub_(start).div_(end - start).clamp(floor, ceiling)


@saved_as("Ramps")
class Ramps(Term):
    """Products of ramps, continued along their tangent outside the box `low` to `high` of the inputs.

    `table` has a `Ramp` in each row, and `factors` is a (degree, weights) matrix of its row numbers. Inside the box a
    product levels off at its `reach`, since it would be huge in a corner where several inputs are extreme at once.
    """

    table: Tensor
    factors: Tensor
    reach: Tensor
    low: Tensor
    high: Tensor

    def __init__(
        self,
        weight: Tensor,
        precision: Tensor,
        table: Tensor,
        factors: Tensor,
        reach: Tensor,
        low: Tensor,
        high: Tensor,
    ) -> None:
        super().__init__(weight, precision)
        for name, buffer in {"table": table, "factors": factors, "reach": reach, "low": low, "high": high}.items():
            self.register_buffer(name, buffer.clone())

    @classmethod
    def of(cls, weight: Tensor, precision: Tensor, products: Sequence[Product], reach: Tensor, *box: Tensor) -> "Ramps":
        degree, places = max(map(len, products)), dict[Ramp, int]()
        padded = [product + (_ONE,) * (degree - len(product)) for product in products]
        rows = [[places.setdefault(ramp, len(places)) for ramp in product] for product in padded]
        factors = torch.tensor(rows, device=weight.device).T.contiguous()
        return cls(weight, precision, weight.new_tensor(list(places)), factors, reach, *box)

    @property
    def products(self) -> list[Product]:
        """Each feature's factors."""
        ramps = [Ramp(int(index), *rest) for index, *rest in self.table.tolist()]
        return [tuple(ramps[at] for at in places if ramps[at] != _ONE) for places in self.factors.T.tolist()]

    def features(self, inputs: Tensor) -> Tensor:
        return _features(self.table, self.factors, self.reach[:, None], self.low, self.high, inputs)

    def function(self) -> Function:
        weight = self.weight[None]
        features = partial(_features, self.table, self.factors, self.reach[:, None], self.low, self.high)
        return in_blocks(lambda inputs: weight.mm(features(inputs)), weight)

    def subset(self, kept: Tensor, weight: Tensor, precision: Tensor) -> "Ramps":
        used, factors = self.factors[:, kept].unique(return_inverse=True)
        return Ramps(weight, precision, self.table[used], factors, self.reach[kept], self.low, self.high)

    @classmethod
    def joined(cls, terms: Sequence["Ramps"], weight: Tensor, variance: Tensor) -> "Ramps":
        places: dict[Product, int] = {}
        slot = torch.tensor([places.setdefault(product, len(places)) for term in terms for product in term.products])
        zeros = weight.new_zeros(len(places))
        reach = zeros.scatter_reduce(0, slot, torch.cat([term.reach for term in terms]), "amax")
        weight, variance = (zeros.index_add(0, slot, each) for each in (weight, variance))
        return cls.of(weight, 1 / variance, list(places), reach, terms[0].low, terms[0].high)


def _features(table: Tensor, factors: Tensor, reach: Tensor, low: Tensor, high: Tensor, inputs: Tensor) -> Tensor:
    inside = inputs.clamp(low, high)
    ramps = ramp_values(table, inside)
    products = reduce(torch.mul, (ramps.index_select(0, index) for index in factors))
    features = products.clamp(-reach, reach)
    # Finding the few rows outside would stall a GPU.
    far = (inside != inputs).any(0).nonzero()[:, 0] if inputs.is_cpu else slice(None)
    if isinstance(far, slice) or len(far):
        features[:, far] += (
            continued_products(ramp_values(table, inputs[:, far]), ramps[:, far], factors) - products[:, far]
        )
    return features
