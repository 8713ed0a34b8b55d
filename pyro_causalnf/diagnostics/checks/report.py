"""The result of a model check."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pyro_causalnf.errors import listing

__all__ = ["Checks"]

_TESTS = ("calibration", "parents", "parent values", "thresholds", "other nodes", "other noises", "held-out gain")
_PRINTED_FINDINGS = 10


@dataclass(frozen=True, eq=False)
class Checks:
    """What `scm.check` found. Print it for a summary.

    Attributes:
        fit: Per node: the held-out `log_density` per row, and its `gain` over ignoring the parents, in nats.
        tests: A row per test, findings first: the `node` whose noise was tested, the kind of `test`, the `other` node
            involved, `where` the departure is, its `size` on the scale of a correlation, `p`, `adjusted_p`, `flagged`,
            and whether it is `relevant` to the treatment and the outcome.
        ranks: Each node's noise, on a scale on which it should be uniform.
        rows: How many rows were used.
        held_out: Whether they were taken to be new to the model.
        alpha: The chance of any finding if the model is right.
        treatment: The nodes named as the treatment, if any.
        outcome: Likewise.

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
    treatment: tuple[str, ...] = ()
    outcome: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether there is no finding. That does not rule out a hidden cause of nodes that an edge joins."""
        return not self.tests["flagged"].any()

    @property
    def findings(self) -> list[str]:
        """Each finding as a sentence: the relevant ones first, and among those the largest first."""
        return _sentences(self.tests[self.tests["flagged"]])

    @property
    def relevant_findings(self) -> list[str]:
        """The findings that bear on the effect of the treatment on the outcome. If neither was named, all do."""
        return _sentences(self.tests[self.tests["flagged"] & self.tests["relevant"]])

    def to_frame(self) -> pd.DataFrame:
        """Tabulate per node the fit, the least adjusted p-value of each kind of test, and whether any is flagged."""
        least = self.tests.pivot_table("adjusted_p", "node", "test", aggfunc="min")
        flagged = self.fit.index.isin(self.tests.loc[self.tests["flagged"], "node"])
        return self.fit.join(least.reindex(columns=list(_TESTS))).assign(flagged=flagged)

    def __repr__(self) -> str:
        source = "rows taken to be new" if self.held_out else "training rows, with the fit cross-validated"
        table = self.to_frame().to_string(float_format="{:.3g}".format, na_rep="-", max_rows=60, index_names=False)
        lines = [f"Checks on {self.rows:,} {source}. Tests show adjusted p-values.", table]
        ends = [f" {word} {listing(nodes)}" for word, nodes in (("of", self.treatment), ("on", self.outcome)) if nodes]
        subject = f" that bear on the effect{''.join(ends)}" if ends else ""
        relevant = self.relevant_findings
        verdict = f"{'Findings' if relevant else 'No findings'}{subject} at a false-alarm rate of {self.alpha:g}"
        lines += [verdict + (":" if relevant else "."), *_listed(relevant)]
        if others := self.findings[len(relevant) :]:
            lines += ["Other findings:", *_listed(others)]
        return "\n".join(lines)


def _listed(findings: list[str]) -> list[str]:
    more = len(findings) - _PRINTED_FINDINGS
    return [f"- {finding}" for finding in findings[:_PRINTED_FINDINGS]] + [f"... and {more} more: see findings"] * (
        more > 0
    )


def _sentences(tests: pd.DataFrame) -> list[str]:
    # A further condition always adds a little size, so of a node's boxes only the most certain is told.
    boxes = tests[tests["test"] == "thresholds"].sort_values("p", kind="stable")
    found: dict[str, str] = {}
    for test in tests.drop(boxes.index[boxes.duplicated("node")]).to_dict("records"):
        text = _explain(test["node"], test["test"], test["other"], test["where"])
        chance = "" if pd.isna(test["p"]) else f", adjusted p {test['adjusted_p']:.1g}"
        found.setdefault(text, f"{text} (size {test['size']:.2f}{chance})")
    return list(found.values())


def _explain(node: str, test: str, other: Any, where: Any) -> str:
    if test == "wild cells":
        return f"{node!r} holds {where}: look for an error or a missing-value code"
    if test == "thresholds":
        return f"The noise of {node!r} is shifted where {where}: the mechanism misses a threshold or an interaction"
    if test == "parent values":
        return f"The noise of {node!r} differs between values of {other!r}: the mechanism misses a code or a cycle"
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
