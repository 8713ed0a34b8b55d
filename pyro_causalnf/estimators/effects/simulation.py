"""The responding mechanisms, and how readings change as their uncertain weights move."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from pyro_causalnf.estimators.effects.overlooked import add_overlooked_terms
from pyro_causalnf.estimators.effects.route import Route, Scenario
from pyro_causalnf.estimators.effects.worlds import Reading, Worlds
from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.mechanisms.scalar.block import ParameterBlock
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.observations import Observations
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import new_seed, normal, seeded

__all__ = ["Simulation"]

_MAX_DIRECTIONS = 160
_TYPICAL_ROWS = 8000

Steps = Mapping[ParameterBlock, Tensor]


@dataclass(frozen=True)
class Simulation:
    """Private copies of a route's responding mechanisms, and the directions in which their weights are uncertain.

    Attributes:
        abduct: Whether each row keeps its own noise.
        steps: For each part, a (directions, weights) matrix. Side by side they are a root of the weights' covariance.
    """

    route: Route
    mechanisms: Mapping[str, Mechanism]
    abduct: bool
    steps: Steps

    @classmethod
    def of(cls, model: StructuralModel, route: Route, abduct: bool = False) -> "Simulation":
        """Copy the mechanisms, with their Laplace posteriors."""
        copied = cls(route, {node: copy.deepcopy(model.mechanism(node)) for node in route.responding}, abduct, {})
        return replace(copied, steps=_joined([_laplace(mechanism) for _, mechanism in copied._leaves()]))

    @classmethod
    def doubting(cls, model: StructuralModel, route: Route, abduct: bool, widen: Mapping[str, float]) -> "Simulation":
        """The same, also unsure of terms that the fit left out at the nodes in `widen`, which scales their doubt."""
        copied, blocks = cls.of(model, route, abduct), []
        moved = (*route.treatments, *route.responding)
        typical = model.simulate(_TYPICAL_ROWS, outputs=(*route.held, *moved))
        for node, mechanism in copied._leaves():
            for block in (
                _laplace(mechanism),
                add_overlooked_terms(mechanism, moved, typical) if node in widen else {},
            ):
                blocks.append({part: steps * widen.get(node, 1.0) for part, steps in block.items()})
        return replace(copied, steps=_joined(blocks))

    @property
    def num_directions(self) -> int:
        return len(next(iter(self.steps.values()), ()))

    def along(self, mixtures: Tensor) -> "Simulation":
        """Keep only the directions that span the columns of a (directions, mixtures) matrix."""
        basis = torch.linalg.qr(mixtures).Q
        return replace(self, steps={part: basis.T @ steps for part, steps in self.steps.items()})

    def worlds(self, data: Observations, scenarios: Sequence[Scenario], draws: int) -> Worlds:
        return Worlds(self.mechanisms, self.route, data, scenarios, draws, self.abduct)

    def changes(self, worlds: Worlds, reading: Reading) -> Iterator[Tensor]:
        """For each direction, yield how a reading changes when the weights move one standard deviation along it."""
        seed = new_seed()

        def read() -> Tensor:
            worlds.forget_posterior()
            with seeded(seed, worlds.data.device):
                return reading(worlds)

        read()  # Draws the fresh noise, so that every later call uses the same random numbers.
        fitted, centre = {part: part.weight.clone() for part in self.steps}, read()
        for direction in range(self.num_directions):
            for part, steps in self.steps.items():
                part.weight.add_(steps[direction])
            change = read() - centre
            for part, weight in fitted.items():
                part.weight.copy_(weight)
            yield change

    def _leaves(self) -> list[tuple[str, RegressionMechanism]]:
        modules = ((node, module) for node, mechanism in self.mechanisms.items() for module in mechanism.modules())
        return [(node, m) for node, m in modules if isinstance(m, RegressionMechanism) and m.posterior_root is not None]


def _laplace(mechanism: RegressionMechanism) -> Steps:
    parts, root = mechanism.parameter_blocks(), cast(Tensor, mechanism.posterior_root)
    return dict(zip(parts, root.T.split([len(part.weight) for part in parts], 1), strict=True))


def _joined(blocks: Sequence[Steps]) -> Steps:
    """Stack independent sets of directions, each of which moves some of the parts."""
    if not (parts := list(dict.fromkeys(part for block in blocks for part in block))):
        return {}
    rows = []
    for block in filter(None, blocks):
        some = next(iter(block.values()))
        blank = some.new_zeros(len(some), 1)
        rows.append(torch.cat([block.get(part, blank.expand(-1, len(part.weight))) for part in parts], 1))
    steps = torch.cat(rows)
    if (count := len(steps)) > _MAX_DIRECTIONS:
        # A random subspace holds its share of any quantity's variance, to within a few percent.
        basis = torch.linalg.qr(normal([count, _MAX_DIRECTIONS], steps)).Q
        steps = basis.T @ steps * (count / _MAX_DIRECTIONS) ** 0.5
    return dict(zip(parts, steps.split([len(part.weight) for part in parts], 1), strict=True))
