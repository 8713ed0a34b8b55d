"""What every query shares: read its arguments, fill gaps, choose the method, and warn."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

import torch
from torch import Tensor

from pyro_causalnf.errors import unknown
from pyro_causalnf.estimators.effects.averages import Averages, Draws, model_averages, pooled
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.robust import Evidence, narrowed, robust_averages
from pyro_causalnf.estimators.effects.route import Route, Scenario
from pyro_causalnf.estimators.effects.selection import is_selected_on_noise
from pyro_causalnf.estimators.effects.sieve import Sieve
from pyro_causalnf.estimators.effects.simulation import Simulation
from pyro_causalnf.estimators.effects.worlds import Causes, Measure, Reading, each_scenario, in_each
from pyro_causalnf.inference import complete
from pyro_causalnf.mechanisms.written import WrittenMechanism
from pyro_causalnf.tables import Do, Table, TableModel
from pyro_causalnf.tables.interventions import at_rows, keeping_noise
from pyro_causalnf.tables.support import CHECKED_ROWS

__all__ = ["Method", "Query"]

Method = Literal["auto", "robust", "model"]

MAX_AVERAGES = 2500
_IMPUTATIONS = 12
_TELLING_SHARE = 0.3
_PILOT_ROWS = 8192


@dataclass(frozen=True)
class Query:
    """Scenarios to compare on a population. Its methods draw from torch's global generator.

    Attributes:
        abduct: Whether to give each row its own noise. By default it is, where the rows were evidently picked by it.
    """

    model: TableModel
    population: Population
    route: Route
    scenarios: Sequence[Scenario]
    abduct: bool | None = None

    @classmethod
    def read(
        cls, model: TableModel, table: Table, outcome: Hashable, scenarios: Sequence[Do | None], population: Population
    ) -> "Query":
        """Encode and check the scenarios, and warn if they leave the data."""
        encoded = [keeping_noise(model.schema, model.encode_do(do, table)) for do in scenarios]
        if not any(encoded):
            raise ValueError("do must set at least one node, like {'t': 1}.")
        query = cls(model, population, Route.of(model, model.schema.node(outcome), encoded), encoded)
        query._warn_if_unsupported()
        return query

    @cached_property
    def filled(self) -> Population:
        """The population with its gaps drawn once."""
        return replace(self.population, data=complete(self.model, self.population.data))

    @cached_property
    def is_abducted(self) -> bool:
        return is_selected_on_noise(self.model, self.route, self.filled) if self.abduct is None else self.abduct

    def imputations(self, nodes: Sequence[str]) -> Iterator[Population]:
        """Yield the population with its gaps drawn: several times, if one of `nodes` has any."""
        yield self.filled
        if self.population.data.missing().keys() & set(nodes):
            for _ in range(_IMPUTATIONS - 1):
                yield replace(self.population, data=complete(self.model, self.population.data))

    def is_robust(self, method: Method, mediators: Sequence[str] = ()) -> bool:
        """Whether to correct the model by the rows' residuals. Raises if that is asked for and cannot be done."""
        if method not in get_args(Method):
            raise ValueError(unknown("method", method, get_args(Method)))
        if method == "model" or (method == "auto" and not self._is_telling()):
            return False
        if (obstacle := self._obstacle(mediators)) and method == "robust":
            raise ValueError(f"The doubly robust method does not apply, because {obstacle}. Use method='model'.")
        return not obstacle

    def means(self, measure: Measure, robust: bool, is_rough: bool = False) -> Averages:
        """Estimate the measures of the outcome. The quantities are ordered by scenario, then by measure."""
        count = len(self.scenarios) * len(measure(self.population.weight[:1])) * self.population.num_groups
        if count > MAX_AVERAGES:
            raise ValueError(f"This query needs {count} averages, and the limit is {MAX_AVERAGES}. Use fewer groups.")
        if not robust:
            return self.from_model(in_each(each_scenario, measure), is_rough)
        sieve = Sieve(self.model, self.route, self.filled)
        return self._corrected(Simulation.of(self.model, self.route), sieve, each_scenario, measure)

    def mixed_means(self, compared: Causes, measure: Measure, robust: bool) -> Averages:
        """The same for worlds that mix the scenarios, where only residuals given the mediators can correct it."""
        if not robust:
            return self.from_model(in_each(compared, measure))
        step, between = self.route.last_step(self.model), self.route.responding[:-1]
        sieve = Sieve(self.model, step, self.filled, [node for node in between if node in step.held])
        return self._corrected(self.simulation(between), sieve, compared, measure)

    def from_model(self, reading: Reading, is_rough: bool = False) -> Averages:
        """Average any reading of the worlds, relying on the model alone."""
        chosen = self.population.chosen()
        simulation, draws = self.simulation(), self.draws(len(chosen), is_rough)
        scenarios = [at_rows(do, chosen) for do in self.scenarios]
        imputed = [model_averages(simulation, rows[chosen], scenarios, reading, draws) for rows in self.needed_rows()]
        dof = max(self.model.setup.rows - simulation.num_directions, 3)
        averages = pooled(imputed, is_fitted=False)
        return replace(averages, dof=averages.dof.clamp(max=dof))

    def needed_rows(self) -> Iterator[Population]:
        """Yield imputations of the cells that the model's own answer reads."""
        if not self.is_abducted:
            return self.imputations(self.route.read)
        return self.imputations([*self.route.held, *self.route.treatments, *self.route.responding[:-1]])

    def simulation(self, nodes: Sequence[str] | None = None) -> Simulation:
        """Prepare to rely on the model alone at `nodes`, or at all. Posteriors that counted imputed cells widen."""
        gaps = self.population.data.missing() if self.population.is_fitted else {}
        doubt = dict.fromkeys(self.route.responding if nodes is None else nodes, 1.0)
        for node in doubt:
            if masks := [gaps[name] for name in (node, *self.model.mechanism(node).parents) if name in gaps]:
                counted = ~self.filled.data.excluded.get(node, torch.zeros_like(masks[0]))
                # Each imputed cell is taken to halve its row's information.
                information = 0.5 ** torch.stack(masks).sum(0)[counted].double()
                doubt[node] = float(information.mean()) ** -0.5
        return Simulation.doubting(self.model, self.route, self.is_abducted, doubt)

    def draws(self, rows: int, is_rough: bool = False) -> Draws:
        *mediators, outcome = (self.model.mechanism(node).domain for node in self.route.responding)
        is_rough |= any(domain.discrete for domain in mediators)
        is_rough |= outcome.kind == "integer" or (outcome.discrete and self.is_abducted)
        return Draws.for_rows(rows, is_rough)

    def _corrected(self, simulation: Simulation, sieve: Sieve, compared: Causes, measure: Measure) -> Averages:
        draws = self.draws(len(self.population))
        # Each direction costs a pass over all rows, so a part of them picks the few that matter. It cannot for a
        # rough reading, which is one that takes several draws.
        if len(self.population) > 2 * _PILOT_ROWS and draws.derivative == 1:
            rows, pilot = self.filled.thinned(_PILOT_ROWS)
            is_few = 4 * len(self.scenarios) * pilot.num_groups < simulation.num_directions
            if is_few and 2 * len(pilot) < len(self.population):
                scenarios = [at_rows(do, rows) for do in self.scenarios]
                simulation = narrowed(Evidence(simulation, sieve, pilot, scenarios, compared, measure, draws))
        imputed = self.imputations([*self.route.held, *self.route.treatments, *sieve.mediators])
        evidence = (Evidence(simulation, sieve, rows, self.scenarios, compared, measure, draws) for rows in imputed)
        return pooled(list(map(robust_averages, evidence)), is_fitted=True)

    def _is_telling(self) -> bool:
        """Whether the rows' residuals say about as much as the model does: they are its own, or many and varied."""
        rows = self.filled.whole()
        unseen = rows.data.excluded.get(self.route.outcome, torch.tensor(0)).sum()
        is_large = len(rows) - unseen >= _TELLING_SHARE * self.model.setup.rows
        is_varied = all(map(rows.varies, self.route.treatments))
        return rows.is_documented and (rows.is_fitted or bool(is_large and is_varied))

    def _obstacle(self, mediators: Sequence[str]) -> str:
        route = self.route
        if route.is_sequential:
            return "a treatment depends on a node that responds to another"
        if any(isinstance(self.model.mechanism(node), WrittenMechanism) for node in route.responding):
            return "a hand-written mechanism lies between the treatment and the outcome"
        values, needed = self.population.data.values, (*route.held, *route.treatments, *mediators, route.outcome)
        if unseen := [node for node in needed if values[node].isnan().all()]:
            return f"the table has no values of {unseen[0]!r}"
        return "the rows were picked by their outcome or a mediator" if self.is_abducted else ""

    def _warn_if_unsupported(self) -> None:
        chosen = self.population.chosen(CHECKED_ROWS)
        factual: dict[str, Tensor] = dict(self.filled.data[chosen].values)
        worlds = [self.model.propagate(factual, at_rows(do, chosen)) for do in self.scenarios]
        targets = list(dict.fromkeys(node for do in self.scenarios for node in do))
        if len(worlds) > 2:
            worlds = [{node: torch.cat([world[node] for world in worlds]) for node in factual}]
            factual = {node: column.repeat(len(self.scenarios)) for node, column in factual.items()}
        for world in worlds:
            self.model.warn_if_unsupported(world, targets, factual)
