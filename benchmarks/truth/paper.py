"""The paper's SCMs driven by known noise: each node is torch's quantile function at a uniform draw."""

import numpy as np
import torch

from benchmarks.truth.scm import Columns, TrueSCM
from pyro_causalnf.paper_scms import PAPER_SCMS, PaperSCM

__all__ = ["paper_scm"]


class _QuantileEquation:
    def __init__(self, model: PaperSCM, node: str) -> None:
        self.model = model
        self.node = node
        self.parents = tuple(model.graph.predecessors(node))

    def _distribution(self, columns: Columns) -> torch.distributions.Distribution:
        return self.model.distribution(self.node, {name: torch.tensor(columns[name]) for name in self.parents})

    def draw_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray:
        return rng.random(rows)

    def value(self, columns: Columns, noise: np.ndarray) -> np.ndarray:
        return self._distribution(columns).icdf(torch.tensor(noise)).numpy()

    def log_prob(self, columns: Columns, value: np.ndarray) -> np.ndarray:
        return self._distribution(columns).log_prob(torch.tensor(value)).numpy()


def paper_scm(name: str) -> TrueSCM:
    model = PAPER_SCMS[name]
    return TrueSCM({node: _QuantileEquation(model, node) for node in model.nodes}, model.targets)
