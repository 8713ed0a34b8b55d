"""Noise for vectors and matrices: each coordinate by its rank given the earlier ones (Rosenblatt, 1952).

Most families are an invertible image of independent coordinates, which takes one pass. The rest take a pass for each.
"""

import itertools
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyro.distributions
import torch
from torch import Tensor
from torch import distributions as dist
from torch.nn.functional import logsigmoid, one_hot, pad

from pyro_causalnf.noise.continuous import BETA_PRIME, GAMMA
from pyro_causalnf.noise.counts import beta_binomial, binomial
from pyro_causalnf.noise.gumbel import logits_of
from pyro_causalnf.noise.mixtures import either, mixture
from pyro_causalnf.noise.protocol import from_noise, no_rule, register, sample_noise, to_noise
from pyro_causalnf.noise.rank import Cdf, cdf_of
from pyro_causalnf.noise.wrappers import unwrapped
from pyro_causalnf.seeding import normal

__all__: list[str] = []

_pyro: Any = pyro.distributions
_Function = Callable[[Tensor], Tensor]
_TINY = torch.finfo(torch.float64).tiny


class _Image(NamedTuple):
    """A distribution as `forward` of a simpler one, which may be a `Cdf` of `size` independent entries."""

    base: Any
    forward: _Function = lambda value: value
    inverse: _Function = lambda value: value
    size: tuple[int, ...] = ()


@dataclass
class _Through:
    image: Callable[[Any], _Image]

    def sample_noise(self, distribution: Any, shape: torch.Size) -> Tensor:
        image = self.image(distribution)
        return sample_noise(image.base, torch.Size((*shape, *image.size)))

    def from_noise(self, distribution: Any, noise: Tensor) -> Tensor:
        image = self.image(distribution)
        return image.forward(from_noise(image.base, noise))

    def to_noise(self, distribution: Any, value: Tensor) -> Tensor:
        image = self.image(distribution)
        return to_noise(image.base, image.inverse(value))


def _later(entries: Tensor) -> Tensor:
    """Sum the entries after each one."""
    return pad(entries.flip(-1).cumsum(-1).flip(-1)[..., 1:], (0, 1))


def _log_simplex(concentration: Tensor) -> _Image:
    """Stick-breaking: the odds of each share against all later ones are independent."""
    concentration = concentration.double()

    def forward(odds: Tensor) -> Tensor:
        logits = odds.log().clamp(max=-math.log(_TINY))
        return pad(logsigmoid(logits), (0, 1)) + pad(logsigmoid(-logits).cumsum(-1), (1, 0))

    def inverse(log_shares: Tensor) -> Tensor:
        return (log_shares[..., :-1] - log_shares.flip(-1).logcumsumexp(-1).flip(-1)[..., 1:]).exp()

    base = BETA_PRIME.cdf(concentration[..., :-1], _later(concentration)[..., :-1])
    return _Image(base, forward, inverse, (concentration.shape[-1] - 1,))


def _dirichlet(d: Any) -> _Image:
    logs, dtype = _log_simplex(d.concentration), d.concentration.dtype
    return logs._replace(
        forward=lambda odds: logs.forward(odds).exp().to(dtype).clamp(min=torch.finfo(dtype).tiny),
        inverse=lambda shares: logs.inverse(shares.double().clamp(min=_TINY).log()),
    )


def _relaxed_categorical(d: Any) -> _Image:
    """The Gumbels matter only up to a shift, which leaves their exponentials uniform on the simplex."""
    logs = _log_simplex(d.logits.new_ones(d.event_shape))
    return logs._replace(
        forward=lambda odds: ((d.logits - logs.forward(odds)) / d.temperature).log_softmax(-1).to(d.logits.dtype),
        inverse=lambda value: logs.inverse(d.logits - d.temperature * value.double()),
    )


