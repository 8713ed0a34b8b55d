import arviz as az
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import pyro_causalnf as cnf

matplotlib.use("agg")
T = ("y", {"t": 1}, {"t": 0})


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_an_effect_prints_and_tabulates(scm, table):
    effect = scm.effect(table, *T)
    assert f"t = 1 versus t = 0: {effect.estimate:.3f}, 95% interval [{effect.low:.3f}, " in repr(effect)
    assert effect.to_frame().iloc[0].tolist() == [float(effect), effect.low, effect.high, effect.standard_error]
    assert effect.arms.estimate["do"] - effect.arms.estimate["versus"] == pytest.approx(effect.estimate)


def test_arviz_agrees_with_the_interval(scm, table):
    effect = scm.effect(table, *T, by="g")
    data = effect.to_arviz()
    draws = data.posterior["effect"]
    assert draws.sizes == {"chain": 1, "draw": 4000, "g": 2}
    np.testing.assert_allclose(draws.quantile(0.025, ["chain", "draw"]), effect.low, atol=0.01)
    assert az.summary(data, kind="stats").index.tolist() == ["effect[high]", "effect[low]"]
    assert az.plot_forest(data) is not None
    assert scm.effect(table, *T).to_arviz().posterior["effect"].dims == ("chain", "draw")


def test_the_model_exports_every_kind_of_draw(scm, table):
    rows = table.iloc[100:160]
    data = scm.to_arviz(rows, {"t": 1}, draws=60)
    assert data.observed_data["y"].coords["row"].values.tolist() == rows.index.tolist()
    assert (data.interventional["t"] == 1).all()
    np.testing.assert_allclose(
        data.counterfactual["y"].mean(["chain", "draw"]), rows.y + (1 - rows.t) * (1 + rows.z), atol=0.2
    )
    total = sum(data.log_likelihood[node].mean(["chain", "draw"]) for node in "zty")
    np.testing.assert_allclose(total, scm.log_prob(rows), atol=0.1)
    assert float((data.posterior_predictive["y"] - data.observed_data["y"]).std()) == pytest.approx(2**0.5, rel=0.15)
    assert az.loo(data, var_name="y") is not None
    check = getattr(az, "plot_ppc_dist", None) or az.plot_ppc
    assert check(data, var_names=["y"]) is not None


def test_plots_show_the_estimates(scm, table):
    curve = scm.dose_response(table, "y", "z", np.linspace(-1, 1, 5))
    np.testing.assert_allclose(cnf.plots.dose_response(curve).lines[0].get_ydata(), curve.estimate)
    levels = cnf.plots.dose_response(scm.dose_response(table, "y", "t", by="g"))
    assert [text.get_text() for text in levels.get_legend().texts] == ["high", "low"]
    result = scm.sensitivity(table.head(300), *T, correlations=[0, 0.3, 0.6, 0.8])
    assert cnf.plots.sensitivity(result).lines[-1].get_xdata() == [result.tipping_point]
