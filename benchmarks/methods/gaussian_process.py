"""A Gaussian process per arm of a binary treatment `t`, for the outcome `y`: an RBF kernel plus noise."""

import pandas as pd
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

from benchmarks.methods.least_squares import AdditiveSCM
from benchmarks.task import Task

__all__ = ["fit"]


def fit(task: Task) -> AdditiveSCM:
    covariates = [parent for parent in task.graph.predecessors("y") if parent != "t"]
    arms = {
        arm: GaussianProcessRegressor(ConstantKernel() * RBF(5.0) + WhiteKernel(), normalize_y=True).fit(
            rows[covariates], rows["y"]
        )
        for arm, rows in task.train.groupby("t")
    }

    def mean(table: pd.DataFrame) -> pd.Series:
        return sum((table["t"] == arm) * process.predict(table[covariates]) for arm, process in arms.items())

    return AdditiveSCM(task.graph, {"y": mean})
