"""A vector site seen as one structural equation per column."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import (
    AffineTransform,
    CatTransform,
    ComposeTransform,
    Distribution,
    Independent,
    IndependentTransform,
    MultivariateNormal,
    Normal,
    StackTransform,
    TransformedDistribution,
    constraints,
)

from pyro_causalnf.flows.triangular import Edits, TriangularTransform
from pyro_causalnf.graph import CausalGraph
from pyro_causalnf.noise import StructuralDistribution, from_noise, to_noise, unwrapped
from pyro_causalnf.seeding import seeded

__all__ = ["ColumnDistribution", "column_log_probs", "generate", "graph_of", "with_column"]


class ColumnDistribution(StructuralDistribution):
    """A distribution over vectors that can itself do what `generate` and `column_log_probs` do."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    def __init__(self, graph: CausalGraph | None, batch_shape: Sequence[int], columns: int) -> None:
        super().__init__(torch.Size(batch_shape), torch.Size([columns]), validate_args=False)
        self.graph = graph

    @property
    def support(self) -> constraints.Constraint:
        return constraints.real_vector

    @abstractmethod
    def generate(self, noise: Tensor, edits: Edits) -> Tensor: ...

    @abstractmethod
    def column_log_probs(self, value: Tensor) -> Tensor: ...

    def from_noise(self, noise: Tensor) -> Tensor:
        return self.generate(noise, {})

    def log_prob(self, value: Tensor) -> Tensor:
        return self.column_log_probs(value).sum(-1)


def graph_of(distribution: Distribution) -> CausalGraph | None:
    """Return the graph that names the columns, if the distribution has one."""
    distribution = unwrapped(distribution)
    if isinstance(distribution, ColumnDistribution):
        return distribution.graph
    if not isinstance(distribution, TransformedDistribution):
        return None
    # A later transform that mixes columns would make the names wrong. One that acts on each alone is harmless.
    mixing = _mixing(distribution.transforms)
    if not mixing:
        return graph_of(distribution.base_dist)
    return mixing[-1].graph if isinstance(mixing[-1], TriangularTransform) else None


def _mixing(transforms: Sequence[Any]) -> list[Any]:
    """List the transforms in which a column reads other columns, looking inside those that only hold others."""
    found = []
    for transform in transforms:
        if not transform.domain.event_dim or isinstance(transform, AffineTransform):
            continue
        if isinstance(transform, ComposeTransform):
            found += _mixing(transform.parts)
        elif isinstance(transform, IndependentTransform):
            found += _mixing([transform.base_transform])
        elif isinstance(transform, CatTransform | StackTransform):
            found += [transform] * bool(_mixing(transform.transforms))
        elif not isinstance(transform.inv, AffineTransform):
            found.append(transform)
    return found


def generate(distribution: Distribution, noise: Tensor, edits: Edits) -> Tensor:
    """Map noise to a vector, editing each listed column before the columns that depend on it are computed."""
    distribution = unwrapped(distribution)
    if isinstance(distribution, ColumnDistribution):
        return distribution.generate(noise, edits)
    if (flow := _lone_flow(distribution)) is not None:
        return flow.generate(from_noise(distribution.base_dist, noise), edits)  # type: ignore[attr-defined]
    return _generate_by_pinning(distribution, noise, edits)


def column_log_probs(distribution: Distribution, value: Tensor) -> Tensor:
    """Return each column's log-density given the earlier ones."""
    distribution = unwrapped(distribution)
    if isinstance(distribution, ColumnDistribution):
        return distribution.column_log_probs(value)
    if isinstance(distribution, Independent):
        return distribution.base_dist.log_prob(value)
    if isinstance(distribution, MultivariateNormal):
        return (
            Normal(0.0, 1.0).log_prob(to_noise(distribution, value)) - distribution.scale_tril.diagonal(0, -2, -1).log()
        )
    if not isinstance(distribution, TransformedDistribution):
        raise TypeError(f"Cannot split the density of a {type(distribution).__name__} by column.")
    flow = _lone_flow(distribution)
    base_value, log_slopes = flow.normalize(value) if flow is not None else _normalize_by_autograd(distribution, value)
    return column_log_probs(distribution.base_dist, base_value) + log_slopes


def with_column(vector: Tensor, column: int, value: Tensor) -> Tensor:
    chosen = torch.arange(vector.shape[-1], device=vector.device) == column
    return torch.where(chosen, value[..., None], vector)


def _lone_flow(distribution: Distribution) -> TriangularTransform | None:
    """Return the transform if it is one of ours, alone, over independent noise."""
    if isinstance(distribution, TransformedDistribution) and len(distribution.transforms) == 1:
        (transform,) = distribution.transforms
        if isinstance(transform, TriangularTransform) and isinstance(unwrapped(distribution.base_dist), Independent):
            return transform
    return None


def _generate_by_pinning(distribution: Distribution, natural_noise: Tensor, edits: Edits) -> Tensor:
    """The paper's do-operator: replace an edited column's noise by the one that gives its new value.

    That noise depends on the column's ancestors, so it is right only once every edited ancestor is pinned. The causal
    order is unknown, but each round over the edits settles at least one more of them.
    """
    noise, targets = natural_noise, {}
    seeds = torch.randint(2**62, (len(edits),)).tolist()
    for _ in edits:
        for seed, (column, edit) in zip(seeds, edits.items(), strict=True):
            noise = with_column(noise, column, natural_noise[..., column])
            value = from_noise(distribution, noise)
            # A random edit must draw the same value in every round.
            with seeded(seed, value.device):
                targets[column] = edit(value[..., column])
            noise = with_column(
                noise, column, to_noise(distribution, with_column(value, column, targets[column]))[..., column]
            )
    value = from_noise(distribution, noise)
    for column, target in targets.items():
        tolerance = torch.finfo(value.dtype).eps ** 0.5 * 4 * (1 + value.abs().amax(-1))
        if not ((value[..., column] - target).abs() <= tolerance).all():
            raise ValueError(
                f"Cannot set column {column}: pinning its noise does not fix its value. The site's distribution must "
                "be triangular, with one column order in all its layers, and the value must lie in its support."
            )
        value = with_column(value, column, target)
    return value


def _normalize_by_autograd(distribution: TransformedDistribution, value: Tensor) -> tuple[Tensor, Tensor]:
    keep_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        value = value.expand(
            torch.broadcast_shapes(value.shape, distribution.batch_shape + distribution.event_shape)
        ).clone()
        base_value = value.requires_grad_()
        for transform in reversed(distribution.transforms):
            base_value = transform.inv(base_value)
        slopes = [
            torch.autograd.grad(column.sum(), value, retain_graph=True, create_graph=keep_graph)[0][..., index]
            for index, column in enumerate(base_value.unbind(-1))
        ]
    return base_value, torch.stack(slopes, -1).abs().log()
