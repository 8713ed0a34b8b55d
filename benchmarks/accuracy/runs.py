"""Averages over the recorded runs. Two methods are only ever compared on the runs that both made."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from benchmarks.study import geometric_mean

__all__ = ["Runs"]

_METRICS = ["counterfactual", "ate", "kl", "error", "fit_seconds", "counterfactual_us", "log_prob_us"]


@dataclass(frozen=True)
class Runs:
    """A row per method, suite, SCM and seed."""

    table: pd.DataFrame

    def where(self, **wanted: str | list[str]) -> "Runs":
        table = self.table.reindex(columns=["method", "suite", "scm", "seed", *_METRICS])
        for column, values in wanted.items():
            table = table[table[column].isin(np.atleast_1d(values))]
        return Runs(table)

    def shared(self, method: str, other: str) -> "Runs":
        """Keep the runs of `method` whose SCM and seed `other` also ran."""
        keys = self.where(method=other).table[["suite", "scm", "seed"]]
        return Runs(self.where(method=method).table.merge(keys))

    def by_scm(self, metric: str) -> pd.Series:
        """Average over seeds."""
        return self.table.groupby("scm")[metric].mean()

    def overall(self, metric: str) -> float:
        """Average over seeds, then geometrically over SCMs; arithmetically for KL, which can round below zero."""
        return self.by_scm(metric).mean() if metric == "kl" else geometric_mean(self.by_scm(metric))

    def ratios(self, other: str, metric: str) -> pd.Series:
        """Give the default's figure over the other method's, by SCM."""
        return self.shared("default", other).by_scm(metric) / self.shared(other, "default").by_scm(metric)

    def seeds(self) -> str:
        """Say how many seeds each SCM had."""
        counts = self.table.groupby(["method", "scm"]).size()
        if counts.empty:
            return "0"
        return str(counts.min()) if counts.nunique() == 1 else f"{counts.min()} to {counts.max()}"

    def extent(self) -> str:
        return f"{self.table['scm'].nunique()} x {self.seeds()}"
