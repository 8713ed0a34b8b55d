"""Importance sampling from an identification formula, whose factors are a model's mechanisms."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.special import ndtri

from pyro_causalnf.graph.estimand import Estimand, Factor, Ratio, Step, Variable, factors
from pyro_causalnf.inference.proposals import log_likelihood
from pyro_causalnf.interventions import Intervention, intervened_value
from pyro_causalnf.mechanisms import Values
from pyro_causalnf.mechanisms.scalar.distribution import MonotoneDistribution
from pyro_causalnf.noise import from_noise, sample_noise
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import stratified, uniform

__all__ = ["CHUNK_PARTICLES", "Particles", "Sampler", "enough_draws", "resampled", "supplied_by_rows"]

CHUNK_PARTICLES = 2**17
_MOST_PER_ROW = 2**18
# Normalising weights leaves a bias of the order of one over their effective number.
_WANTED_SIZE, _LEAST_SIZE = 64, 16
# Errors of a denominator partly cancel between a row's draws, so it gets fewer.
_INNER_SHARE = 4


def supplied_by_rows(estimand: Estimand, simulated: Collection[str] = ()) -> set[Variable]:
    """Return variables that the formula distributes just as in the data, so that rows can supply them.

    Rows cannot if their values would stand in for a posterior given other evidence.
    """
    found: set[Variable] = set()
    taken = set(simulated)
    for step in estimand.steps:
        is_drawn = isinstance(step, Factor) and step.role == "drawn"
        if isinstance(step, Factor) and is_drawn and step.variable.node not in taken and found >= set(step.parents):
            found.add(step.variable)
            taken.add(str(step.variable.node))
    return found if found >= set(map(estimand.variable, estimand.given)) else set()


@dataclass(frozen=True)
class Particles:
    """Each row's draws of a formula's variables, of shape (draws, rows) or less, and weights that add to 1 in a row.

    Attributes:
        pending: The distribution of the last variable, if that was left undrawn.
    """

    values: dict[Variable, Tensor]
    weights: Tensor
    pending: Distribution | None


class Sampler:
    """Draws from a formula for some rows. Later calls reuse the noise, so they change only as the mechanisms do.

    Args:
        rows: The values of the given nodes, and of the `supplied` variables' nodes.
        shape: The number of draws for each row, and the number of rows.
        noise: Where the noise is kept. Samplers that share it compare their worlds more exactly.
    """

    def __init__(
        self,
        model: StructuralModel,
        estimand: Estimand,
        do: Mapping[str, Intervention],
        rows: Values,
        supplied: Iterable[Variable],
        shape: Sequence[int],
        noise: dict[object, Tensor] | None = None,
    ) -> None:
        self.model, self.estimand, self.shape = model, estimand, torch.Size(shape)
        self.do = {**do, **{str(node): rows[str(node)] for node in estimand.exchanged}}
        self.noise = {} if noise is None else noise
        self.evidence = set(map(estimand.variable, estimand.given))
        self.known = {variable: rows[str(variable.node)] for variable in {*supplied, *self.evidence}}
        self.steps = [s for s in estimand.steps if isinstance(s, Ratio) or s.variable not in supplied]
        self.depth, self._zero = 0, torch.zeros((), dtype=torch.float64, device=model.device)

    def particles(self, undrawn: Variable | None = None) -> Particles:
        """Run the formula. If `undrawn` comes last, give its distribution instead of its value."""
        values, last = dict(self.known), [*factors(self.steps)][-1:]
        final = last[0] if last and last[0].variable == undrawn else None
        log_weights = self._run(self.steps, values, self.shape, final).expand(self.shape)
        return Particles(values, log_weights.softmax(0), self._distribution(final, values) if final else None)

    def draw(self, variable: Variable, distribution: Distribution, shape: torch.Size | None = None) -> Tensor:
        """Apply a distribution to the variable's noise."""
        shape = shape or self.shape
        if (key := (variable, shape, isinstance(distribution, MonotoneDistribution))) not in self.noise:
            self.noise[key] = ndtri(stratified(shape, self._zero)) if key[-1] else sample_noise(distribution, shape)
        return from_noise(distribution, self.noise[key]).double()

    def _run(
        self, steps: Iterable[Step], values: dict[Variable, Tensor], shape: torch.Size, skipped: Factor | None = None
    ) -> Tensor:
        """Add the steps' variables to `values`, and return their log-weights."""
        total = self._zero
        for step in steps:
            if isinstance(step, Ratio):
                total = total - self._log_denominator(step, values, shape)
                total = total + self._run(step.weights + step.target, values, shape, skipped)
            elif step.role == "set":
                values[step.variable] = self._setting(step, values)
            elif step.role == "arbitrary":
                if (key := (step, shape)) not in self.noise:
                    node = str(step.variable.node)
                    self.noise[key] = self.model.simulate(shape, outputs=[node])[node].double()
                values[step.variable] = self.noise[key]
            elif step.role == "scored" or step.variable in self.evidence:
                total = total + log_likelihood(self._distribution(step, values), values[step.variable])[0]
            elif step is not skipped:
                values[step.variable] = self.draw(step.variable, self._distribution(step, values), shape)
        return total

    def _log_denominator(self, ratio: Ratio, values: dict[Variable, Tensor], shape: torch.Size) -> Tensor:
        read = {variable for factor in factors(ratio.weights) for variable in (factor.variable, *factor.parents)}
        if len(shape) == 2 and all(values[variable].dim() < 2 for variable in read & values.keys()):
            return self._zero  # It is the same in all of a row's draws.
        self.depth = max(self.depth, len(shape) - 1)
        inner = torch.Size([_inner_draws(self.shape[0]), *[1] * (len(shape) - 1), shape[-1]])
        return self._run(ratio.weights, dict(values), inner).logsumexp(0)

    def _distribution(self, factor: Factor, values: Mapping[Variable, Tensor]) -> Distribution:
        return self.model.mechanism(str(factor.variable.node))({str(v.node): values[v] for v in factor.parents})

    def _setting(self, step: Factor, values: Mapping[Variable, Tensor]) -> Tensor:
        if step.variable in self.known:
            return self.known[step.variable]
        given = self.do[node := str(step.variable.node)]
        if isinstance(given, Tensor):
            return given
        if step.parents and not isinstance(given, Distribution):
            natural = values[step.parents[0]]
        else:
            # A dequantized node takes its uniform noise from here.
            natural = uniform(self.shape[not isinstance(given, Distribution) :], self._zero)
        value = intervened_value(node, given, natural)
        if isinstance(given, Distribution) or natural.dim() < 2:
            self.known[step.variable] = value
        return value


