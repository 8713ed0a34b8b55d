"""The distribution functions of discrete families whose values have an order."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyro.distributions
import torch
from scipy import special
from torch import Tensor
from torch import distributions as dist
from torch.distributions.utils import probs_to_logits
from torch.nn.functional import pad

from pyro_causalnf.noise.gumbel import logits_of
from pyro_causalnf.noise.normal import normal_quantile
from pyro_causalnf.noise.protocol import register
from pyro_causalnf.noise.rank import NEVER, ByRank, Cdf, cdf_of, least_count
from pyro_causalnf.noise.special import differentiable, on_cpu

__all__ = ["beta_binomial", "binomial", "log_odds", "tabulated"]

_TINY = np.finfo(np.float64).tiny
# SciPy's tail masses start to lose digits below this.
_LEAST_MASS = 1e-280
# With both shapes above this, SciPy's incomplete beta function is slow, and a normal approximation has six digits.
_LARGE = 5000
# A BetaBinomial's masses are summed up to this many trials and this many masses in all. Quadrature is quicker beyond.
_MOST_TRIALS, _MOST_MASSES = 4096, 2**23
_GRID = np.linspace(-4.0, 4.0, 48)


class _Counts(NamedTuple):
    """A family on 0, 1, 2 and so on, as NumPy functions whose last arguments are its parameters.

    Attributes:
        moments: The mean, the variance, the third cumulant over the variance, and the greatest count.
        tail: From a count and a flag: the mass at or below it if the flag is set, else the mass above it.
        log_mass: Carries the tails on where they underflow.
    """

    moments: Callable[..., tuple[Any, Any, Any, Any]]
    tail: Callable[..., Any]
    log_mass: Callable[..., Any] | None = None

    def cdf(self, like: Tensor, *parameters: Tensor, room: list[Any]) -> Cdf:
        def through(count_at: Callable[[Any], Any]) -> Callable[[Tensor], Tensor]:
            def probit(point: Any, *arrays: Any) -> Any:
                return self._probit(count_at(point), self.moments(*arrays), *arrays)

            return lambda value: differentiable(probit, value, *parameters, room=lambda: [None, *room])

        def ends(value: Tensor) -> tuple[Tensor, ...]:
            return differentiable(self._ends, value, *parameters, room=lambda: [None, *room]).unbind()

        def quantile(noise: Tensor) -> Tensor:
            return on_cpu(self._quantile, noise, *parameters)

        return Cdf(through(np.floor), quantile, like, through(lambda point: np.ceil(point) - 1), True, ends)

    def _ends(self, count: Any, *parameters: Any, moments: Any = None) -> Any:
        moments = moments or self.moments(*parameters)
        return self._probit(np.add.outer((-1.0, 0.0), count + np.zeros(np.shape(moments[0]))), moments, *parameters)

    def _probit(self, count: Any, moments: tuple[Any, ...], *parameters: Any) -> Any:
        is_low, is_inside = count + 0.5 < moments[0], (count >= 0) & (count < moments[3])
        tail = self.tail(np.where(is_inside, count, np.nan), is_low, *parameters)
        distance = special.ndtri(np.minimum(np.maximum(tail, _TINY), 1 - 2**-53))
        if self.log_mass and (is_far := tail < _LEAST_MASS).any():
            # So far out, the masses fall off as a geometric series does.
            first, second = (self.log_mass(np.where(is_low, count - i, count + 1 + i), *parameters) for i in (0, 1))
            log_tail = first - np.log1p(-np.exp(np.fmax(second - first, -np.inf)))
            distance = np.where(is_far, np.fmax(special.ndtri_exp(log_tail), 2 - NEVER), distance)
        probit = np.where(is_low, distance, -distance)
        return np.where(count < 0, -NEVER, np.where(count >= moments[3], NEVER, probit))

    def _quantile(self, noise: Any, *parameters: Any) -> Any:
        mean, variance, skew, most = moments = self.moments(*parameters)
        # The Cornish-Fisher expansion is usually right to the count.
        guess = np.minimum(np.maximum(np.rint(mean + np.sqrt(variance) * noise + skew * (noise**2 - 1) / 6), 0), most)
        low, high = self._ends(guess, *parameters, moments=moments)
        if (is_found := (low < noise) & (noise <= high)).all():
            return guess
        missed, guess = ~is_found, np.array(guess)
        noise, high, *rest = (np.broadcast_to(x, guess.shape)[missed] for x in (noise, high, *parameters))
        start, moments = guess[missed] + np.where(noise > high, 1, -1), self.moments(*rest)
        guess[missed] = least_count(lambda count: self._probit(count, moments, *rest), noise, start)
        return guess


def _beta_tail(first: Any, second: Any, logit: Any, flip: Any) -> Any:
    """Return a Beta's mass below the point with this logit, or with `flip` its mass above."""
    a, b, logit = np.where(flip, second, first), np.where(flip, first, second), np.where(flip, -logit, logit)
    x, is_large = special.expit(logit), np.minimum(a, b) > _LARGE
    if not is_large.any():
        return special.betainc(a, b, x)
    # The normal approximation of Peizer and Pratt (1968). A logit further than one from the mean has no mass.
    y, n, is_large = special.expit(-logit), a + b - 1, is_large & (abs(logit - np.log(a / b)) < 1)
    gap = (b - 1 / 3) * x - (a - 1 / 3) * y + 0.02 * (x / b - y / a + (x - 0.5) / (a + b))
    bend = 1 + x * _bend(1 - (b - 0.5) / (n * y)) + y * _bend(1 - (a - 0.5) / (n * x))
    mass = special.ndtr(gap * np.sqrt(bend / ((n + 1 / 6) * x * y)))
    return np.where(is_large, mass, special.betainc(a, b, np.where(is_large, np.nan, x)))


