"""A compact VACA: a variational autoencoder whose encoder and decoder pass messages along the causal graph.

It keeps the design of Sánchez-Martín, Rateike and Valera (2022): a latent vector per node, one round of messages
in the encoder, a round per edge of the longest path in the decoder, and interventions that cut edges. It is
neither their code nor tuned as theirs was.
"""

import math

import networkx as nx
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import elu

from benchmarks.methods.neural import NeuralEstimator, adjacency
from benchmarks.task import Task

__all__ = ["fit"]

_LATENT, _WIDTH = 4, 16
_OUTPUT_NOISE = 0.05
_PARTICLES = 50


class _NodeLinear(nn.Module):
    """A linear layer per node, on tensors of shape (nodes, rows, features)."""

    def __init__(self, nodes: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(nodes, inputs, outputs) / math.sqrt(2 * inputs))
        self.bias = nn.Parameter(torch.zeros(nodes, 1, outputs))

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, hidden, self.weight)


class _GraphNetwork(nn.Module):
    """In each round a node adds its parents' messages to its own state."""

    def __init__(self, nodes: int, inputs: int, outputs: int, rounds: int) -> None:
        super().__init__()
        widths = [inputs, *[_WIDTH] * (rounds - 1)]
        self.keep = nn.ModuleList(_NodeLinear(nodes, width, _WIDTH) for width in widths)
        self.send = nn.ModuleList(_NodeLinear(nodes, width, _WIDTH) for width in widths)
        self.read = _NodeLinear(nodes, _WIDTH, outputs)

    def forward(self, hidden: Tensor, edges: Tensor) -> Tensor:
        for keep, send in zip(self.keep, self.send, strict=True):
            hidden = elu(keep(hidden) + torch.tensordot(edges, send(hidden), dims=1))
        return self.read(hidden)


class _Vaca(NeuralEstimator):
    def __init__(self, task: Task) -> None:
        nodes = len(task.graph)
        self.encoder = _GraphNetwork(nodes, 1, 2 * _LATENT, rounds=1)
        self.decoder = _GraphNetwork(nodes, _LATENT, 1, rounds=nx.dag_longest_path_length(task.graph))
        self.edges = adjacency(task).float().fill_diagonal_(0)
        self.prior = Normal(0.0, 1.0)
        super().__init__(task, nn.ModuleList([self.encoder, self.decoder]))

    def _posterior(self, x: Tensor, edges: Tensor) -> Normal:
        mean, log_spread = self.encoder(x.T.unsqueeze(-1), edges).chunk(2, dim=-1)
        return Normal(mean, log_spread.exp(), validate_args=False)

    def _decode(self, latent: Tensor, edges: Tensor) -> Tensor:
        return self.decoder(latent, edges).squeeze(-1).T

    def _log_likelihood(self, x: Tensor, latent: Tensor) -> Tensor:
        return Normal(self._decode(latent, self.edges), _OUTPUT_NOISE).log_prob(x).sum(dim=1)

    def loss(self, x: Tensor) -> Tensor:
        posterior = self._posterior(x, self.edges)
        divergence = kl_divergence(posterior, self.prior).sum(dim=(0, 2))
        return (divergence - self._log_likelihood(x, posterior.rsample())).mean()

    def counterfactual_matrix(self, x: Tensor, column: int, value: float) -> Tensor:
        target = torch.tensor(column)
        cut = self.edges.index_fill(0, target, 0.0)
        latent = self._posterior(x, self.edges).mean
        latent[column] = self._posterior(x.index_fill(1, target, value), cut).mean[column]
        return self._decode(latent, cut)

    @torch.no_grad()
    def log_prob(self, table: pd.DataFrame) -> np.ndarray:
        """An importance-weighted lower bound, so the KL made from it is an upper bound."""
        x = self.encode(table)
        posterior = self._posterior(x, self.edges)
        log_weights = [
            self._log_likelihood(x, latent) + (self.prior.log_prob(latent) - posterior.log_prob(latent)).sum(dim=(0, 2))
            for latent in posterior.sample((_PARTICLES,))
        ]
        return torch.stack(log_weights).logsumexp(dim=0).numpy() - math.log(_PARTICLES) - np.log(self.spread).sum()


def fit(task: Task) -> NeuralEstimator:
    return _Vaca(task).train(task)
