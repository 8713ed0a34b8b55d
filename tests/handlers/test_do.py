import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from chirho.interventional.handlers import do as chirho_do
from pyro import poutine
from pyro.infer import Predictive, TraceEnum_ELBO
from torch.distributions import AffineTransform

import pyro_causalnf as cnf

ZEROS = dict.fromkeys("abcd", 0.0)


def chain():
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    b = pyro.sample("b", dist.Normal(2 * a, 1.0))
    c = pyro.sample("c", dist.Normal(b, 1.0))
    return torch.stack(torch.broadcast_tensors(a, b, c, pyro.sample("d", dist.Normal(c, 1.0))))


def rows(count, model=chain):
    return pyro.plate("rows", count, dim=-1)(model)


def test_nested_handlers_agree_in_any_order():
    handlers = [cnf.do({"a": 1}), cnf.do(data={"c": 5}), cnf.exogenous(noise=ZEROS)]
    for first, second, third in itertools.permutations(handlers):
        with first, second, third:
            assert chain().tolist() == [1, 2, 5, 5]
    assert cnf.counterfactual(chain, ZEROS, {"a": 1, "c": 5})().tolist() == [1, 2, 5, 5]
    assert cnf.do(cnf.counterfactual(chain, ZEROS, {"c": 5}), {"a": 1})().tolist() == [1, 2, 5, 5]


def test_leaving_an_inner_do_leaves_nothing_behind():
    with cnf.exogenous(noise=ZEROS), cnf.do(data={"a": 1}):
        with cnf.do(data={"c": 5}):
            chain()
        assert chain().tolist() == [1, 2, 2, 2]


def test_the_outer_intervention_acts_on_the_inner_one():
    @cnf.do(data={"b": 3})
    @cnf.exogenous(noise=ZEROS)
    def model():
        return chain()

    assert cnf.do(model, {"b": 7})().tolist() == [0, 7, 7, 7]
    assert cnf.do(model, {"b": lambda b: b + 1})().tolist() == [0, 4, 4, 4]


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("model", [chain, rows(3)])
def test_predictive_returns_the_set_value_under_its_name(model, parallel):
    draws = Predictive(cnf.do(model, {"b": 3.0}), num_samples=300, parallel=parallel)()
    assert set(draws) == set("abcd") and draws["b"].shape == draws["a"].shape and (draws["b"] == 3).all()
    assert draws["d"].mean().item() == pytest.approx(3, abs=0.3)


def test_values_fill_plates_on_either_side():
    per_row = torch.arange(4.0)
    for model in (cnf.do(rows(4), {"b": per_row, "a": 1}), rows(4, cnf.do(chain, {"b": per_row.numpy(), "a": 1}))):
        trace = poutine.trace(model).get_trace()
        assert trace.nodes["a"]["value"].tolist() == [1] * 4 and torch.equal(trace.nodes["b"]["value"], per_row)


def test_a_shift_moves_each_row_from_its_natural_value():
    natural = poutine.seed(rows(50), 1)()
    shifted = poutine.seed(cnf.do(rows(50), {"b": lambda b: b + 1}), 1)()
    torch.testing.assert_close(shifted - natural, torch.tensor([[0.0], [1], [1], [1]]).expand(4, 50))


def test_a_distribution_cuts_the_parents():
    a, b, c, _ = cnf.do(rows(4000), {"b": dist.Normal(5.0, 2.0)})()
    assert [b.mean().item(), b.std().item(), c.mean().item()] == pytest.approx([5, 2, 5], abs=0.15)
    assert torch.corrcoef(torch.stack([a, b]))[0, 1].abs() < 0.06


DOSES = torch.tensor([[0.0], [1.0]])


@pytest.mark.parametrize("doses", [DOSES, lambda b: b + DOSES, dist.Normal(DOSES, 1.0)])
def test_scenarios_share_their_noise(doses):
    model = cnf.do(rows(20), {"b": doses})
    for d in (model()[3], *(Predictive(model, num_samples=2, parallel=flag)()["d"][1] for flag in (False, True))):
        torch.testing.assert_close(d[1] - d[0], torch.ones(20))
        assert d[0].unique().numel() == 20


def test_scenarios_share_discrete_noise():
    def model():
        dose = pyro.sample("dose", dist.Normal(0.0, 1.0))
        return pyro.sample("cured", dist.Bernoulli(logits=dose))

    low, high = cnf.do(rows(2000, model), {"dose": DOSES})()
    assert (high >= low).all() and high.mean().item() == pytest.approx(0.731, abs=0.03)


def test_rows_without_a_plate_are_not_scenarios():
    def model():
        z = pyro.sample("z", dist.Normal(torch.zeros(50), 1.0))
        return pyro.sample("y", dist.Normal(0 * z + pyro.sample("t", dist.Normal(0.0, 1.0)), 1.0))

    assert cnf.do(model, {"t": torch.zeros(50)})().unique().numel() == 50