def _bend(u: Any) -> Any:
    series = u * (1 / 3 + u * (1 / 6 + u * (1 / 10 + u / 15)))
    return np.where(abs(u) < 0.01, series, (u * (2 - u) + 2 * special.xlog1py(1 - u, -u)) / u**2)


def _poisson_tail(count: Any, is_low: Any, rate: Any) -> Any:
    below = special.gammaincc(np.where(is_low, count + 1, np.nan), rate)
    return np.where(is_low, below, special.gammainc(np.where(is_low, np.nan, count + 1), rate))


def _binomial_moments(trials: Any, logit: Any) -> tuple[Any, ...]:
    chance, rest = special.expit(logit), special.expit(-logit)
    return trials * chance, trials * chance * rest, rest - chance, trials


def _negative_binomial_moments(size: Any, logit: Any) -> tuple[Any, ...]:
    odds = np.exp(logit)
    return size * odds, size * odds * (1 + odds), 1 + 2 * odds, np.where(size > 0, np.inf, 0)


def _log_trials(successes: Any, failures: Any, logit: Any) -> Any:
    return successes * special.log_expit(logit) + failures * special.log_expit(-logit)


def _beta_binomial_moments(trials: Any, first: Any, second: Any) -> tuple[Any, ...]:
    chance, total = first / (first + second), first + second
    return trials * chance, trials * chance * (1 - chance) * (total + trials) / (total + 1), 0.0, trials


def _beta_binomial_tail(count: Any, is_low: Any, trials: Any, first: Any, second: Any) -> Any:
    """The count is at most k if the chance lies below a Beta(k + 1, n - k). Integrate over the narrower of the two."""
    pairs = np.stack(np.broadcast_arrays(count + 1, trials - count, first, second))[..., None]
    swap = 1 / pairs[0] + 1 / pairs[1] > 1 / pairs[2] + 1 / pairs[3]
    a, b, c, d = np.where(swap, pairs[[2, 3, 0, 1]], pairs)
    # The trapezoid rule in the logit, on a grid that widens to reach the exponential tails.
    logits = np.log(a / b) + np.sqrt(1 / a + 1 / b) * np.sinh(_GRID)
    weights = special.softmax(_log_trials(a, b, logits) + np.log(np.cosh(_GRID)), -1)
    return (_beta_tail(c, d, logits, swap == np.asarray(is_low)[..., None]) * weights).sum(-1)


_POISSON = _Counts(
    lambda rate: (rate, rate, 1.0, np.inf),
    _poisson_tail,
    lambda k, rate: special.xlogy(k, rate) - rate - special.gammaln(k + 1),
)
_BINOMIAL = _Counts(
    _binomial_moments,
    lambda k, is_low, n, logit: _beta_tail(k + 1, n - k, logit, is_low),
    lambda k, n, logit: _log_trials(k, n - k, logit) - special.betaln(k + 1, n - k + 1) - np.log1p(n),
)
_NEGATIVE_BINOMIAL = _Counts(
    _negative_binomial_moments,
    lambda k, is_low, size, logit: _beta_tail(k + 1, size, logit, is_low),
    lambda k, size, logit: _log_trials(k, size, logit) - special.betaln(k + 1, size) - np.log(k + size),
)
_BETA_BINOMIAL = _Counts(_beta_binomial_moments, _beta_binomial_tail)


def log_odds(distribution: Any, probs: str = "probs", logits: str = "logits") -> Tensor:
    """Return the log-odds of whichever was given: torch clamps the logits it derives, and derived chances round."""
    chance, logit = vars(distribution).get(probs), vars(distribution).get(logits)
    if chance is None:
        return getattr(distribution, logits).double().clamp(-NEVER, NEVER)
    exact = chance.double()
    exact = exact.clamp(min=_TINY).log() - (1 - exact).clamp(min=_TINY).log()
    if logit is None:
        return exact
    return torch.where(probs_to_logits(chance, is_binary=True) == logit, exact, logit.clamp(-NEVER, NEVER))


def binomial(trials: Tensor, logit: Tensor, like: Tensor) -> Cdf:
    return _BINOMIAL.cdf(like, trials, logit, room=[None, 1.0])


