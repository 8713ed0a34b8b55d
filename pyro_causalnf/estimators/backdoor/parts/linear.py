"""The linear-Gaussian part, which needs no gradient steps."""

import torch
from torch import Tensor, nn
from torch.linalg import cholesky, solve_triangular

from pyro_causalnf.estimators.backdoor.parts.base import CACHED_ROWS, Part, Scaling
from pyro_causalnf.mechanisms.scalar.distribution import normal_log_density
from pyro_causalnf.observations import chunks
from pyro_causalnf.saving import saved_as

__all__ = ["LinearGaussian", "correlation"]

_RIDGES = (1e-13, *(10 ** (power / 2) for power in range(-12, 9)))
# A ridge biases the split of an effect between collinear inputs, so it must cut the predicted error by this share.
_RIDGE_GAIN = 0.02
# With more rows than this for each column, the sample covariance needs no shrinkage.
_ROWS_PER_COLUMN = 10
_JITTER = 1e-12


@saved_as("backdoor.LinearGaussian")
class LinearGaussian(Part):
    """A Gaussian with full covariance whose mean is linear in the context.

    It starts at the least-squares fit, with shrinkage only where rows are few for the number of columns.

    >>> line, context = LinearGaussian(1, 1), torch.randn(100, 1, dtype=torch.float64)
    >>> line.start(2 * context, context)
    >>> round(line.mean_at(torch.ones(1)).item(), 3)
    2.0
    """

    has_rsample = True

    def __init__(self, features: int, context_features: int) -> None:
        super().__init__(features, context_features)
        self.outputs, self.inputs = Scaling(features), Scaling(context_features)
        self.weight = nn.Parameter(torch.zeros(features, context_features, dtype=torch.float64))
        self.bias = nn.Parameter(torch.zeros(features, dtype=torch.float64))
        # The Cholesky factor of the covariance, with logarithms on its diagonal.
        self.factor = nn.Parameter(torch.zeros(features, features, dtype=torch.float64))

    @torch.no_grad()
    def start(self, value: Tensor, context: Tensor) -> None:
        self.outputs.measure(value)
        self.inputs.measure(context)
        moments, count = correlation((context, self.inputs), (value, self.outputs)), self.context_features
        weight, dof = _regress(moments[:count, :count], moments[:count, count:], len(value))
        residual = torch.cat([-weight, torch.eye(self.features).to(weight)], 1)
        covariance = residual @ moments @ residual.T * len(value) / dof
        self._assign(weight, torch.zeros_like(self.bias), cholesky(_shrunk(covariance, dof)))

    @classmethod
    @torch.no_grad()
    def posterior(cls, prior: "LinearGaussian", decoder: "LinearGaussian") -> "LinearGaussian":
        """Return p(z | do(x), y) exactly, for a prior of z and a decoder of y given x and z."""
        treatments = decoder.context_features - prior.features
        on_x, on_z = decoder.weight.split([treatments, prior.features], 1)
        # Write z as its mean plus a factor times white noise, and condition that noise on the decoder's residual.
        z_factor = (prior.outputs.spread / decoder.inputs.spread[treatments:])[:, None] * prior.scale_tril
        z_mean = (prior.mean_at() - decoder.inputs.centre[treatments:]) / decoder.inputs.spread[treatments:]
        whiten = solve_triangular(decoder.scale_tril, torch.eye(decoder.features).to(on_z), upper=False)
        loading, identity = whiten @ on_z @ z_factor, torch.eye(prior.features).to(on_z)
        # Reversing the order of the columns makes the inverse's factor come out lower triangular.
        root = cholesky((identity + loading.T @ loading).flip(0, 1)).flip(0, 1)
        noise_factor = solve_triangular(root.T, identity, upper=False)
        gain = prior.scale_tril @ noise_factor @ noise_factor.T @ loading.T @ whiten

        encoder = cls(prior.features, treatments + decoder.features).to(on_z.device)
        encoder.outputs.load_state_dict(prior.outputs.state_dict())
        encoder.inputs.centre = torch.cat([decoder.inputs.centre[:treatments], decoder.outputs.centre])
        encoder.inputs.spread = torch.cat([decoder.inputs.spread[:treatments], decoder.outputs.spread])
        bias = prior.bias - gain @ (decoder.bias + on_z @ z_mean)
        encoder._assign(torch.cat([-gain @ on_x, gain], 1), bias, prior.scale_tril @ noise_factor)
        return encoder

    @property
    def scale_tril(self) -> Tensor:
        """The Cholesky factor of the covariance of the standardised value."""
        return self.factor.tril(-1) + self.factor.diagonal().exp().diag()

    def mean_at(self, context: Tensor | None = None) -> Tensor:
        """Return the mean in the data's units."""
        return self.outputs.restore(self.bias if context is None else self.inputs(context) @ self.weight.T + self.bias)

    def noise(self, value: Tensor, context: Tensor) -> Tensor:
        """Return each column's standardised residual, given the context and the columns before it."""
        residual = (value - self.mean_at(context)) / self.outputs.spread
        flat = residual.reshape(-1, self.features)
        return solve_triangular(self.scale_tril.T, flat, upper=True, left=False).reshape(residual.shape)

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        log_volume = self.factor.trace() + self.outputs.spread.log().sum()
        return normal_log_density(self.noise(value, context)).sum(-1) - log_volume

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        return self.mean_at(context) + self.outputs.spread * (self._normal(*shape, self.features) @ self.scale_tril.T)

    def _assign(self, weight: Tensor, bias: Tensor, scale_tril: Tensor) -> None:
        self.weight.copy_(weight)
        self.bias.copy_(bias)
        self.factor.copy_(scale_tril.tril(-1) + scale_tril.diagonal().log().diag())


