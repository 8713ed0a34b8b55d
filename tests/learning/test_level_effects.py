"""An effect per value of a parent, against least squares with an indicator per value and against known truths."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import pyro_causalnf as cnf
from pyro_causalnf.learning.search.bordered import Curvature, LevelGram, level_sums
from pyro_causalnf.learning.search.fit import fit_mechanism, refit_mechanism
from pyro_causalnf.mechanisms.scalar.level_effects import Grouping
from pyro_causalnf.observations import Rows

pytestmark = pytest.mark.filterwarnings("ignore:Poor overlap")

GRAPH = [("g", "t"), ("g", "y"), ("t", "y")]
TREAT = {"do": {"t": 1}, "versus": {"t": 0}}


def fit(table, graph=GRAPH, **options):
    return cnf.fit(table, graph, progress=False, **options)


def confounded(levels=300, rows=1500, seed=0):
    """Return a table in which `t` raises `y` by 1, and each row's level effect."""
    rng = np.random.default_rng(seed)
    g = rng.integers(levels, size=rows)
    pull = rng.normal(size=levels)[g]
    t = (rng.random(rows) < expit(pull)) * 1
    return pd.DataFrame({"g": g, "t": t, "y": t + 2 * pull + rng.normal(size=rows)}), pull


def as_text(table):
    return table.assign(g="firm " + table.g.astype(str))


def fixed_effects(table, groups=("g",)):
    indicators = [pd.get_dummies(table[group], dtype=float) for group in groups]
    return np.linalg.lstsq(np.column_stack([table.t, *indicators]), table.y, rcond=None)[0][0]


def at(scm, node, **parents):
    return scm.mechanism(node)({name: torch.tensor(np.asarray(v, float)) for name, v in parents.items()})


@pytest.mark.parametrize("dtype", ["integer", "float", "text", "category", "ordered"])
def test_codes_of_any_dtype_give_the_slope_of_fixed_effects(dtype):
    table, _ = confounded(levels=150, rows=750)
    codes = {
        "integer": 1000 + 7 * table.g,
        "float": table.g / 10,
        "text": as_text(table).g,
        "category": pd.Categorical(table.g),
        "ordered": pd.Categorical(table.g, ordered=True),
    }
    table["g"] = codes[dtype]
    scm = fit(table)
    assert "effect per g" in scm.mechanism("y").describe()
    for method, tolerance in (("model", 0.02), ("robust", 0.08)):
        effect = scm.effect(table, "y", **TREAT, method=method)
        assert effect.estimate == pytest.approx(fixed_effects(table), abs=tolerance)
        assert 0.3 < effect.high - effect.low < 0.5


def test_two_crossed_parents_each_get_their_effects():
    table, pull = confounded(levels=100)
    rng = np.random.default_rng(1)
    table["year"] = rng.integers(2000, 2030, len(table))
    shock = rng.normal(size=30)[table.year - 2000]
    table["t"] = pull + shock + rng.normal(size=len(table))
    table["y"] = table.t + 2 * pull - shock + rng.normal(size=len(table))
    scm = fit(table, [*GRAPH, ("year", "t"), ("year", "y")])
    assert set(scm.mechanism("y").by_value.grouping.parents) == {"g", "year"}
    for method in ("model", "robust"):
        estimate = scm.effect(table, "y", **TREAT, method=method).estimate
        assert estimate == pytest.approx(fixed_effects(table, ["g", "year"]), abs=0.03)


@pytest.mark.parametrize("kind", ["count", "binary", "ordinal", "categorical", "hurdle"])
def test_every_kind_of_node_learns_the_chances_at_each_value(kind):
    rng = np.random.default_rng(2)
    pulls, g = rng.normal(size=40), rng.integers(40, size=2400)

    def draw(pull):
        latent = 1.5 * pull + rng.logistic(size=pull.shape)
        return {
            "count": rng.poisson(np.exp(2 + pull / 2)),
            "binary": (latent > 0) * 1,
            "ordinal": np.digitize(latent, [-1, 0, 1.5]),
            "categorical": (latent > 0) * rng.integers(1, 3, pull.shape),
            "hurdle": (latent > 0) * np.exp(pull / 2 + rng.normal(size=pull.shape) / 2),
        }[kind]

    table = pd.DataFrame({"g": g, "y": draw(pulls[g])})
    scm = fit(table, [("g", "y")], kinds={"y": kind} if kind == "categorical" else {})
    torch.manual_seed(0)
    drawn = at(scm, "y", g=np.arange(40)).sample([2000]).numpy()
    truth = draw(np.tile(pulls, (2000, 1))).mean(0)
    assert np.mean((drawn.mean(0) - truth) ** 2) < 0.1 * truth.var()


