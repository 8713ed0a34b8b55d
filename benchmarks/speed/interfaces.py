"""The same queries through each interface. Inputs are converted before the clock starts."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import pandas as pd
import pyro
import torch
from pyro import poutine
from pyro.infer import Predictive

import pyro_causalnf as cnf
from benchmarks.methods.neural import NeuralFlow
from benchmarks.methods.own_flows import OwnFlow

if TYPE_CHECKING:
    from benchmarks.methods.dowhy_gcm import DoWhy

__all__ = ["Queries", "causalflows", "dowhy", "handlers", "predictive", "table", "transform"]

Queries = dict[str, Callable[[], object]]
Do = Mapping[str, float]


def table(scm: cnf.FlowSCM, rows: pd.DataFrame, do: Do) -> Queries:
    return {
        "sample": lambda: scm.sample(len(rows)),
        "intervene": lambda: scm.sample(len(rows), do=do),
        "counterfactual": lambda: scm.counterfactual(rows, do=do),
        "log_prob": lambda: scm.log_prob(rows),
        "abduct": lambda: scm.abduct(rows),
    }


def handlers(scm: cnf.FlowSCM, rows: pd.DataFrame, do: Do) -> Queries:
    data = {node: torch.tensor(column.to_numpy()) for node, column in rows.items()}

    def model() -> dict[str, torch.Tensor]:
        with pyro.plate("rows", len(rows)):
            return scm()

    return {
        "sample": model,
        "intervene": cnf.do(model, do),
        "counterfactual": cnf.counterfactual(model, data, do),
        "log_prob": lambda: poutine.trace(poutine.condition(model, data)).get_trace().log_prob_sum(),
        "abduct": cnf.abduct(model, data),
    }


def predictive(scm: cnf.FlowSCM, rows: pd.DataFrame, do: Do) -> Queries:
    return {
        "sample": Predictive(scm, num_samples=len(rows), parallel=True),
        "intervene": Predictive(cnf.do(scm, do), num_samples=len(rows), parallel=True),
    }


def transform(own: OwnFlow, rows: pd.DataFrame, do: Do) -> Queries:
    flow, x, setting = own.network, own.encode(rows), own.encode_do(do)
    return {
        "sample": lambda: flow(torch.randn_like(x)),
        "intervene": lambda: own.intervened(torch.randn_like(x), *setting),
        "counterfactual": lambda: own.counterfactual_matrix(x, *setting),
        "log_prob": lambda: own.log_prob_matrix(x),
        "abduct": lambda: flow.inv(x),
    }


def causalflows(peer: NeuralFlow, rows: pd.DataFrame, do: Do) -> Queries:
    flow, x, setting = peer.network(), peer.encode(rows), peer.encode_do(do)
    return {
        "sample": lambda: flow.sample((len(x),)),
        "intervene": lambda: flow.sample_interventional(*setting, (len(x),)),
        "counterfactual": lambda: flow.compute_counterfactual(x, *setting),
        "log_prob": lambda: flow.log_prob(x),
        "abduct": lambda: flow.transform(x),
    }


def dowhy(peer: "DoWhy", rows: pd.DataFrame, do: Do) -> Queries:
    return {
        "sample": lambda: peer.sample(len(rows)),
        "intervene": lambda: peer.sample(len(rows), do),
        "counterfactual": lambda: peer.counterfactual(rows, do),
    }
