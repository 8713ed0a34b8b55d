"""The backdoor paper's linear-Gaussian problem, its exact answers, and the least-squares yardstick."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

__all__ = ["LinearProblem", "least_squares_log_prob"]


@dataclass(frozen=True)
class LinearProblem:
    """Per coordinate: z ~ N(0, 1), x = c1 z + s1 e, y = c2 x + c3 z + s2 e'."""

    c1: np.ndarray
    c3: np.ndarray
    c2: np.ndarray
    s1: np.ndarray
    s2: np.ndarray

    @classmethod
    def draw(cls, dimension, seed):
        """Draw the constants as the paper does; its table uses seed 1."""
        rng = np.random.RandomState(seed)
        return cls(*(rng.uniform(*span, dimension) for span in [(0, 5), (-10, -5), (0, 3), (0, 1), (0, 3)]))

    def sample(self, rows, seed, shifted=False):
        """Draw x, y and z. `shifted` is the paper's out-of-distribution test, z ~ U(-7, 7)."""
        rng, shape = np.random.default_rng(seed), (rows, len(self.c1))
        z = rng.uniform(-7, 7, shape) if shifted else rng.standard_normal(shape)
        x = self.c1 * z + self.s1 * rng.standard_normal(shape)
        return x, self.c2 * x + self.c3 * z + self.s2 * rng.standard_normal(shape), z

    def log_prob(self, y, do):
        return stats.norm.logpdf(y, self.c2 * do, np.hypot(self.c3, self.s2)).sum(-1)

    def observational_log_prob(self, y, x):
        x_variance = self.c1**2 + self.s1**2
        slope = self.c2 + self.c1 * self.c3 / x_variance
        return stats.norm.logpdf(y, slope * x, np.sqrt(self.c3**2 * self.s1**2 / x_variance + self.s2**2)).sum(-1)


def least_squares_log_prob(train, y, do):
    """Regress y on x and z, fit a Gaussian to z, and integrate z out in closed form."""
    x, outcome, z = train
    design = np.column_stack([np.ones(len(x)), x, z - z.mean(0)])
    weights = np.linalg.solve(design.T @ design, design.T @ outcome)
    intercept, on_x, on_z = np.split(weights, [1, 1 + x.shape[1]])
    noise = np.atleast_2d(np.cov((outcome - design @ weights).T))
    covariance = noise + on_z.T @ np.atleast_2d(np.cov(z.T)) @ on_z
    return stats.multivariate_normal(cov=covariance).logpdf(y - intercept - do @ on_x)
