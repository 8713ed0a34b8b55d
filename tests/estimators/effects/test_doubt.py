import numpy as np
import pandas as pd
import pytest

from pyro_causalnf.estimators.effects import Placebo

T = ("y", {"t": 1}, {"t": 0})


def hidden_cause(correlation, assign, effect):
    z, u, v = np.random.default_rng(0).normal(size=(3, 4000))
    t = assign(0.5 * z + u)
    return pd.DataFrame({"z": z, "t": t, "y": effect * t + z + correlation * u + (1 - correlation**2) ** 0.5 * v})


@pytest.mark.parametrize("assign", [lambda x: x, lambda x: (x > 0) * 1], ids=["continuous", "binary"])
def test_the_true_correlation_recovers_the_true_effect(fit, assign):
    table = hidden_cause(0.5, assign, effect=1)
    scm = fit(table)
    result = scm.sensitivity(table, *T, correlations=[0, 0.5])
    assert result.estimate[0.0] == pytest.approx(scm.effect(table, *T).estimate, abs=0.01)
    assert result.low[0.0] > 1.3
    assert result.estimate[0.5] == pytest.approx(1, abs=0.07)


def test_a_spurious_effect_tips_at_the_true_correlation(fit):
    table = hidden_cause(-0.35, lambda x: x, effect=0)
    result = fit(table).sensitivity(table, *T)
    assert result.tipping_point == pytest.approx(-0.35, abs=0.05)
    assert "A correlation of -0.3" in repr(result)


def test_an_impossible_correlation_is_refused(scm, table):
    with pytest.raises(ValueError, match="correlations must"):
        scm.sensitivity(table, *T, correlations=[1.0])


def test_placebos_have_no_effect(scm, table):
    result = scm.placebo(table, *T, repeats=3)
    assert result.passed
    assert (result.effects.estimate.abs() < 3.5 * result.effects.standard_error).all()
    assert result.effects.estimate.nunique() == 3


def test_placebos_fail_where_the_outcome_ignores_a_confounder(table, fit):
    result = fit(table, [("z", "t"), ("t", "y")]).placebo(table, *T, repeats=3)
    assert isinstance(result, Placebo)
    assert result.misses == 3
    assert "FAILED" in repr(result)


def test_placebos_pass_where_a_cause_acts_only_through_the_treatment(fit):
    z, u, v = np.random.default_rng(0).normal(size=(3, 1500))
    table = pd.DataFrame({"z": z, "t": z + u, "y": 2 * (z + u) + v})
    assert fit(table, [("z", "t"), ("t", "y")]).placebo(table, *T, repeats=5).passed
