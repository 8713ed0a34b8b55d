"""The prior mean of level effects, as a linear function of the other parents' means at each level.

Shrinking a confounder's effects towards zero would leave part of them in the treatment's slope. Shrunk towards this
line instead, they leave the slopes that come from variation within levels (Mundlak, 1978).
"""

import torch
from torch import Tensor

from pyro_causalnf.learning.search.bordered import level_sums
from pyro_causalnf.mechanisms.scalar.level_effects import Grouping

__all__ = ["MEANS_PRECISION", "input_moments", "level_means"]

MEANS_PRECISION = 0.02  # vague, for the slope of a standardised value or a logit in a standardised mean
_LEVELS_PER_MEAN = 8  # more means would fit the effects by chance, and undo their shrinkage
_LEAST_WITHIN = 1e-6  # of an input's variance; with less, its mean is the input itself


def input_moments(slots: Tensor, size: int, inputs: Tensor, counts: Tensor) -> Tensor:
    """Return, per slot, the number of rows, each input's sum, and each input's sum of squares."""
    return level_sums(slots, size, torch.cat([counts[None], inputs * counts, inputs.square() * counts]))


def level_means(grouping: Grouping, moments: Tensor) -> Tensor:
    """Return a (slots, means) matrix: for each parent, the centred means of the inputs that its levels set most."""
    blocks = []
    for own in grouping.by_parent(moments).values():
        counts, sums, squares = own.tensor_split([1, 1 + own.shape[1] // 2], 1)
        centre = sums.sum(0) / counts.sum()
        means = (sums / counts - centre).nan_to_num(0, 0, 0)
        between = (counts * means.square()).sum(0) / (squares.sum(0) - counts.sum() * centre.square())
        usable = (between < 1 - _LEAST_WITHIN) & (between > 0)
        count = min(int(usable.sum()), len(own) // _LEVELS_PER_MEAN)
        blocks.append(means[:, between.where(usable, 0).topk(count).indices])
    return torch.block_diag(*blocks)
