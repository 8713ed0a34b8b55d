import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions.transforms import AffineAutoregressive, Permute
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoNormal
from pyro.nn import AutoRegressiveNN
from torch.distributions import transforms

import pyro_causalnf as cnf

STANDARD = dist.Normal(torch.zeros(4, dtype=torch.float64), 1.0).to_event(1)
# Row i holds the effects of the noises on column i, for the chain with b = 2a + u, c = b + u and d = c + u.
CHAIN = torch.tensor([[1.0, 0, 0, 0], [2, 1, 0, 0], [2, 1, 1, 0], [2, 1, 1, 1]], dtype=torch.float64)


@pytest.fixture(autouse=True)
def double_precision():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def site(law):
    return lambda: pyro.sample("x", law)


def autoregressive(order):
    return AffineAutoregressive(AutoRegressiveNN(4, [16], permutation=torch.tensor(order)))


def zuko_flow():
    validating = torch.distributions.Distribution._validate_args
    from pyro.contrib.zuko import ZukoToPyro
    from zuko.flows import MAF

    # Importing zuko switches validation off for the whole process.
    torch.distributions.Distribution.set_default_validate_args(validating)
    return ZukoToPyro(MAF(4, transforms=1)())


LAWS = {
    "causal flow": lambda: cnf.CausalFlow(ordering=range(4), transformer="spline", base="laplace").distribution(),
    "carefl": lambda: cnf.CAREFL(range(4), layers=3).distribution(),
    "conditional": lambda: cnf.ConditionalCausalFlow(None, 2, ordering=range(4)).distribution(torch.ones(2)),
    "rescaled": lambda: dist.TransformedDistribution(
        STANDARD, [cnf.CausalFlow(ordering=range(4)), dist.transforms.AffineTransform(1.0, 2.0)]
    ),
    "pyro": lambda: dist.TransformedDistribution(STANDARD, [autoregressive([0, 1, 2, 3]) for _ in range(2)]),
    "zuko": zuko_flow,
    "gaussian": lambda: dist.MultivariateNormal(STANDARD.mean, scale_tril=CHAIN),
}


@pytest.mark.parametrize("columns", [{0: 1, 2: 5}, {2: 5, 0: 1}])
def test_one_target_may_descend_from_another(columns):
    model = site(dist.MultivariateNormal(torch.zeros(4), scale_tril=CHAIN))
    assert cnf.counterfactual(model, {"x": torch.zeros(4)}, {"x": columns})().tolist() == [1, 2, 5, 5]
    inner, outer = ({"x": {column: value}} for column, value in columns.items())
    assert cnf.do(cnf.exogenous(cnf.do(model, inner), {"x": torch.zeros(4)}), outer)().tolist() == [1, 2, 5, 5]


@pytest.mark.parametrize("name", LAWS)
def test_counterfactuals_change_only_the_noise_of_their_targets(name):
    model = site(LAWS[name]())
    data = pyro.plate("rows", 20)(model)().detach()
    result = cnf.counterfactual(model, {"x": data}, {"x": {2: -0.5, 1: lambda value: value + 1}})()
    assert torch.equal(result[:, 0], data[:, 0]) and (result[:, 2] == -0.5).all()
    torch.testing.assert_close(result[:, 1], data[:, 1] + 1)
    before, after = (cnf.abduct(model, {"x": x})()["x"] for x in (data, result))
    torch.testing.assert_close(after[:, 3], before[:, 3])
    assert not torch.allclose(result[:, 3], data[:, 3])


@pytest.mark.parametrize("name", LAWS)
def test_log_prob_drops_the_conditional_of_the_target(name):
    law = LAWS[name]()
    x = torch.tensor([0.3, -0.2, 0.4, 0.1], dtype=torch.float64)
    # The last column's conditional comes from normalising the joint along that column.
    grid = torch.linspace(-25, 25, 10001, dtype=torch.float64)
    line = torch.cat([x[:3].expand(len(grid), 3), grid[:, None]], -1)
    marginal = torch.trapezoid(law.log_prob(line).exp(), grid).log()

    def score(columns):
        return poutine.trace(poutine.condition(cnf.do(site(law), {"x": columns}), {"x": x})).get_trace().log_prob_sum()

    torch.testing.assert_close(score({3: 0.1}), marginal, atol=1e-3, rtol=0)
    torch.testing.assert_close(score({0: 0.3, 1: -0.2, 2: 0.4}), law.log_prob(x) - marginal, atol=1e-3, rtol=0)


