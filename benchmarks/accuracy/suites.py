"""The tasks of the synthetic suites, by name and seed."""

import math

import numpy as np

from benchmarks.methods.neural import BATCH
from benchmarks.task import Task
from benchmarks.truth.paper import paper_scm
from benchmarks.truth.random_scms import random_scm, training_rows
from benchmarks.truth.rough_scms import rough_rows, rough_scm

__all__ = ["make_task"]

_PAPER_ROWS, _PAPER_EPOCHS, _PAPER_STEPS = 20_000, 1000, 5000
_QUICK_ROWS, _QUICK_EPOCHS = 500, 5
_GENERATORS = {"random": (random_scm, training_rows), "rough": (rough_scm, rough_rows)}


def make_task(suite: str, name: str, seed: int, quick: bool = False) -> Task:
    """Outside the paper's suite an SCM's name is its generator seed; `seed` draws the rows and starts the fit."""
    if suite == "paper":
        truth, rows = paper_scm(name), _PAPER_ROWS
    else:
        truth, rows = (draw(int(name)) for draw in _GENERATORS[suite])
    epochs = min(_PAPER_EPOCHS, _PAPER_STEPS // math.ceil(rows / BATCH))
    if quick:
        rows, epochs = min(rows, _QUICK_ROWS), _QUICK_EPOCHS
    rng = np.random.default_rng([seed, 0])
    train, validation = truth.draw(rows, rng), truth.draw(rows // 8, rng)
    # The paper scores the last epoch. On small tables that would overfit, so there the networks keep their best.
    return Task(truth.graph, train, seed, name, truth, validation, epochs, keep_best=suite != "paper")
