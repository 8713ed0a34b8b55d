"""Cheap looks at the training rows: does a part leave structure behind, and do x and z overlap?"""

import math

import torch
from torch import Tensor

from pyro_causalnf.errors import warn
from pyro_causalnf.estimators.backdoor.parts.base import Scaling
from pyro_causalnf.estimators.backdoor.parts.linear import correlation

__all__ = ["leaves_structure", "warn_if_no_overlap"]

# A false alarm costs only time, but for a wide part that is minutes.
_FALSE_ALARMS = 0.001
_MAX_PAIRED_INPUTS = 128
_RANK_KNOTS = 127
# The variance of a prediction, in noise variances, beyond which it is extrapolation.
_MAX_LEVERAGE = 10.0


def leaves_structure(noise: Tensor, columns: Tensor) -> bool:
    """Test whether an autoregression's noise is standard normal and independent of the columns that were read.

    These are Neyman's smooth tests, on cosines of ranks. `columns` has the context's first, and rows on its last axis.
    """
    rows, context = len(noise), len(columns) - noise.shape[1]
    # On the rows that a part was fitted to, its noise comes out too narrow if they are few.
    noise = _cosines(torch.special.ndtr(noise / noise.std(0).clamp(min=1e-6)).T.float(), 8)
    knots = columns[:, :_RANK_KNOTS].contiguous().sort().values
    inputs = _cosines(((torch.searchsorted(knots, columns.contiguous()) + 0.5) / (knots.shape[1] + 1)).float(), 6)
    inputs = torch.nn.functional.normalize(inputs - inputs.mean(-1, keepdim=True), dim=-1, eps=1e-2)
    is_read = torch.ones(len(noise), len(inputs), device=noise.device).tril(context - 1).bool()
    statistics = [noise.sum(-1) / rows**0.5, torch.einsum("ikn,jln->ijkl", noise[:, :3], inputs)[is_read]]
    if context <= _MAX_PAIRED_INPUTS:
        # A product of two inputs can hide from both.
        trends = inputs[:context, 0]
        norms = (trends.square() @ trends.square().T).sqrt().clamp(min=1e-12)
        statistics += [(trends * column) @ trends.T / norms for column in noise[:, 0]]
    squares = torch.cat([statistic.flatten() for statistic in statistics]).square()
    return bool(squares.max() > 2 * math.log(len(squares) / _FALSE_ALARMS))


def warn_if_no_overlap(context: Tensor, treatments: int) -> None:
    """Warn if least squares on x and z, side by side in `context`, cannot predict rows that pair them at random."""
    scaling = Scaling(context.shape[1]).to(context.device)
    scaling.measure(context)
    observed = correlation((context, scaling))
    independent = torch.block_diag(observed[:treatments, :treatments], observed[treatments:, treatments:])
    ridge = 1e-10 * torch.eye(len(observed)).to(observed)
    if torch.linalg.solve(observed + ridge, independent).trace() / len(context) > _MAX_LEVERAGE:
        warn(
            f"x and z overlap too little: in these {len(context):,} rows z all but fixes some of x, so their effects "
            "on y cannot be told apart and answers under do(x) are extrapolation. Add rows in which x varies apart "
            "from z, or drop columns of z that are not confounders."
        )


def _cosines(uniform: Tensor, count: int) -> Tensor:
    orders = torch.arange(1, count + 1).to(uniform)[:, None]
    return (math.pi * orders * uniform[:, None]).cos_().mul_(2**0.5)
