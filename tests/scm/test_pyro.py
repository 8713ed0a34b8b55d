"""A fitted model is an ordinary Pyro model."""

import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from chirho.counterfactual.handlers import MultiWorldCounterfactual
from chirho.indexed.ops import IndexSet, gather
from chirho.interventional.handlers import do as chirho_do
from chirho.observational.handlers import condition as chirho_condition
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal
from pyro.infer.inspect import get_model_relations

import pyro_causalnf as cnf
from pyro_causalnf.graph import CausalGraph


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive(mixed, parallel):
    draws = Predictive(cnf.do(pyro.plate("rows", 3)(mixed), {"ordinal": 0.1}), num_samples=4, parallel=parallel)()
    assert {node: value.shape for node, value in draws.items()} == dict.fromkeys(mixed.nodes, (4, 3))
    assert (draws["ordinal"] == 0.1).all() and draws["y"].unique().numel() == 12


def test_python_numbers_and_single_precision_are_accepted(mixed):
    row = {node: value.item() for node, value in mixed.simulate(do={"ordinal": 0.1}).items()}
    expected = sum(mixed.log_probs(row).values())
    for data in (row, {node: torch.tensor(value) for node, value in row.items()}):
        score = poutine.trace(poutine.condition(mixed, data)).get_trace().log_prob_sum()
        torch.testing.assert_close(score, expected, atol=1e-4, rtol=0)
        assert cnf.counterfactual(mixed, data, {"ordinal": torch.tensor(0.7)})()["ordinal"].item() == pytest.approx(0.7)


def test_render_model_draws_the_graph(mixed):
    parents = get_model_relations(mixed)["sample_sample"]
    assert {(parent, node) for node in parents for parent in parents[node]} == set(mixed.graph.edges)


def test_missing_parents_are_noticed(mixed):
    data = mixed.simulate(3)
    for node in mixed.nodes[:-1]:
        with pytest.raises(ValueError, match=f"depends on '{node}'"):
            cnf.abduct(mixed, {name: value for name, value in data.items() if name != node})()


def test_missing_descendants_are_drawn(mixed):
    result = pyro.plate("rows", 50)(cnf.counterfactual(mixed, {"x": 0.0}, {"x": 1.0}))()
    assert result["y"].unique().numel() == 50


def posterior_mean(scm, evidence):
    grid = torch.linspace(-5, 5, 401, dtype=torch.float64)
    return (sum(scm.log_probs({"z.1": grid, **evidence}).values()).softmax(0) @ grid).item()


EVIDENCE = {"my t": torch.tensor(2.5), "y": torch.tensor(3.0)}


def test_an_autoguide_finds_the_posterior_and_leaves_the_weights(continuous):
    model = poutine.condition(continuous, EVIDENCE)
    guide, before = AutoNormal(model), copy.deepcopy(continuous.state_dict())
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO(num_particles=16, vectorize_particles=True))
    for _ in range(80):
        svi.step()
    assert guide.median()["z.1"].item() == pytest.approx(posterior_mean(continuous, EVIDENCE), abs=0.15)
    torch.testing.assert_close(continuous.state_dict(), before, atol=0, rtol=0)


def test_nuts_finds_the_posterior(continuous):
    kernel = NUTS(poutine.condition(continuous, EVIDENCE), max_tree_depth=3)
    start = {"z.1": torch.ones((), dtype=torch.float64)}
    mcmc = MCMC(kernel, num_samples=60, warmup_steps=30, initial_params=start, disable_progbar=True)
    mcmc.run()
    assert mcmc.get_samples()["z.1"].mean().item() == pytest.approx(posterior_mean(continuous, EVIDENCE), abs=0.15)


def test_enumeration_sums_out_a_node(mixed):
    row = mixed.simulate()
    terms = sum(mixed.log_probs(row | {"category": torch.arange(3.0)}).values())
    del row["category"]
    loss = TraceEnum_ELBO(max_plate_nesting=0).loss(config_enumerate(poutine.condition(mixed, row)), lambda: None)
    assert -loss == pytest.approx(terms.logsumexp(0).item())


