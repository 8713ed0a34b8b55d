"""A gradient that crosses a discrete node is refused, and no other is."""

import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO

import pyro_causalnf as cnf


def written_in_place(b):
    effect = torch.zeros(b.shape)
    effect[b == 1] = 3.0
    return effect


MEDIATORS = {
    "product": (lambda t: dist.Bernoulli(logits=t), lambda b: 3 * b),
    "comparison": (lambda t: dist.Bernoulli(logits=t), lambda b: torch.where(b == 1, 3.0, 0.0)),
    "in place": (lambda t: dist.Bernoulli(logits=t), written_in_place),
    "count": (lambda t: dist.Poisson(t.exp()), torch.sqrt),
    "index": (lambda t: dist.Categorical(logits=t[..., None] * torch.arange(3.0)), lambda b: torch.arange(3.0)[b]),
    "ordered": (lambda t: dist.OrderedLogistic(t, torch.arange(2.0)), lambda b: b.float()),
}


def mediated(family, effect):
    def model():
        with pyro.plate("rows", 20):
            t = pyro.sample("t", dist.Normal(0.0, 1.0))
            b = pyro.sample("b", family(t))
            y = pyro.sample("y", dist.Normal(effect(b) - t, 1.0))
            return {"t": t, "b": b, "y": y, "side": pyro.sample("side", dist.Normal(2 * t, 1.0))}

    return model


@pytest.mark.parametrize("name", MEDIATORS)
def test_a_gradient_across_a_discrete_site_is_refused(name):
    model, shift = mediated(*MEDIATORS[name]), torch.zeros((), requires_grad=True)
    data, move = model(), {"t": lambda t: t + shift}
    for query in (
        cnf.do(model, move),
        cnf.counterfactual(model, data, move),
        cnf.counterfactual(model, {"t": data["t"]}, move),
        cnf.do(cnf.exogenous(model, cnf.abduct(model, data)()), move),
    ):
        values = query()
        assert torch.autograd.grad(values["side"].mean(), shift, retain_graph=True)[0].item() == pytest.approx(2)
        for output in (values["y"], values["b"].float()):
            with pytest.raises(ValueError, match="discrete node 'b'"):
                output.mean().backward()
        assert pickle.loads(pickle.dumps(values["b"])).tolist() == values["b"].numpy().tolist()
    assert torch.autograd.grad(cnf.do(model, move | {"b": 1})()["y"].mean(), shift)[0].item() == pytest.approx(-1)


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


def test_a_gradient_in_the_chance_of_a_discrete_setting_is_refused():
    model, logit = mediated(*MEDIATORS["comparison"]), torch.zeros((), requires_grad=True)
    scm = cnf.StructuralModel(
        [("b", "y")], {"b": lambda _: dist.Bernoulli(0.5), "y": lambda parents: dist.Normal(parents["b"], 1.0)}
    )
    for setting in (dist.Bernoulli(logits=logit), logit + 1):
        do = {"b": setting}
        for values in (cnf.do(model, do)(), cnf.counterfactual(model, model(), do)(), scm.simulate(5, do)):
            with pytest.raises(ValueError, match="discrete node 'b'"):
                (values["y"].mean() + logit).backward()
