"""A part made of the package's learnt mechanisms, one per column."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor

from pyro_causalnf.estimators.backdoor.parts.base import Given, Part, from_draws
from pyro_causalnf.graph import CausalGraph
from pyro_causalnf.learning.learner import NodeTask
from pyro_causalnf.learning.search import Search
from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.observations import Observations
from pyro_causalnf.saving import saved_as
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.scm.evaluator import evaluate
from pyro_causalnf.seeding import new_seed

__all__ = ["Chain"]


@saved_as("backdoor.Chain")
class Chain(Part):
    """A `StructuralModel` in which each column reads the context and the columns before it. Get one from `fit`.

    >>> value, context = torch.randn(2, 100, 1, dtype=torch.float64)
    >>> Chain.fit(value, context, [Domain(), Domain()]).noise(value, context).shape
    torch.Size([100, 1])
    """

    saved_attributes = ()

    def __init__(self, mechanisms: Sequence[Mechanism], context_features: int) -> None:
        super().__init__(len(mechanisms), context_features)
        self.mechanisms = tuple(mechanisms)
        nodes = {str(index): own for index, own in enumerate([*[Given()] * context_features, *mechanisms])}
        edges = [(parent, node) for node, mechanism in nodes.items() for parent in mechanism.parents]
        self.scm = StructuralModel(CausalGraph(edges, nodes=nodes), nodes)
        self._own = dict(list(nodes.items())[context_features:])
        self._sorted = [node for node in self.scm.nodes if node in self._own]

    @classmethod
    def fit(cls, value: Tensor, context: Tensor, domains: Sequence[Domain], order: Sequence[int] = ()) -> Self:
        """Return a chain fitted as by `cnf.fit`. `domains` and `order` cover the context, then the value."""
        table, order, tasks = Observations(_named(context, value)), order or range(len(domains)), []
        for place in range(context.shape[1], len(order)):
            node, parents = order[place], {str(parent): domains[parent] for parent in order[:place]}
            rows = partial(table.rows, str(node), list(parents))
            tasks.append(NodeTask(str(node), domains[node], parents, rows, new_seed()))
        fitted = dict(Search().fit(tasks, value.device))
        return cls([fitted[node] for node in sorted(fitted, key=int)], context.shape[1]).to(value.device)

    def refit(self, value: Tensor, context: Tensor) -> None:
        """Fit the weights to other rows in place, keeping the forms."""
        table = Observations(_named(context, value))
        Search().refit(self._own, {node: [table.rows(node, own.parents)].copy for node, own in self._own.items()})

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        columns = _named(context, value)
        return torch.stack([own(columns).log_prob(columns[node]) for node, own in self._own.items()]).sum(0)

    def noise(self, value: Tensor, context: Tensor) -> Tensor:
        """Return each column's standard normal noise. An unordered category has none, and gets a fresh draw."""
        noises, rows = self.scm.infer_noise(_named(context, value), self._sorted), value.shape[:-1]
        noises = {node: noise if noise.shape == rows else self._normal(*rows) for node, noise in noises.items()}
        return torch.stack([noises[node] for node in self._own], -1)

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        world = evaluate(self.scm, self._sorted, from_draws(self.scm, shape), _named(context))
        return torch.stack([world[node] for node in self._own], -1)


def _named(*blocks: Tensor) -> dict[str, Tensor]:
    columns = (column for block in blocks for column in block.movedim(-1, 0).contiguous())
    return {str(index): column for index, column in enumerate(columns)}