def test_log_prob_is_the_truncated_factorisation():
    data = {name: torch.tensor(value) for name, value in zip("abcd", [0.5, 3.0, 2.0, 1.0], strict=True)}
    others = dist.Normal(0, 1).log_prob(torch.tensor([0.5, -1.0, -1.0])).sum()

    def score(model):
        return poutine.trace(model).get_trace().log_prob_sum()

    def outside(intervention):
        return score(poutine.condition(cnf.do(chain, {"b": intervention}), data))

    torch.testing.assert_close(outside(3.0), others)
    torch.testing.assert_close(score(cnf.do(poutine.condition(chain, data), {"b": 3.0})), others)
    torch.testing.assert_close(outside(dist.Laplace(0.0, 1.0)), others + dist.Laplace(0, 1).log_prob(data["b"]))
    torch.testing.assert_close(outside(AffineTransform(1.0, 2.0)), others + dist.Normal(3, 2).log_prob(data["b"]))
    with pytest.raises(ValueError, match="no known inverse"):
        outside(lambda b: b + 1)


def test_an_outer_condition_cannot_undo_an_intervention():
    with pytest.warns(cnf.CausalWarning, match="'b'"):
        assert poutine.condition(cnf.do(chain, {"b": 3.0}), {"b": torch.tensor(0.0)})()[1] == 3


@pytest.mark.parametrize("other_do", [poutine.do, chirho_do])
def test_other_libraries_interventions_reach_fixed_noise(other_do):
    for model in (cnf.exogenous(chain, ZEROS), cnf.counterfactual(chain, ZEROS, {})):
        assert other_do(model, {"b": torch.tensor(3.0)})().tolist() == [0, 3, 3, 3]


def test_per_row_values_follow_a_minibatch():
    def model():
        with pyro.plate("rows", 10, subsample_size=4) as index:
            return index, chain()

    index, values = cnf.do(model, {"b": torch.arange(10.0)})()
    assert torch.equal(values[1], index.float())


def mixed():
    coin = pyro.sample("coin", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
    kind = pyro.sample("kind", dist.Categorical(logits=coin[..., None] * torch.arange(3.0)))
    pyro.sample("count", dist.Poisson(2.0))
    pyro.sample("near", dist.Uniform(coin, coin + 1))
    return pyro.deterministic("price", torch.tensor([1.0, 2.0, 4.0])[kind], event_dim=0) * 2


def test_values_take_the_dtype_of_their_site():
    assert cnf.do(mixed, {"kind": 2, "coin": True, "near": 9.0})() == 8
    assert cnf.do(mixed, {"kind": dist.Bernoulli(1.0)})() == 4
    assert cnf.do(mixed, {"price": 5})() == 10


def test_enumeration_sums_out_the_other_sites():
    model = cnf.do(mixed, {"kind": 1, "count": 0, "near": 0.5})
    assert TraceEnum_ELBO(max_plate_nesting=0).loss(model, lambda: None) == pytest.approx(0, abs=1e-6)


def test_gradients_reach_the_intervention():
    dose = torch.tensor(0.0, requires_grad=True)
    for model in (cnf.do(chain, {"a": dose}), cnf.counterfactual(chain, ZEROS, {"a": dose})):
        assert torch.autograd.grad(model()[3], dose)[0] == 2


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ({"coyn": 1}, KeyError, "Did you mean 'coin'.*'kind'"),
        ({"coin": 7}, ValueError, "'coin' to 7. Valid choices: 0, 1"),
        ({"coin": lambda coin: coin + 2}, ValueError, "Valid choices: 0, 1"),
        ({"coin": dist.Normal(0.0, 1.0)}, ValueError, "Valid choices: 0, 1"),
        ({"kind": 1.5}, ValueError, "Valid choices: 0, 1, 2"),
        ({"count": -1}, ValueError, "'count' to -1.*support"),
        ({"near": float("nan")}, ValueError, "finite"),
        ({"kind": "red"}, TypeError, "'kind'"),
        ({"near": torch.zeros(3)}, ValueError, r"'near' has shape \(3,\)"),
        ({"near": {0: 1.0}}, ValueError, "Only a vector site"),
        ([("coin", 1)], TypeError, "dict"),
    ],
)
def test_mistakes(data, error, message):
    with pytest.raises(error, match=message):
        cnf.do(rows(2, mixed), data)()


def test_sites_of_plain_functions_are_passed_over():
    def model():
        return pyro.sample("plain", lambda: torch.ones(())), chain()

    assert cnf.do(model, {"a": 2.0})()[1][0] == 2
    with pytest.raises(TypeError, match="'plain'"):
        cnf.abduct(model, ZEROS)()


def test_a_site_may_be_declared_optional():
    assert cnf.do(chain, {"e": 1.0, "a": 2.0}, strict=False)()[0] == 2


def test_an_inner_poutine_do_cannot_hide_an_intervention():
    with pytest.raises(ValueError, match=r"inner poutine\.do sets 'b'"):
        cnf.do(poutine.do(chain, {"b": 1.0}), {"b": 2.0})()


def test_a_plate_needs_no_size():
    def model():
        with pyro.plate("rows"):
            return pyro.sample("t", dist.Normal(torch.zeros(3), 1.0))

    assert cnf.do(model, {"t": 1.0})().tolist() == [1, 1, 1]


def test_a_replayed_trace_keeps_nothing_of_an_intervention():
    trace = poutine.trace(chain).get_trace()
    shifted = cnf.do(poutine.replay(chain, trace), {"d": lambda d: d + 1})
    assert [shifted()[3] for _ in range(2)] == [trace.nodes["d"]["value"] + 1] * 2
