import numpy as np
import pandas as pd
import pytest
import torch
from pyro.distributions import Normal

import pyro_causalnf as cnf


@pytest.fixture(scope="session")
def continuous():
    """A fitted model whose node names are awkward for torch's modules."""
    z, u, v = np.random.default_rng(0).normal(size=(3, 600))
    t = z + u
    table = pd.DataFrame({"z.1": z, "my t": t, "y": np.tanh(t) + z**2 + 0.5 * v})
    return cnf.fit(table, [("z.1", "my t"), ("z.1", "y"), ("my t", "y")], progress=False)


@pytest.fixture(scope="session")
def mixed():
    """A fitted model with a child of every kind."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=500)
    noisy = x + generator.normal(size=(4, 500))
    columns = {
        "binary": noisy[0] > 0,
        "ordinal": np.array([0.1, 0.2, 0.7])[np.digitize(noisy[1], [-0.5, 0.5])],
        "category": np.array(list("abc"))[np.digitize(noisy[2], [-0.5, 0.5])],
        "count": generator.poisson(np.exp(2 + x / 2)),
        "positive": np.exp(noisy[3]),
    }
    table = pd.DataFrame({"x": x, **columns, "y": sum(noisy) + generator.normal(size=500)})
    edges = [edge for name in columns for edge in (("x", name), (name, "y"))]
    return cnf.fit(table, edges, kinds={"ordinal": "ordinal"}, progress=False)


@pytest.fixture
def chain():
    equations = {
        "a": lambda _: Normal(torch.zeros((), dtype=torch.float64), 1.0),
        "b": lambda parents: Normal(2 * parents["a"], 1.0),
        "c": lambda parents: Normal(parents["b"], 1.0),
        "d": lambda parents: Normal(parents["c"], 1.0),
    }
    return cnf.StructuralModel([("a", "b"), ("b", "c"), ("c", "d")], equations)
