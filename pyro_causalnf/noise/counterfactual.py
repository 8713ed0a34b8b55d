"""The counterfactual rule: abduct a node's noise from what happened, and apply it to the node's new distribution."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from pyro.distributions import Normal
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.noise.choice import WithRule
from pyro_causalnf.noise.deferred import Deferred
from pyro_causalnf.noise.gradients import changed, is_stepped, leaves
from pyro_causalnf.noise.protocol import from_noise, sample_noise, to_noise
from pyro_causalnf.noise.rank import UNDERFLOW
from pyro_causalnf.noise.wrappers import WRAPPERS, innermost
from pyro_causalnf.seeding import seeded

__all__ = ["Factual"]


@dataclass
class Factual:
    """What happened at one node: its distribution and its value. The noise is abducted only if something needs it."""

    name: str
    distribution: Distribution
    value: Tensor

    @cached_property
    def noise(self) -> Tensor:
        """A draw from the noise's posterior. Assign to it to use one that was drawn before."""
        noise = to_noise(self.distribution, self.value)
        # A sum is far quicker than a search, and only infinities of both signs make it NaN without one.
        if not isinstance(self.distribution, Deferred) and math.isnan(noise.detach().sum()) and noise.isnan().any():
            raise ValueError(f"The data for {self.name!r} holds values that its distribution cannot produce.")
        return noise

    def under(self, new: Distribution) -> Tensor:
        """Return the value that the node would have had under a new distribution. Untouched rows keep every digit."""
        return changed(self.name, self.distribution, self.value, new, self._under)

    def _under(self, new: Distribution) -> Tensor:
        old = self.distribution
        if isinstance(new, Deferred) and isinstance(old, Deferred) and new.mechanism is old.mechanism:
            if (unchanged := new.same_parents(old)) is None:
                return self.value
            if not new.mechanism.is_pure:
                self._require_same_noise(new)
            has_noise = "noise" in vars(self)
            value = None if has_noise else new.mechanism.counterfactual_shortcut(self.value, old.parents, new.parents)
            value = from_noise(new.base_dist, self.noise) if value is None else value
            return self._merged(unchanged, new.mechanism.domain.keeping(self.value, value))
        try:
            noise = self.noise
        except TypeError:
            # A site needs no noise rule as long as the intervention does not reach it.
            with suppress(NotImplementedError):
                if self.is_same(new) and not self._has_new_inputs([new.log_prob(self.value)]):
                    return self.value
            raise
        self._require_same_noise(new)
        value = from_noise(new, noise)
        if type(new) is not Normal and self._is_settled(innermost(new), noise):
            return value
        # Equal parents give equal bits, so this finds the rows that nothing reached.
        return self._merged(value == from_noise(old, noise), value)

    def _is_settled(self, new: Any, noise: Tensor) -> bool:
        """Whether no row could need its factual value back. It saves a second search for a quantile."""
        if is_stepped(new):
            return not (noise.abs() > UNDERFLOW - 1).any()
        old = vars(innermost(self.distribution))
        pairs = ((item, old.get(name)) for name, item in vars(new).items() if isinstance(item, Tensor))
        return any(
            isinstance(b, Tensor) and a.shape == b.shape and a.is_floating_point() and (a != b).all() for a, b in pairs
        )

    def is_same(self, new: Distribution) -> bool:
        """Whether a distribution scores as the factual one does, at the factual value and at a draw."""
        points = [self.value]
        try:
            points.append(new.sample())
        except NotImplementedError:
            # One point cannot tell two distributions apart, so their parameters must agree too.
            old = vars(innermost(self.distribution))
            pairs = ((item, old.get(name)) for name, item in vars(innermost(new)).items() if isinstance(item, Tensor))
            if not all(isinstance(b, Tensor) and (a == b).all() for a, b in pairs):
                return False
        return all(torch.eq(new.log_prob(x), self.distribution.log_prob(x)).all() for x in points)

    def _merged(self, unchanged: Tensor, recomputed: Tensor) -> Tensor:
        """The gradient is always the recomputed value's, so that an optimizer can start from the null intervention."""
        factual = self.value.to(recomputed.dtype)
        if recomputed.requires_grad:
            factual = factual.detach() + (recomputed - recomputed.detach())
        return torch.where(unchanged, factual, recomputed)

    def _has_new_inputs(self, inputs: list[Tensor]) -> bool:
        """Whether a gradient could go from these tensors to something that the factual distribution does not read."""
        inputs = [tensor for tensor in inputs if tensor.requires_grad]
        return bool(inputs) and not leaves(inputs) <= leaves([self.distribution.log_prob(self.value)])

    def _require_same_noise(self, new: Distribution) -> None:
        """A model may choose a site's family by its parents, and one family's noise can mean nothing to another."""
        before, after = _families(self.distribution), _families(new)
        if before != after:
            first, second = (seeded(0, self.value.device)(sample_noise)(d, (8,)) for d in (self.distribution, new))
            if first.shape != second.shape or not torch.allclose(first.double(), second.double()):
                raise ValueError(
                    f"{self.name!r} is a {before[0].__name__} in the data and a {after[0].__name__} under the "
                    "intervention, and the two have different noise. Sample the noise at a site of its own, and "
                    f"compute {self.name!r} from it with pyro.deterministic."
                )


def _families(distribution: Any) -> list[type]:
    """List the classes that a distribution is built from, outermost first. Equal lists mean equal noise."""
    distribution = getattr(distribution, "original", distribution)
    inner = getattr(distribution, "base_dist", None)
    is_wrapper = isinstance(distribution, WRAPPERS)
    if isinstance(distribution, WithRule):
        return [type(distribution.rule), *_families(inner)]
    return [type(distribution)] * (not is_wrapper) + ([] if inner is None else _families(inner))
