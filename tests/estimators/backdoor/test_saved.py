"""Files of every format load, and give the answers that they gave when they were written."""

import json

import numpy as np
import pandas as pd
import pytest

import pyro_causalnf as cnf
from pyro_causalnf.estimators.backdoor import TableBackdoor
from tests.estimators.backdoor.saved.make_fixtures import FOLDER, array_answers, own_parts, table_answers

pytestmark = pytest.mark.filterwarnings("ignore::pyro_causalnf.CausalWarning")

RECORDED = json.loads((FOLDER / "format_1.json").read_text())


def assert_same(found, recorded):
    for name in recorded:
        np.testing.assert_allclose(found[name], recorded[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", ["linear", "mechanisms", "networks", "binary"])
def test_a_format_1_estimator_gives_the_recorded_answers_and_keeps_them_in_the_new_format(name, tmp_path):
    case, old = RECORDED[name], cnf.VariationalBackdoor.load(FOLDER / f"format_1_{name}.safetensors")
    old.save(tmp_path / "new")
    for vba in (old, cnf.VariationalBackdoor.load(tmp_path / "new")):
        assert repr(vba) == case["repr"]
        assert_same(array_answers(vba, *case["rows"]), case["answers"])


def test_a_format_1_file_gives_a_users_parts_their_weights():
    case, vba = RECORDED["own"], cnf.VariationalBackdoor.load(FOLDER / "format_1_own.safetensors", **own_parts())
    assert repr(vba) == case["repr"]
    # A user's parts draw from torch's global generator, whose stream for a seed is not part of the format.
    densities = {role: case["answers"][role] for role in ("prior", "decoder", "encoder")}
    assert_same(array_answers(vba, *case["rows"]), densities)


def test_a_format_2_estimator_gives_the_recorded_answers():
    case = json.loads((FOLDER / "format_2.json").read_text())
    vba = cnf.VariationalBackdoor.load(FOLDER / "format_2.safetensors", decoder=own_parts()["decoder"])
    assert repr(vba) == case["arrays"]["repr"]
    assert_same(array_answers(vba, *case["arrays"]["rows"]), case["arrays"]["answers"])
    fitted = TableBackdoor.load(FOLDER / "format_2_table.safetensors")
    assert_same(table_answers(fitted, pd.DataFrame(case["table"]["rows"])), case["table"]["answers"])


def test_a_format_1_table_estimator_gives_the_recorded_answers():
    case, fitted = RECORDED["table"], TableBackdoor.load(FOLDER / "format_1_table.safetensors")
    assert repr(fitted) == case["repr"]
    assert_same(table_answers(fitted, pd.DataFrame(case["rows"])), case["answers"])
