"""How well each mechanism predicts rows that it was not fitted to."""

import math

import pandas as pd
import torch
from torch import Tensor

from pyro_causalnf.learning.search import Search
from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.observations import Observations, Rows
from pyro_causalnf.scm import StructuralModel

__all__ = ["held_out_fit"]

_FOLDS = 4
# Each fold costs a fit, so folds stop once this many rows are scored.
_ENOUGH_ROWS = 300


def held_out_fit(
    model: StructuralModel, observed: Observations, filled: Observations, cross_validate: bool
) -> pd.DataFrame:
    """Tabulate each node's mean log-density, its gain over a mechanism that ignores the parents, and the rows scored.

    `filled` is `observed` with its missing cells drawn. Only rows that show a node and its parents are scored for it.
    """
    records = {}
    for node in model.nodes:
        mechanism = model.mechanism(node)
        rows, raw = (data.rows(node, mechanism.parents) for data in (filled, observed))
        shown = ~torch.stack([raw.value, *raw.parents.values()]).isnan().any(0)
        if cross_validate and mechanism.learner is not None and len(rows) >= 2 * _FOLDS:
            scored, density, baseline = _cross_validated(model, node, rows)
            density, baseline = density[shown[scored]], baseline[shown[scored]]
        else:
            density = _score(mechanism, rows[shown])
            finite = rows[shown][density.isfinite()]
            baseline = _score(_marginal(mechanism, finite), rows[shown]) if len(finite) else density
        gain = density - baseline
        error = float(gain.std()) / math.sqrt(len(gain)) if len(gain) > 1 else math.nan
        records[node] = float(density.mean()), float(gain.mean()), error, len(gain)
    columns = ["log_density", "gain", "gain_se", "rows"]
    return pd.DataFrame.from_dict(records, orient="index", columns=columns).rename_axis("node")


def _cross_validated(model: StructuralModel, node: str, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Repeat the whole fit without each fold, choice of form included. The rows must be in random order."""
    mechanism = model.mechanism(node)
    domains = {parent: model.mechanism(parent).domain for parent in mechanism.parents}
    positions = torch.arange(len(rows), device=rows.value.device)
    folds = []
    for fold in positions.tensor_split(_FOLDS)[: math.ceil(_FOLDS * _ENOUGH_ROWS / len(rows))]:
        rest = rows[~torch.isin(positions, fold)]
        refitted = mechanism.learner.fit_one(node, mechanism.domain, domains, rest)
        folds.append((fold, _score(refitted, rows[fold]), _score(_marginal(refitted, rest), rows[fold])))
    scored, density, baseline = map(torch.cat, zip(*folds, strict=True))
    return scored, density, baseline


def _marginal(mechanism: Mechanism, rows: Rows) -> Mechanism:
    return Search().fit_one("", mechanism.domain, {}, Rows({}, rows.value)) if mechanism.parents else mechanism


def _score(mechanism: Mechanism, rows: Rows) -> Tensor:
    return mechanism(rows.parents).log_prob(rows.value)
