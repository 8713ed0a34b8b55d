"""Finding a node that is a polynomial of its parents, with no noise: a total, a product or a copy."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.exact import Exact
from pyro_causalnf.mechanisms.scalar.numeric import LEAST_SCALE, Numeric
from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.mechanisms.scalar.stages import Link
from pyro_causalnf.mechanisms.scalar.terms import Affine, Monomials, Term
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.rows import MAX_DENSE_LEVELS, centre_and_spread
from pyro_causalnf.observations.sampling import spread_rows

__all__ = ["fit_exact"]

_TOLERANCE = 1e-5  # in standard deviations; allows for columns that were stored in single precision
_MAX_DEGREE, _MAX_FEATURES = 3, 120  # keep the test far cheaper than the search that follows it
_ROWS_PER_FEATURE = 2  # so that a perfect fit is no mere interpolation
# A discrete node can match its parents by luck. Its values must hold this many nats: 73 tosses of a coin.
_LEAST_INFORMATION = 50
_SD_OF_INTEGER = 0.07  # rounds to another number once in 10^12 rows
_NEAR_BOUND = 1e-3  # in standard deviations; if the rows come this near, new ones may come within rounding error
_KNEES_TO_STRAIGHT = 40  # this many knees from its bound, a link is straight to all digits


def fit_exact(domain: Domain, parents: Mapping[str, Domain], rows: Rows) -> Exact | None:
    """Return the polynomial of the lowest degree that gives every row's value, if there is one."""
    if not parents or _information(rows) < (_LEAST_INFORMATION if domain.discrete else 1):
        return None
    if any(len(rows.parents[name].unique()) < len(parent.levels) for name, parent in parents.items() if parent.levels):
        return None  # Nothing is certain of a level that these rows lack.
    inputs, (centre, spread) = rows.inputs(parents, MAX_DENSE_LEVELS), centre_and_spread(rows.value)
    matrix, target = inputs(rows.parents)[0], (rows.value - centre) / spread
    most = min(max(_MAX_FEATURES, len(matrix) + 1), rows.total / _ROWS_PER_FEATURE)
    degrees = [degree for degree in range(1, _MAX_DEGREE + 1) if math.comb(len(matrix) + degree, degree) <= most]
    some = spread_rows(len(rows), int(_ROWS_PER_FEATURE * most))
    if not degrees or _polynomial(matrix[:, some], target[some], degrees[-1]) is None:
        return None
    location = next(filter(None, (_polynomial(matrix, target, degree) for degree in degrees)), None)
    if location is None:
        return None

    scale = max(float((target - location(matrix, target.shape)).square().mean().sqrt()), LEAST_SCALE)
    link = Link(centre=centre, spread=spread)
    if domain.kind == "integer":
        scale = _SD_OF_INTEGER / spread
    elif not domain.levels:
        # The relation says more than bounds that were read from data: a profit may turn negative. They stay only where
        # rounding error could cross them, and the relation itself does not when the parents are paired differently.
        shuffled = {name: rows.parents[name].roll(k * len(rows) // len(parents)) for k, name in enumerate(parents)}
        reached = link.inverse(location(inputs(shuffled)[0], target.shape))
        nearest = _room(domain, rows.value[~torch.isin(rows.value, target.new_tensor(domain.atoms))])
        if nearest < _NEAR_BOUND * spread and _room(domain, reached) > -_TOLERANCE * spread:
            link = Link(domain.lower, domain.upper, min(nearest / _KNEES_TO_STRAIGHT, scale * spread), centre, spread)
    log_scale = Regressor.constant(target.new_tensor(math.log(scale)))
    own = Domain("integer") if domain.kind == "integer" else Domain(lower=link.lower, upper=link.upper)
    base = Numeric(inputs, own, link, location, log_scale, log_scale_range=(math.log(scale), math.log(scale)))
    atoms = () if domain.kind == "integer" else domain.atoms
    exact = Exact(domain if domain.levels else replace(own, atoms=atoms), base)
    exact.history = (("exact", rows.mean_log_density(exact)),)
    return exact


def _room(domain: Domain, values: Tensor) -> float:
    """Return the least distance from the values to a bound, which is negative if one lies outside."""
    return float(torch.minimum(values - domain.lower, domain.upper - values).min()) if len(values) else math.inf


def _information(rows: Rows) -> float:
    """Return the entropy of the node's values, times the number of rows."""
    counts = rows.value.unique(return_inverse=True)[1].bincount(rows.counts)
    return -float(counts.xlogy(counts / rows.total).sum())


def _polynomial(inputs: Tensor, target: Tensor, degree: int) -> Regressor | None:
    """Fit all monomials up to a degree by least squares. Returns nothing unless every row is met."""
    index, unbounded = torch.arange(len(inputs)), inputs.new_full((len(inputs), 1), math.inf)
    terms: list[Term] = [Affine(ones := inputs.new_ones(len(inputs) + 1), ones)]
    for power in range(2, degree + 1):
        factors = torch.combinations(index, power, with_replacement=True).T
        terms.append(Monomials(ones := inputs.new_ones(factors.shape[1]), ones, factors, -unbounded, unbounded))
    # Rounding errors grow with the value, so far rows count for less.
    size = 1 + target.abs()
    features = (torch.cat([term.features(inputs) for term in terms]) / size).T
    weight = torch.linalg.lstsq(features, (target / size)[:, None], driver="gelsd").solution[:, 0]
    if not (features @ weight - target / size).abs().max() < _TOLERANCE:
        return None
    for term, own in zip(terms, weight.split([len(term.weight) for term in terms]), strict=True):
        term.weight.copy_(own)
    return Regressor(terms)
