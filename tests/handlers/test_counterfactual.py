import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import Predictive
from scipy import stats

import pyro_causalnf as cnf
from pyro_causalnf.paper_scms import PAPER_SCMS

FAMILIES = {
    "normal": lambda x: dist.Normal(x, x.exp()),
    "log-normal": lambda x: dist.LogNormal(x, 0.5),
    "gamma": lambda x: dist.Gamma(1 + x.exp(), 2.0),
    "beta": lambda x: dist.Beta(1 + x.exp(), 2.0),
    "student": lambda x: dist.StudentT(2 + x.exp(), x, 1.0),
    "bernoulli": lambda x: dist.Bernoulli(logits=x),
    "poisson": lambda x: dist.Poisson(x.exp()),
    "categorical": lambda x: dist.Categorical(logits=x[..., None] * torch.arange(3.0)),
}


def pair(family):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        y = pyro.sample("y", family(x))
        return {"x": x, "y": y, "other": pyro.sample("other", dist.Gamma(2.0, 1.0))}

    return model


def draw(model, count):
    with pyro.plate("rows", count):
        return model()


@pytest.mark.parametrize("name", FAMILIES)
def test_rows_that_nothing_reached_keep_their_values_exactly(name):
    model = pair(FAMILIES[name])
    data = draw(model, 200)
    moved = torch.arange(200) < 100
    result = cnf.counterfactual(model, data, {"x": data["x"] + moved})()
    assert torch.equal(result["y"][~moved], data["y"][~moved]) and torch.equal(result["other"], data["other"])
    assert not torch.equal(result["y"], data["y"])


@pytest.mark.parametrize("name", FAMILIES)
def test_counterfactuals_average_to_the_intervention(name):
    model = pair(FAMILIES[name])
    data = draw(model, 3000)
    result = cnf.counterfactual(model, data, {"x": 0.7})()["y"]
    assert stats.ks_2samp(result, FAMILIES[name](torch.tensor(0.7)).sample([3000])).pvalue > 1e-3
    replayed = cnf.exogenous(model, cnf.abduct(model, data)())()
    torch.testing.assert_close(replayed, data, atol=1e-3, rtol=1e-3)


@given(st.floats(-2, 2), st.floats(0.01, 30), st.floats(-2, 2))
def test_a_continuous_value_keeps_its_rank(x, y, new):
    result = cnf.counterfactual(pair(FAMILIES["gamma"]), {"x": x, "y": y}, {"x": new})()["y"]
    before, after = (stats.gamma(1 + torch.tensor(value).exp().item(), 0, 0.5) for value in (x, new))
    assert after.logsf(result.item()) == pytest.approx(before.logsf(y), rel=1e-3, abs=1e-9)


@pytest.mark.parametrize("parallel", [False, True])
def test_each_particle_draws_its_own_discrete_noise(parallel):
    model = cnf.counterfactual(
        pair(FAMILIES["bernoulli"]), {"x": torch.zeros(2), "y": torch.tensor([0.0, 1])}, {"x": 1}
    )
    draws = Predictive(model, num_samples=400, parallel=parallel)()["y"]
    assert draws.shape == (400, 2)
    assert draws.mean(0).tolist() == pytest.approx([(0.731 - 0.5) / 0.5, 1], abs=0.08)


def regression(x=None, y=None):
    x = pyro.sample("x", dist.Normal(torch.zeros(3), 1.0).to_event(1), obs=x)
    # Sampled after the treatment, and with no noise rule.
    slope = pyro.sample("slope", dist.VonMises(0.0, 1.0))
    return pyro.sample("y", dist.Normal(slope[..., None] * x, 1.0).to_event(1), obs=y)


@pytest.mark.parametrize("parallel", [False, True])
def test_parameters_come_from_the_posterior(parallel):
    x, y, slopes = torch.randn(3), torch.randn(3), torch.tensor([0.5, 1.0, 2.0, 3.0])
    model = cnf.counterfactual(regression, {}, {"x": lambda x: x + 1})
    draws = Predictive(model, {"slope": slopes}, parallel=parallel)(x, y)
    torch.testing.assert_close(draws["y"], y + slopes[:, None])


def test_the_prior_never_stands_in_for_a_posterior():
    with pytest.raises(ValueError, match="'y' depends on 'slope'"):
        cnf.counterfactual(regression, {}, {"x": 0.0})(torch.ones(3), torch.ones(3))


