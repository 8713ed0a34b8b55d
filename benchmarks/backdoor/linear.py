"""The linear-Gaussian sweep over dimension, and the same problem on small tables."""

import time

import matplotlib.pyplot as plt
import numpy as np

import pyro_causalnf as cnf
from benchmarks.backdoor.linear_problem import LinearProblem, least_squares_log_prob
from benchmarks.backdoor.paper_schedule import ROWS
from benchmarks.backdoor.report import mean_error, publish_tables, save_figure

__all__ = ["run", "run_small"]

DIMENSIONS = (1, 2, 5, 10, 15, 25, 50)
STYLES = {"Naive sampling": "o-", "Phase one only": "o-", "Default": "o-", "Least squares": "k:"}


def sweep_point(dimension):
    problem = LinearProblem.draw(dimension, seed=1)
    train = dict(zip("xyz", problem.sample(ROWS, seed=0), strict=True))
    start = time.process_time()
    vba = cnf.VariationalBackdoor().fit(**train)
    seconds = time.process_time() - start
    phase_one = cnf.VariationalBackdoor(*["linear"] * 3, None).fit(**train, simulate=False, refine_steps=0)
    for shifted in (False, True):
        x, y, _ = problem.sample(1000, seed=1, shifted=shifted)
        estimates = [
            vba.bound(y, x, naive=True).log_prob,
            phase_one.log_prob(y, x),
            vba.log_prob(y, x),
            least_squares_log_prob(train.values(), y, x),
        ]
        errors = {name: mean_error(own, problem.log_prob(y, x)) for name, own in zip(STYLES, estimates, strict=True)}
        yield {"Dimension": dimension} | errors | ({} if shifted else {"Fit, CPU s": seconds})


def small_table(dimension, rows):
    errors = []
    for seed in range(1, 6):
        problem = LinearProblem.draw(dimension, seed)
        train, (x, y, _) = problem.sample(rows, seed=0), problem.sample(300, seed=1)
        vba = cnf.VariationalBackdoor(observational=None).fit(**dict(zip("xyz", train, strict=True)))
        estimates = vba.log_prob(y, x), least_squares_log_prob(train, y, x)
        errors.append([mean_error(estimate, problem.log_prob(y, x)) for estimate in estimates])
    ours, theirs = np.transpose(errors)
    summary = {"Default": np.median(ours), "Least squares": np.median(theirs), "Worst ratio": (ours / theirs).max()}
    return {"Dimension": dimension, "Rows": rows} | summary


def run():
    inside, outside = zip(*map(sweep_point, DIMENSIONS), strict=True)
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True)
    for axes, records, title in zip(panels, (inside, outside), ("z ~ N(0, 1)", "z ~ U(-7, 7)"), strict=True):
        for name, style in STYLES.items():
            axes.plot(DIMENSIONS, [record[name] for record in records], style, label=name, markersize=4)
        axes.set(title=f"Test rows with {title}", xlabel="Dimension", yscale="log")
    panels[0].set_ylabel("Mean absolute error, nats")
    panels[1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    save_figure(figure, "sweep")
    publish_tables(inside=inside, outside=outside)


def run_small():
    publish_tables(small=[small_table(*size) for size in [(5, 100), (15, 200), (15, 2000), (50, 500)]])
