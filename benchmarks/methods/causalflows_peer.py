"""The causalflows package, with the paper's network and schedule."""

from causalflows.flows import CausalMAF, CausalNSF
from torch import Tensor, nn

from benchmarks.methods.neural import NeuralFlow, adjacency
from benchmarks.task import Task

__all__ = ["CausalFlows", "fit"]


class CausalFlows(NeuralFlow):
    def log_prob_matrix(self, x: Tensor) -> Tensor:
        return self.network().log_prob(x)

    def counterfactual_matrix(self, x: Tensor, column: int, value: float) -> Tensor:
        return self.network().compute_counterfactual(x, column, value)


def fit(task: Task, spline: bool = False) -> CausalFlows:
    flow_class = CausalNSF if spline else CausalMAF
    network = flow_class(len(task.graph), adjacency=adjacency(task), hidden_features=(32, 32, 32), activation=nn.ELU)
    return CausalFlows(task, network).train(task)
