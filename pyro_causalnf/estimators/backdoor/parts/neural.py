"""Parts with one network for all columns, which suit images."""

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from pyro_causalnf.estimators.backdoor.parts.base import Part, Scaling, join
from pyro_causalnf.estimators.backdoor.parts.linear import LinearGaussian
from pyro_causalnf.flows import ConditionalCausalFlow
from pyro_causalnf.mechanisms.scalar.distribution import normal_log_density

__all__ = ["VAE", "BernoulliMLP", "Flow", "GaussianMLP"]

_LOG_SCALE_LIMIT = 5.0
_MAX_CODE = 32


class _Network(nn.Module):
    """Two hidden layers in single precision, on standardised inputs. Its output starts at zero."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        width, self.scaling = min(max(inputs, outputs, 64), 256), Scaling(inputs)
        last = nn.Linear(width, outputs)
        for weight in last.parameters():
            nn.init.zeros_(weight)
        # A constant input stands in for a prior's empty context.
        self.layers = nn.Sequential(
            nn.ConstantPad1d((0, 1), 1.0), nn.Linear(inputs + 1, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        ).append(last)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(self.scaling(inputs).float())


class GaussianMLP(Part):
    """The linear-Gaussian fit, with a network that shifts and rescales each column's residual."""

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
        shift, log_scale = self.network(context).double().chunk(2, -1)
        unit = self.line.outputs.spread * self.line.scale_tril.norm(dim=1)
        return self.line.mean_at(context), unit * shift, log_scale.clamp(-_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT)


class BernoulliMLP(Part):
    """Zeros and ones that are independent given the context."""

    base_rate: Tensor

    def __init__(self, features: int, context_features: int) -> None:
        super().__init__(features, context_features)
        self.network = _Network(context_features, features)
        self.register_buffer("base_rate", torch.zeros(features))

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
        return self.logits(context).sigmoid().expand(*shape, -1).bernoulli().double()


class _DiagonalGaussian(Part):
    has_rsample = True

    def __init__(self, features: int, context_features: int) -> None:
        super().__init__(features, context_features)
        self.network, self.outputs = _Network(context_features, 2 * features), Scaling(features)

    def start(self, value: Tensor, context: Tensor) -> None:
        self.network.scaling.measure(context, pooled=True)
        self.outputs.measure(value)

    def moments(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log-scale, in standardised units."""
        mean, log_scale = self.network(context).double().chunk(2, -1)
        return mean, log_scale.clamp(-_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT)

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        mean, log_scale = self.moments(context)
        noise = (self.outputs(value) - mean) / log_scale.exp()
        return (normal_log_density(noise) - log_scale).sum(-1) - self.outputs.log_volume

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        mean, log_scale = self.moments(context)
        return self.outputs.restore(mean + log_scale.exp() * torch.randn_like(mean.expand(*shape, -1)))


class VAE(Part):
    """A conditional variational autoencoder, with Bernoulli or Gaussian outputs.

    Its `log_prob` is the log of an unbiased one-draw estimate of the density. As a prior or a decoder it therefore
    keeps the backdoor bound a lower bound. It cannot be an encoder, whose density divides the weights.
    """

    def __init__(self, features: int, context_features: int, binary: bool) -> None:
        super().__init__(features, context_features)
        self.binary, self.code_features = binary, min(features, _MAX_CODE)
        self.recognition = _DiagonalGaussian(self.code_features, context_features + features)
        self.emission = (BernoulliMLP if binary else _DiagonalGaussian)(features, context_features + self.code_features)

    def start(self, value: Tensor, context: Tensor) -> None:
        self.recognition.network.scaling.measure(join(context, value), pooled=True)
        self.emission.start(value, join(context, self._code(context, value.shape[:-1])))

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        mean, log_scale = self.recognition.moments(join(context, value))
        noise = self._code(context, mean.shape[:-1])
        code = mean + log_scale.exp() * noise
        log_ratio = ((noise.square() - code.square()) / 2 + log_scale).sum(-1)
        return self.emission.log_prob(value, join(context, code)) + log_ratio

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        return self.emission.sample(join(context, self._code(context, shape)), shape)

    def _code(self, like: Tensor, shape: torch.Size) -> Tensor:
        return torch.randn(*shape, self.code_features, device=like.device).double()


class Flow(Part):
    """A conditional spline `CausalFlow` on standardised columns, in which each column reads those before it."""

    has_rsample = True
    learning_rate = 1e-2
    batch_size = 256

    def __init__(self, features: int, context_features: int) -> None:
        super().__init__(features, context_features)
        self.outputs, self.inputs = Scaling(features), Scaling(context_features)
        self.flow = ConditionalCausalFlow(
            ordering=range(features), context_dim=context_features + 1, transformer="spline", hidden=(32, 32)
        )

    def start(self, value: Tensor, context: Tensor) -> None:
        self.outputs.measure(value)
        self.inputs.measure(context)

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        return self._distribution(context).log_prob(self.outputs(value).float()) - self.outputs.log_volume

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        return self.outputs.restore(self._distribution(context.expand(*shape, -1)).rsample())

    def _distribution(self, context: Tensor) -> TorchDistribution:
        return self.flow.distribution(join(self.inputs(context), context.new_ones(1)))
