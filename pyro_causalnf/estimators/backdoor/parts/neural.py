"""Parts with one network for all columns, which suit images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from pyro_causalnf.estimators.backdoor.parts.base import Part, Scaling, join
from pyro_causalnf.estimators.backdoor.parts.linear import LinearGaussian
from pyro_causalnf.flows import ConditionalCausalFlow
from pyro_causalnf.mechanisms.scalar.distribution import normal_log_density
from pyro_causalnf.saving import saved_as
from pyro_causalnf.seeding import generator, normal

__all__ = ["VAE", "BernoulliMLP", "Flow", "GaussianMLP"]

# Keeps a scale from collapsing onto a constant pixel.
_LOG_SCALE_LIMIT = 5.0
_MAX_CODE = 32


class _Network(nn.Module):
    """Two hidden layers in single precision, on standardised inputs. Its output starts at zero."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        width, self.scaling = min(max(inputs, outputs, 64), 256), Scaling(inputs)
        first, second, last = nn.Linear(inputs + 1, width), nn.Linear(width, width), nn.Linear(width, outputs)
        # Torch's own initial weights would depend on what other threads draw from the global generator.
        for layer, reach in [(first, (inputs + 1) ** -0.5), (second, width**-0.5), (last, 0.0)]:
            for weight in layer.float().parameters():
                nn.init.uniform_(weight, -reach, reach, generator=generator())
        # A constant input stands in for a prior's empty context.
        self.layers = nn.Sequential(nn.ConstantPad1d((0, 1), 1.0), first, nn.SiLU(), second, nn.SiLU(), last)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(self.scaling(inputs).float())

    def mean_and_log_scale(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_scale = self(inputs).double().chunk(2, -1)
        return mean, log_scale.clamp(-_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT)


@saved_as("backdoor.GaussianMLP")
class GaussianMLP(Part):
    """The linear-Gaussian fit, with a network that shifts and rescales each column's residual.

    >>> GaussianMLP(2, 3)(torch.zeros(5, 3)).sample().shape
    torch.Size([5, 2])
    """

    has_rsample = True

    def __init__(self, features: int, context_features: int) -> None:
        super().__init__(features, context_features)
        self.line = LinearGaussian(features, context_features).requires_grad_(False)
        self.network = _Network(context_features, 2 * features)

    def start(self, value: Tensor, context: Tensor) -> None:
        self.line.start(value, context)
        self.network.scaling.measure(context, pooled=True)

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        mean, shift, log_scale = self._adjustments(context)
        return self.line.log_prob(mean + (value - mean - shift) / log_scale.exp(), context) - log_scale.sum(-1)

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        mean, shift, log_scale = self._adjustments(context)
        return mean + shift + log_scale.exp() * (self.line.sample(context, shape) - mean)

    def _adjustments(self, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shift, log_scale = self.network.mean_and_log_scale(context)
        unit = self.line.outputs.spread * self.line.scale_tril.norm(dim=1)
        return self.line.mean_at(context), unit * shift, log_scale


@saved_as("backdoor.BernoulliMLP")
class BernoulliMLP(Part):
    """Zeros and ones that are independent given the context, with log-odds from a network.

    >>> BernoulliMLP(2, 3)(torch.zeros(3)).log_prob(torch.ones(2)).exp().round(decimals=2).item()
    0.25
    """

    base_rate: Tensor

    def __init__(self, features: int, context_features: int) -> None:
        super().__init__(features, context_features)
        self.network = _Network(context_features, features)
        self.register_buffer("base_rate", torch.zeros(features, dtype=torch.float32))

    def start(self, value: Tensor, context: Tensor) -> None:
        self.network.scaling.measure(context, pooled=True)
        self.base_rate = ((value.sum(0) + 0.5) / (len(value) + 1)).logit().float()

    def logits(self, context: Tensor) -> Tensor:
        return self.base_rate + self.network(context)

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        logits, value = torch.broadcast_tensors(self.logits(context), value.float())
        total = -binary_cross_entropy_with_logits(logits, value, reduction="none").sum(-1).double()
        return total.masked_fill((value * (1 - value)).any(-1), -torch.inf)

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        return self.logits(context).sigmoid().expand(*shape, -1).bernoulli(generator=generator(self.device)).double()


class _DiagonalGaussian(Part):
    def __init__(self, features: int, context_features: int) -> None:
        super().__init__(features, context_features)
        self.network, self.outputs = _Network(context_features, 2 * features), Scaling(features)

    def start(self, value: Tensor, context: Tensor) -> None:
        self.network.scaling.measure(context, pooled=True)
        self.outputs.measure(value)

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        mean, log_scale = self.network.mean_and_log_scale(context)
        noise = (self.outputs(value) - mean) / log_scale.exp()
        return (normal_log_density(noise) - log_scale).sum(-1) - self.outputs.spread.log().sum()

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        mean, log_scale = self.network.mean_and_log_scale(context)
        return self.outputs.restore(mean + log_scale.exp() * normal((*shape, self.features), mean))


@saved_as("backdoor.VAE")
class VAE(Part):
    """A conditional variational autoencoder (Kingma and Welling, 2014), with Bernoulli or Gaussian outputs.

    Its `log_prob` is the log of an unbiased one-draw estimate of the density. As a prior or a decoder it therefore
    keeps the backdoor bound a lower bound. It cannot be an encoder, whose density divides the weights.

    >>> VAE(784, 0, binary=True)().sample([5]).shape
    torch.Size([5, 784])
    """

    def __init__(self, features: int, context_features: int, binary: bool) -> None:
        super().__init__(features, context_features)
        self.binary, self.code_features = binary, min(features, _MAX_CODE)
        self.recognition = _DiagonalGaussian(self.code_features, context_features + features)
        self.emission = (BernoulliMLP if binary else _DiagonalGaussian)(features, context_features + self.code_features)

    def start(self, value: Tensor, context: Tensor) -> None:
        self.recognition.network.scaling.measure(join(context, value), pooled=True)
        self.emission.start(value, join(context, self._normal(len(value), self.code_features)))

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        mean, log_scale = self.recognition.network.mean_and_log_scale(join(context, value))
        noise = self._normal(*mean.shape)
        code = mean + log_scale.exp() * noise
        log_ratio = ((noise.square() - code.square()) / 2 + log_scale).sum(-1)
        return self.emission.log_prob(value, join(context, code)) + log_ratio

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        return self.emission.sample(join(context, self._normal(*shape, self.code_features)), shape)


@saved_as("backdoor.Flow")
class Flow(Part):
    """A conditional spline `CausalFlow` on standardised columns, in which each column reads those before it.

    `order` is as for `Mixture`.

    >>> Flow(2, 3)(torch.zeros(5, 3)).sample().shape
    torch.Size([5, 2])
    """

    has_rsample = True
    learning_rate = 1e-2
    batch_size = 256

    def __init__(self, features: int, context_features: int, order: Sequence[int] = ()) -> None:
        super().__init__(features, context_features)
        self.outputs, self.inputs = Scaling(features), Scaling(context_features)
        self.order = list(order or range(context_features + features))
        self._own = torch.tensor(self.order[context_features:]) - context_features
        self.flow = ConditionalCausalFlow(
            ordering=range(features), context_dim=context_features + 1, transformer="spline", hidden=(32, 32)
        )

    def start(self, value: Tensor, context: Tensor) -> None:
        self.outputs.measure(value)
        self.inputs.measure(context)

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        distribution = self.flow.distribution(self._padded(context))
        return distribution.log_prob(self.outputs(value)[..., self._own].float()) - self.outputs.spread.log().sum()

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        transform = self.flow.condition(self._padded(context.expand(*shape, -1)))
        return self.outputs.restore(transform(self._normal(*shape, self.features))[..., self._own.argsort()])

    def _padded(self, context: Tensor) -> Tensor:
        return join(self.inputs(context)[..., self.order[: self.context_features]], context.new_ones(1))
