"""Doubt about a mechanism's form, for answers that have no residuals to correct them."""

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
    old, inputs = cast(list[Term], list(mechanism.location.terms)), mechanism.inputs(rows)[0]
    if mechanism.location.is_constant or not (new := _candidates(mechanism, moved, inputs)):
        return None
    known, unknown = (torch.cat([term.features(inputs).double() for term in terms]) for terms in (old, new))
    per_row = _information(mechanism) / inputs.shape[1]
    prior = torch.cat([term.precision for term in old])
    absorbed = torch.cholesky_solve(per_row * known @ unknown.T, cholesky(per_row * known @ known.T, prior)).T
    left = unknown - absorbed @ known
    curvature = per_row * left @ left.T + (absorbed * prior) @ absorbed.T
    root = cholesky(curvature, 1e-4 * per_row * inputs.shape[1])
    # The terms stay at zero, so their whole size is error. Many of a sort would have shown together, as a chi-squared
    # whose noise is the root of their number, so each of them can hide less.
    sizes = torch.cat([torch.full_like(term.weight, OVERLOOKED / len(term.weight) ** 0.25) for term in new])
    steps = torch.linalg.solve_triangular(root, sizes.diag(), upper=False)
    mechanism.location.terms.extend(new)
    return Steps([term.weight for term in (*old, *new)], torch.cat([-steps @ absorbed, steps], 1))


def _candidates(mechanism: RegressionMechanism, moved: Collection[str], inputs: Tensor) -> list[Monomials]:
    owners = [
        parent
        for parent, count in zip(mechanism.parents, mechanism.inputs.num_levels, strict=True)
        for _ in range(count or 1)
    ]
    movers = [index for index, parent in enumerate(owners) if parent in moved]
    pairs = {(min(i, j), max(i, j)) for i in movers for j in range(len(owners)) if owners[i] != owners[j]}
    groups: list[Sequence[tuple[int, ...]]] = [sorted(pairs)[:_MAX_PRODUCTS]]
    groups += [[(index,) * degree for index in movers if len(inputs[index].unique()) > degree] for degree in (2, 3, 4)]
    box = mechanism.inputs.low, mechanism.inputs.high
    return [
        Monomials(
            inputs.new_zeros(len(group)), inputs.new_ones(len(group)), torch.tensor(group).T.to(inputs.device), *box
        )
        for group in groups
        if group
    ]


def _information(mechanism: RegressionMechanism) -> Tensor:
    """Return the curvature along the location's intercept, which says how many rows' worth the fit has seen."""
    if (effects := mechanism.by_value) is not None:
        return effects.doubt[: effects.grouping.sizes[0] - 1].reciprocal().sum()
    parts = mechanism.parameter_blocks()
    place = sum(len(part.weight) for part in parts[: parts.index(mechanism.location.affine)])
    return torch.linalg.pinv(mechanism.posterior_root, rtol=1e-14)[:, place].square().sum()
