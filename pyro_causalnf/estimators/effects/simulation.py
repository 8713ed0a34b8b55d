"""The responding mechanisms, and how readings change among the other models that the data allow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from pyro_causalnf.estimators.effects.route import Route, Scenario
from pyro_causalnf.estimators.effects.worlds import Reading, Worlds
from pyro_causalnf.observations import Observations
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import new_seed, seeded
from pyro_causalnf.uncertainty import Laplace

__all__ = ["Simulation"]


@dataclass(frozen=True)
class Simulation:
    """A model, the route through it, and the uncertainty of its responding mechanisms.

    Attributes:
        abduct: Whether each row keeps its own noise.
        uncertainty: By default there is none.
    """

    model: StructuralModel
    route: Route
    abduct: bool = False
    uncertainty: Laplace = field(default_factory=lambda: Laplace([]))

    def worlds(self, data: Observations, scenarios: Sequence[Scenario], draws: int) -> Worlds:
        return Worlds(self.model, self.route, data, scenarios, draws, self.abduct)

    def changes(self, worlds: Worlds, reading: Reading) -> Iterator[Tensor]:
        """Yield the reading's independent errors."""
        seed = new_seed()

        def read() -> Tensor:
            worlds.forget_posterior()
            with seeded(seed, worlds.data.device):
                return reading(worlds)

        if len(self.uncertainty):
            read()  # Draws the fresh noise, so that every later call uses the same random numbers.
            yield from self.uncertainty.deviations(read)
