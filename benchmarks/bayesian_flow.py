"""Coverage of a Bayesian `CausalFlow`'s counterfactual intervals. Run `python -m benchmarks.bayesian_flow`."""

import argparse
from time import process_time

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from pyro.nn import PyroSample
from pyro.nn.module import to_pyro_module_

import pyro_causalnf as cnf

ROWS, LEVEL, STEPS = 200, 0.9, 1500
# The outcome's mean, the hidden layers of the flow that is fitted to it, and the number of data sets.
CASES = {
    "linear": (lambda z, t: 0.8 * t - 0.5 * z, (), 20),
    "curved": (lambda z, t: (1.5 * t).tanh() + 0.4 * z * t, (8,), 10),
}
METHODS = ["AutoNormal", "AutoMultivariateNormal", "NUTS"]


def run(case: str, method: str, seed: int) -> dict[str, float]:
    """Fit one data set, and ask what each row's y would have been with t higher by one."""
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    mean, hidden, _ = CASES[case]
    z, t_noise, y_noise = torch.randn(3, ROWS)
    t = 0.6 * z + 0.8 * t_noise
    rows, truth = torch.stack([z, t, mean(z, t) + 0.5 * y_noise], -1), mean(z, t + 1) + 0.5 * y_noise

    flow = cnf.CausalFlow([("z", "t"), ("z", "y"), ("t", "y")], hidden=hidden, activation=torch.tanh)
    to_pyro_module_(flow)
    for module in flow.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, PyroSample(dist.Normal(torch.zeros_like(weight), 1.0).to_event()))

    def model() -> None:
        with pyro.plate("rows", ROWS):
            pyro.sample("x", flow.distribution(), obs=rows)

    start = process_time()
    if method == "NUTS":
        mcmc = MCMC(
            NUTS(model, max_tree_depth=6, init_strategy=autoguide.init_to_median), 200, 150, disable_progbar=True
        )
        mcmc.run()
        posterior = {"posterior_samples": mcmc.get_samples()}
    else:
        guide = getattr(autoguide, method)(model, init_scale=0.03)
        svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.02, "lrd": 0.1 ** (1 / STEPS)}), Trace_ELBO())
        for _ in range(STEPS):
            svi.step()
        posterior = {"guide": guide, "num_samples": 1000}
    y = cnf.counterfactual(model, {}, {"t": lambda t: t + 1}, **posterior, parallel=True)()["x"][..., 2]
    low, high = y.quantile(torch.tensor([1 - LEVEL, 1 + LEVEL]) / 2, dim=0)
    covered = ((low <= truth) & (truth <= high)).float().mean()
    return {"coverage": covered.item(), "width": (high - low).mean().item(), "seconds": process_time() - start}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES))
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--first-seed", type=int, default=100)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for case in options.cases:
        for method in options.methods:
            runs = pd.DataFrame([run(case, method, options.first_seed + index) for index in range(CASES[case][2])])
            summary = ", ".join(f"{name} {x.mean():.3f} ± {x.sem():.3f}" for name, x in runs.items())
            print(f"{case}, {method}, {len(runs)} data sets: {summary}", flush=True)
