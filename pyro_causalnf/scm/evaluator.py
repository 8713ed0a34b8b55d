"""The one walk of the graph. Queries differ only in the `Source` that gives each node its value."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.interventions import Intervention, intervened_value, is_function
from pyro_causalnf.mechanisms import Values
from pyro_causalnf.noise import Factual, from_noise
from pyro_causalnf.noise.gradients import given_noise, guarded_like, inputs_of, is_guarded, is_reached, sampled

if TYPE_CHECKING:
    from pyro_causalnf.scm.sweeps import MechanismGraph

__all__ = ["Do", "Source", "evaluate", "from_factual", "from_noises"]

Do = Mapping[str, Intervention]

Source = Callable[[str, Values, bool], Tensor]
"""Gives a node's natural value in the world so far. The flag says that an intervention will replace the value, so any
tensor of its shape and dtype will do."""


def evaluate(
    model: "MechanismGraph", nodes: Iterable[str], source: Source, start: Values | None = None, do: Do | None = None
) -> dict[str, Tensor]:
    """Compute `nodes`, which are in topological order, under interventions. Other nodes keep their `start` values."""
    world, do = dict(start or {}), do or {}
    has_guards = any(map(is_guarded, world.values()))
    for node in nodes:
        value = source(node, world, is_replaced := node in do and not is_function(do[node]))
        if has_guards and not is_replaced:
            parents = model.mechanism(node).parents
            own, *theirs = (len(model.mechanism(name).domain.shape) for name in (node, *parents))
            value = guarded_like(value, map(world.get, parents), [dims - own for dims in theirs])
        world[node] = intervened_value(node, do[node], value, model.settable(node, world)) if node in do else value
        has_guards = has_guards or is_guarded(world[node])
    return world


def from_noises(
    model: "MechanismGraph",
    noise: Callable[[str, Distribution], Tensor],
    rows: torch.Size,
    given: Container[str] | None = None,
) -> Source:
    """Apply each node's mechanism to `noise(node, distribution)`, a fresh draw for the nodes that are not `given`."""

    def source(node: str, world: Values, is_replaced: bool) -> Tensor:
        if is_replaced:
            distribution = model.deferred(node, world).first_row
        elif any(map(is_guarded, map(world.get, model.mechanism(node).parents))):
            distribution = model.deferred(node, world)
        else:
            distribution = model.mechanism(node)(world)
        drawn = noise(node, distribution)
        if not is_replaced:
            if given is None or node in given:
                return given_noise(node, distribution, drawn)
            value = from_noise(distribution, drawn)
            if not is_reached(distribution) and not inputs_of(distribution):
                return value
            return sampled(
                node, value, distribution, [d for d in range(-value.dim(), 0) if len(rows) < -d or rows[d] == 1]
            )
        one_row = from_noise(distribution, drawn[(slice(1),) * min(len(rows), drawn.dim())])
        return one_row.new_zeros(()).expand(rows + distribution.event_shape)

    return source


def from_factual(model: "MechanismGraph", factual: Values, noise: Values) -> Source:
    """Give each node the noise that it had in the factual rows. `noise` holds any that is already abducted."""

    def source(node: str, world: Values, is_replaced: bool) -> Tensor:
        value = model.read(factual, node)
        if not is_replaced and model.mechanism(node).parents:
            happened = Factual(node, model.deferred(node, factual), value)
            if node in noise:
                happened.noise = noise[node]
            value = happened.under(model.deferred(node, world))
        return value if value.is_floating_point() else value.double()

    return source
