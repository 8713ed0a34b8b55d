import copy
import pickle

import networkx as nx
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from torch.autograd import gradgradcheck
from torch.autograd.functional import jacobian
from torch.nn.functional import elu, leaky_relu

from pyro_causalnf.flows import CAREFL, CausalFlow, ConditionalCausalFlow
from pyro_causalnf.flows.conditioner import Conditioner

DIAMOND = nx.DiGraph([("a", "b"), ("a", "c"), ("b", "d"), ("c", "d"), ("e", "d")])
GRAPHS = {
    "diamond": DIAMOND,
    "chain": nx.path_graph(200, nx.DiGraph),
    "no edges": nx.empty_graph(4, nx.DiGraph),
    "hub": nx.DiGraph([(parent, 40) for parent in range(40)] + [(0, 1), (40, 41)]),
}
FLOWS = {
    "affine": lambda: CausalFlow(DIAMOND),
    "linear": lambda: CausalFlow(DIAMOND, hidden=(), base="laplace"),
    "paper": lambda: CausalFlow(DIAMOND, hidden=(32, 32, 32), activation=torch.nn.ELU()),
    "spline": lambda: CausalFlow(DIAMOND, transformer="spline", base="student", learn_base=True),
    "ordering": lambda: CausalFlow(ordering=list("abcde")),
    "carefl": lambda: CAREFL(list("abcde"), layers=3),
    "conditional": lambda: ConditionalCausalFlow(DIAMOND, 2, transformer="spline"),
}


@pytest.fixture(params=FLOWS)
def flow(request):
    flow = FLOWS[request.param]().double()
    for weight in flow.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return flow


def distribution(flow):
    return flow.distribution(*[torch.tensor([0.5, -1.0])] * isinstance(flow, ConditionalCausalFlow))


@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 3), (9000,)])
def test_inverse(flow, shape):
    (transform,) = distribution(flow).transforms
    u = 2 * torch.randn(*shape, 5, dtype=torch.float64)
    torch.testing.assert_close(transform.inv(transform(u)), u)


def test_density_is_the_change_of_variables(flow):
    law = distribution(flow)
    (transform,) = law.transforms
    for u in 3 * torch.randn(4, 5, dtype=torch.float64):
        x, log_det = transform(u), jacobian(transform, u).slogdet().logabsdet
        torch.testing.assert_close(transform.log_abs_det_jacobian(u, x), log_det)
        torch.testing.assert_close(law.log_prob(x), law.base_dist.log_prob(u) - log_det)


def test_chunks_and_large_batches_agree_with_small_ones(flow, monkeypatch):
    x = torch.randn(2, 300, 5, dtype=torch.float64, requires_grad=True)
    context = [torch.randn(300, 2)] * isinstance(flow, ConditionalCausalFlow)

    def results():
        law = flow.distribution(*context)
        density = law.log_prob(x)
        return density, law.transforms[0](x), torch.autograd.grad(density.sum(), [x, *flow.parameters()])

    expected = results()
    monkeypatch.setattr("pyro_causalnf.flows.conditioner._CHUNK", 1)
    monkeypatch.setattr("pyro_causalnf.flows.network._MOST_REPEATS", 0)
    torch.testing.assert_close(results(), expected)


@pytest.mark.parametrize("shape", [(), (3,), (4, 1)])
@pytest.mark.parametrize("batch", [(), (3,), (1, 3)])
@pytest.mark.parametrize("base", ["normal", "laplace", "student"])
def test_distribution_is_the_stock_one(base, batch, shape):
    flow = CausalFlow(DIAMOND, base=base, learn_base=True).double()
    flow.base.settings.data.normal_()
    stock = dist.TransformedDistribution(flow.base().to_event(1), [flow]).expand(batch)
    law, x = flow.distribution().expand(batch), torch.randn(*shape, 5, dtype=torch.float64)
    torch.testing.assert_close(law.log_prob(x), stock.log_prob(x))
    assert law.rsample([2]).shape == stock.rsample([2]).shape


@pytest.mark.parametrize("activation", [leaky_relu, elu, torch.tanh])
def test_second_derivatives(activation):
    law = CausalFlow(DIAMOND, activation=activation).double().distribution()
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    assert gradgradcheck(law.log_prob, x) and gradgradcheck(law.transforms[0], x)


def test_saved_weights_keep_their_names_and_shapes():
    state = CausalFlow(DIAMOND, hidden=(4,)).state_dict()
    assert {name: weight.shape for name, weight in state.items()} == {
        "network.groups.0.layers.0.constants": (2, 2),
        "network.groups.1.layers.0.weights.0": (3, 4, 3),
        "network.groups.1.layers.0.weights.1": (3, 2, 4),
        "network.groups.1.layers.0.biases.0": (3, 4, 1),
        "network.groups.1.layers.0.biases.1": (3, 2, 1),
        "base.settings": (2, 5),
    }


def test_every_weight_gets_a_gradient(flow):
    law = distribution(flow)
    law.log_prob(law.sample([20])).sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in flow.parameters())


