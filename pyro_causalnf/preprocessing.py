"""A scikit-learn transformer. This module imports scikit-learn, so the package does not import it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from pyro_causalnf.errors import listing
from pyro_causalnf.estimators.fairness import exogenous_features
from pyro_causalnf.graph import GraphLike, as_graph
from pyro_causalnf.model import FlowSCM, fit
from pyro_causalnf.tables import Table
from pyro_causalnf.tables.frames import to_pandas

__all__ = ["ExogenousFeatures"]


class ExogenousFeatures(TransformerMixin, BaseEstimator):
    """Replace a table by the exogenous noise of its nodes, leaving out that of the sensitive ones.

    Columns that are not nodes are dropped. Leave the classifier's target out of the graph.
    This is the method of Kusner, Loftus, Russell and Silva, "Counterfactual Fairness" (2017).

    Args:
        graph: The graph to fit a model on, or a fitted `FlowSCM` to use as it is.
        sensitive: The sensitive node, or a list of them.
        columns: The names of an array's columns. The default is their positions, 0, 1, ...
        discrete: A discrete value only narrows its noise down. For descendants of a sensitive node, the feature is a
            `"draw"` of that noise. Its `"mean"` is not random, but reveals the sensitive value to a flexible learner.
        fit_options: Further arguments of `cnf.fit`, such as `kinds`.
        seed: Repeats the same draws on every call. Leave it out if rows will arrive a few at a time.

    Attributes:
        scm_: The model, after `fit`.

    >>> rng = np.random.default_rng(0)
    >>> male, merit = rng.integers(2, size=300), rng.normal(size=300)
    >>> rows = np.column_stack([male, 2 * male + merit])
    >>> features = ExogenousFeatures([("male", "pay")], "male", columns=["male", "pay"]).fit_transform(rows)
    >>> features.shape, bool(np.corrcoef(features[:, 0], merit)[0, 1] > 0.99)
    ((300, 1), True)
    """

    def __init__(
        self,
        graph: GraphLike | FlowSCM,
        sensitive: Hashable | list[Hashable],
        *,
        columns: Sequence[Hashable] | None = None,
        discrete: Literal["draw", "mean"] = "draw",
        fit_options: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> None:
        self.graph = graph
        self.sensitive = sensitive
        self.columns = columns
        self.discrete = discrete
        self.fit_options = fit_options
        self.seed = seed

    def fit(self, X: Table, y: object = None) -> Self:
        """Fit the causal model to the table or array `X`, and return this transformer."""
        table = _named(X, self.columns)
        frame = to_pandas(table)
        options: dict[str, Any] = {"progress": False, **(self.fit_options or {})}
        if table is not X and self.columns is None:
            graph = self.graph.graph if isinstance(self.graph, FlowSCM) else as_graph(self.graph)
            if named := [node for node in graph.nodes if not str(node).isdigit()]:
                raise ValueError(
                    f"An array does not say which of its columns are {listing(named)}. Name them with columns=[...], "
                    "pass a DataFrame, or call set_output(transform='pandas') on the pipeline."
                )
        self.scm_ = self.graph if isinstance(self.graph, FlowSCM) else fit(table, self.graph, **options)
        self.feature_names_in_ = frame.columns.to_numpy(dtype=object)
        self.n_features_in_ = frame.shape[1]
        self._names = self._features(frame.iloc[:1]).columns.astype(str).to_numpy(dtype=object)
        return self

    def transform(self, X: Table) -> np.ndarray:
        """Return a row of noises per row of `X`. An array must have its columns in the order that `fit` saw."""
        check_is_fitted(self)
        return self._features(_named(X, self.feature_names_in_)).to_numpy()

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """Return the nodes that the features belong to. An unordered category has one per level, `node[level]`."""
        check_is_fitted(self)
        return self._names

    def _features(self, table: Table) -> Table:
        sensitive: Any = self.sensitive if pd.api.types.is_list_like(self.sensitive) else [self.sensitive]
        return exogenous_features(self.scm_, table, sensitive, discrete=self.discrete, seed=self.seed)


def _named(rows: Any, columns: Any) -> Table:
    """Give an array's columns their names. A table has its own."""
    if hasattr(rows, "columns") or hasattr(rows, "keys"):
        return rows
    array = np.asarray(rows, dtype=None if hasattr(rows, "dtype") else object)
    if array.ndim != 2 or (columns is not None and array.shape[1] != len(columns)):
        wanted = "columns" if columns is None else f"the columns {listing(columns)}"
        raise ValueError(f"Pass a table, or a dense array of rows by {wanted}. This one has the shape {array.shape}.")
    return pd.DataFrame(array, columns=columns).infer_objects()
