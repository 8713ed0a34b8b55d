"""Average effects that the graph identifies by a formula other than adjustment, such as the front door."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import pandas as pd
import torch
from torch import Tensor

from pyro_causalnf.errors import listing
from pyro_causalnf.estimators.effects.averages import Averages, pooled
from pyro_causalnf.estimators.effects.population import MAX_GROUPS, Population
from pyro_causalnf.estimators.effects.query import Query, check_size, check_variation, read_scenarios
from pyro_causalnf.estimators.effects.route import Route
from pyro_causalnf.estimators.effects.selection import grouping_nodes
from pyro_causalnf.estimators.effects.simulation import Simulation
from pyro_causalnf.estimators.effects.worlds import Measure, expected_measures
from pyro_causalnf.graph import Estimand, UnidentifiedError
from pyro_causalnf.graph.condensation import reachable
from pyro_causalnf.graph.estimand import Variable, factors
from pyro_causalnf.inference.formula import CHUNK_PARTICLES, Sampler, enough_draws, resampled, supplied_by_rows
from pyro_causalnf.interventions import Intervention
from pyro_causalnf.observations import chunks
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.tables import Do, Table, TableModel
from pyro_causalnf.tables.evidence import formula_for
from pyro_causalnf.tables.interventions import at_rows

__all__ = ["identified_query"]

# Particles for one scenario's mean and for all together. Their error is part of the interval.
_PARTICLES, _ALL_PARTICLES = 2**20, 2**22
# The same for each derivative, which needs only two digits. One that moves a discrete value needs more.
_SLOPE_PARTICLES, _ROUGH_FACTOR = 2**12, 8
_LEAST_DRAWS, _LEAST_ROWS = 8, 32


def identified_query(
    model: TableModel,
    table: Table,
    outcome: Hashable,
    scenarios: Sequence[Do | None],
    population: Population,
    selected: bool | None,
) -> Query:
    """Read a query that needs only each scenario's own distribution, by adjustment if that works."""
    try:
        return Query.read(model, table, outcome, scenarios, population, selected)
    except UnidentifiedError:
        settings, node = [model.encode_do(do, table) for do in scenarios], model.schema.node(outcome)
    estimands = [formula_for(model, do, [node]) for do in settings]
    targets = [name for name in model.nodes if any(name in do for do in settings)]
    causes = model.graph.declared.possible_causes()
    affected = reachable(causes, {node, *(child for target in targets for child in causes.succ[target])})
    encoded, baseline = (
        read_scenarios(model, table, scenarios, population),
        [n for n in model.nodes if n not in affected],
    )
    given = _picking_nodes(model, baseline, population, selected)
    for setting in (setting for do in settings for setting in at_rows(do, population.position).values()):
        given |= _policy_nodes(model, baseline, population, setting)
    if given:
        estimands = [formula_for(model, do, [node], given) for do in settings]
    supplied = [supplied_by_rows(estimand, [*map(str, affected)]) for estimand in estimands]
    used = {
        factor.variable.node
        for estimand, known in zip(estimands, supplied, strict=True)
        for factor in factors(estimand.steps)
        if factor.role in ("drawn", "scored") and factor.variable not in known
    }
    read = {*given, *(variable.node for known in supplied for variable in known)}
    moving, below, held = (tuple(n for n in model.nodes if n in nodes) for nodes in (used - {node}, affected, read))
    route = Route(node, tuple(targets), (*moving, node), below, held, held, is_sequential=False)
    check_variation(model, route)
    query = FormulaQuery(model, population, route, encoded, False, estimands, supplied)
    query.warn_if_unsupported()
    return query


def _picking_nodes(model: TableModel, baseline: list[str], population: Population, selected: bool | None) -> set[str]:
    """Return the nodes by which the rows were picked. Under hidden causes, that decides what is identified."""
    nodes = grouping_nodes(model, baseline, population) if population.is_fitted and not selected else None
    if nodes is None and selected is not False:
        raise UnidentifiedError(
            "Under these hidden causes, effects are not identified for single rows, or for rows picked by an outcome "
            f"or a mediator. Pass the whole fitted table, and let among or by depend on {listing(baseline)} only. If "
            "your rows were picked by nothing else, say so with selected_on_outcome=False."
        )
    return set(baseline if nodes is None else nodes)


def _policy_nodes(model: TableModel, baseline: list[str], population: Population, setting: Intervention) -> set[str]:
    """Return the nodes on which a value per row may depend. The rows that share a value form a group."""
    if not isinstance(setting, Tensor) or not setting.dim():
        return set()
    values, group = setting.unique(return_inverse=True)
    groups = replace(population, group=group, labels=pd.RangeIndex(len(values)))
    nodes = grouping_nodes(model, baseline, groups) if len(values) <= MAX_GROUPS else None
    return set(baseline if nodes is None else nodes)