def test_numbered_arms_get_intervals_that_cover():
    rng = np.random.default_rng(3)
    gains, x = rng.normal(size=15), rng.normal(size=1500)
    t = rng.binomial(14, expit(0.3 * x + rng.normal(size=1500)))
    table = pd.DataFrame({"g": x, "t": t, "y": gains[t] + x + rng.normal(size=1500)})
    scm, counts = fit(table), np.bincount(t)
    widths = 3.92 * np.sqrt(1 / counts[::2] + 1 / counts[7])  # those of least squares
    for method in ("model", "robust"):
        effects = [scm.effect(table, "y", do={"t": arm}, versus={"t": 7}, method=method) for arm in range(0, 15, 2)]
        assert sum(e.low < gain - gains[7] < e.high for e, gain in zip(effects, gains[::2], strict=True)) >= 7
        assert all(0.8 < (e.high - e.low) / width < 1.6 for e, width in zip(effects, widths, strict=True))


def test_arms_too_weak_for_the_model_are_not_read_as_a_dose():
    rng = np.random.default_rng(9)
    t = rng.integers(16, size=1600)
    table = pd.DataFrame({"t": t, "null": rng.normal(size=1600), "dosed": t / 5 + rng.normal(size=1600)})
    scm = fit(table, [("t", "null"), ("t", "dosed")])
    null, dosed = (scm.effect(table, outcome, do={"t": 8}, versus={"t": 7}) for outcome in ("null", "dosed"))
    assert null.estimate == pytest.approx(table.null[t == 8].mean() - table.null[t == 7].mean(), abs=0.01)
    assert dosed.high - dosed.low < (null.high - null.low) / 3


def test_a_threshold_on_whole_numbers_stays_a_step():
    rng = np.random.default_rng(10)
    g = rng.integers(40, 90, 3000)
    table = pd.DataFrame({"g": g, "y": 2.0 * (g >= 65) + g / 30 + rng.normal(size=3000)})
    assert "effect per" not in fit(table, [("g", "y")]).mechanism("y").describe()


def test_digits_with_leading_zeros_are_labels():
    table, _ = confounded(levels=60, rows=600)
    assert fit(table.assign(g=table.g.map("{:05d}".format))).summary().loc["g", "kind"] == "categorical"


def test_a_smooth_parent_gets_no_effects():
    rng = np.random.default_rng(4)
    for slope in (0, 1, 3):
        g = rng.integers(18, 80, 1500)
        table = pd.DataFrame({"g": g, "y": slope * np.log(g) + rng.normal(size=1500) * g / 50})
        assert "effect per" not in fit(table, [("g", "y")]).mechanism("y").describe()


def test_copied_rows_are_not_taken_for_repeated_values():
    x, noise = np.random.default_rng(5).normal(size=(2, 200))
    table = pd.concat([pd.DataFrame({"g": x, "y": x + noise})] * 3)
    assert "effect per" not in fit(table, [("g", "y")]).mechanism("y").describe()


def test_an_unseen_number_gets_the_curve_and_the_spread_of_the_effects():
    rng = np.random.default_rng(6)
    g = 2 * rng.integers(100, size=2000)
    table = pd.DataFrame({"g": g, "y": (g / 40 - 2.5) ** 2 + rng.normal(size=200)[g] / 2 + rng.normal(size=2000) / 5})
    scm, unseen = fit(table, [("g", "y")]), np.arange(1, 198, 2)
    distribution = at(scm, "y", g=unseen)
    assert np.sqrt(np.mean((distribution.mean.numpy() - (unseen / 40 - 2.5) ** 2) ** 2)) < 0.2
    assert float((distribution.from_noise(1.0) - distribution.mean).mean()) == pytest.approx(0.54, abs=0.1)


def test_new_rows_are_as_spread_as_the_model_says():
    rng = np.random.default_rng(7)
    pulls, g = 2 * rng.normal(size=1000), rng.integers(1000, size=(2, 3000))
    y = pulls[g] + rng.normal(size=g.shape)
    scm = fit(pd.DataFrame({"g": g[0], "y": y[0]}), [("g", "y")])
    assert float(at(scm, "y", g=g[1]).to_noise(torch.tensor(y[1])).std()) == pytest.approx(1, abs=0.06)


def test_a_saved_model_gives_the_same_answers_and_nothing_of_a_lone_row(tmp_path):
    table, _ = confounded(rows=900)
    scm = fit(table)
    scm.save(tmp_path / "model")
    loaded = cnf.load(tmp_path / "model")
    counts = table.g.value_counts()
    assert loaded.mechanism("y").by_value.grouping.values[:-1].tolist() == sorted(counts.index[counts > 1])
    before, after = (model.effect(table, "y", **TREAT, method="model") for model in (scm, loaded))
    assert (after.low, after.high) == pytest.approx((before.low, before.high))


