import networkx as nx
import pyro
import pytest
import torch
from pyro.distributions import Bernoulli, Normal

import pyro_causalnf as cnf
from pyro_causalnf.seeding import seeded

ZEROS = dict.fromkeys("abcd", torch.zeros(1, dtype=torch.float64))


def test_several_targets_on_a_chain(chain):
    for result in (chain.propagate(ZEROS, {"c": 5, "a": 1}), chain.simulate(1, {"a": 1, "c": 5}, noise=ZEROS)):
        assert [value.item() for value in result.values()] == [1, 2, 5, 5]


def test_only_what_is_needed_is_evaluated(chain):
    calls = []
    for node in chain.nodes:
        chain.mechanism(node).register_forward_hook(lambda *_, node=node: calls.append(node))
    assert chain.propagate(ZEROS, {"b": 1}, outputs=["c"]) == {"c": 1}
    assert calls.count("c") == 2 and "a" not in calls and "d" not in calls
    assert chain.affected({"a": 1, "b": torch.exp}, ["c"]) == ("b", "c")


def test_the_handler_evaluates_only_descendants(mixed):
    data, widths = mixed.simulate(50), []
    cnf.counterfactual(mixed, data, {"binary": 1})()
    hook = mixed.mechanism("count").register_forward_hook(lambda _, __, law: widths.append(law.batch_shape.numel()))
    cnf.counterfactual(mixed, data, {"binary": 1})()
    hook.remove()
    assert widths == []


def test_a_null_intervention_returns_the_factual_rows_of_every_kind(mixed):
    data = mixed.simulate(300)
    for node in mixed.nodes:
        for result in (
            mixed.propagate(data, {node: data[node]}),
            cnf.counterfactual(mixed, data, {node: data[node]})(),
        ):
            torch.testing.assert_close(result, data, atol=0, rtol=0)


def test_non_descendants_never_change(mixed):
    data = mixed.simulate(300)
    for result in (mixed.propagate(data, {"binary": 1}), cnf.counterfactual(mixed, data, {"binary": 1})()):
        assert [node for node in mixed.nodes if not torch.equal(result[node], data[node])] == ["binary", "y"]


def test_scenarios_share_the_noise_of_every_kind(mixed):
    doses = {"x": torch.tensor([[0.3], [0.3], [1.0]])}
    for result in (mixed.simulate(100, doses), mixed.propagate(mixed.simulate(100), doses)):
        for value in result.values():
            assert torch.equal(value[0], value[1]) and not torch.equal(value[0], value[2])


def test_one_seed_gives_one_noise_under_any_setting(mixed):
    with seeded(0):
        natural = mixed.simulate(100)
    with seeded(0):
        treated = mixed.simulate(100, {"binary": 1, "category": natural["category"]})
    same = natural["binary"] == 1
    torch.testing.assert_close(treated["y"][same], natural["y"][same])


def test_log_probs_under_do(chain):
    terms = chain.log_probs(ZEROS, {"b": 2.0, "d": Normal(3.0, 1.0)})
    expected = {node: Normal(loc, 1.0).log_prob(ZEROS["a"]) for node, loc in {"a": 0.0, "c": 2.0, "d": 3.0}.items()}
    torch.testing.assert_close(terms, expected)


def test_a_deep_chain_needs_no_recursion():
    graph = nx.relabel_nodes(nx.path_graph(1500, nx.DiGraph), str)
    scm = cnf.StructuralModel(graph, dict.fromkeys(graph, lambda parents: Normal(sum(parents.values()) + 0.0, 1.0)))
    assert scm.propagate(dict.fromkeys(graph, torch.zeros(1)), {"0": 1.0})["1499"] == 1


def test_mistakes(chain, mixed):
    with pytest.raises(KeyError, match="Did you mean 'binary'"):
        mixed.simulate(1, {"binery": 1})
    for scm, node in ((mixed, "binary"), (chain.replace("b", lambda _: Bernoulli(0.5)), "b")):
        for query in (lambda scm=scm, node=node: scm.simulate(1, {node: 7}), cnf.do(scm, {node: 7})):
            with pytest.raises(ValueError, match="Valid choices: 0, 1"):
                query()
    with pytest.raises(KeyError, match="needs values for node 'c'"):
        chain.propagate({"a": torch.zeros(1), "b": torch.zeros(1)}, {"b": 1})
    with pytest.raises(ValueError, match="none for 'y'"):
        cnf.StructuralModel([("x", "y")], {"x": lambda _: Normal(0.0, 1.0)})
    with pytest.raises(KeyError, match="Unknown parent 'a'"):
        chain.replace("c", lambda parents: Normal(parents["a"], 1.0))()
    with pytest.raises(ValueError, match="not its parents"):
        mixed.replace("x", mixed.mechanism("y"))


@pytest.mark.parametrize("node", ["binary", "ordinal", "category", "count"])
def test_a_gradient_across_a_discrete_node_is_the_slope_of_the_mean(mixed, node):
    rows, shift = 20_000, torch.ones((), dtype=torch.float64, requires_grad=True)
    data = mixed.simulate(rows)
    held = {other: data[other] for other in ("binary", "ordinal", "category", "count", "positive") if other != node}
    do, vector = held | {"x": data["x"] + shift}, torch.stack(list(data.values()), -1)
    # Enumerate the node in some rows, with the outcome's noise as it was.
    few = {name: value[:3000] for name, value in data.items()}
    levels = torch.tensor(mixed.mechanism(node).domain.levels or range(120), dtype=torch.float64)[:, None]
    chances = mixed.mechanism(node)({"x": few["x"] + shift}).log_prob(levels).exp()
    expected = torch.autograd.grad((chances * mixed.propagate(few, {node: levels})["y"]).sum(0).mean(), shift)[0].item()
    noise = mixed.infer_noise(data, ["y"])
    for values in (
        mixed.propagate(data, do),
        mixed.simulate(rows, do, noise=noise),
        cnf.counterfactual(mixed, data, do)(),
        cnf.do(cnf.exogenous(pyro.plate("rows", rows)(mixed), noise), do)(),
    ):
        found = torch.autograd.grad((values["y"] - data["y"]).mean(), shift)[0].item()
        assert found == pytest.approx(expected, rel=0.15)
    joint = cnf.counterfactual(lambda: pyro.sample("all", mixed.joint()), {"all": vector}, do)()
    with pytest.raises(ValueError, match=f"discrete node '{node}'"):
        joint[:, list(data).index("y")].mean().backward()


def test_a_gradient_beside_discrete_nodes_is_the_slope(mixed):
    data, scale = mixed.simulate(30), torch.ones((), dtype=torch.float64, requires_grad=True)

    def mean(scale):
        return mixed.propagate(data, {"positive": lambda value: scale * value})["y"].mean()

    assert torch.autograd.gradcheck(mean, scale)
