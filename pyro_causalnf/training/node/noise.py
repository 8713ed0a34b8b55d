"""Moves that refine the noise of a numeric draft. Each returns the draft it was given unless it finds better."""

from torch import Tensor

from pyro_causalnf.mechanisms.numeric import Numeric
from pyro_causalnf.mechanisms.regressor import Regressor
from pyro_causalnf.training.node.draft import Draft
from pyro_causalnf.training.node.residuals import Residuals
from pyro_causalnf.training.regression import Fit, Problem

__all__ = ["leaning", "scaled", "shaped"]


def shaped(draft: Draft[Numeric], max_steps: int = 25) -> Draft[Numeric]:
    """Give the noise the shape that its residuals now show, or none."""
    shape = Residuals(draft).shape()
    if shape is not None:
        return draft.or_richer(draft.changed("shape", max_steps, shape=shape))
    return draft if draft.leaf.shape is None else draft.changed("shape", shape=None).or_richer(draft)


def scaled(draft: Draft[Numeric]) -> Draft[Numeric]:
    """Let the scale depend on the parents if the size of the noise does, and otherwise not."""
    for _ in range(2):
        residuals = Residuals(draft)
        fit = _explain(draft, residuals.log_scale, residuals.size())
        if fit is None:
            if draft.leaf.log_scale.is_constant:
                return draft
            return draft.changed("scale", log_scale=Regressor.constant(residuals.log_scale.mean())).or_richer(draft)
        before, draft = draft, draft.or_richer(draft.changed("scale", log_scale=fit.regressor()))
        # A large move changes what the residuals show.
        if draft.score < before.score + 0.05 * draft.rows.total:
            break
    return draft


def leaning(draft: Draft[Numeric]) -> Draft[Numeric]:
    """Let the skew and the tails depend on the parents, if the third and fourth moments of the noise do."""
    noise = Residuals(draft).noise.clamp(-3.5, 3.5)
    square = noise.square()
    moments = {"skew": noise * (square - 3) / 6, "lightness": -(square * (square - 6) + 3) / 24}
    for name, moment in moments.items():
        if (fit := _explain(draft, 0.0, moment)) is not None:
            draft = draft.or_richer(draft.changed(name, 25, **{name: fit.regressor()}))
    return draft


def _explain(draft: Draft[Numeric], current: Tensor | float, step: Tensor) -> Fit | None:
    """Regress a parameter's one-step estimate on the parents. Returns nothing if a constant will do."""
    rows = draft.rows
    if not rows.parents:
        return None
    inputs, weight = draft.leaf.inputs.confine(draft.inputs), rows.counts / (step.var() + 1e-9)
    problem = Problem(inputs, current + step, weight, rows.total, known_variance=True)
    fit = draft.noise_search.fit(problem, networks=False)
    return fit if fit.freedom > 1.01 else None
