"""Doubly robust averages: the model's, corrected by a weighted mean of its residuals.

The weights make the rows as observed resemble the rows in each scenario, in the features of a `Sieve` and in every
direction in which the model itself is uncertain. They are those of a ridge regression of the residuals on the
features, so they stay bounded where inverse propensities explode. What they leave unbalanced widens the interval.
This is the augmented minimax linear estimator of Hirshberg and Wager (2021), or automatic debiasing by a Riesz
representer (Chernozhukov, Newey and Singh, 2022).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pyro_causalnf.estimators.effects.averages import CHUNK_ROWS, Averages, Draws, add_up
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.route import Scenario
from pyro_causalnf.estimators.effects.sieve import Sieve
from pyro_causalnf.estimators.effects.simulation import Simulation
from pyro_causalnf.estimators.effects.worlds import Causes, Measure, Values, Worlds, in_each
from pyro_causalnf.learning.search.bordered import Curvature, LevelGram, level_sums
from pyro_causalnf.observations import chunks
from pyro_causalnf.seeding import new_seed, seeded
from pyro_causalnf.tables.interventions import at_rows

__all__ = ["Evidence", "narrowed", "robust_averages"]

# The model may move by this many posterior standard deviations along its own directions, which undoes its shrinkage.
_SLACK = 3.0
# An arm's variance is at least that of this many events. With none in n rows, its interval then ends near 3.7 / n, as
# Clopper and Pearson's does.
_UNSEEN_EVENTS = 3.5
_CACHED_CHUNKS = 32


@dataclass(frozen=True)
class _Chunk:
    """Some rows' part in the estimate. Features are the sieve's, then the model's change along each direction.

    The sieve's indicators come last, and are kept as `slots`.

    Attributes:
        shares: Each row's share of each group, as a (groups, rows) matrix.
        copies: How many independent rows each stands for.
        weight: Each row's weight, or 0 where it says nothing about the outcome.
        predicted: The model's (scenarios, measures, rows) predictions.
        residual: The (measures, rows) residuals as observed.
        features: The (features, rows) matrix as observed.
        slots: The (nodes, rows) places of the ones among the indicators.
        wanted: These rows' part in the (features, scenarios, groups) means that the weights should reproduce.
    """

    shares: Tensor
    copies: Tensor
    weight: Tensor
    predicted: Tensor
    residual: Tensor
    features: Tensor
    slots: Tensor
    wanted: Tensor

    def sums(self) -> tuple[Any, ...]:
        size, observed = len(self.wanted) - len(self.features), torch.cat([self.features, self.residual])
        weighted = observed * self.weight
        products = torch.cat([self.features @ weighted.T, level_sums(self.slots, size, weighted)])
        gram, moment = products.tensor_split([len(self.features)], 1)
        levels, spread = LevelGram.of(self.slots, size, self.weight), (self.residual * self.weight) @ self.residual.T
        return gram, levels, moment, spread, self.weight.sum(), self.wanted, self.predicted @ self.shares.T

    def combined(self, coefficients: Tensor) -> Tensor:
        """Return a (columns, rows) matrix: the features times each column of coefficients."""
        dense, by_level = coefficients.tensor_split([len(self.features)])
        return sum((by_level[own].T for own in self.slots), dense.T @ self.features)


class Evidence:
    """Complete rows, evaluated in chunks. It gives the same chunks each time, so few need be kept.

    The first of the measures must be the outcome itself, or the number whose mean matters most.
    """

    def __init__(
        self,
        simulation: Simulation,
        sieve: Sieve,
        population: Population,
        scenarios: Sequence[Scenario],
        compared: Causes,
        measure: Measure,
        draws: Draws,
    ) -> None:
        self.simulation, self.sieve, self.population = simulation, sieve, population
        self.scenarios, self.compared, self.measure, self.draws = scenarios, compared, measure, draws
        self._num_measures = len(measure(population.weight[:1]))
        self._totals, self._copies = population.totals(), population.copies
        self._seed = new_seed()
        self._cached = lru_cache(_CACHED_CHUNKS)(self._chunk)

    def __iter__(self) -> Iterator[_Chunk]:
        return (self._cached(rows.start, rows.stop) for rows in chunks(len(self.population), CHUNK_ROWS))

    def sums(self) -> Sequence[Any]:
        return add_up(chunk.sums() for chunk in self)

    def _worlds(self, worlds: Worlds) -> Iterator[Values]:
        """Yield the outcome's causes: first those that its residual is given, then those of each world compared."""
        yield worlds.causes({}, kept={node: worlds.data.values[node] for node in self.sieve.mediators})
        yield from self.compared(worlds)

    def _chunk(self, start: int, stop: int) -> _Chunk:
        rows, route = slice(start, stop), self.sieve.route
        part, scenarios = self.population[rows], [at_rows(do, rows) for do in self.scenarios]
        shares = part.members() * part.weight / self._totals[:, None]
        with seeded(self._seed + start, part.data.device):
            worlds = self.simulation.worlds(part.data, scenarios, self.draws.estimate)
            predicted = in_each(self._worlds, self.measure)(worlds).unflatten(0, (-1, self._num_measures))
            coarse = self.simulation.worlds(part.data, scenarios, self.draws.derivative)
            causes = list(self._worlds(coarse))
            sieved = self.sieve.features(part, causes)
            features, wanted = [next(sieved)], [torch.stack([block @ shares.T for block in sieved], 1)]
            for change in self.simulation.changes(coarse, in_each(self._worlds, lambda value: self.measure(value)[:1])):
                features.append(change[:1].clone())
                wanted.append((change[1:] @ shares.T)[None])
        slots, *others = (self.sieve.slots(part, world) for world in causes)
        wanted.append(torch.stack([level_sums(own, len(self.sieve.level_penalty), shares) for own in others], 1))
        weight = part.weight
        for node in part.data.excluded.keys() & route.responding:
            weight = weight * ~part.data.excluded[node]
        residual = self.measure(part.data.values[route.outcome]) - predicted[0]
        return _Chunk(
            shares, self._copies[rows], weight, predicted[1:], residual, torch.cat(features), slots, torch.cat(wanted)
        )


