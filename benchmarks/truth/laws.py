"""The ingredients of random SCMs: noise laws, curves, and monotone maps that wrap a node's noise."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

__all__ = ["CURVES", "NOISES", "WRAPS", "TwoModes", "Wrap"]


@dataclass(frozen=True)
class TwoModes:
    """Two normal modes at -1 and 1, with the methods of a SciPy distribution that the studies use."""

    upper_share: float
    width: float

    def rvs(self, size: int, random_state: np.random.Generator) -> np.ndarray:
        return random_state.normal(np.where(random_state.random(size) < self.upper_share, 1.0, -1.0), self.width)

    def logpdf(self, noise: np.ndarray) -> np.ndarray:
        upper = np.log(self.upper_share) + stats.norm.logpdf(noise, 1.0, self.width)
        return np.logaddexp(upper, np.log1p(-self.upper_share) + stats.norm.logpdf(noise, -1.0, self.width))

    def support(self) -> tuple[float, float]:
        return -np.inf, np.inf


@dataclass(frozen=True)
class Wrap:
    """An increasing function, its inverse, and the log of its slope."""

    forward: Callable[[np.ndarray], np.ndarray]
    inverse: Callable[[np.ndarray], np.ndarray]
    log_slope: Callable[[np.ndarray], np.ndarray]


# Each draws one law of its family, with a spread near one.
NOISES = {
    "normal": lambda rng: stats.norm(),
    "skewed": lambda rng: stats.gumbel_r(-0.5, 0.8) if rng.random() < 0.5 else stats.gumbel_l(0.5, 0.8),
    "one-sided": lambda rng: stats.gamma(shape := rng.uniform(1, 4), -np.sqrt(shape), 1 / np.sqrt(shape)),
    "bounded": lambda rng: stats.beta(*rng.uniform(1, 3, size=2), loc=-2, scale=4),
    "heavy-tailed": lambda rng: stats.t(rng.uniform(2.5, 5), scale=0.7),
    "two-mode": lambda rng: TwoModes(rng.uniform(0.3, 0.7), rng.uniform(0.2, 0.5)),
}

CURVES = {
    "linear": lambda x: x,
    "periodic": lambda x: np.sin(2 * x),
    "saturating": lambda x: np.tanh(1.5 * x),
    "hinge": lambda x: np.logaddexp(0, 4 * x) / 4,
    "bump": lambda x: np.exp(-(x**2)),
    # Quadratic in the bulk and linear beyond, so that a heavy-tailed parent leaves its child a mean.
    "bowl": lambda x: np.hypot(x, 3),
}

WRAPS = {
    "none": Wrap(lambda z: z, lambda x: x, np.zeros_like),
    "exp": Wrap(lambda z: np.exp(z / 2), lambda x: 2 * np.log(x), lambda z: z / 2 - np.log(2)),
    "softplus": Wrap(lambda z: np.logaddexp(0, z), lambda x: x + np.log(-np.expm1(-x)), special.log_expit),
    "sigmoid": Wrap(special.expit, special.logit, lambda z: special.log_expit(z) + special.log_expit(-z)),
    "asinh": Wrap(lambda z: np.arcsinh(2 * z), lambda x: np.sinh(x) / 2, lambda z: -np.log(np.hypot(z, 0.5))),
}