def correlation(*blocks: tuple[Tensor, Scaling]) -> Tensor:
    """Return the second moments of blocks of columns, each standardised by its scaling, without copying them whole."""
    count = len(blocks[0][0])
    pieces = (torch.cat([scaling(block[rows]) for block, scaling in blocks], 1) for rows in chunks(count, CACHED_ROWS))
    return sum((piece.T @ piece for piece in pieces), blocks[0][0].new_zeros(())) / count


def _regress(gram: Tensor, cross: Tensor, count: int) -> tuple[Tensor, float]:
    """Return ridge weights and the residual degrees of freedom, choosing the ridge by generalised cross-validation."""
    strengths, axes = torch.linalg.eigh(gram)
    strengths, projected, ridges = strengths.clamp(min=0), axes.T @ cross, gram.new_tensor(_RIDGES)[:, None]
    dof = count - 1 - (strengths / (strengths + ridges)).sum(1)
    unexplained = 1 - (strengths + 2 * ridges) / (strengths + ridges) ** 2 @ projected.square()
    error = unexplained.clamp(min=_JITTER).log().mean(1) - 2 * dof.clamp(min=_JITTER).log()
    error[:-1].masked_fill_(dof[:-1] < count / 5, torch.inf)
    least = int((error <= error.min() + _RIDGE_GAIN).nonzero()[0])
    return (axes @ (projected / (strengths + ridges[least])[:, None])).T, float(dof[least])


def _shrunk(covariance: Tensor, dof: float) -> Tensor:
    """If rows are few, shrink the correlations towards zero by the share of their size that is sampling noise."""
    variances = covariance.diagonal().clamp(min=0) + _JITTER
    share = 0.0
    if dof < _ROWS_PER_COLUMN * len(covariance):
        squares = (covariance.square() / variances.outer(variances)).clamp(max=1)
        share = min(float((1 - squares).square().triu(1).sum() / dof / (squares.triu(1).sum() + _JITTER)), 1.0)
    return (1 - share) * (covariance - covariance.diagonal().diag()) + variances.diag()
