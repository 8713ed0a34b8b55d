"""The unit of every model: one node's distribution given its parents."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_causalnf.mechanisms.domain import Domain

__all__ = ["Mechanism"]


class Mechanism(nn.Module, ABC):
    """Maps the values of a node's parents to the node's distribution.

    The distribution scores a value (`log_prob`), and maps noise to a value and back (`pyro_causalnf.noise`).

    Attributes:
        parents: The names of the nodes it reads.
        domain: The values it can give.
        history: The steps of its fit, each with the log-density per row that it reached.
    """

    def __init__(self, parents: Sequence[str], domain: Domain) -> None:
        super().__init__()
        self.parents = tuple(parents)
        self.domain = domain
        self.history: list[tuple[str, float]] = []

    @abstractmethod
    def forward(self, values: Mapping[str, Tensor]) -> TorchDistribution:
        """Read the parents, and nothing else, from `values`; their shapes broadcast to the batch shape."""

    def describe(self) -> str:
        """Say in a few words what form the mechanism has."""
        return type(self).__name__
