"""DoWhy's gcm with automatically assigned mechanisms, at its default quality."""

from collections.abc import Callable, Mapping

import networkx as nx
import pandas as pd
from dowhy import gcm

from benchmarks.task import Task

__all__ = ["DoWhy", "fit"]

gcm.config.disable_progress_bars()
# Worker processes would hide their CPU time from the clock.
gcm.config.set_default_n_jobs(1)


def _interventions(do: Mapping[str, float]) -> dict[str, Callable[[float], float]]:
    return {node: lambda _, value=value: value for node, value in do.items()}


class DoWhy:
    def __init__(self, model: gcm.InvertibleStructuralCausalModel) -> None:
        self.model = model

    def counterfactual(self, table: pd.DataFrame, do: Mapping[str, float]) -> pd.DataFrame:
        return gcm.counterfactual_samples(self.model, _interventions(do), observed_data=table)

    def sample(self, rows: int, do: Mapping[str, float] | None = None) -> pd.DataFrame:
        if do:
            return gcm.interventional_samples(self.model, _interventions(do), num_samples_to_draw=rows)
        return gcm.draw_samples(self.model, rows)


def fit(task: Task) -> DoWhy:
    gcm.util.general.set_random_seed(task.seed)
    model = gcm.InvertibleStructuralCausalModel(nx.DiGraph(task.graph))
    gcm.auto.assign_causal_mechanisms(model, task.train)
    gcm.fit(model, task.train)
    return DoWhy(model)
