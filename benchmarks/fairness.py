"""The fairness audit on German Credit (the paper's Table 2). Run `python -m benchmarks.fairness`."""

import argparse
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn import metrics
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import pyro_causalnf as cnf
from benchmarks.study import ROOT, Results, markdown, publish, threads
from pyro_causalnf.preprocessing import ExogenousFeatures

LOAN = ["credit_amount", "duration_months"]
MEANS = ["housing", "savings", "checking_status"]
COLUMNS = ["sex", "age", *LOAN, *MEANS]
GRAPH = cnf.CausalGraph(product(["sex", "age"], LOAN + MEANS), blocks=[LOAN, MEANS])
OBSERVED_INPUTS = {"full": COLUMNS, "unaware": COLUMNS[1:], "fair x": ["age"]}
NOISE_INPUTS = {"fair u": "draw", "fair u (means)": "mean"}
FOLDS = range(1, 6)
DRAWS = 100

# F1, accuracy and unfairness in Javaloy, Sánchez-Martín and Valera (2023), Table 2.
PUBLISHED = {
    ("logistic", "full"): "72.3 / 67.0 / 5.84",
    ("logistic", "unaware"): "72.4 / 66.8 / 2.81",
    ("logistic", "fair x"): "59.7 / 54.8 / 0.00",
    ("logistic", "fair u"): "73.1 / 66.5 / 0.00",
    ("SVM", "full"): "76.0 / 69.5 / 6.65",
    ("SVM", "unaware"): "76.8 / 71.0 / 2.78",
    ("SVM", "fair x"): "68.3 / 59.3 / 0.00",
    ("SVM", "fair u"): "77.4 / 69.8 / 0.00",
}


@cache
def split(path: Path, fold: int) -> list[pd.DataFrame]:
    table = pd.read_csv(path)
    return [table[table[f"fold{fold}"] == part] for part in ("train", "test")]


@cache
def causal_model(path: Path, fold: int, variant: str) -> cnf.FlowSCM:
    kinds = dict.fromkeys(MEANS, "categorical")
    train, _ = split(path, fold)
    return cnf.fit(train, GRAPH, kinds=kinds, dequantize=variant == "dequantized", seed=fold, progress=False)


def featurizer(model: cnf.FlowSCM, inputs: str) -> BaseEstimator:
    if inputs in NOISE_INPUTS:
        return ExogenousFeatures(model, "sex", discrete=NOISE_INPUTS[inputs])
    labels = [column for column in OBSERVED_INPUTS[inputs] if column in ("sex", *MEANS)]
    numbers = [column for column in OBSERVED_INPUTS[inputs] if column not in labels]
    return make_column_transformer((OneHotEncoder(sparse_output=False), labels), (StandardScaler(), numbers))


def searched(family: str) -> GridSearchCV:
    grid: dict[str, list] = {"C": [0.2, 0.5, 1.0]}
    if family == "logistic":
        return GridSearchCV(LogisticRegression(class_weight="balanced"), grid)
    return GridSearchCV(SVC(class_weight="balanced"), grid | {"kernel": ["linear", "poly", "rbf", "sigmoid"]})


def audit(path: Path, variant: str, family: str, inputs: str, fold: int) -> dict[str, float]:
    torch.manual_seed(fold)
    (train, test), model = split(path, fold), causal_model(path, fold, variant)
    features = featurizer(model, inputs).fit(train[COLUMNS])
    train_x, test_x = (features.transform(part[COLUMNS]) for part in (train, test))
    classifier = searched(family).fit(train_x, train["good_credit"]).best_estimator_
    truth, labels = test["good_credit"], classifier.predict(test_x)
    scores = {
        "F1": metrics.f1_score(truth, labels),
        "Accuracy": metrics.accuracy_score(truth, labels),
        "Balanced": metrics.balanced_accuracy_score(truth, labels),
        "AUC": metrics.roc_auc_score(truth, classifier.decision_function(test_x)),
    }
    if family == "SVM":  # Platt scaling gives it probabilities
        classifier = CalibratedClassifierCV(classifier, ensemble=False).fit(train_x, train["good_credit"])
    result = model.unfairness(make_pipeline(features, classifier), test[COLUMNS], "sex", num_samples=DRAWS, seed=fold)
    return scores | {"Unfairness": result.score, "Per draw": result.per_draw}


def leak(path: Path, variant: str, inputs: str, fold: int) -> dict[str, float]:
    """How well a forest tells sex from the inputs."""
    torch.manual_seed(fold)
    train, test = split(path, fold)
    forest = RandomForestClassifier(min_samples_leaf=3, random_state=fold)
    pipeline = make_pipeline(featurizer(causal_model(path, fold, variant), inputs), forest)
    guesses = pipeline.fit(train[COLUMNS], train["sex"]).predict_proba(test[COLUMNS])[:, 1]
    return {"AUC for sex": metrics.roc_auc_score(test["sex"], guesses)}


def summarised(runs: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Mean ± standard deviation over folds, times 100."""
    order = {name: rank for rank, name in enumerate(["logistic", "SVM", *OBSERVED_INPUTS, *NOISE_INPUTS])}
    runs = runs.sort_values(keys, key=lambda column: column.map(order))
    groups = runs.groupby(keys, sort=False)[list(runs.select_dtypes("number"))]
    return groups.agg(lambda folds: f"{100 * folds.mean():.1f} ± {100 * folds.std():.1f}").reset_index()


def report(path: Path, audits: pd.DataFrame, leaks: pd.DataFrame) -> dict[str, str]:
    sections = {"leak": markdown(summarised(leaks, ["Model", "Inputs"]))}
    for variant, runs in audits.groupby("Model"):
        table = summarised(runs, ["Classifier", "Inputs"])
        keys = zip(table["Classifier"], table["Inputs"].str.split(" (", regex=False).str[0], strict=True)
        sections[str(variant)] = markdown(table.assign(Published=[PUBLISHED[key] for key in keys]))
    good = np.array([split(path, fold)[1]["good_credit"].mean() for fold in FOLDS])
    sections["baseline"] = (
        f'Always predicting "good" scores F1 {100 * np.mean(2 * good / (1 + good)):.1f} and accuracy '
        f"{100 * good.mean():.1f} on these folds, with balanced accuracy 50, AUC 50 and unfairness 0."
    )
    return sections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data/german/german_causalnf_7col.csv")
    path = parser.parse_args().data
    audits = Results("fairness", ["Model", "Classifier", "Inputs", "fold"])
    leaks = Results("fairness-leak", ["Model", "Inputs", "fold"])
    with threads(1):
        for fold, variant, inputs in product(FOLDS, ["default", "dequantized"], [*OBSERVED_INPUTS, *NOISE_INPUTS]):
            if (variant, inputs) == ("dequantized", "fair u (means)"):
                continue  # dequantising is itself a draw
            for family in ("logistic", "SVM"):
                audits.ensure((variant, family, inputs, fold), partial(audit, path, variant, family, inputs, fold))
            if inputs in NOISE_INPUTS or (inputs != "full" and variant == "default"):
                leaks.ensure((variant, inputs, fold), partial(leak, path, variant, inputs, fold))
    publish("fairness", report(path, audits.table(), leaks.table()), quick=False)


if __name__ == "__main__":
    main()
