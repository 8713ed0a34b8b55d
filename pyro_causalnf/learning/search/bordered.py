"""Linear systems in a few dense weights and many level effects: the mixed model equations of Henderson (1975)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_causalnf.learning.learner import Reduce
from pyro_causalnf.learning.search.regression.evidence import cholesky

__all__ = ["Curvature", "LevelGram", "level_sums"]

_MAX_ITERATIONS, _TOLERANCE = 200, 1e-16  # of conjugate gradients, for the squared relative residual
_CANCELLATION = 1e-13  # the share of a dense curvature that rounding can lose when the levels' part is taken off


def level_sums(slots: Tensor, size: int, features: Tensor) -> Tensor:
    """Sum a (features, rows) matrix over the rows in each slot, into a (slots, features) one."""
    total = features.new_zeros(len(features), size)
    for own in slots:
        total.index_add_(1, own, features)
    return total.T


@dataclass(frozen=True)
class LevelGram:
    """The weighted Gram matrix of the slots' indicators. Slots of different parents that share rows make it sparse.

    Attributes:
        diagonal: Summed over all processes.
        crossed: The other entries, from this process's rows. A single parent has none.
        reduce: Sums a tensor over the processes.
    """

    diagonal: Tensor
    crossed: Tensor | None
    reduce: Reduce | None = None

    @classmethod
    def of(cls, slots: Tensor, size: int, weight: Tensor) -> "LevelGram":
        diagonal = level_sums(slots, size, weight[None])[:, 0]
        if len(slots) <= 1:
            return cls(diagonal, None)
        pairs = slots[(1 - torch.eye(len(slots), device=slots.device)).nonzero().T]
        entries = weight.repeat(pairs.shape[1])
        crossed = torch.sparse_coo_tensor(pairs.flatten(1), entries, (size, size), check_invariants=False)
        return cls(diagonal, crossed.coalesce())

    def __add__(self, other: "LevelGram") -> "LevelGram":
        crossed = None if self.crossed is None or other.crossed is None else (self.crossed + other.crossed).coalesce()
        return LevelGram(self.diagonal + other.diagonal, crossed)

    def __matmul__(self, matrix: Tensor) -> Tensor:
        product = self.diagonal[:, None] * matrix
        if self.crossed is None:
            return product
        crossed = torch.sparse.mm(self.crossed, matrix.contiguous())
        return product + (crossed if self.reduce is None else self.reduce(crossed))

    def solve(self, right: Tensor) -> Tensor:
        """Solve for each column by conjugate gradients, with the diagonal as preconditioner."""
        diagonal = self.diagonal[:, None]
        direction = right / diagonal
        if self.crossed is None:
            return direction
        solution, residual = torch.zeros_like(right), right
        size = first = (residual * direction).sum(0)
        for _ in range(_MAX_ITERATIONS):
            if (size <= _TOLERANCE * first).all():
                break
            product = self @ direction
            step = (size / (direction * product).sum(0)).nan_to_num(0, 0, 0)
            solution, residual = solution + step * direction, residual - step * product
            size, before = (residual.square() / diagonal).sum(0), size
            direction = residual / diagonal + (size / before).nan_to_num(0, 0, 0) * direction
        return solution


@dataclass(frozen=True)
class Curvature:
    """A positive definite matrix over dense weights and then any level effects, with the latter eliminated.

    Attributes:
        dense: The curvature of the dense weights if the level effects follow them: the Schur complement.
        response: A (slots, dense weights) matrix of how far each effect falls as a weight rises.
        levels: The curvature of the level effects alone.
    """

    dense: Tensor
    response: Tensor
    levels: LevelGram | None = None

    @classmethod
    def plain(cls, dense: Tensor) -> "Curvature":
        return cls(dense, dense[:0])

    @classmethod
    def bordered(cls, dense: Tensor, border: Tensor, gram: LevelGram, precision: Tensor) -> "Curvature":
        """Join the dense block, the (slots, dense weights) one, and the levels' own with their prior precision."""
        levels = replace(gram, diagonal=gram.diagonal + precision)
        response = levels.solve(border)
        # In this form the error of the iterations enters only squared.
        taken = response.T @ (2 * border - levels @ response)
        return cls(dense - (taken + taken.T) / 2 + (_CANCELLATION * dense.diagonal()).diag(), response, levels)

    def eliminated(self, right: Tensor) -> Tensor:
        """Return the part of a gradient that is left to the dense weights."""
        count = len(self.dense)
        return right if self.levels is None else right[:count] - self.response.T @ right[count:]

    def solve(self, right: Tensor) -> Tensor:
        """Divide each column by this matrix."""
        dense = torch.cholesky_solve(self.eliminated(right), cholesky(self.dense))
        if self.levels is None:
            return dense
        return torch.cat([dense, self.levels.solve(right[len(dense) :]) - self.response @ dense])

    def root(self) -> Tensor:
        """Return an upper triangular R such that R R' is the covariance of the dense weights."""
        identity = torch.eye(len(self.dense)).to(self.dense)
        return torch.linalg.solve_triangular(cholesky(self.dense).T, identity, upper=True)
