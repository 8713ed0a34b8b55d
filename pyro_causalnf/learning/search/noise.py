"""Steps that refine the noise of a numeric candidate. Each returns what it was given unless it finds better."""

import copy

from torch import Tensor

from pyro_causalnf.learning.search.candidate import MAX_STEPS, Candidate
from pyro_causalnf.learning.search.regression import Fit, Problem
from pyro_causalnf.learning.search.residuals import Residuals
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.regressor import Regressor

__all__ = ["with_centred_noise", "with_scale", "with_shape", "with_varying_shape"]

_LARGE_GAIN = 0.05  # nats per row; after such a step the residuals show something new
_LEAST_GAIN_OF_HEIGHT = 0.5  # nats, as much as sampling error is worth
_OVER_RELAXATION = 1.5  # the other weights undo about a third of a step in the height
_MAX_NOISE = 3.5  # keeps outliers from ruling the third and fourth moments


def with_shape(candidate: Candidate[Numeric], max_steps: int = MAX_STEPS) -> Candidate[Numeric]:
    """Give the noise the shape that its residuals now show, or none."""
    shape = Residuals(candidate).shape()
    if shape is not None:
        return candidate.unless_clearly_beaten(candidate.changed("shape", max_steps, shape=shape))
    if candidate.mechanism.shape is None:
        return candidate
    return candidate.changed("shape", shape=None).unless_clearly_beaten(candidate)


def with_centred_noise(candidate: Candidate[Numeric]) -> Candidate[Numeric]:
    """Fit the height of the shape's spline by coordinate ascent. It is no weight, but sets the shares of two modes."""
    for _ in range(3):
        rows, shape = candidate.rows, copy.deepcopy(candidate.mechanism.shape)
        mean = float(rows.counts @ Residuals(candidate).noise) / rows.total
        if shape is None or rows.total * mean**2 / 2 < _LEAST_GAIN_OF_HEIGHT:
            break
        shape.height -= _OVER_RELAXATION * mean
        candidate = candidate.unless_beaten(candidate.changed("shape", shape=shape))
    return candidate


def with_scale(candidate: Candidate[Numeric]) -> Candidate[Numeric]:
    """Let the scale depend on the parents if the size of the noise does, and otherwise not."""
    for _ in range(2):
        residuals = Residuals(candidate)
        fit = _regress(candidate, residuals.log_scale, residuals.scale_step())
        if fit is None:
            if candidate.mechanism.log_scale.is_constant:
                return candidate
            constant = Regressor.constant(residuals.log_scale.mean())
            return candidate.changed("scale", log_scale=constant).unless_clearly_beaten(candidate)
        before = candidate
        candidate = candidate.unless_clearly_beaten(candidate.changed("scale", log_scale=fit.regressor()))
        if candidate.score < before.score + _LARGE_GAIN * candidate.rows.total:
            break
    return candidate


def with_varying_shape(candidate: Candidate[Numeric]) -> Candidate[Numeric]:
    """Let the skew and the tails depend on the parents, if the third and fourth moments of the noise do."""
    noise = Residuals(candidate).noise.clamp(-_MAX_NOISE, _MAX_NOISE)
    square = noise.square()
    # The Hermite polynomials of the Gram-Charlier series stand in for the two parameters' scoring steps.
    moments = {"skew": noise * (square - 3) / 6, "lightness": -(square * (square - 6) + 3) / 24}
    for name, moment in moments.items():
        if (fit := _regress(candidate, 0.0, moment)) is not None:
            candidate = candidate.unless_clearly_beaten(candidate.changed(name, MAX_STEPS, **{name: fit.regressor()}))
    return candidate


def _regress(candidate: Candidate[Numeric], current: Tensor | float, step: Tensor) -> Fit | None:
    """Regress a parameter's one-step estimate on the parents. Returns nothing if a constant will do."""
    rows = candidate.rows
    if not rows.parents:
        return None
    inputs, weight = candidate.mechanism.inputs.confine(candidate.inputs), rows.counts / (step.var() + 1e-9)
    problem = Problem(inputs, current + step, weight, rows.total, known_variance=True)
    fit = candidate.noise_search.fit(problem, networks=False)
    return fit if fit.dof > 1.01 else None
