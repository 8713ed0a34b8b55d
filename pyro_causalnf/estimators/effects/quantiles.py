"""Quantiles of the outcome, found by estimating its distribution function on a grid and inverting that."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from pyro_causalnf.estimators.effects.query import Query
from pyro_causalnf.seeding import normal

__all__ = ["outcome_quantiles", "read_ranks"]

_POINTS_PER_SCENARIO = 21
_GRID_ROWS = 2000
_DRAWS = 2000
_EXTREME = 0.005


def read_ranks(quantiles: Any) -> np.ndarray:
    """Check the argument `quantiles` of `effect`."""
    ranks = np.atleast_1d(np.asarray(quantiles, dtype=float))
    if ranks.ndim > 1 or not ranks.size or not ((ranks >= _EXTREME) & (ranks <= 1 - _EXTREME)).all():
        raise ValueError(
            f"quantiles must lie between {_EXTREME} and {1 - _EXTREME}, like [0.1, 0.5], not {quantiles!r}."
        )
    return ranks


def outcome_quantiles(query: Query, ranks: np.ndarray, robust: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (scenarios, ranks, groups) quantiles, their deviations, and each group's degrees of freedom."""
    domain = query.model.mechanism(query.route.outcome).domain
    if domain.levels:
        raise ValueError(f"{query.route.outcome!r} has only a few levels. Ask for one's probability with event=.")
    grid = _grid(query)

    def measure(value: Tensor) -> Tensor:
        return torch.cat([value[None], value <= grid.reshape(-1, *[1] * value.dim())])

    averages = query.means(measure, robust, is_rough=True)
    deviations = averages.deviations()
    # Whitened draws have exactly the covariance, which leaves little Monte Carlo error in the interval.
    mixing = torch.linalg.qr(normal([max(_DRAWS, len(deviations)), len(deviations)], grid)).Q
    noise = math.sqrt(len(mixing)) * torch.tensordot(mixing, deviations, 1)
    shares = torch.cat([averages.mean[None], averages.mean + noise]).unflatten(1, (len(query.scenarios), -1))
    found = _inverted(shares[:, :, 1:].transpose(-1, -2), grid, grid.new_tensor(ranks)).transpose(-1, -2)
    found = found.ceil() if domain.kind == "integer" else found
    return found[0], (found[1:] - found[0]) / math.sqrt(len(mixing)), averages.dof


def _grid(query: Query) -> Tensor:
    """Place thresholds by the model's own quantiles in each scenario, and on both sides of each atom."""
    population, route = query.filled, query.route
    ranks = ndtr(torch.linspace(-3.3, 3.3, _POINTS_PER_SCENARIO)).to(population.weight)
    outcomes = query.outcome_draws(_GRID_ROWS)
    atoms = ranks.new_tensor(query.model.mechanism(route.outcome).domain.atoms)
    points = [outcome.quantile(ranks, interpolation="nearest") for outcome in outcomes]
    return torch.cat([*points, atoms, atoms.nextafter(atoms - 1)]).unique()


def _inverted(shares: Tensor, grid: Tensor, ranks: Tensor) -> Tensor:
    """Interpolate on the normal scale, where distribution functions are nearly straight. The grid is the last axis."""
    heights = ndtri(shares.sort().values.clamp(1e-4, 1 - 1e-4)).contiguous()
    wanted = ndtri(ranks).expand(*heights.shape[:-1], -1).contiguous()
    above = torch.searchsorted(heights, wanted).clamp(max=len(grid) - 1)
    below = (above - 1).clamp(min=0)
    low, high = heights.gather(-1, below), heights.gather(-1, above)
    return torch.lerp(grid[below], grid[above], ((wanted - low) / (high - low + 1e-12)).clamp(0, 1))
