import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from pyro.distributions import Normal
from scipy import stats

import pyro_causalnf as cnf
from pyro_causalnf.diagnostics.checks.sharp_tests import between_groups, conditions, scan
from pyro_causalnf.diagnostics.checks.smooth_tests import association, basis, residuals, uniformity

CHAIN = [("a", "b"), ("b", "c")]


def chain(n, seed, skip=0.0):
    rng = np.random.default_rng(seed)
    a, noise_b, noise_c = rng.normal(size=(3, n))
    b = 2 * a + noise_b
    return pd.DataFrame({"a": a, "b": b, "c": b + skip * a + noise_c})


def flagged(result):
    found = result.tests[result.tests["flagged"]]
    return set(zip(found["node"], found["test"], found["other"].fillna(""), strict=True))


@pytest.fixture(scope="module")
def model():
    return cnf.fit(chain(1000, 0), CHAIN, progress=False)


def test_p_values_are_uniform_under_the_null():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(300):
        noise, parent, other = rng.standard_t(2, size=(3, 200))
        stack = basis(parent + other, 3)[None]
        p_values.append(
            [
                association(basis(noise, 2), stack, basis(parent, 3)).p_value(200)[0],
                uniformity(rng.random(200)).p_value(200),
            ]
        )
    assert (stats.kstest(p_values, "uniform").pvalue > 0.01).all()


@pytest.mark.parametrize(("seed", "held_out"), [(0, False), (1, True)])
def test_a_right_model_passes_with_the_closed_form_fit(model, seed, held_out):
    result = model.check(chain(1000, seed))
    assert result.passed and result.held_out == held_out and "No findings" in repr(result)
    assert result.to_frame().loc["b", "log_density"] == pytest.approx(-stats.norm.entropy(), abs=0.1)
    assert result.fit["gain"].tolist() == pytest.approx([0, np.log(5) / 2, np.log(6) / 2], abs=0.12)


def test_many_new_rows_do_not_turn_estimation_error_into_findings():
    assert cnf.fit(chain(150, 0), CHAIN, progress=False).check(chain(30_000, 1)).passed


def test_a_missing_edge_is_named():
    table = chain(1000, 0, skip=0.7)
    result = cnf.fit(table, CHAIN, progress=False).check(table)
    assert ("c", "other nodes", "a") in flagged(result)
    assert len(result.findings) == 1 and "'a' and 'c'" in result.findings[0]
    assert result.to_frame()["flagged"].tolist() == [False, False, True]


def test_a_hidden_cause_of_discrete_nodes_is_named_until_it_is_declared():
    hidden, *noise = np.random.default_rng(0).normal(size=(5, 1000))
    scores = np.array([hidden + noise[0], noise[1], noise[2]])
    table = pd.DataFrame({"colour": np.array(["r", "g", "b"])[scores.argmax(0)], "ill": hidden > noise[3], "k": 1})
    result = cnf.fit(table, cnf.CausalGraph(nodes=table), progress=False).check(table)
    assert "'colour' and 'ill'" in result.findings[0]
    assert (
        cnf.fit(table, cnf.CausalGraph(nodes=table, bidirected=[("colour", "ill")]), progress=False).check(table).passed
    )


@pytest.mark.parametrize(
    ("equation", "expected"),
    [
        (lambda parents: dist.Normal(parents["b"], 1.0), None),
        (lambda parents: dist.Normal(parents["b"], 1.4), ("c", "calibration", "")),
        (lambda parents: dist.Normal(0.8 * parents["b"], 1.1), ("c", "parents", "b")),
    ],
)
def test_hand_written_mechanisms_are_checked_too(model, equation, expected):
    assert flagged(model.replace("c", equation).check(chain(1000, 1))) == ({expected} if expected else set())


def test_gaps_weights_and_experiments_raise_no_false_alarm(model):
    table, rng = chain(2000, 2), np.random.default_rng(0)
    assert model.check(table.assign(a=table["a"].mask((table["b"] > 0) & (rng.random(2000) < 0.6)))).passed
    chance = np.where(table["c"] > table["b"], 1.0, 0.3)
    biased = table.assign(weight=1 / chance)[rng.random(2000) < chance]
    assert model.check(biased, weights="weight").passed and not model.check(biased).passed
    was_set = np.arange(2000) < 600
    mixed = table.assign(c=table["c"].mask(was_set, 3.0))
    assert model.check(mixed, intervened={"c": was_set}).passed and not model.check(mixed).passed


def test_mistakes_are_named(model):
    with pytest.raises(KeyError, match="'c'"):
        model.check(chain(100, 1).drop(columns="c"))
    with pytest.raises(ValueError, match="at least 30 rows"):
        model.check(chain(5, 1))
    with pytest.raises(ValueError, match="alpha"):
        model.check(chain(100, 1), alpha=5)


def test_a_mechanism_that_is_worse_than_ignoring_its_parents_is_flagged():
    x, y = np.random.default_rng(0).normal(size=(2, 500))
    table = pd.DataFrame({"x": x, "y": y})
    scm = cnf.fit(table, [("x", "y")], progress=False).replace("y", lambda parents: Normal(parents["x"], 1.0))
    result = scm.check(table)
    assert result.fit.gain["y"] == pytest.approx(-0.5, abs=0.15)
    assert any("worse than if it ignored" in finding for finding in result.findings)


