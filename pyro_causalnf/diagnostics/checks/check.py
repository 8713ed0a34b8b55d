"""Check a fitted model against a table."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_causalnf.diagnostics.checks.held_out import held_out_fit
from pyro_causalnf.diagnostics.checks.noise_tests import NoiseTests
from pyro_causalnf.diagnostics.checks.report import Checks
from pyro_causalnf.diagnostics.checks.wild_cells import wild_cells
from pyro_causalnf.errors import listing
from pyro_causalnf.inference import complete
from pyro_causalnf.mechanisms.scalar.level_effects import LevelEffects
from pyro_causalnf.observations import Observations
from pyro_causalnf.seeding import permutation, seeded, uniform
from pyro_causalnf.tables import Table, TableModel
from pyro_causalnf.tables.frames import to_pandas
from pyro_causalnf.tables.setup import row_order
from pyro_causalnf.tables.study import expanded

__all__ = ["check"]

MIN_ROWS = 30
MAX_ROWS = 20_000
# No model is exact, so enough rows make any test reject. Departures smaller than this correlation are not reported.
MIN_SIZE = 0.05


@torch.no_grad()
def check(
    model: TableModel,
    data: Table,
    *,
    treatment: Hashable | Iterable[Hashable] | None = None,
    outcome: Hashable | Iterable[Hashable] | None = None,
    alpha: float = 0.05,
    held_out: bool | None = None,
    weights: Any = None,
    counts: Any = None,
    intervened: Any = None,
    seed: int | None = 0,
) -> Checks:
    """Test that each node's noise has its stated distribution, and is independent of all before it.

    A dependence between nodes that no edge joins points at a missing edge or a hidden common cause. A hidden cause of
    two nodes that an edge already joins cannot be seen in any table.

    Args:
        data: The training table, or new rows. Of more than 20,000 rows, a random 20,000 are used.
        treatment: A node, or several. Findings that bear on its effect are reported first.
        outcome: Likewise. Either may be given alone.
        alpha: The chance of any finding at all, over all nodes and tests, if the model is right.
        held_out: Whether the rows are new to the model. By default the model's fingerprint of its table tells.
            On training rows, the fit is scored by cross-validation.
        weights: As for `fit`. The default is the column that `fit` used.
        counts: As for `fit`. The default is the column that `fit` used.
        intervened: As for `fit`. The default is the column that `fit` used.
        seed: For the noise of discrete and missing cells, which is drawn.

    Returns:
        `Checks`: each node's fit, every test, and the findings as sentences. The tests are Neyman's (1937) smooth
        tests, Kruskal and Wallis's (1952) and a scan for thresholds, on the randomised quantile residuals of Dunn and
        Smyth (1996).

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> x, u, v = np.random.default_rng(0).normal(size=(3, 500))
    >>> df = pd.DataFrame({"x": x, "y": x + u, "z": x + u + v})
    >>> cnf.fit(df, [("x", "y"), ("x", "z")], progress=False).check(df).findings[0][:38]
    "'y' and 'z' are more closely tied than"
    """
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha}.")
    for name, given in {"weights": weights, "intervened": intervened}.items():
        if given is None and getattr(model.setup, name) is True:
            raise ValueError(f"The model was fitted with {name}, so pass {name}= for these rows too.")
    frame = to_pandas(data)
    causes, effects = ([] if given is None else model.schema.outcomes(given) for given in (treatment, outcome))  # type: ignore[arg-type]
    if both := set(causes).intersection(effects):
        raise ValueError(f"{listing(both)} is both the treatment and the outcome. Leave one out.")
    with seeded(seed, model.device):
        table = model.dataset(frame, weights, intervened, counts)
        if absent := [node for node, missing in table.missing().items() if missing.all()]:
            raise KeyError(f"The check needs values of every node, but the table has none for {listing(absent)}.")
        observed = _sampled(table[row_order(model.schema, table)])
        held_out = not model.setup.shares_rows(model.schema, table) if held_out is None else held_out
        filled = complete(model, observed)
        noise = NoiseTests(model, filled)
        fit = held_out_fit(model, observed, filled, cross_validate=not held_out)
        wild = list(wild_cells(model, frame, table))
    # On other rows than its own, even a right model is off by its estimation error, which adds to the rows' own.
    are_own_rows = not held_out and (table.weight is None or table.weight is table.counts)
    effective_rows = len(filled) if are_own_rows else 1 / (1 / len(filled) + 1 / model.setup.rows)
    gains = _gain_tests(model, fit, fit.pop("rows") * effective_rows / len(filled))
    tests = pd.DataFrame([*noise.run(effective_rows), *gains, *wild])
    if not held_out:
        # Each row has drawn its own level's effect towards itself, so its noise is narrower than a new row's.
        drawn = [n for n in model.nodes if any(isinstance(m, LevelEffects) for m in model.mechanism(n).modules())]
        tests = tests[(tests["test"] != "calibration") | ~tests["node"].isin(drawn)]
    tests = _judged(tests, alpha)
    tests["relevant"] = _is_relevant(model, tests, causes, effects)
    tests = tests.sort_values(["flagged", "relevant", "size"], ascending=False, ignore_index=True)
    return Checks(fit, tests, noise.ranks, len(filled), held_out, alpha, tuple(causes), tuple(effects))


def _sampled(table: Observations) -> Observations:
    """Take unweighted rows in random order. Thinning by weight leaves a plain sample of the weighted population."""
    table = expanded(table, MAX_ROWS)[1]
    rows = permutation(len(table), table.device)
    if (weight := table.weight) is not None:
        rows = rows[uniform([len(rows)], weight) * weight.max() < weight[rows]]
    if len(rows) < MIN_ROWS:
        thinned = "" if table.weight is None else " after thinning by weight"
        raise ValueError(f"The check needs at least {MIN_ROWS} rows, but has {len(rows)}{thinned}.")
    return Observations(table.values, None, table.excluded)[rows[:MAX_ROWS]]


def _gain_tests(model: TableModel, fit: pd.DataFrame, rows: pd.Series) -> list[dict[Any, Any]]:
    """Test, for each node with parents, whether it predicts new rows worse than if it ignored them.

    If a mechanism is right, another is more likely by a factor of k with a chance of at most 1 / k (Markov's
    inequality). Unlike a t-test, this also holds where a few rows make the whole loss.
    """
    loss = fit.loc[fit["gain_se"].fillna(1) != 0, "gain"].dropna()
    # Estimating a slope for each of k idle parents costs about k / 2 nats over the fitted rows, and seldom this much.
    slopes = np.array([len(model.mechanism(node).parents) for node in loss.index])
    loss = (loss + (slopes / 2 + 3 * slopes**0.5) / model.setup.rows).clip(upper=0)
    # A correlation r is worth -log(1 - r^2) / 2 nats.
    figures = {"size": (-np.expm1(2 * loss)).abs() ** 0.5, "p": np.exp(loss * rows[loss.index])}
    return pd.DataFrame({"test": "held-out gain", **figures}).reset_index().to_dict("records")


def _judged(tests: pd.DataFrame, alpha: float) -> pd.DataFrame:
    """Split `alpha` evenly among the kinds of test, and by Bonferroni's rule within each."""
    count = tests.groupby("test")["p"].transform("size") * tests.dropna(subset="p")["test"].nunique()
    tests = tests.assign(adjusted_p=(tests["p"] * count).clip(upper=1))
    return tests.assign(
        flagged=(tests["adjusted_p"] < alpha) & (tests["size"] >= MIN_SIZE) | (tests["test"] == "wild cells")
    )


def _is_relevant(model: TableModel, tests: pd.DataFrame, causes: list[str], effects: list[str]) -> pd.Series:
    """Mark the tests of the mechanisms that carry an effect, of the cells that they read, and of its confounding."""
    graph = model.graph
    below, above = set(graph.descendants(causes)), {*effects, *graph.ancestors(effects)}
    carriers = (below & above if effects else below) | set(effects) if causes or effects else set(model.nodes)
    read = {parent for node in carriers for parent in graph.parents(node)}
    is_tie, pair = tests["test"].isin(["other nodes", "other noises"]), tests[["node", "other"]]
    return (
        tests["node"].isin(carriers)
        | is_tie & pair.isin([*carriers, *causes]).any(axis=1)
        | (tests["test"] == "wild cells") & tests["node"].isin([*read, *causes])
    )
