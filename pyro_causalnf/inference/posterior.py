"""The posterior of each row's missing cells. Cheap samplers come first, and a block moves on only if they fail."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from pyro_causalnf.errors import listing
from pyro_causalnf.inference.blocks import Blocks
from pyro_causalnf.inference.importance import Particles, by_enumeration, by_solving, by_weighting, pick
from pyro_causalnf.inference.pattern import Pattern
from pyro_causalnf.inference.proposals import log_likelihood
from pyro_causalnf.inference.smc import by_tempering
from pyro_causalnf.mechanisms import Values
from pyro_causalnf.observations import Observations
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.scm.evaluator import evaluate
from pyro_causalnf.seeding import permutation, uniform

__all__ = ["Posterior", "complete", "infer", "marginal_log_prob"]

Sampler = Callable[[Blocks, int], Particles]

# Particles times coordinates that are evaluated at once, and the most that one block gets.
_CELLS, _MOST_CELLS = 2**17, 2**19
# Equal blocks share their particles, this many at a time.
_POOL = 128
_MOST_COMBINATIONS = 256
# Newton's method costs the cube of the number of coordinates.
_MOST_SOLVED = 12
# The standard error, in nats, at which a log-probability is good enough, and the one beyond which it is refused.
_WANTED_ERROR, _WORST_ERROR = 0.04, 0.2
# That error is read from the disagreement of this many groups of particles.
_GROUPS = 8


@dataclass(frozen=True)
class Posterior:
    """For each row, a draw of its missing cells, and what the weighted particles behind that draw showed.

    For several draws of a row, repeat it: equal rows share their particles.

    Attributes:
        draw: The rows, filled in. Cells that no observation bears on are marked as excluded.
        effective_size: The least effective sample size among the row's blocks. It is infinite where all is exact.
        failed: Whether the row is impossible or its samplers did not converge. Its draw then means nothing.
        reason: If any row failed, a message that names its nodes.
    """

    draw: Observations
    effective_size: Tensor
    failed: Tensor
    reason: str = ""


@torch.no_grad()
def infer(model: StructuralModel, data: Observations) -> Posterior:
    """Find the posterior of each row's missing cells given its observed ones. A node with no data is all NaN."""
    pattern = Pattern(model.graph, data)
    values = dict(data.values) | {node: data.values[node].clone() for node in pattern.missing}
    size = torch.full((len(data),), math.inf, dtype=torch.float64, device=data.device)
    failed, reason = size < 0, ""
    for blocks in _blocks(model, data, pattern):
        pools = _Pools(blocks, values)
        size.scatter_reduce_(0, blocks.rows, pools.size[pools.index], "amin")
        if (fails := (pools.quality < 1) | pools.log_evidence.isneginf()).any():
            failed[blocks.rows[fails[pools.index]]], reason = True, pools.complaint(fails)

    def draw_barren(node: str, world: Values, _: bool) -> Tensor:
        mechanism, rows = model.mechanism(node), pattern.barren[node].nonzero()[:, 0]
        distribution = mechanism({parent: world[parent][rows] for parent in mechanism.parents})
        return world[node].index_put_((rows,), distribution.expand(rows.shape).sample().to(world[node]))

    values = evaluate(model, pattern.barren, draw_barren, values)
    return Posterior(replace(data, values=values, excluded=pattern.excluded), size, failed, reason)


def complete(model: StructuralModel, data: Observations) -> Observations:
    """Fill each row's missing cells with one draw from their joint posterior, or raise a ValueError."""
    if not data.missing():
        return data
    if (posterior := infer(model, data)).reason:
        raise ValueError(posterior.reason)
    return posterior.draw


@torch.no_grad()
def marginal_log_prob(model: StructuralModel, data: Observations, num_samples: int = 256) -> Tensor:
    """Return each row's log-probability of its observed cells, or raise a ValueError if it cannot be made accurate."""
    pattern = Pattern(model.graph, data)
    total = torch.zeros(len(data), dtype=torch.float64, device=data.device)
    is_done = {node: pattern.excluded.get(node, total > 0).clone() for node in model.nodes}
    for blocks in _blocks(model, data, pattern):
        pools = _Pools(blocks, num_samples=num_samples)
        if (fails := pools.quality < 1).any():
            raise ValueError(pools.complaint(fails))
        total.index_add_(0, blocks.rows, pools.log_evidence[pools.index])
        for node, is_member in zip(blocks.nodes, (blocks.latent | blocks.observed).T, strict=True):
            is_done[node][blocks.rows[is_member]] = True
    for node, done in is_done.items():
        if len(rows := (~done).nonzero()[:, 0]):
            mechanism = model.mechanism(node)
            distribution = mechanism({parent: data.values[parent][rows] for parent in mechanism.parents})
            term, contradicts = log_likelihood(distribution, data.values[node][rows])
            total[rows] += term if contradicts is None else term.masked_fill(contradicts, -math.inf)
    return total


