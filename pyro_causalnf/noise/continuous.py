"""The distribution functions of continuous families."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyro.distributions
import torch
from scipy import special
from torch import Tensor
from torch import distributions as dist
from torch.special import log_ndtr

from pyro_causalnf.noise.counts import log_odds
from pyro_causalnf.noise.rank import Cdf, cdf_of, probit_of, solve
from pyro_causalnf.noise.special import differentiable

__all__ = ["BETA_PRIME", "GAMMA"]

_TINY = np.finfo(np.float64).tiny
# The complement of a number up to this loses at most four digits.
_NEAR_ONE = 1 - 1e-4


class _Family(NamedTuple):
    """A family's two tail masses and their inverses. Each takes a point or a mass, then the shape parameters.

    Working from the nearer tail keeps all digits out to masses of 1e-300.
    """

    below: Callable[..., Any]
    above: Callable[..., Any]
    from_below: Callable[..., Any]
    from_above: Callable[..., Any]
    lower: float = -np.inf
    upper: float = np.inf

    def cdf(self, *shapes: Tensor, loc: Any = 0.0, scale: Any = 1.0) -> Cdf:
        like = scale if isinstance(scale, Tensor) else shapes[0]

        def sizes() -> list[Tensor]:
            return [torch.where(shape == 0, 1, shape.abs()) for shape in shapes]

        def probit(value: Tensor) -> Tensor:
            point = (value - loc) / scale

            def room() -> list[Tensor]:
                return [(point.abs() + 1).minimum(point - self.lower).minimum(self.upper - point), *sizes()]

            return differentiable(self._probit, point, *shapes, room=room)

        def quantile(noise: Tensor) -> Tensor:
            value = differentiable(self._point, noise, *shapes, room=lambda: [1.0, *sizes()]) * scale
            if self.lower == 0:
                # Rounding must not put a value on a bound.
                limits = torch.finfo(like.dtype)
                value = value.clamp(limits.tiny, 1 - limits.eps / 2 if self is _BETA else None)
            return value + loc

        return Cdf(probit, quantile, like)

    def _probit(self, point: Any, *shapes: Any) -> Any:
        point = np.minimum(np.maximum(point, self.lower), self.upper)
        below = self.below(point, *shapes)
        above = np.where(is_near := below > _NEAR_ONE, self.above(np.where(is_near, point, np.nan), *shapes), 1 - below)
        distance = special.ndtri(np.maximum(np.minimum(below, above), _TINY))
        return np.where(below < above, distance, -distance)

    def _point(self, noise: Any, *shapes: Any) -> Any:
        tail, is_low = np.maximum(special.ndtr(-abs(noise)), _TINY), noise < 0
        below = self.from_below(np.where(is_low, tail, np.nan), *shapes)
        return np.where(is_low, below, self.from_above(np.where(is_low, np.nan, tail), *shapes))


def _point_last(*functions: Callable[..., Any]) -> list[Any]:
    return [lambda point, *shapes, function=function: function(*shapes, point) for function in functions]


def _symmetric(below: Callable[..., Any], from_below: Callable[..., Any]) -> _Family:
    return _Family(below, lambda x, *shapes: below(-x, *shapes), from_below, lambda *given: -from_below(*given))


def _gamma_from_above(mass: Any, shape: Any) -> Any:
    # SciPy's inverse from above takes seven times as long, so it serves only the far tail.
    is_far = 1 - mass > _NEAR_ONE
    far = special.gammainccinv(shape, np.where(is_far, mass, np.nan))
    return np.where(is_far, far, special.gammaincinv(shape, 1 - mass))


def _student_from_below(mass: Any, df: Any) -> Any:
    return -np.sqrt(df * _odds_from_above(2 * mass, 0.5, df / 2))


def _odds_from_below(mass: Any, first: Any, second: Any) -> Any:
    """Odds keep their digits near a chance of one, but there they need a second inverse."""
    point = _beta_from_below(mass, first, second)
    rest = _beta_from_above(np.where(is_near := point > _NEAR_ONE, mass, np.nan), second, first)
    return point / np.where(is_near, rest, 1 - point)


def _odds_from_above(mass: Any, first: Any, second: Any) -> Any:
    return 1 / _odds_from_below(mass, second, first)


def _beta_from_below(mass: Any, first: Any, second: Any) -> Any:
    # SciPy gives up on some tiny masses, where the leading power of the point is exact.
    point = special.betaincinv(first, second, mass)
    return np.where(point == point, point, np.exp((np.log(mass * first) + special.betaln(first, second)) / first))


def _beta_from_above(mass: Any, first: Any, second: Any) -> Any:
    return np.fmin(special.betainccinv(first, second, mass), np.where(np.isnan(mass + first + second), np.nan, 1))


def _odds_below(odds: Any, first: Any, second: Any) -> Any:
    """The mass of a Beta below these odds, which unlike a chance keep their digits near one."""
    is_near = (point := 1 / (1 + 1 / odds)) > _NEAR_ONE
    upper = special.betaincc(second, first, np.where(is_near, 1 / (1 + odds), np.nan))
    return np.where(is_near, upper, special.betainc(first, second, point))


def _tilted_below(point: Any, slope: Any) -> Any:
    """The density on (0, 1) is proportional to exp(slope * point)."""
    mass = point * special.exprel(-abs(slope) * point) / special.exprel(-abs(slope))
    return mass * np.exp(np.maximum(slope, 0) * (point - 1))


def _tilted_from_below(mass: Any, slope: Any) -> Any:
    steep = 1 + np.logaddexp(np.log(mass), np.log1p(-mass) - slope) / slope
    return np.where(slope == 0, mass, np.where(slope > 700, steep, np.log1p(mass * np.expm1(slope)) / slope))


def _laplace_below(point: Any, skew: Any) -> Any:
    return np.where(point < 0, skew**2 * np.exp(point / skew), skew**2 - np.expm1(-point * skew)) / (1 + skew**2)


def _laplace_from_below(mass: Any, skew: Any) -> Any:
    left = skew * np.log(mass * (1 + skew**-2))
    return np.where(left < 0, left, -np.log1p(skew**2 - mass * (1 + skew**2)) / skew)


def _pareto_log_above(point: Any, shape: Any) -> Any:
    return np.where(shape == 0, -point, -np.log1p(np.maximum(shape * point, -1)) / shape)


GAMMA = _Family(*_point_last(special.gammainc, special.gammaincc, special.gammaincinv), _gamma_from_above, 0.0)  # type: ignore[call-arg]
_BETA = _Family(*_point_last(special.betainc, special.betaincc), _beta_from_below, _beta_from_above, 0.0, 1.0)  # type: ignore[call-arg]
_STUDENT = _symmetric(lambda x, df: special.stdtr(df, x), _student_from_below)
_SECANT = _symmetric(lambda x: np.arctan(np.exp(x)) * 2 / np.pi, lambda mass: np.log(np.tan(mass * np.pi / 2)))
BETA_PRIME = _Family(
    _odds_below,
    lambda odds, a, b: _odds_below(1 / odds, b, a),
    _odds_from_below,
    _odds_from_above,
    0.0,
)
_TILTED = _Family(
    _tilted_below,
    lambda x, slope: _tilted_below(1 - x, -slope),
    _tilted_from_below,
    lambda mass, slope: 1 - _tilted_from_below(mass, -slope),
    0.0,
    1.0,
)
_PARETO = _Family(
    lambda x, shape: -np.expm1(_pareto_log_above(x, shape)),
    lambda x, shape: np.exp(_pareto_log_above(x, shape)),
    lambda mass, shape: -special.boxcox1p(-mass, -shape),
    lambda mass, shape: -special.boxcox(mass, -shape),
    0.0,
)
_SKEW_LOGISTIC = _Family(
    lambda x, power: np.exp(power * special.log_expit(x)),
    lambda x, power: -np.expm1(power * special.log_expit(x)),
    lambda mass, power: np.log(mass) / power - np.log(-np.expm1(np.log(mass) / power)),
    lambda mass, power: np.log1p(-mass) / power - np.log(-np.expm1(np.log1p(-mass) / power)),
)
_LOGISTIC = _symmetric(special.expit, special.logit)
_CAUCHY = _symmetric(lambda x: np.arctan2(1, -x) / np.pi, lambda mass: -1 / np.tan(np.pi * mass))
_UNIFORM = _Family(lambda x: x, lambda x: 1 - x, lambda mass: mass, lambda mass: 1 - mass, 0.0, 1.0)
_LAPLACE = _Family(
    _laplace_below,
    lambda x, skew: _laplace_below(-x, 1 / skew),
    _laplace_from_below,
    lambda mass, skew: -_laplace_from_below(mass, 1 / skew),
)
_GUMBEL = _Family(
    lambda x: np.exp(-np.exp(-x)),
    lambda x: -np.expm1(-np.exp(-x)),
    lambda mass: -np.log(-np.log(mass)),
    lambda mass: -np.log(-np.log1p(-mass)),
)
_ERF = _Family(special.erf, special.erfc, special.erfinv, special.erfcinv, 0.0)
_HALF_CAUCHY = _Family(
    lambda x: np.arctan(x) * 2 / np.pi,
    lambda x: np.arctan2(1, x) * 2 / np.pi,
    lambda mass: np.tan(mass * np.pi / 2),
    lambda mass: 1 / np.tan(mass * np.pi / 2),
    0.0,
)


def _normal(d: Any) -> Cdf:
    return Cdf(lambda value: (value - d.loc) / d.scale, lambda noise: d.loc + d.scale * noise, d.scale)


def _normal_laplace(d: Any) -> Cdf:
    """A normal plus an asymmetric Laplace."""
    left, right, soft = (scale.double() for scale in (d.left_scale, d.right_scale, d.soft_scale))

    def log_below(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
        # The exponential on the left adds to the normal's mass, and the one on the right takes from it.
        gain = left.log() + x / left + (soft / left) ** 2 / 2 + log_ndtr(-x / soft - soft / left)
        loss = right.log() - x / right + (soft / right) ** 2 / 2 + log_ndtr(x / soft - soft / right)
        most = torch.logaddexp(log_ndtr(x / soft) + (left + right).log(), gain)
        return most + (-(loss - most).exp()).log1p() - (left + right).log()

    def probit(value: Tensor) -> Tensor:
        return probit_of(log_below(value - d.loc, left, right), log_below(d.loc - value, right, left))

    def quantile(noise: Tensor) -> Tensor:
        low, high = (soft * (noise + side) + side * scale * (noise**2 + 2) for side, scale in ((-1, left), (1, right)))
        return solve(probit, noise, d.loc + low, d.loc + high)

    return Cdf(probit, quantile, d.scale)


def _shifted(family: _Family, *shapes: str) -> Callable[[Any], Cdf]:
    return lambda d: family.cdf(*(getattr(d, name) for name in shapes), loc=getattr(d, "loc", 0.0), scale=d.scale)


_pyro: Any = pyro.distributions
_FAMILIES: dict[Any, Callable[[Any], Cdf]] = {
    dist.Normal: _normal,
    dist.Laplace: lambda d: _LAPLACE.cdf(torch.ones_like(d.scale), loc=d.loc, scale=d.scale),
    dist.Cauchy: _shifted(_CAUCHY),
    dist.Gumbel: _shifted(_GUMBEL),
    dist.HalfNormal: lambda d: _ERF.cdf(scale=d.scale * 2**0.5),
    dist.HalfCauchy: _shifted(_HALF_CAUCHY),
    dist.StudentT: _shifted(_STUDENT, "df"),
    _pyro.Logistic: _shifted(_LOGISTIC),
    _pyro.SoftLaplace: _shifted(_SECANT),
    _pyro.SkewLogistic: _shifted(_SKEW_LOGISTIC, "asymmetry"),
    _pyro.SoftAsymmetricLaplace: _normal_laplace,
    # The later of torch's versions have it.
    getattr(dist, "GeneralizedPareto", None): _shifted(_PARETO, "concentration"),
    _pyro.AsymmetricLaplace: _shifted(_LAPLACE, "asymmetry"),
    dist.Uniform: lambda d: _UNIFORM.cdf(loc=d.low, scale=d.high - d.low),
    dist.Exponential: lambda d: GAMMA.cdf(torch.ones_like(d.rate), scale=1 / d.rate),
    dist.Gamma: lambda d: GAMMA.cdf(d.concentration, scale=1 / d.rate),
    dist.Beta: lambda d: _BETA.cdf(d.concentration1, d.concentration0),
    dist.FisherSnedecor: lambda d: BETA_PRIME.cdf(d.df1 / 2, d.df2 / 2, scale=d.df2 / d.df1),
    dist.ContinuousBernoulli: lambda d: _TILTED.cdf(log_odds(d))._replace(like=d.probs),
    dist.relaxed_bernoulli.LogitRelaxedBernoulli: lambda d: _LOGISTIC.cdf(
        loc=d.logits / d.temperature, scale=torch.ones_like(d.logits) / d.temperature
    ),
}
for _family, _function in _FAMILIES.items():
    if _family is not None:
        cdf_of.register(_family, _function)
