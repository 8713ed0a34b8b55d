"""The doubly robust estimator that the intervals are compared with: cross-fitted, and independent of the package."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import SplineTransformer, StandardScaler

from benchmarks.coverage.designs import CONFOUNDERS

__all__ = ["aipw"]

_FOLDS = 5
_LEAST_PROPENSITY = 0.02


def aipw(table: pd.DataFrame, among_treated: bool, seed: int) -> tuple[float, float]:
    """Estimate the effect of a binary t on y by augmented inverse propensity weighting, with its standard error.

    Both nuisances are penalised regressions on splines and products of the confounders. Incomplete rows are dropped.
    """
    table = table.dropna()
    t, y, x = table["t"].to_numpy(), table["y"].to_numpy(), _features(table[CONFOUNDERS])
    propensity, means = np.empty(len(t)), np.empty((2, len(t)))
    for train, test in StratifiedKFold(_FOLDS, shuffle=True, random_state=seed).split(x, t):
        propensity[test] = (
            LogisticRegression(solver="newton-cholesky").fit(x[train], t[train]).predict_proba(x[test])[:, 1]
        )
        for arm in (0, 1):
            rows = train[t[train] == arm]
            means[arm, test] = RidgeCV(np.logspace(-2, 3, 11)).fit(x[rows], y[rows]).predict(x[test])
    propensity = propensity.clip(0 if among_treated else _LEAST_PROPENSITY, 1 - _LEAST_PROPENSITY)
    if among_treated:
        scores = (t - (1 - t) * propensity / (1 - propensity)) * (y - means[0]) / t.mean()
        influence = scores - t * scores.mean() / t.mean()
    else:
        influence = scores = (
            means[1] - means[0] + t * (y - means[1]) / propensity - (1 - t) * (y - means[0]) / (1 - propensity)
        )
    return float(scores.mean()), float(influence.std(ddof=1) / np.sqrt(len(t)))


def _features(confounders: pd.DataFrame) -> np.ndarray:
    a, b, c = StandardScaler().fit_transform(confounders).T
    curves = SplineTransformer(n_knots=6).fit_transform(np.column_stack([a, b]))
    return np.column_stack([a, b, c, 0.3 * a * b, 0.3 * a * c, 0.3 * b * c, curves])
