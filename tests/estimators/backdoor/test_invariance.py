"""Answers do not depend on the order of rows, columns or edges, nor on other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_causalnf as cnf
from pyro_causalnf.estimators.backdoor.ordering import column_order

pytestmark = pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")

A, *NOISE = np.random.default_rng(0).standard_normal((7, 400))
Z = np.c_[A, A**2 + 0.3 * NOISE[0], NOISE[1] > 0]
X = np.c_[A + NOISE[2], A + NOISE[3] > 0]
Y = np.c_[X.sum(1) + Z[:, 1] + 0.5 * NOISE[4], np.abs(X[:, 0]) - Z[:, 2] + 0.5 * NOISE[5]]
QUICK = {"steps": 10, "refine_steps": 2}


def densities(forms, rows=slice(None), columns=(slice(None),) * 3):
    """Fit to the data in some order, and score the first rows with each part that the estimand depends on."""
    x, y, z = (torch.tensor(block[:, own]) for block, own in zip((X, Y, Z), columns, strict=True))
    vba = cnf.VariationalBackdoor(forms, forms, "linear", forms).fit(x=x[rows], y=y[rows], z=z[rows], **QUICK)
    parents = {"x": x[:20], "z": z[:20]}
    scored = [(vba.prior, z), (vba.decoder, y), (vba.observational, y)]
    return torch.stack([part(parents).log_prob(value[:20]) for part, value in scored])


@pytest.mark.parametrize("forms", ["auto", "mixture", "flow"])
@settings(max_examples=2)
@given(st.integers(0, 2**32))
def test_the_order_of_rows_and_columns_does_not_change_the_fit(forms, seed):
    rng = np.random.default_rng(seed)
    shuffled = densities(forms, rng.permutation(400), [[1, 0], [1, 0], rng.permutation(3)])
    torch.testing.assert_close(shuffled, densities(forms), atol=1e-3, rtol=0)


def test_rows_sorted_by_the_treatment_give_the_same_answers():
    def answers(rows):
        vba = cnf.VariationalBackdoor("mixture", "mlp", observational=None).fit(
            x=X[rows], y=Y[rows], z=Z[rows], **QUICK
        )
        return vba.refine(x=X[rows], y=Y[rows], steps=5).log_prob(Y[:20], X[:20]), vba.sample(X[:20], seed=0)

    torch.testing.assert_close(answers(X[:, 1].argsort()), answers(slice(None)), atol=0, rtol=0)


def test_the_order_of_a_tables_rows_columns_and_edges_does_not_matter():
    table = pd.DataFrame({"b": Z[:, 0], "a": Z[:, 1], "c": np.where(Z[:, 2], "u", "v"), "t": X[:, 1], "y": Y[:, 0]})
    edges = [(cause, effect) for cause in "bac" for effect in "ty"] + [("t", "y")]

    def answers(table, edges, **options):
        return cnf.fit_backdoor(table, edges, "t", "y", **QUICK, **options).log_prob(table.sort_index()[:20], {"t": 1})

    expected, upended = answers(table, edges), table.sort_values(["t", "c"], ascending=False).iloc[:, ::-1]
    np.testing.assert_allclose(answers(upended, edges[::-1]), expected, atol=1e-3)
    np.testing.assert_allclose(answers(table, edges, adjust=["c", "b", "a"]), expected, atol=1e-3)


@pytest.mark.parametrize(
    "effect", [lambda a, e: a**2 + e / 3, lambda a, e: np.sin(3 * a) + e / 5, lambda a, e: np.exp(a) * e, np.greater]
)
def test_a_cause_is_modelled_before_its_effect(effect):
    cause, noise = np.random.default_rng(1).standard_normal((2, 2000))
    value = torch.tensor(np.c_[effect(cause, noise if effect is not np.greater else noise / 3), cause])
    assert column_order(value, value[:, :0]) == [1, 0]


def test_a_seed_holds_while_another_thread_draws_from_the_global_generator():
    def answers(_=None):
        vba = cnf.VariationalBackdoor("mixture", "vae", "mlp", "linear").fit(x=X, y=Y, z=Z, simulate=False, **QUICK)
        return vba.log_prob(Y[:20], X[:20]), vba.sample(X, seed=0), vba.observational_sample(X, seed=0)

    def draw():
        while not done.wait(0.001):
            torch.randn(3)

    alone, done = answers(), threading.Event()
    with ThreadPoolExecutor(3) as pool:
        pool.submit(draw)
        try:
            torch.testing.assert_close(list(pool.map(answers, range(2))), [alone] * 2, atol=0, rtol=0)
        finally:
            done.set()
