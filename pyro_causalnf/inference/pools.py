"""Give each block the sampler that it needs. Cheap ones come first, and a block moves on only where they fail."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_causalnf.errors import listing
from pyro_causalnf.inference.blocks import Blocks
from pyro_causalnf.inference.importance import OVERSHOOT, Particles, by_enumeration, by_weighting, pick
from pyro_causalnf.inference.smc import by_tempering
from pyro_causalnf.inference.solving import by_solving
from pyro_causalnf.mechanisms import Values
from pyro_causalnf.seeding import permutation, uniform

__all__ = ["Pools"]

# Particles times coordinates: how many are evaluated at once for each node, and the most at once or for one block.
_CELLS_PER_NODE, _MOST_CELLS = 2**15, 2**19
# Equal blocks share their particles, this many at a time.
_POOL = 128
_MOST_COMBINATIONS = 256
# Newton's method costs the cube of the number of coordinates.
_MOST_SOLVED = 12
# The standard error, in nats, at which a log-probability is good enough. It is read from groups of particles.
_ERROR, _GROUPS = 0.04, 8


class _Stage(NamedTuple):
    """A sampler, and how far its particles are believed.

    Attributes:
        sample: Takes blocks and a number of particles.
        searches: Whether it would find a narrow peak beside a plateau. If not, its particles must explain the evidence.
        lenience: How many times the usual Monte Carlo variance is allowed.
    """

    sample: Callable[[Blocks, int], Particles]
    searches: bool = False
    lenience: int = 1


_ENUMERATION = _Stage(by_enumeration)
_WEIGHTING = _Stage(by_weighting)
_SOLVING, _LOCAL_SOLVING = (_Stage(partial(by_solving, reach=reach)) for reach in (1.0, 0.25))
# By the number of particles for each effective one that is wanted.
_TEMPERING = {
    16: _Stage(partial(by_tempering, moves=1)),
    64: _Stage(partial(by_tempering, moves=2), searches=True),
    256: _Stage(partial(by_tempering, moves=3), searches=True, lenience=2),
    2048: _Stage(partial(by_tempering, moves=4), searches=True, lenience=8),
}


class Pools:
    """Groups equal blocks, and runs the samplers on one of each group until its particles are good enough.

    Args:
        blocks: The blocks.
        num_samples: The number of particles to start from.
        draws: Columns in which to write a draw for each block. Without them, it is the evidence that must be accurate.

    Attributes:
        index: Each block's pool.
        log_evidence: Per pool, the log-probability of its observed cells.
        size: Per pool, the effective sample size.
        quality: Per pool, the effective sample size over the one that is needed.
    """

    def __init__(self, blocks: Blocks, num_samples: int, draws: Values | None = None) -> None:
        shuffled = permutation(len(blocks), blocks.rows.device)
        keys, order = blocks.keys()[shuffled].sort(stable=True)
        order, position = shuffled[order], torch.arange(len(keys), device=keys.device)
        is_first = (position - torch.searchsorted(keys, keys)) % (_POOL if draws else len(keys)) == 0
        self.index = torch.empty_like(order).index_put_((order,), is_first.cumsum(0) - 1)
        self._draws, self._rows, self._starts = draws, blocks.rows[order], position[is_first]
        self._blocks = blocks = blocks[order[is_first]]
        self._copies = self.index.bincount() if draws else torch.ones_like(self._starts)
        # A resampled draw's bias falls with the evidence's variance, which evenly spread particles cut fastest in few
        # dimensions.
        self._least_size = (3 + 3 * blocks.dims).clamp(max=12)
        self.log_evidence = torch.zeros_like(self._starts, dtype=torch.float64)
        self.size, self.quality = self.log_evidence.clone(), self.log_evidence.clone()
        self._least_evidence = self.log_evidence - math.inf
        self._run(_power_of_two((2 * self._copies).clamp(min=math.ceil(num_samples / 4))))

    def complaint(self, fails: Tensor) -> str:
        """Say which cells could not be inferred."""
        blocks, first = self._blocks, int(fails.nonzero()[0])
        latent, observed = (
            listing(node for node, flag in zip(blocks.nodes, flags[first].tolist(), strict=True) if flag)
            for flags in (blocks.latent, blocks.observed)
        )
        rows = self._rows[fails[self.index.sort().values]].unique()
        cause = (
            "The model gives those observed values no probability, or too little to find."
            if self.log_evidence[first].isneginf()
            else "The sampler did not converge: they leave too little room, or contradict each other."
        )
        return (
            f"Cannot infer {latent} from {observed} in {len(rows)} of the rows. {cause} "
            "Check them for errors, fill in one of the unknown values, or leave out one of the observed ones."
        )

    def _run(self, unit: Tensor) -> None:
        """Try the stages in turn, each with some multiple of `unit` particles."""
        blocks = self._blocks
        levels = blocks.latent * blocks.per_node(lambda mechanism: len(mechanism.domain.levels))
        combinations = levels.where(blocks.latent, 1).double().prod(1)
        # The chances of several tied roots have no closed form.
        is_listed = ((blocks.latent & blocks.is_tied).sum(1) <= 1) & (combinations > 0)
        is_listed &= combinations <= levels.amax(1).clamp(min=_MOST_COMBINATIONS)
        self._try(_ENUMERATION, is_listed, combinations.long())
        # With fewer particles than this, a level could go untried.
        unit = unit.maximum(_power_of_two(2 * levels.amax(1).clamp(min=1)))
        self._escalate(_WEIGHTING, self.quality < 1, unit, (4, 32, 128))
        # A learnt mechanism's support does not depend on its parents, so what one particle rules out, all do.
        is_stated = blocks.per_node(lambda mechanism: not mechanism.support_is_inferred)
        self.quality[self.log_evidence.isneginf() & ~(blocks.observed & is_stated).any(1)] = math.inf
        if (self.quality >= 1).all():
            return
        # Solving would miss the rare integer that, beside an atom, meets the evidence exactly.
        is_solvable = (blocks.dims <= _MOST_SOLVED) & blocks.draws(lambda domain: domain.kind == "continuous")
        is_solvable &= ~(blocks.draws(lambda d: d.kind == "integer") & blocks.draws(lambda d: bool(d.atoms)))
        self._escalate(_SOLVING, is_solvable, unit, (2, 8, 32))
        self._escalate(_LOCAL_SOLVING, is_solvable, unit, (8, 32, 128))
        for effort, stage in _TEMPERING.items():
            # Where every stage so far found nothing possible, the last is not worth its cost.
            self._try(stage, (self.quality < 1) & ((self.size > 0) | (effort < max(_TEMPERING))), unit * effort)

    def _escalate(self, stage: _Stage, is_open: Tensor, unit: Tensor, efforts: tuple[int, ...]) -> None:
        """Add particles for as long as the effective sample size promises to become enough."""
        for effort in efforts:
            self._try(stage, is_open & (self.quality < 1), unit * effort)
            is_open = is_open & (self.size > 1.5) & (self.quality * efforts[-1] > 2 * effort)

    def _try(self, stage: _Stage, is_open: Tensor, counts: Tensor) -> None:
        cells = min(_CELLS_PER_NODE * len(self._blocks.nodes), _MOST_CELLS)
        for count in counts[is_open].unique().tolist():
            pools = (is_open & (counts == count)).nonzero()[:, 0]
            widths, order = self._blocks.dims[pools].sort(descending=True, stable=True)
            pools, dims, start = pools[order], widths.tolist(), 0
            while start < len(pools):
                part = pools[start : start + max(cells // (count * dims[start]), 1)]
                blocks, most = self._blocks[part], max(2 ** (_MOST_CELLS // dims[start]).bit_length() // 2, 256)
                particles = stage.sample(blocks, min(count, most))
                self._judge(stage, part, blocks, particles)
                if self._draws:
                    self._write(part, blocks, particles, stage is _ENUMERATION, self._draws)
                start += len(part)

    def _judge(self, stage: _Stage, pools: Tensor, blocks: Blocks, particles: Particles) -> None:
        log_weights = particles.log_weights
        self.log_evidence[pools] = log_weights.logsumexp(1) - math.log(log_weights.shape[1])
        if stage is _ENUMERATION:
            self.size[pools] = self.quality[pools] = math.inf
            return
        shares = log_weights.softmax(1)
        if particles.origins is not None:
            # Particles with one ancestor count as one (Chan and Lai, 2013), so moves that fail to mix cannot hide.
            shares = torch.zeros_like(shares).scatter_add_(1, particles.origins, shares)
        self.size[pools] = size = shares.square().sum(1).reciprocal().nan_to_num(0)
        if self._draws:
            # Twice as many effective particles as draws make ties rare.
            precision = size / (2 * self._copies[pools])
        else:
            precision = _ERROR**2 / _GROUPS / shares.view(len(pools), _GROUPS, -1).sum(2).var(1).nan_to_num(1)
        quality = (size / self._least_size[pools]).minimum(precision * stage.lenience)
        # An earlier sampler may have glimpsed a peak that this one lost. A lone solved particle proves nothing, since
        # its Jacobian may be a finite difference across a jump.
        floor, found = self._least_evidence[pools], self.log_evidence[pools]
        quality[found < floor] = 0
        self._least_evidence[pools] = floor.maximum(found - OVERSHOOT).where((size > 2) | (stage is _WEIGHTING), floor)
        if not stage.searches and (quality >= 1).any():
            likeliest = particles.state.terms.sum(1).argmax(1, keepdim=True)
            quality[
                (quality >= 1) & blocks.is_surprised(particles.state.scores.take_along_dim(likeliest[:, None], 2))
            ] = 0
        self.quality[pools] = quality

    def _write(self, pools: Tensor, blocks: Blocks, particles: Particles, is_exact: bool, draws: Values) -> None:
        copies, weights = self._copies[pools, None], particles.log_weights.softmax(1).nan_to_num(1)
        member = torch.arange(int(copies.max()), device=pools.device)
        if is_exact or len(member) == 1:
            picks = pick(weights, uniform((len(pools), len(member)), weights))
        else:
            # Systematic resampling in a random order seldom picks a particle twice.
            order = permutation(weights.shape[1], pools.device)
            picks = order[pick(weights[:, order], (member + uniform(copies.shape, weights)) / copies)]
        values = particles.state.values.take_along_dim(picks[:, None], 2)
        for node, at, slots in blocks.cells():
            block, copy = (member < copies[at]).nonzero().unbind(1)
            rows = self._rows[self._starts[pools[at[block]]] + copy]
            chosen = values[at[block, None], slots[block, : draws[node][0].numel()], copy[:, None]]
            draws[node][rows] = chosen.view(-1, *draws[node].shape[1:]).to(draws[node].dtype)


def _power_of_two(least: Tensor) -> Tensor:
    return 2 ** least.double().log2().ceil().long()
