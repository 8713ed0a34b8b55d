"""Monte Carlo EM: maximum likelihood with the missing cells integrated out."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor

from pyro_causalnf.inference.pattern import Pattern
from pyro_causalnf.inference.posterior import Chains
from pyro_causalnf.learning.learner import by_learner
from pyro_causalnf.observations import Batches, Observations, Rows
from pyro_causalnf.scm import StructuralModel

__all__ = ["expectation_maximisation", "starting_rows"]

_CHAINS = 4000
_MAX_CHAINS_PER_ROW = 10
_MAX_ROUNDS = 40
_POOLED_DRAWS = 4


def starting_rows(data: Observations, node: str, parents: Sequence[str], seed: int) -> Rows:
    """Gather the rows for a node's first fit, which are all it needs if its family has no latent cell.

    These are the family's complete rows. Where they are too few, the parents' gaps are filled from other rows.
    """
    family = Observations({name: data.values[name] for name in (*parents, node)}, data.weight, data.excluded)
    gaps = family.missing()
    if not gaps:
        return family.rows(node, parents)
    known = ~family.values[node].isnan() & ~data.excluded.get(node, torch.tensor(False))
    whole = known & ~reduce(Tensor.logical_or, gaps.values())
    if whole.sum() >= 0.25 * known.sum():
        return family[whole].rows(node, parents)
    generator, values = torch.Generator().manual_seed(seed), dict(family.values)
    for name, missing in gaps.items():
        donors = values[name][~missing]
        picks = torch.randint(len(donors), missing.shape, generator=generator)
        values[name] = torch.where(missing, donors[picks], values[name])
    return Observations(values, data.weight)[known].rows(node, parents)


def expectation_maximisation(
    model: StructuralModel, data: Observations, nodes: Sequence[str], track: Callable[[range], Iterable[int]] = iter
) -> None:
    """Refit the mechanisms of `nodes` in place, alternating with posterior draws of the latent cells.

    Args:
        model: The starting point. The forms of its mechanisms are kept.
        data: Rows with at least one latent cell among them.
        nodes: The nodes whose own or whose parents' cells are latent.
        track: Wraps the rounds, for a progress bar.
    """
    pattern = Pattern(model.graph, data)
    is_latent = pattern.latent_rows()
    settled = Observations(data.values, data.weight, pattern.excluded)[~is_latent]
    copies = min(max(_CHAINS // int(is_latent.sum()), 1), _MAX_CHAINS_PER_ROW)
    chains = Chains(model, data[is_latent.nonzero()[:, 0].repeat(copies)])
    rounds = _rounds(model, pattern, nodes)
    for round_ in track(range(rounds)):
        draws = []
        # Only the last round's Monte Carlo error stays in the result, so only it is worth several draws.
        for _ in range(_POOLED_DRAWS if round_ == rounds - 1 else 1):
            chains.advance()
            draws.append(chains.draw())
        parts = [settled, *(_diluted(draw, copies * len(draws)) for draw in draws)]
        for learner, own in by_learner({node: model.mechanism(node).learner for node in nodes}):
            mechanisms = {node: model.mechanism(node) for node in own}
            learner.refit(mechanisms, {node: _batches(parts, node, mechanisms[node].parents) for node in own})


def _batches(parts: Sequence[Observations], node: str, parents: Sequence[str]) -> Batches:
    return [rows for part in parts if len(rows := part.rows(node, parents))].copy


def _diluted(data: Observations, copies: int) -> Observations:
    weight = torch.ones(len(data), dtype=torch.float64) if data.weight is None else data.weight
    return Observations(data.values, weight / copies, data.excluded)


def _rounds(model: StructuralModel, pattern: Pattern, nodes: Sequence[str]) -> int:
    """EM's error falls each round by the share of information that is missing: go on until little is left."""
    families = ([node, *model.mechanism(node).parents] for node in nodes)
    masks = ([pattern.latent[name] for name in family if name in pattern.latent] for family in families)
    share = max(reduce(Tensor.logical_or, family).double().mean().item() for family in masks if family)
    # The rows that lack a cell may be the most telling ones, so allow for more than their share.
    rate = min(math.sqrt(share), 0.99)
    return min(math.ceil(math.log(0.02) / math.log(rate)), _MAX_ROUNDS)
