"""Giving an arm a model of its own, where it covers only a corner of the table and does not follow the other rows.

A pooled fit would carry the other rows' trends, plus noisy corrections to them, out to where the arm has no rows.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pyro_causalnf.learning.search.newton import maximise
from pyro_causalnf.learning.search.regression import Problem, fit_line
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.arms import SeparateArm
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.regression import SearchedMechanism
from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.mechanisms.scalar.stages import Link
from pyro_causalnf.mechanisms.scalar.terms import HELD_AT_ZERO, Affine
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.rows import centre_and_spread

__all__ = ["fit_by_arm"]

_LEAST_ROWS = 30  # fewer cannot show that they differ
_EDGE, _LEAST_SHARE_BEYOND = 0.05, 0.3  # an arm covers a corner if so many rows lie beyond one of its outer 5%
_CLEAR_Z = 3.0  # standard errors


def fit_by_arm(
    fit: Callable[[Mapping[str, Domain], Rows], SearchedMechanism], parents: Mapping[str, Domain], rows: Rows
) -> SearchedMechanism:
    """Call `fit` on all the rows and, if some arm calls for it, on that arm's rows and its few parents."""
    pooled = fit(parents, rows)
    binary = [name for name, domain in parents.items() if len(domain.levels) == 2]
    if pooled.domain.levels or not binary or len(parents) < 2 or next(pooled.regressions(), None) is None:
        return pooled
    reader = rows.inputs(parents)
    inputs, (centre, spread) = reader(rows.parents)[0], centre_and_spread(rows.value)
    target = (rows.value - centre) / spread
    trend = fit_line(Problem(inputs, target, rows.counts, rows.total))
    departures, places = {}, reader.places()
    for name in binary:
        others = trend.prediction - trend.terms[0].weight[1 + places[name]] * inputs[places[name]]
        for level in parents[name].levels:
            if _is_in_corner(others, arm := rows.parents[name] == level, rows):
                departures[name, level] = float(_z(others[None, arm], (target - others)[arm], rows.counts[arm]))
    if max(departures.values(), default=0) < _CLEAR_Z:
        return pooled

    name, level = max(departures, key=departures.__getitem__)
    arm = rows.parents[name] == level
    own_rows, matters = rows[arm], _z(inputs[:, arm], target[arm], rows.counts[arm]) > _CLEAR_Z
    flags = matters.tensor_split(list(places.values())[1:])
    kept = {parent: parents[parent] for parent, own_flags in zip(parents, flags, strict=True) if own_flags.any()}
    own = fit(kept, own_rows.with_parents(kept))
    # The pooled fit can have matched the arm's noise by about a nat per input.
    if own_rows.total * (own_rows.mean_log_density(pooled) - own_rows.mean_log_density(own)) > len(inputs):
        return pooled
    dropped = {parent: domain for parent, domain in parents.items() if parent not in kept and parent != name}
    (other_level,) = set(parents[name].levels) - {level}
    mechanism = SeparateArm(pooled, name, level, other_level, own, _tilt(dropped, own_rows.with_parents(dropped)))
    mechanism.history = (*pooled.history, ("arm", rows.mean_log_density(mechanism)))
    return mechanism


def _is_in_corner(trend: Tensor, arm: Tensor, rows: Rows) -> bool:
    """Whether many rows lie beyond the arm's along the other parents' trend."""
    if not _LEAST_ROWS <= float(rows.counts[arm].sum()) <= rows.total / 2:
        return False
    low, high = rows[arm].quantiles(trend[arm], trend.new_tensor([_EDGE, 1 - _EDGE]))
    return any(rows.counts[beyond].sum() > _LEAST_SHARE_BEYOND * rows.total for beyond in (trend < low, trend > high))


def _z(features: Tensor, target: Tensor, counts: Tensor) -> Tensor:
    """Return the size of the target's slope on each feature alone, in standard errors."""
    features, target = (each - (each @ counts / counts.sum())[..., None] for each in (features, target))
    variances = (features.square() @ counts) * (target.square() @ counts) / counts.sum()
    return ((features * target) @ counts / variances.clamp(min=1e-12).sqrt()).abs()


def _tilt(parents: Mapping[str, Domain], rows: Rows) -> Numeric:
    """Return a line that is zero, with the posterior that it would have for standard normal noise on these rows."""
    inputs = rows.inputs(parents)
    precision = torch.cat([rows.value.new_full((1,), HELD_AT_ZERO), torch.ones_like(inputs.centre[:, 0])])
    location = Regressor([Affine(torch.zeros_like(precision), precision)])
    tilt = Numeric(inputs, Domain(), Link(), location, Regressor.constant(precision.new_zeros(())))
    maximise(tilt, rows.with_value(torch.ones_like(rows.value)), 0, 0)
    return tilt
