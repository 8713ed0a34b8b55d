"""What is estimated, and how, follows from what is known. Where it is not known, the answer holds either way."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.special import expit

import pyro_causalnf as cnf
from pyro_causalnf.mechanisms import Mechanism

T = ("y", {"t": 1}, {"t": 0})


def potential_outcomes(seed, n=3000):
    """The treatment doubles the noise, so rows picked by their outcome have another effect than the rest."""
    rng = np.random.default_rng(seed)
    z, u = rng.normal(size=(2, n))
    t = (rng.random(n) < expit(z)) * 1
    return pd.DataFrame({"z": z, "t": t, "y": z + u + t * (1 + u), "gain": 1 + u, "luck": rng.random(n)})


@pytest.fixture(scope="module")
def study(fit):
    table = potential_outcomes(0)
    return fit(table), table


SELECTIONS = {
    "a threshold": lambda rows: rows.y > 1,
    "several conditions": lambda rows: (rows.y > 1) & (rows.t == 1) & (rows.z < 1),
    "a slanted rule": lambda rows: rows.y > rows.z + 1,
    "a lottery": lambda rows: rows.luck < expit(rows.y),
    "a weak lottery": lambda rows: rows.luck < expit(0.15 * rows.y),
    "five rows": lambda rows: rows.y.rank() <= 5,
    "a baseline rule": lambda rows: np.sin(5 * rows.z) > 0,
    "chance": lambda rows: rows.luck < 0.5,
}


@pytest.mark.parametrize("rule", SELECTIONS.values(), ids=SELECTIONS)
def test_the_effect_is_that_of_the_rows_however_they_were_picked(study, near, rule):
    (scm, table), new = study, potential_outcomes(1)
    widest = 0.7 if rule(table).sum() < 20 else 0.3
    near(scm.effect(table, *T, among=rule), table.gain[rule(table)].mean(), widest)
    for rows in (table[rule(table)], new[rule(new)]):
        near(scm.effect(rows, *T), rows.gain.mean(), widest)


def test_groups_that_nodes_define_need_no_allowance(study):
    scm, table = study
    for among in (table.t == 1, (table.t == 1) & table.z.between(-1, 1)):
        effect = scm.effect(table, *T, among=among)
        assert effect.basis.endswith("doubly robust")
        assert effect.low == scm.effect(table, *T, among=among, selected_on_outcome=False).low
    assert scm.effect(table, *T, by=table.y > 1).basis.endswith("given each row's outcome")


def test_a_baseline_trait_outside_the_graph_keeps_its_own_effect(fit, near):
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"t": rng.integers(2, size=3000), "sex": rng.integers(2, size=3000)})
    table["y"] = table.sex * (1 + 2 * table.t) + rng.normal(size=3000)
    scm = fit(table, [("t", "y")])
    unsaid = scm.effect(table, *T, by="sex")
    assert unsaid.estimate.tolist() == pytest.approx([0, 2], abs=0.2) and "selected_on_outcome" in unsaid.basis
    near(scm.effect(table, *T, by="sex", selected_on_outcome=False), [0, 2], 0.07)


def test_the_fitted_table_is_known_by_its_rows(study):
    scm, table = study
    shuffled = table.assign(y=table.y.sample(frac=1, random_state=0).to_numpy())
    assert scm.check(shuffled).held_out and scm.check(potential_outcomes(1)).held_out
    assert not scm.check(table[1:]).held_out and not scm.check(table[:600]).held_out
    full, short = scm.effect(table, *T), scm.effect(table[1:], *T)
    assert short.basis.endswith("doubly robust")
    assert (short.low, short.high) == pytest.approx((full.low, full.high), abs=0.01)


def test_whole_weights_are_never_counts(fit):
    rng = np.random.default_rng(3)
    table = pd.DataFrame({"z": np.repeat(np.arange(10), 20), "t": np.arange(200) % 2, "y": np.arange(200) // 2 % 10})
    table["w"] = rng.integers(500, 5000, 200)
    effect = fit(table, weights="w").effect(table, *T)
    assert effect.standard_error == pytest.approx(
        2 * table.y.std() / (table.w.sum() ** 2 / (table.w**2).sum()) ** 0.5, rel=0.2
    )


def test_counts_and_weights_together_equal_the_repeated_rows(table, fit):
    rows = pd.DataFrame({"z": table.z > 0, "t": table.t, "y": table.y > 0.5, "w": 1 + 2 * (table.index % 2)})
    tally = rows.value_counts().reset_index()
    long, model = fit(rows, weights="w").effect(rows, *T), fit(tally, weights="w", counts="count")
    for short in (model.effect(tally, *T), fit([tally], weights="w", counts="count").effect(tally, *T)):
        assert (short.low, short.high) == pytest.approx((long.low, long.high), abs=0.003)
    assert model.setup.rows == 3000 and model.check(tally).rows > 1500


@pytest.mark.parametrize("counts", [[0.5] * 3000, [-1] * 3000])
def test_counts_must_count(table, fit, counts):
    with pytest.raises(ValueError, match="counts must"):
        fit(table, counts=counts)


class Line(Mechanism):
    def __init__(self, slope):
        super().__init__(["t"], cnf.Domain())
        self.slope = slope

    def forward(self, values):
        return dist.Normal(self.slope * values["t"], 1.0)


def test_a_stated_mechanism_is_exact_and_one_with_weights_is_not(fit):
    t, noise = np.random.default_rng(4).normal(size=(2, 1500))
    table = pd.DataFrame({"t": t, "y": 2 * t + 3 * noise})
    scm = fit(table, [("t", "y")])
    for stated in (Line(5.0), lambda parents: dist.Delta(5 * parents["t"])):
        effect = scm.replace("y", stated).effect(table, *T)
        assert (effect.low, effect.high) == pytest.approx((5, 5))
    trained = scm.replace("y", Line(torch.nn.Parameter(torch.tensor(2.0)))).effect(table, *T)
    assert trained.estimate == pytest.approx(2)
    assert trained.standard_error == pytest.approx(stats.linregress(t, table.y).stderr, rel=0.15)


def test_weights_that_were_trained_further_lose_their_old_posterior(fit):
    t, noise = np.random.default_rng(5).normal(size=(2, 20_000))
    scm = fit(pd.DataFrame({"t": t, "y": t + noise}), [("t", "y")])
    few = pd.DataFrame({"t": t[:200], "y": 3 * t[:200] + noise[:200]})
    values, mechanism = scm.encode(few), scm.mechanism("y").requires_grad_()
    optimizer = torch.optim.Adam(mechanism.parameters(), 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        (-mechanism(values).log_prob(values["y"]).mean()).backward()
        optimizer.step()
    assert scm.effect(few, *T).standard_error >= 0.85 * stats.linregress(few.t, few.y).stderr
    with pytest.raises(ValueError, match="'y' were trained further"):
        scm.effect(few[["t"]], *T)


def test_missing_cells_in_the_fit_widen_intervals_on_other_rows(table, fit):
    whole, new = table.head(800), table[["z"]].tail(800).assign(z=0.0)
    holed = whole.assign(z=whole.z.mask(np.random.default_rng(6).random(800) < 0.5))
    assert fit(holed).effect(new, *T).standard_error > 1.1 * fit(whole).effect(new, *T).standard_error


def test_an_effect_that_the_graph_rules_out_is_exactly_zero(scm, table):
    for effect in (scm.effect(table, "z", *T[1:], by="g"), scm.effect(table, "y", {"t": 1}, {"t": 1})):
        assert not effect.to_frame().to_numpy().any()


def test_an_arm_without_events_gets_the_exact_binomial_bound(fit):
    table = pd.DataFrame({"t": np.arange(400) % 2, "y": (np.arange(400) % 2 == 0) & (np.arange(400) < 40)})
    arms = fit(table, [("t", "y")]).effect(table, *T).arms
    assert arms.high["do"] == pytest.approx(stats.binomtest(0, 200).proportion_ci().high, rel=0.15)


@pytest.mark.parametrize("node", ["y", "t"])
def test_a_column_that_never_varied_is_refused(table, fit, node):
    rows = table.head(200).assign(**{node: 0})
    with pytest.raises(ValueError, match=f"'{node}' is 0 in every fitted row"):
        fit(rows).effect(rows, *T)


def test_results_say_what_was_compared(scm, table):
    scenarios = {
        "z + 0.5 versus no intervention": {"z": lambda z: z + 0.5},
        "z * 0.9 versus": {"z": lambda z: 0.9 * z},
        "z = tanh(z)": {"z": np.tanh},
        "t = a value per row": {"t": table.t},
        "t ~ {0: 0.5, 1: 0.5}": {"t": {0: 0.5, 1: 0.5}},
    }
    for text, do in scenarios.items():
        assert text in scm.effect(table, "y", do, method="model").title
    assert "outcome" not in scm.effect(table[["z"]].head(), *T, per_row=True).basis


def test_too_many_doses_are_refused_before_any_work(scm, table, monkeypatch):
    monkeypatch.setattr(type(scm), "propagate", None)
    with pytest.raises(ValueError, match=r"5,000 averages.*fewer doses"):
        scm.dose_response(table, "y", "z", np.linspace(-1, 1, 5000))
