"""Additive-noise SCMs fitted node by node: linear unless a node is given another form."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import networkx as nx
import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from benchmarks.task import Task

__all__ = ["AdditiveSCM", "Form", "fit"]

Mean = Callable[[pd.DataFrame], np.ndarray]


@dataclass(frozen=True)
class Form:
    """A node's mean as a function of the table and some constants, and where the search for those starts."""

    mean: Callable[..., pd.Series]
    start: tuple[float, ...]


class AdditiveSCM:
    def __init__(self, graph: nx.DiGraph, means: Mapping[str, Mean]) -> None:
        self.graph = graph
        self.means = means

    def counterfactual(self, table: pd.DataFrame, do: Mapping[str, float]) -> pd.DataFrame:
        changed = table.assign(**do)
        for node in nx.topological_sort(self.graph):
            if node in self.means and node not in do:
                changed[node] = table[node] + self.means[node](changed) - self.means[node](table)
        return changed


def _linear_mean(train: pd.DataFrame, node: str, parents: list[str]) -> Mean:
    slopes, *_ = np.linalg.lstsq(train[parents] - train[parents].mean(), train[node] - train[node].mean(), rcond=None)
    # The intercept cancels in a counterfactual.
    return lambda table: table[parents].to_numpy() @ slopes


def _fitted_mean(train: pd.DataFrame, node: str, form: Form) -> Mean:
    constants = least_squares(lambda guess: form.mean(train, *guess) - train[node], form.start).x
    return lambda table: form.mean(table, *constants).to_numpy()


def fit(task: Task, forms: Mapping[str, Form] | None = None) -> AdditiveSCM:
    means = {}
    for node in task.graph:
        if forms and node in forms:
            means[node] = _fitted_mean(task.train, node, forms[node])
        elif parents := list(task.graph.predecessors(node)):
            means[node] = _linear_mean(task.train, node, parents)
    return AdditiveSCM(task.graph, means)
