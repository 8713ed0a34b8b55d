"""Normalizing flows whose Jacobian follows a causal graph."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal

import torch
from pyro.distributions import ConditionalTransformModule, TransformedDistribution
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from pyro_causalnf.errors import listing
from pyro_causalnf.flows.bases import Base
from pyro_causalnf.flows.distribution import FlowDistribution
from pyro_causalnf.flows.network import FlowNetwork
from pyro_causalnf.flows.param_store import require_trainable
from pyro_causalnf.flows.priors import with_weights_read
from pyro_causalnf.flows.transformers import named_transformer
from pyro_causalnf.flows.triangular import Edits, TriangularModule, TriangularTransform, column_order
from pyro_causalnf.graph import CausalGraph, GraphLike, as_graph
from pyro_causalnf.noise.protocol import share_rule

__all__ = ["CAREFL", "CausalFlow", "ConditionalCausalFlow"]

share_rule(FlowDistribution, torch.distributions.TransformedDistribution)


class CausalFlow(TriangularModule):
    """A causal normalizing flow (Javaloy, Sánchez-Martín and Valera, 2023): a Pyro transform from noise to values.

    Its inverse is u_i = tau(x_i; c_i(parents of x_i)), with a network c_i for each node. So the Jacobian of u in x is
    nonzero exactly on I + G, and that of x in u on I plus G's transitive closure. Columns are in the order of
    `flow.nodes`: causes first, or by number if the nodes are integers. Like any neural flow it trains best on
    standardised columns.

    Args:
        graph: The causal graph.
        ordering: Instead of a graph, the nodes with causes before effects. Each node then reads all earlier ones.
        transformer: `"affine"`, or `"spline"` to let the shape of the noise depend on the parents too.
        hidden: The widths of each node's hidden layers. With `()` the conditioners are linear.
        activation: The hidden layers' activation function. The paper's is `torch.nn.functional.elu`.
        bins: The number of pieces in a spline.
        base: The noise of `distribution()`. `"student"` has four degrees of freedom.
        learn_base: Train the base's location, scale and degrees of freedom.

    >>> flow = CausalFlow([("t", "y"), ("z", "t"), ("z", "y")])
    >>> flow.nodes
    ('z', 't', 'y')
    >>> flow.distribution().sample([5]).shape
    torch.Size([5, 3])
    """

    # For the subclasses: a graph's sparsity survives only a single layer.
    _depth = 1
    _context_dim = 0

    def __init__(
        self,
        graph: GraphLike | None = None,
        *,
        ordering: Iterable[Hashable] | None = None,
        transformer: Literal["affine", "spline"] = "affine",
        hidden: Sequence[int] = (8, 8),
        activation: Callable[[Tensor], Tensor] = leaky_relu,
        bins: int = 8,
        base: Literal["normal", "laplace", "student"] = "normal",
        learn_base: bool = False,
    ) -> None:
        super().__init__()
        if graph is not None and ordering is None:
            self.graph = as_graph(graph)
        elif graph is None and ordering is not None:
            self.graph = CausalGraph.from_ordering(ordering)
        else:
            raise ValueError("Give either a graph or ordering=[...], the nodes with causes before effects.")
        self.nodes = column_order(self.graph)
        self.network = FlowNetwork(
            self.graph, named_transformer(transformer, bins), hidden, activation, self._context_dim, self._depth
        )
        self.base = Base(base, len(self.nodes), learn_base)
        self.weight_shapes = {name: weight.shape for name, weight in self.named_parameters()}

    def distribution(self) -> TransformedDistribution:
        """Put the flow on its base distribution. Weights that are `PyroSample`s are sampled here, once for all rows.

        Returns:
            The distribution of the values, for one vector site.

        >>> CausalFlow([("t", "y")]).distribution().log_prob(torch.zeros(5, 2)).shape
        torch.Size([5])
        """
        flow = with_weights_read(self)
        return FlowDistribution(flow.base, flow, flow.network.batch_shape)

    def normalize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Map values to noise.

        Returns:
            The noise u, and log |du_i / dx_i| for each column.

        >>> noise, log_slopes = CausalFlow([("t", "y")]).normalize(torch.zeros(5, 2))
        >>> log_slopes.shape
        torch.Size([5, 2])
        """
        require_trainable(self)
        return self.network.normalize(x.to(self.base.settings.dtype))

    def generate(self, u: Tensor, edits: Edits) -> Tensor:
        """Map noise to values. `edits` gives, by column, a function that changes it before later ones read it.

        Returns:
            The values.

        >>> CausalFlow([("t", "y")]).generate(torch.zeros(2), {0: torch.ones_like})[0].item()
        1.0
        """
        require_trainable(self)
        return self.network.generate(u.to(self.base.settings.dtype), edits)

    def forward_shape(self, shape: Sequence[int]) -> Any:
        draws = self.network.batch_shape
        return torch.broadcast_shapes(shape, (*draws, 1)) if draws else shape

    inverse_shape = forward_shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nodes=[{listing(self.nodes)}], edges={len(self.graph.edges)})"


