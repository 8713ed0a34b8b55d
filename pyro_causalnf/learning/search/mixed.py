"""The objective of a mechanism with level effects, and their posterior."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce as fold
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from pyro_causalnf.learning.learner import Reduce
from pyro_causalnf.learning.search.bordered import Curvature, LevelGram, level_sums
from pyro_causalnf.learning.search.curvature import Linearisation
from pyro_causalnf.learning.search.design import Design
from pyro_causalnf.learning.search.mundlak import MEANS_PRECISION, input_moments, level_means
from pyro_causalnf.learning.search.objective import Objective
from pyro_causalnf.mechanisms.scalar.level_effects import Grouping, LevelEffects
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.observations import Batches, Rows

__all__ = ["MixedObjective", "all_values"]

# More levels share this many directions of the posterior. Each keeps its variance, but they are not quite independent.
_DIRECTIONS = 48
_LEAST_ROWS = 1.5  # the effect of a value that one row holds would tell that row's residual


def all_values(grouping: Grouping, batches: Iterable[Rows]) -> Grouping:
    """Add the values that some rows hold to a grouping."""
    for rows in batches:
        listed = grouping.by_parent(grouping.values)
        grouping = Grouping.of({name: torch.cat([values, rows.parents[name]]) for name, values in listed.items()})
    return grouping


class MixedObjective(Objective):
    """Its weights are the slopes of the effects' prior mean, the mechanism's own, and the effects less that mean."""

    def __init__(self, mechanism: RegressionMechanism, rows: Rows | Batches, reduce: Reduce | None) -> None:
        super().__init__(mechanism, rows, reduce)
        self.effects = effects = cast(LevelEffects, mechanism.by_value)
        self.parameters.append(effects.weight)
        size, inputs = len(effects.weight), len(mechanism.inputs.centre)
        moments = self._sum(lambda d: input_moments(d.slots, size, d.inputs, d.rows.counts), size, 1 + 2 * inputs)
        self.counts, self.means = moments[:, 0], level_means(effects.grouping, moments)
        self.sizes = [self.means.shape[1], len(self.precision), size]
        self.level_precision = effects.grouping.per_slot(1 / effects.variance)
        vague = self.precision.new_full(self.sizes[:1], MEANS_PRECISION)
        self.precision = torch.cat([vague, self.precision, self.level_precision])

    def weights(self) -> Tensor:
        effects, scaled = self.effects.weight.detach(), self.means.T * self.level_precision
        slopes = Curvature.plain(scaled @ self.means + self.precision[: len(scaled)].diag()).solve(
            scaled @ effects[:, None]
        )[:, 0]
        return torch.cat([slopes, super().weights(), effects - self.means @ slopes])

    def move(self, weights: Tensor) -> None:
        slopes, own, deviations = weights.split(self.sizes)
        super().move(own)
        self.effects.weight.detach().copy_(self.means @ slopes + deviations)

    def chain(self, gradient: Tensor) -> Tensor:
        return torch.cat([self.means.T @ gradient[self.sizes[1] :], gradient])

    def curvature(self, sampler: torch.Generator | None) -> Curvature:
        """A sample of the rows would miss levels, so this takes them all."""
        (_, count, size), grams = self.sizes, list[LevelGram]()

        def of_rows(design: Design) -> Tensor:
            linear = Linearisation(design)
            weight, coupling = linear.with_location()
            grams[:] = [fold(LevelGram.__add__, grams, LevelGram.of(design.slots, size, weight))]
            return torch.cat([linear.curvature(), level_sums(design.slots, size, coupling)])

        own, border = self._sum(of_rows, count + size, count).nan_to_num().split([count, size])
        gram = (
            grams[0] if grams else LevelGram.of(own.new_zeros(len(self.effects.variance), 0).long(), size, own[0, :0])
        )
        if self.reduce is not None:
            gram = replace(gram, diagonal=self.reduce(gram.diagonal.contiguous()), reduce=self.reduce)
        top = torch.cat([border.T @ self.means, own], 1)
        border = torch.cat([gram @ self.means, border], 1)
        dense = torch.cat([self.means.T @ border, top]) + self.precision[:-size].diag()
        return Curvature.bordered(dense, border, gram, self.level_precision)

    def complexity(self, curvature: Curvature) -> tuple[float, float]:
        """Return the effects' degrees of freedom, and the nats that the marginal likelihood charges for them."""
        kept = self.level_precision / cast(LevelGram, curvature.levels).diagonal
        deviations = self.weights()[-len(kept) :]
        occam = float(self.level_precision @ deviations.square() - kept.log().sum()) / 2
        return float((1 - kept).sum()), occam + self.sizes[0]

    def widening(self, curvature: Curvature) -> float:
        """Return the factor by which the effects made a fitted scale too small, as they took in part of the noise."""
        used = self.complexity(curvature)[0] / float(self.counts.sum() / len(self.effects.variance))
        return (1 - min(used, 0.9)) ** -0.5 if isinstance(self.mechanism, Numeric) else 1.0

    def keep_posterior(self, curvature: Curvature) -> None:
        """Extend the mechanism's posterior to the level effects, and drop those of values that do not repeat."""
        effects, own, count = self.effects, cast(Tensor, self.mechanism.posterior_root), self.sizes[0]
        root = curvature.root()
        following = torch.linalg.solve_triangular(root[count:, count:], root[:count, count:], upper=True, left=False)
        dense = torch.block_diag(root[:count, :count], own)
        dense[:count, count:] = following @ own
        shared = self.means @ dense[:count] - curvature.response @ dense
        widening = self.widening(curvature)
        doubt = widening**2 / cast(LevelGram, curvature.levels).diagonal

        # A value with no effect of its own is as uncertain as the effects are varied, their prior means included.
        grouping, is_other = effects.grouping, effects.grouping.values.isinf()
        means = grouping.by_parent(self.means @ self.weights()[:count]).values()
        doubt[is_other] = effects.variance + torch.stack([mean.square().mean() for mean in means])
        kept = is_other | (self.counts >= _LEAST_ROWS)
        sizes = [int(flags.sum()) for flags in grouping.by_parent(kept).values()]
        self.mechanism.by_value = effects.regrouped(Grouping(grouping.parents, sizes, grouping.values[kept]))
        self.mechanism.by_value.doubt = doubt = doubt[kept]
        self.mechanism.posterior_mode = None  # It was a vector of other slots.
        apart = pad(doubt[:, None].sqrt() * _near_identity(len(doubt)).to(doubt), (0, 0, 0, len(own)))
        self.mechanism.posterior_root = torch.cat([widening * torch.cat([shared[kept], dense[count:]]), apart], 1)


def _near_identity(size: int) -> Tensor:
    """Return `size` rows of unit length that are orthogonal, or nearly so if they are many."""
    if size <= _DIRECTIONS:
        return torch.eye(size)
    return normalize(torch.randn(size, _DIRECTIONS, generator=torch.Generator().manual_seed(0)), dim=1)
