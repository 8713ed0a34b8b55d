"""Features in which a fitted model's error is sought, each scaled by how large an error is plausible along it."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.route import Route
from pyro_causalnf.estimators.effects.worlds import Values
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.level_effects import Grouping
from pyro_causalnf.noise import from_noise, sample_noise
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.rows import MAX_INDICATORS
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import normal, uniform
from pyro_causalnf.uncertainty.overlooked import OVERLOOKED

__all__ = ["Sieve"]

# The plausible error in each block of features, in standard deviations of the outcome's noise.
_ERROR = 0.3
# For features whose error the data should settle alone.
_FREE = 10.0
_NEGLIGIBLE = 1e-6
_WAVES = 48
_BUMPS = 6
_MAX_CURVED_INPUTS = 16
_MAX_ARMS = 6
_ROWS_PER_ARM = 20
_CLEAR_TREND = 2  # a squared z-score per value; effects in no order that reach it are large enough for the model to see
_SAMPLE_ROWS = 10_000


class Sieve:
    """Smooth functions of the held nodes and of the treatments' propensities, and their products with the treatments.

    Args:
        model: The fitted model.
        route: The nodes' roles.
        population: Complete rows, which set the features' places and widths.
        mediators: Held nodes that differ between the worlds all the same. Like a propensity, each tells the observed
            rows from the wanted ones, and so gets the same features.

    Attributes:
        grouping: The nodes that also get an indicator per value, such as codes and numbered arms.
        level_penalty: One over the square of the plausible error, for each of its slots.
    """

    def __init__(
        self, model: StructuralModel, route: Route, population: Population, mediators: Sequence[str] = ()
    ) -> None:
        self.model, self.route, self.mediators = model, route, mediators
        self.num_rows = float(population.weight.sum())
        values = population.data[:: math.ceil(len(population) / _SAMPLE_ROWS)].values
        self._typical = {node: column.median() for node, column in values.items()}
        self._held, self._mediating, *self._doses = (
            Rows(values, values[route.outcome]).inputs(
                {node: model.mechanism(node).domain for node in nodes}, MAX_INDICATORS
            )
            for nodes in (route.held, mediators, *([node] for node in route.treatments))
        )
        inputs, scores = self._inputs(values), self._scores(values)
        self._curved = [row for row in range(len(inputs)) if len(inputs[row].unique()) > 3][:_MAX_CURVED_INPUTS]
        self._ranges = [(rows.amin(1), rows.amax(1)) for rows in (inputs[self._curved], scores)]
        rates = torch.linspace(0.5, 2.0, _WAVES, dtype=inputs.dtype, device=inputs.device)[:, None]
        self._frequencies = rates * normal([_WAVES, len(inputs)], rates) / math.sqrt(max(len(inputs), 1))
        self._phases = 2 * math.pi * uniform(rates.shape, rates)
        # A group at one value of a treatment cannot show an effect of its own, and the whole table needs none.
        is_part = population.totals() < 0.999 * self.num_rows
        self._has_own_effect = torch.stack([is_part, *map(population.varies, route.treatments)]).all(0)
        self.grouping, self.level_penalty = _indicators(model, route, population, values)

    def features(self, population: Population, worlds: Iterable[Values]) -> Iterator[Tensor]:
        """Yield each world's (features, rows) matrix, averaged over the draws of any mediators."""
        if not self.mediators:
            main, modifiers = self._background(population.data.values, population.members())
            yield from (torch.cat([main, self._foreground(modifiers, world)]) for world in worlds)
            return
        nodes = (self.route.outcome, *self.route.held, *self.route.treatments)
        for world in worlds:
            columns = torch.broadcast_tensors(*(world[node] for node in nodes))
            values = {node: column.flatten() for node, column in zip(nodes, columns, strict=True)}
            draws = columns[0].numel() // len(population)
            main, modifiers = self._background(values, population.members().repeat(1, draws))
            yield torch.cat([main, self._foreground(modifiers, values)]).unflatten(1, (draws, -1)).mean(1)

    def slots(self, population: Population, world: Values) -> Tensor:
        """Return a world's indicators, as the (nodes, rows) places of their ones. A random value is its first draw."""
        if self.grouping is None:
            return population.weight.new_zeros(0, len(population), dtype=torch.int64)
        first = {node: torch.atleast_2d(world[node])[0].expand(len(population)) for node in self.grouping.parents}
        return self.grouping(first)

    def _background(self, values: Values, members: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (features, rows) matrices without the treatments: main effects, and modifiers of the effect."""
        inputs, scores = self._inputs(values), self._scores(values)
        curves, propensity = (
            _bumps(rows, *ends) for rows, ends in zip((inputs[self._curved], scores), self._ranges, strict=True)
        )
        waves = torch.cos(self._frequencies @ inputs + self._phases) * math.sqrt(2 / _WAVES)
        low, high = (end[:, None] for end in self._ranges[1])
        trend = 4 * (scores - (low + high) / 2) / (high - low + 1e-9)
        groups = members[self._has_own_effect]
        modifiers = torch.cat([inputs / math.sqrt(max(len(inputs), 1)), trend, propensity, groups])
        main = torch.cat([modifiers, curves / math.sqrt(max(len(self._curved), 1)), waves])
        return torch.cat([_FREE * main.new_ones(1, main.shape[1]), _ERROR * main]), modifiers

    def _foreground(self, modifiers: Tensor, world: Values) -> Tensor:
        """Return the features that involve the treatments. A random treatment is taken at its first draw."""
        count, blocks = modifiers.shape[1], [modifiers[:0]]
        for node, scaler in zip(self.route.treatments, self._doses, strict=True):
            value = world[node][0] if world[node].dim() > 1 else world[node].expand(count)
            domain = self.model.mechanism(node).domain
            if domain.kind == "categorical" and len(domain.levels) > MAX_INDICATORS:
                continue
            if domain.kind == "categorical" or 1 < len(domain.levels) <= _MAX_ARMS:
                arms = _arms(value, domain)
                blocks.append(_FREE * arms)
                if len(arms) <= _MAX_ARMS:
                    blocks.append(_ERROR * (arms[:, None] * modifiers).flatten(0, 1) / math.sqrt(2))
            else:
                # The effect of an exact dose cannot be estimated without smoothness, so the model is trusted more.
                dose = scaler({node: value})[0]
                bends = 2 * _bumps(dose, scaler.low[0], scaler.high[0])
                tilts = dose * modifiers
                blocks += [_FREE * dose, OVERLOOKED / math.sqrt(self.num_rows) * torch.cat([bends, tilts])]
        return torch.cat(blocks)

    def _inputs(self, values: Values) -> Tensor:
        if not self.route.held:
            return values[self.route.outcome][None][:0]
        return self._held.confine(self._held(values)[0])

    def _scores(self, values: Values) -> Tensor:
        """Each treatment's log-odds or mean. Causes of the treatment alone stay fixed, as they only add variance."""
        known = self._typical | {node: values[node] for node in self.route.held}
        scores = [values[self.route.outcome][None][:0]]
        for mechanism in map(self.model.mechanism, self.route.treatments):
            if set(mechanism.parents).intersection(self.route.held):
                scores.append(_propensity(mechanism(known)))
        if self.mediators:
            scores.append(self._mediating.confine(self._mediating(values)[0]))
        return torch.cat(scores)


def _indicators(
    model: StructuralModel, route: Route, population: Population, sample: Values
) -> tuple[Grouping | None, Tensor]:
    """List the values that get an indicator, with a penalty for each.

    They act as fixed effects, so shrunk level effects leave no bias. A node at each of whose values a treatment is
    constant gets none: its values can only be compared as random effects, which the model's uncertainty covers.
    """
    values, columns = population.data.values, {}
    members = (member for node in (*route.treatments, *route.responding) for member in model.mechanism(node).modules())
    grouped = {parent for member in members if isinstance(member, Grouping) for parent in member.parents}
    grouped.update(node for node in route.treatments if _may_be_arms(model, route, node, sample))
    for node in (node for node in (*route.held, *route.treatments) if node in grouped):
        listed, slots = values[node].unique(return_inverse=True)
        others = (values[treatment] for treatment in route.treatments if treatment != node)
        if all((listed.scatter(0, slots, column)[slots] != column).any() for column in others):
            columns[node] = listed
    if not columns:
        return None, population.weight[:0]
    grouping = Grouping.of(columns)
    # That uncertainty also covers a value that no row holds.
    return grouping, torch.full_like(grouping.values, _FREE).masked_fill(grouping.values.isinf(), _NEGLIGIBLE) ** -2


def _may_be_arms(model: StructuralModel, route: Route, node: str, values: Values) -> bool:
    """Whether a treatment's few numbers may be mere names: the outcome shows no clear trend along them."""
    dose, outcome, count = values[node], values[route.outcome], len(values[node].unique())
    is_few = _MAX_ARMS < count <= min(MAX_INDICATORS, len(dose) / _ROWS_PER_ARM)
    if not is_few or model.mechanism(node).domain.kind == "categorical":
        return False
    held = Rows(values, outcome).inputs({name: model.mechanism(name).domain for name in route.held})(values)[0]
    others, pair = torch.cat([torch.ones_like(dose)[None], held.expand(-1, len(dose))]), torch.stack([dose, outcome])
    left = pair - pair @ others.T @ torch.linalg.pinv(others @ others.T, hermitian=True) @ others
    return bool(len(dose) * torch.corrcoef(left)[0, 1] ** 2 < _CLEAR_TREND * count)


def _arms(value: Tensor, domain: Domain) -> Tensor:
    """Return an indicator per level. A number between two levels counts towards both."""
    levels = value.new_tensor(domain.levels)
    below = torch.bucketize(value.contiguous(), levels[1:-1])
    place = below + ((value - levels[below]) / levels.diff()[below]).clamp(0, 1)
    return (1 - (place - torch.arange(len(levels), device=value.device)[:, None]).abs()).clamp(min=0)


def _bumps(rows: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Cover each row's range with overlapping Gaussian bumps."""
    place = (rows - low[:, None]) / (high - low + 1e-9)[:, None] * (_BUMPS - 1)
    centres = torch.arange(_BUMPS, device=rows.device)[:, None, None]
    return torch.exp(-(place - centres).square()).flatten(0, 1)


def _propensity(distribution: Distribution) -> Tensor:
    """Return the log-odds of a few levels, or else a typical value, as a (scores, rows) matrix."""
    if distribution.has_enumerate_support and len(levels := distribution.enumerate_support()) <= _MAX_ARMS:
        logits = distribution.log_prob(levels).double()
        return (logits[1:] - logits[:1]).clamp(-12, 12)
    try:
        return distribution.mean[None].double().nan_to_num(0, 0, 0)
    except NotImplementedError:
        return from_noise(distribution, torch.zeros_like(sample_noise(distribution, torch.Size())))[None].double()
