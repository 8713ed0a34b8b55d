"""The copula of a model's roots, as the prior of a row's unknown roots given its known ones.

A root's value has *scores*: its expected noise, whitened. Known roots tell of the others' noise by a linear regression
on their scores, which is exact for continuous ones. The unknown roots are then drawn in turn.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_causalnf.inference.proposals import propose
from pyro_causalnf.mechanisms import Mechanism, Values
from pyro_causalnf.mechanisms.ranked import expected_noise
from pyro_causalnf.mechanisms.scalar.distribution import normal_log_mass
from pyro_causalnf.mechanisms.scalar.levels import over_levels
from pyro_causalnf.noise import from_noise
from pyro_causalnf.noise.normal import normal_between, normal_cdf
from pyro_causalnf.observations import Observations
from pyro_causalnf.observations.order import hashed
from pyro_causalnf.observations.rows import MAX_DENSE_LEVELS
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import normal

__all__ = ["MAX_LEVELS", "Conditional", "Root", "Ties", "conditional", "noise_width", "root_scores", "tied_places"]

# Each row solves a system as wide as its missing scores, so categories with more levels than this stay independent.
MAX_LEVELS = 64
# A wild cell moves the other roots no further than a noise of this size does.
_FARTHEST = 5.0
_GUMBEL_SPREAD = torch.pi / 6**0.5
_ROWS_AT_ONCE = 4096


def noise_width(model: StructuralModel, node: str) -> int:
    """Count the noises of a root that a copula can tie: none if it is stated, constant, or has very many levels."""
    mechanism = model.mechanism(node)
    levels = len(mechanism.domain.levels)
    if not mechanism.support_is_inferred or levels == 1 or levels > MAX_DENSE_LEVELS:
        return 0
    return levels if mechanism.domain.kind == "categorical" else 1


def tied_places(model: StructuralModel) -> dict[str, list[int]]:
    """Return each tied root's places in the copula, in the model's order. A replaced mechanism may have lost them."""
    owners = model.copula.get("nodes", [])
    places = {node: [at for at, owner in enumerate(owners) if owner == node] for node in model.nodes if node in owners}
    return {node: at for node, at in places.items() if len(at) == noise_width(model, node)}


class Root:
    """A learnt mechanism without parents, and the map from its values to `width` scores of mean 0 and variance 1.

    Attributes:
        grid: Points of a standard normal noise. A category has none.
        values: The values at those points, or a category's levels.
        chances: Their masses.
        shown: The covariance of the scores with the noise: 1 if the value is continuous, and less if it is coarse.
    """

    def __init__(self, mechanism: Mechanism, like: Tensor) -> None:
        self.domain, self.distribution, self.grid = mechanism.domain, mechanism({}), None
        if self.domain.kind == "categorical":
            self.values = like.new_tensor(self.domain.levels)
            self.chances = self.distribution.log_prob(self.values).exp().to(like)
        else:
            self.grid = torch.linspace(-_FARTHEST, _FARTHEST, 1001).to(like)
            self.values, self.chances = from_noise(self.distribution, self.grid), (-self.grid.square() / 2).softmax(0)
        noise = self._noise(self.values)
        self._centre, self.width = self.chances @ noise, noise.shape[1]
        variances, axes = torch.linalg.eigh((noise - self._centre).T * self.chances @ (noise - self._centre))
        # The symmetric root leaves each score with its level. The levels' chances add up to 1, so one axis is empty.
        self.whiten = axes * variances.rsqrt().where(variances > 1e-8 * variances[-1], 0) @ axes.T
        self.shown = axes * variances.clamp(1e-12, 1).sqrt() @ axes.T

    def scores(self, value: Tensor) -> Tensor:
        """Return the scores of values, on a new last axis."""
        return (self._noise(value) - self._centre) @ self.whiten

    def propose(self, mean: Tensor, factor: Tensor, own: Tensor, evenness: float) -> tuple[Tensor, Any, Tensor]:
        """Act as `proposals.propose` under a normal prior on the noise, or on a category's scores.

        Also returns the prior's standardised residuals. They and `mean` are rows by width by particles.
        """
        if self.grid is None:
            # Gumbel-max has no closed form under a copula. Linear discriminant analysis comes close.
            scores = self.scores(self.values).T
            ends, start = (torch.linalg.solve_triangular(factor, x, upper=False) for x in (scores, mean))
            logits = self.chances.log() + start.mT @ ends + (scores.square() - ends.square()).sum(1, keepdim=True) / 2
            tilted = over_levels(logits.log_softmax(-1), self.domain, logits.shape[:2])
            value, correction = propose(tilted, self.domain, own, evenness)
            return value, correction, ends.take_along_dim(value.long()[:, None], 2) - start
        if not (self.domain.levels and evenness):
            return from_noise(self.distribution, (mean + factor * own[:, :1])[:, 0]), None, own[:, :1]
        levels, rank = own.new_tensor(self.domain.levels), normal_cdf(own)
        low, high = ((end[:, None] - mean) / factor for end in self.distribution.noise_interval(levels))
        log_probs = normal_log_mass(low, high)
        chances = log_probs.exp() * (1 - evenness) + evenness / len(levels)
        codes = (chances.cumsum(1)[:, :-1] < rank).sum(1, keepdim=True)
        low, high, log_prob, chance, end = (
            x.gather(1, codes) for x in (low, high, log_probs, chances, chances.cumsum(1))
        )
        # What is left of the rank places the noise within its level.
        residual = normal_between(low, high, (1 - (end - rank) / chance).clamp(0, 1))
        return levels[codes[:, 0]], (log_prob - chance.log())[:, 0], residual

    def _noise(self, value: Tensor) -> Tensor:
        noise = expected_noise(self.distribution, value).double().reshape(*value.shape, -1)
        return noise / _GUMBEL_SPREAD if self.grid is None else noise.clamp(-_FARTHEST, _FARTHEST)


def root_scores(roots: Mapping[str, Root], values: Values, excluded: Values) -> Tensor:
    """Return rows by scores, with NaN where a root is missing or an experiment set it."""
    blocks = []
    for node, root in roots.items():
        value = values[node]
        blocks.append(value.new_full((len(value), root.width), torch.nan))
        if (is_seen := ~value.isnan() & ~excluded.get(node, torch.tensor(False))).any():
            blocks[-1][is_seen] = root.scores(value[is_seen])
    return torch.cat(blocks, 1)


class Conditional(NamedTuple):
    """For each row, the normal distribution of what it lacks, padded to one number of places.

    Attributes:
        order: Rows by places: the score at each place.
        mean: Rows by places.
        factors: The Cholesky factors of the covariances, one for each pattern of unknown scores.
        pattern: Each row's pattern.
    """

    order: Tensor
    mean: Tensor
    factors: Tensor
    pattern: Tensor


def conditional(precision: Tensor, scores: Tensor, first: Tensor, shown: Tensor) -> Conditional:
    """Condition centred normal scores on those that are not NaN, and return the noises behind the others.

    A score is `shown` times its noise, plus an error of its own. The unknown ones that are marked `first` lead.
    """
    rank = scores.isnan().long() + first
    keys, pattern = hashed(rank.unbind(1)).unique(return_inverse=True)
    ranks = rank.new_empty(len(keys), rank.shape[1]).index_put_((pattern,), rank)
    ranks, order = ranks.sort(dim=1, descending=True, stable=True)
    width = int((ranks > 0).sum(1).max())
    is_used, order = ranks[:, :width] > 0, order[:, :width]
    inner = precision[order[..., None], order[:, None]]
    covariance = inner.where(is_used[..., None] & is_used[:, None], torch.eye(width).to(inner)).inverse()
    pull, shown = (scores.nan_to_num() @ -precision).gather(1, order[pattern]) * is_used[pattern], shown[order]
    mean = torch.stack([(line[pattern] * pull).sum(1) for line in covariance.unbind(1)], 1) / shown[pattern]
    covariance = (covariance - (1 - shown.square()).diag_embed()) / (shown[..., None] * shown[:, None])
    return Conditional(order[pattern], mean, torch.linalg.cholesky(covariance), pattern)


class Ties:
    """The roots that a model's copula ties and that still have a learnt mechanism, with their scores in some rows.

    Attributes:
        roots: By node, in the model's order. It is empty if none of them is among the `missing`.
    """

    def __init__(self, model: StructuralModel, data: Observations, missing: Iterable[str]) -> None:
        places = {node: at for node, at in tied_places(model).items() if len(at) <= MAX_LEVELS}
        is_needed = len(places) > 1 and not places.keys().isdisjoint(missing)
        self.roots = {node: Root(model.mechanism(node), data.values[node]) for node in places if is_needed}
        self._data, self._copula = data, model.copula
        self._places = [at for node in places for at in places[node]]
        self._owners = [node for node in places for _ in places[node]]

    @cached_property
    def scores(self) -> Tensor:
        return root_scores(self.roots, self._data.values, self._data.excluded)

    @cached_property
    def _joint(self) -> tuple[Tensor, Tensor]:
        """The scores' precision, and how much of its noise each shows. A category's scores stand in for its noise."""
        shown = torch.block_diag(*(root.shown for root in self.roots.values()))
        correlation = shown.new_tensor(self._copula["correlation"])[self._places][:, self._places]
        eye, is_category = torch.eye(len(shown)).to(shown), [self.roots[node].grid is None for node in self._owners]
        precision = (eye + shown @ (correlation - eye) @ shown).inverse()
        return precision, shown.diagonal().masked_fill(shown.new_tensor(is_category).bool(), 1)

    def prior(self, rows: Tensor, drawn: Mapping[str, Tensor]) -> Conditional:
        """Condition on the known roots of some rows. `drawn` marks those of the rows in which each root is wanted."""
        first = torch.stack([drawn.get(node, rows < 0) for node in self._owners], 1)
        return conditional(self._joint[0], self.scores[rows], first, self._joint[1])

    def propose(
        self, node: str, prior: Conditional, residuals: Tensor, at: Tensor, own: Tensor, evenness: float
    ) -> tuple[Tensor, Tensor | None]:
        """Draw a root in the prior's rows `at`, given the roots before it, as `proposals.propose` would.

        `residuals` is rows by places by particles. It starts at zero, and each root writes its own.
        """
        root, rows = self.roots[node], at[:, None]
        start = (prior.order[at] == self._owners.index(node)).long().argmax(1, keepdim=True)
        places = start + torch.arange(root.width, device=at.device)
        factor = prior.factors[prior.pattern[rows], places]
        mean = prior.mean[rows, places, None] + factor @ (residuals if len(at) == len(residuals) else residuals[at])
        value, correction, found = root.propose(mean, factor.take_along_dim(places[:, None], 2), own, evenness)
        residuals[rows, places] = found
        return value, correction

    def fill(self, values: Values, wanted: Mapping[str, Tensor]) -> None:
        """Draw into `values` the cells that `wanted` marks, given all other roots there."""
        self.scores = root_scores(self.roots, values, self._data.excluded)
        for rows in torch.stack(list(wanted.values())).any(0).nonzero()[:, 0].split(_ROWS_AT_ONCE):
            prior = self.prior(rows, {node: mask[rows] for node, mask in wanted.items()})
            residuals = torch.zeros_like(prior.mean)[..., None]
            for node in wanted:
                if len(at := wanted[node][rows].nonzero()[:, 0]):
                    value = self.propose(node, prior, residuals, at, normal([len(at), 1, 1], residuals), 0.0)[0]
                    values[node][rows[at]] = value[:, 0].to(residuals)