def test_copies_made_after_use_agree(flow):
    pyro.module("flow", flow)
    x = distribution(flow).rsample([3])
    expected = distribution(flow).log_prob(x)
    for other in (pickle.loads(pickle.dumps(flow)), copy.deepcopy(flow)):
        assert torch.equal(distribution(other).log_prob(x), expected)
    torch.testing.assert_close(distribution(flow.float()).log_prob(x), expected.float(), atol=1e-3, rtol=1e-3)


def test_moves_to_another_device():
    flow = CausalFlow(DIAMOND, transformer="spline").to("meta")
    assert flow.inv(flow(torch.zeros(3, 5, device="meta"))).is_meta
    assert flow.distribution().log_prob(torch.zeros(50_000, 5, device="meta")).is_meta


@pytest.mark.parametrize("transformer", ["affine", "spline"])
@pytest.mark.parametrize("name", GRAPHS)
def test_jacobians_have_the_sparsity_of_the_graph_and_its_closure(name, transformer):
    graph = GRAPHS[name]
    flow = CausalFlow(graph, transformer=transformer).double()
    size = len(graph)
    u = torch.randn(size, dtype=torch.float64)
    for function, point, pattern in ((flow.inv, flow(u), graph), (flow, u, nx.transitive_closure_dag(graph))):
        # Row i of the batch yields row i of the Jacobian, so one backward pass does.
        rows = point.detach().repeat(size, 1).requires_grad_()
        (derivatives,) = torch.autograd.grad(function(rows).trace(), rows)
        expected = torch.eye(size) + torch.tensor(nx.to_numpy_array(pattern, flow.nodes)).T
        assert torch.equal(derivatives != 0, expected != 0)


def test_log_prob_runs_each_conditioner_once():
    flow, calls = CausalFlow(DIAMOND), []
    conditioners = [module for module in flow.modules() if isinstance(module, Conditioner)]
    for conditioner in conditioners:
        conditioner.register_forward_hook(lambda module, *_: calls.append(module))
    dist.TransformedDistribution(dist.Normal(torch.zeros(5), 1).to_event(1), flow).log_prob(torch.zeros(3, 5))
    assert calls == conditioners


@pytest.mark.parametrize("transformer", ["affine", "spline"])
def test_svi_reaches_the_true_density(transformer):
    x = torch.randn(1000)
    truth = dist.Normal(x.square() - 1, 0.5)
    data = torch.stack([x, truth.sample()], -1)
    flow = CausalFlow([("x", "y")], transformer=transformer)

    def model():
        pyro.module("flow", flow)
        with pyro.plate("rows", len(data)):
            pyro.sample("values", flow.distribution(), obs=data)

    svi = SVI(model, lambda: None, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
    losses = [svi.step() / len(data) for _ in range(200)]
    entropy = -(dist.Normal(0, 1).log_prob(x) + truth.log_prob(data[:, 1])).mean()
    assert losses[-1] == pytest.approx(entropy.item(), abs=0.08)


def test_context_batches_and_reaches_every_node():
    flow = ConditionalCausalFlow(DIAMOND, 2)
    law = dist.ConditionalTransformedDistribution(flow.base().to_event(1), [flow]).condition(torch.zeros(6, 2))
    x = law.sample([3])
    assert x.shape == (3, 6, 5) and law.log_prob(x).shape == (3, 6) and x[0, :, 0].unique().numel() == 6
    assert jacobian(lambda context: flow.condition(context).inv(torch.zeros(5)), torch.zeros(2)).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: CausalFlow(), "either a graph or ordering"),
        (lambda: CausalFlow(DIAMOND, base="gauss"), "'normal', 'laplace', 'student'"),
        (lambda: CausalFlow(DIAMOND, transformer="splines"), "Did you mean 'spline'"),
        (lambda: CausalFlow(DIAMOND, hidden=32), "layer widths"),
        (lambda: CausalFlow(DIAMOND)(torch.zeros(3, 4)), "5 columns"),
        (lambda: CausalFlow(DIAMOND).distribution().log_prob(torch.zeros(3, 4)), "5 columns"),
        (lambda: CausalFlow(torch.eye(3)), "orientation|rows="),
        (lambda: ConditionalCausalFlow(DIAMOND, 2).condition(torch.zeros(3)), "2 features"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


@pytest.mark.parametrize("name", ["affine", "conditional"])
def test_a_flow_under_a_used_name_is_refused(name):
    def step(flow, **options):
        def model():
            pyro.module("flow", flow, **options)
            pyro.sample("values", distribution(flow), obs=torch.zeros(5))

        return SVI(model, lambda: None, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO()).step()

    first, second = step(FLOWS[name]()), FLOWS[name]()
    with pytest.raises(ValueError, match="under the name 'flow'"):
        step(second)
    assert step(second, update_module_params=True) < first


def test_the_inverse_is_a_module_with_the_same_weights():
    flow, x = CausalFlow(DIAMOND), torch.randn(3, 5)
    assert list(map(id, flow.inv.parameters())) == list(map(id, flow.parameters())) and flow.inv.inv is flow
    noise = dist.TransformedDistribution(flow.distribution(), [copy.deepcopy(flow.inv)])
    torch.testing.assert_close(noise.log_prob(x), dist.Normal(0.0, 1.0).log_prob(x).sum(-1))
