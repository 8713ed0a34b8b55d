"""Gradients of averages are right across discrete nodes, against enumeration, or are refused."""

import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO
from torch import tensor

import pyro_causalnf as cnf

ROWS, LEVELS = 10_000, torch.arange(3.0)


def slope(outcome, *inputs):
    return [gradient.item() for gradient in torch.autograd.grad(outcome, inputs, retain_graph=True)]


def close_to(expected):
    return pytest.approx(expected, rel=0.08, abs=0.02)


def written_in_place(b):
    effect = torch.zeros(b.shape)
    effect[b == 1] = 3.0
    return effect


# The mediator's distribution, its values, and how the outcome reads it.
COUNTS, PAIRS = torch.arange(60.0), torch.cartesian_prod(*[torch.arange(5.0)] * 2)
SPLITS = torch.cat([PAIRS, 4 - PAIRS.sum(-1, keepdim=True)], -1)[PAIRS.sum(-1) <= 4]
MEDIATORS = {
    "product": (lambda t: dist.Bernoulli(logits=t), COUNTS[:2], lambda b: 3 * b),
    "comparison": (lambda t: dist.Bernoulli(logits=t), COUNTS[:2], lambda b: torch.where(b == 1, 3.0, 0.0)),
    "in place": (lambda t: dist.Bernoulli(logits=t), COUNTS[:2], written_in_place),
    "count": (lambda t: dist.Poisson(t.exp()), COUNTS, torch.sqrt),
    "binomial": (lambda t: dist.Binomial(6, logits=t), COUNTS[:7], lambda b: b),
    "overdispersed": (lambda t: dist.GammaPoisson(2.0, (-t).exp()), COUNTS, torch.log1p),
    "beta-binomial": (lambda t: dist.BetaBinomial(t.exp(), 2.0, 6), COUNTS[:7], lambda b: b),
    "inflated": (lambda t: dist.ZeroInflatedPoisson(t.exp(), gate_logits=-t), COUNTS, lambda b: b.clamp(max=3)),
    "ordered": (lambda t: dist.OrderedLogistic(t, 0.7 * COUNTS[:2]), torch.arange(3), lambda b: b.float()),
    "index": (lambda t: dist.Categorical(logits=t[..., None] * LEVELS), torch.arange(3), lambda b: LEVELS[b]),
    "one-hot": (lambda t: dist.OneHotCategorical(logits=t[..., None] * LEVELS), torch.eye(3), lambda b: b @ LEVELS),
    "multinomial": (lambda t: dist.Multinomial(4, logits=t[..., None] * LEVELS), SPLITS, lambda b: b[..., 2]),
    "bits": (
        lambda t: dist.Bernoulli(logits=t[..., None] + COUNTS[:2]).to_event(1),
        PAIRS[(PAIRS < 2).all(-1)],
        lambda b: 3 * b.prod(-1),
    ),
}


def mediated(family, effect, rows=ROWS):
    def model():
        with pyro.plate("rows", rows):
            t = pyro.sample("t", dist.Normal(0.0, 1.0))
            b = pyro.sample("b", family(t))
            y = pyro.sample("y", dist.Normal(effect(b) + t, 0.1))
            return {"t": t, "b": b, "y": y, "side": pyro.sample("side", dist.Normal(2 * t, 1.0))}

    return model


