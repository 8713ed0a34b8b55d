"""A frequency table gives the answers of the rows that it counts."""

import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf

GRAPH = [("sex", "admitted"), ("department", "admitted"), ("department", "sex")]
QUERY = ("admitted", {"sex": "female"}, {"sex": "male"})


@pytest.fixture(scope="module")
def berkeley():
    """Graduate admissions at Berkeley in 1973 (Bickel, Hammel and O'Connell, 1975)."""
    levels = {"department": list("ABCDEF"), "sex": ["male", "female"], "admitted": [True, False]}
    cells = pd.MultiIndex.from_product(levels.values(), names=list(levels)).to_frame(index=False)
    counts = "512 313 89 19 353 207 17 8 120 205 202 391 138 279 131 244 53 138 94 299 22 351 24 317"
    cells["n"] = list(map(int, counts.split()))
    return cnf.fit(cells, GRAPH, counts="n", progress=False), cells


def test_each_counted_row_gets_its_own_placebo(berkeley):
    scm, cells = berkeley
    result = scm.placebo(cells, *QUERY, repeats=4)
    assert result.passed and result.effects["estimate"].abs().max() < 0.05


def test_groups_are_as_large_as_their_counts(berkeley):
    scm, cells = berkeley
    rows = cells.loc[cells.index.repeat(cells["n"])].drop(columns="n").reset_index(drop=True)
    found, expected = (scm.effect(table, *QUERY, by="department") for table in (cells, rows))
    assert "4,526 rows" in repr(found) and "widened" not in repr(found)
    np.testing.assert_allclose(found.high - found.low, expected.high - expected.low, rtol=0.1)


def test_the_log_likelihood_has_a_term_per_counted_row(berkeley):
    scm, cells = berkeley
    terms = scm.to_arviz(cells, {"sex": cells["sex"]}, draws=5)["log_likelihood"]
    assert terms["admitted"].shape == (1, 5, 4526)
    total = sum(float(terms[node].sum("row").mean()) for node in scm.nodes)
    assert total == pytest.approx(scm.log_prob(cells) @ cells["n"], abs=25)


def test_each_counted_row_gets_its_own_missing_cell(rng):
    x, chance, gap = rng.random((3, 6000))
    rows = pd.DataFrame({"x": (x < 0.5) * 1.0}).assign(t=lambda r: (chance < 0.3 + 0.4 * r.x) * 1)
    rows = rows.assign(y=(rng.random(6000) < 0.2 + 0.2 * rows.t + 0.4 * rows.x) * 1, x=rows.x.mask(gap < 0.4))
    cells = rows.value_counts(dropna=False).rename("n").reset_index()
    scm = cnf.fit(cells, [("x", "t"), ("x", "y"), ("t", "y")], counts="n", progress=False)
    found = scm.effect(cells, "y", {"t": 1}, {"t": 0})
    assert found.estimate == pytest.approx(0.2, abs=0.03) and found.high - found.low < 0.07
    assert "6,000 rows" in repr(found) and scm.placebo(cells, "y", {"t": 1}, {"t": 0}, repeats=2).passed
