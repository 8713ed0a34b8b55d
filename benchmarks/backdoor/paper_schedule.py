"""The paper's linear-Gaussian models and training schedule, in plain torch so that no overhead of ours slows it."""

import math
import time

import torch
from torch import nn
from torch.distributions import Normal

from benchmarks.backdoor.linear_problem import LinearProblem, least_squares_log_prob
from benchmarks.backdoor.report import mean_error, publish_tables

__all__ = ["ROWS", "run"]

ROWS, BATCH, TRAINING_SAMPLES = 500_000, 64, 5


def normal(parameters):
    mean, log_variance = parameters.chunk(2, -1)
    return Normal(mean, (log_variance / 2).exp(), validate_args=False)


class Linear(nn.Module):
    def __init__(self, dimension):
        super().__init__()
        self.mean = nn.Linear(2 * dimension, dimension)
        self.log_scale = nn.Parameter(torch.zeros(dimension))

    def forward(self, first, second):
        return Normal(self.mean(torch.cat([first, second], -1)), self.log_scale.exp(), validate_args=False)


class PaperModel(nn.Module):
    """A small VAE prior, with a linear Gaussian decoder and encoder."""

    def __init__(self, dimension, width=64):
        super().__init__()
        self.infer, self.generate = (
            nn.Sequential(nn.Linear(dimension, width), nn.ReLU(), nn.Linear(width, 2 * dimension)) for _ in range(2)
        )
        self.decoder, self.encoder = Linear(dimension), Linear(dimension)

    def prior_bound(self, z):
        code = normal(self.infer(z))
        divergence = (code.mean**2 + code.variance - 1) / 2 - code.scale.log()
        return (normal(self.generate(code.rsample())).log_prob(z) - divergence).sum(-1)

    def likelihood(self, x, y, z):
        return self.prior_bound(z) + (self.decoder(x, z).log_prob(y) + self.encoder(x, y).log_prob(z)).sum(-1)

    def bound(self, x, y, samples=TRAINING_SAMPLES):
        proposal = self.encoder(x, y)
        z = proposal.rsample((samples,))
        ratio = self.decoder(x.expand_as(z), z).log_prob(y) - proposal.log_prob(z)
        return (self.prior_bound(z) + ratio.sum(-1)).logsumexp(0) - math.log(samples)


def ascend(objective, parameters, data, epochs):
    optimizer = torch.optim.Adam(parameters, lr=1e-3)
    for _ in range(epochs):
        for batch in torch.randperm(ROWS).split(BATCH):
            optimizer.zero_grad()
            (-objective(*(block[batch] for block in data)).mean()).backward()
            optimizer.step()


def score(dimension):
    problem = LinearProblem.draw(dimension, seed=1)
    train, (test_x, test_y, _) = problem.sample(ROWS, seed=0), problem.sample(1000, seed=1)
    x, y, z = (torch.tensor(block).float() for block in train)
    truth = problem.log_prob(test_y, do=test_x)

    def error():
        with torch.no_grad():
            estimate = model.bound(torch.tensor(test_x).float(), torch.tensor(test_y).float(), samples=100)
        return mean_error(estimate, truth)

    torch.manual_seed(0)
    model, start = PaperModel(dimension), time.process_time()
    ascend(model.likelihood, model.parameters(), (x, y, z), epochs=5)
    phase_one = error()
    model.requires_grad_(False).encoder.requires_grad_(True)
    ascend(model.bound, model.encoder.parameters(), (x, y), epochs=2)
    return {
        "Dimension": dimension,
        "CPU s": time.process_time() - start,
        "Phase one": phase_one,
        "Both phases": error(),
        "Least squares": mean_error(least_squares_log_prob(train, test_y, test_x), truth),
    }


def run():
    publish_tables(paper=[score(15), score(50)])
