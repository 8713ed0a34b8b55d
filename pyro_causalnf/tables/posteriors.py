"""The uncertainty of a fitted model's mechanisms, whoever set their weights."""

import copy
from collections.abc import Iterable
from typing import TypeVar

import torch

from pyro_causalnf.mechanisms.scalar.exact import Exact
from pyro_causalnf.observations import Observations
from pyro_causalnf.tables.model import TableModel
from pyro_causalnf.tables.roots import tied_noise
from pyro_causalnf.uncertainty import Steps, is_current, sandwich_steps, stored_steps, with_posterior

__all__ = ["form_steps", "private_copy", "weight_steps"]

ModelT = TypeVar("ModelT", bound=TableModel)

_SIMULATED_ROWS = 2000
# Fewer rows say too little about a covariance.
_LEAST_ROWS = 30


def private_copy(model: ModelT, nodes: Iterable[str]) -> ModelT:
    """Copy the nodes' mechanisms, so that their weights can be moved. One that reads Pyro's store is not copied."""
    return model.with_mechanisms(copy.deepcopy({node: m for node in nodes if (m := model.mechanism(node)).is_pure}))


def weight_steps(
    model: TableModel, node: str, data: Observations, is_fitted: bool, for_draws: bool = False
) -> list[Steps]:
    """Return the posterior of a node's weights. One `for_draws` is never local.

    Weights that the user supplies count as fitted to the model's table. Weights that were trained further, away from
    their posterior, count as fitted to `data`.
    """
    mechanism = model.mechanism(node)
    if isinstance(mechanism, Exact):
        return []  # Its scores are rounding error, and the rows leave no doubt about its weights.
    stored = stored_steps(mechanism)
    is_stale = not is_current(mechanism)
    is_usable = stored and not is_stale and not (for_draws and mechanism.posterior_is_local)
    if is_usable or next(mechanism.parameters(), None) is None:
        return [steps * model.setup.information.get(node, 1.0) ** -0.5 for steps in stored]
    return _from_rows(model, node, data, is_fitted, is_stale, for_draws)


def form_steps(model: TableModel, node: str, data: Observations, is_fitted: bool) -> list[Steps]:
    """Return what a stored posterior leaves out: the doubt about a network's hidden layers."""
    mechanism = model.mechanism(node)
    if is_current(mechanism) and any(member.posterior_is_partial for member in with_posterior(mechanism)):
        return _from_rows(model, node, data, is_fitted)
    return []


def _from_rows(
    model: TableModel, node: str, data: Observations, is_fitted: bool, is_stale: bool = False, for_draws: bool = False
) -> list[Steps]:
    mechanism = model.mechanism(node)
    family = Observations({name: data.values[name] for name in (node, *mechanism.parents)}, data.weight, data.excluded)
    rows = family[~torch.stack(list(family.values.values())).isnan().any(0)].rows(node, mechanism.parents)
    if len(rows) >= _LEAST_ROWS and (is_stale or is_fitted):
        return sandwich_steps(mechanism, rows, rows.total, for_draws)
    if is_stale:
        raise ValueError(
            f"The weights of {node!r} were trained further after the fit, so their uncertainty is no longer known. "
            "Pass the rows that they were trained on, or fit again."
        )
    noise = tied_noise(model, model.copula, _SIMULATED_ROWS)
    values = model.simulate(_SIMULATED_ROWS, noise=noise, outputs=(node, *mechanism.parents))
    return sandwich_steps(mechanism, Observations(values).rows(node, mechanism.parents), model.setup.rows, for_draws)
