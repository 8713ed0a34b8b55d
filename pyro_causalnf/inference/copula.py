"""The dependence in a table among causes that its graph leaves unconnected, as a Gaussian copula of their noise.

Graphs seldom draw the edges among confounders, since no effect needs them. Whole rows and missing cells do.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.polynomial.hermite_e import hermevander
from scipy.special import factorial
from torch import Tensor
from torch.special import ndtri

from pyro_causalnf.inference.ties import MAX_LEVELS, Root, conditional, noise_width, root_scores
from pyro_causalnf.observations import Observations
from pyro_causalnf.observations.sampling import spread_rows
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import normal, seeded

__all__ = ["Copula", "fit_copula"]

_ROWS, _MAX_NOISES = 10_000, 1000
# Independent roots pass for dependent in one fit in so many. A weaker correlation moves no mean noticeably.
_FALSE_ALARM, _LEAST_CORRELATION = 1e-3, 0.05
_LEAST_EIGENVALUE = 0.01
# Each round leaves the missing share of the error, so these serve until about 70% of a root is missing.
_ROUNDS = 8
# Enough terms of Mehler's series for a correlation of 0.8, and halvings for three digits.
_TERMS, _HALVINGS = 16, 12

Copula = Mapping[str, Any]
"""`nodes` names the root behind each normal noise, and `correlation` is their matrix. A category has one per level."""


@torch.no_grad()
def fit_copula(model: StructuralModel, data: Observations) -> Copula:
    """Estimate the correlations of the roots that have children, if the data show any."""
    nodes = [n for n in model.nodes if not model.graph.parents(n) and model.graph.children(n) and noise_width(model, n)]
    data, roots = data[spread_rows(len(data), _ROWS)], dict[str, Root]()
    for node in nodes if len(nodes) > 1 else ():
        if noise_width(model, node) + sum(root.width for root in roots.values()) <= _MAX_NOISES:
            roots[node] = Root(model.mechanism(node), data.values[node])
    if len(roots) < 2:
        return {}
    scores = root_scores(roots, data.values, data.excluded)
    weight = torch.ones_like(scores[:, 0]) if data.weight is None else data.weight
    widths = torch.tensor([root.width for root in roots.values()], device=data.device)
    owner = torch.repeat_interleave(widths)
    found, pairs = _correlation(scores, weight, owner)
    chance = -float(ndtri(torch.tensor(_FALSE_ALARM / len(owner) ** 2))) / pairs.sqrt()
    is_evident = (found.abs() > chance.clamp(min=_LEAST_CORRELATION)) & (owner[:, None] != owner)
    if not (tied := torch.isin(owner, owner[is_evident.any(1)])).any():
        return {}
    if (narrow := tied & (widths <= MAX_LEVELS)[owner]).any():
        found[narrow[:, None] & narrow] = _imputed_correlation(scores[:, narrow], weight, owner[narrow]).flatten()
    # Shrinking what chance could give keeps a regression on many roots from being surer than the rows allow.
    found = found * (1 - 1 / (1 + pairs * found.square()))
    correlation = _valid(_of_noises(found, list(roots.values()))[tied][:, tied], owner[tied])
    return {"nodes": [list(roots)[at] for at in owner[tied].tolist()], "correlation": correlation.tolist()}


def _correlation(scores: Tensor, weight: Tensor, owner: Tensor) -> tuple[Tensor, Tensor]:
    """Return the correlations over the rows that show both scores, and how many rows those are."""
    seen = (~scores.isnan()).double()
    pairs = seen.T * weight @ seen
    moments = (scores.nan_to_num().T * weight @ scores.nan_to_num() / pairs).nan_to_num(0)
    # A category's scores are white only taken together.
    spread = moments.diagonal().sqrt().where(owner.bincount()[owner] == 1, 1)
    return (moments / spread.outer(spread)).nan_to_num(0), pairs


def _imputed_correlation(scores: Tensor, weight: Tensor, owner: Tensor) -> Tensor:
    """Estimate the correlations by stochastic EM, since the rows that show a root may be unlike the rest."""
    found, rows = _correlation(scores, weight, owner)[0], scores.isnan().any(1)
    with seeded(0, scores.device):
        for _ in range(_ROUNDS if rows.any() else 0):
            some, filled = scores[rows], scores.clone()
            prior = conditional(_valid(found, owner).inverse(), some, some.isnan(), torch.ones_like(found[0]))
            draws = prior.mean + (prior.factors[prior.pattern] @ normal([*prior.mean.shape, 1], some))[..., 0]
            filled[rows] = some.scatter(1, prior.order, draws).where(some.isnan(), some)
            found = _correlation(filled, weight, owner)[0]
    return found


def _of_noises(found: Tensor, roots: Sequence[Root]) -> Tensor:
    """Turn the scores' correlations into the noises', which are stronger, since a discrete value shows only a part.

    By Mehler's formula the former are power series in the latter. The first term alone would overshoot for rare values.
    """
    undo = torch.block_diag(*(root.whiten for root in roots))
    first, terms = undo @ found @ undo, torch.cat([_hermite_terms(root) for root in roots])
    low, high = torch.zeros_like(first), first.clamp(-1, 1)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_past = sum(middle ** (n + 1) * term.outer(term) for n, term in enumerate(terms.T)) / first > 1
        low, high = low.where(is_past, middle), middle.where(is_past, high)
    return high


def _hermite_terms(root: Root) -> Tensor:
    """Expand each score in Hermite polynomials of its noise, relative to the first. A category gets only that one."""
    if root.grid is None:
        return torch.eye(1, _TERMS).to(root.chances).expand(root.width, -1)
    polynomials = hermevander(root.grid.cpu().numpy(), _TERMS) / factorial(range(_TERMS + 1)) ** 0.5
    return (root.scores(root.values) @ root.whiten).T * root.chances @ root.grid.new_tensor(polynomials[:, 1:])


def _valid(matrix: Tensor, owner: Tensor) -> Tensor:
    """Make a positive definite matrix in which each root's own block is the identity, so its distribution stays."""
    is_own = owner[:, None] == owner
    values, axes = torch.linalg.eigh(torch.eye(len(owner)).to(matrix).where(is_own, matrix))
    matrix = axes * values.clamp(min=_LEAST_EIGENVALUE) @ axes.T
    whiten = torch.linalg.cholesky(matrix * is_own).inverse()
    return whiten @ matrix @ whiten.T
