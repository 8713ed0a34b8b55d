import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf

GRAPH = [(cause, "y") for cause in ("income", "saver", "region", "t")]


@pytest.fixture(scope="module")
def study():
    """Three causes depend on each other, which the graph does not say. The treatment is random."""
    rng = np.random.default_rng(0)
    x, u, v = rng.normal(size=(3, 4000))
    region = np.array(list("abc"))[(rng.gumbel(size=(4000, 3)) + np.outer(x, [1, 0, -1])).argmax(1)]
    table = pd.DataFrame(
        {"income": np.exp(x / 2), "saver": x + u > 0.5, "region": region, "t": rng.integers(2, size=4000)}
    )
    table["y"] = 3 * table.income * table.saver + table.t + v
    return cnf.fit(table, GRAPH, progress=False), table


def test_a_sample_keeps_the_dependence_among_causes(study, tmp_path):
    scm, table = study
    scm.save(tmp_path / "model")
    drawn = cnf.load(tmp_path / "model").sample(40_000, seed=0)
    assert drawn.y.mean() == pytest.approx(table.y.mean(), abs=0.1)  # Independent causes would give 0.45 less.
    for column in ("saver", "region"):
        np.testing.assert_allclose(drawn.groupby(column).income.mean(), table.groupby(column).income.mean(), atol=0.08)
        np.testing.assert_allclose(
            *(rows[column].value_counts(normalize=True).sort_index() for rows in (drawn, table)), atol=0.01
        )
    assert abs(drawn.t.corr(drawn.income)) < 0.02


def test_evidence_on_a_cause_tells_of_the_others_and_setting_it_does_not(study):
    scm, table = study
    seen, forced = (scm.sample(20_000, **{how: {"saver": True}}, seed=0) for how in ("given", "do"))
    assert seen.income.mean() == pytest.approx(table.income[table.saver].mean(), abs=0.06)
    assert forced.income.mean() == pytest.approx(table.income.mean(), abs=0.03)


def test_independent_causes_stay_independent():
    table = pd.DataFrame(
        np.random.default_rng(1).normal(size=(300, 5)), columns=["income", "saver", "region", "t", "y"]
    )
    assert not cnf.fit(table, GRAPH, progress=False).setup.copula
