"""Whether rows were picked by something that the treatment affects. If so, each must keep its own noise."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.route import Route
from pyro_causalnf.estimators.effects.sieve import Sieve
from pyro_causalnf.noise import sample_noise, to_noise
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import uniform

__all__ = ["grouping_nodes", "is_evidently_selected", "known_selection"]

# Among many nodes, a few conditions can single out a smaller group by chance.
_MAX_CONDITIONS, _LEAST_MEMBERS = 3, 20
_MAX_ROWS = 10_000
# Far more than are kept, so that a small group of a frequency table keeps its rows.
_MAX_COUNTED = 1_000_000
# Evidence must be this many standard errors, and standard deviations of the noise, since no model is exact.
_LEAST_Z, _LEAST_SHIFT = 4.0, 0.15
# A group that the other nodes explain but for this share of its variance can say nothing of the noise.
_UNEXPLAINED = 0.05


def known_selection(model: StructuralModel, route: Route, population: Population) -> bool | None:
    """Say whether the rows were picked by the outcome or a mediator, or None if the table does not settle that.

    It does for groups of the fitted table that are exactly the rows meeting a few conditions on nodes.
    """
    affected = set(route.affected)
    baseline, is_known = [node for node in model.nodes if node not in affected], population.is_fitted
    for group in range(population.num_groups):
        members = population.group == group
        is_large = population.copies[members].sum() >= _LEAST_MEMBERS
        if members.all() or (is_large and _conditions(model, baseline, population, members) is not None):
            continue
        if affected.intersection(_conditions(model, [*sorted(affected), *baseline], population, members) or ()):
            return True
        is_known = False
    return False if is_known else None


def grouping_nodes(model: StructuralModel, nodes: Sequence[str], population: Population) -> list[str] | None:
    """Return those of `nodes` whose values define the groups, or None if they do not."""
    found: set[str] = set()
    for group in range(population.num_groups):
        members = population.group == group
        conditions = _conditions(model, nodes, population, members)
        if conditions is None or (conditions and population.copies[members].sum() < _LEAST_MEMBERS):
            return None
        found.update(conditions)
    return [node for node in nodes if node in found]


def is_evidently_selected(model: StructuralModel, route: Route, population: Population) -> bool:
    """Whether the data rule out that the rows and groups were picked by what the treatment does not affect.

    Another table then has other noise than the model's. A group then depends both on the responding nodes' noise and on
    the treatment's, which for a baseline trait would be a hidden confounder.
    """
    population = population.expanded(_MAX_COUNTED)
    if len(population) > _MAX_ROWS:
        slot = population.group + 1
        population = population[(uniform(slot.shape, population.weight) * slot.bincount()[slot]).argsort()[:_MAX_ROWS]]
    everyone, members = population.whole(), population.members()
    scores = torch.cat([_noise_scores(model, node, population) for node in route.responding])
    if not population.is_fitted and _correlates(everyone.members(), scores).any():
        return True
    if not route.treatments or members.all():
        return False
    # Only what the held nodes and treatments leave counts, so that a poor fit is not mistaken for a selection.
    (features,) = Sieve(model, route, everyone).features(everyone, [population.data.values])
    ridge = features @ features.T + torch.eye(len(features)).to(features)
    unexplained, scores = (x - torch.linalg.solve(ridge, features @ x.T).T @ features for x in (members, scores))
    centred = members - members.mean(1, keepdim=True)
    assignment = torch.cat([_noise_scores(model, node, population) for node in route.treatments])
    is_open = unexplained.square().sum(1) > _UNEXPLAINED * centred.square().sum(1)
    return bool((is_open & _correlates(unexplained, scores) & _correlates(centred, assignment, least_shift=0)).any())


def _conditions(
    model: StructuralModel, nodes: Sequence[str], population: Population, members: Tensor
) -> list[str] | None:
    """Greedily find a few nodes whose ranges or levels within a group leave out every other row."""
    values, found = population.data.values, list[str]()
    inside, outside = members.nonzero()[:, 0], (~members & (population.weight > 0)).nonzero()[:, 0]

    def is_like_members(node: str, rows: Tensor) -> Tensor:
        own, other = values[node][inside], values[node][rows]
        seen, is_unknown = own[~own.isnan()], other.isnan() & own.isnan().any()
        if model.mechanism(node).domain.levels or not len(seen):
            return torch.isin(other, seen.unique()) | is_unknown
        return (seen.min() <= other) & (other <= seen.max()) | is_unknown

    while nodes and len(outside) and len(found) < _MAX_CONDITIONS:
        some = outside[:: len(outside) // _MAX_ROWS + 1]
        found.append(min(nodes, key=lambda node: int(is_like_members(node, some).sum())))
        outside = outside[is_like_members(found[-1], outside)]
    return None if len(outside) else found


def _correlates(indicators: Tensor, scores: Tensor, least_shift: float = _LEAST_SHIFT) -> Tensor:
    """For each row of indicators, whether it goes with any of the standardised scores."""
    size, match = indicators.square().sum(1, keepdim=True), (indicators @ scores.T).abs()
    return ((match > _LEAST_Z * size.sqrt()) & (match > least_shift * size)).any(1)


def _noise_scores(model: StructuralModel, node: str, population: Population) -> Tensor:
    """Standardise the rows' noise and its size by their own distribution, as a (scores, rows) matrix."""
    values, count = population.data.values, len(population)
    distribution = model.mechanism(node)(values).expand((count,))
    found = to_noise(distribution, values[node]).reshape(count, -1).double()
    usual = sample_noise(distribution, torch.Size([-(-2 * _MAX_ROWS // count), count]))
    usual = usual.reshape(-1, found.shape[1]).double()
    found, usual = (torch.cat([noise, (noise - usual.mean(0)).abs()], 1) for noise in (found, usual))
    scores = ((found - usual.mean(0)) / usual.std(0)).nan_to_num().clamp(-5, 5).T
    return scores * ~population.data.excluded.get(node, torch.tensor(False))