def beta_binomial(trials: Tensor, first: Tensor, second: Tensor, like: Tensor) -> Cdf:
    most = int(trials.max()) if trials.numel() else 0
    trials, first, second = torch.broadcast_tensors(trials.detach(), first, second)
    if most > _MOST_TRIALS or (most > len(_GRID) and most * trials.numel() > _MOST_MASSES):
        return _BETA_BINOMIAL.cdf(like, trials, first, second, room=[None, first, second])
    n, a, b = (parameter.double()[..., None] for parameter in (trials, first, second))
    k = torch.arange(max(most, 0), dtype=torch.float64, device=like.device)
    rest = (n - k).clamp(min=1)
    # Each mass is a simple multiple of the one before.
    steps = (rest * (k + a) / ((k + 1) * (rest - 1 + b))).log().masked_fill(k >= n, -(NEVER**2))
    return tabulated(pad(steps.cumsum(-1), (1, 0)), like)


def tabulated(logits: Tensor, like: Tensor, values: Tensor | None = None) -> Cdf:
    """Return the distribution with these logits on a last axis. The sorted values are by default 0, 1, 2 and so on."""
    masses = logits.double().softmax(-1)
    below, above = masses.cumsum(-1)[..., :-1], masses.flip(-1).cumsum(-1).flip(-1)[..., 1:]
    edges = normal_quantile(below, above).masked_fill(below == 0, -NEVER).masked_fill(above == 0, NEVER)
    return _levels(edges, like, values)


def _levels(edges: Tensor, like: Tensor, values: Tensor | None = None) -> Cdf:
    """`edges` are the noises at which one value gives way to the next, on a last axis."""

    def at(table: Tensor, index: Tensor) -> Tensor:
        rows = np.broadcast_shapes(table.shape[:-1], index.shape)
        return table.expand(*rows, -1).gather(-1, index.expand(rows)[..., None])[..., 0]

    def edge(is_passed: Callable[[Tensor, Tensor], Tensor], value: Tensor) -> Tensor:
        levels = torch.arange(edges.shape[-1] + 1, device=edges.device) if values is None else values.double()
        passed = is_passed(levels, value[..., None]).sum(-1)
        return at(pad(pad(edges, (1, 0), value=-NEVER), (0, 1), value=NEVER), passed)

    def quantile(noise: Tensor) -> Tensor:
        index = (noise[..., None] > edges).sum(-1)
        return (index if values is None else at(values, index)).double()

    is_count = values is None or bool((values.double().frac() == 0).all())
    return Cdf(partial(edge, torch.le), quantile, like, partial(edge, torch.lt), is_count)


def _probit_of_odds(logit: Tensor) -> Tensor:
    def probit(logit: Any) -> Any:
        return np.copysign(special.ndtri_exp(special.log_expit(-abs(logit))), logit)

    return differentiable(probit, logit, room=lambda: [1.0])


def _bernoulli(logit: Tensor, like: Tensor) -> Cdf:
    edge = -_probit_of_odds(logit)

    def ends(value: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(is_one := value > 0, edge, -NEVER), torch.where(is_one, NEVER, edge)

    return _levels(edge[..., None], like)._replace(quantile=lambda noise: (noise > edge).double(), ends=ends)


def _negative_binomial(size: Tensor, logit: Tensor, like: Tensor) -> Cdf:
    return _NEGATIVE_BINOMIAL.cdf(like, size, logit, room=[size, 1.0])


def _given(distribution: Any) -> Tensor:
    return distribution.probs if "probs" in vars(distribution) else distribution.logits


_pyro: Any = pyro.distributions
# Pyro's subclasses are listed too. They only score the same distribution faster, so they need no check on each use.
_FAMILIES: dict[tuple[type, ...], Callable[[Any], Cdf]] = {
    (dist.Bernoulli,): lambda d: _bernoulli(log_odds(d), _given(d)),
    (dist.Poisson, _pyro.Poisson): lambda d: _POISSON.cdf(d.rate, d.rate, room=[d.rate]),
    (dist.Binomial, _pyro.Binomial, _pyro.ExtendedBinomial): lambda d: binomial(d.total_count, log_odds(d), _given(d)),
    (dist.NegativeBinomial,): lambda d: _negative_binomial(d.total_count, log_odds(d), _given(d)),
    (dist.Geometric, _pyro.Geometric): lambda d: _negative_binomial(_given(d).new_ones(()), -log_odds(d), _given(d)),
    (_pyro.GammaPoisson,): lambda d: _negative_binomial(d.concentration, -d.rate.double().log(), d.rate),
    (_pyro.BetaBinomial, _pyro.ExtendedBetaBinomial): lambda d: beta_binomial(
        d.total_count, d.concentration1, d.concentration0, d.concentration1
    ),
    (_pyro.OrderedLogistic,): lambda d: _levels(
        _probit_of_odds(d.cutpoints.double() - d.predictor[..., None]), d.predictor.new_empty((), dtype=torch.long)
    ),
    (dist.Categorical, _pyro.Categorical): lambda d: tabulated(logits_of(d), d.logits.new_empty((), dtype=torch.long)),
}
for _families, _function in _FAMILIES.items():
    for _family in _families:
        cdf_of.register(_family, _function)
register(_pyro.OrderedLogistic, ByRank())
