import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def mixed():
    """A table with a column of every kind, all but `z` downstream of `t`."""
    rng, n = np.random.default_rng(1), 600
    z = rng.normal(size=n)
    t = z + rng.normal(scale=2, size=n) > 0
    return pd.DataFrame(
        {
            "y": (2 * t + z + rng.normal(size=n)).astype("float32"),
            "t": t,
            "z": z,
            "colour": np.array(["red", "green", "blue"])[(rng.gumbel(size=(n, 3)) + np.outer(t, [1, 0, 0])).argmax(1)],
            "grade": pd.cut(t + rng.normal(size=n), [-np.inf, 0, 1, np.inf], labels=["low", "mid", "high"]),
            "visits": rng.poisson(3 + 3 * t).astype("int16"),
            "pay": (rng.random(n) < 0.5 + 0.2 * t) * rng.gamma(2, 1000, n),
            "dose": pd.array(rng.choice([0.1, 0.5, 2.0], n), dtype="Float32"),
        },
        index=pd.Index([f"person {i // 2}" for i in range(n)], name="who"),
    )


@pytest.fixture(scope="session")
def mixed_graph(mixed):
    return [("z", "t"), ("z", "y"), *(("t", name) for name in mixed.columns.drop(["z", "t"]))]


@pytest.fixture(scope="session")
def mixed_model(mixed, mixed_graph):
    return cnf.fit(mixed, mixed_graph, progress=False)


@pytest.fixture(scope="session")
def chain():
    """a -> b -> c -> d with b = 2a + u, c = b + u and d = c + u."""
    noise = np.random.default_rng(2).normal(size=(4000, 4))
    return pd.DataFrame((noise * [2, 1, 1, 1]).cumsum(1) / [2, 1, 1, 1], columns=list("abcd"))


@pytest.fixture(scope="session")
def chain_model(chain):
    return cnf.fit(chain, [("a", "b"), ("b", "c"), ("c", "d")], progress=False)
