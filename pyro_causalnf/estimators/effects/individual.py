"""Each row's own outcome in each scenario."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.estimators.effects.averages import Draws, add_up, row_by_row
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.query import Query
from pyro_causalnf.estimators.effects.worlds import Measure, each_scenario, in_each
from pyro_causalnf.tables.interventions import at_rows

__all__ = ["row_outcomes"]


def row_outcomes(query: Query, measure: Measure) -> tuple[Tensor, Tensor, Tensor]:
    """Return (scenarios, chosen rows) expected outcomes in the table's order, their deviations, and the dof."""
    chosen, simulation = query.population.chosen(), query.simulation(query.is_abducted, query.route.responding)
    scenarios = [at_rows(do, chosen) for do in query.scenarios]
    draws = Draws.for_each_row(len(chosen)) if _is_random(query) else Draws(1, 1)

    def readings(imputed: Population) -> tuple[Tensor, Tensor]:
        parts = row_by_row(simulation, imputed[chosen], scenarios, in_each(each_scenario, measure), draws)
        stacked = torch.cat([torch.stack([values, *changes]) for _, values, changes in parts], -1)
        return stacked, stacked.new_ones(())

    total, count = add_up(map(readings, query.needed_rows()))
    total = total[..., query.population.position[chosen].argsort()]
    return total[0] / count, total[1:] / count, total.new_tensor(torch.inf)


def _is_random(query: Query) -> bool:
    """Whether a row's values leave its counterfactual open."""
    unseen, model = query.filled.data.excluded, query.model
    is_drawn = any(isinstance(given, Distribution) for do in query.scenarios for given in do.values())
    return is_drawn or any(node in unseen or model.mechanism(node).domain.discrete for node in query.route.responding)
