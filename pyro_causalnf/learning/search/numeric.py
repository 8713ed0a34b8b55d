"""Fitting a continuous or integer node: a location first, then each stage of the noise that raises the score."""

from collections.abc import Mapping

import torch

from pyro_causalnf.learning.search.averaging import with_averaged_ramps
from pyro_causalnf.learning.search.candidate import Candidate
from pyro_causalnf.learning.search.curvature import scoring_step
from pyro_causalnf.learning.search.design import Design
from pyro_causalnf.learning.search.grid import NEGLIGIBLE_SHARE, find_grid
from pyro_causalnf.learning.search.location import blank, first_candidate, links, optimism
from pyro_causalnf.learning.search.noise import with_centred_noise, with_scale, with_shape, with_varying_shape
from pyro_causalnf.learning.search.regression import fit_line
from pyro_causalnf.learning.search.residuals import Residuals
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.reshaped import Reshaped
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.rows import bulk_range

__all__ = ["fit_numeric"]

# In standard deviations of the noise. With wider cells, rounding is much of a continuous noise, and is fitted so.
_WIDEST_CELL = 1.5
# Beyond this, residuals show more of the fit than of the noise, and only a constant normal noise is safe.
_MOST_DOF_PER_ROW = 0.17
# How many times the information of least squares a shape must give before it may move the location off the mean.
_WORTHWHILE_EFFICIENCY = 1.6
# To save time, links are compared without networks above this many rows, and with roughly fitted shapes.
_MOST_ROWS_TO_TRY_LINKS_FULLY, _TRIAL_STEPS = 3000, 5
# A node with less noise than this is a function of its parents.
_LOG_SCALE_OF_ROUNDING = -14.0
# How far the log-scale may go beyond its range over the bulk of the rows.
_LOG_SCALE_SLACK = 0.3
# Differences in score, in nats: one that is unlikely to be chance, and one that further steps are unlikely to undo.
_CLEAR_GAIN, _LARGE_GAIN, _LARGE_GAIN_PER_ROW = 5, 10, 0.005
# A warp is tried if it is expected to gain this share of what a varying scale did. The forecast is rough.
_LEAST_SHARE_OF_WARP = 0.25
# A curve must beat a line by these nats. No line is tried if it adds this much squared error, plus some per dof.
_CURVE_MARGIN, _HOPELESS_LOSS, _HOPELESS_LOSS_PER_DOF = 4, 20, 6


def fit_numeric(
    domain: Domain, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator
) -> Numeric | Reshaped:
    """Choose the stages of a `Numeric` mechanism and fit them."""
    candidate = _start(domain, parents, rows, generator)
    has_noise = candidate.mechanism.log_scale.affine.weight[0] > _LOG_SCALE_OF_ROUNDING
    if has_noise and candidate.location_dof < _MOST_DOF_PER_ROW * rows.total:
        candidate = _linear_if_enough(_with_noise(candidate))
        candidate = (
            candidate if candidate.mechanism.shape is None else with_varying_shape(with_centred_noise(candidate))
        )
    if candidate.is_robust and len(candidate.mechanism.history) == 1:
        # No stage took the outliers in, so the mean and the scale must.
        candidate = first_candidate(candidate, robust=False)
    if domain.discrete or not _shape_hardly_helps(candidate):
        return _finished(candidate, domain)
    base = _finished(candidate.changed("mean", shape=None), domain)
    noise = Rows({}, base.spread_noise(rows.parents, rows.value), rows.weight)
    mechanism = Reshaped(base, with_centred_noise(with_shape(_start(Domain(), {}, noise, generator))).finished())
    mechanism.history = (*candidate.mechanism.history, ("mean", rows.mean_log_density(mechanism)))
    return mechanism


def _shape_hardly_helps(candidate: Candidate[Numeric]) -> bool:
    """Whether the noise has a learnt shape, but one that pins the location down little better than least squares."""
    mechanism = candidate.mechanism
    if not mechanism.parents or mechanism.shape is None or mechanism.warp is not None or mechanism.has_varying_shape:
        return False
    residuals, (step, curvature) = Residuals(candidate), scoring_step(Design(mechanism, candidate.rows))
    score = step * curvature * residuals.log_scale.exp()
    return bool(score.square().mean() * residuals.standardised.var() < _WORTHWHILE_EFFICIENCY)


