"""Five-dimensional problems with non-Gaussian confounders and nonlinear outcomes, solved by quadrature."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

__all__ = ["PROBLEMS", "NonlinearProblem"]

DIMENSION = 5
GAINS = np.linspace(0.8, 1.2, DIMENSION)
STANDARD_NORMAL = stats.norm()


@dataclass(frozen=True)
class NonlinearProblem:
    """Per coordinate: z from a mixture of equal shares, x = z + overlap * e, y = mean(x, z) + scale(x, z) * noise.

    Attributes:
        components: The laws that z mixes.
        shared_component: All coordinates of z take the same component, which makes them dependent.
        rotated: Show x and z through fixed rotations, and y through another, so every column depends on all.
        units: What x, y and z are multiplied by.
    """

    components: tuple
    mean: Callable
    scale: Callable = lambda x, z: 0.5
    noise: object = STANDARD_NORMAL
    overlap: float = 1.0
    shared_component: bool = False
    rotated: bool = False
    units: tuple[float, float, float] = (1.0, 1.0, 1.0)

    def sample(self, rows, seed, intervened=False):
        """Draw x, y and z. With `intervened`, x keeps its law but is cut loose from z."""
        rng, shape = np.random.default_rng(seed), (rows, DIMENSION)
        choice = rng.integers(len(self.components), size=(rows, 1) if self.shared_component else shape)
        z = np.choose(choice, [law.rvs(shape, random_state=rng) for law in self.components])
        x = z + self.overlap * rng.standard_normal(shape)
        x = rng.permutation(x) if intervened else x
        y = GAINS * self.mean(x, z) + self.scale(x, z) * self.noise.rvs(shape, random_state=rng)
        return tuple(block @ view for block, view in zip((x, y, z), self._views(), strict=True))

    def log_prob(self, y, do, points=1500):
        """Integrate each coordinate over each component with the midpoint rule."""
        x_view, y_view, _ = self._views()
        x, y = do @ np.linalg.inv(x_view), y @ np.linalg.inv(y_view)
        by_component = []
        for law in self.components:
            edges = np.linspace(*law.ppf([1e-7, 1 - 1e-7]), points + 1)
            z = ((edges[1:] + edges[:-1]) / 2)[:, None, None]
            scale = self.scale(x, z)
            likelihood = self.noise.logpdf((y - GAINS * self.mean(x, z)) / scale) - np.log(scale)
            by_component.append(special.logsumexp(likelihood, 0, b=np.diff(law.cdf(edges))[:, None, None]))
        terms = np.sum(by_component, -1, keepdims=True) if self.shared_component else by_component
        return special.logsumexp(terms, 0, b=1 / len(self.components)).sum(-1) - DIMENSION * np.log(self.units[1])

    def _views(self):
        turns = stats.ortho_group.rvs(DIMENSION, 3, random_state=0) if self.rotated else [np.eye(DIMENSION)] * 3
        return [unit * turn for unit, turn in zip(self.units, turns, strict=True)]


TWO_MODES = (stats.norm(-1.5, 0.5), stats.norm(1.5, 0.5))

PROBLEMS = {
    "two modes, tanh": NonlinearProblem(TWO_MODES, lambda x, z: np.sin(x) + 2 * np.tanh(z), overlap=1.5),
    "uniform, square": NonlinearProblem((stats.uniform(-2, 4),), lambda x, z: x + z**2),
    "skewed, product": NonlinearProblem((stats.gamma(2, -1.4, 0.7),), lambda x, z: x - 2 * z + 0.5 * x * z),
    "Laplace, heteroscedastic": NonlinearProblem(
        (stats.laplace(0, 0.7),), lambda x, z: np.tanh(x) + z + np.sin(2 * z), lambda x, z: 0.3 + special.expit(z + x)
    ),
    "dependent clusters, odd units": NonlinearProblem(
        (stats.norm(-1, 0.6), stats.gumbel_r(0.5, 0.5)),
        lambda x, z: 0.5 * x + np.logaddexp(0, 2 * z),
        shared_component=True,
        units=(1e4, 1e-3, 50.0),
    ),
    "heavy tails": NonlinearProblem((stats.t(6),), lambda x, z: np.abs(x) - 2 * np.arcsinh(z), noise=stats.t(5)),
    "rotated": NonlinearProblem((stats.logistic(0, 0.55),), lambda x, z: x + 2 * np.tanh(z), rotated=True),
}