def enough_draws(samplers: Callable[[int], Iterable[Sampler]]) -> tuple[int, Callable[[int], int]]:
    """Try more and more draws per row, until the weights' effective number suffices. One does if there are none.

    Returns:
        That number, and a function from a number of draws to the particles that a row then needs.
    """
    draws = _WANTED_SIZE
    while True:
        tried = [(sampler.particles().weights, sampler.depth) for sampler in samplers(draws)]
        size = min(float(1 / weights.square().sum(0).nan_to_num(1.0).mean()) for weights, _ in tried)

        def cost(count: int, depth: int = max(depth for _, depth in tried)) -> int:
            return count * _inner_draws(count) ** depth

        if all(bool((weights == weights[0]).all()) for weights, _ in tried):
            return 1, cost
        if size >= _WANTED_SIZE or (cost(2 * draws) > _MOST_PER_ROW and size >= _LEAST_SIZE):
            return draws, cost
        if cost(2 * draws) > _MOST_PER_ROW:
            raise ValueError(
                f"The formula that identifies this query cannot be evaluated: of {draws:,} draws only about {size:.0f} "
                "agree with the values that are set or given. Choose values nearer to those that the data show."
            )
        draws *= 2


def resampled(particles: Particles, variables: Iterable[Variable]) -> list[Tensor]:
    """Pick one of each row's draws by its weight."""
    weights = particles.weights
    if weights.isnan().any():
        raise ValueError("The model gives no probability to the values that are set or given. Check given and do.")
    picked = (weights.cumsum(0)[:-1] < uniform(weights.shape[1:], weights)).sum(0, keepdim=True)
    return [particles.values[variable].expand(weights.shape).gather(0, picked)[0] for variable in variables]


def _inner_draws(draws: int) -> int:
    return max(math.ceil(draws / _INNER_SHARE), _LEAST_SIZE)
