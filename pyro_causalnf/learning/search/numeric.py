"""Fitting a continuous or integer node: a location first, then each stage of noise that earns its place."""

from collections.abc import Mapping

import torch

from pyro_causalnf.learning.search.candidate import Candidate
from pyro_causalnf.learning.search.derivatives import working_response
from pyro_causalnf.learning.search.design import Design
from pyro_causalnf.learning.search.location import first_candidate, links, optimism
from pyro_causalnf.learning.search.noise import leaning, scaled, shaped
from pyro_causalnf.learning.search.regression import fit_line
from pyro_causalnf.learning.search.residuals import Residuals
from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.mechanisms.scalar.centred import Centred
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.mechanisms.scalar.reshaped import Reshaped
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.rows import bulk_range

__all__ = ["error_rows", "fit_numeric", "noise_rows"]

# Rounding is ignored while fitting if no value holds more than this share of the rows.
_NEGLIGIBLE_SHARE = 0.01
# Beyond this, residuals show more of the fit than of the noise, and only a constant normal noise is safe.
_MOST_DOF_PER_ROW = 0.17
# How many times the information of least squares a shape must give before it may move the location off the mean.
_WORTHWHILE_EFFICIENCY = 1.6
_MOST_ROWS_TO_TRY_LINKS_FULLY = 3000
# A node with less noise than this is a function of its parents.
_LOG_SCALE_OF_ROUNDING = -14.0


def fit_numeric(domain: Domain, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator) -> Mechanism:
    """Choose the stages of a `Numeric` mechanism and fit them."""
    candidate = _start(domain, parents, rows, generator)
    has_noise = candidate.mechanism.log_scale.affine.weight[0] > _LOG_SCALE_OF_ROUNDING
    if has_noise and candidate.location_dof < _MOST_DOF_PER_ROW * rows.total:
        candidate = _straightened(_with_noise(candidate))
        candidate = candidate if candidate.mechanism.shape is None else leaning(candidate)

    mechanism: Mechanism
    if _shape_varies(candidate.mechanism):
        base = _finished(candidate, domain)
        mechanism = Centred(base, _start(Domain(), parents, error_rows(base, rows), generator).finished())
    elif not domain.discrete and _shape_hardly_helps(candidate):
        base = _finished(candidate.changed("mean", shape=None), domain)
        mechanism = Reshaped(base, shaped(_start(Domain(), {}, noise_rows(base, rows), generator)).finished())
    else:
        return _finished(candidate, domain)
    mechanism.history = (*candidate.mechanism.history, ("mean", rows.mean_log_density(mechanism)))
    return mechanism


def error_rows(base: Numeric, rows: Rows) -> Rows:
    """Return the rows that the error of a `Centred` mechanism is fitted on: residuals, in units of the noise."""
    distribution = base(rows.parents)
    mean, slope = torch.zeros_like(rows.value), torch.zeros_like(rows.value)
    for noise, mass in zip(*distribution.quadrature(), strict=True):
        share = mass * distribution.from_noise(noise).detach()
        mean += share
        slope += noise * share
    return Rows(rows.parents, (rows.value - mean) / slope.clamp(min=1e-3 * base.link.spread), rows.weight)


def noise_rows(base: Numeric, rows: Rows) -> Rows:
    """Return the rows that the noise of a `Reshaped` mechanism is fitted on."""
    return Rows({}, base(rows.parents).to_noise(rows.value).detach(), rows.weight)


def _shape_varies(mechanism: Numeric) -> bool:
    """Whether the shape of the noise depends on the parents: outright, or through a warp that a scale offsets."""
    return mechanism.has_varying_shape or (
        mechanism.shape is not None and mechanism.warp is not None and not mechanism.log_scale.is_constant
    )


def _shape_hardly_helps(candidate: Candidate[Numeric]) -> bool:
    """Whether the noise has a learnt shape, but one that pins the location down little better than least squares."""
    mechanism = candidate.mechanism
    if not mechanism.parents or mechanism.shape is None or mechanism.warp is not None:
        return False
    residuals, (step, curvature) = Residuals(candidate), working_response(Design(mechanism, candidate.rows))
    score = step * curvature * residuals.log_scale.exp()
    return bool(score.square().mean() * residuals.standardised.var() < _WORTHWHILE_EFFICIENCY)


