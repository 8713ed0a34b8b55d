"""A Gaussian posterior of mechanisms' weights around their fitted values (MacKay, 1992)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter

import torch
from torch import Tensor, nn

from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.seeding import normal
from pyro_causalnf.uncertainty.base import Uncertainty

__all__ = [
    "MAX_DIRECTIONS",
    "Laplace",
    "Steps",
    "flat_weights",
    "is_current",
    "note_modes",
    "steps_of",
    "stored_steps",
    "thinned",
    "with_posterior",
]

# Each direction costs a pass over the rows. A random subspace this large gets a standard error right to about 6%.
MAX_DIRECTIONS = 160
# Weights that have moved this many posterior standard deviations, on average, come from another fit.
_STALE_DISTANCE = 2.0

Steps = Mapping[Tensor, Tensor]
"""For each weight, a (directions, numel) matrix. Side by side, they are a square root of the weights' covariance."""


class Laplace(Uncertainty):
    """Independent directions in which weights are uncertain, each one standard deviation long.

    Args:
        blocks: Independent sets of directions, each of which moves some of the weights.
        thin: Replace many directions by fewer random mixtures of them.
    """

    def __init__(self, blocks: Sequence[Steps], thin: bool = True) -> None:
        weights, rows = list(dict.fromkeys(weight for block in blocks for weight in block)), []
        for block in filter(None, blocks):
            blank = (some := next(iter(block.values()))).new_zeros(len(some), 1)
            rows.append(torch.cat([block.get(w, blank.expand(-1, w.numel())).double() for w in weights], 1))
        self.steps = steps_of(weights, (thinned if thin else torch.clone)(torch.cat(rows))) if rows else {}

    def __len__(self) -> int:
        return len(next(iter(self.steps.values()), ()))

    def deviations(self, read: Callable[[], Tensor]) -> Iterator[Tensor]:
        centre = read()
        for direction in range(len(self)):
            with self._moved(itemgetter(direction)):
                moved = read()
            yield moved - centre

    @contextmanager
    def drawn(self) -> Iterator[None]:
        mixture = normal([len(self)], next(iter(self.steps.values()), torch.empty(0)))
        with self._moved(mixture.matmul):
            yield

    def along(self, mixtures: Tensor) -> "Laplace":
        """Keep only the directions that span the columns of a (directions, mixtures) matrix."""
        basis = torch.linalg.qr(mixtures).Q
        return Laplace([{weight: basis.T @ steps for weight, steps in self.steps.items()}])

    @contextmanager
    def _moved(self, pick: Callable[[Tensor], Tensor]) -> Iterator[None]:
        fitted = {weight: weight.detach().clone() for weight in self.steps}
        try:
            for weight, steps in self.steps.items():
                weight.detach().add_(pick(steps).view_as(weight))
            yield
        finally:
            for weight, value in fitted.items():
                weight.detach().copy_(value)


def weights_of(module: nn.Module) -> list[Tensor]:
    """List a module's weights by name, which is their order in a `posterior_root`."""
    return [weight for _, weight in sorted(module.named_parameters(), key=lambda item: item[0])]


def flat_weights(module: nn.Module) -> Tensor:
    """Copy a module's weights into one vector."""
    return torch.cat([weight.detach().flatten().double() for weight in weights_of(module)] or [torch.empty(0)])


def steps_of(weights: Sequence[Tensor], directions: Tensor) -> Steps:
    """Split a (directions, all weights) matrix by weight."""
    return dict(zip(weights, directions.split([weight.numel() for weight in weights], 1), strict=True))


def thinned(directions: Tensor) -> Tensor:
    """Replace many directions by fewer, which give every quantity the same variance on average."""
    if (count := len(directions)) <= MAX_DIRECTIONS:
        return directions
    basis = torch.linalg.qr(normal([count, MAX_DIRECTIONS], directions)).Q
    return basis.T @ directions * (count / MAX_DIRECTIONS) ** 0.5


def with_posterior(module: nn.Module) -> list[Mechanism]:
    """List the mechanisms in a module, itself included, that hold a posterior."""
    return [
        member for member in module.modules() if isinstance(member, Mechanism) and member.posterior_root is not None
    ]


def stored_steps(mechanism: Mechanism) -> list[Steps]:
    """Return the posterior that a mechanism keeps from its fit."""
    return [steps_of(weights_of(member), member.posterior_root.T) for member in with_posterior(mechanism)]  # type: ignore[union-attr]


def note_modes(model: nn.Module) -> None:
    """Record which weights each posterior in a model belongs to, where that is not yet known."""
    for member in with_posterior(model):
        if member.posterior_mode is None:
            member.posterior_mode = flat_weights(member).cpu()


def is_current(mechanism: Mechanism) -> bool:
    """Whether a mechanism's weights still lie within the posterior that it keeps."""
    for member in with_posterior(mechanism):
        root, mode = member.posterior_root, member.posterior_mode
        if root is not None and mode is not None:
            spread = root.norm(dim=1).clamp(min=1e-6)
            if (((flat_weights(member) - mode.to(root.device)) / spread).square().mean()) > _STALE_DISTANCE**2:
                return False
    return True