def _finished(candidate: Candidate[Numeric], domain: Domain) -> Numeric:
    candidate = with_averaged_ramps(candidate, candidate.mechanism.shape is not None or candidate.mechanism.is_rounded)
    mechanism = candidate.finished()
    mechanism.domain = domain
    mechanism.log_scale.affine.weight[0] += optimism(candidate.location_dof, candidate.rows)
    if not mechanism.log_scale.is_constant:
        # In a corner that holds few rows the fitted scale may collapse, and abduction divides by it.
        low, high = bulk_range(Residuals(candidate).log_scale)
        mechanism.log_scale_range = (max(low - _LOG_SCALE_SLACK, mechanism.log_scale_range[0]), high + _LOG_SCALE_SLACK)
    return mechanism


def _start(domain: Domain, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator) -> Candidate[Numeric]:
    """Make the first candidate, with the link that suits the rows."""
    is_fine = domain.discrete and rows.value.unique(return_counts=True)[1].max() < NEGLIGIBLE_SHARE * len(rows)
    offered, domain = links(domain, rows), Domain() if is_fine else domain
    grid = None if is_fine else find_grid(domain, rows)
    candidate = _with_best_link([blank(domain, parents, link, rows, generator, grid) for link in offered])
    if grid is None or domain.discrete:
        return candidate
    low, high = candidate.mechanism.recorded(rows.parents).noise_interval(rows.value)
    if (high - low).median() < _WIDEST_CELL:
        return candidate
    return _with_best_link([blank(domain, parents, link, rows, generator) for link in offered])


def _with_best_link(blanks: list[Candidate[Numeric]]) -> Candidate[Numeric]:
    rows = blanks[0].rows
    is_quick = len(blanks) > 1 and len(rows) > _MOST_ROWS_TO_TRY_LINKS_FULLY
    candidates = [first_candidate(candidate, networks=not is_quick) for candidate in blanks]
    if len(candidates) == 1:
        return candidates[0]
    # A learnt shape can make either link fit, so a tie goes to the one under which the noise is more nearly normal.
    straight, logarithmic = candidates
    favourite = straight.unless_beaten(logarithmic, _CLEAR_GAIN)
    other = logarithmic if favourite is straight else straight
    challenger = with_shape(other, _TRIAL_STEPS)
    is_upset = with_shape(favourite, _TRIAL_STEPS).unless_clearly_beaten(challenger) is challenger
    candidate = other if is_upset else favourite
    return first_candidate(candidate) if is_quick else candidate


def _with_noise(plain: Candidate[Numeric]) -> Candidate[Numeric]:
    """Add a scale and a shape to the value as it is and, if that looks promising, to a warped value too."""
    straight = with_scale(plain)
    # Noise that went through a nonlinearity shows up as spread that varies with the location.
    warp, expected_gain = (None, 0.0) if straight is plain else Residuals(plain).variance_stabiliser()
    if warp is None or expected_gain < _LEAST_SHARE_OF_WARP * (straight.score - plain.score):
        return _backfitted(with_shape(straight))
    warped = first_candidate(plain, warp)
    warped = with_scale(warped.unless_beaten(warped.with_new_location(known_variance=plain.mechanism.is_rounded)))
    straight, warped = with_shape(straight), with_shape(warped)
    if abs(straight.score - warped.score) > _LARGE_GAIN + _LARGE_GAIN_PER_ROW * plain.rows.total:
        return _backfitted(straight.unless_clearly_beaten(warped))
    return _backfitted(straight).unless_clearly_beaten(_backfitted(warped))


def _backfitted(candidate: Candidate[Numeric]) -> Candidate[Numeric]:
    """Alternate between the location and the noise: each is easier to see once the other is right."""
    for _ in range(3):
        mechanism, before = candidate.mechanism, candidate
        is_normal = mechanism.shape is None and not mechanism.is_rounded
        if not mechanism.parents or (is_normal and mechanism.log_scale.is_constant and mechanism.warp is None):
            break
        candidate = with_scale(candidate.unless_beaten(candidate.with_new_location(known_variance=not is_normal)))
        if candidate.score > before.score + _CLEAR_GAIN:
            candidate = with_shape(candidate)
        if candidate.score < before.score + _LARGE_GAIN + candidate.location_dof:
            break
    return candidate


def _linear_if_enough(candidate: Candidate[Numeric]) -> Candidate[Numeric]:
    """Go back to a linear location if, now that the noise is understood, it does about as well."""
    if len(candidate.mechanism.location.terms) == 1 or candidate.mechanism.shape is None:
        return candidate
    problem = candidate.location_problem()
    line = fit_line(problem)
    loss = problem.squared_error(line.prediction) - problem.squared_error(candidate.location())
    if loss > _HOPELESS_LOSS_PER_DOF * candidate.location_dof + _HOPELESS_LOSS:
        return candidate
    return candidate.with_location(line).unless_beaten(candidate, _CURVE_MARGIN)
