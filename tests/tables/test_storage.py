import dataclasses
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from pandas.testing import assert_frame_equal

import pyro_causalnf as cnf
from pyro_causalnf.saving.tensor_file import read_tensor_file, write_tensor_file
from pyro_causalnf.tables.storage import FORMAT_VERSION

SAVED = Path(__file__).with_name("saved")


@pytest.fixture
def path(mixed_model, tmp_path):
    mixed_model.save(tmp_path / "model.cnf")
    return tmp_path / "model.cnf"


def test_a_loaded_model_gives_the_same_answers(mixed_model, mixed, path):
    loaded = cnf.load(str(path))
    assert (repr(loaded), loaded.graph, loaded.setup) == (repr(mixed_model), mixed_model.graph, mixed_model.setup)
    for query in (lambda m: m.sample(50, seed=0), lambda m: m.counterfactual(mixed, {"t": True}, seed=0)):
        assert_frame_equal(query(loaded), query(mixed_model), check_exact=True)


@pytest.mark.parametrize("dequantize", [False, True])
def test_odd_labels_and_dtypes_are_saved(mixed, tmp_path, dequantize):
    data = pd.DataFrame(
        {
            0: pd.cut(mixed.z, 3),
            "a/b é": mixed.colour.astype(object),
            "arrow": mixed.colour.convert_dtypes(dtype_backend="pyarrow"),
            "count": mixed.visits.astype("int16[pyarrow]"),
            "flag": mixed.t.astype(object),
        }
    )[:100]
    model = cnf.fit(data, cnf.CausalGraph(nodes=data.columns), dequantize=dequantize, progress=False)
    model.save(tmp_path / "model")
    drawn = cnf.load(tmp_path / "model").sample(20, seed=0)
    assert_frame_equal(drawn, model.sample(20, seed=0))
    assert drawn.dtypes.equals(data.dtypes)


@pytest.mark.parametrize("answers", sorted(SAVED.glob("*.json")), ids=lambda path: path.stem)
def test_files_of_earlier_releases_give_their_recorded_answers(answers):
    model, recorded = cnf.load(answers.with_suffix(".safetensors")), json.loads(answers.read_text())
    rows = pd.DataFrame(recorded["rows"])
    np.testing.assert_allclose(model.log_prob(rows), recorded["log_prob"], rtol=1e-6)
    np.testing.assert_allclose(model.counterfactual(rows, recorded["do"]).y, recorded["y"], rtol=1e-6)


def test_the_current_format_has_a_fixture():
    assert (SAVED / f"format_{FORMAT_VERSION}.json").exists()


def test_no_training_rows_are_saved(mixed, path):
    record, tensors = read_tensor_file(path)
    numbers = torch.cat([tensor.flatten().double() for tensor in tensors.values()]).numpy()
    leaked = [value for value in mixed.z if value in numbers or repr(value) in str(record)]
    assert set(leaked) <= {mixed.z.min(), mixed.z.max()} and b"person" not in path.read_bytes()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content: b"",
        lambda content: content[:100],
        lambda content: content[:-8],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b"green", b"grren"),
        lambda content: pickle.dumps({"a": 1}),
        lambda content: safetensors.torch.save({"weight": torch.ones(2)}),
        lambda content: safetensors.torch.save({}, {"pyro_causalnf": "[]"}),
    ],
)
def test_a_spoilt_or_foreign_file_is_refused(path, spoil):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=r"model\.cnf.*damaged"):
        cnf.load(path)


def test_a_newer_file_is_refused(path):
    record, tensors = read_tensor_file(path)
    write_tensor_file(path, record | {"version": FORMAT_VERSION + 1}, tensors)
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        cnf.load(path)


def test_a_failed_save_leaves_the_old_file(chain_model, path, monkeypatch):
    def fail(descriptor):
        raise OSError("disk full")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        chain_model.save(path)
    with pytest.raises(TypeError, match="Cannot save node 'a'"):
        chain_model.replace("a", lambda _: dist.Normal(0.0, 1.0)).save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_a_replaced_file_keeps_its_mode_throughout(chain_model, path, monkeypatch, mode):
    modes, copy = [], shutil.copystat
    monkeypatch.setattr(shutil, "copystat", lambda old, new: (modes.append(new.stat().st_mode), copy(old, new)))
    path.chmod(mode)
    os.utime(path, (0, 0))
    chain_model.save(path)
    assert path.stat().st_mode & 0o777 == mode and modes[0] & 0o444 & ~mode == 0 and path.stat().st_mtime > 0


def test_saving_follows_a_link(chain_model, path):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    chain_model.save(link)
    assert link.is_symlink() and cnf.load(path).nodes == chain_model.nodes


def test_unused_labels_are_not_saved(tmp_path):
    names = ["Bo", "Secret", "Al"]
    data = pd.DataFrame({name: pd.Categorical(["Al", "Bo"] * 9, names, ordered=name == "a") for name in "abc"})
    model = cnf.fit(data, cnf.CausalGraph(nodes=data.columns), kinds={"c": names}, progress=False)
    model.save(tmp_path / "model")
    assert b"Secret" not in (tmp_path / "model").read_bytes()
    assert_frame_equal(cnf.load(tmp_path / "model").sample(9, seed=0).astype(str), model.sample(9, seed=0).astype(str))


@pytest.mark.parametrize("dequantize", [False, True])
def test_a_file_without_a_fingerprint_knows_its_table(dequantize, rng):
    data = pd.DataFrame({"t": rng.integers(2, size=200), "y": rng.normal(size=200)})
    model = cnf.fit(data, [("t", "y")], dequantize=dequantize, progress=False)
    setup = dataclasses.replace(model.setup, fingerprint=[])
    assert setup.is_fitted_table(model.schema, model.dataset(data))
    assert not setup.is_fitted_table(model.schema, model.dataset(data.assign(y=data.y + 1)))