@pytest.mark.parametrize("name", MEDIATORS)
def test_gradients_in_an_intervention_match_enumeration(name):
    (family, values, effect), dose = MEDIATORS[name], tensor(0.5, requires_grad=True)
    model, chances = mediated(family, effect), family(dose).log_prob(values).exp()
    # Over rows that the model drew, counterfactuals have the interventional distribution.
    data = cnf.do(model, {"t": -0.5})()
    for query in (
        cnf.do(model, {"t": dose}),
        cnf.counterfactual(model, data, {"t": dose}),
        cnf.counterfactual(model, {"t": data["t"]}, {"t": dose}),
    ):
        found = query()
        assert slope(found["side"].mean(), dose) == pytest.approx([2])
        assert slope(effect(found["b"]).mean(), dose) == close_to(slope(chances @ effect(values), dose))
        assert slope((found["y"] ** 2).sum() / ROWS, dose) == close_to(
            slope(chances @ (effect(values) + dose) ** 2, dose)
        )
        assert pickle.loads(pickle.dumps(found["b"])).tolist() == found["b"].numpy().tolist()
    assert slope(cnf.do(model, {"t": dose, "b": values[1]})()["y"].mean(), dose) == pytest.approx([1])


@pytest.mark.parametrize("name", ["product", "count", "binomial", "overdispersed", "beta-binomial", "ordered"])
def test_gradients_cross_the_abduction_of_one_row(name):
    family, values, effect = MEDIATORS[name]
    inputs = weight, before, dose = [tensor(x, requires_grad=True) for x in (1.2, 0.6, -0.4)]
    model = mediated(lambda t: family(weight * t), effect)
    found = cnf.counterfactual(model, {"t": before, "b": values[1]}, {"t": dose})()["y"].mean()
    # The rank is uniform between the factual value's edges, and is read against the new ones.
    old, new = (family(weight * t).log_prob(values).exp().cumsum(0) for t in (before, dose))
    shares = (new.clamp(old[0], old[1]) - old[0]).diff(prepend=torch.zeros(1)) / (old[1] - old[0])
    assert slope(found, *inputs) == close_to(slope(shares @ effect(values) + dose, *inputs))


@pytest.mark.parametrize("name", ["comparison", "in place", "count", "binomial", "ordered", "index", "one-hot"])
def test_an_optimizer_can_start_from_the_null_intervention(name):
    (family, values, effect), shift = MEDIATORS[name], tensor(0.0, requires_grad=True)
    model = mediated(family, effect)
    data = cnf.do(model, {"t": 0.3})()
    found = cnf.counterfactual(model, data, {"t": lambda t: t + shift})()["y"]
    assert torch.equal(found, data["y"])
    expected = family(0.3 + shift).log_prob(values).exp() @ effect(values) + shift
    assert slope(found.mean(), shift) == close_to(slope(expected, shift))


def test_asking_for_a_gradient_changes_no_value():
    model = mediated(*MEDIATORS["count"][::2], 50)
    data, results = {name: model()[name] for name in "tb"}, []
    for dose in (tensor(1.0), tensor(1.0, requires_grad=True)):
        torch.manual_seed(0)
        results.append(cnf.counterfactual(model, data, {"t": dose})()["side"])
    assert torch.equal(*results)


def test_gradients_cross_the_abduction_of_a_category():
    weights = tensor([0.3, -0.2, 0.9, 0.1], requires_grad=True)
    payoff, start = tensor([1.0, -2.0, 0.0, 3.0]), tensor([0.5, 0.0, -0.5, 0.2])
    model = mediated(lambda t: dist.Categorical(logits=start + t[..., None] * weights), lambda b: payoff[b], 100_000)
    query = cnf.counterfactual(model, {"t": -1.0, "b": 1}, {"t": 1.0})
    found = payoff[query()["b"]].mean()
    # Simulate with known noise, and take differences. A smooth step stands for the factual choice.
    noise = dist.Gumbel(0.0, 1.0).sample([1_000_000, 4])

    def expected(weights):
        rows = noise[(start - weights + noise).argmax(-1) == 1]
        return payoff[(start + weights + rows).argmax(-1)].mean().item()

    differences = [
        (expected(weights.detach() + step) - expected(weights.detach() - step)) / 0.1 for step in torch.eye(4) / 20
    ]
    assert torch.autograd.grad(found, weights)[0].tolist() == pytest.approx(differences, abs=0.08)


