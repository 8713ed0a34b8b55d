import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf

pytestmark = pytest.mark.filterwarnings("error::pyro_causalnf.CausalWarning")

TRIANGLE = [("z", "t"), ("z", "y"), ("t", "y")]


def study(rng, assign, graph=TRIANGLE):
    z = rng.normal(size=1500)
    t = assign(z, rng.normal(size=1500))
    data = pd.DataFrame({"z": z, "t": t, "y": z + t + rng.normal(size=1500)})
    return cnf.fit(data, graph, progress=False), data


def test_values_outside_the_data_warn_at_the_callers_line(chain_model, chain):
    with pytest.warns(cnf.CausalWarning, match="'a' is set to 50, outside the data") as caught:
        chain_model.sample(10, {"a": 50})
    assert [warning.filename for warning in caught] == [__file__]
    for do in (lambda a: a + 3, chain.a.mask(chain.index == 1234, 99)):
        with pytest.warns(cnf.CausalWarning, match="'a' is set to"):
            chain_model.counterfactual(chain, {"a": do})
    with pytest.warns(cnf.CausalWarning, match="values of 'c' lie far outside"):
        chain_model.counterfactual(chain.assign(c=500.0), {"a": 0})


def test_a_fraction_for_whole_numbers_warns_and_is_kept(mixed_model, mixed):
    with pytest.warns(cnf.CausalWarning, match="'visits' is set to 2.5"):
        assert (mixed_model.counterfactual(mixed, {"visits": 2.5}).visits == 2.5).all()


def test_impossible_observations_warn(mixed_model, mixed):
    with pytest.warns(cnf.CausalWarning, match="'pay' holds -5"):
        assert np.isneginf(mixed_model.log_prob(mixed.assign(pay=-5.0))).all()


@pytest.mark.parametrize("assign", [lambda z, u: (z + 0.2 * u > 0).astype(int), lambda z, u: z + 0.1 * u])
def test_poor_overlap_warns_unless_nothing_changes(rng, assign):
    model, data = study(rng, assign)
    with pytest.warns(cnf.CausalWarning, match="overlap.*'t'.*'z'"):
        model.counterfactual(data, {"t": 1})
    with pytest.warns(cnf.CausalWarning, match="overlap.*'t'.*'z'"):
        model.sample(100, {"t": 1})
    model.counterfactual(data, {"t": data.t})
    model.counterfactual(data[(data.z - 0.1).abs() < 0.1], {"t": 0})


@pytest.mark.parametrize(
    ("assign", "graph"),
    [
        (lambda z, u: (z + u > 0).astype(int), TRIANGLE),
        (lambda z, u: (u > 2.4).astype(int), TRIANGLE),
        (lambda z, u: z + u, TRIANGLE),
        (lambda z, u: z + 0.1 * u, [("z", "t"), ("t", "y")]),
    ],
    ids=["confounded", "rare but random", "continuous", "no back door"],
)
def test_ordinary_queries_are_quiet(rng, assign, graph):
    model, data = study(rng, assign, graph)
    assert (model.counterfactual(data, {"t": 1}).t == 1).all()


def test_an_atom_that_such_rows_never_reach_is_poor_overlap():
    rng = np.random.default_rng(0)
    smoked = rng.integers(1, 41, 3000)
    change = np.where((smoked >= 20) & (rng.random(3000) < 0.3), -20, np.round(rng.normal(0, 8, 3000)))
    table = pd.DataFrame({"smoked": smoked, "change": change, "y": 0.1 * smoked + rng.normal(size=3000)})
    scm = cnf.fit(table, [("smoked", "change"), ("smoked", "y"), ("change", "y")], progress=False)
    scm.counterfactual(table[table.smoked > 25], {"change": -20})
    with pytest.warns(cnf.CausalWarning, match="Poor overlap"):
        scm.counterfactual(table[table.smoked < 12], {"change": -20})
