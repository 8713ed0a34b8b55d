"""Bounds on an effect that hold whatever the treatment shares with the outcome."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from pyro_causalnf.estimators.effects.averages import Averages, pooled
from pyro_causalnf.estimators.effects.instruments.compliers import arm_weights
from pyro_causalnf.estimators.effects.instruments.design import Design, confounded_query, require_baseline_groups
from pyro_causalnf.estimators.effects.outcome import Outcome
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.query import Query
from pyro_causalnf.estimators.effects.report import comparison
from pyro_causalnf.estimators.effects.result import checked_level
from pyro_causalnf.observations import Rows
from pyro_causalnf.seeding import new_seed, seeded
from pyro_causalnf.tables import Do, Table, TableModel

__all__ = ["Bounds", "bounds"]

# Any function of an instrument is one too, so a number with many values is cut into this many groups.
_MOST_ARMS = 6
# Above every coefficient of the bounds' closed forms, so the program misses a share only if it cannot match it.
_PRICE_OF_A_MISS = 4.0
_TRIALS, _DRAWS = 40, 20_000
_UNSEEN_ROWS = 1.9  # gives Clopper and Pearson's 3.7 / n where none of n rows has an event
_REFUTATION_LEVEL = 0.001
_ROUNDING = 1e-9
# A row's outcome under `do` and under `versus`, for each of the four types of response.
_RESPONSES = np.array([[0, 0, 1, 1], [0, 1, 0, 1]])


@dataclass(frozen=True, repr=False)
class Bounds:
    """The range in which the data place an effect.

    Attributes:
        title: What was bounded.
        basis: On which rows, and by which method.
        lower: The least effect that fits these rows.
        upper: The greatest.
        low: `lower`, less its sampling error.
        high: `upper`, plus its sampling error.
        level: The chance that `low` and `high` enclose the whole of the true range.

    >>> print(Bounds("Difference in P(y = 1)", "900 rows", -0.2, 0.8, -0.23, 0.83, 0.95))
    Difference in P(y = 1): between -0.2 and 0.8, 95% interval [-0.23, 0.83]
    900 rows
    """

    title: str
    basis: str
    lower: float
    upper: float
    low: float
    high: float
    level: float

    def __repr__(self) -> str:
        return (
            f"{self.title}: between {self.lower:.3g} and {self.upper:.3g}, "
            f"{100 * self.level:g}% interval [{self.low:.3g}, {self.high:.3g}]\n{self.basis}"
        )


def bounds(
    model: TableModel,
    data: Table,
    outcome: Hashable,
    do: Do,
    versus: Do,
    *,
    instrument: Hashable | None = None,
    limits: tuple[float, float] | None = None,
    among: Any = None,
    event: Any = None,
    weights: Any = None,
    counts: Any = None,
    level: float = 0.95,
    seed: int | None = 0,
) -> Bounds:
    """Bound the average effect of a discrete treatment on a bounded outcome, allowing for any hidden confounding.

    Without an instrument these are Manski's (1990) bounds, which always include 0. With one they are Balke and Pearl's
    (1997), which allow rows that defy it. Those are sharp for a binary outcome, and valid for any other.

    Args:
        do: Plain values of the treatment.
        versus: Other values of the same nodes.
        instrument: A node that moves the treatment and bears on the outcome in no other way.
        limits: The least and the greatest value that the outcome can take. The default is its domain's.

    The other arguments are those of `effect`.

    Returns:
        A `Bounds`: `lower` and `upper`, and `low` and `high`, which add sampling error.

    Raises:
        ValueError: The outcome has no limits, or the rows contradict the instrument.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> z, u, noise = np.random.default_rng(0).normal(size=(3, 2000))
    >>> df = pd.DataFrame({"z": z > 0, "t": 3 * np.sign(z) / 2 + u > 0}).assign(y=lambda df: 2 * df.t + u + noise > 1)
    >>> scm = cnf.fit(df, cnf.CausalGraph([("z", "t"), ("t", "y")], bidirected=[("t", "y")]), progress=False)
    >>> b = scm.bounds(df, "y", do={"t": True}, versus={"t": False})
    >>> round(b.upper - b.lower, 6)
    1.0
    >>> scm.bounds(df, "y", do={"t": True}, versus={"t": False}, instrument="z").low > 0.3
    True
    """
    measure, level = Outcome.read(model, outcome, event), checked_level(level)
    least, most = map(float, measure.bounds if limits is None else limits)
    if not -math.inf < least < most < math.inf:
        raise ValueError(
            f"Bounds need the least and the greatest value that {outcome!r} can take, which are {least} and {most}. "
            "Pass finite ones as limits=(least, greatest), or bound the chance of an event."
        )
    with torch.no_grad(), seeded(seed, model.device):
        population = Population.read(model, data, among, None, weights, counts)
        query = confounded_query(model, data, outcome, [do, versus], population)
        _check(query)
        design = None if instrument is None else Design.read(model, query, instrument)
        seen = measure(population.data.values[query.route.outcome])[0]
        if (stray := (seen < least) | (seen > most)).any():
            raise ValueError(f"{outcome!r} is {float(seen[stray][0]):g} in a row, outside limits={(least, most)}.")
        needed = [*query.scenarios[0], query.route.outcome, *((design.instrument, *design.tied) if design else ())]
        shares = pooled(
            [
                _shares(
                    query, design, rows, (measure(rows.data.values[query.route.outcome])[0] - least) / (most - least)
                )
                for rows in query.imputations(needed)
            ],
            is_fitted=True,
        )
        rng = np.random.default_rng(new_seed())
    mean, errors = shares.mean.flatten().cpu().numpy(), shares.deviations().flatten(1).cpu().numpy()
    count = round(float(population.copies[population.chosen()].sum()))
    # Shares of 0 or 1 show no sampling error, yet an arm may lack a few rows by chance.
    floor = _UNSEEN_ROWS * len(mean) / 4 / count
    gain = _RESPONSES[0] - _RESPONSES[1]
    if design and _minimum(0 * gain, mean, errors, floor, _REFUTATION_LEVEL, rng)[1] > _ROUNDING:
        raise ValueError(
            f"These rows break the instrumental inequality (Pearl, 1995), so {instrument!r} is no instrument: it bears "
            f"on {outcome!r} in some other way. Correct the graph, or leave instrument out."
        )
    (lower, low), (upper, high) = (
        side * (most - least) * np.array(_minimum(side * gain, mean, errors, floor, (1 - level) / 2, rng))
        for side in (1, -1)
    )
    method = f"Balke and Pearl's bounds with the instrument {instrument}" if design else "Manski's bounds"
    return Bounds(
        f"Difference in {measure.name}, {comparison(query, do, versus)}",
        f"{count:,} rows; {method}, for an outcome from {least:g} to {most:g}",
        float(lower),
        float(upper),
        float(max(min(low, lower), least - most)),
        float(min(max(high, upper), most - least)),
        level,
    )


def _check(query: Query) -> None:
    first, second = query.scenarios
    is_plain = all(isinstance(given, Tensor) and given.numel() == 1 for do in query.scenarios for given in do.values())
    if not is_plain or first.keys() != second.keys() or all(first[node] == second[node] for node in first):
        raise ValueError(
            "do and versus must give different plain values to the same nodes, like {'t': 1} and {'t': 0}."
        )
    for node in first:
        if not query.model.mechanism(node).domain.discrete:
            raise ValueError(
                f"{node!r} is continuous, so no row shows the outcome at an exact value of it, and nothing bounds its "
                "effect. Cut it into levels, or use effect(..., instrument=) or sensitivity()."
            )


def _shares(query: Query, design: Design | None, rows: Population, success: Tensor) -> Averages:
    """Estimate, in each arm of the instrument, the share of rows with each scenario's treatment and each outcome.

    An outcome between its limits counts as a chance of the upper one, which leaves its mean as it is.
    """
    values, success = rows.data.values, success.clamp(0, 1)
    took = [
        torch.stack([torch.as_tensor(values[node] == given) for node, given in do.items()]).all(0)
        for do in query.scenarios
    ]
    cells = torch.stack([own * side for own in took for side in (1 - success, success)])
    weights = rows.members() * rows.weight
    if design is not None:
        column = values[design.instrument]
        if len(column.unique()) > _MOST_ARMS:
            if design.model.mechanism(design.instrument).domain.kind == "categorical":
                raise ValueError(f"For bounds, group the levels of {design.instrument!r} into at most {_MOST_ARMS}.")
            ranks = torch.arange(1, _MOST_ARMS).to(column) / _MOST_ARMS
            column = torch.bucketize(column, Rows({}, column, rows.weight).quantiles(column, ranks))
        arms = arm_weights(design, rows, column.unique(return_inverse=True)[1])
        for arm in arms[1:]:
            require_baseline_groups(design, rows, arm - arms[0])
        weights = (weights * arms)[(weights * arms).any(1)]
    weights = weights / weights.sum(1, keepdim=True)
    mean = weights @ cells.T
    influence = ((cells - mean[..., None]) * (weights / rows.copies.sqrt())[:, None]).flatten(0, 1)
    return Averages(mean.reshape(-1, 1), influence @ influence.T, mean[0])


def _minimum(
    gain: np.ndarray, shares: np.ndarray, errors: np.ndarray, floor: float, risk: float, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the least mean gain over the types of response that fits the shares, and a lower confidence limit.

    The unknowns are each type's share, the same in each arm by treatment, and how far each observed share is missed.
    By duality the minimum is the greatest of a few linear functions of the shares. The limit holds at once for all
    that are the greatest somewhere near the estimate (Chernozhukov, Lee and Rosen, 2013).
    """
    size, arms = len(shares), np.eye(len(shares) // 4)
    shown = np.kron(arms, scipy.linalg.block_diag(*([1 - own, own] for own in _RESPONSES)))
    matched = np.block([[np.zeros((size, 4)), shown, np.eye(size), -np.eye(size)], [np.ones(4), np.zeros(4 * size)]])
    within = np.hstack([-np.tile(np.eye(4), (len(arms), 1)), np.kron(arms, np.tile(np.eye(4), 2))])
    within = np.pad(within, ((0, 0), (0, 2 * size)))
    cost = np.concatenate([gain, np.zeros(2 * size), np.full(2 * size, _PRICE_OF_A_MISS)])
    # Scaling the shares down leads away from the instrumental inequality, where the dual has needlessly steep pieces.
    scales = 1 - (4 * np.linalg.norm(errors, axis=0).max() * rng.random((_TRIALS, 1))).clip(max=0.5)
    nearby = [shares, *(scales * (shares + 2 * rng.standard_normal((_TRIALS, len(errors))) @ errors)).clip(min=0)]
    solved = [scipy.optimize.linprog(cost, within, np.zeros(size), matched, [*near, 1]) for near in nearby]
    matching = [found for found in solved if gain.any() and found.x[-2 * size :].sum() < _ROUNDING]
    duals = np.unique(np.round([found.eqlin.marginals for found in matching or solved], 9), axis=0)
    moves = errors @ duals[:, :-1].T
    spread = np.linalg.norm(moves, axis=0)
    largest = (rng.standard_normal((_DRAWS, len(errors))) @ moves / spread.clip(min=1e-300)).max(1)
    limit = (duals @ [*shares, 1] - np.quantile(largest, 1 - risk) * np.hypot(spread, floor)).max()
    return float(gain @ solved[0].x[:4]), float(limit)
