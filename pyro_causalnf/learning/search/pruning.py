"""Dropping the features that others can stand in for, since each costs time in every query.

Features go one at a time and the rest make up for each, as in Optimal Brain Surgeon (Hassibi and Stork, 1993).
"""

from typing import cast

import torch
from torch import Tensor, nn

from pyro_causalnf.learning.search.regression.evidence import cholesky
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.mechanisms.scalar.terms import HiddenUnits, Term, subsets
from pyro_causalnf.observations.sampling import spread_rows

__all__ = ["prune"]

# As shares of the function's posterior variance: the squared change allowed in it, and the variance that may be lost.
_CHANGE, _LOST_VARIANCE = 0.02, 0.1
_ROWS = 1200  # several per feature
_COST_OF_MONOMIAL = 4.0  # its time in a query, over a hidden unit's
_JITTER = 1e-9  # keeps weights small enough for units that run in single precision
_TINY = 1e-30


def prune(mechanism: RegressionMechanism, regressor: Regressor, inputs: Tensor, generator: torch.Generator) -> None:
    """Project one of the mechanism's regressors, and its posterior, onto as few of its features as keep both."""
    terms, blocks = cast(list[Term], list(regressor.terms)), mechanism.parameter_blocks()
    if mechanism.posterior_root is None or not any(isinstance(term, HiddenUnits) for term in terms):
        return
    weight = torch.cat([term.weight for term in terms])
    start = sum(len(block.weight) for block in blocks[: blocks.index(terms[0])])
    before, root, after = mechanism.posterior_root.tensor_split([start, start + len(weight)])

    points = _test_points(inputs, generator)
    features = torch.cat([term.jacobians(points)[0] for term in terms])
    features /= (root.T @ features).norm(dim=0)
    gram = features @ features.T / features.shape[1]
    forced, costs = len(regressor.affine.weight), torch.cat([_cost(term) for term in terms])
    targets = torch.cat([weight[:, None] / _CHANGE**0.5, root / _LOST_VARIANCE**0.5], 1)
    kept = _select(gram, targets, costs, forced)
    projection = _projection(gram, kept)
    weight, gram = projection @ weight, gram[kept][:, kept]

    # The function itself needs fewer features than its posterior, and queries skip those with no weight.
    used = _select(gram, weight[:, None] / _CHANGE**0.5, costs[kept], forced)
    weight = torch.zeros_like(weight).index_copy(0, used, _projection(gram, used) @ weight)
    variance = projection.square() @ torch.cat([term.precision for term in terms]).reciprocal()
    regressor.terms = nn.ModuleList(subsets(terms, kept, weight, 1 / variance))
    mechanism.posterior_root = torch.linalg.qr(torch.cat([before, projection @ root, after]).T, mode="r").R.T


def _cost(term: Term) -> Tensor:
    return torch.full_like(term.precision, 1.0 if isinstance(term, HiddenUnits) else _COST_OF_MONOMIAL)


def _projection(gram: Tensor, kept: Tensor) -> Tensor:
    """Return the map by which kept features keep their weights, and take over those of the dropped ones."""
    own, inner = torch.eye(len(gram)).to(gram)[kept], gram[kept][:, kept]
    return own + torch.cholesky_solve(gram[kept] - inner @ own, cholesky(inner, _TINY, _JITTER))


def _test_points(inputs: Tensor, generator: torch.Generator) -> Tensor:
    """Return points to keep the function at: rows, and rows recombined and stretched as by interventions."""
    rows = torch.cat([inputs[:, spread_rows(inputs.shape[1], _ROWS)], *inputs.aminmax(dim=1, keepdim=True)], 1)
    order = torch.rand(rows.shape, generator=generator).argsort(1)
    stretch = 1 + torch.rand(rows.shape[1], generator=generator).to(rows) ** 4
    return torch.cat([rows, rows.gather(1, order) * stretch], 1)


def _select(gram: Tensor, targets: Tensor, costs: Tensor, num_forced: int) -> Tensor:
    """Greedily drop features after the first few, while the functions with weights `targets` err by under one."""
    inverse, targets = torch.cholesky_inverse(cholesky(gram, _TINY, _JITTER)), targets.clone()
    barred = torch.zeros_like(costs)
    barred[:num_forced] = torch.inf
    error, kept = 0.0, set(range(len(gram)))
    while len(kept) > num_forced:
        losses = targets.square().sum(1) / inverse.diagonal().clamp(min=_TINY) + barred
        pick = int((losses / costs).argmin())
        if not (error := error + float(losses[pick])) < 1:
            break
        share = inverse[pick] / inverse[pick, pick]
        targets.addr_(share, targets[pick].clone(), alpha=-1)
        inverse.addr_(share, inverse[pick].clone(), alpha=-1)
        barred[pick] = torch.inf
        kept.remove(pick)
    return torch.tensor(sorted(kept))
