"""Another noise rule than a family's own, for one site or one mechanism."""

from collections.abc import Sequence
from typing import Any

import torch
from pyro.distributions import Categorical, MaskedDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent

from pyro_causalnf.noise.protocol import Rule, from_noise, sample_noise, to_noise
from pyro_causalnf.noise.rank import ByRank
from pyro_causalnf.noise.wrappers import spread, unwrapped

__all__ = ["ByGumbel", "WithRule", "with_rule"]


class ByGumbel:
    """Gumbel-max among the values of any distribution that can list them."""

    def sample_noise(self, distribution: Distribution, shape: torch.Size) -> Tensor:
        return sample_noise(self.listed(distribution)[0], shape)

    def from_noise(self, distribution: Distribution, noise: Tensor) -> Tensor:
        choice, values = self.listed(distribution)
        return values[from_noise(choice, noise)]

    def to_noise(self, distribution: Distribution, value: Tensor) -> Tensor:
        return to_noise(*self.as_choice(distribution, value))

    def as_choice(self, distribution: Distribution, value: Tensor) -> tuple[Categorical, Tensor]:
        """Return the distribution of a value's position in the list, and that position."""
        (choice, values), event_dim = self.listed(distribution), len(distribution.event_shape)
        matches = (value.unsqueeze(-1 - event_dim) == values)[..., None].flatten(-1 - event_dim).all(-1)
        return choice, matches.byte().argmax(-1)

    def listed(self, distribution: Distribution) -> tuple[Categorical, Tensor]:
        try:
            values = distribution.enumerate_support(expand=False)
        except NotImplementedError:
            raise TypeError(
                f"Gumbel-max needs one finite list of values for all rows, and this {type(distribution).__name__} has "
                "none. Leave the site its default noise."
            ) from None
        choice = Categorical(logits=distribution.log_prob(values).movedim(0, -1), validate_args=False)
        return choice, values.reshape(-1, *distribution.event_shape)


_RULES: dict[str, Rule] = {"rank": ByRank(), "gumbel": ByGumbel()}


class WithRule(MaskedDistribution):
    """A distribution that samples and scores as `base_dist` does, and takes its noise from `rule`."""

    def __init__(self, base_dist: Any, rule: Rule) -> None:
        super().__init__(base_dist, True)
        self.rule = rule

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "WithRule":
        return WithRule(self.base_dist.expand(torch.Size(batch_shape)), self.rule)


def with_rule(distribution: Any, rule: str | Rule) -> Any:
    """Choose a distribution's noise rule. At a sample site, `infer={"noise": rule}` does the same.

    Args:
        distribution: The rule acts on each of its independent entries.
        rule: `"rank"`, `"gumbel"`, or an object with the methods `sample_noise`, `from_noise` and `to_noise`, which
            take the arguments of the functions of those names.

    Returns:
        The same distribution with that rule.

    >>> grades = with_rule(Categorical(torch.ones(3)), "rank")
    >>> from_noise(grades, torch.tensor([-2.0, 0.0, 2.0]))
    tensor([0, 1, 2])
    """
    chosen = _RULES.get(rule) if isinstance(rule, str) else rule
    if not isinstance(chosen, Rule):
        raise ValueError(
            f"A noise rule is 'rank', 'gumbel', or an object with sample_noise, from_noise and to_noise, not {rule!r}."
        )
    if isinstance(distribution, Independent):
        return with_rule(distribution.base_dist, chosen).to_event(distribution.reinterpreted_batch_ndims)
    if isinstance(distribution, MaskedDistribution):
        return with_rule(distribution.base_dist, chosen).mask(distribution._mask)
    return WithRule(distribution, chosen)


sample_noise.register(WithRule, lambda outer, shape: outer.rule.sample_noise(unwrapped(outer), shape))
from_noise.register(WithRule, lambda outer, noise: outer.rule.from_noise(unwrapped(outer), noise))
to_noise.register(WithRule, lambda outer, value: outer.rule.to_noise(unwrapped(outer), spread(outer, value)))
