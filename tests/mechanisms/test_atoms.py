"""A number with a mass at each of its bounds, against the censored normal that made it."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pyro_causalnf as cnf


@pytest.mark.parametrize("bounds", [(-1.0, 1.3), (-1.3, 1.0)])
def test_rows_at_either_bound_have_ordinary_noise_and_can_leave_it(bounds):
    x, noise = np.random.default_rng(0).normal(size=(2, 3000))
    df = pd.DataFrame({"x": x, "y": np.clip(x + noise, *bounds)})
    scm = cnf.fit(df, [("x", "y")], progress=False)
    assert stats.kstest(scm.abduct(df, seed=0).y, "norm").pvalue > 0.01
    for bound, shift in zip(bounds, (1, -1), strict=True):
        moved = scm.counterfactual(df, do={"x": df.x + shift}, seed=0).y
        assert (moved == bound).mean() == pytest.approx(np.mean(np.clip(x + shift + noise, *bounds) == bound), abs=0.02)
