import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import pyro_causalnf as cnf

T = ("y", {"t": 1}, {"t": 0})
GRAPH = [("t", "k"), ("t", "m"), ("k", "m"), ("t", "y"), ("k", "y"), ("m", "y")]


@pytest.fixture(scope="module")
def chain(fit):
    """The paths to y carry: t 0.5, t-k 2, t-m -3, t-k-m 6."""
    u = np.random.default_rng(0).normal(size=(4, 2000))
    table = pd.DataFrame({"t": (u[0] > 0) * 1}).assign(
        k=lambda x: 2 * x.t + u[1], m=lambda x: x.k - x.t + u[2], y=lambda x: 0.5 * x.t + x.k + 3 * x.m + u[3]
    )
    return fit(table, GRAPH), table


@pytest.mark.parametrize(
    ("options", "part"),
    [
        ({}, 0.5),
        ({"mediators": "m"}, 2.5),
        ({"mediators": ["k"]}, -2.5),
        ({"paths": [["t", "k", "y"]]}, 2),
        ({"paths": [["t", "k", "m", "y"], ["t", "y"]]}, 6.5),
    ],
)
def test_linear_paths_carry_the_products_of_their_slopes(chain, near, options, part):
    scm, table = chain
    near(scm.mediation(table, *T, **options), [5.5, part, 5.5 - part], 0.5)


def test_natural_effects_under_an_interaction(fit, near):
    u = np.random.default_rng(1).normal(size=(3, 2000))
    table = pd.DataFrame({"t": (u[0] > 0) * 1}).assign(
        m=lambda x: 1 + 2 * x.t + u[1], y=lambda x: x.t + x.m + x.t * x.m + u[2]
    )
    near(fit(table, [("t", "m"), ("m", "y"), ("t", "y")]).mediation(table, *T), [6, 2, 4], 0.15)


def test_residuals_restore_an_interaction_that_the_model_lacks(fit, near):
    u = np.random.default_rng(3).normal(size=(3, 2000))
    plain = pd.DataFrame({"t": (u[0] > 0) * 1}).assign(m=lambda x: x.t + u[1], y=lambda x: x.t + x.m + u[2])
    table = plain.assign(y=plain.y + plain.t * plain.m)
    graph = [("t", "m"), ("m", "y"), ("t", "y")]
    scm = fit(table, graph).replace("y", fit(plain, graph).mechanism("y"))
    near(scm.mediation(table, *T), [3, 1, 2], 0.1)
    near(scm.mediation(table, *T, paths=[["t", "m", "y"]]), [3, 1, 2], 0.1)
    near(scm.mediation(table, *T, method="model"), [2, 1, 1], 0.1)
    near(scm.mediation(table.drop(columns="m"), *T), [2, 1, 1], 0.1)
    with pytest.raises(ValueError, match="no values of 'm'"):
        scm.mediation(table.drop(columns="m"), *T, method="robust")


def test_the_correction_adds_no_path_that_the_graph_lacks(fit, near):
    rng = np.random.default_rng(4)
    t, g = rng.integers(2, size=(2, 1500))
    m = np.where(rng.random(len(t)) < 0.2 + 0.5 * t, "c", rng.choice(["a", "b"], len(t)))
    table = pd.DataFrame({"t": t, "m": m, "y": 2 * (m == "c") + rng.normal(size=len(t))})
    parts = fit(table, [("t", "m"), ("m", "y")]).mediation(table, *T, by=g)
    assert "doubly robust" in parts.basis
    assert parts.estimate["direct"].tolist() == pytest.approx([0, 0], abs=1e-9)
    near(parts, [1, 1, 0, 0, 1, 1], 0.12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mediators": "y"}, "must lie between"),
        ({"paths": [["t", "m", "k", "y"]]}, "'m' -> 'k'"),
        ({"paths": [["k", "y"]]}, "start at a treatment"),
        ({"paths": ["t", "y"]}, "list of lists"),
    ],
)
def test_mistaken_paths_are_named(chain, options, message):
    scm, table = chain
    with pytest.raises((ValueError, TypeError), match=message):
        scm.mediation(table, *T, **options)


def test_a_confounded_mediator_is_refused(chain, fit):
    table = chain[1]
    scm = fit(table, cnf.CausalGraph([("t", "m"), ("m", "y"), ("t", "y")], bidirected=[("m", "y")]))
    with pytest.raises(cnf.UnidentifiedError, match="by path"):
        scm.mediation(table, *T)


def test_probabilities_of_causation_match_a_count_of_both_worlds(fit, near):
    rng = np.random.default_rng(2)
    z, rank = rng.normal(size=400_000), rng.random(400_000)
    t = rng.random(len(z)) < expit(z)
    treated, control = rank < expit(z + 0.5), rank < expit(z - 1)
    caused = treated & ~control
    truth = [caused[t & treated].mean(), caused[~t & ~control].mean(), caused.mean()]
    table = pd.DataFrame({"z": z, "t": t, "y": np.where(t, treated, control)}).head(4000)
    near(fit(table).attribution(table, *T), truth, 0.03)


def test_attribution_needs_an_event(scm, table):
    with pytest.raises(ValueError, match="event="):
        scm.attribution(table, *T)