class CAREFL(CausalFlow):
    """A causal autoregressive flow (Khemakhem et al., 2021): affine layers stacked on one causal ordering.

    Args:
        ordering: The nodes with causes before effects.
        layers: The number of affine layers.
        **options: `hidden`, `activation`, `base` and `learn_base`, as for `CausalFlow`.

    >>> CAREFL(["z", "t", "y"], layers=2).distribution().sample([5]).shape
    torch.Size([5, 3])
    """

    def __init__(self, ordering: Iterable[Hashable], layers: int = 4, **options: Any) -> None:
        if layers < 1:
            raise ValueError(f"A flow needs at least one layer, not {layers}.")
        self._depth = layers
        super().__init__(ordering=ordering, transformer="affine", **options)


class _ContextFlow(CausalFlow):
    """Holds the weights of a conditional flow, and cannot run without a context."""

    def __init__(self, graph: GraphLike | None, context_dim: int, **options: Any) -> None:
        self._context_dim = context_dim
        super().__init__(graph, **options)


# Only a virtual subclass, because `to_pyro_module_` cannot convert an ABC.
@ConditionalTransformModule.register
class ConditionalCausalFlow(nn.Module):
    """A `CausalFlow` in which every node also reads a vector of context, such as covariates that need no model.

    Args:
        graph: The causal graph.
        context_dim: The number of context features.
        **options: `ordering` and the other arguments of `CausalFlow`.

    >>> flow = ConditionalCausalFlow([("t", "y")], context_dim=4)
    >>> flow.distribution(torch.zeros(5, 4)).sample().shape
    torch.Size([5, 2])
    """

    inv = ConditionalTransformModule.inv

    def __init__(self, graph: GraphLike | None = None, context_dim: int = 0, **options: Any) -> None:
        super().__init__()
        if context_dim < 1:
            raise ValueError("Give context_dim, the number of context features. Without context, use CausalFlow.")
        flow = _ContextFlow(graph, context_dim, **options)
        self.graph, self.nodes, self.network, self.base = flow.graph, flow.nodes, flow.network, flow.base
        self.context_dim, self.weight_shapes = context_dim, flow.weight_shapes

    def condition(self, context: Tensor) -> TriangularTransform:
        """Fix a context of shape `(..., context_dim)`.

        Returns:
            The transform from noise to values.

        >>> ConditionalCausalFlow([("t", "y")], context_dim=4).condition(torch.zeros(5, 4))(torch.zeros(2)).shape
        torch.Size([5, 2])
        """
        require_trainable(self)
        if context.shape[-1:] != (self.context_dim,):
            raise ValueError(
                f"The context needs a last axis of {self.context_dim} features, not the shape {tuple(context.shape)}."
            )
        flow = with_weights_read(self)
        return _Conditioned(flow, context.to(flow.base.settings.dtype))

    def distribution(self, context: Tensor) -> TransformedDistribution:
        """Put the flow on its base distribution, given a context.

        Returns:
            The distribution of the values, with the context's batch shape.

        >>> ConditionalCausalFlow([("t", "y")], context_dim=4).distribution(torch.zeros(5, 4)).batch_shape
        torch.Size([5])
        """
        require_trainable(self)
        flow = with_weights_read(self)
        transform = flow.condition(context)
        return FlowDistribution(flow.base, transform, transform.forward_shape((1,))[:-1])


class _Conditioned(TriangularTransform):
    def __init__(self, flow: ConditionalCausalFlow, context: Tensor) -> None:
        super().__init__()
        self.graph, self.nodes, self.network, self.context = flow.graph, flow.nodes, flow.network, context

    def normalize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.normalize(x.to(self.context.dtype), self.context)

    def generate(self, u: Tensor, edits: Edits) -> Tensor:
        return self.network.generate(u.to(self.context.dtype), edits, self.context)

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.broadcast_shapes(shape, (*self.context.shape[:-1], 1), (*self.network.batch_shape, 1))

    inverse_shape = forward_shape
