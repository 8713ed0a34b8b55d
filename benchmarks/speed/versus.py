"""This package and its peers on the same work, back to back in one process.

Ours always go first: loading causalflows switches off argument checks, which would speed them up.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import Adam
from torch import nn

from benchmarks.accuracy.protocol import TEST_ROWS
from benchmarks.methods import load_method
from benchmarks.methods.neural import BATCH
from benchmarks.methods.own_flows import OwnFlow
from benchmarks.speed import interfaces
from benchmarks.speed.clock import best_seconds
from benchmarks.speed.workloads import DO, draw, workload
from benchmarks.study import threads
from benchmarks.task import Task
from benchmarks.truth.paper import paper_scm
from pyro_causalnf.flows import CausalFlow

__all__ = ["paper_counterfactuals", "queries", "svi_step"]

Interface = Callable[[pd.DataFrame, dict[str, float]], interfaces.Queries]


def _contenders(nodes: int, rows: int) -> Iterator[tuple[str, Interface, Task]]:
    task, additive = workload(nodes, rows), workload(nodes, rows, additive=True)
    scm = load_method("default")(task)
    yield "table", partial(interfaces.table, scm), task
    yield "additive", partial(interfaces.table, load_method("default")(additive)), additive
    yield "handlers", partial(interfaces.handlers, scm), task
    yield "predictive", partial(interfaces.predictive, scm), task
    yield "transform", partial(interfaces.transform, OwnFlow(task, CausalFlow(task.graph))), task
    for name in ["causalflows-maf", "causalflows-nsf"]:
        yield name, partial(interfaces.causalflows, load_method(name)(task)), task
    yield "dowhy", partial(interfaces.dowhy, load_method("dowhy")(task)), task


def queries(nodes: int, training_rows: int, query_rows: Sequence[int]) -> dict[str, float]:
    """CPU seconds of every query through every interface, named `rows/query/contender`."""
    record = {}
    with threads(1):
        for contender, interface, task in _contenders(nodes, training_rows):
            # Again, since loading a peer may have loaded another thread pool.
            with threads(1), torch.no_grad():
                for rows in query_rows:
                    for name, query in interface(draw(task.truth, rows, np.random.default_rng(1)), DO).items():
                        record[f"{rows}/{name}/{contender}"] = best_seconds(query)
    return record


def paper_counterfactuals(names: Sequence[str], training_rows: int) -> dict[str, float]:
    """CPU seconds of one counterfactual query on each of the paper's SCMs, named `scm/contender`."""
    record = {}
    for name in names:
        truth, rng = paper_scm(name), np.random.default_rng(0)
        task, test = Task(truth.graph, truth.draw(training_rows, rng)), truth.draw(TEST_ROWS, rng)
        do = {truth.targets[0]: task.train[truth.targets[0]].median()}
        for contender, fit in {"table": load_method("default"), "dowhy": load_method("dowhy")}.items():
            with threads(1):
                record[f"{name}/{contender}"] = best_seconds(partial(fit(task).counterfactual, test, do=do))
    return record


def _weights(network: nn.Module) -> int:
    return sum(weight.numel() for weight in network.parameters())


def _svi(model: Callable[[], None]) -> SVI:
    return SVI(model, lambda: None, Adam({}), Trace_ELBO())


def svi_step(nodes: int) -> dict[str, float]:
    """CPU seconds of a training step, and the numbers of weights.

    Here the peer goes first, to be counted, so argument checks are off for both.
    """
    task = workload(nodes, BATCH)
    peer = load_method("causalflows-maf")(task)
    optimizer, x = torch.optim.Adam(peer.network.parameters()), peer.encode(task.train)
    flows = (CausalFlow(task.graph, hidden=(width,) * 3) for width in range(2, 64))
    flow = min(flows, key=lambda flow: abs(_weights(flow) - _weights(peer.network)))
    own_x = OwnFlow(task, flow).encode(task.train)

    def peer_step() -> None:
        optimizer.zero_grad()
        peer.loss(x).backward()
        optimizer.step()

    def peer_model() -> None:
        pyro.module("peer", peer.network)
        pyro.factor("x", peer.log_prob_matrix(x).sum())

    def model() -> None:
        pyro.module("flow", flow)
        with pyro.plate("rows", len(own_x)):
            pyro.sample("x", flow.distribution(), obs=own_x)

    steps = {"flow": _svi(model).step, "peer_svi": _svi(peer_model).step, "peer_plain": peer_step}
    with threads(1):
        seconds = {name: best_seconds(step) for name, step in steps.items()}
    return seconds | {"flow_weights": _weights(flow), "peer_weights": _weights(peer.network)}
