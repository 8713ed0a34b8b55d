import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf

CONFOUNDED = [("z", "t"), ("z", "y"), ("t", "y")]


@pytest.fixture(scope="session")
def table():
    """The effect of t is 1 + z, so 1 on average; g is not a node."""
    z, u, v = np.random.default_rng(0).normal(size=(3, 3000))
    t = (0.6 * z + u > 0) * 1
    return pd.DataFrame({"z": z, "t": t, "y": t * (1 + z) + z + v, "g": np.where(z > 0, "high", "low")})


@pytest.fixture(scope="session")
def fit():
    return lambda table, graph=CONFOUNDED, **options: cnf.fit(table, graph, progress=False, **options)


@pytest.fixture(scope="session")
def scm(table, fit):
    return fit(table)


@pytest.fixture(scope="session")
def near():
    """Whether the truth is within 3.5 standard errors, and those are small enough for that to mean something."""

    def near(effect, truth, widest):
        error = np.log(effect.estimate / truth) if effect.is_log else effect.estimate - np.asarray(truth)
        assert np.all(effect.standard_error < widest), effect
        assert np.all(np.abs(error) <= 3.5 * effect.standard_error + 1e-9), (effect, truth)

    return near
