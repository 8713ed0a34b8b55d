import networkx as nx
import numpy as np
import pytest
from scipy import integrate

from benchmarks.speed.workloads import workload
from benchmarks.truth.linear import read_network
from benchmarks.truth.paper import paper_scm
from benchmarks.truth.random_scms import random_scm, training_rows, widest_node
from benchmarks.truth.rough_scms import rough_scm


def test_paper_truth_keeps_the_noise_under_an_intervention():
    scm = paper_scm("triangle-lin")
    noise = scm.draw_noise(50, np.random.default_rng(0))
    factual, changed = scm.simulate(noise), scm.simulate(noise, {"x1": 3.0})
    np.testing.assert_allclose(changed - factual, np.outer(3 - factual["x1"], [1, 10, 6]), atol=1e-9)


def test_twenty_seeds_meet_every_size_and_width():
    assert len({(training_rows(seed), widest_node(seed)) for seed in range(20)}) == 20


@pytest.mark.parametrize("seed", range(8))
def test_random_scm_is_seeded_invertible_and_as_wide_as_stated(seed):
    scm = random_scm(seed)
    noise = scm.draw_noise(300, np.random.default_rng(0))
    table = scm.simulate(noise)
    assert table.equals(random_scm(seed).simulate(noise))
    assert max(degree for _, degree in scm.graph.in_degree) == widest_node(seed)
    for node, equation in scm.equations.items():
        np.testing.assert_allclose(equation.abduct(table, table[node].to_numpy()), noise[node], atol=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_random_density_gives_the_mass_that_the_equation_puts_between_two_values(seed):
    scm, rng = random_scm(seed), np.random.default_rng(0)
    row = scm.draw(1, rng).iloc[0]
    parents = {node: np.full(5000, value) for node, value in row.items()}
    for equation in scm.equations.values():
        draws = equation.value(parents, equation.draw_noise(5000, rng))
        grid = np.linspace(*np.quantile(draws, [0.1, 0.9]), 5000)
        assert integrate.trapezoid(np.exp(equation.log_prob(parents, grid)), grid) == pytest.approx(0.8, abs=0.025)


def test_every_node_of_a_speed_workload_descends_from_the_first():
    task = workload(nodes=12, rows=10)
    assert nx.descendants(task.graph, "x0") == set(task.train.columns[1:])


def test_network_has_its_published_size(shared_data):
    graph = read_network(shared_data / "networks" / "ecoli70.json").graph
    assert (len(graph), graph.number_of_edges()) == (46, 70)


@pytest.mark.parametrize("seed", range(3))
def test_a_rough_scm_gives_each_discrete_value_as_often_as_its_density_says(seed):
    scm, rng = rough_scm(seed), np.random.default_rng(0)
    table = scm.draw(20_000, rng)
    discrete = [node for node in table if table[node].nunique() < 20]
    assert len(discrete) == 4
    for node in discrete:
        for value, share in table[node].value_counts(normalize=True).items():
            mass = np.exp(scm.equations[node].log_prob(table, np.full(len(table), value)))
            assert mass.mean() == pytest.approx(share, abs=0.012)
