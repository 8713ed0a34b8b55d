"""The mechanism of a node whose levels each depend on the parents in their own way."""

from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pyro_causalnf.mechanisms.base import Mechanism
from pyro_causalnf.mechanisms.cumulative import Cumulative
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.levels import Levels, over_levels

__all__ = ["Stepwise"]


class Stepwise(Mechanism):
    """Offers the levels one by one: binary step j says whether to stop at the level of rank j.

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
        go_on, stop = torch.stack([step(values).logits.expand(*batch_shape, 2) for step in self.steps], -1).unbind(-2)
        by_rank = pad(go_on.cumsum(-1), (1, 0)) + pad(stop, (0, 1))
        return over_levels(by_rank.index_select(-1, self.ranks), self.domain, batch_shape)

    def describe(self) -> str:
        forms = dict.fromkeys(step.location.describe() for step in self.steps)
        return f"a logit per level ({', '.join(list(forms)[:3])})" if forms else "constant"