def test_a_site_without_data_is_drawn_under_the_intervention():
    model = cnf.counterfactual(pair(lambda x: dist.Normal(x, 1.0)), {"x": 0.0, "other": 1.0}, {"x": 50.0})
    assert Predictive(model, num_samples=5)()["y"].min() > 40


def test_both_runs_use_one_minibatch():
    def model():
        with pyro.plate("rows", 100, subsample_size=5) as index:
            return index, pair(lambda x: dist.Normal(x + index, 1.0))()["y"]

    data = {"x": torch.zeros(100), "y": torch.arange(100.0).square()}
    index, y = cnf.counterfactual(model, data, {"x": 1.0})()
    torch.testing.assert_close(y, data["y"][index] + 1)


def test_scenarios_share_the_abducted_noise():
    model = pair(FAMILIES["poisson"])
    data = draw(model, 500)
    low, same, high = cnf.counterfactual(model, data, {"x": torch.tensor([[0.0], [0.0], [0.3]])})()["y"]
    assert torch.equal(low, same) and (high >= low).all()


def test_a_random_intervention_draws_a_value_per_row():
    model = pair(lambda x: dist.Normal(x, 1.0))
    data = draw(model, 50)
    result = cnf.counterfactual(model, data, {"x": dist.Uniform(4.0, 5.0)})()
    assert result["x"].unique().numel() == 50
    torch.testing.assert_close(result["y"] - result["x"], data["y"] - data["x"])


def test_a_query_with_all_its_data_runs_the_model_once_per_world():
    runs = []

    def model():
        runs.append(pair(FAMILIES["poisson"])())

    for inner in (model, cnf.do(model, {"other": 1.0})):
        cnf.counterfactual(inner, {"x": 0.0, "y": 1, "other": 1.0}, {"x": 1.0})()
    assert len(runs) == 4


def test_data_from_an_experiment():
    experiment = cnf.do(pair(lambda x: dist.Normal(x, 1.0)), {"x": 2.0})
    assert cnf.counterfactual(experiment, {"x": 2.0, "y": 2.5}, {"x": 3.0})()["y"] == 3.5


@pytest.mark.parametrize("name", PAPER_SCMS)
def test_paper_scms_match_an_intervention_on_known_noise(name):
    scm = PAPER_SCMS[name]
    data = poutine.seed(draw, 3)(scm, 100)
    change = {scm.targets[-1]: lambda value: value + 0.1}
    truth = poutine.seed(cnf.do(draw, change), 3)(scm, 100)
    torch.testing.assert_close(cnf.counterfactual(scm, data, change)(), truth, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "data", "error", "message"),
    [
        (FAMILIES["normal"], {"x": 0.0, "z": 1.0}, KeyError, "Unknown site 'z'"),
        (FAMILIES["normal"], {"y": 1.0}, ValueError, "'y' depends on 'x'"),
        (FAMILIES["normal"], {"x": 0.0, "y": float("nan")}, ValueError, "'y' holds nan"),
        (FAMILIES["bernoulli"], {"x": 0.0, "y": 7}, ValueError, "'y' holds 7"),
        (
            lambda x: dist.Rejector(dist.Normal(x, 1.0), torch.zeros_like, 0.0),
            {"x": -1.0, "y": 0.0},
            TypeError,
            r"register\(Rejector\)",
        ),
    ],
)
def test_mistakes(family, data, error, message):
    for query in (cnf.abduct(pair(family), data), cnf.counterfactual(pair(family), data, {"x": 1.0})):
        with pytest.raises(error, match=message):
            query()


def test_an_inner_do_leaves_the_data_as_they_were():
    def chain():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        b = pyro.sample("b", dist.Normal(2 * a, 1.0))
        c = pyro.sample("c", dist.Normal(b, 1.0))
        return a, b, c, pyro.sample("d", dist.Normal(c, 1.0))

    zeros = dict.fromkeys("abcd", 0.0)
    for inner, outer in (({"a": 1.0}, {"c": 5.0}), ({"c": 5.0}, {"a": 1.0})):
        assert cnf.counterfactual(cnf.do(chain, inner), zeros, outer)() == (1, 2, 5, 5)
    # Rows from an experiment that set c keep it.
    assert cnf.counterfactual(cnf.do(chain, {"c": 5.0}), zeros | {"c": 5.0, "d": 6.0}, {"a": 1.0})() == (1, 2, 5, 6)
