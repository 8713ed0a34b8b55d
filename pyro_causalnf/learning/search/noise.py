"""Moves that refine the noise of a numeric candidate. Each returns what it was given unless it finds better."""

from torch import Tensor

from pyro_causalnf.learning.search.candidate import Candidate
from pyro_causalnf.learning.search.regression import Fit, Problem
from pyro_causalnf.learning.search.residuals import Residuals
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.regressor import Regressor

__all__ = ["leaning", "scaled", "shaped"]


def shaped(candidate: Candidate[Numeric], max_steps: int = 25) -> Candidate[Numeric]:
    """Give the noise the shape that its residuals now show, or none."""
    shape = Residuals(candidate).shape()
    if shape is not None:
        return candidate.or_richer(candidate.changed("shape", max_steps, shape=shape))
    return (
        candidate if candidate.mechanism.shape is None else candidate.changed("shape", shape=None).or_richer(candidate)
    )


def scaled(candidate: Candidate[Numeric]) -> Candidate[Numeric]:
    """Let the scale depend on the parents if the size of the noise does, and otherwise not."""
    for _ in range(2):
        residuals = Residuals(candidate)
        fit = _explain(candidate, residuals.log_scale, residuals.size())
        if fit is None:
            if candidate.mechanism.log_scale.is_constant:
                return candidate
            return candidate.changed("scale", log_scale=Regressor.constant(residuals.log_scale.mean())).or_richer(
                candidate
            )
        before, candidate = candidate, candidate.or_richer(candidate.changed("scale", log_scale=fit.regressor()))
        # A large move changes what the residuals show.
        if candidate.score < before.score + 0.05 * candidate.rows.total:
            break
    return candidate


def leaning(candidate: Candidate[Numeric]) -> Candidate[Numeric]:
    """Let the skew and the tails depend on the parents, if the third and fourth moments of the noise do."""
    noise = Residuals(candidate).noise.clamp(-3.5, 3.5)
    square = noise.square()
    moments = {"skew": noise * (square - 3) / 6, "lightness": -(square * (square - 6) + 3) / 24}
    for name, moment in moments.items():
        if (fit := _explain(candidate, 0.0, moment)) is not None:
            candidate = candidate.or_richer(candidate.changed(name, 25, **{name: fit.regressor()}))
    return candidate


def _explain(candidate: Candidate[Numeric], current: Tensor | float, step: Tensor) -> Fit | None:
    """Regress a parameter's one-step estimate on the parents. Returns nothing if a constant will do."""
    rows = candidate.rows
    if not rows.parents:
        return None
    inputs, weight = candidate.mechanism.inputs.confine(candidate.inputs), rows.counts / (step.var() + 1e-9)
    problem = Problem(inputs, current + step, weight, rows.total, known_variance=True)
    fit = candidate.noise_search.fit(problem, networks=False)
    return fit if fit.dof > 1.01 else None
