"""Testing whether a numeric mechanism's mean follows the rows, and correcting it if not.

Least squares on the node's own scale gives the mean whatever the noise is like. Under a link, a warp or a learnt
shape, the likelihood gives it only if the noise is independent of the parents, as the model assumes. That fails when a
cause acts through a tail, by making a rare large cost less rare.
"""

import math
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor

from pyro_causalnf.learning.search.location import blank, first_candidate, links
from pyro_causalnf.learning.search.newton import maximise
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.centred import Centred, mean_residual
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.regression import SearchedMechanism
from pyro_causalnf.mechanisms.scalar.reshaped import Reshaped
from pyro_causalnf.observations import Rows

__all__ = ["with_corrected_mean"]

_TEST_LEVEL = 0.01  # a needless correction costs precision, and time in every query
_TAIL = 1.645  # the outer 5% of normal noise: rare, but with enough rows to compare
_SMALL_SHIFT = 0.05  # in standard deviations of the noise; the mean is linear in such a shift
_SCORING_ROUNDS, _STEPS, _TOLERANCE = 2, 5, 0.05  # each round is a least-squares problem


def with_corrected_mean(
    mechanism: Numeric | Reshaped, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator
) -> SearchedMechanism:
    """Shift the noise by a function of the parents if it depends on them, or by a constant if only its mean is off."""
    main = cast(Numeric, next(mechanism.regressions())[0])
    if main.link.is_straight and main.warp is None and main.shape is None:
        return mechanism
    residual = mean_residual(mechanism(rows.parents), rows.value)
    # A scale can offset a warp, and then the two together change the shape from row to row.
    is_offset = main.shape is not None and main.warp is not None and not main.log_scale.is_constant
    # A floor, a ceiling or a heap stays where it is. A shape takes it for the noise's, which pins the location.
    is_pinned = main.shape is not None and main.grid is not None
    if not (
        main.has_varying_shape
        or is_offset
        or is_pinned
        or _depends_on_parents(mechanism, main, residual, rows, generator)
    ):
        if not _fails_score_test(torch.ones_like(residual)[None], residual[None], rows.counts):
            return mechanism
        parents = {}

    errors = rows.with_value(residual)
    start = blank(Domain(), parents, links(Domain(), errors)[0], errors, generator)
    centred = Centred(mechanism, first_candidate(start, networks=False, robust=False).finished())
    for _ in range(_SCORING_ROUNDS if centred.shift(rows.parents).square().mean() > _SMALL_SHIFT**2 else 0):
        error, response = centred.scoring_step()
        maximise(error, rows.with_value(response(rows.parents, rows.value)), _STEPS, _TOLERANCE)
    centred.history = (*mechanism.history, ("mean", rows.mean_log_density(centred)))
    return centred


def _depends_on_parents(
    mechanism: SearchedMechanism, main: Numeric, residual: Tensor, rows: Rows, generator: torch.Generator
) -> bool:
    """Whether the residual, or the share of rows in either tail, is correlated with an input or with its square.

    The rank of the fitted median counts as one more input, as in Pregibon's (1980) test of a link.
    """
    if not main.parents:
        return False
    quantities = [residual]
    if main.shape is not None or mechanism is not main:
        # A heavy tail hides a change of the mean in its own variance, but not a change in how many rows it holds.
        noise = mechanism(rows.parents).noise_at(rows.value, torch.rand(len(rows), generator=generator).to(residual))
        quantities += [(side * noise > _TAIL).to(residual) for side in (1, -1)]
    inputs = main.inputs.confine(main.inputs(rows.parents)[0])
    median = mechanism(rows.parents).from_noise(0.0).contiguous()
    ranks = torch.searchsorted(median.sort().values, median) / len(rows) - 0.5
    inputs = torch.cat([inputs, ranks.to(inputs)[None]])
    low, high = inputs.aminmax(dim=1, keepdim=True)
    features = torch.cat([inputs, inputs[((low < inputs) & (inputs < high)).any(1)].square()])
    left, right = (m - (m @ rows.counts / rows.total)[:, None] for m in (features, torch.stack(quantities)))
    return _fails_score_test(left, right, rows.counts)


def _fails_score_test(features: Tensor, quantities: Tensor, counts: Tensor) -> bool:
    """Test that each quantity is orthogonal to each feature, with Bonferroni's correction."""
    # With the sandwich variance, no single outlier can pass for a trend.
    scores, variances = (quantities * counts) @ features.T, (quantities.square() * counts) @ features.square().T
    largest = float((scores.square() / variances).nan_to_num(0, 0).max())
    return math.erfc(math.sqrt(largest / 2)) * scores.numel() < _TEST_LEVEL
