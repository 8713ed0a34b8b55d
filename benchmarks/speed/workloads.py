"""Nonlinear tables of any size. Every node descends from x0, so setting x0 is the dearest query there is."""

import numpy as np
import pandas as pd

from benchmarks.task import Task
from benchmarks.truth.random_scms import scm_on_graph
from benchmarks.truth.scm import TrueSCM

__all__ = ["DO", "draw", "workload"]

DO = {"x0": 0.5}
_SEED = 1000
_CHUNK = 100_000


def draw(truth: TrueSCM, rows: int, rng: np.random.Generator) -> pd.DataFrame:
    """Fill the table a chunk at a time, so that making it adds nothing to the peak memory."""
    columns = np.empty((len(truth.graph), rows))
    for start in range(0, rows, _CHUNK):
        columns[:, start : start + _CHUNK] = truth.draw(min(_CHUNK, rows - start), rng).to_numpy().T
    return pd.DataFrame(columns.T, columns=list(truth.graph), copy=False)


def workload(nodes: int, rows: int, chain: bool = False, additive: bool = False) -> Task:
    """Each node has one to three earlier nodes as parents, or in a chain the one before it. Networks get one epoch."""
    rng = np.random.default_rng(_SEED)
    parents = {"x0": []}
    for index in range(1, nodes):
        picks = [index - 1] if chain else sorted(rng.permutation(index)[: rng.integers(1, 4)])
        parents[f"x{index}"] = [f"x{pick}" for pick in picks]
    truth = scm_on_graph(parents, rng, additive)
    return Task(truth.graph, draw(truth, rows, rng), truth=truth, validation=truth.draw(100, rng), epochs=1)