@dataclass(frozen=True)
class FormulaQuery(Query):
    """A query with a formula for each scenario. `route.responding` lists the mechanisms that the formulas use.

    Attributes:
        supplied: For each formula, the variables that take the rows' values.
    """

    estimands: Sequence[Estimand]
    supplied: Sequence[set[Variable]]

    @property
    def remark(self) -> str:
        return "".join(dict.fromkeys(f"\n{estimand}" for estimand in self.estimands if estimand.targets))

    def means(self, measure: Measure, robust: bool, is_rough: bool = False) -> Averages:
        count = len(self.scenarios) * len(measure(self.population.weight[:1])) * self.population.num_groups
        check_size(count, "Use fewer groups.")
        self._require_no_wild()
        simulation = self.simulation(abduct=False, uncorrected=self.route.responding)
        is_rough |= any(self.model.mechanism(node).domain.discrete for node in self.route.responding[:-1])
        is_rough |= self.model.mechanism(self.route.outcome).domain.kind == "integer"
        averages = pooled([self._averages(rows, measure) for rows in self.imputations(self.route.read)], False)
        slopes = self._slopes(simulation, measure, _SLOPE_PARTICLES * (_ROUGH_FACTOR if is_rough else 1))
        dof = averages.dof.clamp(max=max(self.model.setup.rows - len(simulation.uncertainty), 3))
        return Averages(averages.mean, averages.covariance + slopes.T @ slopes, dof)

    def outcome_draws(self, count: int) -> Iterator[Tensor]:
        rows, draws = self.filled.chosen(count), self._draws_needed[0]
        rows = rows.repeat(max(count // len(rows), 1))
        parts = (self._samplers(self.model, self.filled, part, draws) for part in self._split(rows, draws))
        drawn = [[resampled(s.particles(), [Variable(self.route.outcome)])[0] for s in part] for part in parts]
        return map(torch.cat, zip(*drawn, strict=True))

    def _obstacle(self, mediators: Sequence[str]) -> str:
        return "no adjustment identifies this effect"

    @cached_property
    def _draws_needed(self) -> tuple[int, Callable[[int], int]]:
        return enough_draws(partial(self._samplers, self.model, self.filled, self.filled.chosen(_LEAST_ROWS)))

    def _samplers(self, model: StructuralModel, population: Population, rows: Tensor, draws: int) -> list[Sampler]:
        values, noise = population.data[rows].values, dict[object, Tensor]()
        return [
            Sampler(model, estimand, at_rows(do, rows), values, supplied, (draws, len(rows)), noise)
            for estimand, do, supplied in zip(self.estimands, self.scenarios, self.supplied, strict=True)
        ]

    def _split(self, rows: Tensor, draws: int) -> Iterator[Tensor]:
        return (rows[part] for part in chunks(len(rows), max(CHUNK_PARTICLES // self._draws_needed[1](draws), 1)))

    def _plan(self, population: Population, particles: int, least: int) -> tuple[Tensor, Tensor, int]:
        """Spread particles over rows. Returns the rows, their (groups, rows) shares, and the draws for each."""
        cost = self._draws_needed[1]
        rows, some = population.thinned(max(particles // (cost(least) * population.num_groups), _LEAST_ROWS))
        rows, some = rows[some.group >= 0], some[some.group >= 0]
        while cost(2 * least) * len(rows) <= particles:
            least *= 2
        return rows, some.members() * some.weight / some.totals()[:, None], least

    def _read(self, samplers: Sequence[Sampler], measure: Measure) -> Tensor:
        """Return each row's expected measures in each scenario."""
        outcome, found = Variable(self.route.outcome), []
        for sampler in samplers:
            particles = sampler.particles(undrawn=outcome)
            if particles.pending is None:
                measures = measure(torch.atleast_2d(particles.values[outcome]))
            else:
                measures = expected_measures(particles.pending, measure, partial(sampler.draw, outcome))
            found.append((measures * particles.weights).sum(1))
        return torch.cat(found)

    def _averages(self, population: Population, measure: Measure) -> Averages:
        """Average over rows, with the error of sampling them and their particles."""
        particles = min(_PARTICLES, _ALL_PARTICLES // len(self.scenarios))
        rows, shares, draws = self._plan(population, particles, max(self._draws_needed[0], _LEAST_DRAWS))
        parts = (self._samplers(self.model, population, part, draws) for part in self._split(rows, draws))
        values = torch.cat([self._read(samplers, measure) for samplers in parts], 1)
        mean, is_thinned = values @ shares.T, len(rows) < len(population.chosen())
        pull = 1.0 if is_thinned else population.copies[rows].rsqrt()
        influence = ((values[:, None] - mean[..., None]) * shares * pull).flatten(0, 1)
        return Averages(mean, influence @ influence.T, torch.full_like(mean[0], torch.inf))

    def _slopes(self, simulation: Simulation, measure: Measure, particles: int) -> Tensor:
        """Return the averages' independent errors from the mechanisms' uncertainty, a row each."""
        needed = self._draws_needed[0]
        rows, shares, draws = self._plan(self.filled, particles, needed if needed == 1 else needed // 2)
        parts = [self._samplers(simulation.model, self.filled, part, draws) for part in self._split(rows, draws)]

        def read() -> Tensor:
            return (torch.cat([self._read(samplers, measure) for samplers in parts], 1) @ shares.T).flatten()

        return torch.stack([0 * read(), *simulation.uncertainty.deviations(read)])
