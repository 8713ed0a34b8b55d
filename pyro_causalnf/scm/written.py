"""A mechanism written by hand."""

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from pyro.distributions import TorchDistribution
from torch import Tensor

from pyro_causalnf.errors import unknown
from pyro_causalnf.mechanisms import Domain, Mechanism

__all__ = ["Equation", "WrittenMechanism"]

Equation = Callable[[Mapping[str, Tensor]], TorchDistribution]


class _Parents(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"A mechanism may read only its parents in the graph. {unknown('parent', name, self)}")


class WrittenMechanism(Mechanism):
    """Wraps a function from a dict of the parents' values to a Pyro distribution of one number per row.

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
        law = self.equation(_Parents((parent, values[parent]) for parent in self.parents))
        if not hasattr(law, "to_event") or law.event_shape:
            raise TypeError(f"A mechanism must return a pyro.distributions object of one number per row, not {law!r}.")
        return law

    def describe(self) -> str:
        return "hand-written"
