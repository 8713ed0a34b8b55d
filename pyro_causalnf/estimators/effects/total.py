"""The total effect of one scenario against another."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from pandas.api.types import is_list_like

from pyro_causalnf.estimators.effects.formula import identified_query
from pyro_causalnf.estimators.effects.individual import row_outcomes
from pyro_causalnf.estimators.effects.instruments import instrument_effect
from pyro_causalnf.estimators.effects.outcome import Outcome
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.quantiles import outcome_quantiles, read_ranks
from pyro_causalnf.estimators.effects.query import Method
from pyro_causalnf.estimators.effects.report import Report, comparison
from pyro_causalnf.estimators.effects.result import Effect, checked_level
from pyro_causalnf.estimators.effects.scales import Scale, check_scale, difference, linked, reporting, scale_title
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables import Do, Table, TableModel
from pyro_causalnf.tables.frames import to_pandas

__all__ = ["effect"]

_ARMS = pd.Index(["do", "versus"], name="arm")


def effect(
    model: TableModel,
    data: Table,
    outcome: Hashable,
    do: Do,
    versus: Do | None = None,
    *,
    instrument: Hashable | None = None,
    among: Any = None,
    by: Any = None,
    per_row: bool = False,
    scale: Scale = "difference",
    quantiles: float | Iterable[float] | None = None,
    event: Any = None,
    weights: Any = None,
    counts: Any = None,
    selected_on_outcome: bool | None = None,
    level: float = 0.95,
    method: Method = "auto",
    seed: int | None = 0,
) -> Effect:
    """Estimate the average effect of an intervention on an outcome, with an interval.

    This is the g-formula of Robins (1986). Where the rows have outcomes, their residuals correct it, which makes it
    doubly robust (Hirshberg and Wager, 2021). Where hidden causes leave no adjustment set, it evaluates the formula of
    `graph.identify`, such as the front door, and prints it.

    Args:
        data: The rows to average over. Pass the whole fitted table and select with `among` where you can: the answer
            is then doubly robust. Other rows need not have the outcome.
        outcome: The node to measure.
        do: The intervention, as for `sample`.
        versus: The intervention to compare with. The default is none, which leaves the rows as they are.
        instrument: A node that moves the treatment and bears on the outcome in no other way. A numeric treatment then
            gets a control function (Imbens and Newey, 2009), and a binary one the effect on compliers (Imbens and
            Angrist, 1994). The result is an `InstrumentEffect`.
        among: Average over these rows only: True or False per row, or the name of such a column.
        by: Give an effect per group: a column's name, a list of names, or a label per row.
        per_row: Give each row's own expected effect, in the light of all its values.
        scale: Compare the two means by `"difference"`, `"ratio"` or `"odds_ratio"`.
        quantiles: Compare these quantiles of the outcome instead of its means.
        event: Measure the probability of this level of the outcome. For two labels, the default is the second.
        weights: Sampling weights, as for `fit`. The default is the column that `fit` was given.
        counts: The counts of a frequency table, as for `fit`. The default is the column that `fit` was given.
        selected_on_outcome: Whether the table, `among` or `by` picks rows by the outcome or a mediator. Where the
            table does not show which, and you do not say, the interval covers both cases.
        level: The interval's coverage.
        method: `"robust"` corrects the model by the rows' residuals, and needs a fair sample of the population.
            `"model"` relies on the model alone. `"auto"` is robust where `data` is the fitted table.
        seed: Makes the answer repeatable.

    Returns:
        An `Effect`: the estimate, its interval, and the mean outcome in each scenario.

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
    if instrument is not None and (
        quantiles is not None or selected_on_outcome or (scale, method) != ("difference", "auto")
    ):
        raise ValueError("instrument cannot be combined with quantiles, scale, method or selected_on_outcome=True.")
    with torch.no_grad(), seeded(seed, model.device):
        population = Population.read(model, data, among, by, weights, counts=counts, per_row=per_row)
        if instrument is not None:
            return instrument_effect(
                model, data, outcome, (do, versus), instrument, measure, population, level, per_row
            )
        query = identified_query(model, data, outcome, [do, versus], population, per_row or selected_on_outcome)
        name, axes, robust = measure.name, [], not per_row and query.is_robust(method)
        if per_row:
            mean, deviations, dof = row_outcomes(query, measure)
            labels = to_pandas(data).index[population.position[population.chosen()].sort().values.cpu().numpy()]
            query = replace(query, population=replace(population, labels=labels))
        elif quantiles is None:
            averages = query.means(measure, robust)
            mean, deviations, dof = averages.mean, averages.deviations(), averages.dof
        else:
            ranks = read_ranks(quantiles)
            mean, deviations, dof = outcome_quantiles(query, ranks, robust)
            axes = [pd.Index(ranks, name="quantile")] if is_list_like(quantiles) else []
            name = f"quantiles of {outcome}" if axes else f"{quantiles} quantile of {outcome}"
    report = Report(query, robust, dof, level)
    arms = report.effect(name, mean, deviations, [_ARMS, *axes], bounds=measure.bounds)
    return report.effect(
        f"{scale_title(scale, name)}, {comparison(query, do, versus)}",
        *difference(*linked(scale, mean, deviations), 0, 1),
        axes,
        arms=arms,
        **reporting(scale, measure),
    )