def _finished(candidate: Candidate[Numeric], domain: Domain) -> Numeric:
    mechanism = candidate.finished()
    mechanism.domain = domain
    mechanism.log_scale.affine.weight[0] += optimism(candidate.location_dof, candidate.rows)
    if not mechanism.log_scale.is_constant:
        # In a corner that holds few rows the fitted scale may collapse, and abduction divides by it.
        low, high = bulk_range(Residuals(candidate).log_scale)
        mechanism.log_scale_range = (max(low - 0.3, mechanism.log_scale_range[0]), high + 0.3)
    return mechanism


def _start(domain: Domain, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator) -> Candidate[Numeric]:
    """Make the first candidate, with the link that suits the rows."""
    is_fine = domain.discrete and rows.value.unique(return_counts=True)[1].max() < _NEGLIGIBLE_SHARE * len(rows)
    fitted_domain, inputs, zero = Domain() if is_fine else domain, rows.inputs(parents), rows.value.new_zeros(())
    leaves = [
        Numeric(inputs, fitted_domain, link, Regressor.constant(zero), Regressor.constant(zero))
        for link in links(domain, rows)
    ]
    is_quick = len(leaves) > 1 and len(rows) > _MOST_ROWS_TO_TRY_LINKS_FULLY
    candidates = [
        first_candidate(Candidate.of(mechanism, rows, generator), networks=not is_quick) for mechanism in leaves
    ]
    if len(candidates) == 1:
        return candidates[0]
    # A learnt shape can make either link fit, so a tie goes to the one under which the noise is more nearly normal.
    straight, logarithmic = candidates
    favourite, other = (logarithmic, straight) if logarithmic.score > straight.score + 5 else (straight, logarithmic)
    challenger = shaped(other, max_steps=5)
    candidate = other if shaped(favourite, max_steps=5).or_richer(challenger) is challenger else favourite
    return first_candidate(candidate) if is_quick else candidate


def _with_noise(plain: Candidate[Numeric]) -> Candidate[Numeric]:
    """Grow the noise on the value as it is and, if that looks promising, on a warped value too."""
    straight = scaled(plain)
    # Noise that went through a nonlinearity shows up as spread that varies with the location.
    warp, promise = (None, 0.0) if straight is plain else Residuals(plain).steadying_warp()
    if warp is None or promise < (straight.score - plain.score) / 4:
        return _refined(shaped(straight))
    warped = first_candidate(plain, warp)
    warped = scaled(warped.or_better(warped.relocated(known_variance=plain.mechanism.domain.discrete)))
    straight, warped = shaped(straight), shaped(warped)
    if abs(straight.score - warped.score) > 10 + 0.005 * plain.rows.total:
        return _refined(straight.or_richer(warped))
    return _refined(straight).or_richer(_refined(warped))


def _refined(candidate: Candidate[Numeric]) -> Candidate[Numeric]:
    """Alternate between the location and the noise: each is easier to see once the other is right."""
    for _ in range(3):
        mechanism, before = candidate.mechanism, candidate
        is_normal = mechanism.shape is None and not mechanism.domain.discrete
        if not mechanism.parents or (is_normal and mechanism.log_scale.is_constant and mechanism.warp is None):
            break
        candidate = scaled(candidate.or_better(candidate.relocated(known_variance=not is_normal)))
        if candidate.score > before.score + 5:
            candidate = shaped(candidate)
        if candidate.score < before.score + 10 + candidate.location_dof:
            break
    return candidate


def _straightened(candidate: Candidate[Numeric]) -> Candidate[Numeric]:
    """Go back to a linear location if, now that the noise is understood, it does about as well."""
    if len(candidate.mechanism.location.terms) == 1 or candidate.mechanism.shape is None:
        return candidate
    problem = candidate.location_problem()
    line = fit_line(problem)
    loss = problem.squared_error(line.prediction) - problem.squared_error(candidate.location())
    return (
        candidate if loss > 6 * candidate.location_dof + 20 else candidate.located(line).or_better(candidate, margin=4)
    )
