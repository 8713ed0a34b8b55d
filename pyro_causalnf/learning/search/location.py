"""The first candidate of a numeric node: its link, a location by least squares, and normal noise of constant scale."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pyro_causalnf.learning.search.candidate import Candidate
from pyro_causalnf.learning.search.regression import Problem, fit_line
from pyro_causalnf.learning.search.residuals import MIN_ROWS_FOR_SHAPE
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.grid import Grid
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.mechanisms.scalar.spline import Spline
from pyro_causalnf.mechanisms.scalar.stages import Link
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.rows import centre_and_spread

__all__ = ["blank", "first_candidate", "links", "optimism"]

_OUTLYING = 4.0  # residuals beyond this many robust standard deviations count for less,
_LEAST_INLIER_SHARE = 0.7  # if that cuts the squared error to under this share
_SD_PER_MAD = 1.4826  # of a normal distribution
_ROUNDING_SD = 0.1  # keeps an integer's starting scale above zero
_STARTING_STEPS = 10  # where least squares is not yet the maximum of the likelihood


def links(domain: Domain, rows: Rows) -> list[Link]:
    """Return a link that is straight over the data and, for a bounded node, one that is logarithmic over them."""
    value = rows.value
    offered = [Link()]
    if math.isfinite(domain.lower) or math.isfinite(domain.upper):
        # Rounding already keeps an integer within its bounds; one step out makes room for a logarithm.
        margin = 1.0 if domain.kind == "integer" else 0.0
        lower, upper = domain.lower - margin, domain.upper + margin
        near, far = rows.quantiles(torch.minimum(value - lower, upper - value), value.new_tensor([0.005, 0.995]))
        straight = Link() if margin else Link(lower, upper, knee=float(near.clamp(min=far * 1e-6)) / 8)
        offered = [straight, Link(lower, upper, knee=4 * float(far))]
    return [Link(link.lower, link.upper, link.knee, *centre_and_spread(link(value)[0])) for link in offered]


def blank(
    domain: Domain,
    parents: Mapping[str, Domain],
    link: Link,
    rows: Rows,
    generator: torch.Generator,
    grid: Grid | None = None,
) -> Candidate[Numeric]:
    """Return a candidate with nothing fitted yet."""
    location, log_scale = map(Regressor.constant, rows.value.new_zeros(2))
    return Candidate.of(Numeric(rows.inputs(parents), domain, link, location, log_scale, grid=grid), rows, generator)


def first_candidate(
    candidate: Candidate[Numeric], warp: Spline | None = None, networks: bool = True, robust: bool = True
) -> Candidate[Numeric]:
    """Fit the location and a constant scale from scratch, after warping the value if a warp is given.

    A `robust` fit sets outliers aside. It is only a start, for a shape that will take them in.
    """
    rows, is_rounded = candidate.rows, candidate.mechanism.is_rounded
    target = candidate.mechanism.link(rows.value)[0]
    target = target if warp is None else warp(target)[0]
    search = candidate.search.restarted()
    plain = problem = Problem(candidate.inputs, target, rows.counts, rows.total)
    fit = fit_line(problem)
    for _ in range(3 if robust and rows.total >= MIN_ROWS_FOR_SHAPE else 0):
        problem = _downweighted(plain, fit.prediction)
        if problem is plain:
            break
        fit = fit_line(problem)
    if problem is not plain:
        # What was an outlier to a line may lie on a curve.
        problem = _downweighted(plain, search.fit(problem, networks=False).prediction)
    fit = search.fit(problem, networks)

    variance = problem.variance(problem.squared_error(fit.prediction), fit.dof)
    variance += candidate.mechanism.domain.discrete * (_ROUNDING_SD / candidate.mechanism.link.spread) ** 2
    log_scale = Regressor.constant(target.new_tensor(math.log(variance) / 2 - optimism(fit.dof, rows)))
    max_steps = _STARTING_STEPS if is_rounded or warp is not None else 0
    candidate = replace(candidate, search=search, is_robust=problem is not plain)
    return candidate.with_location(fit, max_steps, log_scale=log_scale, warp=warp)


def optimism(dof: float, rows: Rows) -> float:
    """Return by how much the log-scale of residuals is smaller on the fitted rows than on new ones."""
    return -math.log1p(-min(dof / rows.total, 0.9)) / 2


def _downweighted(problem: Problem, prediction: Tensor) -> Problem:
    """Down-weight the outliers as a robust M-estimator does, if they would sway least squares."""
    residual = problem.target - prediction
    sizes = residual.abs()
    # Outliers are few, however alike the other rows are.
    nine_tenths = sizes.kthvalue(math.ceil(0.9 * len(sizes))).values
    limit = nine_tenths.clamp(min=_OUTLYING * _SD_PER_MAD * float(sizes.median()) + 1e-9)
    weight = (limit / sizes).clamp(max=1).square()
    matters = weight @ residual.square() < _LEAST_INLIER_SHARE * residual @ residual
    return replace(problem, weight=problem.weight * weight) if matters else problem