def test_a_refit_on_batches_learns_values_that_the_search_never_saw():
    table, pull = confounded(rows=6000)
    g, t, y = torch.tensor(table.to_numpy(float)).T
    rows, domains = Rows({"g": g, "t": t}, y), {"g": cnf.Domain("integer"), "t": cnf.Domain("ordinal", levels=(0, 1))}
    mechanism = fit_mechanism(cnf.Domain(), domains, rows[g % 2 == 0][:800], seed=0)
    refit_mechanism(mechanism, lambda: [rows[:2500], rows[2500:]])
    distribution = mechanism.requires_grad_(False)(rows.parents)
    assert np.std(distribution.mean.numpy() - table.t - 2 * pull) < 0.26  # a mean of 20 rows errs by 0.22
    assert float((distribution.from_noise(1.0) - distribution.mean).mean()) == pytest.approx(1.025, abs=0.03)


def test_missing_cells_beside_many_levels():
    table, _ = confounded()
    holed = as_text(table).mask(np.random.default_rng(8).random(table.shape) < [0, 0.05, 0.1])
    effect = fit(holed).effect(holed, "y", **TREAT)
    assert effect.estimate == pytest.approx(fixed_effects(table), abs=0.1)


def test_ten_thousand_levels_need_no_table_of_rows_by_levels():
    table = as_text(confounded(levels=10_000, rows=40_000)[0])
    scm = fit(table)
    assert scm.effect(table, "y", **TREAT).estimate == pytest.approx(1, abs=0.06)
    assert scm.mechanism("g")({}).sample_noise(torch.Size([5])).shape == (5,)
    assert scm.sample(40_000, do={"t": 0}, seed=0).y.std() == pytest.approx(5**0.5, rel=0.03)
    changed = scm.counterfactual(table, do={"t": 1})
    assert changed.g.equals(table.g)
    assert (changed.y - table.y)[table.t == 0].mean() == pytest.approx(1, abs=0.06)


def test_a_root_with_many_levels_keeps_its_frequencies_and_inverts_its_noise():
    codes = np.repeat(np.arange(300), 1 + np.arange(300) % 7)
    scm = fit(as_text(pd.DataFrame({"g": codes})), cnf.CausalGraph(nodes=["g"]))
    root, levels = scm.mechanism("g")({}), torch.arange(300.0).double()
    assert sorted((root.log_prob(levels).exp() * len(codes)).tolist()) == pytest.approx(sorted(np.bincount(codes)))
    assert torch.equal(root.from_noise(root.to_noise(levels)), levels)


def test_a_node_that_a_code_determines_follows_it():
    table, pull = confounded()
    scm = fit(as_text(table).assign(y=pull, t=pull > 0), [("g", "y"), ("g", "t")])
    drawn = scm.sample(1000, seed=0)
    assert np.median(np.abs(drawn.y - drawn.g.map(dict(zip(as_text(table).g, pull, strict=True))))) < 1e-3
    assert (drawn.t == (drawn.y > 0)).mean() > 0.85


@pytest.mark.parametrize(
    ("graph", "options", "advice"),
    [([("t", "g")], {}, "remove the edges"), ([("g", "y")], {"mechanisms": {"y": cnf.Flow()}}, "default learner")],
)
def test_what_cannot_take_many_levels_says_so(graph, options, advice):
    with pytest.raises(ValueError, match=f"'g' has 29. levels.*{advice}"):
        fit(as_text(confounded()[0]), graph, **options)


def test_a_value_keeps_its_slot_through_rounding_but_its_neighbour_does_not():
    grouping = Grouping.of({"g": torch.tensor([0.1, 0.3, 123456789.0], dtype=torch.float64)})
    values = torch.tensor([float(np.float32(0.1)), 0.1 + 0.2, 0.31, 123456789, 123456790, -5], dtype=torch.float64)
    assert grouping({"g": values}).tolist() == [[0, 1, 3, 2, 3, 3]]


@pytest.mark.parametrize("parents", [1, 2, 3])
def test_the_sparse_solver_agrees_with_a_dense_one(parents):
    torch.manual_seed(parents)
    slots, size = torch.randint(9, (parents, 80)) + 9 * torch.arange(parents)[:, None], 9 * parents
    features, weight, precision = torch.randn(3, 80).double(), torch.rand(80).double(), torch.rand(size).double()
    design = torch.cat([features, torch.nn.functional.one_hot(slots, size).sum(0).T])
    matrix = design * weight @ design.T + torch.cat([torch.zeros(3), precision]).diag()
    gram = LevelGram.of(slots[:, :30], size, weight[:30]) + LevelGram.of(slots[:, 30:], size, weight[30:])
    system = Curvature.bordered(matrix[:3, :3], level_sums(slots, size, features * weight), gram, precision)
    assert torch.allclose(system.solve(matrix), torch.eye(len(matrix)).double(), atol=1e-5)
    assert torch.allclose(system.root() @ system.root().T, matrix.inverse()[:3, :3])
