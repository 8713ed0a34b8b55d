"""A distribution seen as a structural equation: exogenous noise in, value out.

Each of the three functions dispatches on the distribution's class. To give another family a noise rule, register all
three, as with `functools.singledispatch`. A subclass inherits its family's rule as long as it samples and scores as
the family does.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar, cast, runtime_checkable

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.seeding import seeded

__all__ = ["StructuralDistribution", "from_noise", "sample_noise", "to_noise"]

# How many values a subclass must draw as its family does. They show a truncation of one part in a thousand.
_TRIAL_VALUES = 4096

_Result = TypeVar("_Result")


def no_rule(distribution: Distribution, reason: str = "") -> NoReturn:
    name = type(distribution).__name__
    raise TypeError(
        f"No exogenous noise is defined for a {name} distribution{reason}. Register it with "
        f"@cnf.noise.sample_noise.register({name}), and likewise for cnf.noise.from_noise and cnf.noise.to_noise."
    )


def _acts_as(family: Any, distribution: Any) -> bool:
    """Whether an instance of a subclass samples and scores as its family does."""
    own = type(distribution)
    shape = torch.Size([max(1, _TRIAL_VALUES // max(1, distribution.batch_shape.numel()))])
    # A family's default `sample` would call the subclass's `rsample`.
    draw = family.rsample if family.sample is Distribution.sample else family.sample
    pairs = [(own.sample, draw), *[(own.rsample, family.rsample)] * (own.rsample is not family.rsample)]
    try:
        with seeded(0), torch.no_grad():
            value = draw(distribution, shape)
            scores = own.log_prob(distribution, value), family.log_prob(distribution, value)
            draws = [[seeded(0, value.device)(method)(distribution, shape) for method in pair] for pair in pairs]
            return all(torch.allclose(a.double(), b.double(), atol=1e-4, equal_nan=True) for a, b in (scores, *draws))
    except (NotImplementedError, RuntimeError, ValueError):
        return False


def by_family(default: Callable[..., _Result]) -> "functools._SingleDispatchCallable[_Result]":
    """`singledispatch`, except that a subclass with another distribution is treated as a family of its own."""
    generic = functools.singledispatch(default)

    @functools.lru_cache(maxsize=1024)
    def lookup(cls: type, _registered: int) -> tuple[type, bool]:
        """Return the family whose rule a class would get, and whether the class overrides what defines it."""
        family = next(base for base in cls.__mro__ if base in generic.registry)
        methods = () if family in (object, StructuralDistribution) else ("sample", "rsample", "log_prob")
        return family, any(getattr(cls, name, None) is not getattr(family, name, None) for name in methods)

    @functools.wraps(generic)
    def checked(distribution: Any, *arguments: Any) -> _Result:
        family, overrides = lookup(distribution.__class__, len(generic.registry))
        if overrides and not _acts_as(family, distribution):
            family = object
        return generic.registry[family](distribution, *arguments)

    return cast(Any, checked)


@by_family
def sample_noise(distribution: Distribution, shape: torch.Size) -> Tensor:
    """Draw exogenous noise. Its distribution never depends on the parents.

    Returns:
        The noise for values of batch shape `shape`. A vector or a category has further axes.

    >>> from pyro.distributions import Categorical
    >>> sample_noise(Categorical(torch.ones(3)), torch.Size([5])).shape
    torch.Size([5, 3])
    """
    no_rule(distribution)


@by_family
def from_noise(distribution: Distribution, noise: Tensor) -> Tensor:
    """Apply the structural equation, with no randomness.

    Returns:
        The value that the noise gives.

    >>> from pyro.distributions import Normal
    >>> from_noise(Normal(10.0, 2.0), torch.tensor(0.5))
    tensor(11.)
    """
    no_rule(distribution)


@by_family
def to_noise(distribution: Distribution, value: Tensor) -> Tensor:
    """Invert the structural equation.

    Returns:
        The noise that gives the value. Where many noises do, a draw from their posterior.

    >>> from pyro.distributions import Normal
    >>> to_noise(Normal(10.0, 2.0), torch.tensor(11.0))
    tensor(0.5000)
    """
    no_rule(distribution)


class StructuralDistribution(TorchDistribution):
    """A distribution with the three functions as methods, so that it needs no registering. They give it `rsample`.

    >>> class Doubled(StructuralDistribution):
    ...     arg_constraints = {}
    ...     def sample_noise(self, shape):
    ...         return torch.randn(shape)
    ...     def from_noise(self, noise):
    ...         return 2 * noise
    ...     def to_noise(self, value):
    ...         return value / 2
    >>> to_noise(Doubled(), torch.tensor(3.0))
    tensor(1.5000)
    """

    @abstractmethod
    def sample_noise(self, shape: torch.Size) -> Tensor: ...

    @abstractmethod
    def from_noise(self, noise: Tensor) -> Tensor: ...

    @abstractmethod
    def to_noise(self, value: Tensor) -> Tensor: ...

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.from_noise(self.sample_noise(torch.Size(sample_shape) + self.batch_shape))


sample_noise.register(StructuralDistribution, lambda distribution, shape: distribution.sample_noise(shape))
from_noise.register(StructuralDistribution, lambda distribution, noise: distribution.from_noise(noise))
to_noise.register(StructuralDistribution, lambda distribution, value: distribution.to_noise(value))


@runtime_checkable
class Rule(Protocol):
    """The three functions as the methods of one object."""

    def sample_noise(self, distribution: Any, shape: torch.Size, /) -> Tensor: ...

    def from_noise(self, distribution: Any, noise: Tensor, /) -> Tensor: ...

    def to_noise(self, distribution: Any, value: Tensor, /) -> Tensor: ...


def register(family: type, rule: Rule) -> None:
    sample_noise.register(family, rule.sample_noise)
    from_noise.register(family, rule.from_noise)
    to_noise.register(family, rule.to_noise)


def share_rule(subclass: type, family: type) -> None:
    """Give a subclass that is known to keep its family's distribution the family's rule, with no check on each use."""
    for function in (sample_noise, from_noise, to_noise):
        function.register(subclass, function.registry[family])
