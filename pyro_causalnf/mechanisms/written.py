"""A mechanism written by hand."""

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from pyro.distributions import TorchDistribution
from torch import Tensor

from pyro_causalnf.errors import unknown
from pyro_causalnf.mechanisms.base import Mechanism
from pyro_causalnf.mechanisms.domain import Domain

__all__ = ["Equation", "WrittenMechanism"]

Equation = Callable[[Mapping[str, Tensor]], TorchDistribution]


class _Parents(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"A mechanism may read only its parents in the graph. {unknown('parent', name, self)}")


class WrittenMechanism(Mechanism):
    """Wraps a function from a dict of the parents' values to a Pyro distribution.

    Args:
        parents: The nodes that the function may read.
        equation: The function. If it is a module, its weights become the mechanism's.
        domain: The values the node can take. The default is any real number.
    """

    def __init__(self, parents: Sequence[str], equation: Equation, domain: Domain | None = None) -> None:
        super().__init__(parents, domain or Domain())
        if not callable(equation) or hasattr(equation, "log_prob"):
            raise TypeError(
                "A hand-written mechanism is a function from its parents' values to a distribution, such as "
                f"lambda parents: dist.Normal(parents['x'], 1.0), not {type(equation).__name__}."
            )
        self.equation = equation

    def forward(self, values: Mapping[str, Tensor]) -> TorchDistribution:
        distribution = self.equation(_Parents((parent, values[parent]) for parent in self.parents))
        if not hasattr(distribution, "to_event"):
            raise TypeError(f"A mechanism must return a pyro.distributions object, not {distribution!r}.")
        if distribution.event_shape != self.domain.shape:
            raise TypeError(
                f"A mechanism returned {distribution!r}, with rows of shape {tuple(distribution.event_shape)}, where "
                f"the node's have shape {self.domain.shape}. Declare the node's shape with Domain(shape=...)."
            )
        return distribution

    def describe(self) -> str:
        return "hand-written"
