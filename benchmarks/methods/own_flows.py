"""This package's neural flows, configured and trained as in the paper."""

import networkx as nx
import torch
from torch import Tensor
from torch.nn.functional import elu

from benchmarks.methods.neural import NeuralFlow
from benchmarks.task import Task
from pyro_causalnf.flows import CAREFL, CausalFlow

__all__ = ["OwnFlow", "fit", "fit_carefl"]


class OwnFlow(NeuralFlow):
    def __init__(self, task: Task, flow: CausalFlow) -> None:
        super().__init__(task, flow, columns=flow.nodes)

    def log_prob_matrix(self, x: Tensor) -> Tensor:
        return self.network.distribution().log_prob(x)

    def intervened(self, noise: Tensor, column: int, value: float) -> Tensor:
        return self.network.generate(noise, {column: lambda natural: torch.full_like(natural, value)})

    def counterfactual_matrix(self, x: Tensor, column: int, value: float) -> Tensor:
        return self.intervened(self.network.inv(x), column, value)


# Both networks are among the sizes that the paper searched. Here each node has its own units.
def fit(task: Task, **options: object) -> OwnFlow:
    return OwnFlow(task, CausalFlow(task.graph, hidden=(16, 16, 16), activation=elu, **options)).train(task)


def fit_carefl(task: Task) -> OwnFlow:
    ordering, layers = nx.topological_sort(task.graph), nx.dag_longest_path_length(task.graph)
    return OwnFlow(task, CAREFL(ordering, layers, hidden=(32,), activation=elu)).train(task)