def robust_averages(evidence: Evidence) -> Averages:
    """Estimate each scenario's measures in each group."""
    gram, levels, moment, spread, count, wanted, plain = evidence.sums()
    spread = spread / count
    own, penalty, system = _ridge(evidence, gram, levels, spread)
    error, balance, root = system.solve(moment), system.solve(wanted.flatten(1)), system.root()
    whitening = torch.cat([root, -system.response @ root])
    level_leverage = 1 / (levels.diagonal + evidence.sieve.level_penalty)

    def noise(chunk: _Chunk) -> tuple[Tensor, ...]:
        weights = (chunk.combined(balance) * chunk.weight).unflatten(0, wanted.shape[1:])
        # A row pulls the fit towards itself, which hides part of its noise.
        leverage = chunk.combined(whitening).square().sum(0) + level_leverage[chunk.slots].sum(0)
        shown = (1 - leverage * chunk.weight / chunk.copies).clamp(min=0.05).sqrt()
        residual = (chunk.residual - chunk.combined(error)) / shown
        sampling = (chunk.predicted[:, :, None] - plain[..., None]) * chunk.shares
        influence = (sampling + weights[:, None] * residual[:, None]).flatten(0, 2) / chunk.copies.sqrt()
        flat = weights.flatten(0, 1) / chunk.copies.sqrt()
        return influence @ influence.T, flat @ flat.T, (weights**4 / chunk.copies**3).sum(-1)

    def products(rows: Tensor) -> Tensor:
        return (rows.T @ rows).reshape(2 * wanted.shape[1:])

    covariance, overlaps, fourths = add_up(map(noise, evidence))
    squares = overlaps.diagonal().view_as(fourths)
    unbalanced = penalty[:, None] * balance
    in_sieve = (penalty.sqrt()[:, None] * balance).index_fill(0, torch.arange(own.start, own.stop).to(root.device), 0)
    doubt = torch.einsum("sgth,mn->smgtnh", products(in_sieve), spread)
    # The part of the model's own uncertainty that the weighted residuals do not already carry.
    goal = wanted.flatten(1)[own]
    doubt[:, 0, :, :, 0] += products(goal) - products(goal - unbalanced[own])
    # Where an arm shows few events or none, its residuals hide the chance of more.
    least = _UNSEEN_EVENTS * getattr(evidence.measure, "step", 0.0) ** 2 * fourths / squares
    found = (covariance.view_as(doubt) + doubt)[:, 0, :, :, 0].reshape(overlaps.shape).diagonal().view_as(least)
    lacking = ((least - found).clamp(min=0) / squares).nan_to_num(0).sqrt().flatten()
    doubt[:, 0, :, :, 0] += (overlaps * lacking * lacking[:, None]).reshape(2 * wanted.shape[1:])
    mean = plain + torch.einsum("fsg,fm->smg", wanted, error)
    # Satterthwaite's degrees of freedom: few where a few rows hold most of the weight.
    dof = (squares.square() / fourths).nan_to_num(torch.inf).amin(0).clamp(min=3)
    return Averages(mean.flatten(0, 1), covariance + doubt.reshape(covariance.shape), dof)


def narrowed(pilot: Evidence) -> Simulation:
    """Keep the few mixtures of the model's directions that move the averages or that make up the weights."""
    gram, levels, _, spread, count, wanted, _ = pilot.sums()
    own, _, system = _ridge(pilot, gram, levels, spread / count)
    goal = wanted.flatten(1)
    mixtures = torch.cat([goal, system.solve(goal)], 1)[own]
    return replace(pilot.simulation, uncertainty=pilot.simulation.uncertainty.along(mixtures))


def _ridge(evidence: Evidence, gram: Tensor, levels: LevelGram, spread: Tensor) -> tuple[slice, Tensor, Curvature]:
    """Return the place of the model's own directions among the features, the penalties, and the penalised matrix."""
    count, by_level = gram.shape[1], evidence.sieve.level_penalty
    own = slice(count - len(evidence.simulation.uncertainty), count)
    penalty = torch.ones_like(gram[0])
    penalty[own] = spread[0, 0].clamp(min=1e-200) / _SLACK**2
    system = Curvature.bordered(gram[:count] + penalty.diag(), gram[count:], levels, by_level)
    return own, torch.cat([penalty, by_level]), system
