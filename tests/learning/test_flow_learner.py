"""`Flow` against the equations that made the rows."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy import special, stats

import pyro_causalnf as cnf
from pyro_causalnf.learning.svi import train

XY = [("x", "y")]
KINDS = ["share", "count", "binary", "rating", "colour", "pay", "constant"]
STAR = [*(("x", kind) for kind in KINDS), *((kind, "y") for kind in KINDS)]


def fit(df, graph=XY, flow=None, **options):
    return cnf.fit(df, graph, mechanisms=flow or cnf.Flow(), progress=False, **options)


def every_kind(rows, x=None):
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows) if x is None else np.full(rows, x)
    df = pd.DataFrame(
        {
            "x": x,
            "share": special.expit(x + rng.normal(size=rows)),
            "count": rng.poisson(np.exp(1.5 + x / 2)),
            "binary": rng.random(rows) < special.expit(2 * x),
            "rating": np.digitize(x + rng.logistic(size=rows), [-1, 0, 1]) + 1,
            "colour": np.array(["red", "green", "blue"])[
                (np.outer(x, [1, 0, -1]) + rng.gumbel(size=(rows, 3))).argmax(1)
            ],
            "pay": (rng.random(rows) < special.expit(x)) * rng.lognormal(10 + x / 4, 0.4),
            "constant": 3.0,
        }
    )
    return df.assign(y=df.share + 2 * df.binary + (df.colour == "red") + df.pay / 2e4 + rng.normal(0, 0.3, rows))


@pytest.fixture(scope="module")
def mixed():
    return fit(every_kind(2000), STAR)


@pytest.mark.parametrize("x", [-1.0, 1.0])
def test_every_kind_of_column_follows_its_parent_and_moves_its_child(mixed, x):
    found, truth = (
        pd.get_dummies(df.drop(columns="x"), dtype=float).assign(unpaid=df.pay == 0).astype(float)
        for df in (mixed.sample(20_000, do={"x": x}, seed=0), every_kind(20_000, x))
    )
    assert ((found.mean() - truth.mean()).abs() <= 0.15 * truth.std()).all()
    assert ((found.std() - truth.std()).abs() <= 0.2 * truth.std()).all()
    assert found.share.between(0, 1, inclusive="neither").all()
    assert set(found.rating) == {1, 2, 3, 4}
    assert (found[["count", "pay"]] >= 0).all(axis=None)


def test_a_saved_model_gives_the_same_answers(mixed, tmp_path):
    mixed.save(tmp_path / "model")
    loaded, df = cnf.load(tmp_path / "model"), every_kind(2000)
    assert loaded.mechanism("y").learner == cnf.Flow()
    pd.testing.assert_series_equal(loaded.log_prob(df), mixed.log_prob(df), check_exact=True)
    pd.testing.assert_frame_equal(
        *(m.counterfactual(df, do={"x": 0.5}, seed=0) for m in (loaded, mixed)), check_exact=True
    )
    first, second = (m.effect(df, "y", do={"binary": True}, versus={"binary": False}) for m in (loaded, mixed))
    assert (first.low, first.high) == (second.low, second.high)
    design = np.c_[df.binary, np.ones(len(df)), df.share, df.colour == "red", df.pay].astype(float)
    assert first.low < np.linalg.lstsq(design, df.y, rcond=None)[0][0] < first.high < first.low + 0.1


def test_each_node_owns_weights_that_it_follows_and_is_differentiable_in(mixed):
    values = mixed.encode(every_kind(50))
    for node in ["x", *KINDS[:-1], "y"]:
        mechanism = mixed.mechanism(node)
        weights = list(mechanism.parameters())
        assert all(weight._base is None for weight in weights)
        assert sum(weight.numel() for weight in weights) < 1500
        try:
            score = mechanism.requires_grad_()(values).log_prob(values[node]).sum()
            slopes = torch.autograd.grad(score, weights, materialize_grads=True)
        finally:
            mechanism.requires_grad_(False)
        fitted = [weight.clone() for weight in weights]
        for weight, slope in zip(weights, slopes, strict=True):
            weight += 1e-8 * slope
        gain = mechanism(values).log_prob(values[node]).sum() - score.detach()
        for weight, value in zip(weights, fitted, strict=True):
            weight.copy_(value)
        assert gain.item() == pytest.approx(1e-8 * sum(slope.square().sum().item() for slope in slopes), rel=0.01)


def curved(rows=1500):
    x, noise = np.random.default_rng(0).normal(size=(2, rows))
    return pd.DataFrame({"x": x, "y": np.sin(2 * x) + 0.3 * np.exp(x / 2) * noise}), noise


@pytest.mark.parametrize("transformer", ["affine", "spline"])
def test_counterfactuals_follow_a_curve_and_a_varying_spread_in_any_units(transformer):
    df, noise = curved()
    scm = fit(df * [1e-6, 1e6] + [1, 1e9], flow=cnf.Flow(transformer=transformer))
    found = (scm.counterfactual(df * [1e-6, 1e6] + [1, 1e9], do={"x": 1 + 0.5e-6}).y - 1e9) / 1e6
    assert np.abs(found - np.sin(1) - 0.3 * np.exp(0.25) * noise).mean() < 0.08


def test_the_shape_of_the_noise_can_depend_on_a_parent():
    rng = np.random.default_rng(0)
    x, sign, noise = rng.integers(2, size=3000), rng.choice([-1, 1], 3000), rng.normal(size=3000)
    df = pd.DataFrame({"x": x, "y": np.where(x, 0.95 * sign + 0.3 * noise, noise)})
    scm = fit(df)
    for value in (0, 1):
        assert stats.ks_2samp(scm.sample(5000, do={"x": value}, seed=0).y, df.y[x == value]).statistic < 0.05


def test_a_total_stays_exact():
    a, b = np.random.default_rng(0).normal(size=(2, 200))
    df = pd.DataFrame({"a": a, "b": b, "total": a + b})
    scm = fit(df, [("a", "total"), ("b", "total")], {"total": cnf.Flow()})
    assert scm.counterfactual(df, do={"a": 1.0}).total.to_numpy() == pytest.approx(1 + b, abs=1e-6)


def test_the_fit_depends_on_its_seed_and_not_on_order_or_global_state():
    df, _ = curved(200)
    pyro.param("linear", torch.ones(3))
    state = torch.get_rng_state()
    with torch.inference_mode():
        shuffled = fit(df.sample(frac=1, random_state=0)[["y", "x"]])
    pd.testing.assert_series_equal(fit(df).log_prob(df), shuffled.log_prob(df))
    assert torch.equal(torch.get_rng_state(), state)
    assert list(pyro.get_param_store()) == ["linear"]


def test_a_frequency_table_gives_its_frequencies():
    df = pd.DataFrame({"x": [0, 0, 1, 1] * 2, "z": [0] * 4 + [1] * 4, "y": [0, 1] * 4})
    df["n"] = [900, 100, 200, 800, 300, 700, 950, 50]
    scm = fit(df, [("x", "y"), ("z", "y")], counts="n")
    chances = scm.mechanism("y")(scm.encode(df[df.y == 1])).mean
    assert chances.tolist() == pytest.approx([0.1, 0.8, 0.7, 0.05], abs=0.01)


def test_weights_and_experiments_enter_the_likelihood():
    x, noise = np.random.default_rng(0).normal(size=(2, 1500))
    group = np.arange(1500) % 3
    df = pd.DataFrame({"x": x, "y": np.choose(group, [x + 0.5 * noise, -x + 0.5 * noise, 9 + noise])})
    scm = fit(df, weights=np.where(group == 1, 1e-4, 1), intervened={"y": group == 2})
    assert scm.mechanism("y")({"x": torch.tensor([-1.0, 1.0])}).mean.tolist() == pytest.approx([-1, 1], abs=0.12)


def test_em_undoes_selection_on_the_outcome():
    x, noise = np.random.default_rng(0).normal(size=(2, 1200))
    df = pd.DataFrame({"x": x, "y": x + noise})
    holed = df.assign(x=df.x.mask((df.y > 0) & (np.arange(len(df)) % 3 > 0)))
    assert np.polyfit(*holed.dropna().to_numpy().T, 1)[1] < -0.2
    assert fit(holed).mechanism("y")({"x": torch.tensor(0.0)}).mean.item() == pytest.approx(0, abs=0.1)


def test_a_refit_on_batches_reaches_least_squares():
    x, noise = np.random.default_rng(0).normal(size=(2, 900))
    scm = fit(pd.DataFrame({"x": x, "y": x + noise})[:300], flow=cnf.Flow(transformer="affine", hidden=()))
    later = pd.DataFrame({"x": x, "y": 0.5 + 1.5 * x + noise})
    rows, mechanism = cnf.observations.Observations(scm.encode(later)).rows("y", ["x"]), scm.mechanism("y")
    mechanism.learner.refit({"y": mechanism}, {"y": lambda: [rows[:400], rows[400:]]})
    truth = np.polyval(np.polyfit(later.x, later.y, 1), [0, 1])
    assert mechanism({"x": torch.tensor([0.0, 1.0])}).mean.tolist() == pytest.approx(truth, abs=0.02)


def test_a_checkpoint_serves_only_the_same_flow(tmp_path, monkeypatch):
    df, _ = curved(200)
    first = fit(df, checkpoint=tmp_path)
    assert fit(df, flow=cnf.Flow(transformer="affine"), checkpoint=tmp_path).mechanism("y").describe() == "affine flow"
    monkeypatch.setattr(pyro.infer.SVI, "step", None)
    pd.testing.assert_series_equal(fit(df, checkpoint=tmp_path).log_prob(df), first.log_prob(df))


def test_the_optimizer_and_the_loss_are_the_users_and_the_model_still_saves(tmp_path):
    df, _ = curved(300)
    calls = []

    def loss(model, guide, *batch):
        calls.append(batch)
        return pyro.infer.Trace_ELBO().differentiable_loss(model, guide, *batch)

    scm = fit(df, flow=cnf.Flow(loss=loss), optimizer=pyro.optim.SGD({"lr": 0.0}))
    assert calls
    assert scm.mechanism("y")({"x": torch.tensor([-1.0, 0.0, 1.0])}).mean.diff(n=2).item() == pytest.approx(0, abs=1e-9)
    scm.save(tmp_path / "model")
    assert cnf.load(tmp_path / "model").mechanism("y").learner == cnf.Flow()


def test_stacked_problems_stop_one_by_one():
    weight = torch.zeros(2)

    def model():
        pyro.factor("pull", weight.sum())

    def score():
        return -(weight - torch.tensor([2.0, 7.0])).abs()

    training = train(model, {"w": weight}, [()] * 50, score, pyro.optim.SGD({"lr": 1.0}), check_every=1, patience=3)
    assert weight.tolist() == [2, 7]
    assert len(training.scores) == 11
    assert not weight.requires_grad


@pytest.mark.parametrize("options", [{"transformer": "cubic"}, {"hidden": 8}, {"bins": 1}, {"loss": "elbo"}])
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        cnf.Flow(**options)
