import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import pyro_causalnf as cnf

matplotlib.use("Agg")

# Matplotlib would fail on these names if it read them as mathematics.
COST, LEVEL = r"cost $\bad{$", r"$\worse{$"


@pytest.fixture(autouse=True)
def rendered():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


@pytest.fixture(scope="module")
def fitted():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 400))
    table = pd.DataFrame({"x": x, COST: 2 * x + noise, "plan": np.where(noise > 0, LEVEL, "basic")})
    return cnf.fit(table, cnf.CausalGraph([("x", COST)], nodes=["plan"]), progress=False), table


def test_the_graph_runs_left_to_right_with_its_block_shaded():
    graph = cnf.CausalGraph([("x", "a"), ("b", COST), ("x", COST)], undirected=[("a", "b")], bidirected=[("x", "b")])
    ax = cnf.plots.graph(graph)
    places = {text.get_text(): text.get_position() for text in ax.texts if text.get_text()}
    assert places["x"][0] < places["a"][0] == places["b"][0] < places[COST.replace("$", r"\$")][0]
    assert len(ax.texts) == 4 + 4 and len(ax.patches) == 1
    with pytest.raises(ValueError, match="limit"):
        cnf.plots.graph(cnf.CausalGraph(nodes=range(201)))


def test_pairs_show_the_data_and_the_intervened_model(fitted):
    model, table = fitted
    data, samples = cnf.plots.pairs(model, table, {"x": 1.0})[1, 0].lines
    assert set(map(tuple, data.get_xydata())) == set(zip(table["x"], table[COST], strict=True))
    assert set(samples.get_xdata()) == {1.0} and samples.get_ydata().mean() == pytest.approx(2, abs=0.25)


def test_counterfactuals_are_drawn_on_the_given_axes(fitted):
    model, table = fitted
    ax = pyplot.subplot()
    assert cnf.plots.counterfactual(model, table, COST, {"x": lambda x: x + 0.1}, ax=ax) is ax
    assert ax.lines[0].get_ydata() - ax.lines[0].get_xdata() == pytest.approx(0.2, abs=0.03)


def test_training_has_a_curve_per_node(fitted):
    model, _ = fitted
    (curve,) = cnf.plots.training(model, nodes=[COST]).lines
    assert len(curve.get_ydata()) == len(model.mechanism(COST).history)
    assert len(cnf.plots.training(model).lines) == 3


def test_checks_cross_the_finding(fitted):
    model, table = fitted
    calibration, dependence = cnf.plots.checks(model.check(table))
    assert len(calibration.lines) == 3
    crossed = {frozenset(model.nodes[int(at)] for at in cell) for cell in dependence.lines[0].get_xydata()}
    assert crossed == {frozenset({COST, "plan"})}


def shown(text):
    """Return what a label reads as on the page."""
    return text.get_text().replace(r"\$", "$").replace("\n", " ")


@pytest.fixture(scope="module")
def doses():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 300))
    table = pd.DataFrame({"_x": x, "weight, $ per $kg": x + noise, LEVEL: rng.choice(["_other", COST], 300)})
    table["band"] = pd.cut(noise, [-9, 0, 9])
    return cnf.fit(table, [("_x", "weight, $ per $kg")], progress=False), table


def test_groups_and_outcomes_keep_their_names(doses):
    model, table = doses
    curve = model.dose_response(table, "weight, $ per $kg", "_x", [-1, 1], versus=0, by=LEVEL)
    ax = pyplot.subplot()
    ax.plot([0], [0], label="truth")
    cnf.plots.dose_response(curve, ax=ax)
    assert shown(ax.yaxis.label) == curve.title and "weight, $ per $kg" in curve.title
    names = list(map(shown, ax.get_legend().texts))
    assert sorted(names) == ["_other", COST, "truth"] and shown(ax.get_legend().get_title()) == LEVEL
    for name, line in zip(names[1:], ax.lines[1:], strict=True):
        assert line.get_ydata().tolist() == curve.estimate.xs(name, level=1).tolist()
    assert "_x" in map(shown, cnf.plots.training(model).get_legend().texts)


def test_groups_of_several_columns_read_as_text(doses):
    model, table = doses
    ax = cnf.plots.dose_response(model.dose_response(table, "weight, $ per $kg", "_x", [-1, 1], by=[LEVEL, "band"]))
    assert "_other, (-9, 0]" in map(shown, ax.get_legend().texts) and len(ax.lines) == 4


def test_long_names_that_differ_only_at_the_end_stay_apart():
    names = [f"systolic blood pressure at the clinic, in mmHg, visit {visit}" for visit in (1, 2)]
    assert [shown(text) for text in cnf.plots.graph([names]).texts[:2]] == names
