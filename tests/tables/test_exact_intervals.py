"""A node that its parents determine leaves no doubt about a row's effect."""

import numpy as np
import pandas as pd

import pyro_causalnf as cnf


def test_rows_effects_on_an_exact_node_are_certain():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=200), "t": rng.integers(2, size=200), "shop": list("abcd") * 50})
    table["y"] = table.x + 2 * table.t + (table.shop == "b")
    scm = cnf.fit(table, [(cause, "y") for cause in ("x", "t", "shop")], progress=False)
    effect = scm.effect(table[:5], "y", do={"t": 1}, versus={"t": 0}, per_row=True)
    np.testing.assert_allclose([effect.low, effect.high], 2, atol=1e-4)
    assert np.allclose(scm.to_arviz(table, do={"t": 1}, draws=3).counterfactual["y"], table.y + 2 - 2 * table.t)
