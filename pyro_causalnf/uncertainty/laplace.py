"""A Gaussian posterior of mechanisms' weights around their fitted values (MacKay, 1992)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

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
    "stored_steps",
    "weights_of",
    "with_posterior",
]

# Each direction costs a pass over the rows. A random subspace this large gets a standard error right to about 6%.
MAX_DIRECTIONS = 160
# Weights that have moved this many posterior standard deviations, on average, come from another fit.
_STALE_DISTANCE = 2.0

# A local direction is followed this far each way: short enough to be straight, long enough to move a discrete value.
_LOCAL_STEP = 0.25


@dataclass(frozen=True)
class Steps:
    """A square root of some weights' covariance, as a (directions, all their numbers) matrix.

    If `is_local`, the model is linear in the weights only over a part of each direction.
    """

    weights: Sequence[Tensor]
    directions: Tensor
    is_local: bool = False

    def by_weight(self) -> dict[Tensor, Tensor]:
        return dict(zip(self.weights, self.directions.split([w.numel() for w in self.weights], 1), strict=True))

    def __mul__(self, factor: float) -> "Steps":
        return replace(self, directions=self.directions * factor)


class Laplace(Uncertainty):
    """Independent directions in which weights are uncertain, each one standard deviation long.

    Each of `blocks` moves some of the weights, independently of the others.
    """

    def __init__(self, blocks: Sequence[Steps]) -> None:
        self.is_local, rows = any(block.is_local for block in blocks), []
        self.weights = list(dict.fromkeys(weight for block in blocks for weight in block.weights))
        for block in blocks:
            own, blank = block.by_weight(), block.directions.new_zeros(len(block.directions), 1)
            rows.append(torch.cat([own.get(w, blank.expand(-1, w.numel())).double() for w in self.weights], 1))
        self.directions = _thinned(torch.cat(rows)) if rows else torch.empty(0, 0)

    def __len__(self) -> int:
        return len(self.directions)

    def deviations(self, read: Callable[[], Tensor]) -> Iterator[Tensor]:
        def at(step: Tensor) -> Tensor:
            with self._moved(step):
                return read()

        centre = read()
        for step in self.directions:
            yield (
                (at(_LOCAL_STEP * step) - at(-_LOCAL_STEP * step)) / (2 * _LOCAL_STEP)
                if self.is_local
                else at(step) - centre
            )

    def drawn(self) -> AbstractContextManager[None]:
        return self._moved(normal([len(self)], self.directions) @ self.directions)

    def along(self, mixtures: Tensor) -> "Laplace":
        """Keep only the directions that span the columns of a (directions, mixtures) matrix."""
        return Laplace([Steps(self.weights, torch.linalg.qr(mixtures).Q.T @ self.directions, self.is_local)])

    @contextmanager
    def _moved(self, step: Tensor) -> Iterator[None]:
        weights = [weight.detach() for weight in self.weights]
        fitted = [weight.clone() for weight in weights]
        try:
            for weight, own in zip(weights, step.split([weight.numel() for weight in weights]), strict=True):
                weight.add_(own.view_as(weight))
            yield
        finally:
            for weight, value in zip(weights, fitted, strict=True):
                weight.copy_(value)


def weights_of(module: nn.Module) -> list[Tensor]:
    """List a module's weights by name, which is their order in a `posterior_root`."""
    return [weight for _, weight in sorted(module.named_parameters(), key=lambda item: item[0])]


def flat_weights(module: nn.Module) -> Tensor:
    """Copy a module's weights into one vector."""
    return torch.cat([weight.detach().flatten().double() for weight in weights_of(module)] or [torch.empty(0)])


def _thinned(directions: Tensor) -> Tensor:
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
    roots = ((member, member.posterior_root) for member in with_posterior(mechanism))
    return [Steps(weights_of(m), root.T, m.posterior_is_local) for m, root in roots if root is not None]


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
