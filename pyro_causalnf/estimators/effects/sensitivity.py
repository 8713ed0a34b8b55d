"""What an effect would be if a hidden cause tied the treatment's noise to the outcome's."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from pyro_causalnf.estimators.effects.instruments.design import projected
from pyro_causalnf.estimators.effects.outcome import Outcome
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.query import Query
from pyro_causalnf.estimators.effects.report import Report, comparison
from pyro_causalnf.estimators.effects.result import Effect, checked_level
from pyro_causalnf.estimators.effects.scales import difference
from pyro_causalnf.estimators.effects.simulation import Simulation
from pyro_causalnf.estimators.effects.worlds import Worlds
from pyro_causalnf.mechanisms.ranked import as_monotone
from pyro_causalnf.mechanisms.scalar.distribution import MonotoneDistribution
from pyro_causalnf.noise.normal import normal_between, normal_quantile
from pyro_causalnf.observations import Rows
from pyro_causalnf.seeding import permutation, seeded
from pyro_causalnf.tables import Do, Table, TableModel
from pyro_causalnf.tables.interventions import at_rows

__all__ = ["Sensitivity", "sensitivity"]

_STRONGEST = 0.9
_ROWS = 8000
_DRAWS = 64_000
_QUADRATURE_POINTS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Effect):
    """The effect at each correlation. `plots.sensitivity` draws it.

    Attributes:
        benchmarks: For each measured parent of both the treatment and the outcome, the correlation that it would leave
            between their noises if it were hidden. The strongest comes first. See Cinelli and Hazlett (2020).

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> t, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> df = pd.DataFrame({"t": t, "y": 0.6 * t + 0.8 * noise})
    >>> scm = cnf.fit(df, [("t", "y")], progress=False)
    >>> round(scm.sensitivity(df, "y", do={"t": 1}, versus={"t": 0}, correlations=[0, 0.5, 0.7]).tipping_point, 1)
    0.6
    """

    benchmarks: pd.Series = field(default_factory=lambda: pd.Series(dtype=float))

    @property
    def tipping_point(self) -> float:
        """The weakest correlation at which the estimate is zero, or NaN if none in the range tried makes it so."""
        values, correlations = self.estimate.to_numpy(), self.estimate.index.to_numpy()
        at = np.flatnonzero((values[:-1] * values[1:] <= 0) & (np.diff(values) != 0))
        zeros = correlations[at] - values[at] * np.diff(correlations)[at] / np.diff(values)[at]
        return float(min(zeros, key=abs, default=math.nan))

    def __repr__(self) -> str:
        cause = "No correlation in this range brings"
        if not math.isnan(self.tipping_point):
            cause = f"A correlation of {self.tipping_point:.2f} would bring"
        text = f"{super().__repr__()}\n{cause} the estimate to zero."
        if len(self.benchmarks):
            strongest = ", ".join(f"{name} {value:.2f}" for name, value in self.benchmarks.head(3).items())
            text += f"\nThe strongest measured confounders, if hidden, would leave these correlations: {strongest}."
        return text


def sensitivity(
    model: TableModel,
    data: Table,
    outcome: Hashable,
    do: Do,
    versus: Do | None = None,
    *,
    correlations: Iterable[float] | None = None,
    among: Any = None,
    event: Any = None,
    weights: Any = None,
    counts: Any = None,
    selected_on_outcome: bool | None = None,
    level: float = 0.95,
    seed: int | None = 0,
) -> Sensitivity:
    """Estimate an average effect as a function of the correlation between the treatment's noise and the outcome's.

    Each correlation gives another model that fits the data equally well. At 0 the answer is `effect`'s. Elsewhere
    that answer and its interval are shifted by the bias that such a hidden cause would bring. The hidden cause is a
    Gaussian copula, as in the sensitivity analysis of Imai, Keele and Yamamoto (2010) for mediators.

    Args:
        do: An intervention on one numeric, binary or ordinal node.
        correlations: Between -0.9 and 0.9. The default is -0.6 to 0.6 in steps of 0.1.

    The other arguments are those of `effect`.

    Returns:
        A `Sensitivity`: an `Effect` indexed by correlation, with its `tipping_point`, and the measured confounders
        as `benchmarks` for it.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> t, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> df = pd.DataFrame({"t": t, "y": 2 * t + noise})
    >>> scm = cnf.fit(df, [("t", "y")], progress=False)
    >>> scm.sensitivity(df, "y", do={"t": 1}, versus={"t": 0}, correlations=[0, 0.7]).estimate.round().to_dict()
    {0.0: 2.0, 0.7: 1.0}
    """
    measure, level = Outcome.read(model, outcome, event), checked_level(level)
    grid = np.arange(-6, 7) / 10 if correlations is None else np.unique(np.asarray(list(correlations), dtype=float))
    if not grid.size or not (np.abs(grid) <= _STRONGEST).all():
        raise ValueError(f"correlations must lie between {-_STRONGEST} and {_STRONGEST}, not {grid.tolist()}.")
    with torch.no_grad(), seeded(seed, model.device):
        query = Query.read(
            model,
            data,
            outcome,
            [do, versus],
            Population.read(model, data, among, None, weights, counts),
            selected_on_outcome,
        )
        if len(query.route.treatments) != 1 or query.is_selected:
            raise ValueError(
                f"A sensitivity analysis needs exactly one treatment that can reach {outcome!r}, "
                "and rows that were not picked by their outcome or a mediator."
            )
        robust = query.is_robust("auto")
        averages = query.means(measure, robust)
        unconfounded, *confounded = _effects(query, measure, [0.0, *grid])
        benchmarks = _benchmarks(query)
    centre, errors = difference(averages.mean, averages.deviations(), 0, 1)
    centre = centre + torch.stack(confounded)[:, None] - unconfounded
    result = Report(query, robust, averages.dof, level).effect(
        f"Difference in {measure.name}, {comparison(query, do, versus)}",
        centre,
        errors[:, None].expand(-1, len(grid), -1),
        [pd.Index(grid, name="correlation")],
        bounds=measure.difference_bounds,
    )
    return Sensitivity._extending(result, benchmarks=benchmarks)


def _benchmarks(query: Query) -> pd.Series:
    """Correlate the shifts in the two noises when a confounder is swapped between rows that are otherwise alike."""
    model, nodes = query.model, (*query.route.treatments, query.route.outcome)
    rows = query.filled.expanded(_ROWS)
    rows = rows[rows.chosen(_ROWS)]
    values, shares = dict(rows.data.values), rows.weight / rows.weight.sum()
    first, second = (model.mechanism(node).parents for node in nodes)
    measured = [node for node in dict.fromkeys([*first, *second]) if node not in (*nodes, *query.route.responding)]

    def terms(names: list[str]) -> Tensor:
        inputs = Rows(values, shares).inputs({name: model.mechanism(name).domain for name in names})(values)[0]
        return torch.cat([torch.ones_like(shares)[None], inputs.expand(-1, len(shares))])

    def edges(node: str, world: Mapping[str, Tensor]) -> Tensor:
        return torch.stack(_monotone(model, node, world).noise_interval(values[node]))

    before, found = {node: edges(node, values) for node in nodes}, {}
    for name in (node for node in first if node in second):
        own = terms([name])
        likely = projected(own[min(len(own) - 1, 1)], terms([node for node in measured if node != name]), shares)
        shuffled = permutation(len(shares), shares.device)
        order = shuffled[likely[shuffled].argsort(stable=True)]
        swapped = {**values, name: values[name].index_put((order,), values[name][order.roll(1)])}
        # Of a discrete value's two edges, the one nearer to 0 is never infinite.
        shifts = torch.cat(
            [(edges(n, swapped) - before[n]).gather(0, before[n].abs().argmin(0, keepdim=True)) for n in nodes]
        )
        # The difference of two draws has twice the variance of one.
        added = (shifts * shares) @ shifts.T / 2
        found[model.schema.columns[name].label] = float(added[0, 1] / (1 + added.diagonal()).prod().sqrt())
    return pd.Series(found, dtype=float, name="correlation").sort_values(key=abs, ascending=False)


def _effects(query: Query, measure: Outcome, correlations: Iterable[float]) -> list[Tensor]:
    """Compute the model's own effect under each correlation, all from the same noise."""
    route, chosen = query.route, query.population.chosen(_ROWS)
    rows = query.filled[chosen]
    shares = rows.weight / rows.weight.sum()
    scenarios = [at_rows(do, chosen) for do in query.scenarios]
    worlds = Simulation(query.model, route).worlds(rows.data, scenarios, _DRAWS // len(chosen))
    (treatment,) = route.treatments
    assignment = _monotone(query.model, treatment, rows.data.values)
    own, independent = assignment.noise_at(rows.data.values[treatment], worlds.stratified()), ndtri(worlds.stratified())
    arms = [_arm(query.model, worlds, worlds.causes(do), assignment) for do in worlds.scenarios]

    def mean(distribution: MonotoneDistribution, peers: Tensor, correlation: float) -> Tensor:
        spread = math.sqrt(1 - correlation**2)
        # The fit describes rows that took this treatment by themselves, so the noise is ranked among theirs.
        offsets = independent + correlation / spread * (own - peers)
        noise = normal_quantile(ndtr(offsets).mean(0), ndtr(-offsets).mean(0))
        return measure(distribution.from_noise(noise))[0].mean(0) @ shares

    return [mean(*arms[0], correlation) - mean(*arms[1], correlation) for correlation in correlations]


def _arm(
    model: TableModel, worlds: Worlds, world: Mapping[str, Tensor], assignment: MonotoneDistribution
) -> tuple[MonotoneDistribution, Tensor]:
    """Return the outcome's distribution in a world, and quantiles of the treatment's noise in rows so treated."""
    ranks = (torch.arange(_QUADRATURE_POINTS).to(worlds.data.device).double() + 0.5) / _QUADRATURE_POINTS
    low, high = assignment.noise_interval(world[worlds.route.treatments[0]].expand(worlds.shape))
    peers = low[None] if torch.equal(low, high) else normal_between(low, high, ranks[:, None, None])
    return _monotone(model, worlds.route.outcome, world), peers


def _monotone(model: TableModel, node: str, values: Mapping[str, Tensor]) -> MonotoneDistribution:
    mechanism = model.mechanism(node)
    if (distribution := as_monotone(mechanism(values), mechanism.domain)) is None:
        raise ValueError(f"A correlation needs one ordered noise, but {node!r} has none: is it an unordered category?")
    return distribution
