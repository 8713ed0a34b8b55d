"""Whatever the names and labels, an export can be written to netCDF and read back."""

import datetime

import arviz as az
import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf
from pyro_causalnf.inference_data import inference_data


def written_and_read(data, folder):
    data.to_netcdf(str(folder / "draws.nc"))
    return az.from_netcdf(str(folder / "draws.nc"))


@pytest.fixture(scope="module")
def fitted():
    names = ["mg/dl", "mg_dl", "row", "row_weights", "chain", "$ paid, net"]
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, len(names))), columns=names)
    table["arm"] = np.where(np.arange(60) % 2, "a/b", "c")
    table.index = pd.period_range("2020-01", periods=60, freq="M")
    return cnf.fit(table, cnf.CausalGraph([("arm", "mg/dl")], nodes=names), progress=False), table


def test_every_node_keeps_its_own_values(fitted, tmp_path):
    model, table = fitted
    observed = written_and_read(model.to_arviz(table, {"arm": "c"}, draws=3), tmp_path)["observed_data"]
    names = {variable.attrs["long_name"]: name for name, variable in observed.data_vars.items()}
    assert {node: name for node, name in names.items() if node != name} == {
        "mg/dl": "mg_dl_",
        "row": "row_",
        "chain": "chain_",
    }
    for node in table.columns.drop("arm"):
        assert observed[names[node]].values.tolist() == table[node].tolist()
    assert np.array(observed["arm"].attrs["labels"])[observed["arm"].values.astype(int)].tolist() == list(table["arm"])
    assert observed["row"].values[0] == "2020-01"


def test_an_effect_by_intervals(fitted, tmp_path):
    model, table = fitted
    table = table.assign(**{"kg/m2": pd.cut(table["row"], [-9, 0, 9])})
    effect = model.effect(table, "mg/dl", do={"arm": "c"}, versus={"arm": "a/b"}, by="kg/m2")
    draws = written_and_read(effect.to_arviz(50), tmp_path)["posterior"]["effect"]
    assert draws["kg_m2"].values.tolist() == ["(-9, 0]", "(0, 9]"]
    np.testing.assert_array_equal(draws[0], effect.draws(50))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (pd.Index([1, "a"]), ["1", "a"]),
        (pd.Index(["a", None], dtype=object), ["a", "None"]),
        (pd.Index([3, 5], dtype=object), [3, 5]),
        (pd.Index([False, True]), [False, True]),
        (pd.Index([(1, 2), (1, 3)], tupleize_cols=False), ["(1, 2)", "(1, 3)"]),
        (pd.Index([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]), ["2020-01-01", "2020-01-02"]),
        (pd.date_range("2020", periods=2, tz="UTC"), ["2020-01-01 00:00:00+00:00", "2020-01-02 00:00:00+00:00"]),
        (pd.date_range("2020", periods=2), np.array(["2020-01-01", "2020-01-02"], dtype="datetime64[ns]")),
    ],
)
@pytest.mark.parametrize("name", [".", "draw"])
def test_labels_of_any_type(labels, expected, name, tmp_path):
    data = inference_data({"posterior": {"": np.zeros((3, 2))}}, {"": [name]}, {name: labels.to_numpy()})
    (draws,) = written_and_read(data, tmp_path)["posterior"].data_vars.values()
    assert list(draws[draws.dims[-1]].values) == list(expected)