def test_gradients_follow_a_chain_of_counts():
    def model():
        with pyro.plate("rows", ROWS):
            t, left = pyro.sample("t", dist.Normal(0.0, 1.0)), 30
            for day in range(4):
                left = left - pyro.sample(f"lost_{day}", dist.Binomial(left, logits=t - 1))
            return pyro.sample("seen", dist.Poisson(left))

    dose = tensor(-0.5, requires_grad=True)
    trace = pyro.poutine.trace(cnf.do(model, {"t": 0.0})).get_trace()
    data = {name: site["value"] for name, site in trace.nodes.items() if name[0] in "lst"}
    for query in (cnf.do(model, {"t": dose}), cnf.counterfactual(model, data, {"t": dose})):
        seen = pyro.poutine.trace(query).get_trace().nodes["seen"]["value"]
        assert slope(seen.mean(), dose) == close_to(slope(30 * (1 - dose).sigmoid() ** 4, dose))


def coins(dose, *shape):
    def model():
        return pyro.sample("b", dist.Bernoulli(logits=pyro.sample("t", dist.Normal(0.0, 1.0))))

    with pyro.plate_stack("rows", shape):
        return cnf.do(model, {"t": dose})()


def buffered(b):
    buffer = torch.zeros(b.shape)
    for column in range(b.shape[1]):
        buffer[:, column] = b[:, column]
    return buffer


