"""Files that release 0.1.0 wrote load, and give the answers that it gave."""

import json

import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf
from pyro_causalnf.estimators.backdoor import TableBackdoor
from tests.estimators.backdoor.saved.make_fixtures import FOLDER, array_answers, own_parts, table_answers

pytestmark = pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")

RECORDED = json.loads((FOLDER / "format_1.json").read_text())


def assert_same(found, recorded, names):
    for name in names:
        np.testing.assert_allclose(found[name], recorded[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", ["linear", "mechanisms", "networks", "binary", "own"])
def test_a_format_1_estimator_gives_the_recorded_answers(name):
    case, own = RECORDED[name], own_parts() if name == "own" else {}
    vba = cnf.VariationalBackdoor.load(FOLDER / f"format_1_{name}.safetensors", **own)
    assert repr(vba) == case["repr"]
    assert_same(array_answers(vba, *case["rows"]), case["answers"], case["answers"].keys() - {"log_prob", "sample"})


def test_a_format_1_table_estimator_gives_the_recorded_answers():
    case, fitted = RECORDED["table"], TableBackdoor.load(FOLDER / "format_1_table.safetensors")
    assert repr(fitted) == case["repr"]
    assert_same(table_answers(fitted, pd.DataFrame(case["rows"])), case["answers"], ["observational_log_prob"])
