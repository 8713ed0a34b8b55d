import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from pyro_causalnf.preprocessing import ExogenousFeatures

GRAPH = [("male", "pay")]


@pytest.fixture(scope="module")
def people():
    rng = np.random.default_rng(0)
    male, merit = rng.random(300) < 0.5, rng.normal(size=300)
    return pd.DataFrame({"pay": 2 * male + merit, "male": male}), merit


def test_an_array_gives_the_features_that_its_table_does(people):
    table, merit = people
    fitted = ExogenousFeatures(GRAPH, "male").fit(table)
    expected = fitted.transform(table)
    assert np.corrcoef(expected[:, 0], merit)[0, 1] > 0.99
    for rows in (table.to_numpy(), table.to_numpy(float), table.to_numpy().tolist()):
        for features in (
            fitted.transform(rows),
            ExogenousFeatures([(1, 0)], 1).fit_transform(rows),
            ExogenousFeatures(GRAPH, {"male"}, columns=["pay", "male"]).fit_transform(rows),
            ExogenousFeatures(fitted.scm_, "male", columns=table.columns).fit_transform(rows),
        ):
            np.testing.assert_allclose(features, expected, atol=1e-6)


def test_a_pipeline_that_passes_arrays_on_is_fair(people):
    table, _ = people
    features = ExogenousFeatures(GRAPH, "male", columns=list(table))
    pipeline = make_pipeline(SimpleImputer(), features, LogisticRegression()).fit(table, table["pay"] > 1)
    assert features.scm_.unfairness(pipeline, table.astype(float), "male").score < 1e-6


def test_the_order_of_an_arrays_columns_is_never_guessed(people):
    rows = people[0].to_numpy(float)
    with pytest.raises(ValueError, match="columns="):
        ExogenousFeatures(GRAPH, "male").fit(rows)
    with pytest.raises(ValueError, match=r"'pay', 'male'.*\(300, 1\)"):
        ExogenousFeatures(GRAPH, "male").fit(people[0]).transform(rows[:, :1])