OUTCOMES = {
    "a function of the mean": (lambda b: (b.mean() - 2) ** 2, lambda p: (p - 2) ** 2),
    "a function of each column's mean": (lambda b: b.mean(0).log().sum(), lambda p: 3 * p.log()),
    "a function of each row's sum": (lambda b: (b.sum(-1) ** 2).mean(), lambda p: 3 * p + 6 * p**2),
    "neighbours": (lambda b: (b * b.roll(1, -1)).flip(-1).mean(), lambda p: p**2),
    "columns": (lambda b: (b.T[0] * b[:, 1] * b[:, 1]).mean(), lambda p: p**2),
    "a subgroup": (lambda b: -b[torch.arange(len(b)) % 2 == 0].flatten().mean(), lambda p: -p),
    "a table": (lambda b: torch.eye(2)[1, b.long()].mean(), lambda p: p),
    "a buffer": (lambda b: (buffered(b) ** 2).sum(-1).mean(), lambda p: 3 * p),
    "a count": (lambda b: (b == 1).sum() / b.numel(), lambda p: p),
    "a stack": (lambda b: torch.stack([b, 1 - b], -1).softmax(-1)[..., 0].mean(), lambda p: p * tensor(0.5).tanh()),
    "a loss": (lambda b: torch.nn.functional.mse_loss(b, torch.ones(b.shape)), lambda p: 1 - p),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_any_outcome_gets_its_own_gradient(name):
    (outcome, expected), dose = OUTCOMES[name], tensor(0.3, requires_grad=True)
    assert slope(outcome(coins(dose, ROWS, 3)), dose) == close_to(slope(expected(dose.sigmoid()), dose))


def test_separate_runs_and_scenarios_keep_their_own_scores():
    dose = tensor(0.0, requires_grad=True)
    assert slope(sum((2 * coins(dose) - 1).sign() for _ in range(200)) / 200, dose) == close_to([0.5])
    treated, untreated = coins(torch.stack([dose + 1, -dose])[:, None], ROWS)
    assert slope((treated - untreated).mean(), dose) == close_to(slope((dose + 1).sigmoid() + dose.sigmoid(), dose))
    with pytest.raises(ValueError, match=r"discrete node 'b', in scenarios"):
        (treated * untreated).mean().backward()


def test_gradients_that_cannot_be_estimated_are_refused():
    model, shift = mediated(*MEDIATORS["product"][::2], 500), torch.zeros((), requires_grad=True)
    data, move = model(), {"t": lambda t: t + shift}
    for query, outcome, reason in (
        (cnf.counterfactual(model, data, move), torch.median, "(kink|mix)"),
        (cnf.do(cnf.exogenous(model, cnf.abduct(model, data)()), move), torch.mean, "unknown distribution"),
        (cnf.do(model, move), torch.median, "mix 500 of its rows"),
    ):
        values = query()
        assert slope(values["side"].mean(), shift) == pytest.approx([2])
        with pytest.raises(ValueError, match=f"discrete node 'b'.*{reason}"):
            outcome(values["y"]).backward()


def test_an_elbo_counts_the_score_of_an_intervened_guide_once():
    def model():
        with pyro.plate("rows", ROWS):
            pyro.sample("b", dist.Bernoulli(0.1))

    def guide():
        with cnf.do(data={"dose": dose}), pyro.plate("rows", ROWS):
            logit = pyro.sample("dose", dist.Normal(0.0, 1.0), infer={"is_auxiliary": True})
            pyro.sample("b", dist.Bernoulli(logits=logit))

    dose = tensor(0.0, requires_grad=True)
    divergence = torch.distributions.kl_divergence(dist.Bernoulli(logits=dose), dist.Bernoulli(0.1))
    assert slope(Trace_ELBO().differentiable_loss(model, guide) / ROWS, dose) == close_to(slope(divergence, dose))


def test_a_trainable_discrete_site_that_nothing_reaches_is_no_obstacle():
    def model():
        t = pyro.sample("t", dist.Normal(0.0, 1.0))
        b = pyro.sample("b", dist.Bernoulli(logits=pyro.param("logit", torch.tensor(50.0))))
        return pyro.sample("y", dist.Normal(3 * b * t, 1.0))

    for handler in (cnf.do, lambda model, do: cnf.counterfactual(model, {"t": 0.0, "b": 1, "y": 0.0}, do)):
        dose = torch.ones((), requires_grad=True)
        handler(model, {"t": dose})().backward()
        assert dose.grad == 3


@pytest.mark.parametrize("b", ["observed", "guided", "enumerated"])
def test_svi_trains_an_intervention_on_a_model_with_a_discrete_site(b):
    def guide():
        if b == "guided":
            pyro.sample("b", dist.Bernoulli(logits=pyro.param("guess", torch.zeros(()))))

    def model():
        with cnf.do(data={"t": pyro.param("dose", torch.zeros(()))}):
            t = pyro.sample("t", dist.Normal(0.0, 1.0))
            infer = {"enumerate": "parallel"} if b == "enumerated" else {}
            value = pyro.sample(
                "b", dist.Bernoulli(logits=t), obs=torch.ones(()) if b == "observed" else None, infer=infer
            )
            pyro.sample("y", dist.Normal(value, 0.3), obs=torch.ones(()))

    loss = TraceEnum_ELBO(max_plate_nesting=0) if b == "enumerated" else Trace_ELBO()
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.2}), loss)
    for _ in range(60):
        svi.step()
    assert pyro.param("dose") > 1


def test_a_gradient_in_the_chance_of_a_discrete_setting():
    model, logit = mediated(*MEDIATORS["comparison"][::2]), torch.zeros((), requires_grad=True)
    scm = cnf.StructuralModel(
        [("b", "y")], {"b": lambda _: dist.Bernoulli(0.5), "y": lambda parents: dist.Normal(3 * parents["b"], 1.0)}
    )

    def outcomes(do):
        return [
            values["y"].mean()
            for values in (cnf.do(model, do)(), cnf.counterfactual(model, model(), do)(), scm.simulate(ROWS, do))
        ]

    for outcome in outcomes({"b": dist.Bernoulli(logits=logit)}):
        assert slope(outcome, logit) == close_to([0.75])
    for outcome in outcomes({"b": logit + 1}):
        with pytest.raises(ValueError, match="discrete node 'b'"):
            (outcome + logit).backward()
