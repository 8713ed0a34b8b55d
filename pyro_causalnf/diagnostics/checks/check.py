"""Check a fitted model against a table."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special

from pyro_causalnf.diagnostics.checks.held_out import held_out_fit
from pyro_causalnf.diagnostics.checks.noise_tests import NoiseTests
from pyro_causalnf.diagnostics.checks.report import Checks
from pyro_causalnf.errors import listing
from pyro_causalnf.inference import complete
from pyro_causalnf.observations import Observations
from pyro_causalnf.seeding import permutation, seeded, uniform
from pyro_causalnf.tables import Table, TableModel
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
        alpha: The chance of any finding at all, over all nodes and tests, if the model is right.
        held_out: Whether the rows are new to the model. By default the model's fingerprint of its table tells.
            On training rows, the fit is scored by cross-validation.
        weights: As for `fit`. The default is the column that `fit` used.
        counts: As for `fit`. The default is the column that `fit` used.
        intervened: As for `fit`. The default is the column that `fit` used.
        seed: For the noise of discrete and missing cells, which is drawn.

    Returns:
        `Checks`: each node's fit, every test, and the findings as sentences. The tests are Neyman's (1937) smooth
        tests, on the randomised quantile residuals of Dunn and Smyth (1996).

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
    with seeded(seed, model.device):
        table = model.dataset(data, weights, intervened, counts)
        if absent := [node for node, missing in table.missing().items() if missing.all()]:
            raise KeyError(f"The check needs values of every node, but the table has none for {listing(absent)}.")
        observed = _sampled(table[row_order(model.schema, table)])
        held_out = not model.setup.shares_rows(model.schema, table) if held_out is None else held_out
        filled = complete(model, observed)
        noise = NoiseTests(model, filled)
        fit = held_out_fit(model, observed, filled, cross_validate=not held_out)
    # On other rows than its own, even a right model is off by its estimation error, which adds to the rows' own.
    are_own_rows = not held_out and (table.weight is None or table.weight is table.counts)
    effective_rows = len(filled) if are_own_rows else 1 / (1 / len(filled) + 1 / model.setup.rows)
    tests = _judged(pd.concat([noise.run(effective_rows), _gain_tests(fit)], ignore_index=True), alpha)
    return Checks(fit, tests, noise.ranks, len(filled), held_out, alpha)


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


def _gain_tests(fit: pd.DataFrame) -> pd.DataFrame:
    """Test, for each node with parents, whether it predicts new rows worse than if it ignored them."""
    fit = fit[fit["gain_se"].fillna(1) != 0].dropna(subset="gain")
    p = special.ndtr(fit["gain"] / fit["gain_se"]).where(fit["gain"] > -math.inf, 0).fillna(1)
    # A correlation r is worth -log(1 - r^2) / 2 nats.
    size = (-np.expm1(2 * fit["gain"].clip(upper=0))) ** 0.5
    return pd.DataFrame({"test": "held-out gain", "other": None, "size": size, "p": p}).reset_index()


def _judged(tests: pd.DataFrame, alpha: float) -> pd.DataFrame:
    """Split `alpha` evenly among the kinds of test, and by Bonferroni's rule within each."""
    count = tests.groupby("test")["p"].transform("size") * tests["test"].nunique()
    tests = tests.assign(adjusted_p=(tests["p"] * count).clip(upper=1))
    tests["flagged"] = (tests["adjusted_p"] < alpha) & (tests["size"] >= MIN_SIZE)
    return tests.sort_values(["flagged", "size"], ascending=False, ignore_index=True)
