"""Evidence in an intervened world: read `given=`, and restate `do=` as a model that the posterior can condition."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_list_like
from pyro.distributions import Delta
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.errors import listing, warn
from pyro_causalnf.graph import Estimand, UnidentifiedError
from pyro_causalnf.graph.estimand import Variable
from pyro_causalnf.inference import complete
from pyro_causalnf.inference.formula import CHUNK_PARTICLES, Sampler, enough_draws, resampled, supplied_by_rows
from pyro_causalnf.inference.proposals import log_likelihood
from pyro_causalnf.interventions import Intervention, intervened_value, is_function, named
from pyro_causalnf.mechanisms import Domain, Mechanism, Values
from pyro_causalnf.mechanisms.scalar.distribution import MonotoneDistribution
from pyro_causalnf.observations import Observations, chunks
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.tables.columns import impossible
from pyro_causalnf.tables.interventions import at_rows, keeping_noise
from pyro_causalnf.tables.model import TableModel
from pyro_causalnf.tables.roots import tied_noise
from pyro_causalnf.tables.rowwise import per_row
from pyro_causalnf.tables.support import TOLERATED_SHARE, has_rare_noise

__all__ = ["formula_for", "formula_rows", "intervened", "read_given", "swept_rows", "warn_if_far"]

Settings = Mapping[str, Intervention]

_PILOT_ROWS = 32


def read_given(model: TableModel, given: Mapping[Any, Any] | None, count: int, settings: Settings) -> dict[str, Tensor]:
    """Encode and check evidence, as one value per row for each node."""
    evidence = {}
    for label, value in named({} if given is None else given, "given").items():
        column = model.schema.columns[node := model.schema.node(label)]
        if node in settings:
            raise ValueError(f"{label!r} is in both do and given. A node is either set or observed: leave one out.")
        if callable(value) or isinstance(value, Mapping | Distribution):
            raise TypeError(f"given[{label!r}] must be a value, or one per row, and no function or distribution.")
        if is_list_like(value) and getattr(value, "ndim", 1):
            cells = per_row(value, pd.RangeIndex(count), f"given[{label!r}]", by_label=False)
        else:
            cells = pd.Series([value.item() if hasattr(value, "item") else value]).repeat(count)
        if np.isnan(values := column.encode(cells)).any():
            raise ValueError(f"given[{label!r}] holds a missing value. For rows with different evidence, use impute.")
        if not column.domain.levels and (strays := values[impossible(column.domain, values)]).size:
            raise ValueError(
                f"{label!r} cannot be {strays[0]:g} under the model ({column.kind}: {column.describe()}), so the "
                f"evidence is impossible. If it can occur, fit with kinds={{{label!r}: cnf.Domain()}}."
            )
        evidence[node] = torch.from_numpy(values).to(model.device)
    return evidence


def swept_rows(model: TableModel, count: int, evidence: Values, settings: Settings) -> dict[str, Tensor]:
    """Draw rows from the fitted DAG, with some nodes set and others given."""
    if any(model.graph.parents(node) or node in model.copula.get("nodes", ()) for node in evidence):
        return conditional_rows(model, evidence, settings)
    # Evidence on an independent root acts on its descendants as setting it would.
    noise = tied_noise(model, model.copula, count)
    return model.simulate(count, {**keeping_noise(model.schema, settings), **evidence}, noise=noise)


def formula_for(model: TableModel, settings: Settings, outcomes: Iterable[str], given: Iterable[str] = ()) -> Estimand:
    """Identify a query by a formula in the model's mechanisms, or raise."""
    natural = [node for node, setting in settings.items() if is_function(setting)]
    estimand = model.graph.identify(settings, outcomes, given, natural=natural)
    if model.setup.intervened is not None:
        raise UnidentifiedError(
            "This effect needs a formula that holds for observational rows, but the model was fitted with intervened=. "
            "Fit again on the rows in which no node was set."
        )
    return estimand


