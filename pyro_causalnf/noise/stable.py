"""The distribution function of the stable family, by Nolan's (1997) integral. SciPy's takes milliseconds a point."""

from typing import Any

import numpy as np
import torch
from pyro.distributions import Stable, StableWithLogProb
from scipy import special
from torch import Tensor

from pyro_causalnf.noise.rank import Cdf, cdf_of, solve
from pyro_causalnf.noise.special import differentiable

__all__: list[str] = []

# The integral is singular at a stability of one, where the distribution is not.
_HOLE = 1e-4
_BISECTIONS = 40
# Tanh-sinh quadrature on (0, 1), whose nodes crowd at the ends.
_GRID = np.linspace(-3.0, 3.0, 49)
_NODES = special.expit(np.pi * np.sinh(_GRID))
_WEIGHTS = np.cosh(_GRID) * _NODES * (1 - _NODES) / (np.cosh(_GRID) * _NODES * (1 - _NODES)).sum()


def _probit(point: Any, alpha: Any, beta: Any) -> Any:
    alpha = np.where(abs(alpha - 1) < _HOLE, 1 + _HOLE, alpha)
    tilt = beta * np.tan(np.pi * alpha / 2)
    side = np.where(point + tilt < 0, -1.0, 1.0)
    distance, start, alpha = (
        x[..., None] for x in np.broadcast_arrays(abs(point + tilt), np.arctan(side * tilt) / alpha, alpha)
    )
    width = np.pi / 2 + start

    def log_rate(angle: Any) -> Any:
        """`angle` is measured down from pi / 2, where the far tail has its mass."""
        ratio = distance * np.sin(angle) / np.sin(alpha * (width - angle))
        rest = np.cos(alpha * start + (alpha - 1) * (np.pi / 2 - angle)) / np.sin(angle)
        return (alpha * np.log(ratio) + np.log(np.cos(alpha * start))) / (alpha - 1) + np.log(rest)

    # The integrand turns from zero to one, perhaps sharply, where the rate is one.
    turn = np.zeros_like(width)
    for step in range(_BISECTIONS):
        turn = turn + np.where((log_rate(width * special.expit(turn)) > 0) == (alpha > 1), -32.0, 32.0) / 2**step
    turn = width * special.expit(turn)
    angles = np.concatenate([turn * _NODES, turn * (width / turn) ** _NODES], -1)
    weights = np.concatenate([turn * _WEIGHTS, angles[..., len(_NODES) :] * np.log(width / turn) * _WEIGHTS], -1)
    rate = np.exp(log_rate(angles))
    above, below = (
        np.nansum(weights * np.where(flag, np.exp(-rate), -np.expm1(-rate)), -1) for flag in (alpha > 1, alpha < 1)
    )
    below = below + np.maximum(np.pi - width[..., 0], 0)
    probit = special.ndtri(np.maximum(np.minimum(above, below) / np.pi, np.finfo(np.float64).tiny))
    return side * np.where(below < above, probit, -probit)


@cdf_of.register(Stable)
@cdf_of.register(StableWithLogProb)
def _(d: Any) -> Cdf:
    alpha, beta = d.stability.double(), d.skew.double()
    shift = torch.where(alpha == 1, 0, beta * (torch.pi * alpha / 2).tan()) if d.coords == "S" else 0.0

    def standard(point: Tensor) -> Tensor:
        return differentiable(_probit, point, alpha, beta, room=lambda: [point.abs() + 1, 1.0, 1.0])

    def quantile(noise: Tensor) -> Tensor:
        # The tails fall off as a power, so the probit is nearer to a line in the logarithm.
        reach = ((noise.detach() ** 2 / 2 + noise.detach().abs() + 3) / alpha.detach()).clamp(max=700)
        return d.loc + d.scale * (shift + solve(lambda x: standard(x.sinh()), noise, -reach, reach).sinh())

    return Cdf(lambda value: standard((value - d.loc) / d.scale - shift), quantile, d.scale)