def too_simple(term, n=2000):
    """A model whose outcome is linear, and rows in which it has one more term."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "z", "w"]).eval("w = w + z")
    table = table.assign(code=rng.integers(40, size=n), day=rng.uniform(0, 3650, n), arm=rng.choice(list("abc"), n))
    table["y"] = 20 * table.x + term(table) + rng.normal(size=n)
    graph = [(parent, "y") for parent in table.columns[:-1]]
    return cnf.fit(table, graph, mechanisms={"y": lambda p: Normal(20 * p["x"], 1.0)}, progress=False), table


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        (lambda rows: 0.4 * np.sin(rows.code**2), "differs between values of 'code'"),
        (lambda rows: 0.5 * np.sin(2 * np.pi * rows.day / 365), "differs between values of 'day'"),
        (lambda rows: 1.5 * (rows.arm == "b") * (rows.x > 0) * (rows.z < 0), "where arm = 'b' and x > "),
        (lambda rows: 18.0 * (rows.index == 7), "in row 7, far from what its parents predict"),
    ],
)
def test_what_a_line_misses_is_named(term, expected):
    scm, table = too_simple(term)
    assert expected in scm.check(table, outcome="y").relevant_findings[0]


def test_findings_that_bear_on_the_effect_come_first():
    scm, table = too_simple(lambda rows: 0.4 * np.sin(rows.code**2))
    whole, focused = scm.check(table), scm.check(table, treatment="arm", outcome="y")
    assert "'w' and 'z'" in whole.findings[0] and whole.relevant_findings == whole.findings
    assert focused.findings == [*focused.relevant_findings, whole.findings[0]] and len(focused.relevant_findings) == 1
    assert "bear on the effect of 'arm' on 'y'" in repr(focused) and "Other findings" in repr(focused)
    assert len(scm.check(table, treatment="w", outcome="y").relevant_findings) == 2
    with pytest.raises(KeyError, match="'amr'"):
        scm.check(table, treatment="amr")
    with pytest.raises(ValueError, match="both the treatment and the outcome"):
        scm.check(table, treatment="y", outcome="y")


@pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")
def test_a_wild_cell_is_named_once_on_fitted_and_new_rows(model):
    table = chain(1000, 1)
    table.loc[5, "a"] = -999
    for scm in (model, cnf.fit(table, CHAIN, progress=False)):
        wild = scm.check(table).tests.query("test == 'wild cells'")
        assert wild["node"].tolist() == ["a"] and wild["where"].iloc[0].startswith("-999 in row 5,")


def test_a_loss_that_one_row_makes_is_flagged():
    x, y = np.random.default_rng(0).normal(size=(2, 500))
    table = pd.DataFrame({"x": np.r_[2.9, x.clip(max=2.5)[1:]], "y": y})
    spiked = {"y": lambda parents: Normal(30.0 * (parents["x"] > 2.8), 1.0)}
    result = cnf.fit(table, [("x", "y")], mechanisms=spiked, progress=False).check(table)
    assert ("y", "held-out gain", "") in flagged(result)


def test_the_cost_of_estimating_idle_slopes_is_no_finding():
    for seed in range(4):
        rows = pd.DataFrame(np.random.default_rng(seed).normal(size=(2100, 9)), columns=list("abcdefghy"))
        scm = cnf.fit(rows[:100], [(parent, "y") for parent in "abcdefgh"], progress=False)
        assert ("y", "held-out gain", "") not in flagged(scm.check(rows[100:]))


def test_the_sharp_tests_keep_their_level():
    rng, alarms = np.random.default_rng(0), []
    for _ in range(100):
        columns = {"x": rng.standard_t(2, 120), "code": rng.integers(20, size=120), "rare": rng.random(120) < 0.05}
        place, given = basis(rng.normal(size=120), 1), basis(columns["x"], 3)
        offered = conditions(columns, {"x": True, "code": False, "rare": True})
        boxes = [test.p_value(120) * choices for _, test, choices in scan(place, given, offered)]
        alarms.append([*boxes, between_groups(residuals(place, given), columns["code"]).p_value(120)])
    assert (np.mean(np.array(alarms) < 0.1, axis=0) <= 0.15).all()


def test_effects_per_level_raise_no_false_alarm_on_their_own_rows():
    rng = np.random.default_rng(0)
    code, t = rng.integers(400, size=3000), rng.integers(2, size=3000)
    table = pd.DataFrame({"code": code, "t": t, "y": t + 2 * rng.normal(size=400)[code] + rng.normal(size=3000)})
    assert cnf.fit(table, [("code", "y"), ("t", "y")], progress=False).check(table, outcome="y").relevant_findings == []


def test_an_exact_total_passes_until_a_row_breaks_it():
    table = pd.DataFrame(np.random.default_rng(0).lognormal(size=(300, 2)), columns=["a", "b"]).eval("total = a + b")
    scm = cnf.fit(table, [("a", "total"), ("b", "total")], progress=False)
    assert scm.check(table).passed
    table.loc[3, "total"] += 1
    assert any("in row 3, far from what its parents predict" in finding for finding in scm.check(table).findings)
