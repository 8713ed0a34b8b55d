"""The mechanism of a number that has a mass on one value, such as earnings of exactly zero."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.special import log_ndtr, ndtri

from pyro_causalnf.mechanisms.base import Values
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.scalar.cumulative import Cumulative
from pyro_causalnf.mechanisms.scalar.distribution import MonotoneDistribution, converted
from pyro_causalnf.mechanisms.scalar.regression import Regression, Response, SearchedMechanism
from pyro_causalnf.noise.normal import normal_cdf, normal_quantile
from pyro_causalnf.saving import saved_as

__all__ = ["Inflated", "WithAtom"]


class WithAtom(MonotoneDistribution):
    """The domain's first atom, or else a draw from `rest`; `logits[..., 1]` is the atom's log-probability.

    One noise decides both, through the mixture's quantile function, so rows keep their rank.
    """

    def __init__(self, logits: Tensor, rest: MonotoneDistribution, domain: Domain) -> None:
        super().__init__(domain, rest.batch_shape, logits)
        self.log_rest, self.log_atom = logits.unbind(-1)
        self.rest = rest
        self.atom = domain.atoms[0]

    @property
    def support(self) -> constraints.Constraint:
        family = constraints.integer_interval if self.domain.kind == "integer" else _Mixed
        return family(self.domain.lower, self.domain.upper)

    @property
    def mean(self) -> Tensor:
        return self.cast(self.log_atom.exp() * self.atom + self.log_rest.exp() * self.rest.mean)

    def from_noise(self, noise: Tensor) -> Tensor:
        noise = self.cast(noise)
        low, high = self.noise_interval(converted(self.like, self.atom))
        side = 1 - 2 * (noise > high).to(noise.dtype)
        limits = torch.finfo(noise.dtype)
        tail = (log_ndtr(side * noise) - self.log_rest).exp().clamp(limits.tiny, 1 - limits.eps)
        return torch.where((noise >= low) & (noise <= high), self.atom, self.rest.from_noise(side * ndtri(tail)))

    def noise_interval(self, value: Tensor) -> tuple[Tensor, Tensor]:
        value = self.cast(value)
        low, high = self.rest.noise_interval(value)
        # The rest has no mass at a bound of its own or beyond it, unless a later atom lies there.
        if len(self.domain.atoms) == 1:
            edge = 0.5 if self.domain.kind == "integer" else 0.0
            for outside, noise in (
                (value + edge <= self.rest.domain.lower, -math.inf),
                (value - edge >= self.rest.domain.upper, math.inf),
            ):
                low, high = low.masked_fill(outside, noise), high.masked_fill(outside, noise)
        return self._mixed(low, value > self.atom), self._mixed(high, value >= self.atom)

    def log_prob(self, value: Tensor) -> Tensor:
        at_atom = self.cast(value) == self.atom
        log_rest = self.log_rest + self.rest.log_prob(value)
        log_atom = torch.logaddexp(self.log_atom, log_rest) if self.domain.kind == "integer" else self.log_atom
        return torch.where(at_atom, log_atom, log_rest)

    def _mixed(self, noise: Tensor, past_atom: Tensor) -> Tensor:
        """Convert the rest's noise to the mixture's."""
        atom, rest = self.log_atom.exp(), self.log_rest.exp()
        below = normal_cdf(noise) * rest + atom * past_atom
        above = normal_cdf(-noise) * rest + atom * ~past_atom
        return normal_quantile(below, above)


@saved_as("Inflated")
class Inflated(SearchedMechanism):
    """The binary `gate` says whether the value is the domain's first atom; otherwise `rest` gives it."""

    def __init__(self, domain: Domain, gate: Cumulative, rest: SearchedMechanism) -> None:
        super().__init__(rest.parents, domain)
        self.gate = gate
        self.rest = rest

    def forward(self, values: Mapping[str, Tensor]) -> WithAtom:
        return WithAtom(self.gate(values).logits, self.rest(values), self.domain)

    def regressions(self) -> Iterator[Regression]:
        atom = self.domain.atoms[0]

        def off_atom(response: Response, parents: Values, value: Tensor) -> Tensor:
            return response(parents, value).masked_fill(value == atom, math.nan)

        yield self.gate, lambda parents, value: (value == atom).to(value.dtype)
        for regression, response in self.rest.regressions():
            yield regression, partial(off_atom, response)

    def describe(self) -> str:
        return f"mass at {self.domain.atoms[0]:g} ({self.gate.describe()}), else {self.rest.describe()}"


class _Mixed(constraints.interval):
    """An interval that gradient-based inference must not take for continuous."""

    is_discrete = True
