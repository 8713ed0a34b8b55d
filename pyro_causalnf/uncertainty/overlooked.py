"""Doubt about a mechanism's form: terms that are too weak for any search to find, but that may be there.

Refits do not show this doubt, since each would pass over the same terms.
"""

from collections.abc import Collection, Sequence
from typing import cast

import torch
from torch import Tensor

from pyro_causalnf.learning.search.regression.evidence import cholesky
from pyro_causalnf.mechanisms import Mechanism, Values
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.mechanisms.scalar.terms import Monomials, Term
from pyro_causalnf.uncertainty.laplace import Steps, with_posterior

__all__ = ["OVERLOOKED", "add_overlooked_terms"]

# How large a term the search for a form may have passed over, in its own standard errors.
OVERLOOKED = 1.5
# An effect that took many weights to fit is also smoothed, and its features were searched for. This is the
# squared error that these add, over the variance that the posterior gives it.
_BIAS_PER_DOF, _MOST_DOF = 4.0, 100
_MAX_PRODUCTS = 200


def add_overlooked_terms(mechanism: Mechanism, moved: Collection[str], rows: Values) -> list[Steps]:
    """Give each searched location products and powers of the `moved` parents, at zero weight but uncertain.

    Args:
        mechanism: A private copy. Its `posterior_root` does not cover the new terms.
        moved: The parents that differ between the worlds compared.
        rows: Values of its parents like those it was fitted to.

    Returns:
        Directions along which the old terms make up for the new ones as well as they can, as they did in the fit.
    """
    members = [member for member in with_posterior(mechanism) if isinstance(member, RegressionMechanism)]
    return [steps for member in members if (steps := _extended(member, moved, rows))]


def _extended(mechanism: RegressionMechanism, moved: Collection[str], rows: Values) -> Steps | None:
    counts = zip(mechanism.parents, mechanism.inputs.num_levels, strict=True)
    owners = [parent for parent, count in counts for _ in range(count or 1)]
    movers = [index for index, parent in enumerate(owners) if parent in moved]
    old, inputs = cast(list[Term], list(mechanism.location.terms)), mechanism.inputs(rows)[0]
    if mechanism.location.is_constant or not movers:
        return None
    known, information = _features(old, inputs), _information(mechanism)
    # Sizes are sums of squared standard errors. Many terms of a sort would have shown together, as a chi-squared
    # whose noise is the root of their number.
    bias = _BIAS_PER_DOF * _nonlinear_dof(mechanism, known, inputs, movers, information)
    products, powers = _monomials(mechanism, inputs, movers, owners)
    sizes = {term: OVERLOOKED**2 * len(term.weight) ** 0.5 for term in (*products, *powers)}
    sizes = {term: size + bias * (term in (products or powers[-1:])) for term, size in sizes.items()}
    if not (new := list(sizes)):
        return None

    unknown, per_row = _features(new, inputs), information / inputs.shape[1]
    prior = torch.cat([term.precision for term in old])
    absorbed = torch.cholesky_solve(per_row * known @ unknown.T, cholesky(per_row * known @ known.T, prior)).T
    left = unknown - absorbed @ known
    curvature = per_row * left @ left.T + (absorbed * prior) @ absorbed.T
    root = cholesky(curvature, 1e-4 * information)
    # The terms stay at zero, so their whole size is error.
    each = torch.cat([torch.full_like(term.weight, (size / len(term.weight)) ** 0.5) for term, size in sizes.items()])
    steps = torch.linalg.solve_triangular(root, each.diag(), upper=False)
    mechanism.location.terms.extend(new)
    return Steps([term.weight for term in (*old, *new)], torch.cat([-steps @ absorbed, steps], 1))


def _features(terms: Sequence[Term], inputs: Tensor) -> Tensor:
    return torch.cat([term.features(inputs).double() for term in terms])


def _monomials(
    mechanism: RegressionMechanism, inputs: Tensor, movers: list[int], owners: list[str]
) -> tuple[list[Term], list[Term]]:
    """Return the moved inputs' products with the others, and their powers."""
    pairs = {(min(i, j), max(i, j)) for i in movers for j in range(len(owners)) if owners[i] != owners[j]}
    powers = [[(index,) * degree for index in movers if len(inputs[index].unique()) > degree] for degree in (2, 3, 4)]

    def terms(groups: Sequence[Sequence[tuple[int, ...]]]) -> list[Term]:
        box, factors = (mechanism.inputs.low, mechanism.inputs.high), map(torch.tensor, filter(None, groups))
        return [
            Monomials(inputs.new_zeros(len(f)), inputs.new_ones(len(f)), f.T.to(inputs.device), *box) for f in factors
        ]

    return terms([sorted(pairs)[:_MAX_PRODUCTS]]), terms(powers)


def _nonlinear_dof(
    mechanism: RegressionMechanism, features: Tensor, inputs: Tensor, movers: list[int], information: Tensor
) -> float:
    """Return how many weights' worth of variance the moved inputs' effect has, beyond that of their slopes."""
    if len(mechanism.location.terms) == 1:
        return 0.0
    swapped = inputs.clone()
    swapped[movers] = inputs[movers].roll(1, 1)
    change, moves = (
        _features(cast(list[Term], mechanism.location.terms), swapped) - features,
        (swapped - inputs)[movers],
    )
    errors = _location_root(mechanism).T @ change
    errors -= errors @ torch.linalg.pinv(moves.double()) @ moves.double()
    return min(float(information * errors.square().sum(0).mean() / 2), _MOST_DOF)


def _location_root(mechanism: RegressionMechanism) -> Tensor:
    """Return the rows of the posterior's root that belong to the location's weights."""
    start, size = _intercept(mechanism), sum(weight.numel() for weight in mechanism.location.parameters())
    return cast(Tensor, mechanism.posterior_root)[start : start + size].double()


def _intercept(mechanism: RegressionMechanism) -> int:
    """Return the place of the location's first weight in the posterior, where any level effects come first."""
    blocks = mechanism.parameter_blocks()
    after = sum(len(block.weight) for block in blocks[blocks.index(mechanism.location.affine) :])
    return len(cast(Tensor, mechanism.posterior_root)) - after


def _information(mechanism: RegressionMechanism) -> Tensor:
    """Return the curvature along the location's intercept, which says how many rows' worth the fit has seen."""
    if (effects := mechanism.by_value) is not None:
        return effects.doubt[: effects.grouping.sizes[0] - 1].reciprocal().sum()
    return torch.linalg.pinv(mechanism.posterior_root, rtol=1e-14)[:, _intercept(mechanism)].square().sum()