def _student(d: Any) -> _Image:
    """Each standardised coordinate is a Student-t, with one more degree of freedom and a scale set by those before."""
    df, scale = d.df.double()[..., None], d.scale_tril.double()
    dfs = df + torch.arange(d.event_shape[0], device=df.device)

    def forward(entries: Tensor) -> Tensor:
        squares = df * pad((entries**2 / dfs).log1p().cumsum(-1)[..., :-1], (1, 0)).exp()
        return (d.loc + (scale @ (entries * (squares / dfs).sqrt())[..., None])[..., 0]).to(d.loc.dtype)

    def inverse(value: Tensor) -> Tensor:
        standard = torch.linalg.solve_triangular(scale, (value.double() - d.loc)[..., None], upper=False)[..., 0]
        return standard * (dfs / (df + pad((standard**2).cumsum(-1)[..., :-1], (1, 0)))).sqrt()

    return _Image(dist.StudentT(dfs, validate_args=False), forward, inverse, d.event_shape)


def _correlations(d: Any) -> _Image:
    """The onion method, as torch samples: each row is a normal's direction, and a length of that normal's rank."""
    rows, columns = torch.tril_indices(d.dim, d.dim, -1, device=d.concentration.device)
    lengths = BETA_PRIME.cdf(d._beta.concentration1.double()[..., 1:], d._beta.concentration0.double()[..., 1:])
    chi_square = GAMMA.cdf(torch.arange(1, d.dim, device=rows.device).double() / 2, scale=2.0)

    def forward(entries: Tensor) -> Tensor:
        triangle = entries.new_zeros(*entries.shape[:-1], d.dim, d.dim)
        triangle[..., rows, columns] = entries
        squares = (triangle**2).sum(-1)[..., 1:]
        odds = lengths.quantile(chi_square.probit(squares))
        triangle = triangle * pad((odds / squares).sqrt(), (1, 0))[..., None] + torch.eye(d.dim, device=rows.device)
        return (triangle * pad((1 + odds).rsqrt(), (1, 0), value=1)[..., None]).to(d.concentration.dtype)

    def inverse(factor: Tensor) -> Tensor:
        triangle = (factor.double() / factor.diagonal(0, -2, -1)[..., None]).tril(-1)
        odds = (triangle**2).sum(-1)[..., 1:].clamp(min=_TINY)
        stretch = (chi_square.quantile(lengths.probit(odds)) / odds).sqrt()
        return (triangle * pad(stretch, (1, 0))[..., None])[..., rows, columns]

    return _Image(_standard_normal(lengths.like), forward, inverse, rows.shape)


def _standard_normal(like: Tensor) -> Cdf:
    return Cdf(lambda value: value, lambda noise: noise, like)


def _wishart(d: Any) -> _Image:
    """Bartlett's decomposition: a triangle of normals, with the roots of chi-squares on its diagonal."""
    scale, size = d.scale_tril.double(), d.event_shape[0]
    rows, columns = torch.tril_indices(size, size, device=scale.device)
    chi_square, is_diagonal = GAMMA.cdf((d.df.double()[..., None] - rows) / 2, scale=2.0), rows == columns

    def forward(entries: Tensor) -> Tensor:
        triangle = entries.new_zeros(*entries.shape[:-1], size, size)
        triangle[..., rows, columns] = torch.where(is_diagonal, entries.abs().clamp(min=_TINY).sqrt(), entries)
        return ((factor := scale @ triangle) @ factor.mT).to(d.df.dtype)

    def inverse(value: Tensor) -> Tensor:
        entries = torch.linalg.solve_triangular(scale, torch.linalg.cholesky(value.double()), upper=False)[
            ..., rows, columns
        ]
        return torch.where(is_diagonal, entries**2, entries)

    return _Image(either(is_diagonal, chi_square, _standard_normal(scale)), forward, inverse, rows.shape)


def _gaussian(d: Any) -> _Image:
    """Read a Gaussian's precision and mean off the slopes of its log-density, at zero and at each unit vector."""
    size, like, keep_graph = d.event_shape.numel(), d.sample(torch.Size([1])), torch.is_grad_enabled()
    with torch.enable_grad():
        points = pad(torch.eye(size).to(like), (0, 0, 1, 0)).reshape(-1, *[1] * len(d.batch_shape), *d.event_shape)
        points = points.expand(-1, *d.batch_shape, *d.event_shape).requires_grad_()
        total = d.log_prob(points).sum()
        keep_graph = keep_graph and d.log_prob(like).requires_grad
        slopes = torch.autograd.grad(total, points, create_graph=keep_graph)[0].flatten(-len(d.event_shape)).double()
    precision = (slopes[0] - slopes[1:]).movedim(0, -1)
    precision = (precision + precision.mT) / 2
    base = dist.MultivariateNormal(
        torch.linalg.solve(precision, slopes[0][..., None])[..., 0], None, precision, None, False
    )
    return _Image(base, lambda x: x.unflatten(-1, d.event_shape).to(like), lambda x: x.flatten(-len(d.event_shape)))


