"""Notice rows that were picked by their outcome or a mediator."""

import torch
from torch import Tensor

from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.route import Route
from pyro_causalnf.estimators.effects.sieve import Sieve
from pyro_causalnf.noise import sample_noise, to_noise
from pyro_causalnf.scm import StructuralModel

__all__ = ["is_selected_on_noise"]

_MAX_ROWS = 10_000
_LEAST_Z = 4.0
_LEAST_SHIFT = 0.15  # in standard deviations of the noise
_EXPLAINED = 0.05


def is_selected_on_noise(model: StructuralModel, route: Route, population: Population) -> bool:
    """Whether belonging to a group tells of the responding nodes' noise, which must then be abducted.

    In the fitted table, only what the held nodes and the treatments leave unexplained counts. So a model that fits
    the treated badly is not mistaken for a selection.
    """
    if population.is_fitted and population.num_groups == 1 and (population.group == 0).all():
        return False
    if len(population) > _MAX_ROWS:
        slot = population.group + 1
        population = population[(torch.rand_like(population.weight) * slot.bincount()[slot]).argsort()[:_MAX_ROWS]]
    scores = torch.cat([_scores(model, node, population) for node in route.responding])
    members = unexplained = population.members()
    if population.is_fitted:
        everyone = population.whole()
        (features,) = Sieve(model, route, everyone).features(everyone, [population.data.values])
        ridge = features @ features.T + torch.eye(len(features)).to(features)
        unexplained, scores = (x - torch.linalg.solve(ridge, features @ x.T).T @ features for x in (members, scores))
    size = unexplained.square().sum(1, keepdim=True)
    telling = size > _EXPLAINED * len(population) * members.var(1, correction=0, keepdim=True)
    match = (unexplained @ scores.T).abs()
    return bool((telling & (match > _LEAST_Z * size.sqrt()) & (match > _LEAST_SHIFT * size)).any())


def _scores(model: StructuralModel, node: str, population: Population) -> Tensor:
    """Standardise the rows' noise and its size by their own distribution, as a (scores, rows) matrix."""
    values, count = population.data.values, len(population)
    distribution = model.mechanism(node)(values).expand((count,))
    found = to_noise(distribution, values[node]).reshape(count, -1).double()
    usual = (
        sample_noise(distribution, torch.Size([-(-2 * _MAX_ROWS // count), count])).reshape(-1, found.shape[1]).double()
    )
    found, usual = (torch.cat([noise, (noise - usual.mean(0)).abs()], 1) for noise in (found, usual))
    scores = ((found - usual.mean(0)) / usual.std(0)).nan_to_num().clamp(-5, 5).T
    return scores * ~population.data.excluded.get(node, torch.tensor(False))
