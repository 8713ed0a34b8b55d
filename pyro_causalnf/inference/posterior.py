"""The posterior of each row's unknown nodes given the rest, and the likelihood with them integrated out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_causalnf.inference.blocks import Blocks
from pyro_causalnf.inference.pattern import Pattern
from pyro_causalnf.inference.pools import Pools
from pyro_causalnf.inference.proposals import log_likelihood
from pyro_causalnf.inference.ties import Ties
from pyro_causalnf.mechanisms import Values
from pyro_causalnf.observations import Observations
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.scm.evaluator import evaluate

__all__ = ["Posterior", "complete", "infer", "marginal_log_prob"]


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
def infer(model: StructuralModel, data: Observations, num_samples: int = 64) -> Posterior:
    """Find the posterior of each row's missing cells given its observed ones. A node with no data is all NaN.

    Each group of cells starts with `num_samples` particles, and gets more if it needs them.
    """
    pattern = Pattern(model.graph, data)
    values = dict(data.values) | {node: data.values[node].clone() for node in pattern.missing}
    size = torch.full((len(data),), math.inf, dtype=torch.float64, device=data.device)
    failed, reason, ties = size < 0, "", Ties(model, data, pattern.missing)
    for blocks in _blocks(model, data, pattern, ties):
        pools = Pools(blocks, num_samples, values)
        size.scatter_reduce_(0, blocks.rows, pools.size[pools.index], "amin")
        if (fails := (pools.quality < 1) | pools.log_evidence.isneginf()).any():
            failed[blocks.rows[fails[pools.index]]], reason = True, pools.complaint(fails)

    def draw_barren(node: str, world: Values, _: bool) -> Tensor:
        mechanism, rows = model.mechanism(node), pattern.barren[node].nonzero()[:, 0]
        distribution = mechanism({parent: world[parent][rows] for parent in mechanism.parents})
        return world[node].index_put_((rows,), distribution.expand(rows.shape).sample().to(world[node]))

    if tied := {node: mask for node, mask in pattern.barren.items() if node in ties.roots}:
        ties.fill(values, tied)
    values = evaluate(model, [node for node in pattern.barren if node not in tied], draw_barren, values)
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
    for blocks in _blocks(model, data, pattern, Ties(model, data, pattern.latent)):
        pools = Pools(blocks, num_samples)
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


def _blocks(model: StructuralModel, data: Observations, pattern: Pattern, ties: Ties) -> Iterator[Blocks]:
    if pattern.latent:
        # Each block holds a flag per node, and a row may have nearly as many blocks as nodes.
        for rows in pattern.latent_rows().nonzero()[:, 0].split(max(2**25 // len(model.nodes) ** 2, 1024)):
            yield Blocks.find(model, data, pattern, ties, rows)
