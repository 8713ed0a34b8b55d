"""Effects that no adjustment identifies, against simulation with known noise."""

import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf

pytestmark = pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")
T = "y", {"t": 1}, {"t": 0}


def front_door(n, do=lambda t: t, seed=0):
    u, z, a, b, c = np.random.default_rng(seed).normal(size=(5, n))
    t = 1 * (u + 0.5 * z + a > 0)
    m = do(t) * (1 + 0.5 * z) + b
    return pd.DataFrame({"z": z, "t": t, "m": m, "y": m * (1 + 0.5 * u) + 2 * u + 0.5 * c})


def napkin(n, do=lambda t: t, seed=0):
    u, v, x, a, b, c, d = np.random.default_rng(seed).normal(size=(7, n))
    w = u + v + 0.5 * a
    z = 0.5 * w + b
    t = do(z + 1.5 * v + 0.5 * x + c)
    return pd.DataFrame({"x": x, "w": w, "z": z, "t": t, "y": t * (1 + 0.5 * x) - 3 * u + 0.5 * d})


def fitted(design, text):
    table = design(4000)
    return cnf.fit(table, cnf.read_graph(f"dag {{ {text} }}"), progress=False), table


@pytest.fixture(scope="module")
def door():
    return fitted(front_door, "t -> m -> y; t <-> y; z -> {t m}")


@pytest.fixture(scope="module")
def folded():
    return fitted(napkin, "w -> z -> t -> y; t <-> w <-> y; x -> {t y}")


def worlds(design, *rules):
    return [design(200_000, rule if callable(rule) else lambda t, rule=rule: 0 * t + rule, seed=1) for rule in rules]


def agrees(effect, truth, error):
    assert np.all(effect.standard_error < error)
    assert np.all(np.abs(np.asarray(effect.estimate) - np.asarray(truth)) < 3 * np.asarray(effect.standard_error))


def test_the_front_door_gives_effects_and_prints_its_formula(door):
    scm, table = door
    effect = scm.effect(table, *T)
    agrees(effect, 1, 0.08)
    assert "P(y | do(t)) = sum_{z, t', m} P(z) P(t' | z) P(m | z, t) P(y | z, t', m)" in str(effect)
    one, zero, natural, flipped = worlds(front_door, 1, 0, lambda t: t, lambda t: 1 - t)
    agrees(scm.dose_response(table, "y", "t"), [zero.y.mean(), one.y.mean()], 0.1)
    agrees(scm.effect(table, "y", {"t": lambda t: 1 - t}), (flipped.y - natural.y).mean(), 0.08)
    agrees(scm.effect(table, "y", {"t": {0: 0.5, 1: 0.5}}, {"t": 0}), 0.5, 0.08)
    agrees(scm.effect(table, *T, quantiles=0.75), one.y.quantile(0.75) - zero.y.quantile(0.75), 0.15)


def test_groups_include_the_treated(door):
    scm, table = door
    one, zero = worlds(front_door, 1, 0)
    agrees(scm.effect(table, *T, by="t"), (one.y - zero.y).groupby(one.t).mean(), 0.12)
    agrees(scm.effect(table, *T, among=table.z > 0), (one.y - zero.y)[one.z > 0].mean(), 0.12)
    other = front_door(3000, seed=2).query("z > 0")
    agrees(scm.effect(other, *T, selected_on_outcome=False), (one.y - zero.y)[one.z > 0].mean(), 0.12)


def test_the_napkin_gives_effects_on_the_population_and_its_groups(folded):
    scm, table = folded
    agrees(scm.effect(table, *T), 1, 0.08)
    agrees(scm.effect(table, *T, by=table.x > 0), [0.6, 1.4], 0.1)
    agrees(scm.effect(table, "y", {"t": 1.0 * (table.x > 0)}, {"t": 0}), 0.7, 0.08)
    agrees(scm.effect(table, "y", {"t": {0.0: 0.5, 1.0: 0.5}}, {"t": -1}), 1.5, 0.2)


