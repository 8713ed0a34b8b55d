"""The dependence in a table among causes that its graph leaves unconnected, as a Gaussian copula of their noise.

Graphs seldom draw the edges among confounders, since no effect needs them. A sample of whole rows does.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtri

from pyro_causalnf.mechanisms import Values
from pyro_causalnf.mechanisms.ranked import expected_noise
from pyro_causalnf.observations import Observations
from pyro_causalnf.observations.sampling import spread_rows
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import normal

__all__ = ["fit_copula", "tied_noise"]

_ROWS, _MAX_NOISES = 10_000, 1000
# Independent roots pass for dependent in one fit in so many. A weaker correlation moves no mean noticeably.
_FALSE_ALARM, _LEAST_CORRELATION = 1e-3, 0.05
_GUMBEL_SPREAD = torch.pi / 6**0.5
_LEAST_EIGENVALUE = 0.01

Copula = Mapping[str, Any]
"""`nodes` names the root behind each normal noise, and `correlation` is their matrix. A category has one per level."""


def fit_copula(model: StructuralModel, data: Observations) -> Copula:
    """Estimate the correlations of the noises of the roots that have children, if the data show any."""
    roots = [n for n in model.nodes if not model.graph.parents(n) and model.graph.children(n) and _is_learnt(model, n)]
    data, scores = data[spread_rows(len(data), _ROWS)], dict[str, Tensor]()
    share = torch.ones(len(data), dtype=torch.float64) if data.weight is None else data.weight
    for node in roots if len(roots) > 1 else ():
        value = data.values[node]
        seen = ~value.isnan() & ~data.excluded.get(node, torch.tensor(False))
        noise = expected_noise(model.mechanism(node)({}), value[seen]).reshape(int(seen.sum()), -1).clamp(-5, 10)
        noise = (noise - share[seen] @ noise / share[seen].sum()) / (_GUMBEL_SPREAD if noise.shape[1] > 1 else 1)
        if len(noise) and sum(block.shape[1] for block in (*scores.values(), noise)) <= _MAX_NOISES:
            scores[node] = noise.new_zeros(len(data), noise.shape[1]).index_put((seen,), noise)
    if len(scores) < 2:
        return {}
    owners = [node for node, block in scores.items() for _ in block.T]
    stacked = torch.cat(list(scores.values()), 1)
    covariance = (stacked.T * share) @ stacked / share.sum()
    place = torch.tensor([list(scores).index(node) for node in owners])
    is_own = place[:, None] == place
    found = (
        (covariance / covariance.diagonal().outer(covariance.diagonal()).sqrt()).nan_to_num(0).masked_fill(is_own, 0)
    )
    chance = -float(ndtri(torch.tensor(_FALSE_ALARM / len(owners) ** 2))) / float(share.sum()) ** 0.5
    tied = torch.isin(place, place[(found.abs() > max(chance, _LEAST_CORRELATION)).any(1)])
    if not tied.any():
        return {}
    # A discrete or missing value shows only part of its noise, which shrinks the covariance by the variance shown.
    undo = torch.linalg.pinv(covariance * is_own, hermitian=True, rtol=1e-4)
    correlation = torch.where(is_own, torch.eye(len(owners)), (undo @ covariance @ undo).clamp(-1, 1))[tied][:, tied]
    values, axes = torch.linalg.eigh(correlation)
    correlation = axes * values.clamp(min=_LEAST_EIGENVALUE) @ axes.T
    # Each root's own noises must stay independent and standard, or its distribution would change.
    whiten = torch.linalg.inv(torch.linalg.cholesky(correlation * is_own[tied][:, tied]))
    nodes = [node for node, is_tied in zip(owners, tied, strict=True) if is_tied]
    return {"nodes": nodes, "correlation": (whiten @ correlation @ whiten.T).tolist()}


def tied_noise(model: StructuralModel, copula: Copula, count: int, given: Values) -> dict[str, Tensor]:
    """Draw the tied roots' noises for `count` rows, given the values of some roots."""
    places = {node: [at for at, name in enumerate(copula["nodes"]) if name == node] for node in copula.get("nodes", ())}
    places = {node: at for node, at in places.items() if _is_learnt(model, node) and len(at) == _width(model, node)}
    if not places:
        return {}
    correlation = torch.tensor(copula["correlation"], dtype=torch.float64, device=model.device)
    draws = normal([count, len(correlation)], correlation) @ torch.linalg.cholesky(correlation).T
    if known := [node for node in places if node in given]:
        # Moving the draws by their regression on the known noises conditions them (Matheron's rule).
        at, noise = [at for node in known for at in places[node]], model.infer_noise(given, known)
        shown = torch.cat([ndtri((-(-x).exp()).exp()) if x.dim() > 1 else x[:, None] for x in noise.values()], 1)
        draws += (shown.clamp(-8, 8) - draws[:, at]) @ torch.linalg.solve(correlation[at][:, at], correlation[at])
    return {node: -(-log_ndtr(draws[:, at])).log() if len(at) > 1 else draws[:, at[0]] for node, at in places.items()}


def _is_learnt(model: StructuralModel, node: str) -> bool:
    return model.mechanism(node).support_is_inferred and len(model.mechanism(node).domain.levels) != 1


def _width(model: StructuralModel, node: str) -> int:
    domain = model.mechanism(node).domain
    return len(domain.levels) if domain.kind == "categorical" else 1
