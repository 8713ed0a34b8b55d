"""A network for each of several nodes, with the weights stacked so that they run as one."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, elu_, leaky_relu, leaky_relu_

from pyro_causalnf.flows.priors import require_fixed

__all__ = ["Conditioner", "check_hidden"]

# Hidden values computed at a time: few enough to stay in the processor's cache. More cause page faults.
_CHUNK = 2**18


class Conditioner(nn.Module):
    """One multilayer perceptron per node, from its parents and the context to its transformer's parameters.

    No unit is shared between nodes, so every edge can be expressed whatever the size of the graph.

    Args:
        weights: Each layer's, as `(nodes, outputs, inputs)`.
        biases: Each layer's, as `(nodes, outputs, 1)`.
        activation: Applied after each hidden layer.
        constants: The outputs `(outputs, nodes)` of nodes that have no inputs, and so no layers.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        activation: Callable[[Tensor], Tensor],
        constants: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.widths = [weight.shape[1] for weight in weights]
        self.constants = None if constants is None else nn.Parameter(constants)
        self.weights, self.biases = nn.ParameterList(weights), nn.ParameterList(biases)

    @staticmethod
    def initial(
        fan_ins: Sequence[int],
        context_dim: int,
        hidden: Sequence[int],
        outputs: int,
        activation: Callable[[Tensor], Tensor],
    ) -> "Conditioner":
        """Draw weights to start from.

        Args:
            fan_ins: Each node's number of parents. Inputs are padded with zeros to the largest.
            context_dim: The number of context features, which every node reads.
            hidden: The widths of each node's hidden layers.
            outputs: The number of parameters per node. The first is a location.
            activation: Applied after each hidden layer.
        """
        count, inputs = len(fan_ins), max(fan_ins) + context_dim
        if not inputs:
            return Conditioner([], [], activation, torch.zeros(outputs, count))
        weights, biases = [], []
        for layer, (fan_in, fan_out) in enumerate(pairwise([inputs, *hidden, outputs])):
            fans = torch.tensor(fan_ins) + context_dim if layer == 0 else torch.full((count,), fan_in)
            bound = fans.rsqrt()[:, None, None].repeat(1, fan_out, 1)
            if layer == len(hidden):
                # Start near a pure shift: random scales compound along a deep graph.
                bound[:, 1:] *= 0.1
            elif activation is leaky_relu:
                # A rectifier halves its signal. Left so, a long chain's derivatives would underflow.
                bound *= 2
            weights.append(bound * torch.empty(count, fan_out, fan_in).uniform_(-1, 1))
            biases.append(bound * torch.empty(count, fan_out, 1).uniform_(-1, 1))
        return Conditioner(weights, biases, activation)

    def forward(self, parents: Tensor, context: Tensor | None, members: slice | None = None) -> Tensor:
        """Map parents `(nodes * parents, *batch)` and context `(*batch, features)` to `(outputs, nodes, *batch)`.

        `members` picks a range of the nodes. Weights may have leading axes that broadcast to the batch.
        """
        batch = parents.shape[1:]
        constants: Tensor | None = self.constants
        if constants is not None:
            require_fixed(self, constants)
            constants = constants if members is None else constants[..., members]
            if constants.dim() == 2:
                return constants[(..., *[None] * len(batch))]
            return constants.expand(*batch, -1, -1).movedim((-2, -1), (0, 1))
        layers = self.layers()
        if members is not None:
            layers = [(weight[..., members, :, :], bias[..., members, :, :]) for weight, bias in layers]
        if any(weight.dim() + bias.dim() > 6 for weight, bias in layers):
            return self._run_draws(layers, parents, context)
        count, rows = layers[0][0].shape[0], batch.numel()
        step = max(256, _CHUNK // (count * max(self.widths))) if parents.is_cpu else max(rows, 1)
        parts = [parents.reshape(count, parents.shape[0] // count, rows)]
        if context is not None:
            parts.append(context.expand(*batch, -1).reshape(rows, context.shape[-1]).T)
        if rows <= step:
            outputs = self._run(layers, *parts)
        else:
            chunks = zip(*(part.split(step, -1) for part in parts), strict=True)
            outputs = torch.cat([self._run(layers, *chunk) for chunk in chunks], -1)
        outputs = outputs.transpose(0, 1)
        return outputs if len(batch) == 1 else outputs.reshape(self.widths[-1], count, *batch)

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's weights and biases."""
        # Iterating over a `ParameterList` takes longer than a small layer does.
        weights, biases = self.weights, self.biases
        layers = [(getattr(weights, name), getattr(biases, name)) for name in map(str, range(len(weights)))]
        for weight, bias in layers:
            require_fixed(weights, weight)
            require_fixed(biases, bias)
        return layers

    def _run_draws(self, layers: list[tuple[Tensor, Tensor]], parents: Tensor, context: Tensor | None) -> Tensor:
        """Run a batch of weights. `einsum` does not copy them for each row, as a broadcast product would."""
        units = parents.movedim(0, -1).unflatten(-1, (layers[0][0].shape[-3], -1 if len(parents) else 0))
        if context is not None:
            units = torch.cat([units, context[..., None, :].expand(*units.shape[:-1], -1)], -1)
        for layer, (weight, bias) in enumerate(layers):
            units = (
                torch.einsum("...noi,...ni->...no", weight, self.activation(units) if layer else units) + bias[..., 0]
            )
        return units.movedim((-1, -2), (0, 1))

    def _run(self, layers: list[tuple[Tensor, Tensor]], parents: Tensor, context: Tensor | None = None) -> Tensor:
        (weight, bias), *rest = layers
        if context is not None:
            weight, context_weight = weight.split([parents.shape[1], len(context)], -1)
            bias = bias + (context_weight.flatten(0, 1) @ context).unflatten(0, weight.shape[:2])
        units = torch.baddbmm(bias, weight, parents)
        activation = _in_place(self.activation)
        for weight, bias in rest:
            units = torch.baddbmm(bias, weight, activation(units))
        return units


def check_hidden(hidden: object) -> None:
    if not isinstance(hidden, Sequence) or not all(isinstance(width, int) and width > 0 for width in hidden):
        raise ValueError(f"hidden must list positive layer widths, such as (32, 32), not {hidden!r}.")


def _in_place(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Overwriting the units halves the memory kept for the backward pass, and spares ELU a second exponential."""
    return leaky_relu_ if activation is leaky_relu else elu_ if activation is elu else activation
