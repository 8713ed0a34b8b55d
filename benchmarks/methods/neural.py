"""What the neural methods share: standardised float32 matrices, and the paper's training schedule."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Self

import networkx as nx
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from benchmarks.task import Task

__all__ = ["BATCH", "NeuralEstimator", "NeuralFlow", "adjacency"]

BATCH = 4000


def adjacency(task: Task) -> Tensor:
    """Entry (i, j) says whether column j is column i or one of its parents."""
    edges = torch.tensor(nx.to_numpy_array(task.graph, nodelist=list(task.train.columns), dtype=bool))
    return edges.T | torch.eye(len(edges), dtype=torch.bool)


class NeuralEstimator(ABC):
    """Gives a network over standardised matrices the same table interface as the other methods."""

    def __init__(self, task: Task, network: nn.Module, columns: Iterable[str] | None = None) -> None:
        self.network = network
        self.columns = list(task.train.columns if columns is None else columns)
        self.mean = task.train[self.columns].mean().to_numpy()
        self.spread = task.train[self.columns].std().to_numpy()

    @abstractmethod
    def loss(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def counterfactual_matrix(self, x: Tensor, column: int, value: float) -> Tensor: ...

    def encode(self, table: pd.DataFrame) -> Tensor:
        return torch.tensor(
            (table[self.columns].to_numpy() - self.mean) / self.spread, dtype=torch.float32
        ).contiguous()

    def encode_do(self, do: Mapping[str, float]) -> tuple[int, float]:
        [(node, value)] = do.items()
        column = self.columns.index(node)
        return column, float((value - self.mean[column]) / self.spread[column])

    def decode(self, x: Tensor) -> pd.DataFrame:
        return pd.DataFrame(x.numpy() * self.spread + self.mean, columns=self.columns)

    @torch.no_grad()
    def counterfactual(self, table: pd.DataFrame, do: Mapping[str, float]) -> pd.DataFrame:
        return self.decode(self.counterfactual_matrix(self.encode(table), *self.encode_do(do)))

    def train(self, task: Task) -> Self:
        """Adam at 1e-3, cut by 5% whenever the validation loss stalls for 60 epochs."""
        train, validation = self.encode(task.train), self.encode(task.validation)
        optimizer = torch.optim.Adam(self.network.parameters(), lr=1e-3)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.95, patience=60)
        best_loss, best_state = math.inf, None
        for _ in range(task.epochs):
            for batch in train[torch.randperm(len(train))].split(BATCH):
                optimizer.zero_grad()
                self.loss(batch).backward()
                optimizer.step()
            with torch.no_grad():
                loss = self.loss(validation).item()
            plateau.step(loss)
            if task.keep_best and loss < best_loss:
                best_loss, best_state = loss, copy.deepcopy(self.network.state_dict())
        if best_state is not None:
            self.network.load_state_dict(best_state)
        return self


class NeuralFlow(NeuralEstimator):
    """A neural estimator with an exact density, trained by maximum likelihood."""

    @abstractmethod
    def log_prob_matrix(self, x: Tensor) -> Tensor: ...

    def loss(self, x: Tensor) -> Tensor:
        return -self.log_prob_matrix(x).mean()

    @torch.no_grad()
    def log_prob(self, table: pd.DataFrame) -> np.ndarray:
        return self.log_prob_matrix(self.encode(table)).numpy() - np.log(self.spread).sum()
