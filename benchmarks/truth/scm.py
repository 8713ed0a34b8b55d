"""An SCM as explicit equations over NumPy columns."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import networkx as nx
import numpy as np
import pandas as pd

__all__ = ["Columns", "Equation", "TrueSCM"]

Columns = Mapping[str, np.ndarray] | pd.DataFrame


class Equation(Protocol):
    """One node's structural equation."""

    parents: Sequence[str]

    def draw_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray: ...

    def value(self, columns: Columns, noise: np.ndarray) -> np.ndarray: ...

    def log_prob(self, columns: Columns, value: np.ndarray) -> np.ndarray: ...


class TrueSCM:
    """Equations in causal order, and the nodes that a study intervenes on.

    With `noise = scm.draw_noise(rows, rng)`, the factual rows are `scm.simulate(noise)` and their true
    counterfactuals are `scm.simulate(noise, do)`.
    """

    def __init__(self, equations: Mapping[str, Equation], targets: Sequence[str]) -> None:
        self.equations = equations
        self.targets = tuple(targets)
        self.graph = nx.DiGraph()
        self.graph.add_nodes_from(equations)
        self.graph.add_edges_from((parent, node) for node in equations for parent in equations[node].parents)

    def draw_noise(self, rows: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {node: equation.draw_noise(rows, rng) for node, equation in self.equations.items()}

    def simulate(self, noise: Columns, do: Mapping[str, float] | None = None) -> pd.DataFrame:
        columns: dict[str, np.ndarray] = {}
        for node, equation in self.equations.items():
            is_set = do is not None and node in do
            columns[node] = np.full(len(noise[node]), do[node]) if is_set else equation.value(columns, noise[node])
        return pd.DataFrame(columns)

    def draw(self, rows: int, rng: np.random.Generator) -> pd.DataFrame:
        return self.simulate(self.draw_noise(rows, rng))

    def log_prob(self, table: pd.DataFrame) -> np.ndarray:
        columns = {node: table[node].to_numpy() for node in self.equations}
        return sum(equation.log_prob(columns, columns[node]) for node, equation in self.equations.items())
