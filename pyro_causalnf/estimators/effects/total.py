"""Total effects: of one scenario against another, and of a range of doses."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.distributions import Distribution

from pyro_causalnf.estimators.effects.averages import Draws, row_by_row
from pyro_causalnf.estimators.effects.outcome import Outcome, levels_of
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.quantiles import outcome_quantiles, read_ranks
from pyro_causalnf.estimators.effects.question import Method, Question
from pyro_causalnf.estimators.effects.report import Report, comparison
from pyro_causalnf.estimators.effects.result import Effect, checked_level
from pyro_causalnf.estimators.effects.scales import Scale, check_scale, linked, reporting, scale_title
from pyro_causalnf.estimators.effects.worlds import in_each_scenario
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables import Do, Table, TableModel
from pyro_causalnf.tables.frames import to_pandas
from pyro_causalnf.tables.interventions import at_rows

__all__ = ["dose_response", "effect"]

_ARMS = pd.Index(["do", "versus"], name="arm")
_DOSES = 21


def effect(
    model: TableModel,
    data: Table,
    outcome: Hashable,
    do: Do,
    versus: Do | None = None,
    *,
    among: Any = None,
    by: Any = None,
    per_row: bool = False,
    scale: Scale = "difference",
    quantiles: float | Iterable[float] | None = None,
    event: Any = None,
    weights: Any = None,
    level: float = 0.95,
    method: Method = "auto",
    seed: int | None = 0,
) -> Effect:
    """Estimate the average effect of an intervention on an outcome, with an interval.

    Args:
        data: The rows to average over. Pass the whole fitted table and select with `among` where you can: the answer
            is then doubly robust. Other rows need not have the outcome.
        outcome: The node to measure.
        do: The intervention, as for `sample`.
        versus: The intervention to compare with. The default is none, which leaves the rows as they are.
        among: Average over these rows only: True or False per row, or the name of such a column.
        by: Give an effect per group: a column's name, a list of names, or a label per row.
        per_row: Give each row's own expected effect, in the light of all its values.
        scale: Compare the two means by `"difference"`, `"ratio"` or `"odds_ratio"`.
        quantiles: Compare these quantiles of the outcome instead of its means.
        event: Measure the probability of this level of the outcome. For two labels, the default is the second.
        weights: Sampling weights, as for `fit`. The default is the column that `fit` was given.
        level: The interval's coverage.
        method: `"robust"` corrects the model by the rows' residuals, and needs a fair sample of the population.
            `"model"` relies on the model alone. `"auto"` is robust where `data` is the fitted table.
        seed: Makes the answer repeatable.

    Raises:
        UnidentifiedError: The graph does not identify the effect.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> z, u, v = np.random.default_rng(0).normal(size=(3, 2000))
    >>> df = pd.DataFrame({"z": z, "t": z + u > 0}).assign(y=lambda df: 2 * df.t + z + v)
    >>> scm = cnf.fit(df, [("z", "t"), ("z", "y"), ("t", "y")], progress=False)
    >>> e = scm.effect(df, "y", do={"t": True}, versus={"t": False})
    >>> round(e.estimate), e.low < 2 < e.high
    (2, True)
    """
    measure, level = Outcome.read(model, outcome, event), checked_level(level)
    check_scale(scale, measure)
    if per_row and (by is not None or quantiles is not None or method == "robust"):
        raise ValueError("per_row=True cannot be combined with by, quantiles or method='robust'.")
    if quantiles is not None and (event is not None or scale == "odds_ratio"):
        raise ValueError("quantiles cannot be combined with event or scale='odds_ratio'.")
    with torch.no_grad(), seeded(seed, model.device):
        population = Population.read(model, data, among, by, weights)
        question = Question.read(model, data, outcome, [do, versus], population)
        name, axes = measure.name, []
        if per_row:
            report, mean, deviations = _per_row(question, measure, to_pandas(data).index, level)
        else:
            robust = question.is_robust(method)
            if quantiles is None:
                averages = question.means(measure, robust)
                mean, deviations, freedom = averages.mean, averages.deviations(), averages.freedom
            else:
                ranks = read_ranks(quantiles)
                mean, deviations, freedom = outcome_quantiles(question, ranks, robust)
                name = f"quantiles of {outcome}" if np.ndim(quantiles) else f"{quantiles} quantile of {outcome}"
                axes = [pd.Index(ranks, name="quantile")] * np.ndim(quantiles)
            report = Report(question, robust, freedom, level)
    arms = report.effect(name[0].upper() + name[1:], mean, deviations, [_ARMS, *axes], bounds=measure.bounds)
    mean, deviations = linked(scale, mean, deviations)
    return report.effect(
        f"{scale_title(scale, name)}, {comparison(do, versus)}",
        mean[0] - mean[1],
        deviations[:, 0] - deviations[:, 1],
        axes,
        arms=arms,
        **reporting(scale, measure),
    )


def dose_response(
    model: TableModel,
    data: Table,
    outcome: Hashable,
    treatment: Hashable,
    doses: Iterable[Any] | None = None,
    *,
    versus: Any = None,
    among: Any = None,
    by: Any = None,
    event: Any = None,
    weights: Any = None,
    level: float = 0.95,
    method: Method = "auto",
    seed: int | None = 0,
) -> Effect:
    """Estimate the mean outcome at each dose of a treatment, with a pointwise band. `plots.dose_response` draws it.

    Args:
        treatment: The node to set.
        doses: The values to set it to. The default is its levels, or 21 values over the middle 90% of `data`.
        versus: A dose whose mean is subtracted from every other.

    The other arguments are those of `effect`.
    """
    measure, level = Outcome.read(model, outcome, event), checked_level(level)
    with torch.no_grad(), seeded(seed, model.device):
        population = Population.read(model, data, among, by, weights)
        axis = pd.Index(_usual_doses(model, treatment, population) if doses is None else list(doses), name=treatment)
        if axis.empty:
            raise ValueError(f"doses must hold at least one value of {treatment!r}.")
        scenarios = [{treatment: dose} for dose in [*axis, *([] if versus is None else [versus])]]
        question = Question.read(model, data, outcome, scenarios, population)
        robust = question.is_robust(method)
        averages = question.means(measure, robust)
    report, mean, deviations = Report(question, robust, averages.freedom, level), averages.mean, averages.deviations()
    if versus is None:
        return report.effect(
            measure.name[0].upper() + measure.name[1:], mean, deviations, [axis], bounds=measure.bounds
        )
    title = f"Difference in {measure.name}, versus {treatment} = {versus}"
    contrasts = mean[:-1] - mean[-1], deviations[:, :-1] - deviations[:, -1:]
    return report.effect(title, *contrasts, [axis], bounds=measure.difference_bounds)


def _usual_doses(model: TableModel, treatment: Hashable, population: Population) -> list[Any]:
    node = model.schema.node(treatment)
    column = model.schema.columns[node]
    if column.domain.levels:
        return levels_of(column)
    seen = population.data.values[node].cpu().numpy()
    doses = np.linspace(*(column.span if np.isnan(seen).all() else np.nanquantile(seen, [0.05, 0.95])), _DOSES)
    return column.readable(doses.round() if column.domain.kind == "integer" else doses).unique().tolist()


def _per_row(
    question: Question, measure: Outcome, index: pd.Index, level: float
) -> tuple[Report, torch.Tensor, torch.Tensor]:
    """Return each chosen row's expected outcome in both scenarios, given its own noise, and their deviations."""
    chosen = question.population.chosen()
    question = replace(question, abduct=True)
    simulation, scenarios = question.simulation(), [at_rows(do, chosen) for do in question.scenarios]
    unseen = question.filled.data.excluded
    is_random = any(
        node in unseen or question.model.mechanism(node).domain.discrete for node in question.route.responding
    )
    is_random |= any(isinstance(given, Distribution) for do in scenarios for given in do.values())
    draws = Draws.for_each_row(len(chosen)) if is_random else Draws(1, 1)
    mean = deviations = count = 0
    for imputed in question.needed_rows():
        values, changes = zip(
            *(
                (value, torch.stack([0 * value, *changes]))
                for _, value, changes in row_by_row(
                    simulation, imputed[chosen], scenarios, in_each_scenario(measure), draws
                )
            ),
            strict=True,
        )
        mean, deviations, count = mean + torch.cat(values, -1), deviations + torch.cat(changes, -1), count + 1
    named = replace(question, population=replace(question.population, labels=index[chosen.cpu().numpy()]))
    return Report(named, False, mean.new_tensor(torch.inf), level), mean / count, deviations / count
