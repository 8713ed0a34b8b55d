"""Dropping the features that others can stand in for, since each costs time in every query."""

from typing import cast

import torch
from torch import Tensor, nn

from pyro_causalnf.mechanisms.leaf import Leaf
from pyro_causalnf.mechanisms.regressor import Regressor, Ridges, Term, subsets
from pyro_causalnf.training.regression import spread_rows
from pyro_causalnf.training.regression.evidence import cholesky

__all__ = ["prune"]

# As shares of the function's posterior variance: the squared change allowed in it, and the variance that may be lost.
_CHANGE = 0.02
_LOST_VARIANCE = 0.1
_ROWS = 1200
_TINY = 1e-30
# Keeps weights small enough for units that run in single precision.
_JITTER = 1e-9


def prune(leaf: Leaf, regressor: Regressor, inputs: Tensor, generator: torch.Generator) -> None:
    """Project one of the leaf's regressors, and its posterior, onto as few of its features as keep both."""
    terms, parts = cast(list[Term], list(regressor.terms)), leaf.parts()
    if leaf.posterior_root is None or not any(isinstance(term, Ridges) for term in terms):
        return
    weight = torch.cat([term.weight for term in terms])
    start = sum(len(part.weight) for part in parts[: parts.index(terms[0])])
    before, root, after = leaf.posterior_root.tensor_split([start, start + len(weight)])

    probes = _probes(inputs, generator)
    features = torch.cat([term.jacobians(probes)[0] for term in terms])
    features /= (root.T @ features).norm(dim=0)
    gram = features @ features.T / features.shape[1]
    targets = torch.cat([weight[:, None] / _CHANGE**0.5, root / _LOST_VARIANCE**0.5], 1)
    kept = _select(gram, targets, num_forced=len(regressor.affine.weight))

    # Kept features keep their weights, and share out those of the dropped ones.
    projection, block = torch.eye(len(weight)).to(gram)[kept], gram[kept][:, kept]
    factor = cholesky(block, _TINY, _JITTER)
    projection += torch.cholesky_solve(gram[kept] - block @ projection, factor)
    variance = projection.square() @ torch.cat([term.precision for term in terms]).reciprocal()
    regressor.terms = nn.ModuleList(subsets(terms, kept, projection @ weight, 1 / variance))
    leaf.posterior_root = torch.linalg.qr(torch.cat([before, projection @ root, after]).T, mode="r").R.T


def _probes(inputs: Tensor, generator: torch.Generator) -> Tensor:
    """Return points to keep the function at: rows, and rows recombined and stretched as by interventions."""
    rows = torch.cat([inputs[:, spread_rows(inputs.shape[1], _ROWS)], *inputs.aminmax(dim=1, keepdim=True)], 1)
    order = torch.rand(rows.shape, generator=generator).argsort(1).to(rows.device)
    stretch = 1 + torch.rand(rows.shape[1], generator=generator).to(rows) ** 4
    return torch.cat([rows, rows.gather(1, order) * stretch], 1)


def _select(gram: Tensor, targets: Tensor, num_forced: int) -> Tensor:
    """Take the first features, then greedily more, until the functions with weights `targets` err by under one."""
    floor = _JITTER * gram.diagonal() + _TINY
    remaining, matches = gram.clone(), gram @ targets
    error = float((targets * matches).sum())
    kept: list[int] = []
    while len(kept) < len(gram) and (len(kept) < num_forced or error > 1):
        gains = matches.square().sum(1) / (remaining.diagonal() + floor)
        gains[kept] = -1
        pick = len(kept) if len(kept) < num_forced else int(gains.argmax())
        error -= float(gains[pick])
        share = remaining[pick] / (remaining[pick, pick] + floor[pick])
        matches = matches - share.outer(matches[pick])
        remaining = remaining - share.outer(remaining[pick])
        kept.append(pick)
    return torch.tensor(sorted(kept), device=gram.device)
