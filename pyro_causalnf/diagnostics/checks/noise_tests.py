"""Tests of each node's abducted noise: its distribution, and its independence of the nodes before it."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch

from pyro_causalnf.diagnostics.checks.sharp_tests import Condition, between_groups, conditions, groupings, scan
from pyro_causalnf.diagnostics.checks.smooth_tests import (
    Statistic,
    association,
    basis,
    orthonormal,
    residuals,
    uniformity,
)
from pyro_causalnf.mechanisms.scalar.exact import Exact
from pyro_causalnf.noise import sample_noise
from pyro_causalnf.observations import Observations
from pyro_causalnf.tables import TableModel

__all__ = ["NoiseTests"]

# A node's value enters through cubics, and its noise through place and spread.
_VALUE_DEGREE = 3
_NOISE_DEGREE = 2
# Of an unordered category, only the commonest levels are looked at; of many parents, only the first in pairs.
_MAX_LEVELS = 6
_MAX_PAIRED = 10
_REFERENCE_DRAWS = 50
_BROKEN = 6.0  # in standard deviations of the rounding error


class _Tests(NamedTuple):
    """One kind of test against each of `others`. A test that is the best of several `choices` pays for them all."""

    kind: str
    others: Sequence[str | None]
    statistic: Statistic
    choices: float = 1
    where: str | None = None


class NoiseTests:
    """Holds a basis for each node's value and noise over complete rows.

    Attributes:
        ranks: Each node's noise as ranks within its own distribution, so uniform on (0, 1) if the model is right.
    """

    def __init__(self, model: TableModel, data: Observations) -> None:
        self._model = model
        self._rows = len(data)
        self.ranks: dict[str, np.ndarray] = {}
        values, self._trends, self._columns = [], {}, {node: data.values[node].cpu().numpy() for node in model.nodes}
        for node in model.nodes:
            column, ranks = self._columns[node], self._noise_ranks(node, data)
            if model.mechanism(node).domain.kind == "categorical":
                common = np.argsort(-np.bincount(column.astype(int)), kind="stable")[:_MAX_LEVELS]
                column, ranks = column[:, None] == common, ranks[:, common] if ranks.ndim > 1 else ranks
            self.ranks[node] = ranks
            values.append(basis(column, _VALUE_DEGREE))
            self._trends[node] = basis(column if column.ndim == 1 else column[:, 0], degree=1)
        self._values = _stacked(values)
        self._noises = _stacked([basis(ranks, _NOISE_DEGREE) for ranks in self.ranks.values()])

    def run(self, effective_rows: float) -> Iterator[dict[str, Any]]:
        """Yield a record per test. Tests that estimation error bears on count the table as `effective_rows` rows."""
        for node in self._model.nodes:
            for test, others, statistic, choices, where in self._statistics(node):
                rows = self._rows if test in ("other nodes", "other noises") else effective_rows
                figures = np.broadcast_arrays(statistic.size(rows), statistic.p_value(rows) * choices, statistic.dof)
                for other, size, p, dof in zip(others, *map(np.atleast_1d, figures), strict=True):
                    if dof:
                        yield {"node": node, "test": test, "other": other, "where": where, "size": size, "p": min(p, 1)}

    def _statistics(self, node: str) -> Iterator["_Tests"]:
        nodes, parents = self._model.nodes, self._model.mechanism(node).parents
        index, given = nodes.index(node), None
        noise = self._noises[index]
        yield _Tests("calibration", [None], uniformity(self.ranks[node]))
        if parents:
            read = self._values[list(map(nodes.index, parents))]
            products = [self._trends[a] * self._trends[b] for a, b in combinations(parents[:_MAX_PAIRED], 2)]
            yield _Tests("parents", parents, association(noise, read))
            if products:
                yield _Tests("parents", [None], association(noise, orthonormal(np.hstack(products))[None]))
            # Regressing the parents out cancels the mechanism's estimation error, on training and new rows alike.
            given = orthonormal(np.hstack([*read, *products]))
            yield from self._sharp_statistics(node, given)
        if others := [at for at in range(index) if nodes[at] not in parents]:
            names = [nodes[at] for at in others]
            yield _Tests("other nodes", names, association(noise, self._values[others], given))
            yield _Tests("other noises", names, association(noise, self._noises[others], given))

    def _sharp_statistics(self, node: str, smooth: np.ndarray) -> Iterator["_Tests"]:
        """Test the noise's place by each parent's values, beyond the `smooth` basis, and in boxes, beyond lines."""
        columns = {parent: self._columns[parent] for parent in self._model.mechanism(node).parents}
        is_ordered = {parent: self._model.mechanism(parent).domain.kind != "categorical" for parent in columns}
        if not (place := basis(self.ranks[node], degree=1)).size:
            return
        rough = residuals(place, smooth)
        for parent, column in columns.items():
            for groups in groupings(column, is_ordered[parent]):
                yield _Tests("parent values", [parent], between_groups(rough, groups))
        lines = orthonormal(np.hstack([self._trends[parent] for parent in columns]))
        for box, statistic, choices in scan(place, lines, conditions(columns, is_ordered)):
            other = box[0].node if len({condition.node for condition in box}) == 1 else None
            yield _Tests("thresholds", [other], statistic, max(choices, 1), " and ".join(map(self._describe, box)))

    def _describe(self, condition: Condition) -> str:
        value = self._model.schema.columns[condition.node].readable(np.array([condition.value])).tolist()[0]
        return f"{condition.node} {condition.sign} {f'{value:.4g}' if isinstance(value, float) else repr(value)}"

    def _noise_ranks(self, node: str, data: Observations) -> np.ndarray:
        """Rank the noise among draws from its distribution, which serves hand-written mechanisms as well."""
        distribution = self._model.mechanism(node)(data.values)
        noise = self._model.infer_noise(data.values, [node])[node]
        draws = max(_REFERENCE_DRAWS // noise[0].numel(), 1)
        reference = sample_noise(distribution, torch.Size([draws, self._rows])).to(noise.dtype)
        if isinstance(self._model.mechanism(node), Exact) and noise.dim() == 1:
            # Rounding error has no distribution to test, so only the rows that break the relation count.
            noise = reference[0].where(noise.abs() < _BROKEN, noise)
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
