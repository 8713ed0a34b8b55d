"""A scikit-learn transformer. This module imports scikit-learn, so the package does not import it."""

from collections.abc import Hashable, Mapping
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from pyro_causalnf.estimators.fairness import exogenous_features
from pyro_causalnf.graph import GraphLike
from pyro_causalnf.model import FlowSCM, fit
from pyro_causalnf.tables import Table
from pyro_causalnf.tables.frames import to_pandas

__all__ = ["ExogenousFeatures"]


class ExogenousFeatures(TransformerMixin, BaseEstimator):
    """Replace a table by the exogenous noise of its nodes, leaving out that of the sensitive ones.

    Columns that are not nodes are dropped. Leave the classifier's target out of the graph.

    Args:
        graph: The graph to fit a model on, or a fitted `FlowSCM` to use as it is.
        sensitive: The sensitive node, or a list of them.
        discrete: A discrete value only narrows its noise down. For descendants of a sensitive node, the feature is a
            `"draw"` of that noise. Its `"mean"` is not random, but reveals the sensitive value to a flexible learner.
        fit_options: Further arguments of `cnf.fit`, such as `kinds`.
        seed: Repeats the same draws on every call. Leave it out if rows will arrive a few at a time.

    Attributes:
        scm_: The model, after `fit`.
    """

    def __init__(
        self,
        graph: GraphLike | FlowSCM,
        sensitive: Hashable | list[Hashable],
        *,
        discrete: Literal["draw", "mean"] = "draw",
        fit_options: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> None:
        self.graph = graph
        self.sensitive = sensitive
        self.discrete = discrete
        self.fit_options = fit_options
        self.seed = seed

    def fit(self, X: Table, y: object = None) -> Self:
        """Fit the causal model to the table `X`."""
        options: dict[str, Any] = {"progress": False, **(self.fit_options or {})}
        self.scm_ = self.graph if isinstance(self.graph, FlowSCM) else fit(X, self.graph, **options)
        frame = to_pandas(X)
        self.feature_names_in_ = frame.columns.to_numpy(dtype=object)
        self.n_features_in_ = frame.shape[1]
        self._names = self._features(frame.iloc[:1]).columns.astype(str).to_numpy(dtype=object)
        return self

    def transform(self, X: Table) -> np.ndarray:
        """Return a row of noises per row of the table `X`."""
        check_is_fitted(self)
        return self._features(X).to_numpy()

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """Name the columns after their nodes. An unordered category has one per level, `node[level]`."""
        check_is_fitted(self)
        return self._names

    def _features(self, table: Table) -> Table:
        sensitive = self.sensitive if isinstance(self.sensitive, list | tuple) else [self.sensitive]
        return exogenous_features(self.scm_, table, sensitive, discrete=self.discrete, seed=self.seed)
