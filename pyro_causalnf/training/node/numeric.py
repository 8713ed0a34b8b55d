"""Fitting a continuous or integer node: a location first, then each stage of noise that earns its place."""

from collections.abc import Mapping

import torch

from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.mechanisms.centred import Centred
from pyro_causalnf.mechanisms.numeric import Numeric
from pyro_causalnf.mechanisms.regressor import Regressor
from pyro_causalnf.mechanisms.reshaped import Reshaped
from pyro_causalnf.training.node.derivatives import working_response
from pyro_causalnf.training.node.design import Design
from pyro_causalnf.training.node.draft import Draft
from pyro_causalnf.training.node.location import first_draft, links, optimism
from pyro_causalnf.training.node.noise import leaning, scaled, shaped
from pyro_causalnf.training.node.residuals import Residuals
from pyro_causalnf.training.node.rows import Rows, bulk_range
from pyro_causalnf.training.regression import fit_line

__all__ = ["error_rows", "fit_numeric", "noise_rows"]

# Rounding is ignored while fitting if no value holds more than this share of the rows.
_NEGLIGIBLE_SHARE = 0.01
# Beyond this, residuals show more of the fit than of the noise, and only a constant normal noise is safe.
_MOST_FREEDOM_PER_ROW = 0.17
# How many times the information of least squares a shape must give before it may move the location off the mean.
_WORTHWHILE_EFFICIENCY = 1.6
_MOST_ROWS_TO_TRY_LINKS_FULLY = 3000
# A node with less noise than this is a function of its parents.
_LOG_SCALE_OF_ROUNDING = -14.0


def fit_numeric(domain: Domain, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator) -> Mechanism:
    """Choose the stages of a `Numeric` mechanism and fit them."""
    draft = _start(domain, parents, rows, generator)
    has_noise = draft.leaf.log_scale.affine.weight[0] > _LOG_SCALE_OF_ROUNDING
    if has_noise and draft.location_freedom < _MOST_FREEDOM_PER_ROW * rows.total:
        draft = _straightened(_with_noise(draft))
        draft = draft if draft.leaf.shape is None else leaning(draft)

    mechanism: Mechanism
    if _shape_varies(draft.leaf):
        base = _finished(draft, domain)
        mechanism = Centred(base, _start(Domain(), parents, error_rows(base, rows), generator).finished())
    elif not domain.discrete and _shape_hardly_helps(draft):
        base = _finished(draft.changed("mean", shape=None), domain)
        mechanism = Reshaped(base, shaped(_start(Domain(), {}, noise_rows(base, rows), generator)).finished())
    else:
        return _finished(draft, domain)
    mechanism.history = [*draft.leaf.history, ("mean", rows.mean_log_density(mechanism))]
    return mechanism


def error_rows(base: Numeric, rows: Rows) -> Rows:
    """Return the rows that the error of a `Centred` mechanism is fitted on: residuals, in units of the noise."""
    law = base(rows.parents)
    mean, slope = torch.zeros_like(rows.value), torch.zeros_like(rows.value)
    for noise, mass in zip(*law.quadrature(), strict=True):
        share = mass * law.from_noise(noise).detach()
        mean += share
        slope += noise * share
    return Rows(rows.parents, (rows.value - mean) / slope.clamp(min=1e-3 * base.link.spread), rows.weight)


def noise_rows(base: Numeric, rows: Rows) -> Rows:
    """Return the rows that the noise of a `Reshaped` mechanism is fitted on."""
    return Rows({}, base(rows.parents).to_noise(rows.value).detach(), rows.weight)


def _shape_varies(leaf: Numeric) -> bool:
    """Whether the shape of the noise depends on the parents: outright, or through a warp that a scale offsets."""
    return leaf.leans or (leaf.shape is not None and leaf.warp is not None and not leaf.log_scale.is_constant)


def _shape_hardly_helps(draft: Draft[Numeric]) -> bool:
    """Whether the noise has a learnt shape, but one that pins the location down little better than least squares."""
    leaf = draft.leaf
    if not leaf.parents or leaf.shape is None or leaf.warp is not None:
        return False
    residuals, (step, curvature) = Residuals(draft), working_response(Design(leaf, draft.rows))
    score = step * curvature * residuals.log_scale.exp()
    return bool(score.square().mean() * residuals.standardised.var() < _WORTHWHILE_EFFICIENCY)


