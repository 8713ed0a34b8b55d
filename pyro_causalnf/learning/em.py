"""Monte Carlo EM: maximum likelihood with the missing cells integrated out."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from pyro_causalnf.errors import warn
from pyro_causalnf.inference import Pattern, infer
from pyro_causalnf.inference.copula import fit_copula
from pyro_causalnf.learning.learner import by_learner
from pyro_causalnf.observations import Batches, Observations, Rows
from pyro_causalnf.scm import StructuralModel

__all__ = ["completed", "expectation_maximisation", "starting_rows"]

# Each round draws this many rows where there are fewer, which keeps its Monte Carlo error below the sampling error.
_DRAWN_ROWS = 4000
_MAX_DRAWS_PER_ROW = 8
# Only the last round's Monte Carlo error stays in the result, so only it is worth this many times the draws.
_LAST_ROUND = 4
_MAX_ROUNDS = 40
# Half of what a query starts from, since a fit's own rows are seldom far in a tail. Those that need more get more.
_PARTICLES = 32
# A first fit needs this share of the node's rows to be complete, or this many complete rows per column that it reads.
_COMPLETE_SHARE, _COMPLETE_ROWS = 0.25, 10
# Leaving out a greater share of the rows, those whose posterior cannot be had, could bias the fit visibly.
_MOST_FAILURES = 0.01


def starting_rows(data: Observations, node: str, parents: Sequence[str], seed: int) -> Rows:
    """Gather the rows for a node's first fit, which are all it needs if its family has no latent cell.

    These are the family's complete rows. Where they are too few, missing parents are filled from other rows.
    """
    family = replace(data, values={name: data.values[name] for name in (*parents, node)})
    missing_cells = family.missing()
    if not missing_cells:
        return family.rows(node, parents)
    known = ~family.values[node].isnan() & ~data.excluded.get(node, torch.tensor(False))
    whole = known & ~reduce(Tensor.logical_or, missing_cells.values())
    if whole.sum() >= min(_COMPLETE_SHARE * int(known.sum()), _COMPLETE_ROWS * len(family.values)):
        return family[whole].rows(node, parents)
    generator, values = torch.Generator().manual_seed(seed), dict(family.values)
    for name, missing in missing_cells.items():
        donors = values[name][~missing]
        picks = torch.randint(len(donors), missing.shape, generator=generator)
        values[name] = torch.where(missing, donors[picks], values[name])
    return replace(data, values=values, excluded={})[known].rows(node, parents)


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
    mechanisms = {node: model.mechanism(node) for node in nodes if model.mechanism(node).learner is not None}
    if not mechanisms:
        return
    model, is_latent = _with_copula(model, data), pattern.latent_rows()
    settled, rows = replace(data, excluded=pattern.excluded)[~is_latent], is_latent.nonzero()[:, 0]
    rounds = _rounds(model, pattern, list(mechanisms))
    for round_ in track(range(rounds)):
        most = _MAX_DRAWS_PER_ROW * (1 if data.counts is None else int(data.counts[rows].max()))
        copies = min(max(_DRAWN_ROWS // len(rows), 1), most) * (_LAST_ROUND if round_ == rounds - 1 else 1)
        posterior = infer(model, data[rows.repeat(copies)], _PARTICLES)
        parts = [settled, _diluted(posterior.draw[~posterior.failed], copies)]
        # Later rounds do not pay for a hopeless row again. `completed` reports it.
        rows = rows[~posterior.failed.view(copies, -1).all(0)]
        _require_few(int(is_latent.sum()) - len(rows), len(data), posterior.reason)
        if not len(rows):
            return
        for learner, own in by_learner({node: mechanism.learner for node, mechanism in mechanisms.items()}):
            batches = {node: _batches(parts, node, mechanisms[node].parents) for node in own}
            learner.refit({node: mechanisms[node] for node in own}, batches)


def completed(model: StructuralModel, data: Observations) -> Observations:
    """Draw the missing cells of rows that are to be fitted, leaving out the odd row whose posterior cannot be had."""
    if not data.missing():
        return data
    posterior = infer(_with_copula(model, data), data)
    if not posterior.reason:
        return posterior.draw
    _require_few(int(posterior.failed.sum()), len(data), posterior.reason)
    warn(f"{posterior.reason} The fit leaves those rows out.")
    return posterior.draw[~posterior.failed]


def _with_copula(model: StructuralModel, data: Observations) -> StructuralModel:
    """Let a row's other roots tell of a missing one. If they did not, its effects would be put down to them."""
    if not all(map(model.graph.parents, data.missing())):
        model = model.with_mechanisms({})
        model.copula = fit_copula(model, data)
    return model


def _require_few(failures: int, rows: int, reason: str) -> None:
    if failures > max(_MOST_FAILURES * rows, 1):
        raise ValueError(reason)


def _batches(parts: Sequence[Observations], node: str, parents: Sequence[str]) -> Batches:
    return [rows for part in parts if len(rows := part.rows(node, parents))].copy


def _diluted(data: Observations, copies: int) -> Observations:
    weight = torch.ones(len(data), dtype=torch.float64) if data.weight is None else data.weight
    return replace(data, weight=weight / copies)


def _rounds(model: StructuralModel, pattern: Pattern, nodes: Sequence[str]) -> int:
    """EM's error falls each round by the share of information that is missing: go on until little is left."""
    families = ([node, *model.mechanism(node).parents] for node in nodes)
    masks = ([pattern.latent[name] for name in family if name in pattern.latent] for family in families)
    share = max(reduce(Tensor.logical_or, family).double().mean().item() for family in masks if family)
    # The rows that lack a cell may be the most telling ones, so allow for more than their share.
    rate = min(math.sqrt(share), 0.99)
    return min(math.ceil(math.log(0.02) / math.log(rate)), _MAX_ROUNDS)
