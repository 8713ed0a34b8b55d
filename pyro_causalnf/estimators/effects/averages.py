"""Averages over groups of rows, with their covariance, from the model alone."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.route import Scenario
from pyro_causalnf.estimators.effects.simulation import Simulation
from pyro_causalnf.estimators.effects.worlds import Reading
from pyro_causalnf.observations import chunks
from pyro_causalnf.tables.interventions import at_rows

__all__ = ["CHUNK_ROWS", "Averages", "Draws", "add_up", "model_averages", "pooled", "row_by_row"]

CHUNK_ROWS = 4096
_MOST_MISSING_INFORMATION = 0.8


@dataclass(frozen=True)
class Averages:
    """Estimates that are jointly normal.

    Attributes:
        mean: A (quantities, groups) matrix.
        covariance: Of `mean`, flattened.
        dof: For each group, the degrees of freedom behind its variances.
    """

    mean: Tensor
    covariance: Tensor
    dof: Tensor

    def deviations(self) -> Tensor:
        """Return independent deviations of shape (count, quantities, groups), whose squares add to the covariance."""
        unit = _units(self.covariance)
        variances, axes = torch.linalg.eigh(self.covariance / unit / unit[:, None])
        return ((axes * variances.clamp(min=0).sqrt()).T * unit).reshape(-1, *self.mean.shape)

    def covering(self, rival: Tensor) -> "Averages":
        """Count the distance to a rival estimate of the means as a further error of each group."""
        bias = rival - self.mean
        same_group = torch.eye(bias.shape[1]).to(bias)
        squared = torch.einsum("ag,bh,gh->agbh", bias, bias, same_group).reshape(self.covariance.shape)
        return replace(self, covariance=self.covariance + squared)


@dataclass(frozen=True)
class Draws:
    """How many values of the noise each row gets: for the estimate, and for each of its derivatives."""

    estimate: int
    derivative: int

    @classmethod
    def for_rows(cls, rows: int, is_rough: bool) -> "Draws":
        """Keep Monte Carlo error far below sampling error. A rough reading jumps as the weights move."""
        if is_rough:
            return cls(min(max(2**18 // rows, 64), 2**14), min(max(2**14 // rows, 4), 2**12))
        return cls(min(max(2**16 // rows, 48), 2**12), min(max(2**12 // rows, 1), 2**8))

    @classmethod
    def for_each_row(cls, rows: int) -> "Draws":
        """The same where rows are not averaged."""
        return cls(min(max(2**21 // rows, 128), 2**12), min(max(2**18 // rows, 32), 2**12))


def row_by_row(
    simulation: Simulation, population: Population, scenarios: Sequence[Scenario], reading: Reading, draws: Draws
) -> Iterator[tuple[slice, Tensor, Iterator[Tensor]]]:
    """For each chunk of rows, yield its place, its reading, and the reading's change along each direction."""
    for rows in chunks(len(population), CHUNK_ROWS):
        data, here = population.data[rows], [at_rows(do, rows) for do in scenarios]
        values = reading(simulation.worlds(data, here, draws.estimate))
        yield rows, values, simulation.changes(simulation.worlds(data, here, draws.derivative), reading)


def model_averages(
    simulation: Simulation, population: Population, scenarios: Sequence[Scenario], reading: Reading, draws: Draws
) -> Averages:
    """Average a reading. The covariance adds the sampling of rows to the Laplace posterior of the weights."""
    totals, pull = population.totals(), population.copies.rsqrt()

    def shares(rows: slice) -> Tensor:
        return population[rows].members() * population.weight[rows] / totals[:, None]

    readings, sums = [], []
    for rows, values, changes in row_by_row(simulation, population, scenarios, reading, draws):
        readings.append((rows, values))
        columns = shares(rows).T
        sums.append([torch.stack([values @ columns, *(change @ columns for change in changes)])])
    (total,) = add_up(sums)
    mean, slopes = total[0], total[1:].flatten(1)
    covariance = slopes.T @ slopes
    for rows, values in readings:
        influence = ((values[:, None] - mean[..., None]) * shares(rows) * pull[rows]).flatten(0, 1)
        covariance += influence @ influence.T
    return Averages(mean, covariance, torch.full_like(totals, math.inf))


def add_up(parts: Iterable[Sequence[Tensor]]) -> Sequence[Tensor]:
    """Add up lists of tensors, place by place."""
    return reduce(lambda total, part: [a + b for a, b in zip(total, part, strict=True)], parts)


def pooled(imputed: Sequence[Averages], is_fitted: bool) -> Averages:
    """Combine the averages from several imputations of the missing cells, by Rubin's rules.

    On the fitted rows the model has learnt from the same cells. The variance is then that for complete rows, divided
    by the share of the information that was observed.
    """
    if len(imputed) == 1:
        return imputed[0]
    means = torch.stack([averages.mean for averages in imputed])
    within = torch.stack([averages.covariance for averages in imputed]).mean(0)
    between = means.flatten(1).T.cov().reshape(within.shape)
    covariance = within + between / len(imputed)
    if is_fitted:
        root = Averages(means[0], within, imputed[0].dof).deviations().flatten(1)
        unit = _units(within)
        whitening = torch.linalg.pinv(root / unit, rtol=1e-6) / unit[:, None]
        missing, axes = torch.linalg.eigh(whitening.T @ between @ whitening)
        missing = missing.clamp(0, _MOST_MISSING_INFORMATION)
        lost = (axes * (missing / (1 - missing)).sqrt()).T @ root
        covariance = covariance + lost.T @ lost
    return Averages(means.mean(0), covariance, imputed[0].dof)


def _units(covariance: Tensor) -> Tensor:
    """Return standard deviations to divide by, since dollars beside probabilities would round the latter away."""
    return covariance.diagonal().abs().sqrt().clamp(min=1e-100)
