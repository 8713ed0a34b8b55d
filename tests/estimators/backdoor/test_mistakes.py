"""What a wrong input gets, and what a call leaves untouched."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_causalnf as cnf

Z, NOISE, MORE = np.random.default_rng(0).standard_normal((3, 200, 2))
DATA = {"x": Z + NOISE, "y": NOISE - Z + MORE, "z": Z}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"z": Z[:150]}, ValueError, "same number of rows, but have 200, 200 and 150"),
        ({"y": np.where(np.arange(200)[:, None] == 7, np.nan, Z)}, ValueError, "y holds NaN .* row 7"),
        ({"x": ["a"] * 200}, TypeError, "x must be an array of numbers"),
        ({"z": np.empty((200, 0))}, ValueError, "z must have rows"),
        ({"z": np.zeros((200, 5000))}, ValueError, "the limit is 4,096"),
        ({name: rows[:5] for name, rows in DATA.items()}, ValueError, "at least 20"),
        ({"steps": 1.5}, TypeError, "steps must be a whole number"),
    ],
)
def test_wrong_training_data_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        cnf.VariationalBackdoor().fit(**DATA | change)


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ({"prior": "liner"}, ValueError, "Did you mean 'linear'"),
        ({"encoder": "vae"}, ValueError, "cannot be a VAE"),
        ({"prior": "bernoulli"}, ValueError, "zeros and ones"),
        ({"prior": 3}, TypeError, "must be a name, a distribution"),
        ({"decoder": dist.Normal(0.0, 1.0)}, TypeError, "can only be the prior"),
        ({"decoder": lambda context: dist.Normal(context, 1.0)}, ValueError, "rows of 2 numbers"),
    ],
)
def test_wrong_parts_are_refused(parts, error, message):
    with pytest.raises(error, match=message):
        cnf.VariationalBackdoor(**parts).fit(**DATA)


def test_wrong_queries_are_refused(tmp_path):
    vba = cnf.VariationalBackdoor(observational=None)
    for query in (lambda: vba.log_prob(Z, Z), lambda: vba.sample(Z), lambda: vba.save(tmp_path / "vba")):
        with pytest.raises(ValueError, match="not fitted"):
            query()
    vba.fit(**DATA)
    for query, message in [
        (lambda: vba.log_prob(Z[:5], Z[:4]), "y has 5, do has 4"),
        (lambda: vba.log_prob(Z, Z.T), r"do has shape \(2, 200\)"),
        (lambda: vba.log_prob(Z, [np.inf, 0]), "do holds NaN or infinite"),
        (lambda: vba.log_prob(Z, Z, num_samples=0), "num_samples must be at least 1"),
        (lambda: vba.observational_sample(Z), r"no model of p\(y \| x\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            query()
    assert vba.log_prob(Z[:0], Z[:0]).shape == (0,)


def test_a_treatment_that_z_fixes_warns():
    with pytest.warns(cnf.CausalWarning, match="overlap too little"):
        cnf.VariationalBackdoor().fit(**DATA | {"x": 2 * Z})


def test_a_seed_repeats_the_fit_and_global_state_is_left_alone():
    state = torch.get_rng_state()

    def answer():
        vba = cnf.VariationalBackdoor(encoder="mixture", observational=None)
        return vba.fit(**DATA, steps=10, refine_steps=3, simulate=False).log_prob(DATA["y"], DATA["x"], 2)

    with torch.no_grad(), pyro.settings.context(module_local_params=True):
        first = answer()
    assert torch.equal(first, answer())
    assert torch.equal(state, torch.get_rng_state()) and not list(pyro.get_param_store().keys())
