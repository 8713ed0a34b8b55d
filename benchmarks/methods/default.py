"""`cnf.fit`, untuned. It never sees the validation rows."""

import pyro_causalnf as cnf
from benchmarks.task import Task

__all__ = ["fit"]


def fit(task: Task) -> cnf.FlowSCM:
    return cnf.fit(task.train, task.graph, seed=task.seed, progress=False)
