"""The result of a model check."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

__all__ = ["Checks"]

_TESTS = ("calibration", "parents", "other nodes", "other noises", "held-out gain")
_PRINTED_FINDINGS = 10


@dataclass(frozen=True, eq=False)
class Checks:
    """What `scm.check` found. Print it for a summary.

    Attributes:
        fit: Per node: the held-out `log_density` per row, and its `gain` over ignoring the parents, in nats.
        tests: A row per test, findings first: the `node` whose noise was tested, the kind of `test`, the `other` node
            involved, the departure's `size` on the scale of a correlation, `p`, `adjusted_p` and `flagged`.
        ranks: Each node's noise, on a scale on which it should be uniform.
        rows: How many rows were used.
        held_out: Whether they were taken to be new to the model.
        alpha: The chance of any finding if the model is right.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> t, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> df = pd.DataFrame({"t": t, "y": 2 * t + noise})
    >>> scm = cnf.fit(df, [("t", "y")], progress=False)
    >>> result = scm.check(df)
    >>> result.passed, result.findings, result.to_frame().index.tolist()
    (True, [], ['t', 'y'])
    """

    fit: pd.DataFrame
    tests: pd.DataFrame
    ranks: Mapping[str, np.ndarray] = field(repr=False)
    rows: int
    held_out: bool
    alpha: float

    @property
    def passed(self) -> bool:
        """Whether there is no finding. That does not rule out a hidden cause of nodes that an edge joins."""
        return not self.tests["flagged"].any()

    @property
    def findings(self) -> list[str]:
        """Each finding as a sentence, the largest first."""
        found: dict[str, str] = {}
        for test in self.tests[self.tests["flagged"]].to_dict("records"):
            text = _explain(test["node"], test["test"], test["other"])
            found.setdefault(text, f"{text} (size {test['size']:.2f}, adjusted p {test['adjusted_p']:.1g})")
        return list(found.values())

    def to_frame(self) -> pd.DataFrame:
        """Tabulate per node the fit, the least adjusted p-value of each kind of test, and whether any is flagged."""
        least = self.tests.pivot_table("adjusted_p", "node", "test", aggfunc="min")
        flagged = self.fit.index.isin(self.tests.loc[self.tests["flagged"], "node"])
        return self.fit.join(least.reindex(columns=list(_TESTS))).assign(flagged=flagged)

    def __repr__(self) -> str:
        findings = [f"- {finding}" for finding in self.findings]
        if len(findings) > _PRINTED_FINDINGS:
            findings[_PRINTED_FINDINGS:] = [f"... and {len(findings) - _PRINTED_FINDINGS} more: see findings"]
        source = "rows taken to be new" if self.held_out else "training rows, with the fit cross-validated"
        table = self.to_frame().to_string(float_format="{:.3g}".format, na_rep="-", max_rows=60, index_names=False)
        verdict = f"{'Findings' if findings else 'No findings'} at a false-alarm rate of {self.alpha:g}"
        title = f"Checks on {self.rows:,} {source}. Tests show adjusted p-values."
        return "\n".join([title, table, verdict + (":" if findings else "."), *findings])


def _explain(node: str, test: str, other: str | None) -> str:
    if test == "calibration":
        return f"{node!r} is not distributed as its mechanism says: look at its kind, at rounding, or for a shift"
    if test == "held-out gain":
        return f"{node!r} predicts new rows worse than if it ignored its parents: its mechanism is overfitted or wrong"
    if test == "parents":
        parent = "its parents in combination" if pd.isna(other) else f"its parent {other!r}"
        return f"The noise of {node!r} depends on {parent}: the mechanism misses part of the relation"
    return (
        f"{other!r} and {node!r} are more closely tied than the graph allows: a missing edge or a hidden common cause"
    )
