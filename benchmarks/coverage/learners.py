"""The same studies, with the outcome trained by SVI."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn

import pyro_causalnf as cnf
from benchmarks.coverage.designs import Design

__all__ = ["LEARNERS", "LEARNER_DESIGNS", "mechanisms"]

LEARNERS = ("flow", "module")
LEARNER_DESIGNS = ("nonlinear-confounding", "heterogeneous", "binary-outcome", "continuous-treatment")


class Network(nn.Module):
    """What a user might write: one hidden layer, which gives a logit or a normal's mean."""

    def __init__(self, parents: int, is_binary: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(parents, 32), nn.Tanh(), nn.Linear(32, 1))
        self.log_scale = None if is_binary else nn.Parameter(torch.zeros(()))

    def forward(self, parents: dict[str, Tensor]) -> dist.TorchDistribution:
        output = self.layers(torch.stack(list(parents.values()), -1)).squeeze(-1)
        return dist.Bernoulli(logits=output) if self.log_scale is None else dist.Normal(output, self.log_scale.exp())


def mechanisms(learner: str, design: Design, is_binary: bool, seed: int) -> dict[str, object]:
    """Return the argument `mechanisms` of `fit`."""
    if learner == "search":
        return {}
    torch.manual_seed(seed)
    parents = sum(effect == "y" for _, effect in design.graph)
    return {"y": cnf.Flow() if learner == "flow" else Network(parents, is_binary)}
