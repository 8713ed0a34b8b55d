"""Lets other libraries' handlers work on a model's sites. It answers ChiRho's messages, and does not import ChiRho."""

from collections.abc import Sequence
from typing import Any

import torch
from pyro.distributions import Normal, TransformedDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Transform, constraints

from pyro_causalnf.handlers.site import SITE

__all__ = ["InterventionWatcher"]


class InterventionWatcher(Messenger):
    """Notes which sites are set, by `cnf.do`, `poutine.do` or ChiRho's `do`.

    For ChiRho it also gives users' values the dtype of their site, since it stacks the two, and shows it the noise.
    """

    def __init__(self) -> None:
        super().__init__()
        self.targets: set[str] = set()
        self.name = ""
        self.infer: dict[str, Any] = {}

    def _pyro_sample(self, msg: Any) -> None:
        # Outer handlers may replace both.
        self.name, self.infer = msg["name"], msg["infer"]

    def _pyro_post_sample(self, msg: Any) -> None:
        # `poutine.do` renames the site that it sets.
        site = self.infer.get(SITE) or msg["infer"].get(SITE)
        if msg["name"].endswith("__CF") or (site is not None and site.interventions):
            self.targets.add(self.name)

    def _pyro_intervene(self, msg: Any) -> None:
        natural, *actions = msg["args"]
        if any(action is not None for action in actions):
            self.targets.add(msg["name"])
        if isinstance(natural, Tensor):
            msg["args"] = (natural, *(_cast(action, natural) for action in actions))

    def _pyro_observe(self, msg: Any) -> None:
        distribution, *values = msg["args"]
        if hasattr(distribution, "like"):
            values = [_cast(value, distribution.like) if not callable(value) else value for value in values]
            if distribution.has_rsample:
                # ChiRho carries noise from the factual world to the others only for a TransformedDistribution.
                noise = Normal(distribution.like.new_zeros(()), 1.0)
                distribution = TransformedDistribution(noise, [_Equation(distribution)], validate_args=False)
        msg["args"] = (distribution, *values)


class _Equation(Transform):
    """A learnt continuous distribution as a map from standard normal noise to values."""

    domain = constraints.real
    codomain = constraints.real
    bijective = True
    sign = 1

    def __init__(self, distribution: Any) -> None:
        super().__init__()
        self.distribution = distribution

    def _call(self, noise: Tensor) -> Tensor:
        return self.distribution.from_noise(noise)

    def _inverse(self, value: Tensor) -> Tensor:
        return self.distribution.to_noise(value)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return Normal(0.0, 1.0, validate_args=False).log_prob(x) - self.distribution.log_prob(y)

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.broadcast_shapes(shape, self.distribution.batch_shape)

    inverse_shape = forward_shape


def _cast(action: Any, like: Tensor) -> Any:
    if isinstance(action, tuple):
        return tuple(_cast(item, like) for item in action)
    if callable(action):
        return lambda natural: _cast(action(natural), like)
    return None if action is None else torch.as_tensor(action, dtype=like.dtype, device=like.device)
