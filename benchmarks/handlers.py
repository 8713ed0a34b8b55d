"""What the handlers cost, in plain runs of the same model per world. Run `python -m benchmarks.handlers`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from time import process_time
from timeit import Timer

import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_causalnf as cnf

SITES, ROWS, REPEATS = (100, 1000), (1, 1000), 9


def chain(sites: int, rows: int) -> dict[str, torch.Tensor]:
    """The cheapest model there is, so that the handlers' share is as large as it gets."""
    values, x = {}, torch.zeros(())
    with pyro.plate("rows", rows) if rows > 1 else nullcontext():
        for step in range(sites):
            x = values[f"x{step}"] = pyro.sample(f"x{step}", dist.Normal(0.9 * x, 1.0))
    return values


def queries(model: Callable[[], dict]) -> dict[str, tuple[Callable[[], object], int]]:
    """Each query, and the number of worlds that it computes."""
    data, change = model(), {"x0": 1.0}
    first_half = dict(list(data.items())[: len(data) // 2])
    return {
        "plain": (model, 1),
        "do": (cnf.do(model, change), 1),
        "exogenous": (cnf.exogenous(model, cnf.abduct(model, data)()), 1),
        "abduct": (cnf.abduct(model, data), 1),
        "counterfactual": (cnf.counterfactual(model, data, change), 2),
        "later half without data": (cnf.counterfactual(model, first_half, change), 2),
    }


def measure(sites: int, rows: int) -> dict[str, float]:
    """Take turns between the queries, so that a busy machine slows all alike."""
    work = queries(partial(chain, sites, rows))
    rounds = [
        {name: Timer(run, timer=process_time).timeit(1) / worlds for name, (run, worlds) in work.items()}
        for _ in range(REPEATS)
    ]
    best = pd.DataFrame(rounds).min()
    return {"plain, µs a site": 1e6 * best["plain"] / sites, **(best.drop("plain") / best["plain"])}


if __name__ == "__main__":
    torch.set_num_threads(1)
    table = {f"{sites} sites, {rows} rows": measure(sites, rows) for rows in ROWS for sites in SITES}
    print(pd.DataFrame(table).to_markdown(floatfmt=".2f"))
