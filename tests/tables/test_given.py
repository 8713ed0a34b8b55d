"""`sample(given=)`, against Gaussian conditioning and enumeration."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch

import pyro_causalnf as cnf

pytestmark = pytest.mark.filterwarnings("error::pyro_causalnf.CausalWarning")


def moments(column):
    return column.mean(), column.var()


def test_evidence_tells_about_causes_and_effects(chain_model):
    drawn = chain_model.sample(4000, given={"b": 2.5}, seed=0)
    assert (drawn.b == 2.5).all() and drawn.a.nunique() > 3900
    assert moments(drawn.a) == pytest.approx((1, 1 / 5), abs=0.03)
    assert moments(drawn.d) == pytest.approx((2.5, 2), abs=0.15)
    pd.testing.assert_frame_equal(drawn, chain_model.sample(4000, given={"b": 2.5}, seed=0))


def test_evidence_does_not_pass_back_through_a_set_value(chain_model):
    drawn = chain_model.sample(20_000, {"b": 1.0}, given={"d": 3.0}, seed=0)
    assert moments(drawn.a) == pytest.approx((0, 1), abs=0.08)
    assert moments(drawn.c) == pytest.approx((2, 1 / 2), abs=0.06)


def test_evidence_passes_back_through_a_function(chain_model):
    # c = -2a + 1 + two noises.
    drawn = chain_model.sample(3000, {"b": lambda b: 1 - b}, given={"c": 4.0}, seed=0)
    assert moments(drawn.a) == pytest.approx((-1, 1 / 3), abs=0.06)
    assert moments(drawn.b) == pytest.approx((3.5, 5 / 6), abs=0.1)


@pytest.mark.parametrize("family", [dist.Normal, torch.distributions.Normal])
def test_evidence_updates_a_random_intervention(chain_model, family):
    drawn = chain_model.sample(3000, {"b": family(0.0, 1.0)}, given={"c": 2.0}, seed=0)
    assert moments(drawn.b) == pytest.approx((1, 1 / 2), abs=0.06)
    assert moments(drawn.a) == pytest.approx((0, 1), abs=0.1)


def test_values_per_row_and_evidence_upstream(chain_model):
    a, c = np.repeat([-1.0, 1.0], 10_000), np.tile([0.0, 2.0], 10_000)
    drawn = chain_model.sample(20_000, {"c": c}, given={"a": pd.Series(a, index=np.arange(20_000)[::-1])}, seed=0)
    assert moments(drawn.b - 2 * a) == pytest.approx((0, 1), abs=0.1)
    assert moments(drawn.d - c) == pytest.approx((0, 1), abs=0.1)


def test_labels_against_enumeration(mixed_model):
    lottery = {False: 0.8, True: 0.2}
    evidence = {"colour": "red", "grade": "high"}
    joint = [
        chance * np.exp(mixed_model.marginal_log_prob(evidence, list(evidence), {"t": t}).iloc[0])
        for t, chance in lottery.items()
    ]
    drawn = mixed_model.sample(4000, {"t": lottery}, given=evidence, outcomes=["t", "colour"], seed=0)
    assert list(drawn) == ["t", "colour"] and (drawn.colour == "red").all()
    assert drawn.t.mean() == pytest.approx(joint[1] / sum(joint), abs=0.03) and drawn.t.mean() > 0.4


def test_evidence_counts_among_the_outcomes_to_identify(chain):
    graph = cnf.CausalGraph([("a", "b"), ("b", "c")], bidirected=[("b", "c")])
    model = cnf.fit(chain[:500], graph, progress=False)
    assert len(model.sample(5, {"b": lambda b: b + 0.1}, outcomes=["a"])) == 5
    with pytest.raises(cnf.UnidentifiedError):
        model.sample(5, {"b": lambda b: b + 0.1}, given={"c": 0.0}, outcomes=["a"])


@pytest.mark.parametrize(
    ("do", "given", "error", "message"),
    [
        ({"t": True}, {"t": True}, ValueError, "'t' is in both do and given"),
        (None, {"visits": 2.5}, ValueError, "'visits' cannot be 2.5"),
        (None, {"pay": -1.0}, ValueError, "'pay' cannot be -1"),
        (None, {"colour": "pink"}, ValueError, "pink"),
        (None, {"color": "red"}, KeyError, "Did you mean 'colour'"),
        (None, {"y": np.nan}, ValueError, "missing value"),
        (None, {"y": [1.0, 2.0]}, ValueError, "one entry per row"),
        (None, {"y": lambda y: y > 0}, TypeError, "no function or distribution"),
        ({"z": dist.Normal(torch.zeros(5), 1.0)}, {"y": 0.0}, ValueError, "one distribution for all rows"),
    ],
)
def test_mistakes_are_named(mixed_model, do, given, error, message):
    with pytest.raises(error, match=message):
        mixed_model.sample(5, do, given=given)


def test_evidence_that_the_intervention_rules_out(chain_model):
    exact = chain_model.replace("c", lambda parents: dist.Delta(parents["b"]))
    with pytest.raises(ValueError, match="no probability to the given value of 'c'"):
        exact.sample(5, {"b": 1.0}, given={"c": 2.0})


def test_far_evidence_warns(chain_model):
    with pytest.warns(cnf.CausalWarning, match="'b' is given as 20, outside the data"):
        assert chain_model.sample(200, given={"b": 20.0}, seed=0).a.mean() == pytest.approx(8, abs=0.3)
    with pytest.warns(cnf.CausalWarning, match="almost never show the given value of 'c'"):
        chain_model.sample(200, {"b": -3.0}, given={"c": 4.0}, seed=0)
