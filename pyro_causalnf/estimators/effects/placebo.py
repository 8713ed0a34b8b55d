"""Check the estimator on treatments that are confounded like the real one, and have no effect."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import scipy
import torch

from pyro_causalnf.estimators.effects.outcome import Outcome
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.query import Query
from pyro_causalnf.estimators.effects.report import Report
from pyro_causalnf.estimators.effects.result import Effect, checked_level
from pyro_causalnf.estimators.effects.scales import difference
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables import Do, Table, TableModel
from pyro_causalnf.tables.rowwise import whole_number

__all__ = ["Placebo", "placebo"]

_FALSE_ALARM_RATE = 0.05
# A few cells can count billions of rows, and each row needs a placebo of its own.
_MAX_COUNTED = 200_000


@dataclass(frozen=True, eq=False, repr=False)
class Placebo:
    """The effects found for placebo treatments, whose true effect is zero.

    Attributes:
        effects: A row per placebo, with its estimate and interval.
        level: The intervals' coverage.

    >>> Placebo(pd.DataFrame({"estimate": [0.1, 0.5], "low": [-0.2, 0.2], "high": [0.4, 0.8]}), 0.95).misses
    1
    """

    effects: pd.DataFrame
    level: float

    @property
    def misses(self) -> int:
        """How many intervals exclude zero."""
        return int(((self.effects["low"] > 0) | (self.effects["high"] < 0)).sum())

    @property
    def p_value(self) -> float:
        """The chance of at least that many misses, if the intervals are right."""
        return float(scipy.stats.binom.sf(self.misses - 1, len(self.effects), 1 - self.level))

    @property
    def passed(self) -> bool:
        return self.p_value >= _FALSE_ALARM_RATE

    def __repr__(self) -> str:
        return (
            f"Placebo test {'passed' if self.passed else 'FAILED'}: {self.misses} of {len(self.effects)} "
            f"{100 * self.level:g}% intervals exclude zero (p = {self.p_value:.2g}). "
            f"The mean placebo effect is {self.effects['estimate'].mean():.3g}."
        )


def placebo(
    model: TableModel,
    data: Table,
    outcome: Hashable,
    do: Do,
    versus: Do | None = None,
    *,
    repeats: int = 10,
    event: Any = None,
    weights: Any = None,
    counts: Any = None,
    level: float = 0.95,
    seed: int | None = 0,
) -> Placebo:
    """Replace the treatment by placebos, fit again, and see whether an effect is found where there is none.

    A placebo is drawn from the treatment's own mechanism, so it depends on the confounders as the treatment does.
    A failure shows that the adjustment leaves some of that behind. A pass says nothing about hidden confounders.

    Args:
        data: The fitted table. Of a frequency table that counts more than 200,000 rows, a random 200,000 are used.
        repeats: How many placebos to try. Each costs a fit of the nodes that respond to the treatment.

    The other arguments are those of `effect`.

    Returns:
        A `Placebo`: each placebo's effect, and whether they are consistent with zero.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> t, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> df = pd.DataFrame({"t": t, "y": 2 * t + noise})
    >>> scm = cnf.fit(df, [("t", "y")], progress=False)
    >>> scm.placebo(df, "y", do={"t": 1}, versus={"t": 0}, repeats=3).passed
    True
    """
    measure, level = Outcome.read(model, outcome, event), checked_level(level)
    with torch.no_grad(), seeded(seed, model.device):
        population = Population.read(model, data, weights=weights, counts=counts).expanded(_MAX_COUNTED)
        query = Query.read(model, data, outcome, [do, versus], population, selected=False)
        query.is_robust("robust")
        effects = [_effect(_with_placebo(query), measure, level) for _ in range(whole_number(repeats, "repeats", 1))]
    table = pd.concat([effect.to_frame() for effect in effects], ignore_index=True)
    return Placebo(table.rename_axis("placebo"), level)


def _with_placebo(query: Query) -> Query:
    model, data = query.model, query.filled.data
    values, route = dict(data.values), query.route
    if any(parent not in route.held for node in route.treatments for parent in model.mechanism(node).parents):
        # Through a cause that is not adjusted for, a placebo goes with the real treatment, whose effect must go.
        values |= model.propagate(
            values, {node: values[node].median() for node in route.treatments}, outputs=route.responding
        )
    for node in route.treatments:
        values[node] = model.mechanism(node)(values).expand((len(data),)).sample().double()
    data = replace(data, values=values)
    for node in route.responding:
        old = model.mechanism(node)
        domains = {parent: model.mechanism(parent).domain for parent in old.parents}
        model = model.with_mechanisms(
            {node: old.learner.fit_one(node, old.domain, domains, data.rows(node, old.parents))}
        )
    return replace(query, model=model, population=replace(query.population, data=data))


def _effect(query: Query, measure: Outcome, level: float) -> Effect:
    averages = query.means(measure, robust=True)
    return Report(query, True, averages.dof, level).effect(
        "placebo", *difference(averages.mean, averages.deviations(), 0, 1)
    )
