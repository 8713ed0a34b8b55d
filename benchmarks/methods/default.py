"""`cnf.fit`, untuned. It never sees the validation rows."""

import pyro_causalnf as cnf
from benchmarks.task import Task

__all__ = ["fit", "fit_flow"]


def fit(task: Task) -> cnf.FlowSCM:
    return cnf.fit(task.train, task.graph, seed=task.seed, progress=False)


def fit_flow(task: Task) -> cnf.FlowSCM:
    return cnf.fit(task.train, task.graph, mechanisms=cnf.Flow(), seed=task.seed, progress=False)
