"""A model of named nodes seen as one vector, with a column per node."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.errors import listing
from pyro_causalnf.flows.triangular import Edits, TriangularModule, column_order
from pyro_causalnf.handlers.columns import ColumnDistribution
from pyro_causalnf.noise import sample_noise, to_noise
from pyro_causalnf.scm.sweeps import MechanismGraph

__all__ = ["JointDistribution", "ModelTransform"]


class JointDistribution(ColumnDistribution):
    """All nodes in one vector. Its noise is the nodes' noises side by side; an unordered category has several."""

    def __init__(self, model: MechanismGraph, batch_shape: Sequence[int] = ()) -> None:
        self.model, self.nodes = model, _scalar_nodes(model)
        super().__init__(model.graph, batch_shape, len(self.nodes))
        self.has_rsample = not any(model.mechanism(node).domain.discrete for node in model.nodes)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "JointDistribution":
        return JointDistribution(self.model, batch_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _stack(self.nodes, self.model.simulate((*sample_shape, *self.batch_shape)))

    def sample_noise(self, shape: torch.Size) -> Tensor:
        return _side_by_side([sample_noise(distribution, shape) for distribution in self._distributions], len(shape))

    def to_noise(self, value: Tensor) -> Tensor:
        noise = self.model.infer_noise(self._by_node(value))
        return _side_by_side([noise[node] for node in self.nodes], max(value.dim() - 1, len(self.batch_shape)))

    def generate(self, noise: Tensor, edits: Edits) -> Tensor:
        rows, nodes = noise.shape[:-1], self.nodes
        events = [sample_noise(distribution, torch.Size([0])).shape[1:] for distribution in self._distributions]
        parts = noise.split([event.numel() for event in events], -1)
        by_node = {node: part.reshape(rows + event) for node, part, event in zip(nodes, parts, events, strict=True)}
        return _stack(
            self.nodes, self.model.simulate(rows, {nodes[column]: edits[column] for column in edits}, noise=by_node)
        )

    def column_log_probs(self, value: Tensor) -> Tensor:
        return _stack(self.nodes, self.model.log_probs(self._by_node(value)))

    def log_prob(self, value: Tensor) -> Tensor:
        first, *rest = self.model.log_probs(self._by_node(value)).values()
        return sum(rest, first)

    @cached_property
    def _distributions(self) -> list[Distribution]:
        """Each node's distribution at some one row, for the distribution of its noise."""
        row = self.model.simulate()
        return [self.model.mechanism(node)(row) for node in self.nodes]

    def _by_node(self, value: Tensor) -> dict[str, Tensor]:
        nodes = self.nodes
        if value.shape[-1:] != self.event_shape:
            raise ValueError(
                f"Expected a last axis with the columns {listing(nodes)}, not the shape {tuple(value.shape)}."
            )
        value = value.expand(torch.broadcast_shapes(value.shape, self.batch_shape + self.event_shape))
        return _unstack(nodes, value)


class ModelTransform(TriangularModule):
    """A model of continuous nodes as a bijection from its noise to its values. It shares the model's weights."""

    nodes: tuple[str, ...]

    def __init__(self, model: MechanismGraph) -> None:
        super().__init__()
        if discrete := [node for node in _scalar_nodes(model) if model.mechanism(node).domain.discrete]:
            raise ValueError(f"A transform needs continuous nodes, and {listing(discrete)} are not. Use joint().")
        self.model, self.graph, self.nodes = model, model.graph, _scalar_nodes(model)

    def normalize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        values = _unstack(self.nodes, x)
        noises, log_slopes = {}, {}
        for node, value in values.items():
            noises[node], log_slopes[node] = _normalize(self.model.mechanism(node)(values), value)
        return _stack(self.nodes, noises), _stack(self.nodes, log_slopes)

    def generate(self, u: Tensor, edits: Edits) -> Tensor:
        nodes = self.nodes
        do = {nodes[column]: edit for column, edit in edits.items()}
        return _stack(self.nodes, self.model.simulate(u.shape[:-1], do, noise=_unstack(nodes, u)))


def _scalar_nodes(model: MechanismGraph) -> tuple[str, ...]:
    if vectors := [node for node in model.nodes if model.mechanism(node).domain.shape]:
        raise ValueError(
            f"This view has one column per node, and {listing(vectors)} need more. Call the model itself, which has a "
            "site per node."
        )
    return tuple(map(str, column_order(model.graph)))


def _normalize(distribution: Distribution, value: Tensor) -> tuple[Tensor, Tensor]:
    """Return a value's noise and the log of its slope."""
    if hasattr(distribution, "normalise"):
        return distribution.normalise(value)
    keep_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        value = value.clone().requires_grad_()
        noise = to_noise(distribution, value)
        (slope,) = torch.autograd.grad(noise.sum(), value, create_graph=keep_graph)
    return noise, slope.abs().log()


def _stack(nodes: Sequence[str], columns: dict[str, Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*(columns[node] for node in nodes))).movedim(0, -1)


def _unstack(nodes: Sequence[str], vector: Tensor) -> dict[str, Tensor]:
    return dict(zip(nodes, vector.movedim(-1, 0).contiguous().unbind(), strict=True))


def _side_by_side(noises: list[Tensor], batch_dims: int) -> Tensor:
    return torch.cat([noise if noise.dim() > batch_dims else noise[..., None] for noise in noises], -1)
