"""What a method is given, and what it must give back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import networkx as nx
import pandas as pd

from benchmarks.truth.scm import TrueSCM

__all__ = ["Estimator", "Fit", "Task"]


@dataclass(frozen=True)
class Task:
    """Rows to fit, and their graph."""

    graph: nx.DiGraph
    train: pd.DataFrame
    seed: int = 0
    # For scoring. Of the methods, only the floor may read these.
    name: str = ""
    truth: TrueSCM | None = None
    # For the methods trained by Adam.
    validation: pd.DataFrame | None = None
    epochs: int = 1000
    keep_best: bool = False


class Estimator(Protocol):
    """A fitted SCM. One with a density also has `log_prob(table)`, in the data's units."""

    def counterfactual(self, table: pd.DataFrame, do: Mapping[str, float]) -> pd.DataFrame: ...


Fit = Callable[[Task], Estimator]
