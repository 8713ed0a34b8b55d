"""Lets ChiRho's handlers work on learnt sites. It only answers their messages, and does not import ChiRho."""

from collections.abc import Sequence
from typing import Any

import torch
from pyro.distributions import Normal, TransformedDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Transform, constraints

from pyro_causalnf.mechanisms.scalar.distribution import ScalarDistribution
from pyro_causalnf.mechanisms.scalar.numeric import Continuous

__all__ = ["ChiRhoAdapter"]


class ChiRhoAdapter(Messenger):
    """Gives users' values the dtype of their site, since ChiRho stacks the two, and shows ChiRho the site's noise."""

    def _pyro_intervene(self, msg: Any) -> None:
        natural, *actions = msg["args"]
        if isinstance(natural, Tensor):
            msg["args"] = (natural, *(_cast(action, natural) for action in actions))

    def _pyro_observe(self, msg: Any) -> None:
        distribution, *values = msg["args"]
        if isinstance(distribution, ScalarDistribution):
            values = [_cast(value, distribution.like) if not callable(value) else value for value in values]
        if isinstance(distribution, Continuous):
            # ChiRho carries noise from the factual world to the others only for a TransformedDistribution.
            distribution = TransformedDistribution(
                Normal(distribution.like.new_zeros(()), 1.0), [_Equation(distribution)], validate_args=False
            )
        msg["args"] = (distribution, *values)


class _Equation(Transform):
    domain = constraints.real
    codomain = constraints.real
    bijective = True
    sign = 1

    def __init__(self, distribution: Continuous) -> None:
        super().__init__()
        self.distribution = distribution

    def _call(self, noise: Tensor) -> Tensor:
        return self.distribution.from_noise(noise)

    def _inverse(self, value: Tensor) -> Tensor:
        return self.distribution.to_noise(value)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self.distribution.normalise(y)[1]

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.broadcast_shapes(shape, self.distribution.batch_shape)

    inverse_shape = forward_shape


def _cast(action: Any, like: Tensor) -> Any:
    if isinstance(action, tuple):
        return tuple(_cast(item, like) for item in action)
    if callable(action):
        return lambda natural: _cast(action(natural), like)
    return None if action is None else torch.as_tensor(action, dtype=like.dtype, device=like.device)
