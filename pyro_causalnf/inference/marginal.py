"""The likelihood of rows that have missing cells."""

import math

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.errors import listing, warn
from pyro_causalnf.inference.pattern import Pattern
from pyro_causalnf.mechanisms.scalar.distribution import MonotoneDistribution
from pyro_causalnf.observations import Observations, chunks
from pyro_causalnf.scm import StructuralModel

__all__ = ["marginal_log_prob"]

_DRAWS = (256, 4096, 65536)
_ENOUGH_DRAWS = 30
_CELLS = 2**17


def marginal_log_prob(model: StructuralModel, data: Observations) -> Tensor:
    """Return each row's log-probability of its observed cells.

    Latent cells are integrated out by likelihood weighting on a Latin hypercube, which for one cell is a
    quadrature. Rows on which few draws carry the weight are done again with more.
    """
    pattern = Pattern(model.graph, data)
    result = torch.empty(len(data), dtype=torch.float64, device=data.device)
    is_latent = pattern.latent_rows() if pattern.latent else torch.zeros_like(result, dtype=torch.bool)
    exact, pending = (~is_latent).nonzero()[:, 0], is_latent.nonzero()[:, 0]
    for part in chunks(len(exact), _CELLS):
        result[exact[part]] = _log_weights(model, data[exact[part]], 1)[0]
    for count in _DRAWS:
        effective = torch.empty_like(pending, dtype=result.dtype)
        for part in chunks(len(pending), _CELLS // count):
            log_weights = _log_weights(model, data[pending[part]], count)
            result[pending[part]] = log_weights.logsumexp(0) - math.log(count)
            effective[part] = 1 / log_weights.softmax(0).square().sum(0)
        pending = pending[effective < _ENOUGH_DRAWS]
    if len(pending):
        nodes = [node for node, latent in pattern.latent.items() if latent[pending].any()]
        warn(
            f"log_prob is rough, and likely too low, for {len(pending)} rows: their observed cells leave very little "
            f"room for the missing {listing(nodes)}."
        )
    return result


def _log_weights(model: StructuralModel, data: Observations, count: int) -> Tensor:
    values, missing = dict(data.values), data.missing()
    total = torch.zeros(count, len(data), dtype=torch.float64, device=data.device)
    for node in model.nodes:
        distribution, value = model.mechanism(node)(values), values[node]
        if node in missing:
            values[node] = torch.where(missing[node], _stratified(distribution, total), value)
            term = distribution.log_prob(torch.where(missing[node], values[node][0], value)).masked_fill(
                missing[node], 0
            )
        else:
            term = distribution.log_prob(value)
        total += torch.where(data.excluded[node], 0, term) if node in data.excluded else term
    return total


def _stratified(distribution: Distribution, like: Tensor) -> Tensor:
    """Draw values shaped as `like`, so that those along the first axis cover the quantiles evenly."""
    count = len(like)
    ranks = ((torch.randperm(count, device=like.device).to(like.dtype) + 0.5) / count)[:, None]
    if isinstance(distribution, MonotoneDistribution):
        return distribution.icdf(ranks)
    if not distribution.has_enumerate_support:
        return distribution.expand(like.shape).sample().to(like.dtype)
    levels = distribution.enumerate_support(expand=False).reshape(-1, 1, 1).to(like.dtype)
    below = distribution.log_prob(levels[:-1]).exp().cumsum(0)
    return levels.flatten()[(below < ranks).sum(0)]
