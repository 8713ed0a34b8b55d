"""An autoregressive mixture-density network: the part for shapes that change with the context."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from pyro_causalnf.estimators.backdoor.parts.base import Part, Scaling, join
from pyro_causalnf.estimators.backdoor.parts.linear import LinearGaussian
from pyro_causalnf.mechanisms.scalar.distribution import normal_log_density
from pyro_causalnf.saving import saved_as
from pyro_causalnf.seeding import generator

__all__ = ["Mixture"]

_COMPONENTS = 6
_WIDTH = 32
_GROUP_LASSO = 4e-3
_LOG_SCALE_LIMIT = 5.0


@saved_as("backdoor.Mixture")
class Mixture(Part):
    """A mixture density network (Bishop, 1994) for each column, which reads the context and the columns before it.

    For a continuous column the network bends the least-squares fit into a mixture of Gaussians. For a discrete one
    it gives the probabilities of the levels.

    Args:
        levels: For each column its possible values in increasing order, or none if it is continuous.
        context_features: The width of the context.
        order: The order in which to take the columns of the context and then those of the value, numbered side by side.

    >>> Mixture([(0.0, 1.0), ()], 3)(torch.zeros(5, 3)).sample().shape
    torch.Size([5, 2])
    """

    learning_rate = 2e-2
    batch_size = 512

    mask: Tensor
    slopes: Tensor
    unit: Tensor
    table: Tensor

    def __init__(self, levels: Sequence[Sequence[float]], context_features: int, order: Sequence[int] = ()) -> None:
        super().__init__(len(levels), context_features)
        inputs, most_levels = context_features + self.features, max(1, *map(len, levels))
        self.levels, self.order, self.scaling = levels, list(order or range(inputs)), Scaling(inputs)
        self._levels = [levels[index - context_features] for index in self.order[context_features:]]
        mask = torch.ones(self.features, inputs, dtype=torch.float32).tril(context_features - 1)
        self.register_buffer("mask", mask, persistent=False)
        self.register_buffer("slopes", torch.zeros(self.features, inputs, dtype=torch.float64))
        self.register_buffer("unit", torch.ones(self.features, dtype=torch.float64))
        padded = [[*own, *[torch.inf] * (most_levels - len(own))] for own in self._levels]
        self.register_buffer("table", torch.tensor(padded, dtype=torch.float64), persistent=False)

        # One network per column, stacked on the first axis. Rows lie on the last, where sums over few units are fast.
        widths = (inputs, _WIDTH, _WIDTH, max(2 + 3 * _COMPONENTS, most_levels))
        self.weights = nn.ParameterList(self._normal(self.features, b, a).float() / a**0.5 for a, b in pairwise(widths))
        self.biases = nn.ParameterList(self._normal(self.features, width, 1).float() / 2 for width in widths[1:])
        self.line_weight = nn.Parameter(self._normal(self.features, _WIDTH, 1).float() / 2)
        with torch.no_grad():
            self.weights[0].mul_(0.3)
            self.weights[-1].zero_()
            self.biases[-1].zero_()

    @torch.no_grad()
    def start(self, value: Tensor, context: Tensor) -> None:
        line = LinearGaussian(self.features, self.context_features).to(value.device)
        rows = join(context, value)[:, self.order]
        line.start(rows[:, self.context_features :], rows[:, : self.context_features])
        self.scaling.measure(rows)
        self.unit, identity = line.scale_tril.diagonal().clone(), torch.eye(self.features).to(value)
        residual = torch.linalg.solve_triangular(line.scale_tril, torch.cat([-line.weight, identity], 1), upper=False)
        self.slopes = -self.unit[:, None] * residual * self.mask

    def penalty(self) -> Tensor:
        # Switches off inputs that do not matter, so that a rare value of one cannot throw a network off.
        return _GROUP_LASSO * self.weights[0].norm(dim=1).sum()

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        rows = join(context, value)
        flat = rows.reshape(-1, rows.shape[-1])[:, self.order]
        inputs = self.scaling(flat).T
        line, outputs = self._run(inputs, slice(None))
        logits, means, log_scales = _components(outputs)
        residual = ((inputs[self.context_features :] - line) / self.unit[:, None]).float()[:, None]
        terms = logits.log_softmax(1) + normal_log_density((residual - means) / log_scales.exp()) - log_scales
        units = self.unit * self.scaling.spread[self.context_features :]
        total = terms.logsumexp(1) - units.log()[:, None]
        if any(self.levels):
            matches = flat.T[self.context_features :, None].float() == self.table[..., None].float()
            masses = self._level_logits(outputs, slice(None)).log_softmax(1)
            masses = masses.gather(1, matches.byte().argmax(1, keepdim=True))[:, 0]
            total = torch.where(self.table[:, :1].isfinite(), masses.masked_fill(~matches.any(1), -torch.inf), total)
        return total.sum(0).reshape(rows.shape[:-1])

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        rows = join(context, context.new_zeros(*shape, self.features)).reshape(shape.numel(), -1)[:, self.order]
        inputs = self.scaling(rows).T.contiguous()
        for index, levels in enumerate(self._levels):
            own, place = slice(index, index + 1), self.context_features + index
            centre, spread = self.scaling.centre[place], self.scaling.spread[place]
            line, outputs = self._run(inputs, own)
            if levels:
                rows[:, place] = self.table[index, _choose(self._level_logits(outputs, own)[0])]
            else:
                logits, means, log_scales = (tensor[0] for tensor in _components(outputs))
                draws = means + log_scales.exp() * self._normal(len(rows)).float()
                residual = draws.gather(0, _choose(logits)[None])[0]
                rows[:, place] = centre + spread * (line[0] + self.unit[index] * residual)
            inputs[place] = (rows[:, place] - centre) / spread
        return rows[:, torch.tensor(self.order).argsort()[self.context_features :]].reshape(*shape, -1)

    def _run(self, inputs: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
        """Return some columns' least-squares predictions and their networks' outputs."""
        line, first = self.slopes[columns] @ inputs, self.weights[0][columns] * self.mask[columns, None]
        hidden = (first.flatten(0, 1) @ inputs.float()).unflatten(0, (-1, _WIDTH)) + self.biases[0][columns]
        hidden = hidden.addcmul(self.line_weight[columns], line.float()[:, None])
        for layer in (1, 2):
            hidden = self.biases[layer][columns].baddbmm(self.weights[layer][columns], silu(hidden))
        return line, hidden

    def _level_logits(self, outputs: Tensor, columns: slice) -> Tensor:
        # A finite floor, because a continuous column has no level at all.
        return outputs[:, : self.table.shape[1]].masked_fill(self.table[columns, :, None].isinf(), -1e9)


def _components(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Read logits, means and log-scales. Components share a shift and a stretch, and start out near a normal."""
    shift, stretch, logits, offsets, log_scales = outputs[:, : 2 + 3 * _COMPONENTS].split([1, 1, *[_COMPONENTS] * 3], 1)
    grid = torch.linspace(-1.5, 1.5, _COMPONENTS).to(outputs)[:, None]
    stretch = _LOG_SCALE_LIMIT * (stretch / _LOG_SCALE_LIMIT).tanh()
    log_scales = (stretch + log_scales - 0.5).clamp(-_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT)
    return logits - grid.square() / 2, shift + stretch.exp() * (offsets + grid), log_scales


def _choose(logits: Tensor) -> Tensor:
    return logits.T.softmax(-1).multinomial(1, generator=generator(logits.device))[:, 0]
