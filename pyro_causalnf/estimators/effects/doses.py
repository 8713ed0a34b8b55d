"""The mean outcome over a range of doses."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_causalnf.estimators.effects.formula import identified_query
from pyro_causalnf.estimators.effects.instruments import instrument_doses
from pyro_causalnf.estimators.effects.outcome import Outcome, levels_of
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.query import Method, check_size
from pyro_causalnf.estimators.effects.report import Report
from pyro_causalnf.estimators.effects.result import Effect, checked_level
from pyro_causalnf.estimators.effects.scales import difference
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables import Table, TableModel

__all__ = ["dose_response"]

_DOSES = 21


def dose_response(
    model: TableModel,
    data: Table,
    outcome: Hashable,
    treatment: Hashable,
    doses: Iterable[Any] | None = None,
    *,
    versus: Any = None,
    instrument: Hashable | None = None,
    among: Any = None,
    by: Any = None,
    event: Any = None,
    weights: Any = None,
    counts: Any = None,
    selected_on_outcome: bool | None = None,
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

    Returns:
        An `Effect` indexed by dose, and then by any groups.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> t, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> df = pd.DataFrame({"t": t, "y": 2 * t + noise})
    >>> scm = cnf.fit(df, [("t", "y")], progress=False)
    >>> scm.dose_response(df, "y", "t", [-1, 1]).estimate.round().to_dict()
    {-1: -2.0, 1: 2.0}
    """
    measure, level = Outcome.read(model, outcome, event), checked_level(level)
    if instrument is not None and (selected_on_outcome or method != "auto"):
        raise ValueError("instrument cannot be combined with method or selected_on_outcome=True.")
    with torch.no_grad(), seeded(seed, model.device):
        population = Population.read(model, data, among, by, weights, counts=counts)
        axis = pd.Index(_usual_doses(model, treatment, population) if doses is None else list(doses), name=treatment)
        if axis.empty:
            raise ValueError(f"doses must hold at least one value of {treatment!r}.")
        if instrument is not None:
            return instrument_doses(model, data, outcome, axis, versus, instrument, measure, population, level)
        scenarios = [{treatment: dose} for dose in [*axis, *([] if versus is None else [versus])]]
        check_size(len(scenarios) * population.num_groups, "Use fewer doses or groups; a smooth curve needs about 20.")
        query = identified_query(model, data, outcome, scenarios, population, selected_on_outcome)
        robust = query.is_robust(method)
        averages = query.means(measure, robust)
    report, mean, deviations = Report(query, robust, averages.dof, level), averages.mean, averages.deviations()
    if versus is None:
        return report.effect(measure.name, mean, deviations, [axis], bounds=measure.bounds)
    title = f"Difference in {measure.name}, versus {treatment} = {versus}"
    contrasts = difference(mean, deviations, slice(-1), slice(-1, None))
    return report.effect(title, *contrasts, [axis], bounds=measure.difference_bounds)


def _usual_doses(model: TableModel, treatment: Hashable, population: Population) -> list[Any]:
    node = model.schema.node(treatment)
    column = model.schema.columns[node]
    if column.domain.levels:
        return levels_of(column)
    seen = population.data.values[node].cpu().numpy()
    low, high = column.span if np.isnan(seen).all() else np.nanquantile(seen, [0.05, 0.95])
    doses = np.linspace(low, high, _DOSES)
    return column.readable(doses.round() if column.domain.kind == "integer" else doses).unique().tolist()
