"""Training all three parts on the bound turns the estimate of p(y | do(x)) into one of p(y | x)."""

from itertools import chain

import matplotlib.pyplot as plt
import pyro
import torch
from pyro.infer import SVI

import pyro_causalnf as cnf
from benchmarks.backdoor.linear_problem import LinearProblem
from benchmarks.backdoor.report import publish_tables, save_figure
from pyro_causalnf.estimators.backdoor import bound_loss

__all__ = ["run", "train_jointly"]


def train_jointly(vba, x, y, steps):
    """Make the mistake on purpose, yielding the number of steps taken every 20."""

    def model(x, y):
        pyro.module("prior", vba.prior)
        pyro.module("decoder", vba.decoder)
        vba.model(x, y)

    x, y = torch.as_tensor(x), torch.as_tensor(y)
    pyro.clear_param_store()
    svi = SVI(model, vba.guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.1 ** (1 / steps)}), bound_loss)
    for step in range(1, steps + 1):
        batch = torch.randint(len(x), (256,))
        svi.step(x[batch], y[batch])
        if step % 20 == 0:
            yield step


def run():
    problem = LinearProblem.draw(5, seed=1)
    (x, y, z), (do, outcome, _) = problem.sample(20_000, seed=0), problem.sample(500, seed=1)
    vba, steps = cnf.VariationalBackdoor().fit(x=x, y=y, z=z), 1000
    pyro.set_rng_seed(0)
    path = {step: float(vba.log_prob(outcome, do).mean()) for step in chain([0], train_jointly(vba, x, y, steps))}
    setting, seeing = problem.log_prob(outcome, do).mean(), problem.observational_log_prob(outcome, do).mean()

    figure, axes = plt.subplots(figsize=(6, 3))
    axes.plot(path.keys(), path.values(), label="The estimate")
    axes.axhline(seeing, color="C3", linestyle="--", label="True log p(y | x)")
    axes.axhline(setting, color="k", linestyle=":", label="True log p(y | do(x))")
    axes.set(xlabel="Steps of joint training after the two-phase fit", ylabel="Mean over test rows, nats")
    axes.legend(loc="center right", frameon=False)
    save_figure(figure, "pitfall")
    names = ["True log p(y given do(x))", "Two-phase fit", "After joint training", "True log p(y given x)"]
    figures = [f"{figure:.2f}" for figure in (setting, path[0], path[steps], seeing)]
    publish_tables(pitfall=[dict(zip(names, figures, strict=True))])