def _blocks(model: StructuralModel, data: Observations, pattern: Pattern) -> Iterator[Blocks]:
    if pattern.latent:
        # Each block holds a flag per node, and a row may have nearly as many blocks as nodes.
        for rows in pattern.latent_rows().nonzero()[:, 0].split(max(2**25 // len(model.nodes) ** 2, 1024)):
            yield Blocks.find(model, data, pattern, rows)


class _Pools:
    """Groups equal blocks, and runs the samplers on one of each group until its particles are good enough.

    Args:
        blocks: The blocks.
        draws: Columns in which to write a draw for each block.
        num_samples: Make the evidence accurate instead, starting from this many particles.

    Attributes:
        index: Each block's pool.
        log_evidence: Per pool, the log-probability of its observed cells.
        size: Per pool, the effective sample size.
        quality: Per pool, the effective sample size over the one that is needed.
    """

    def __init__(self, blocks: Blocks, draws: Values | None = None, num_samples: int = 64) -> None:
        shuffled = permutation(len(blocks), blocks.rows.device)
        keys, order = blocks.keys()[shuffled].sort(stable=True)
        order, position = shuffled[order], torch.arange(len(keys), device=keys.device)
        is_first = (position - torch.searchsorted(keys, keys)) % (_POOL if draws else len(keys)) == 0
        self.index = torch.empty_like(order).index_put_((order,), is_first.cumsum(0) - 1)
        self._draws, self._rows, self._starts = draws, blocks.rows[order], position[is_first]
        self._blocks = blocks = blocks[order[is_first]]
        self._copies = self.index.bincount() if draws else torch.ones_like(self._starts)
        # A resampled draw's bias falls with the evidence's variance, and evenly spread particles need fewer in few
        # dimensions for that. Twice as many effective particles as draws make ties rare.
        self._needed = (3 + 3 * blocks.dims).clamp(max=12).maximum(2 * self._copies)
        self._unit = 2 ** (2 * self._copies).clamp(min=math.ceil(num_samples / 4)).double().log2().ceil().long()
        self.log_evidence = torch.zeros_like(self._starts, dtype=torch.float64)
        self.size, self.quality = self.log_evidence.clone(), self.log_evidence.clone()
        self._run()

    def complaint(self, fails: Tensor) -> str:
        """Say which cells could not be inferred."""
        blocks, first = self._blocks, int(fails.nonzero()[0])
        latent, observed = (
            listing(node for node, flag in zip(blocks.nodes, flags[first].tolist(), strict=True) if flag)
            for flags in (blocks.latent, blocks.observed)
        )
        cause = (
            "The model gives those observed values no probability, or too little to find."
            if self.log_evidence[first].isneginf()
            else "The sampler did not converge: they leave too little room, or contradict each other."
        )
        return (
            f"Cannot infer {latent} from {observed} in {int(fails[self.index].sum())} of the rows. {cause} "
            "Check them for errors, fill in one of the unknown values, or leave out one of the observed ones."
        )

    def _run(self) -> None:
        blocks, unit = self._blocks, self._unit
        levels = blocks.latent * blocks.per_node(lambda mechanism: len(mechanism.domain.levels))
        combinations = levels.where(blocks.latent, 1).double().prod(1)
        is_listable = (combinations > 0) & (combinations <= _MOST_COMBINATIONS) & (blocks.dims == blocks.latent.sum(1))
        self._try(by_enumeration, is_listable, combinations.long())
        # With fewer particles than this, a level could go untried.
        unit = unit.maximum(2 ** (2 * levels.amax(1).clamp(min=1)).double().log2().ceil().long())
        self._escalate(by_weighting, ~is_listable, unit, (4, 32))
        # A learnt mechanism's support does not depend on its parents, so what one particle rules out, all do.
        is_open_ended = ((blocks.latent | blocks.observed) & blocks.per_node(lambda m: not m.support_is_inferred)).any(
            1
        )
        self.quality[self.log_evidence.isneginf() & ~is_open_ended] = math.inf
        # Solving would miss an atom that meets the evidence exactly.
        is_solvable = (blocks.dims <= _MOST_SOLVED) & (
            blocks.latent & blocks.per_node(lambda m: not m.domain.discrete)
        ).any(1)
        is_solvable &= ~(blocks.latent & blocks.per_node(lambda m: bool(m.domain.atoms))).any(1)
        self._escalate(partial(by_solving, reach=1.0), is_solvable, unit, (2, 8, 32))
        self._escalate(partial(by_solving, reach=0.25), is_solvable, unit, (8, 32, 128))
        for moves, effort in enumerate((16, 64, 256, 2048), 1):
            self._try(partial(by_tempering, moves=moves), self.quality < 1, unit * effort, is_last=effort == 2048)

    def _escalate(self, sample: Sampler, is_open: Tensor, unit: Tensor, efforts: tuple[int, ...]) -> None:
        """Add particles for as long as the effective sample size promises to become enough."""
        for effort in efforts:
            self._try(sample, is_open & (self.quality < 1), unit * effort)
            is_open = is_open & (self.size > 1.5) & (self.quality * efforts[-1] > 2 * effort)

    def _try(self, sample: Sampler, is_open: Tensor, counts: Tensor, is_last: bool = False) -> None:
        for count in counts[is_open].unique().tolist():
            pools = (is_open & (counts == count)).nonzero()[:, 0]
            widths, order = self._blocks.dims[pools].sort(descending=True)
            pools, dims, start = pools[order], widths.tolist(), 0
            while start < len(pools):
                part = pools[start : start + max(_CELLS // (count * dims[start]), 1)]
                blocks, most = self._blocks[part], 2 ** max((_MOST_CELLS // dims[start]).bit_length() - 1, 8)
                particles = sample(blocks, min(count, most))
                self._judge(part, particles, sample is by_enumeration, is_last)
                if self._draws:
                    self._write(part, blocks, particles, sample is by_enumeration, self._draws)
                start += len(part)

    def _judge(self, pools: Tensor, particles: Particles, is_exact: bool, is_last: bool) -> None:
        log_weights, count = particles.log_weights, particles.log_weights.shape[1]
        self.log_evidence[pools] = log_weights.logsumexp(1) - math.log(count)
        if is_exact:
            self.size[pools] = self.quality[pools] = math.inf
            return
        shares = log_weights.softmax(1)
        if particles.origins is not None:
            # Particles with one ancestor count as one (Chan and Lai, 2013), so moves that fail to mix cannot hide.
            shares = torch.zeros_like(shares).scatter_add_(1, particles.origins, shares)
        self.size[pools] = size = shares.square().sum(1).reciprocal().nan_to_num(0)
        quality = size / self._needed[pools]
        if not self._draws:
            variance = shares.view(len(pools), _GROUPS, -1).sum(2).var(1).nan_to_num(1) * _GROUPS
            quality = quality.minimum(size / 16).minimum((_WORST_ERROR if is_last else _WANTED_ERROR) ** 2 / variance)
        self.quality[pools] = quality

    def _write(self, pools: Tensor, blocks: Blocks, particles: Particles, is_exact: bool, draws: Values) -> None:
        copies, weights = self._copies[pools, None], particles.log_weights.softmax(1).nan_to_num(1)
        member = torch.arange(int(copies.max()), device=pools.device)
        if is_exact:
            picks = pick(weights, uniform((len(pools), len(member)), weights))
        else:
            order = permutation(weights.shape[1], pools.device)
            picks = order[pick(weights[:, order], (member + uniform(copies.shape, weights)) / copies)]
        values = particles.values.gather(2, picks[:, None].expand(-1, particles.values.shape[1], -1))
        for node, at, slots in blocks.cells():
            block, copy = (member < copies[at]).nonzero().unbind(1)
            rows = self._rows[self._starts[pools[at[block]]] + copy]
            chosen = values[at[block, None], slots[block], copy[:, None]]
            draws[node][rows] = chosen.view(-1, *draws[node].shape[1:]).to(draws[node].dtype)
