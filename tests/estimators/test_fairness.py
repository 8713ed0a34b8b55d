import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import pyro_causalnf as cnf
from pyro_causalnf.estimators.fairness import exogenous_features
from pyro_causalnf.preprocessing import ExogenousFeatures

GRAPH = [("sex", "income"), ("age", "income")]


@pytest.fixture(scope="module")
def people():
    """Being male adds exactly 1.5 to income."""
    rng = np.random.default_rng(0)
    male, (age, merit, luck) = rng.random(2000) < 0.5, rng.normal(size=(3, 2000))
    table = pd.DataFrame({"sex": np.where(male, "m", "f"), "age": age, "income": 1.5 * male + age + merit})
    return table.set_axis(np.arange(2000) // 2), table["income"].to_numpy() + luck > 0.75, merit


@pytest.fixture(scope="module")
def model(people):
    return cnf.fit(people[0], GRAPH, progress=False)


@pytest.fixture(scope="module")
def discrete():
    rng = np.random.default_rng(1)
    group = rng.integers(3, size=1500)
    scores = rng.gumbel(size=(1500, 3)) + np.eye(3)[group]
    table = pd.DataFrame(
        {
            "group": np.array(["a", "b", "c"])[group],
            "owns": (rng.random(1500) < np.array([0.2, 0.5, 0.8])[group]).astype(int),
            "job": np.array(["x", "y", "z"])[scores.argmax(1)],
        }
    )
    return table, cnf.fit(table, [("group", "owns"), ("group", "job")], progress=False)


def test_unfairness_matches_the_closed_form(people, model):
    table, approved, _ = people
    classifier = LogisticRegression().fit(table[["income", "age"]], approved)
    margin = classifier.decision_function(table[["income", "age"]])
    shift = classifier.coef_[0, 0] * np.where(table["sex"] == "m", -1.5, 1.5)
    truth = np.abs(expit(margin + shift) - expit(margin))
    result = model.unfairness(classifier, table, "sex")
    assert float(result) == pytest.approx(truth.mean(), abs=0.02) == pytest.approx(result.per_draw, abs=0.02)
    assert np.abs(result.per_row.to_numpy() - truth).max() < 0.06 and result.per_row.index.equals(table.index)


def test_labels_stand_in_for_probabilities_and_non_descendants_are_fair(people, model):
    table, approved, _ = people
    assert model.unfairness(LinearSVC().fit(table[["age"]], approved), table, "sex").score == 0
    by_income = LinearSVC().fit(table[["income"]], approved)
    flipped = table[["income"]].add(np.where(table["sex"] == "m", -1.5, 1.5), axis=0)
    truth = (by_income.predict(flipped) != by_income.predict(table[["income"]])).mean()
    assert model.unfairness(by_income, table, "sex").score == pytest.approx(truth, abs=0.03)


def test_random_counterfactuals_and_several_groups(discrete):
    table, model = discrete
    rows = pd.DataFrame({"group": ["a", "c", "a"], "owns": [0, 1, 1], "job": "x"})
    result = model.unfairness(LinearSVC().fit(table[["owns"]], table["owns"]), rows, "group", num_samples=2000)
    # Under monotone noise, 0.6 of the 0.8 who own nothing in group a would own in group c, and conversely.
    assert result.per_row.tolist() == pytest.approx([0.75, 0.75, 0], abs=0.06)


def test_the_transformer_recovers_the_noise_and_makes_a_pipeline_fair(people, model):
    table, approved, merit = people
    template = make_pipeline(ExogenousFeatures(GRAPH, "sex").set_output(transform="pandas"), LogisticRegression())
    with pytest.raises(NotFittedError):
        template[0].transform(table)
    pipeline = pickle.loads(pickle.dumps(clone(template).fit(table, approved)))
    features = pipeline[0].transform(table)
    assert list(features) == ["age", "income"] and np.corrcoef(features["income"], merit)[0, 1] > 0.99
    assert pipeline.score(table, approved) > 0.7 and model.unfairness(pipeline, table, "sex").score < 1e-6
    assert np.allclose(clone(ExogenousFeatures(model, ["sex"])).fit_transform(table), features)


def test_mean_features_are_the_average_of_drawn_ones(discrete):
    table, model = discrete
    rows = table.drop_duplicates().reset_index(drop=True)
    means = exogenous_features(model, rows, ["group"], discrete="mean")
    draws = exogenous_features(model, rows.loc[rows.index.repeat(3000)], ["group"], discrete="draw")
    assert np.abs(draws.groupby(level=0).mean() - means).max(axis=None) < 0.1


def test_default_features_of_discrete_nodes_do_not_reveal_the_group(discrete):
    table, model = discrete
    pipeline = make_pipeline(ExogenousFeatures(model, "group"), DecisionTreeClassifier(max_depth=6, random_state=0))
    accuracy = pipeline.fit(table[:1000], table["group"][:1000]).score(table[1000:], table["group"][1000:])
    assert accuracy == pytest.approx(1 / 3, abs=0.07)


def test_mistakes_and_unidentified_audits_are_refused(people, model):
    table, approved, _ = people
    classifier = LogisticRegression().fit(table[["income"]], approved)
    with pytest.raises(ValueError, match="values="):
        model.unfairness(classifier, table, "age")
    with pytest.raises(KeyError, match="'income'"):
        model.unfairness(classifier, table.drop(columns="income"), "sex")
    with pytest.raises(KeyError, match="lacks 'sex'"):
        ExogenousFeatures(model, "sex").fit(table).transform(table.drop(columns="sex"))
    with pytest.raises(TypeError, match="predict_proba"):
        model.unfairness(object(), table, "sex")
    confounded = ExogenousFeatures(cnf.CausalGraph(GRAPH, bidirected=[("sex", "income")]), "sex")
    with pytest.raises(cnf.UnidentifiedError):
        confounded.fit(table[:200])
    with pytest.raises(cnf.UnidentifiedError):
        confounded.scm_.unfairness(classifier, table, "sex")


def test_a_frequency_table_is_audited_as_its_repeated_rows():
    tally = pd.DataFrame({"sex": list("ffmm"), "job": [0, 1, 0, 1], "n": [900, 100, 100, 400]})
    scm = cnf.fit(tally, [("sex", "job")], counts="n", progress=False)
    hires = DecisionTreeClassifier().fit(tally[["job"]], tally.job)
    # The chance of the job is 0.1 or 0.8, so 70% of either sex would cross over.
    assert scm.unfairness(hires, tally, "sex", num_samples=5000).score == pytest.approx(0.7, abs=0.02)
