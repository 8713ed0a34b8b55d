"""What every effect query shares: read its arguments, impute missing cells, choose the method, and warn."""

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
from pyro_causalnf.estimators.effects.selection import is_evidently_selected, known_selection
from pyro_causalnf.estimators.effects.sieve import Sieve
from pyro_causalnf.estimators.effects.simulation import Simulation
from pyro_causalnf.estimators.effects.worlds import Causes, Measure, Reading, each_scenario, in_each
from pyro_causalnf.inference import complete
from pyro_causalnf.tables import Do, Table, TableModel
from pyro_causalnf.tables.interventions import at_rows, keeping_noise
from pyro_causalnf.tables.posteriors import form_steps, private_copy, weight_steps
from pyro_causalnf.tables.setup import observed_information
from pyro_causalnf.tables.support import CHECKED_ROWS
from pyro_causalnf.uncertainty import Laplace
from pyro_causalnf.uncertainty.overlooked import add_overlooked_terms

__all__ = ["Method", "Query", "check_size", "check_variation", "read_scenarios"]

Method = Literal["auto", "robust", "model"]

_MAX_AVERAGES = 2500
_IMPUTATIONS = 12
# The residuals of a smaller table than this share of the fitted one would add more noise than they remove bias.
_LEAST_SHARE_TO_CORRECT = 0.3
# The correction widens a posterior to undo its shrinkage. A network's is wide already, so it is narrowed first.
_LOCAL_SHARE = 1 / 3
_PILOT_ROWS = 8192
_TYPICAL_ROWS = 8000


def check_size(averages: int, advice: str) -> None:
    """Refuse a query whose covariance matrix would be too large."""
    if averages > _MAX_AVERAGES:
        raise ValueError(f"This query needs {averages:,} averages, and the limit is {_MAX_AVERAGES:,}. {advice}")


def read_scenarios(
    model: TableModel, table: Table, scenarios: Sequence[Do | None], population: Population
) -> list[Scenario]:
    """Encode interventions on a table, in the order of the population's rows."""
    return [keeping_noise(model.schema, at_rows(model.encode_do(do, table), population.position)) for do in scenarios]