def _normals(logits: Tensor, loc: Any, scale: Tensor) -> _Image:
    parts = dist.Independent(dist.Normal(loc, scale, validate_args=False), 1)
    return _Image(dist.MixtureSameFamily(dist.Categorical(logits=logits), parts, validate_args=False))


_Walk = Generator[Cdf, Tensor, Any]
"""Yields the distribution of each coordinate in turn, and is sent its value."""


@dataclass
class _Coordinates:
    """The rule of a family that needs a pass for each coordinate. A mixture of numbers has just one, and no axis."""

    walk: Callable[[Any], _Walk]

    def sample_noise(self, distribution: Any, shape: torch.Size) -> Tensor:
        if not distribution.event_shape:
            return cdf_of(distribution).sample_noise(shape)
        like = next(self.walk(distribution)).like.new_empty((), dtype=torch.float64)
        return normal((*shape, *distribution.event_shape), like)

    def from_noise(self, distribution: Any, noise: Tensor) -> Tensor:
        if not distribution.event_shape:
            return cdf_of(distribution).from_noise(noise)
        walk, values = self.walk(distribution), list[Tensor]()
        for entry in noise.expand(np.broadcast_shapes(noise.shape, distribution.event_shape)).unbind(-1):
            values.append((walk.send(values[-1]) if values else next(walk)).from_noise(entry))
        return torch.stack(torch.broadcast_tensors(*values), -1)

    def to_noise(self, distribution: Any, value: Tensor) -> Tensor:
        if not distribution.event_shape:
            return cdf_of(distribution).to_noise(value)
        noise = torch.stack(
            torch.broadcast_tensors(*(cdf.to_noise(x) for cdf, x in self.each(distribution, value))), -1
        )
        noise = noise.double()
        if not hasattr(distribution, "total_count"):
            return noise
        # Counts that do not add up to their total have no noise.
        return noise.masked_fill((value.sum(-1) != distribution.total_count)[..., None], math.nan)

    def intervals(self, distribution: Any, value: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return, for each coordinate, the least and the greatest noise that give it."""
        pairs = self.each(distribution, value) if distribution.event_shape else [(cdf_of(distribution), value)]
        return [cdf.interval(entry) for cdf, entry in pairs]

    def each(self, distribution: Any, value: Tensor) -> list[tuple[Cdf, Tensor]]:
        """Pair each coordinate with its distribution given the earlier ones."""
        walk, entries = self.walk(distribution), value.unbind(-1)
        return list(zip([next(walk), *map(walk.send, entries[:-1])], entries, strict=True))


def _counts(d: Any) -> _Walk:
    """Each count is a share of the trials that are left."""
    is_plain = isinstance(d, dist.Multinomial)
    like = d.logits if is_plain else d.concentration
    weights = logits_of(d._categorical).exp() if is_plain else like.double()
    left, later = weights.new_zeros(d.batch_shape) + d.total_count, _later(weights)
    for own, rest in zip(weights.unbind(-1)[:-1], later.unbind(-1), strict=False):
        logit = own.clamp(min=_TINY).log() - rest.clamp(min=_TINY).log()
        left = left - (yield binomial(left, logit, like) if is_plain else beta_binomial(left, own, rest, like))
    yield cdf_of(_pyro.Delta(left, validate_args=False))._replace(like=like)


def _entry(distribution: Any, dim: int, index: int) -> tuple[Cdf, _Function]:
    """Return the distribution function and the log-density at one position of a batch dimension."""
    cdf, index = cdf_of(distribution), min(index, distribution.batch_shape[dim] - 1)

    def at(function: Any) -> Any:
        return function and (lambda x: function(x.unsqueeze(dim)).select(dim, index))

    entry = Cdf(at(cdf.probit), at(cdf.quantile), cdf.like, at(cdf.below), cdf.is_count)
    return entry, at(distribution.log_prob)


def _mixture(d: Any) -> _Walk:
    """Each coordinate is a mixture too, with weights that the earlier ones have updated."""
    log_weights = logits_of(d.mixture_distribution)
    parts: Any = unwrapped(d.component_distribution)
    is_normal = type(parts) in (dist.MultivariateNormal, _pyro.MultivariateNormal)
    if len(d.event_shape) > 1 or not (is_normal or isinstance(parts, dist.Independent)):
        no_rule(d, f" of {type(parts).__name__} components")
    loc: Any = parts.loc if is_normal else None
    for index in range(d.event_shape[0]):
        if is_normal:
            part = dist.Normal(loc[..., index], parts.scale_tril[..., index, index], validate_args=False)
            value = (yield mixture(log_weights, cdf_of(part)))[..., None]
            log_weights = log_weights + part.log_prob(value)
            loc = loc + parts.scale_tril[..., index] * ((value - part.loc) / part.scale)[..., None]
        else:
            cdf, log_prob = _entry(parts.base_dist, -1, index)
            log_weights = log_weights + log_prob((yield mixture(log_weights, cdf))[..., None])


def _hidden_markov(d: Any) -> _Walk:
    """Each observation is a mixture over the state, with the weights of the forward algorithm."""
    log_weights, steps = d.initial_logits.double(), d.transition_logits
    observations = d.observation_dist.expand(np.broadcast_shapes(d.observation_dist.batch_shape, (1, 1)))
    for index in itertools.count():
        step = steps if steps.dim() < 3 else steps[..., min(index, steps.shape[-3] - 1), :, :]
        log_weights = (log_weights[..., None] + step).logsumexp(-2)
        cdf, log_prob = _entry(observations, -2, index)
        log_weights = log_weights + log_prob((yield mixture(log_weights, cdf))[..., None])


_IMAGES: dict[tuple[type, ...], Callable[[Any], _Image]] = {
    (dist.Dirichlet,): _dirichlet,
    (dist.relaxed_categorical.ExpRelaxedCategorical,): _relaxed_categorical,
    (_pyro.MultivariateStudentT,): _student,
    (dist.LKJCholesky,): _correlations,
    (dist.Wishart,): _wishart,
    (_pyro.GaussianHMM,): _gaussian,
    (_pyro.IndependentHMM,): lambda d: _Image(
        d.base_dist, lambda x: x[..., 0].mT, lambda x: x.mT[..., None], d.event_shape[-1:]
    ),
    (dist.LowRankMultivariateNormal,): lambda d: _Image(
        dist.MultivariateNormal(d.loc, None, None, d.scale_tril, False)
    ),
    (dist.OneHotCategorical, dist.OneHotCategoricalStraightThrough): lambda d: _Image(
        d._categorical, lambda index: one_hot(index, d.event_shape[0]).to(d._param), lambda value: value.argmax(-1)
    ),
    (_pyro.MixtureOfDiagNormals,): lambda d: _normals(d.component_logits, d.locs, d.coord_scale),
    (_pyro.MixtureOfDiagNormalsSharedCovariance,): lambda d: _normals(
        d.component_logits, d.locs, d.coord_scale[..., None, :]
    ),
    (_pyro.GaussianScaleMixture,): lambda d: _normals(
        d.component_logits, 0.0, d.component_scale[:, None] * d.coord_scale
    ),
}
for _families, _image in _IMAGES.items():
    for _family in _families:
        register(_family, _Through(_image))

_WALKS: dict[type, _Coordinates] = {
    dist.Multinomial: _Coordinates(_counts),
    _pyro.DirichletMultinomial: _Coordinates(_counts),
    dist.MixtureSameFamily: _Coordinates(_mixture),
    _pyro.DiscreteHMM: _Coordinates(_hidden_markov),
}
for _family, _rule in _WALKS.items():
    register(_family, _rule)
