"""The unit of every model: one node's distribution given its parents."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_causalnf.mechanisms.domain import Domain

__all__ = ["BuiltInMechanism", "Mechanism", "Values"]

Values = Mapping[str, Tensor]
"""A tensor per node."""


class Mechanism(nn.Module, ABC):
    """Maps the values of a node's parents to the node's distribution. Subclass it and write `forward`.

    The distribution scores a value (`log_prob`), and maps noise to a value and back (`pyro_causalnf.noise`).

    Attributes:
        parents: The names of the nodes it reads.
        domain: The values it can give, and their shape.
        learner: What fitted it to data, and can fit it again. None means that the user states it, so no estimator
            corrects or refits it.
        history: The steps of its fit, each with the log-density per row that it reached.
        posterior_root: R such that R R' is the covariance of its weights, which are ordered by name.
        posterior_mode: The weights that the covariance belongs to.
        posterior_is_local: Whether that covariance holds only to first order, as a network's does.
        posterior_is_partial: Whether it covers only a network's last layer.
        is_pure: Whether `forward` makes no Pyro statements, so that it may be put off or skipped.
        support_is_inferred: Whether its bounds were read from data. An intervention may cross such bounds.

    >>> import pyro.distributions as dist, torch
    >>> class Doubling(Mechanism):
    ...     def forward(self, values):
    ...         return dist.Normal(2 * values["x"], 1.0)
    >>> Doubling(["x"], Domain())({"x": torch.tensor(3.0)}).mean
    tensor(6.)
    """

    posterior_is_partial: ClassVar[bool] = False
    is_pure: ClassVar[bool] = False
    support_is_inferred: ClassVar[bool] = False
    saved_attributes: ClassVar[tuple[str, ...]] = (
        "history",
        "learner",
        "posterior_root",
        "posterior_mode",
        "posterior_is_local",
    )
    posterior_root: Tensor | None

    def __init__(self, parents: Sequence[str], domain: Domain) -> None:
        super().__init__()
        self.parents = tuple(parents)
        self.domain = domain
        self.learner: Any = None
        self.history: tuple[tuple[str, float], ...] = ()
        self.register_buffer("posterior_root", None)
        self.posterior_mode: Tensor | None = None
        self.posterior_is_local = False

    @abstractmethod
    def forward(self, values: Values) -> TorchDistribution:
        """Return the node's distribution. Read only the parents from `values`; their batch shapes broadcast."""

    def counterfactual_shortcut(self, value: Tensor, factual: Values, world: Values) -> Tensor | None:
        """Return the value that the same noise gives under the parents in `world`, or None if there is no quick way."""
        return None

    def describe(self) -> str:
        """Return a few words on the mechanism's form, for `summary()`."""
        return type(self).__name__


class BuiltInMechanism(Mechanism):
    """A mechanism that one of the package's learners builds from a column's domain."""

    is_pure = True
    support_is_inferred = True
