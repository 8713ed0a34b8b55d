"""Fitting a continuous or integer node: a location first, then each stage of noise that earns its place."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.numeric import Numeric
from pyro_causalnf.mechanisms.regressor import Regressor
from pyro_causalnf.mechanisms.spline import Spline
from pyro_causalnf.mechanisms.stages import Link
from pyro_causalnf.training.node.draft import Draft
from pyro_causalnf.training.node.residuals import Residuals
from pyro_causalnf.training.node.rows import Rows, centre_and_spread
from pyro_causalnf.training.regression import Fit, Problem, Search
from pyro_causalnf.training.regression.basis import Basis

__all__ = ["fit_numeric"]

# Nats by which a new stage must raise the score.
_MARGIN = 2.0
# Rounding is ignored while fitting if no value holds more than this share of the rows.
_NEGLIGIBLE_SHARE = 0.01
# Residuals beyond this many robust standard deviations count for less while the location is first found.
_OUTLYING = 4.0


def fit_numeric(domain: Domain, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator) -> Numeric:
    """Choose the stages of a `Numeric` mechanism and fit them."""
    is_fine = domain.kind == "integer" and rows.value.unique(return_counts=True)[1].max() < _NEGLIGIBLE_SHARE * len(rows)
    inputs = rows.inputs(parents)
    matrix = inputs(rows.parents)[0].expand(-1, len(rows))
    zero = rows.value.new_zeros(())
    fitted_domain = Domain() if is_fine else domain
    blanks = [
        Draft(
            Numeric(inputs, fitted_domain, link, Regressor.constant(zero), Regressor.constant(zero)),
            rows,
            matrix,
            Search(generator),
        )
        for link in _links(domain, rows)
    ]
    if len(blanks) > 1:
        first, second = (_shaped(_start(blank, networks=False), max_steps=3) for blank in blanks)
        blanks = [blanks[second.score > first.score + _MARGIN]]
    draft = _with_noise(_start(blanks[0]))

    # Noise that went through a nonlinearity shows up as spread that varies with the location.
    if not draft.leaf.log_scale.is_constant and (warp := Residuals(draft).steadying_warp()) is not None:
        rough = _start(replace(blanks[0], search=Search(generator)), warp, networks=False)
        if _is_promising(rough, draft):
            draft = draft.or_better(_with_noise(rough, relocate=True), _MARGIN)
    if parents and (draft.leaf.shape is not None or not draft.leaf.log_scale.is_constant):
        draft = _leaning(draft)
    draft.leaf.domain = domain
    return draft.leaf


def _is_promising(rough: Draft[Numeric], draft: Draft[Numeric]) -> bool:
    return True


def _links(domain: Domain, rows: Rows) -> list[Link]:
    """Offer a link that is straight over the data and, for a bounded node, one that is logarithmic over them."""
    value = rows.value
    # Rounding already keeps an integer within its bounds; one step out makes room for a logarithm.
    gap = 1.0 if domain.kind == "integer" else 0.0
    bounded = Link(domain.lower - gap, domain.upper + gap)
    if math.isinf(domain.lower) and math.isinf(domain.upper):
        links = [bounded]
    else:
        distance = torch.minimum(value - bounded.lower, bounded.upper - value)
        near, far = rows.quantiles(distance, value.new_tensor([0.005, 0.995])).tolist()
        straight = Link() if gap else replace(bounded, knee=max(near, far * 1e-6) / 2)
        links = [straight, replace(bounded, knee=4 * far)]
    return [replace(link, **dict(zip(("centre", "spread"), centre_and_spread(link(value)[0]), strict=True))) for link in links]


def _start(blank: Draft[Numeric], warp: Spline | None = None, networks: bool = True) -> Draft[Numeric]:
    """Fit the location by least squares, and a constant scale."""
    rows = blank.rows
    target = blank.leaf.link(rows.value)[0]
    target = target if warp is None else warp(target)[0]
    problem = Problem(blank.inputs, target, rows.counts, rows.total)
    fit = Basis(problem, sparse=False, curved=False).linear()
    for _ in range(3):
        if (trust := _trust(target - fit.prediction)) is None:
            break
        problem = replace(problem, weight=rows.counts * trust)
        fit = Basis(problem, sparse=False, curved=False).linear()
    if rows.parents:
        fit = blank.search.fit(problem, networks)
    variance = problem.variance(problem.squared_error(fit.prediction), fit.freedom)
    if blank.leaf.domain.discrete:
        variance += (0.1 / blank.leaf.link.spread) ** 2
    log_scale = Regressor.constant(target.new_tensor(variance).log() / 2)
    is_exact = warp is None and not blank.leaf.domain.discrete
    return blank.located(fit, 0 if is_exact else 10, log_scale=log_scale, warp=warp)


def _trust(residual: Tensor) -> Tensor | None:
    """Down-weight outliers, if there are enough of them to sway least squares."""
    limit = _OUTLYING * 1.4826 * (residual - residual.median()).abs().median() + 1e-9
    trust = (limit / residual.abs()).clamp(max=1).square()
    return trust if trust @ residual.square() < 0.7 * residual @ residual else None


def _with_noise(draft: Draft[Numeric], relocate: bool = False) -> Draft[Numeric]:
    """Alternate between the noise and the location: each is easier to see once the other is right."""
    relocate = relocate or draft.leaf.domain.discrete
    for _ in range(3):
        before = draft
        draft = _scaled(_shaped(draft))
        if not draft.rows.parents or (draft.score < before.score + 10 and not relocate):
            break
        is_normal = draft.leaf.shape is None and not draft.leaf.domain.discrete
        before, draft = draft, draft.or_better(draft.relocated(known_variance=not is_normal))
        relocate = False
        if draft.score < before.score + 10 and draft.leaf.log_scale.is_constant:
            break
    return draft


def _shaped(draft: Draft[Numeric], max_steps: int = 25) -> Draft[Numeric]:
    """Give the noise the shape that its residuals now show, or none."""
    shape = Residuals(draft).shape()
    if shape is not None:
        return draft.or_better(draft.changed("shape", max_steps, shape=shape), _MARGIN * (draft.leaf.shape is None))
    return draft if draft.leaf.shape is None else draft.changed("shape", shape=None).or_better(draft, _MARGIN)


def _scaled(draft: Draft[Numeric]) -> Draft[Numeric]:
    """Let the scale depend on the parents, if the size of the noise does."""
    if not draft.rows.parents:
        return draft
    for _ in range(3):
        residuals = Residuals(draft)
        fit = _explain(draft, residuals.log_scale, (residuals.noise.square().clamp(max=16) - 1) / 2, 2.0)
        if fit is None:
            break
        before, draft = draft, draft.or_better(draft.changed("scale", log_scale=fit.regressor()), _MARGIN)
        if draft.leaf.shape is not None and draft is not before:
            draft = _shaped(draft)
        if draft.score < before.score + 30:
            break
    return draft


def _leaning(draft: Draft[Numeric]) -> Draft[Numeric]:
    """Let the skew and the tails depend on the parents, if the third and fourth moments of the noise do."""
    noise = Residuals(draft).noise.clamp(-3.5, 3.5)
    square = noise.square()
    moments = {"skew": noise * (square - 3) / 6, "lightness": -(square * (square - 6) + 3) / 24}
    for name, moment in moments.items():
        fit = _explain(draft, noise.new_zeros(()), moment, 1 / float(moment.var() + 1e-9))
        if fit is not None:
            draft = draft.or_better(draft.changed(name, **{name: fit.regressor()}), 2 * _MARGIN)
    return draft


def _explain(draft: Draft[Numeric], current: Tensor, step: Tensor, precision: float) -> Fit | None:
    """Regress a parameter's one-step estimate on the parents. Returns nothing if a constant will do."""
    rows = draft.rows
    problem = Problem(draft.inputs, current + step, rows.counts * precision, rows.total, known_variance=True)
    fit = Search(draft.search.generator, sparse=True).fit(problem, networks=False)
    return fit if fit.freedom > 1.01 else None
