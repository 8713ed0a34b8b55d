"""What the speed study measures, and at which sizes."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.speed import ladders, versus
from pyro_causalnf.paper_scms import PAPER_SCMS

__all__ = ["PARTS", "Measure", "measurements"]

PARTS = [
    "queries",
    "paper",
    "svi",
    "imports",
    "features",
    "threads",
    "rows",
    "depth",
    "additive-nodes",
    "nodes",
    "cuda",
]

Measure = Callable[[], dict[str, float]]


def measurements(quick: bool = False) -> dict[tuple[str, str], Measure]:
    """Map each part and size to its measurement, the dearest last."""

    def sizes(*full: int, least: int) -> tuple[int, ...]:
        return (least,) if quick else full

    def rows(full: int) -> int:
        return 300 if quick else full

    query_rows = [1, 300] if quick else [1, 10_000, 100_000]
    paper_scms = list(PAPER_SCMS)[: 1 if quick else None]
    parts = {
        # The peers take minutes over 100,000 rows of the largest graph.
        "queries": {
            n: partial(versus.queries, n, rows(10_000), query_rows[: 2 if n > 10 else None])
            for n in sizes(3, 10, 30, least=3)
        },
        "paper": {len(paper_scms): partial(versus.paper_counterfactuals, paper_scms, rows(20_000))},
        "svi": {n: partial(versus.svi_step, n) for n in sizes(3, 10, 50, least=3)},
        "imports": {"all": partial(ladders.imports, ["pyro_causalnf", "pyro", "causalflows.flows", "dowhy.gcm"])},
        "features": {n: partial(ladders.features, 5, n) for n in sizes(1_000, 10_000, 100_000, least=300)},
        "threads": {n: partial(ladders.threading, 10, n) for n in sizes(1_000, 10_000, 100_000, least=300)},
        "rows": {n: partial(ladders.fit_and_query, 10, n) for n in sizes(*(10**k for k in range(3, 8)), least=300)},
        "depth": {n: partial(ladders.fit_and_query, n, 200, chain=True) for n in sizes(1_000, least=5)},
        **{
            part: {
                n: partial(ladders.fit_and_query, n, rows(20_000), thread_count=2, additive=part != "nodes")
                for n in sizes(10, 100, 1_000, least=3)
            }
            for part in ["additive-nodes", "nodes"]
        },
        "cuda": {
            n: partial(ladders.cuda, 10, n) for n in sizes(10**4, 2 * 10**6, least=300) if torch.cuda.is_available()
        },
    }
    return {(part, str(size)): measure for part in PARTS for size, measure in parts[part].items()}
