import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from scipy import stats

import pyro_causalnf as cnf
from pyro_causalnf.paper_scms import PAPER_SCMS

ROWS = 400


def s(x):
    return np.log1p(np.exp(x))


def link(x, y):
    return s(x + 1) + s(0.5 + y) - 3


# The paper's equations (30) to (79), from the earlier columns x and a node's noise u. x[0] is unused.
EQUATIONS = {
    "chain3-lin": [lambda x, u: u, lambda x, u: 10 * x[1] - u, lambda x, u: 0.25 * x[2] + 2 * u],
    "chain3-nlin": [lambda x, u: u, lambda x, u: np.exp(x[1] / 2) + u / 4, lambda x, u: (x[2] - 5) ** 3 / 15 + u],
    "chain4-lin": [
        lambda x, u: u,
        lambda x, u: 5 * x[1] - u,
        lambda x, u: -0.5 * x[2] - 1.5 * u,
        lambda x, u: x[3] + u,
    ],
    "chain5-lin": [
        lambda x, u: u,
        lambda x, u: 10 * x[1] - u,
        lambda x, u: 0.25 * x[2] + 2 * u,
        lambda x, u: x[3] + u,
        lambda x, u: -x[4] + u,
    ],
    "collider-lin": [lambda x, u: u, lambda x, u: 2 - u, lambda x, u: 0.25 * x[2] - 0.5 * x[1] + 0.5 * u],
    "fork-lin": [
        lambda x, u: u,
        lambda x, u: 2 - u,
        lambda x, u: 0.25 * x[2] - 1.5 * x[1] + 0.5 * u,
        lambda x, u: x[3] + 0.25 * u,
    ],
    "fork-nlin": [
        lambda x, u: u,
        lambda x, u: u,
        lambda x, u: 4 / (1 + np.exp(-x[1] - x[2])) - x[2] ** 2 + 0.5 * u,
        lambda x, u: 20 / (1 + np.exp(0.5 * x[3] ** 2 - x[3])) + u,
    ],
    "largebd-nlin": [
        lambda x, u: s(1.8 * u) - 1,
        lambda x, u: 0.25 * u + link(x[1], 0) * 1.5,
        lambda x, u: link(x[1], u),
        lambda x, u: link(x[2], u),
        lambda x, u: link(x[3], u),
        lambda x, u: link(x[4], u),
        lambda x, u: link(x[5], u),
        lambda x, u: 0.3 * u + s(x[6] + 1) - 1,
        lambda x, u: stats.laplace.ppf(u, -s((x[7] * 1.3 + x[8]) / 3 + 1) + 2, 0.6),
    ],
    "simpson-nlin": [
        lambda x, u: u,
        lambda x, u: s(1 - x[1]) + np.sqrt(3 / 20) * u,
        lambda x, u: np.tanh(2 * x[2]) + 1.5 * x[1] - 1 + np.tanh(u),
        lambda x, u: (x[3] - 4) / 5 + 3 + u / np.sqrt(10),
    ],
    "simpson-symprod": [
        lambda x, u: u,
        lambda x, u: 2 * np.tanh(2 * x[1]) + u / np.sqrt(10),
        lambda x, u: 0.5 * x[1] * x[2] + u / np.sqrt(2),
        lambda x, u: np.tanh(1.5 * x[1]) + np.sqrt(3 / 10) * u,
    ],
    "triangle-lin": [lambda x, u: u + 1, lambda x, u: 10 * x[1] - u, lambda x, u: 0.5 * x[2] + x[1] + u],
    "triangle-nlin": [
        lambda x, u: u,
        lambda x, u: 2 * x[1] ** 2 + u,
        lambda x, u: 20 / (1 + np.exp(-(x[2] ** 2) + x[1])) + u,
    ],
}


def noise_law(name):
    return stats.uniform() if name == "largebd-nlin" else stats.norm()


def draw_noise(name):
    return noise_law(name).rvs((len(EQUATIONS[name]), ROWS), random_state=0)


def solve(name, noise, do=None):
    x = [None]
    for index, (equation, u) in enumerate(zip(EQUATIONS[name], noise, strict=True), start=1):
        x.append(np.full(ROWS, do[f"x{index}"]) if f"x{index}" in (do or {}) else equation(x, u))
    return x


def named(x):
    return {f"x{index}": torch.tensor(column) for index, column in enumerate(x[1:], start=1)}


def test_all_twelve_are_checked():
    assert list(PAPER_SCMS) == list(EQUATIONS)


@pytest.mark.parametrize("name", EQUATIONS)
def test_density_is_the_change_of_variables_of_the_equations(name):
    noise = draw_noise(name)
    x = solve(name, noise)
    with pyro.plate("rows", ROWS):
        trace = poutine.trace(poutine.condition(PAPER_SCMS[name], named(x))).get_trace()
    for node, equation, u in zip(named(x), EQUATIONS[name], noise, strict=True):
        slope = (equation(x, u + 1e-7) - equation(x, u - 1e-7)) / 2e-7
        site = trace.nodes[node]
        expected = noise_law(name).logpdf(u) - np.log(np.abs(slope))
        np.testing.assert_allclose(site["fn"].log_prob(site["value"]), expected, atol=1e-4)


@pytest.mark.parametrize("name", EQUATIONS)
def test_samples_follow_the_equations(name):
    with pyro.plate("rows", ROWS):
        sample = PAPER_SCMS[name]()
    for node, expected in named(solve(name, draw_noise(name))).items():
        assert sample[node].dtype == torch.float64
        assert stats.ks_2samp(sample[node], expected).pvalue > 1e-4


@pytest.mark.parametrize("name", EQUATIONS)
def test_graph_holds_exactly_the_dependencies(name):
    noise = draw_noise(name)
    x = solve(name, noise)
    edges = {
        (f"x{cause}", f"x{effect}")
        for effect, (equation, u) in enumerate(zip(EQUATIONS[name], noise, strict=True), start=1)
        for cause in range(1, effect)
        if not np.allclose(equation([*x[:cause], x[cause] + 0.5, *x[cause + 1 :]], u), x[effect])
    }
    scm = PAPER_SCMS[name]
    assert set(scm.graph.edges) == edges
    assert set(scm.targets) < set(scm.nodes)


@pytest.mark.parametrize("name", EQUATIONS)
def test_handlers_give_the_counterfactuals_of_the_equations(name):
    scm, noise = PAPER_SCMS[name], draw_noise(name)
    do = {scm.targets[0]: 0.3}

    def model():
        with pyro.plate("rows", ROWS):
            return scm()

    answer = cnf.counterfactual(model, named(solve(name, noise)), do)()
    for node, expected in named(solve(name, noise, do)).items():
        np.testing.assert_allclose(answer[node], expected, atol=1e-9)
