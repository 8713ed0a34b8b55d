"""The time of a counterfactual per world, over that of a plain run, by family: `python -m benchmarks.noise`."""

import time
from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import torch

import pyro_causalnf as cnf

RAMP = torch.tensor([-1.0, 0.0, 1.0])
FAMILIES = {
    "Normal": lambda t: dist.Normal(t, 1.0),
    "Categorical": lambda t: dist.Categorical(logits=t[..., None] * RAMP),
    "Bernoulli": lambda t: dist.Bernoulli(logits=t),
    "Poisson": lambda t: dist.Poisson(5 * t.exp()),
    "Binomial, 50 trials": lambda t: dist.Binomial(50, t.sigmoid()),
    "Binomial, a million trials": lambda t: dist.Binomial(10**6, t.sigmoid()),
    "NegativeBinomial": lambda t: dist.NegativeBinomial(3.0, logits=t),
    "BetaBinomial": lambda t: dist.BetaBinomial(t.exp(), 2.0, 20),
    "Gamma": lambda t: dist.Gamma(2 + t.exp(), 1.0),
    "StudentT": lambda t: dist.StudentT(4.0, t, 1.0),
    "Dirichlet": lambda t: dist.Dirichlet((t[..., None] * RAMP).exp()),
    "Multinomial": lambda t: dist.Multinomial(20, logits=t[..., None] * RAMP),
    "Mixture of normals": lambda t: dist.MixtureSameFamily(
        dist.Categorical(logits=t[..., None] * RAMP), dist.Normal(t[..., None] + 2 * RAMP, 1.0)
    ),
    "Folded normal": lambda t: dist.FoldedDistribution(dist.Normal(t, 1.0)),
    "Stable": lambda t: dist.Stable(1.5, 0.0, 1.0, t),
}


def seconds(function):
    times = []
    while len(times) < 3 or sum(times) < 0.2:
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def ratio(family, rows):
    """Ten sites read one cause, and the intervention moves it in every row."""

    def model():
        with pyro.plate("rows", rows) if rows > 1 else nullcontext():
            t = pyro.sample("t", dist.Normal(0.0, 1.0))
            return {"t": t} | {f"y{site}": pyro.sample(f"y{site}", family(t)) for site in range(10)}

    data = model()
    return seconds(cnf.counterfactual(model, data, {"t": data["t"] + 0.5})) / 2 / seconds(model)


if __name__ == "__main__":
    torch.manual_seed(0)
    print("| Family | One row | 1,000 rows |\n|---|---|---|")
    for name, family in FAMILIES.items():
        print(f"| {name} | {ratio(family, 1):.1f} | {ratio(family, 1000):.1f} |")
