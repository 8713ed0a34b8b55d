import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks import study
from benchmarks.accuracy import report as accuracy_report
from benchmarks.accuracy.protocol import evaluate
from benchmarks.accuracy.runs import Runs
from benchmarks.accuracy.suites import make_task
from benchmarks.methods import load_method
from benchmarks.speed import report as speed_report
from benchmarks.study import Results, write_sections
from pyro_causalnf.paper_scms import PAPER_SCMS


class WrongSlope:
    """Triangle-lin with a direct effect of x2 on x3 of 0.6, not 0.5."""

    def counterfactual(self, table, do):
        return table.assign(x2=do["x2"], x3=table["x3"] + 0.6 * (do["x2"] - table["x2"]))


def test_errors_match_a_closed_form():
    task = make_task("paper", "triangle-lin", 0)
    task.truth.targets = ("x2",)
    scores = evaluate(lambda task: WrongSlope(), task)
    # x2 is normal: its quartiles lie 0.674 sd from the median, and E|x2 - q| is 0.973, 0.798 and 0.973 sd.
    spread = np.sqrt(101)
    assert scores["ate"] == pytest.approx(0.1 * spread * 0.6745 * 4 / 3, rel=0.03)
    assert scores["counterfactual"] == pytest.approx(0.1 * spread * 0.9146, rel=0.04)


@pytest.mark.parametrize(("suite", "name"), [*(("paper", name) for name in PAPER_SCMS), ("random", "8")])
def test_floor_has_the_true_form(suite, name):
    assert evaluate(load_method("floor"), make_task(suite, name, 0))["counterfactual"] < 0.04


@pytest.mark.parametrize("method", ["flow", "carefl", "vaca"])
def test_training_lowers_a_networks_kl(method):
    task = make_task("paper", "fork-lin", 0, quick=True)
    before, after = (evaluate(load_method(method), replace(task, epochs=epochs))["kl"] for epochs in (0, 20))
    assert 0 < after < before


def test_results_resume_and_forget(tmp_path):
    results = Results("test", ["method", "seed"])
    results.folder = tmp_path
    for method, error in [("a", 1.0), ("a", 2.0), ("b", 3.0)]:
        results.ensure([method, 0], lambda error=error: {"error": error})
    assert results.table()["error"].tolist() == [1.0, 3.0]
    results.forget("a")
    assert results.table().to_dict("records") == [{"method": "b", "seed": "0", "error": 3.0}]


def test_sections_replace_only_what_is_between_their_markers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- a -->\nold\n<!-- /a -->\nafter\n")
    write_sections(page, {"a": "new"})
    assert page.read_text() == "before\n<!-- a -->\n\nnew\n\n<!-- /a -->\nafter\n"


ACCURACY = pd.DataFrame(
    [
        ("default", "paper", "fork-lin", "0", 2.0),
        ("default", "paper", "fork-lin", "1", 100.0),
        ("dowhy", "paper", "fork-lin", "0", 1.0),
    ],
    columns=["method", "suite", "scm", "seed", "counterfactual"],
)
SPEED = pd.DataFrame(
    {"part": "queries", "size": ["10", "30"], "9/sample/table": [1.0, 2.0], "9/sample/causalflows-maf": [12.0, 1.0]}
)


def test_methods_are_compared_on_shared_seeds_only():
    assert Runs(ACCURACY).ratios("dowhy", "counterfactual").to_dict() == {"fork-lin": 2.0}


def test_reports_show_where_a_peer_wins():
    assert "fork-lin (1 against 2)" in accuracy_report.sections(ACCURACY)["peer-wins"]
    wins = speed_report.sections(SPEED)["peer-wins"]
    assert "30 nodes" in wins
    assert "10 nodes" not in wins


@pytest.mark.parametrize(("name", "report"), [("accuracy", accuracy_report), ("speed", speed_report)])
def test_each_page_has_a_place_for_every_table(name, report):
    page = (study.ROOT / "docs" / "benchmarks" / f"{name}.md").read_text(encoding="utf-8")
    assert set(re.findall(r"<!-- /(\S+) -->", page)) == set(report.sections(pd.DataFrame()))
