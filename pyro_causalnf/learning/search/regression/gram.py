"""The weighted Gram matrix of a set of features: the only pass over the rows that a ridge regression needs."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_causalnf.learning.search.regression.problem import Problem
from pyro_causalnf.mechanisms.scalar.terms import Term

__all__ = ["GramCache"]

_ROWS_PER_BLOCK, _FEATURES_PER_PANEL = 4096, 48  # few enough to stay in the processor's cache


class GramCache:
    """Gram matrices for one matrix of inputs, reused while only the target and the scale of the weights change."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def of(self, problem: Problem, terms: Sequence[Term], name: Hashable) -> np.ndarray:
        """Return the Gram matrix of the features and, last, the target. Equal names stand for equal features."""
        size, scale = sum(len(term.weight) for term in terms), problem.weight.sum()
        shares, gram = problem.weight / scale, problem.target.new_zeros(size + 1, size + 1)
        if name in self._kept and torch.allclose(self._kept[name][0], shares, rtol=1e-12, atol=0):
            gram[:-1, :-1], starts = self._kept[name][1], [size]
        else:
            starts = list(range(0, size + 1, _FEATURES_PER_PANEL))
        blocks = (whole.split(_ROWS_PER_BLOCK, -1) for whole in (problem.inputs, problem.target, shares))
        for inputs, target, share in zip(*blocks, strict=True):
            features, place = target.new_empty(size + 1, len(target)), 0
            for values in [*(term.features(inputs) for term in terms), target[None]]:
                features[place : (place := place + len(values))] = values
            # The matrix is symmetric, so only the panels up to its diagonal are computed.
            for start, stop in zip(starts, [*starts[1:], size + 1], strict=True):
                gram[start:stop, :stop].addmm_(features[start:stop] * share, features[:stop].T)
        gram = gram.tril() + gram.tril(-1).T
        self._kept[name] = shares, gram[:-1, :-1]
        return (gram * scale).numpy()
