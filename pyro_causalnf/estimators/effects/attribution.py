"""Probabilities of causation: was the treatment necessary for an event, and would it be sufficient?"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_causalnf.estimators.effects.outcome import Outcome, levels_of
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.query import Query
from pyro_causalnf.estimators.effects.report import Report, comparison
from pyro_causalnf.estimators.effects.result import Effect, checked_level
from pyro_causalnf.estimators.effects.simulation import Simulation
from pyro_causalnf.estimators.effects.worlds import Worlds
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables import Do, Table, TableModel

__all__ = ["Attribution", "attribution"]

_NAMES = pd.Index(["necessity", "sufficiency", "necessity and sufficiency"], name="probability")


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Effect):
    """The probabilities of causation, with the range that the data allow however rows keep their noise.

    `lower` and `upper` are the bounds of Tian and Pearl (2000), taken at each row's covariates and then averaged. They
    include no sampling error.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> t, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> df = pd.DataFrame({"t": t > 0, "y": noise < np.where(t > 0, 0.0, -0.67)})  # a risk of 1/2 against 1/4
    >>> found = cnf.fit(df, [("t", "y")], progress=False).attribution(df, "y", do={"t": True}, versus={"t": False})
    >>> round(float(found.upper["necessity and sufficiency"]), 1)
    0.5
    """

    limits: np.ndarray = field(default_factory=lambda: np.array([[0.0], [1.0]]))

    @property
    def lower(self) -> Any:
        return self._labelled(self.limits[0], "lower")

    @property
    def upper(self) -> Any:
        return self._labelled(self.limits[1], "upper")

    def _printed(self) -> pd.DataFrame:
        return super()._printed().assign(**{"lower bound": self.limits[0], "upper bound": self.limits[1]})


def attribution(
    model: TableModel,
    data: Table,
    outcome: Hashable,
    do: Do,
    versus: Do,
    *,
    event: Any = None,
    among: Any = None,
    by: Any = None,
    weights: Any = None,
    counts: Any = None,
    selected_on_outcome: bool | None = None,
    level: float = 0.95,
    seed: int | None = 0,
) -> Attribution:
    """Estimate the probabilities that a treatment is a necessary cause of an event, a sufficient one, or both.

    - Necessity: among rows that had `do` and the event, the chance of no event under `versus`.
    - Sufficiency: among rows that had `versus` and no event, the chance of the event under `do`.
    - Both: among all rows, the chance of the event under `do` and none under `versus`.

    These are the probabilities of causation of Pearl (1999). No data identify them.
    They rest on rows keeping their noise, which makes them as small as they can be for a binary outcome without
    mediators. The intervals do not cover that assumption. The result's `lower` and `upper` do without it.

    Args:
        do: The treatment, at values that some rows have.
        versus: Its absence, likewise.
        event: The level of the outcome to explain. For a binary outcome the default is the second level.

    The other arguments are those of `effect`.

    Returns:
        An `Attribution`: an `Effect` indexed by the three probabilities, with their bounds.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> t, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> df = pd.DataFrame({"t": t > 0, "y": noise < np.where(t > 0, 0.0, -0.67)})  # a risk of 1/2 against 1/4
    >>> scm = cnf.fit(df, [("t", "y")], progress=False)
    >>> necessity = scm.attribution(df, "y", do={"t": True}, versus={"t": False}).estimate["necessity"]
    >>> bool(abs(necessity - (1 - df.y[~df.t].mean() / df.y[df.t].mean())) < 0.02)
    True
    """
    column, level = model.schema.columns[model.schema.node(outcome)], checked_level(level)
    if event is None and column.kind != "binary":
        raise ValueError(
            f"{outcome!r} is {column.kind}. Name the level to explain with event=, or fit a binary column."
        )
    measure = Outcome.read(model, outcome, levels_of(column)[1] if event is None else event)
    with torch.no_grad(), seeded(seed, model.device):
        population = Population.read(model, data, among, by, weights, counts=counts)
        query = Query.read(model, data, outcome, [do, versus], population, selected_on_outcome)
        fixed = [{node for node, given in do.items() if isinstance(given, Tensor)} for do in query.scenarios]
        if fixed != [set(query.scenarios[0])] * 2 or query.route.is_sequential:
            raise ValueError(
                "do and versus must give plain values to the same nodes, none of which follows a mediator."
            )

        def reading(worlds: Worlds) -> Tensor:
            treated, control = (
                measure(worlds.value(worlds.route.outcome, worlds.causes(do)).expand(worlds.shape))[0]
                for do in worlds.scenarios
            )
            had, lacked = (_has(worlds, do) for do in worlds.scenarios)
            caused = (treated * (1 - control)).mean(0)
            cases = [had * treated.mean(0), lacked * (1 - control.mean(0)), torch.ones_like(caused)]
            return torch.stack([had * caused, lacked * caused, caused, *cases])

        averages = query.from_model(reading, is_rough=True)
        limits = _limits(query, measure)
    (caused, cases), (caused_moves, cases_moves) = averages.mean.chunk(2), averages.deviations().chunk(2, 1)
    if (cases == 0).any():
        raise ValueError(
            f"Attribution needs rows that had each of {comparison(query, do, versus)}, in every group. "
            "For other rows or a continuous treatment, use counterfactual()."
        )
    share = caused / cases
    result = Report(query, False, averages.dof, level).effect(
        f"Probabilities of causation for {measure.name}, {comparison(query, do, versus)}",
        share,
        (caused_moves - share * cases_moves) / cases,
        [_NAMES],
        bounds=(0.0, 1.0),
    )
    # The estimate is one of the allowed values, so only Monte Carlo error can put it outside them.
    limits = torch.stack([limits[0].minimum(share), limits[1].maximum(share)]).clamp(0, 1)
    return Attribution._extending(result, limits=limits.flatten(1).cpu().numpy())


def _limits(query: Query, measure: Outcome) -> Tensor:
    """Return the (2, probabilities, groups) bounds, from Fréchet's on each row's two potential outcomes."""

    def reading(worlds: Worlds) -> Tensor:
        treated, control = (worlds.expected(worlds.causes(do), measure)[0] for do in worlds.scenarios)
        had, lacked = (_has(worlds, do).double() for do in worlds.scenarios)
        caused = torch.stack([(treated - control).clamp(min=0), treated.minimum(1 - control)])
        rest = (1 - had - lacked).clamp(min=0) * caused
        if query.is_abducted:
            # Each row counts by the outcome that it had, and not by its chance of it.
            event = measure(worlds.data.values[worlds.route.outcome])[0]
            had, lacked = had * event / treated.clamp(min=1e-12), lacked * (1 - event) / (1 - control).clamp(min=1e-12)
            rest[0] = 0.0
            rest[1] = rest[1].ceil()
        cases = torch.stack([had * treated, lacked * (1 - control), torch.ones_like(had)])
        return torch.cat([*torch.stack([had * caused, lacked * caused, (had + lacked) * caused + rest], 1), cases])

    lower, upper, cases = query.from_model(reading, simulation=Simulation(query.model, query.route)).mean.chunk(3)
    return torch.stack([lower, upper]) / cases.clamp(min=1e-300)


def _has(worlds: Worlds, do: Do) -> Tensor:
    """Mark the rows that took a scenario's values of their own accord."""
    matches = [worlds.data.values[node] == value for node, value in do.items()]
    return torch.stack([torch.ones_like(worlds.data.values[worlds.route.outcome], dtype=torch.bool), *matches]).all(0)
