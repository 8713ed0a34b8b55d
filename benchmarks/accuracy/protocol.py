"""The paper's evaluation: fit, intervene at the training quartiles, and compare with the true SCM."""

import time
from itertools import combinations

import numpy as np
import pandas as pd

from benchmarks.task import Estimator, Fit, Task
from pyro_causalnf.seeding import seeded

__all__ = ["TEST_ROWS", "evaluate"]

TEST_ROWS = 2500
# Apart from the streams that draw the training rows.
_TEST_STREAM = 1


def evaluate(fit: Fit, task: Task) -> dict[str, float]:
    """Give the errors, the CPU seconds of the fit, and the CPU microseconds per row of each query."""
    noise = task.truth.draw_noise(TEST_ROWS, np.random.default_rng([task.seed, _TEST_STREAM]))
    test = task.truth.simulate(noise)
    with seeded(task.seed):
        start = time.process_time()
        estimator = fit(task)
        scores = {"fit_seconds": time.process_time() - start}
        scores |= _causal_errors(estimator, task, test, noise)
    if hasattr(estimator, "log_prob"):
        start = time.process_time()
        log_prob = np.asarray(estimator.log_prob(test))
        scores["log_prob_us"] = 1e6 * (time.process_time() - start) / TEST_ROWS
        scores["kl"] = float(np.mean(task.truth.log_prob(test) - log_prob))
    return scores


def _causal_errors(
    estimator: Estimator, task: Task, test: pd.DataFrame, noise: dict[str, np.ndarray]
) -> dict[str, float]:
    row_errors, effect_errors, seconds = [], [], []
    for node in task.truth.targets:
        biases = []
        for value in task.train[node].quantile([0.25, 0.5, 0.75]).round(2):
            start = time.process_time()
            estimate = estimator.counterfactual(test, do={node: value})
            seconds.append(time.process_time() - start)
            error = estimate[test.columns].to_numpy() - task.truth.simulate(noise, {node: value}).to_numpy()
            row_errors.append(np.linalg.norm(error, axis=1).mean())
            biases.append(error.mean(axis=0))
        # Estimated and true effects average over the same test rows, so their difference has no sampling noise.
        effect_errors += [np.linalg.norm(first - second) for first, second in combinations(biases, 2)]
    return {
        "ate": float(np.mean(effect_errors)),
        "counterfactual": float(np.mean(row_errors)),
        "counterfactual_us": 1e6 * float(np.median(seconds)) / TEST_ROWS,
    }
