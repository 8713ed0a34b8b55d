"""Mechanisms written by hand."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import constraints, transform_to
from torch.overrides import TorchFunctionMode

from pyro_causalnf.errors import unknown
from pyro_causalnf.mechanisms.base import Mechanism
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.seeding import seeded

__all__ = ["Answering", "Equation", "OwnParams", "TrainedMechanism", "WrittenMechanism"]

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
            kind = type(distribution)
            raise TypeError(
                f"A mechanism must return a pyro.distributions object, not {kind.__module__}.{kind.__name__}."
            )
        if distribution.event_shape != self.domain.shape:
            raise TypeError(
                f"A mechanism returned {distribution!r}, with rows of shape {tuple(distribution.event_shape)}, where "
                f"the node's have shape {self.domain.shape}. Declare the node's shape with Domain(shape=...)."
            )
        return distribution

    def describe(self) -> str:
        return "hand-written"


class OwnParams(nn.Module):
    """What a function asks `pyro.param` for, as unconstrained weights. Indexing by name gives the constrained value."""

    def __init__(self) -> None:
        super().__init__()
        self.constraints: dict[str, constraints.Constraint] = {}
        self.unconstrained = nn.ParameterList()

    def add(self, name: str, unconstrained: nn.Parameter, constraint: constraints.Constraint) -> None:
        self.constraints[name] = constraint
        self.unconstrained.append(unconstrained)

    def keys(self) -> Iterator[str]:
        return iter(self.constraints)

    __iter__ = keys

    def items(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self[name]) for name in self)

    def __repr__(self) -> str:
        return repr({name: value.detach() for name, value in self.items()})

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.constraints:
            raise KeyError(unknown("parameter", name, self.constraints))
        weight = self.unconstrained[list(self.constraints).index(name)]
        return transform_to(self.constraints[name])(weight)


class TrainedMechanism(WrittenMechanism):
    """A hand-written mechanism that answers its own `pyro.param` statements, and so depends on no parameter store.

    Attributes:
        equation: The function, or the trained copy of the module.
        params: The value of each `pyro.param`, by name.
    """

    def __init__(self, parents: Sequence[str], equation: Equation, domain: Domain, params: OwnParams) -> None:
        super().__init__(parents, equation, domain)
        self.params = params

    def forward(self, values: Mapping[str, Tensor]) -> TorchDistribution:
        if not self.params.constraints:
            return super().forward(values)
        # Pyro's handlers are shared by all threads. `seeded` makes them take turns.
        with seeded(None), Answering(self.params):
            return super().forward(values)


class Answering(Messenger):
    """Answers `pyro.param` from `params`, hidden from other handlers."""

    def __init__(self, params: OwnParams) -> None:
        super().__init__()
        self.params, self._substitution = params, _Substitution()

    def __exit__(self, *error: Any) -> None:
        if self._substitution.values:
            self._substitution.__exit__(*error)
        super().__exit__(*error)

    def _pyro_param(self, msg: Any) -> None:
        msg.update(value=self.params[msg["name"]], done=True, stop=True)
        # After `pyro.module`, a module goes on using its own weights, whatever the answer was.
        if isinstance(original := msg["args"][-1], nn.Parameter):
            if not self._substitution.values:
                self._substitution.__enter__()
            self._substitution.values[original] = msg["value"]


class _Substitution(TorchFunctionMode):
    """Makes every torch function read other values in place of some weights."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Tensor, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*self._swapped(args), **{key: self._swapped(item) for key, item in (kwargs or {}).items()})

    def _swapped(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(self._swapped, item))
        return self.values.get(item, item) if isinstance(item, nn.Parameter) else item
