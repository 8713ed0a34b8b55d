"""Counterfactual fairness: audit a classifier, and derive features that a sensitive node does not cause."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from pyro_causalnf.errors import listing, unknown
from pyro_causalnf.inference import complete
from pyro_causalnf.mechanisms.ranked import expected_noise
from pyro_causalnf.noise import to_noise
from pyro_causalnf.observations import Observations, chunks
from pyro_causalnf.seeding import new_seed, seeded
from pyro_causalnf.tables import Table, TableModel, queries
from pyro_causalnf.tables.columns import Column
from pyro_causalnf.tables.frames import to_pandas
from pyro_causalnf.tables.study import Study

__all__ = ["Unfairness", "exogenous_features", "unfairness"]

_BATCH_ROWS = 50_000


@dataclass(frozen=True, eq=False)
class Unfairness:
    """How far a classifier's probabilities move when a sensitive node is changed, from 0 to 1.

    Attributes:
        score: The mean of `per_row`. It is 0 for a counterfactually fair classifier.
        per_draw: The mean distance to a single counterfactual draw. Where draws are random it exceeds `score`, since it
            also counts moves that cancel on average.
        per_row: For each row, the distance to the mean over its counterfactual draws.
    """

    score: float
    per_draw: float
    per_row: pd.Series = field(repr=False)

    def __float__(self) -> float:
        return self.score


def unfairness(
    model: TableModel,
    classifier: Any,
    data: Table,
    sensitive: Hashable,
    *,
    features: Iterable[Hashable] | None = None,
    values: Iterable[Any] | None = None,
    num_samples: int = 100,
    counts: Any = None,
    seed: int | None = 0,
) -> Unfairness:
    """Measure a classifier's counterfactual unfairness (Kusner, Loftus, Russell and Silva, 2017).

    With two classes and two groups, this is the mean of |P(class | row) - P(class | row, had it been in the other
    group)|. With more classes the distance is total variation. With more groups, each row counts its largest.

    Args:
        classifier: A fitted object with scikit-learn's `predict_proba`, or else `predict`. It is given pandas frames.
        data: The rows to audit on. Columns that are not nodes are held fixed.
        sensitive: The node to change.
        features: The columns that the classifier takes. The default is its `feature_names_in_`, or else all.
        values: The values to set the node to. The default is its levels.
        num_samples: Counterfactual draws per row, where they are random.
        counts: How many rows each row stands for. The default is the column that `fit` named, if the table has it.
        seed: Makes the draws repeatable.

    Returns:
        An `Unfairness`: the score, and each row's part in it.

    >>> import pyro_causalnf as cnf
    >>> from sklearn.linear_model import LogisticRegression
    >>> u, v, w = np.random.default_rng(0).normal(size=(3, 500))
    >>> df = pd.DataFrame({"group": u > 0, "pay": (u > 0) + v, "skill": w})
    >>> scm = cnf.fit(df, cnf.CausalGraph([("group", "pay")], nodes=["skill"]), progress=False)
    >>> hired = df.pay + df.skill > 0.5
    >>> [scm.unfairness(LogisticRegression().fit(df[[x]], hired), df, "group").score > 0.1 for x in ("pay", "skill")]
    [True, False]
    """
    frame, node = to_pandas(data), model.schema.node(sensitive)
    if not len(frame) or num_samples < 1:
        raise ValueError(f"The audit needs rows and draws, but has {len(frame)} rows and num_samples={num_samples}.")
    copies = Study.read(frame, (), None, None, **model.setup.arguments(frame, counts=counts)).counts
    columns = list(getattr(classifier, "feature_names_in_", frame.columns) if features is None else features)
    cells = {name: pd.Series(column, dtype=column.dtype) for name, column in model.schema.find(frame).items()}
    if absent := [label for label in columns if label not in frame.columns] + [node] * (node not in cells):
        raise KeyError(f"The audit needs a column that the table lacks. {unknown('column', absent[0], frame)}")
    responding = {node, *model.graph.descendants(node)}
    moving = [label for label in columns if str(label) in responding]
    model.graph.check_intervention([node], map(str, moving))
    has_missing = len(cells) < len(model.nodes) or any(column.hasnans for column in cells.values())
    is_random = has_missing or any(_is_random(model.schema.columns[other]) for other in responding - {node})
    draws = num_samples if is_random and moving else 1

    def shifts(rows: pd.DataFrame, value: Any) -> np.ndarray:
        repeated = rows.iloc[np.arange(len(rows)).repeat(draws)].reset_index(drop=True)
        world = repeated[columns].copy()
        if moving:
            world[moving] = queries.counterfactual(model, repeated, {node: value}, outcomes=moving)[moving]
        # A classifier may itself draw, as one on exogenous features does. Both worlds get the same random numbers.
        shared = new_seed()
        after, before = (_probabilities(classifier, side, shared, model.device) for side in (world, repeated[columns]))
        return (after - before).reshape(len(rows), draws, -1)

    per_row, per_draw = np.zeros(len(frame)), np.zeros(len(frame))
    with seeded(seed, model.device):
        for value in _levels(model.schema.columns[node]) if values is None else values:
            others = np.flatnonzero((cells[node] != value).to_numpy(dtype=bool, na_value=True))
            for at in (others[part] for part in chunks(len(others), _BATCH_ROWS // draws)):
                shift = shifts(frame.iloc[at], value)
                per_row[at] = np.maximum(per_row[at], _total_variation(shift.mean(1)))
                per_draw[at] = np.maximum(per_draw[at], _total_variation(shift).mean(1))
    score, mean_draw = (float(np.average(distance, weights=copies)) for distance in (per_row, per_draw))
    return Unfairness(score, mean_draw, pd.Series(per_row, frame.index, name="unfairness"))


@torch.no_grad()
def exogenous_features(
    model: TableModel,
    data: Table,
    sensitive: Iterable[Hashable],
    *,
    discrete: Literal["draw", "mean"] = "draw",
    seed: int | None = None,
) -> pd.DataFrame:
    """Return the noise of every node but the sensitive ones. `preprocessing.ExogenousFeatures` explains the rest."""
    if discrete not in ("mean", "draw"):
        raise ValueError(unknown("value of discrete", discrete, ["mean", "draw"]))
    frame, targets = to_pandas(data), [model.schema.node(label) for label in sensitive]
    if not (nodes := [node for node in model.schema.columns if node not in targets]):
        raise ValueError("Every node is sensitive, so no feature is left. Add the other columns to the graph.")
    model.graph.check_intervention(targets)
    if absent := model.schema.columns.keys() - model.schema.find(frame).keys():
        raise KeyError(f"The table lacks {listing(sorted(absent))}. Every node is needed, the sensitive ones too.")
    # A mean depends on the parents, so that of a descendant gives the sensitive value away. Others' are harmless.
    drawn = set(model.graph.descendants(targets)) if discrete == "draw" else set()
    features: dict[Hashable, np.ndarray] = {}
    with seeded(seed, model.device):
        values = complete(model, Observations(model.encode(frame))).values
        for node in nodes:
            column, distribution = model.schema.columns[node], model.mechanism(node)(values)
            noise = (to_noise if node in drawn else expected_noise)(distribution, values[node]).cpu().numpy()
            names = [column.label] if noise.ndim == 1 else [f"{node}[{level}]" for level in _levels(column)]
            features.update(zip(names, noise.reshape(len(frame), len(names)).T, strict=True))
    return pd.DataFrame(features, frame.index)


def _levels(column: Column) -> list[Any]:
    column = getattr(column, "discrete", column)
    if not column.domain.levels:
        raise ValueError(f"{column.label!r} is {column.kind}, so say which values to try, as in values=[25, 60].")
    return column.readable(np.array(column.domain.levels)).tolist()


def _is_random(column: Column) -> bool:
    return column.kind != "continuous" or column.domain.discrete


def _probabilities(classifier: Any, rows: pd.DataFrame, seed: int, device: torch.device) -> np.ndarray:
    with seeded(seed, device):
        if hasattr(classifier, "predict_proba"):
            return np.asarray(classifier.predict_proba(rows), dtype=float)
        if hasattr(classifier, "predict"):
            labels = np.asarray(classifier.predict(rows)).reshape(-1, 1)
            return (labels == np.asarray(classifier.classes_)).astype(float)
    raise TypeError(f"A {type(classifier).__name__} is no classifier: it needs predict_proba, or predict and classes_.")


def _total_variation(shift: np.ndarray) -> np.ndarray:
    return np.abs(shift).sum(-1) / 2
