"""What becomes of each row in several worlds that share their noise, with that noise integrated out."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.special import ndtri

from pyro_causalnf.estimators.effects.route import Route, Scenario
from pyro_causalnf.interventions import intervened_value
from pyro_causalnf.mechanisms import Values
from pyro_causalnf.mechanisms.scalar.distribution import MonotoneDistribution
from pyro_causalnf.mechanisms.scalar.inflated import WithAtom
from pyro_causalnf.mechanisms.scalar.levels import Levels
from pyro_causalnf.noise import from_noise, sample_noise, to_noise
from pyro_causalnf.observations import Observations
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.scm.evaluator import evaluate
from pyro_causalnf.seeding import stratified

__all__ = ["Causes", "Measure", "Reading", "Values", "Worlds", "each_scenario", "expected_measures", "in_each"]

Measure = Callable[[Tensor], Tensor]
"""Maps outcomes to the numbers to average, on a new first axis."""

Reading = Callable[["Worlds"], Tensor]
"""Reads a (quantities, rows) matrix off some worlds."""


Causes = Callable[["Worlds"], Iterable[Values]]
"""Computes the worlds to compare, each up to the outcome."""


class Worlds:
    """Some rows, each with `draws` values of the responding nodes' noise. Values have shape (draws, rows), or less.

    Args:
        model: The mechanisms.
        route: The nodes' roles.
        data: Complete rows. `data.excluded` marks the cells that say nothing about their noise.
        scenarios: Interventions on these rows.
        draws: How many values of the noise each row gets.
        abduct: Take the noise from its posterior given the row, rather than afresh.
    """

    def __init__(
        self,
        model: StructuralModel,
        route: Route,
        data: Observations,
        scenarios: Sequence[Scenario],
        draws: int,
        abduct: bool,
    ) -> None:
        self.model, self.route, self.data, self.abduct = model, route, data, abduct
        self.shape = torch.Size([draws, len(data)])
        self.scenarios = [self._resolved(do) for do in scenarios]
        self._ranks = {node: self.stratified() for node in route.responding}
        self._fresh: dict[str, Tensor] = {}
        self._abducted: dict[str, Tensor] = {}

    def stratified(self) -> Tensor:
        """Draw uniforms that cover (0, 1) evenly in every row."""
        return stratified(self.shape, torch.empty(0, dtype=torch.float64, device=self.data.device))

    def start(self, do: Scenario) -> dict[str, Tensor]:
        """Return the rows with one of `scenarios` applied, before any node responds."""
        return {**self.data.values, **{node: given for node, given in do.items() if isinstance(given, Tensor)}}

    def causes(self, do: Scenario, kept: Values | None = None) -> dict[str, Tensor]:
        """Compute a world up to the outcome. Nodes in `kept` take the values given there."""

        def source(node: str, world: Values, _: bool) -> Tensor:
            return kept[node] if kept and node in kept else self.value(node, world)

        return evaluate(self.model, self.route.responding[:-1], source, self.start(do), do)

    def value(self, node: str, causes: Values) -> Tensor:
        """Apply a responding node's mechanism to its noise."""
        return self._solved(node, self.model.mechanism(node)(causes))

    def _solved(self, node: str, distribution: Distribution) -> Tensor:
        value = from_noise(distribution, self.noise(node, distribution)).double()
        return self.model.mechanism(node).domain.keeping(self.data.values[node], value) if self.abduct else value

    def expected(self, causes: Values, measure: Measure) -> Tensor:
        """Return each row's expected measures of the outcome, as a (measures, rows) matrix."""
        distribution, draw = self.model.mechanism(self.route.outcome)(causes), partial(self._solved, self.route.outcome)
        measures = expected_measures(distribution, measure, draw, is_fresh=not self.abduct)
        return measures.expand(-1, -1, len(self.data)).mean(1)

    def noise(self, node: str, distribution: Distribution) -> Tensor:
        """Return a node's noise. `distribution` is its distribution in any world."""
        if node not in self._fresh:
            is_normal = isinstance(distribution, MonotoneDistribution)
            self._fresh[node] = ndtri(self._ranks[node]) if is_normal else sample_noise(distribution, self.shape)
        if self.abduct and node not in self._abducted:
            self._abducted[node] = self._posterior_noise(node)
        return (self._abducted if self.abduct else self._fresh)[node]

    def forget_posterior(self) -> None:
        """Call this after changing a mechanism."""
        self._abducted.clear()

    def _posterior_noise(self, node: str) -> Tensor:
        distribution, value = self.model.mechanism(node)(self.data.values), self.data.values[node]
        if isinstance(distribution, MonotoneDistribution):
            noise = distribution.noise_at(value, self._ranks[node])
        else:
            noise = to_noise(distribution.expand(self.shape), value.expand(self.shape))
        if node not in self.data.excluded:
            return noise
        unseen = self.data.excluded[node].reshape(-1, *[1] * (noise.dim() - 2))
        return torch.where(unseen, self._fresh[node], noise)

    def _resolved(self, do: Scenario) -> Scenario:
        """Turn functions and distributions into values, except where the natural value is yet to be computed."""
        resolved = {node: do[node] for node in self.route.treatments if node in do}
        for node in (node for node in resolved if node not in self.route.responding):
            natural = self.data.values[node]
            natural = natural.expand(self.shape) if isinstance(do[node], Distribution) else natural
            resolved[node] = intervened_value(node, do[node], natural)
        return resolved


def expected_measures(
    distribution: Distribution, measure: Measure, draw: Callable[[Distribution], Tensor], is_fresh: bool = True
) -> Tensor:
    """Return (measures, draws, rows). For fresh noise, levels and atoms are summed, which is smooth in the weights."""
    if distribution.has_enumerate_support and is_fresh:
        levels = distribution.enumerate_support(expand=False).flatten()
        probs = (
            distribution.probs
            if isinstance(distribution, Levels)
            else distribution.log_prob(distribution.enumerate_support()).exp().movedim(0, -1)
        )
        return (probs.double()[(None,) * (3 - probs.dim())] @ measure(levels.double()).T).movedim(-1, 0)
    if isinstance(distribution, WithAtom) and is_fresh:
        at_atom = measure(distribution.log_atom.new_full((1, 1), distribution.atom))
        return torch.lerp(expected_measures(distribution.rest, measure, draw), at_atom, distribution.log_atom.exp())
    return measure(torch.atleast_2d(draw(distribution)))


def each_scenario(worlds: Worlds) -> Iterable[Values]:
    return map(worlds.causes, worlds.scenarios)


def in_each(compared: Causes, measure: Measure) -> Reading:
    """Read the expected measures in each of some worlds."""
    return lambda worlds: torch.cat([worlds.expected(causes, measure) for causes in compared(worlds)])
