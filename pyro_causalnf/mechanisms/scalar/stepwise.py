"""Continuation-ratio logits, for a node whose levels each depend on the parents in their own way."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from pyro_causalnf.mechanisms.base import Values
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.scalar.cumulative import Cumulative
from pyro_causalnf.mechanisms.scalar.levels import Levels, over_levels
from pyro_causalnf.mechanisms.scalar.regression import Regression, SearchedMechanism
from pyro_causalnf.saving import saved_as

__all__ = ["Stepwise", "stops_at"]


@saved_as("Stepwise")
class Stepwise(SearchedMechanism):
    """Binary step j gives the chance of the level of rank j, given that the rank is at least j.

    `ranks` holds each level's rank. With a single level there are no steps, and the node is constant.
    """

    ranks: Tensor
    steps: Sequence[Cumulative]
    certain: Tensor

    def __init__(self, parents: Sequence[str], domain: Domain, ranks: Tensor, steps: Iterable[Cumulative]) -> None:
        super().__init__(parents, domain)
        self.register_buffer("ranks", ranks)
        self.register_buffer("certain", ranks.new_zeros(1, dtype=torch.float64), persistent=False)
        self.steps = cast(Sequence[Cumulative], nn.ModuleList(steps))

    def forward(self, values: Mapping[str, Tensor]) -> Levels:
        batch_shape = torch.Size(np.broadcast_shapes(*(np.shape(values[parent]) for parent in self.parents)))
        if not self.steps:
            return over_levels(self.certain, self.domain, batch_shape)
        reached, by_rank = self.certain[0], []
        for step in self.steps:
            go_on, stop = step(values).logits.expand(*batch_shape, 2).unbind(-1)
            by_rank.append(reached + stop)
            reached = reached + go_on
        logits = torch.stack([*by_rank, reached]).index_select(0, self.ranks)
        return over_levels(logits.movedim(0, -1), self.domain, batch_shape)

    def regressions(self) -> Iterator[Regression]:
        return ((step, partial(stops_at, self.domain, self.ranks, rank)) for rank, step in enumerate(self.steps))

    def describe(self) -> str:
        forms = dict.fromkeys(step.describe_location() for step in self.steps)
        return f"a logit per level ({', '.join(list(forms)[:3])})" if forms else "constant"


def stops_at(domain: Domain, ranks: Tensor, step: int, parents: Values, value: Tensor) -> Tensor:
    """Return a step's response: 1 in the rows that stop there, 0 in those that go on, and NaN in the others."""
    rank = ranks[domain.codes(value)]
    return (rank == step).to(value.dtype).masked_fill(rank < step, torch.nan)
