"""The interface of everything that fits mechanisms to observations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import networkx as nx
import torch
from torch import Tensor

from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.observations import Batches, Rows
from pyro_causalnf.seeding import new_seed

__all__ = ["Learner", "NodeTask", "Reduce", "by_learner", "sharing_weights"]

Reduce = Callable[[Tensor], Tensor]
"""Sums a tensor over the processes that each hold some of the rows."""


@dataclass(frozen=True)
class NodeTask:
    """One node to fit.

    Attributes:
        name: The node.
        domain: The values it can take.
        parents: The domain of each parent.
        rows: Gathers complete rows of the node and its parents. It may copy, so call it when they are needed.
        seed: The source of all randomness in this node's fit.
    """

    name: str
    domain: Domain
    parents: Mapping[str, Domain]
    rows: Callable[[], Rows]
    seed: int


class Learner(ABC):
    """Turns observations into mechanisms. Equal learners get all their nodes in one call, and may fit them together."""

    @property
    def can_be_saved(self) -> bool:
        """Whether its `repr` says all about it and its mechanisms hold no code, so that a checkpoint can keep them."""
        return False

    @abstractmethod
    def fit(
        self, tasks: Sequence[NodeTask], device: torch.device, progress: bool = False
    ) -> Generator[tuple[str, Mechanism], None, None]:
        """Yield each node's name and mechanism when it is done.

        A mechanism is frozen, lies on the device of its rows, and has this learner as its `learner`. Heavy work may
        run on `device`. The global random state and Pyro's parameter store stay as they were.
        """

    @abstractmethod
    def refit(
        self, mechanisms: Mapping[str, Mechanism], batches: Mapping[str, Batches], reduce: Reduce | None = None
    ) -> None:
        """Fit the weights of its own mechanisms to other rows, in place, keeping their forms."""

    def fit_one(self, name: str, domain: Domain, parents: Mapping[str, Domain], rows: Rows) -> Mechanism:
        """Fit a single node, with a fresh seed."""
        task = NodeTask(name, domain, parents, lambda: rows, new_seed())
        return dict(self.fit([task], rows.value.device))[name]

    def __deepcopy__(self, memo: Any) -> Self:
        # Copies of a mechanism share their learner, which holds only settings.
        return self


def by_learner(learners: Mapping[str, Learner]) -> list[tuple[Learner, list[str]]]:
    """Group nodes by their learner."""
    groups: dict[Learner, list[str]] = {}
    for node, learner in learners.items():
        groups.setdefault(learner, []).append(node)
    return list(groups.items())


def sharing_weights(mechanisms: Mapping[str, Mechanism]) -> list[list[str]]:
    """Group nodes so that no weight belongs to two groups. Each group must be fitted as one."""
    groups = nx.utils.UnionFind(mechanisms)
    for node, mechanism in mechanisms.items():
        groups.union(node, *map(id, mechanism.parameters()))
    members: dict[object, list[str]] = {}
    for node in mechanisms:
        members.setdefault(groups[node], []).append(node)
    return list(members.values())
