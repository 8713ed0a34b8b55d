"""Tests of each node's abducted noise: its distribution, and its independence of the nodes before it."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
import torch

from pyro_causalnf.diagnostics.checks.smooth_tests import Statistic, association, basis, orthonormal, uniformity
from pyro_causalnf.noise import sample_noise
from pyro_causalnf.observations import Observations
from pyro_causalnf.scm import StructuralModel

__all__ = ["NoiseTests"]

# A node's value enters through cubics, and its noise through place and spread.
_VALUE_DEGREE = 3
_NOISE_DEGREE = 2
# Of an unordered category, only the commonest levels are looked at; of many parents, only the first in pairs.
_MAX_LEVELS = 6
_MAX_PAIRED = 10
_REFERENCE_DRAWS = 50


class NoiseTests:
    """Holds a basis for each node's value and noise over complete rows.

    Attributes:
        ranks: Each node's noise as ranks within its own distribution, so uniform on (0, 1) if the model is right.
    """

    def __init__(self, model: StructuralModel, data: Observations) -> None:
        self._model = model
        self._rows = len(data)
        self.ranks: dict[str, np.ndarray] = {}
        values, self._trends = [], {}
        for node in model.nodes:
            column, ranks = data.values[node].cpu().numpy(), self._noise_ranks(node, data)
            if model.mechanism(node).domain.kind == "categorical":
                common = np.argsort(-np.bincount(column.astype(int)), kind="stable")[:_MAX_LEVELS]
                column, ranks = column[:, None] == common, ranks[:, common] if ranks.ndim > 1 else ranks
            self.ranks[node] = ranks
            values.append(basis(column, _VALUE_DEGREE))
            self._trends[node] = basis(column if column.ndim == 1 else column[:, 0], degree=1)
        self._values = _stacked(values)
        self._noises = _stacked([basis(ranks, _NOISE_DEGREE) for ranks in self.ranks.values()])

    def run(self, effective_rows: float) -> pd.DataFrame:
        """Return a row per test. Tests that estimation error bears on count the table as `effective_rows` rows."""
        frames = []
        for node, test, others, statistic in self._statistics():
            rows = effective_rows if test in ("calibration", "parents") else self._rows
            figures = {"size": statistic.size(rows), "p": statistic.p_value(rows)}
            frame = pd.DataFrame({"node": node, "test": test, "other": pd.Series(others, dtype=object), **figures})
            frames.append(frame[np.atleast_1d(statistic.dof) > 0])
        return pd.concat(frames, ignore_index=True)

    def _statistics(self) -> Iterator[tuple[str, str, Sequence[str | None], Statistic]]:
        nodes = self._model.nodes
        position = {node: index for index, node in enumerate(nodes)}
        for index, node in enumerate(nodes):
            yield node, "calibration", [None], uniformity(self.ranks[node])
            noise, parents = self._noises[index], self._model.mechanism(node).parents
            read = self._values[[position[parent] for parent in parents]]
            products = [self._trends[a] * self._trends[b] for a, b in combinations(parents[:_MAX_PAIRED], 2)]
            if parents:
                yield node, "parents", parents, association(noise, read)
            if products:
                yield node, "parents", [None], association(noise, orthonormal(np.hstack(products))[None])
            # Regressing the parents out cancels the mechanism's estimation error, on training and new rows alike.
            given = orthonormal(np.hstack([*read, *products])) if parents else None
            if others := [at for at in range(index) if nodes[at] not in parents]:
                names = [nodes[at] for at in others]
                yield node, "other nodes", names, association(noise, self._values[others], given)
                yield node, "other noises", names, association(noise, self._noises[others], given)

    def _noise_ranks(self, node: str, data: Observations) -> np.ndarray:
        """Rank the noise among draws from its distribution, which serves hand-written mechanisms as well."""
        distribution = self._model.mechanism(node)(data.values)
        noise = self._model.infer_noise(data.values, [node])[node]
        draws = max(_REFERENCE_DRAWS // noise[0].numel(), 1)
        reference = sample_noise(distribution, torch.Size([draws, self._rows])).to(noise.dtype)
        if node in data.excluded:
            # Where an experiment set the node, its noise went unused.
            noise[data.excluded[node]] = reference[0][data.excluded[node]]
        ordered = np.sort(reference.cpu().numpy(), axis=None)
        return (np.searchsorted(ordered, noise.cpu().numpy()) + 0.5) / (len(ordered) + 1)


def _stacked(bases: Sequence[np.ndarray]) -> np.ndarray:
    """Stack bases, padded with zero columns to one width."""
    stack = np.zeros((len(bases), len(bases[0]), max(1, *(item.shape[1] for item in bases))))
    for index, item in enumerate(bases):
        stack[index, :, : item.shape[1]] = item
    return stack