def _finished(draft: Draft[Numeric], domain: Domain) -> Numeric:
    leaf = draft.finished()
    leaf.domain = domain
    leaf.log_scale.affine.weight[0] += optimism(draft.location_freedom, draft.rows)
    if not leaf.log_scale.is_constant:
        # In a corner that holds few rows the fitted scale may collapse, and abduction divides by it.
        low, high = bulk_range(Residuals(draft).log_scale)
        leaf.log_scale_range = (max(low - 0.3, leaf.log_scale_range[0]), high + 0.3)
    return leaf


def _start(domain: Domain, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator) -> Draft[Numeric]:
    """Make the first draft, with the link that suits the rows."""
    is_fine = domain.discrete and rows.value.unique(return_counts=True)[1].max() < _NEGLIGIBLE_SHARE * len(rows)
    fitted_domain, inputs, zero = Domain() if is_fine else domain, rows.inputs(parents), rows.value.new_zeros(())
    leaves = [
        Numeric(inputs, fitted_domain, link, Regressor.constant(zero), Regressor.constant(zero))
        for link in links(domain, rows)
    ]
    is_quick = len(leaves) > 1 and len(rows) > _MOST_ROWS_TO_TRY_LINKS_FULLY
    drafts = [first_draft(Draft.of(leaf, rows, generator), networks=not is_quick) for leaf in leaves]
    if len(drafts) == 1:
        return drafts[0]
    # A learnt shape can make either link fit, so a tie goes to the one under which the noise is more nearly normal.
    straight, logarithmic = drafts
    favourite, other = (logarithmic, straight) if logarithmic.score > straight.score + 5 else (straight, logarithmic)
    challenger = shaped(other, max_steps=5)
    draft = other if shaped(favourite, max_steps=5).or_richer(challenger) is challenger else favourite
    return first_draft(draft) if is_quick else draft


def _with_noise(plain: Draft[Numeric]) -> Draft[Numeric]:
    """Grow the noise on the value as it is and, if that looks promising, on a warped value too."""
    straight = scaled(plain)
    # Noise that went through a nonlinearity shows up as spread that varies with the location.
    warp, promise = (None, 0.0) if straight is plain else Residuals(plain).steadying_warp()
    if warp is None or promise < (straight.score - plain.score) / 4:
        return _refined(shaped(straight))
    warped = first_draft(plain, warp)
    warped = scaled(warped.or_better(warped.relocated(known_variance=plain.leaf.domain.discrete)))
    straight, warped = shaped(straight), shaped(warped)
    if abs(straight.score - warped.score) > 10 + 0.005 * plain.rows.total:
        return _refined(straight.or_richer(warped))
    return _refined(straight).or_richer(_refined(warped))


def _refined(draft: Draft[Numeric]) -> Draft[Numeric]:
    """Alternate between the location and the noise: each is easier to see once the other is right."""
    for _ in range(3):
        leaf, before = draft.leaf, draft
        is_normal = leaf.shape is None and not leaf.domain.discrete
        if not leaf.parents or (is_normal and leaf.log_scale.is_constant and leaf.warp is None):
            break
        draft = scaled(draft.or_better(draft.relocated(known_variance=not is_normal)))
        if draft.score > before.score + 5:
            draft = shaped(draft)
        if draft.score < before.score + 10 + draft.location_freedom:
            break
    return draft


def _straightened(draft: Draft[Numeric]) -> Draft[Numeric]:
    """Go back to a linear location if, now that the noise is understood, it does about as well."""
    if len(draft.leaf.location.terms) == 1 or draft.leaf.shape is None:
        return draft
    problem = draft.location_problem()
    line = fit_line(problem)
    loss = problem.squared_error(line.prediction) - problem.squared_error(draft.location())
    return draft if loss > 6 * draft.location_freedom + 20 else draft.located(line).or_better(draft, margin=4)