def formula_rows(
    model: TableModel, estimand: Estimand, count: int, evidence: Values, settings: Settings
) -> dict[str, Tensor]:
    """Draw rows in which the estimand's outcomes follow it. The other nodes serve only to judge overlap."""
    supplied = supplied_by_rows(estimand)
    natural = swept_rows(model, count, evidence if supplied else {}, {}) | dict(evidence)
    settings = keeping_noise(model.schema, settings)

    def sampler(rows: slice, draws: int) -> Sampler:
        values = {node: value[rows] for node, value in natural.items()}
        return Sampler(model, estimand, at_rows(settings, rows), values, supplied, (draws, len(range(count)[rows])))

    draws, cost = enough_draws(lambda draws: [sampler(slice(0, count, math.ceil(count / _PILOT_ROWS)), draws)])
    wanted = list(map(Variable, estimand.outcomes))
    parts = (sampler(rows, draws) for rows in chunks(count, max(CHUNK_PARTICLES // cost(draws), 1)))
    columns = map(torch.cat, zip(*(resampled(part.particles(), wanted) for part in parts), strict=True))
    return (
        model.propagate(natural, settings)
        | dict(zip(map(str, estimand.outcomes), columns, strict=True))
        | dict(evidence)
    )


def conditional_rows(model: TableModel, evidence: Values, settings: Settings) -> dict[str, Tensor]:
    """Draw a row of the intervened world for each row of evidence."""
    blank = torch.full_like(next(iter(evidence.values())), math.nan)
    data = Observations({node: evidence.get(node, blank) for node in model.nodes})
    values = complete(*intervened(model, data, settings, partial(keeping_noise, model.schema))).values
    world = {node: values[node] for node in model.nodes}
    for node in settings:
        world[node] = intervened_value(node, world[node], world[node], model.settable(node, world))
    for node in evidence:
        term, contradicts = log_likelihood(model.mechanism(node)(world), world[node])
        if term.isneginf().any() or (contradicts is not None and contradicts.any()):
            raise ValueError(f"The model gives no probability to the given value of {node!r}. Check given and do.")
    return world


def warn_if_far(model: TableModel, world: Values, nodes: Iterable[str]) -> None:
    """Warn about evidence outside the data, or far from what its parents predict even in their posterior."""
    for node in nodes:
        mechanism, column, value = model.mechanism(node), model.schema.columns[node], world[node]
        low, high = column.span
        if (column.domain.is_open or not column.domain.levels) and len(
            outside := value[(value < low) | (value > high)]
        ):
            warn(
                f"{column.label!r} is given as {float(outside[0]):.6g}, outside the data ({low:.6g} to {high:.6g}). "
                "The answer is an extrapolation."
            )
        elif (
            mechanism.parents
            and isinstance(distribution := mechanism(world), MonotoneDistribution)
            and has_rare_noise(distribution, value).double().mean() > TOLERATED_SHARE
        ):
            warn(
                f"The data almost never show the given value of {column.label!r} beside such values of "
                f"{listing(mechanism.parents, limit=10)}. The answer is an extrapolation."
            )


def intervened(
    model: TableModel, data: Observations, settings: Settings, restate: Callable[[Settings], Settings] = dict
) -> tuple[StructuralModel, Observations]:
    """Return the model of the intervened world, and the rows in it. `restate` adapts the settings of some rows.

    A node set to a value is observed and has no term. One set by a function gets two new parents: the value that it
    would have had, and the number of the row.
    """
    if not settings:
        return model, data
    mechanisms = {node: model.mechanism(node) for node in model.nodes}
    values, excluded = dict(data.values), dict(data.excluded)
    # Longer than every node's name, so new.
    row = "#" * (1 + max(map(len, model.nodes)))
    every_row = torch.arange(len(data), dtype=torch.float64, device=data.device)

    def by_function(node: str, parents: Values) -> Distribution:
        rows, natural = torch.broadcast_tensors(parents[row], parents[row + node])
        function: Any = restate(at_rows({node: settings[node]}, rows.flatten().long()))[node]
        return Delta(function(natural.flatten()).reshape(natural.shape))

    for node, given in restate(settings).items():
        if isinstance(given, Distribution):
            mechanisms[node] = _Set((), getattr(given, "domain", Domain()), given)
        elif is_function(given):
            mechanisms |= {row: _Set((), Domain()), row + node: mechanisms[node]}
            mechanisms[node] = _Set((row, row + node), Domain(), partial(by_function, node))
            values |= {row: every_row, row + node: torch.full_like(every_row, math.nan)}
            excluded[row] = every_row >= 0
        else:
            mechanisms[node] = _Set((), mechanisms[node].domain)
            values[node], excluded[node] = torch.as_tensor(given).expand(len(data)), every_row >= 0
    graph = nx.DiGraph({node: mechanism.parents for node, mechanism in mechanisms.items()}).reverse()
    world = StructuralModel(graph, mechanisms, frozen=False)
    # The value that a root would have had stays tied to the others.
    tied = [row + node if row + node in mechanisms else node for node in model.copula.get("nodes", ())]
    world.copula = {**model.copula, "nodes": tied}
    return world, replace(data, values=values, excluded=excluded)


class _Set(Mechanism):
    """An intervened node: a distribution, a function of the parents that gives one, or None if it is never asked."""

    def __init__(self, parents: tuple[str, ...], domain: Domain, given: Any = None) -> None:
        super().__init__(parents, domain)
        self.given = given

    def forward(self, values: Values) -> Any:
        return self.given(values) if self.parents else self.given