@dataclass(frozen=True)
class Query:
    """Scenarios to compare on a population. Call its methods inside a `seeded` block.

    Attributes:
        selected: Whether the rows were picked by their outcome or a mediator, or None if that is not known.
    """

    model: TableModel
    population: Population
    route: Route
    scenarios: Sequence[Scenario]
    selected: bool | None

    @classmethod
    def read(
        cls,
        model: TableModel,
        table: Table,
        outcome: Hashable,
        scenarios: Sequence[Do | None],
        population: Population,
        selected: bool | None = None,
    ) -> "Query":
        """Encode and check the scenarios, and warn if they leave the data."""
        if selected not in (None, True, False):
            raise TypeError(f"selected_on_outcome must be True, False or None, not {selected!r:.60}.")
        encoded = read_scenarios(model, table, scenarios, population)
        if not any(encoded):
            raise ValueError("do must set at least one node, like {'t': 1}.")
        route = Route.of(model, model.schema.node(outcome), encoded)
        check_variation(model, route)
        chosen = population.chosen()
        if all(population.data.values[node][chosen].isnan().all() for node in route.affected):
            selected = False
        elif selected is None:
            selected = known_selection(model, route, population)
        query = cls(model, population, route, encoded, selected)
        query.warn_if_unsupported()
        return query

    @cached_property
    def filled(self) -> Population:
        """The population with its missing cells drawn once."""
        return replace(self.population, data=complete(self.model, self.population.data))

    @cached_property
    def is_selected(self) -> bool:
        """Whether the rows are known, or shown by the data, to be picked by their outcome or a mediator."""
        return is_evidently_selected(self.model, self.route, self.filled) if self.selected is None else self.selected

    @property
    def is_abducted(self) -> bool:
        """Whether the model's own answer keeps each row's noise, which is right however the rows were picked."""
        return self.selected is not False

    @property
    def remark(self) -> str:
        """What a print-out adds to the method's name."""
        return ""

    def outcome_draws(self, count: int) -> Iterator[Tensor]:
        """Draw the outcome in each scenario, for at most `count` of the rows."""
        chosen, outcome = self.filled.chosen(count), self.route.outcome
        scenarios = [at_rows(do, chosen) for do in self.scenarios]
        simulation = Simulation(self.model, self.route, self.is_abducted)
        worlds = simulation.worlds(self.filled.data[chosen], scenarios, 16 * count // len(chosen))
        return (worlds.value(outcome, worlds.causes(do)) for do in worlds.scenarios)

    def imputations(self, nodes: Sequence[str]) -> Iterator[Population]:
        """Yield the population with its missing cells drawn: several times, if one of `nodes` has any."""
        yield self.filled
        if self.population.data.missing().keys() & set(nodes):
            for _ in range(_IMPUTATIONS - 1):
                yield replace(self.population, data=complete(self.model, self.population.data))

    def is_robust(self, method: Method, mediators: Sequence[str] = ()) -> bool:
        """Whether to correct the model by the rows' residuals. Raises if that is asked for and cannot be done."""
        if method not in get_args(Method):
            raise ValueError(unknown("method", method, get_args(Method)))
        if method == "model" or (method == "auto" and not self._is_worth_correcting()):
            return False
        if (obstacle := self._obstacle(mediators)) and method == "robust":
            raise ValueError(f"The doubly robust method does not apply, because {obstacle}. Use method='model'.")
        return not obstacle

    def means(self, measure: Measure, robust: bool, is_rough: bool = False) -> Averages:
        """Estimate the measures of the outcome. The quantities are ordered by scenario, then by measure."""
        count = len(self.scenarios) * len(measure(self.population.weight[:1])) * self.population.num_groups
        check_size(count, "Use fewer groups.")
        self._require_no_wild()
        if not robust:
            return self.from_model(in_each(each_scenario, measure), is_rough)
        sieve = Sieve(self.model, self.route, self.filled)
        return self._corrected(self.simulation(abduct=False), sieve, each_scenario, measure)

    def mixed_means(self, compared: Causes, measure: Measure, robust: bool) -> Averages:
        """The same for worlds that mix the scenarios, where only residuals given the mediators can correct it."""
        self._require_no_wild()
        if not robust:
            return self.from_model(in_each(compared, measure))
        step, between = self.route.last_step(self.model), self.route.responding[:-1]
        sieve = Sieve(self.model, step, self.filled, [node for node in between if node in step.held])
        return self._corrected(self.simulation(abduct=False, uncorrected=between), sieve, compared, measure)

    def from_model(self, reading: Reading, is_rough: bool = False, simulation: Simulation | None = None) -> Averages:
        """Average any reading of the worlds, relying on the model alone."""
        chosen = self.population.chosen()
        simulation = simulation or self.simulation(self.is_abducted, self.route.responding)
        scenarios, draws = (
            [at_rows(do, chosen) for do in self.scenarios],
            self._draws(simulation, len(chosen), is_rough),
        )
        averages = pooled(
            [model_averages(simulation, rows[chosen], scenarios, reading, draws) for rows in self.needed_rows()],
            is_fitted=False,
        )
        return replace(
            averages, dof=averages.dof.clamp(max=max(self.model.setup.rows - len(simulation.uncertainty), 3))
        )

    def needed_rows(self) -> Iterator[Population]:
        """Yield imputations of the cells that the model's own answer reads."""
        if not self.is_abducted:
            return self.imputations(self.route.read)
        return self.imputations([*self.route.held, *self.route.treatments, *self._latent_responses()])

    def simulation(self, abduct: bool, uncorrected: Sequence[str] = ()) -> Simulation:
        """Prepare to move the responding mechanisms. Where no residuals correct one, its form is in doubt too."""
        model, route, population = private_copy(self.model, self.route.responding), self.route, self.population
        if population.is_fitted and not model.setup.fingerprint:
            # Files of format 1 do not record it.
            model.setup = replace(model.setup, information=observed_information(model.graph, population.data))
        blocks = [
            steps * (_LOCAL_SHARE if steps.is_local and node not in uncorrected else 1.0)
            for node in route.responding
            for steps in weight_steps(model, node, population.data, population.is_fitted)
        ]
        moved = (*route.treatments, *route.responding)
        if uncorrected := [node for node in uncorrected if model.mechanism(node).is_pure]:
            inputs = [parent for node in uncorrected for parent in model.mechanism(node).parents]
            typical = model.simulate(_TYPICAL_ROWS, outputs=(*route.held, *moved, *inputs))
            for node in uncorrected:
                blocks += form_steps(model, node, population.data, population.is_fitted)
                widening = model.setup.information.get(node, 1.0) ** -0.5
                blocks += [steps * widening for steps in add_overlooked_terms(model.mechanism(node), moved, typical)]
        return Simulation(model, route, abduct, Laplace(blocks))

    def _require_no_wild(self) -> None:
        route, data = self.route, self.population.data
        self.model.schema.require_no_wild(data.values, (*route.held, *route.treatments, *route.responding), data.counts)

    def _latent_responses(self) -> tuple[str, ...]:
        """List the responding nodes whose imputed values count. A missing outcome's only does if it has descendants."""
        route = self.route
        return route.responding if self.model.graph.children(route.outcome) else route.responding[:-1]

    def _draws(self, simulation: Simulation, rows: int, is_rough: bool = False) -> Draws:
        *mediators, outcome = (self.model.mechanism(node).domain for node in self.route.responding)
        is_rough |= any(domain.discrete for domain in mediators)
        is_rough |= outcome.kind == "integer" or (outcome.discrete and simulation.abduct)
        return Draws.for_rows(rows, is_rough)

    def _corrected(self, simulation: Simulation, sieve: Sieve, compared: Causes, measure: Measure) -> Averages:
        draws = self._draws(simulation, len(self.population))
        # Each direction costs a pass over all rows, so a part of them picks the few that matter. It cannot for a
        # rough reading, which is one that takes several draws.
        if len(self.population) > 2 * _PILOT_ROWS and draws.derivative == 1:
            rows, pilot = self.filled.thinned(_PILOT_ROWS)
            is_few = 4 * len(self.scenarios) * pilot.num_groups < len(simulation.uncertainty)
            if is_few and 2 * len(pilot) < len(self.population):
                scenarios = [at_rows(do, rows) for do in self.scenarios]
                simulation = narrowed(Evidence(simulation, sieve, pilot, scenarios, compared, measure, draws))
        imputed = self.imputations([*self.route.held, *self.route.treatments, *sieve.mediators])
        evidence = (Evidence(simulation, sieve, rows, self.scenarios, compared, measure, draws) for rows in imputed)
        averages = pooled(list(map(robust_averages, evidence)), is_fitted=True)
        if self.selected is not None:
            return averages
        # The rows may have been picked by their outcome after all, so the interval also covers the answer in that case.
        own_noise = Simulation(self.model, self.route, abduct=True)
        return averages.covering(self.from_model(in_each(compared, measure), simulation=own_noise).mean)

    def _is_worth_correcting(self) -> bool:
        """Whether the rows' residuals say about as much as the model does: they are its own, or many and varied."""
        rows = self.filled.whole()
        unseen = rows.data.excluded.get(self.route.outcome, torch.tensor(False))
        is_large = (rows.copies * ~unseen).sum() >= _LEAST_SHARE_TO_CORRECT * self.model.setup.rows
        is_varied = all(map(rows.varies, self.route.treatments))
        return rows.is_documented and (rows.is_fitted or bool(is_large and is_varied))

    def _obstacle(self, mediators: Sequence[str]) -> str:
        route = self.route
        if route.is_sequential:
            return "a treatment depends on a node that responds to another"
        if stated := [node for node in route.responding if self.model.mechanism(node).learner is None]:
            return f"the mechanism of {stated[0]!r} is hand-written, and was not fitted"
        values, needed = self.population.data.values, (*route.held, *route.treatments, *mediators, route.outcome)
        if unseen := [node for node in needed if values[node].isnan().all()]:
            return f"the table has no values of {unseen[0]!r}"
        return "the rows were picked by their outcome or a mediator" if self.is_selected else ""

    @cached_property
    def examples(self) -> tuple[dict[str, Tensor], list[dict[str, Tensor]]]:
        """Some of the chosen rows, as they are and in each scenario."""
        chosen = self.population.chosen(CHECKED_ROWS)
        factual = dict(self.filled.data[chosen].values)
        return factual, [self.model.propagate(factual, at_rows(do, chosen)) for do in self.scenarios]

    def warn_if_unsupported(self) -> None:
        """Warn if a scenario leaves the data."""
        factual, worlds = self.examples
        targets = list(dict.fromkeys(node for do in self.scenarios for node in do))
        if len(worlds) > 2:
            worlds = [{node: torch.cat([world[node] for world in worlds]) for node in factual}]
            factual = {node: column.repeat(len(self.scenarios)) for node, column in factual.items()}
        for world in worlds:
            self.model.warn_if_unsupported(world, targets, factual)


def check_variation(model: TableModel, route: Route) -> None:
    """Refuse an effect that learnt mechanisms give as exactly zero only because a column never varied."""
    if route.treatments and all(model.mechanism(node).learner is not None for node in route.responding):
        for node in (route.outcome, *route.treatments):
            if (column := model.schema.columns[node]).kind == "constant":
                raise ValueError(
                    f"{column.label!r} is {column.describe()} in every fitted row, so the data say nothing about this "
                    "effect or its uncertainty. Fit rows in which it varies."
                )