def test_the_causal_order_need_not_be_the_column_order():
    model = site(dist.TransformedDistribution(STANDARD, [autoregressive([3, 1, 2, 0])]))
    data = model().detach()
    result = cnf.counterfactual(model, {"x": data}, {"x": {1: dist.Normal(3.0, 0.1), 2: 1.0}})()
    assert result[3] == data[3] and result[2] == 1 and 2 < result[1] < 4
    before, after = (cnf.abduct(model, {"x": x})()["x"] for x in (data, result))
    torch.testing.assert_close(after[0], before[0])


@pytest.mark.parametrize("parallel", [False, True])
def test_columns_go_by_node_name(parallel):
    flow = cnf.CausalFlow([("t", "y"), ("z", "t")])
    model = cnf.do(pyro.plate("rows", 5)(site(flow.distribution())), {"t": torch.tensor([[1.0], [1.0], [2.0]])})
    x = Predictive(model, num_samples=4, parallel=parallel)()["x"]
    assert x.shape == (4, 3, 5, 3) and (x[:, 2, :, 1] == 2).all()
    assert torch.equal(x[:, 0], x[:, 1]) and x[..., 0].unique().numel() == 20


def test_mistakes():
    named = site(cnf.CausalFlow([("dose", "y")]).distribution())
    for data in ({"dos": 1.0}, {"x": {"dos": 1.0}}):
        with pytest.raises(KeyError, match="Did you mean 'dose'"):
            cnf.do(named, data)()
    with pytest.raises(ValueError, match="from_flow"):
        AutoNormal(cnf.do(named, {"dose": 1.0}))()
    layers = [autoregressive([0, 1, 2, 3]), Permute(torch.tensor([3, 2, 1, 0])), autoregressive([0, 1, 2, 3])]
    with pytest.raises(ValueError, match="triangular"):
        cnf.do(site(dist.TransformedDistribution(STANDARD, layers)), {"x": {1: 3.0}})()


ELEMENTWISE = {
    "exp": transforms.ExpTransform(),
    "inverse": transforms.AffineTransform(1.0, 2.0, event_dim=1).inv,
    "composed": transforms.ComposeTransform([transforms.AffineTransform(1.0, 2.0, 1), transforms.SoftplusTransform()]),
    "independent": transforms.IndependentTransform(transforms.SigmoidTransform(), 1),
    "by column": transforms.CatTransform([transforms.ExpTransform(), transforms.identity_transform], -1, [2, 1]),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_names_survive_elementwise_transforms(name):
    flow, outer = cnf.CausalFlow([("z", "t"), ("t", "y")]), ELEMENTWISE[name]
    rows, base = torch.randn(6, 3), flow.base().to_event(1)
    dose = outer(torch.full((3,), 0.5))[1]
    expected = outer(cnf.counterfactual(site(flow.distribution()), {"x": rows}, {"t": 0.5})())
    for inner, steps in (
        (flow.distribution(), [outer]),
        (base, [flow, outer]),
        (base, [transforms.ComposeTransform([flow, outer])]),
    ):
        model = site(dist.TransformedDistribution(inner, steps))
        torch.testing.assert_close(cnf.counterfactual(model, {"x": outer(rows)}, {"t": dose})(), expected)
    with pytest.raises(KeyError, match="'t'"):
        cnf.do(site(dist.TransformedDistribution(flow.distribution(), Permute(torch.arange(3).flip(0)))), {"t": 1})()


def test_a_numbered_node_is_the_column_of_that_number():
    flow = cnf.CausalFlow([(2, 0), (0, 1)])
    scm, rows = cnf.StructuralModel.from_flow(flow), torch.randn(6, 3)
    expected = cnf.counterfactual(site(flow.distribution()), {"x": rows}, {0: 5.0})()
    assert flow.nodes == (0, 1, 2) and (expected[:, 0] == 5).all()
    assert torch.equal(expected[:, 2], rows[:, 2]) and (expected[:, 1] != rows[:, 1]).all()
    for view in (scm.joint(), dist.TransformedDistribution(flow.base().to_event(1), scm.as_transform())):
        torch.testing.assert_close(view.log_prob(rows), flow.distribution().log_prob(rows))
        torch.testing.assert_close(cnf.counterfactual(site(view), {"x": rows}, {"0": 5.0})(), expected)