@pytest.mark.parametrize("local", [False, True])
def test_svi_trains_each_model_that_asks_for_it(continuous, local):
    data = continuous.joint().sample([200]) + torch.tensor([0.0, 0.0, 1.0])
    for scm in (copy.deepcopy(continuous), pickle.loads(pickle.dumps(continuous))):

        def model(scm=scm):
            scm.register_weights()
            with pyro.plate("rows", len(data)):
                pyro.sample("values", scm.joint(), obs=data)

        with pyro.settings.context(module_local_params=local):
            svi = SVI(model, lambda: None, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
            for _ in range(15):
                svi.step()
        assert scm.joint().log_prob(data).mean() > continuous.joint().log_prob(data).mean() + 0.3


def test_mechanisms_move_between_learnt_and_hand_written_models(continuous):
    def model():
        z = pyro.sample("z", dist.Uniform(0.0, 1.0))
        return pyro.sample("t", continuous.mechanism("my t")({"z.1": z}))

    assert cnf.counterfactual(model, {"z": 0.0, "t": 0.0}, {"z": 1.0})().item() == pytest.approx(1, abs=0.15)
    replaced = continuous.replace("y", lambda parents: dist.Normal(10 * parents["my t"], 1.0))
    row = dict.fromkeys(continuous.nodes, 0.0)
    assert cnf.counterfactual(replaced, row, {"my t": 1.0})()["y"] == 10
    assert cnf.counterfactual(continuous, row, {"my t": 1.0})()["y"] < 2


def test_chirho_agrees_on_interventions(continuous):
    with MultiWorldCounterfactual(-2), chirho_do(actions={"my t": torch.tensor(1.0)}), pyro.plate("rows", 4000):
        y = gather(continuous()["y"], IndexSet(**{"my t": {1}}))
    ours = pyro.plate("rows", 4000)(cnf.do(continuous, {"my t": 1.0}))()["y"]
    assert y.median().item() == pytest.approx(ours.median().item(), abs=0.08)


@pytest.mark.parametrize("action", [1.0, torch.ones(5), lambda t: t.float() + 1])
def test_chirho_agrees_on_counterfactuals(continuous, action):
    for scm in (continuous, cnf.StructuralModel.from_flow(cnf.CausalFlow(continuous.graph, transformer="spline"))):
        data = {node: value.detach().float() for node, value in scm.simulate(5).items()}
        with MultiWorldCounterfactual(-2), chirho_do(actions={"my t": action}), chirho_condition(data=data):
            y = gather(pyro.plate("rows", 5)(scm)()["y"], IndexSet(**{"my t": {1}}))
        torch.testing.assert_close(y.flatten(), cnf.counterfactual(scm, data, {"my t": action})()["y"])


def test_chirho_conditions_on_every_kind(mixed):
    data = {node: value.float() for node, value in mixed.simulate(5).items()}
    with MultiWorldCounterfactual(-2), chirho_do(actions={"x": 1}), chirho_condition(data=data):
        values = pyro.plate("rows", 5)(mixed)()
        torch.testing.assert_close(
            {node: gather(value, IndexSet(x={0})).flatten().float() for node, value in values.items()}, data
        )


def test_handlers_refuse_what_the_graph_cannot_answer():
    graph = CausalGraph(undirected=[("a", "b")])
    scm = cnf.StructuralModel(graph, dict.fromkeys("ab", lambda parents: dist.Normal(sum(parents.values()) + 0.0, 1.0)))
    assert cnf.do(cnf.do(scm, {"a": 1.0}), {"b": 2.0})() == {"a": 1, "b": 2}
    for model in (scm, lambda: pyro.sample("all", scm.joint())):
        with pytest.raises(ValueError, match="'a'"):
            cnf.do(model, {"a": 1.0})()


def test_render_model_draws_no_edge_across_an_intervention(chain):
    parents = get_model_relations(cnf.do(chain, {"b": 1.0}))["sample_sample"]
    assert "a" not in parents["b"] + parents["c"] and parents["d"] == ["c"]


@pytest.mark.parametrize("do", [{"positive": -1.0}, {"count": 2.5}, {"positive": lambda value: value - 1e3}])
def test_inferred_bounds_do_not_bind_an_intervention(mixed, do):
    data = mixed.simulate(5)
    with pytest.warns(cnf.CausalWarning, match=f"'{next(iter(do))}' is set outside"):
        torch.testing.assert_close(cnf.counterfactual(mixed, data, do)(), mixed.propagate(data, do))
        assert cnf.do(cnf.do(mixed, do), dict.fromkeys(do, torch.neg))()["y"].isfinite()


def test_a_model_trained_by_svi_can_be_pickled(continuous):
    scm, data = copy.deepcopy(continuous), continuous.joint().sample([5])

    def model():
        scm.register_weights()
        with pyro.plate("rows", len(data)):
            pyro.sample("values", scm.replace("z.1", lambda _: dist.Normal(0.0, 1.0)).joint(), obs=data)

    SVI(model, lambda: None, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO()).step()
    assert torch.equal(pickle.loads(pickle.dumps(scm)).joint().log_prob(data), scm.joint().log_prob(data))


@pytest.mark.parametrize("do", [cnf.do, poutine.do, chirho_do])
def test_no_library_can_set_what_the_graph_does_not_identify(do):
    graph = CausalGraph([("z", "t"), ("t", "y")], bidirected=[("t", "y")])
    scm = cnf.StructuralModel(
        graph, dict.fromkeys("zty", lambda parents: dist.Normal(sum(parents.values()) + 0.0, 1.0))
    )
    one = torch.ones(())
    assert do(scm, {"y": one})()["y"] == 1
    for model in (scm, cnf.counterfactual(scm, dict.fromkeys("zty", 0.0), {})):
        with pytest.raises(cnf.UnidentifiedError):
            do(model, {"t": one})()


def train(scm, data, steps=2):
    def model():
        scm.register_weights()
        with pyro.plate("rows", len(data)):
            pyro.sample("values", scm.joint(), obs=data)

    svi = SVI(model, lambda: None, pyro.optim.SGD({"lr": 1e-6}), Trace_ELBO())
    return [svi.step() for _ in range(steps)]


def test_training_resumes_from_a_restored_parameter_store(continuous, tmp_path):
    data, store = continuous.joint().sample([50]) + 1, pyro.get_param_store()
    scm = copy.deepcopy(continuous)
    train(scm, data)
    store.save(tmp_path / "store")
    state, expected = copy.deepcopy(store.get_state()), train(scm, data)
    assert expected[1] < expected[0]
    store.set_state(state)
    assert train(scm, data) == pytest.approx(expected)
    # As in a new process, which starts from the same fitted model.
    store.clear()
    store.load(tmp_path / "store")
    assert train(copy.deepcopy(continuous), data) == pytest.approx(expected)


def test_svi_trains_a_model_whose_discrete_nodes_are_observed(mixed):
    first, second = train(copy.deepcopy(mixed), mixed.joint().sample([50]))
    assert second < first


def test_a_vector_node_passes_through_handlers_and_sweeps():
    class Vector(cnf.mechanisms.Mechanism):
        def forward(self, values):
            return dist.Normal(values["t"][..., None] * torch.tensor([1.0, 2.0]), 1.0).to_event(1)

    equations = {
        "t": lambda _: dist.Normal(0.0, 1.0),
        "v": Vector(["t"], cnf.Domain(shape=(2,))),
        "y": lambda parents: dist.Normal(parents["v"].sum(-1), 1.0),
    }
    scm = cnf.StructuralModel([("t", "v"), ("v", "y")], equations)
    data, shifts = scm.simulate(2), torch.tensor([[0.0], [1.0], [2.0]])
    noise = scm.infer_noise(data)
    for do, change in (({"t": lambda t: t + shifts}, 3 * shifts), ({"v": torch.ones(2)}, 2 - data["v"].sum(-1))):
        for result in (
            scm.propagate(data, do),
            scm.simulate(2, do, noise=noise),
            cnf.counterfactual(scm, data, do)(),
            pyro.plate("rows", 2)(cnf.do(cnf.exogenous(scm, cnf.abduct(scm, data)()), do))(),
        ):
            torch.testing.assert_close(result["y"], data["y"] + change, check_dtype=False)
            assert result["v"].shape == (*result["y"].shape, 2)
    for view in (scm.joint, scm.as_transform):
        with pytest.raises(ValueError, match="one column per node, and 'v'"):
            view()


def test_writing_to_a_result_leaves_the_data_alone(chain):
    def model():
        return chain()["a"].add_(1)

    data = {node: torch.zeros(2, dtype=torch.float64) for node in chain.nodes}
    assert cnf.counterfactual(model, data, {"c": 1.0})().tolist() == [1, 1] and not data["a"].any()