def test_samples_follow_the_intervened_distribution(door, folded):
    drawn, (truth,) = door[0].sample(8000, {"t": 1}, seed=0), worlds(front_door, 1)
    assert drawn.attrs["formula"].startswith("P(z, t, m, y | do(t)) = ")
    assert (drawn.t == 1).all() and drawn.y.mean() == pytest.approx(truth.y.mean(), abs=0.15)
    assert drawn.y.corr(drawn.m) == pytest.approx(truth.y.corr(truth.m), abs=0.05)
    drawn = door[0].sample(2000, {"t": 1}, given={"m": 2.0}, seed=0)
    assert (drawn.m == 2).all() and drawn.z.mean() == pytest.approx(0.4, abs=0.1)
    assert drawn.y.mean() == pytest.approx(2, abs=0.25)
    drawn = folded[0].sample(2000, {"t": 2.0}, given={"x": 1.0}, outcomes=["y"], seed=0)
    assert (drawn.y.mean(), drawn.y.std()) == pytest.approx((3, 3.04), abs=0.35)


def test_a_conditional_effect_is_answered_where_the_joint_one_is_not():
    u, a, b, c = np.random.default_rng(0).normal(size=(4, 2000))
    table = pd.DataFrame({"t": u + a}).assign(z=lambda d: d.t + u + b, y=lambda d: d.z - d.t + c)
    scm = cnf.fit(table, cnf.read_graph("dag { t -> z -> y; t -> y; t <-> z }"), progress=False)
    drawn = scm.sample(2000, {"t": 1.0}, given={"z": 2.0}, outcomes=["y"], seed=0)
    assert drawn.y.mean() == pytest.approx(1, abs=0.1)
    with pytest.raises(cnf.UnidentifiedError):
        scm.sample(5, {"t": 1.0}, outcomes=["y"])


def test_what_is_not_identified_stays_refused(door, folded):
    scm, table = door
    for query in (
        lambda: scm.effect(table, *T, per_row=True),
        lambda: scm.effect(table, *T, among=table.y > 0),
        lambda: scm.effect(table[table.m > 0], *T),
        lambda: scm.counterfactual(table, {"t": 1}),
        lambda: scm.mediation(table, *T),
    ):
        with pytest.raises(cnf.UnidentifiedError, match="single rows"):
            query()
    with pytest.raises(ValueError, match="no adjustment identifies"):
        scm.effect(table, *T, method="robust")
    scm, table = folded
    with pytest.raises(cnf.UnidentifiedError, match="open given 't'"):
        scm.effect(table, *T, among=table.t > 0)
    with pytest.raises(cnf.UnidentifiedError, match="same value"):
        scm.effect(table, "y", {"t": table.t + 1})
    with pytest.raises(cnf.UnidentifiedError, match="function of its own value"):
        scm.effect(table, "y", {"t": lambda t: t + 1})
    with pytest.raises(cnf.UnidentifiedError, match=r"outcomes=\['y'\]"):
        scm.sample(5, {"t": 1})


def test_a_frequency_table_gives_the_formula_in_its_own_shares():
    cells = pd.DataFrame(np.indices([2] * 4).reshape(4, -1).T, columns=list("wzty"))
    w, z, t, y = (cells[name].to_numpy() for name in "wzty")

    def chance(value, one):
        return np.where(value, one, 1 - one)

    cells["n"] = sum(
        chance(w, 0.1 + 0.4 * u + 0.4 * v) * chance(z, 0.3 + 0.4 * w) * chance(t, 0.1 + 0.3 * z + 0.5 * v)
        * chance(y, 0.1 + 0.2 * t + 0.6 * u) for u in (0, 1) for v in (0, 1)
    )  # fmt: skip
    cells["n"] = (cells.n * 250_000).round().astype(int)
    scm = cnf.fit(cells, cnf.read_graph("dag { w -> z -> t -> y; t <-> w <-> y }"), counts="n", progress=False)
    assert scm.dose_response(cells, "y", "t").estimate.tolist() == pytest.approx([0.4, 0.6], abs=0.002)


def test_two_mediators_with_correlated_errors_have_a_joint_indirect_effect():
    u, t, a, b, c = np.random.default_rng(0).normal(size=(5, 3000))
    table = pd.DataFrame({"t": t, "m": t + u + a, "n": 2 * t - u + b}).assign(y=lambda d: d.t + d.m + 0.5 * d.n + c)
    scm = cnf.fit(table, cnf.read_graph("dag { t -> {m n y}; {m n} -> y; m <-> n }"), progress=False)
    agrees(scm.mediation(table, *T), [3, 1, 2], 0.1)
    with pytest.raises(cnf.UnidentifiedError, match=r"mediators=\['m', 'n'\]"):
        scm.mediation(table, *T, mediators="m")
