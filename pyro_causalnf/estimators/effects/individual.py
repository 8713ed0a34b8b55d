"""Each row's own outcome in each scenario."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.estimators.effects.averages import Draws, add_up, row_by_row
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.question import Question
from pyro_causalnf.estimators.effects.worlds import Measure, each_scenario, in_each
from pyro_causalnf.tables.interventions import at_rows

__all__ = ["row_outcomes"]


def row_outcomes(question: Question, measure: Measure) -> tuple[Tensor, Tensor, Tensor]:
    """Return the chosen rows' (scenarios, rows) expected outcomes, their deviations, and the degrees of freedom."""
    chosen, simulation = question.population.chosen(), question.simulation()
    scenarios = [at_rows(do, chosen) for do in question.scenarios]
    draws = Draws.for_each_row(len(chosen)) if _is_random(question) else Draws(1, 1)

    def readings(imputed: Population) -> tuple[Tensor, Tensor]:
        parts = row_by_row(simulation, imputed[chosen], scenarios, in_each(each_scenario, measure), draws)
        stacked = torch.cat([torch.stack([values, *changes]) for _, values, changes in parts], -1)
        return stacked, stacked.new_ones(())

    total, count = add_up(map(readings, question.needed_rows()))
    return total[0] / count, total[1:] / count, total.new_tensor(torch.inf)


def _is_random(question: Question) -> bool:
    """Whether a row's values leave its counterfactual open."""
    unseen, model = question.filled.data.excluded, question.model
    is_drawn = any(isinstance(given, Distribution) for do in question.scenarios for given in do.values())
    return is_drawn or any(
        node in unseen or model.mechanism(node).domain.discrete for node in question.route.responding
    )
