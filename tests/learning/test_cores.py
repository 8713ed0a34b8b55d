import os
import threading
from functools import partial

import joblib
import pandas as pd
import pytest
import torch

import pyro_causalnf as cnf
from pyro_causalnf.learning import cores

needs_two_cores = pytest.mark.skipif(joblib.cpu_count() < 2, reason="there is only one core")


@pytest.fixture
def impatient(monkeypatch):
    """Two threads, and every job after the first counts as long."""
    monkeypatch.setattr(cores, "_SECONDS_TO_WATCH", -1)
    monkeypatch.setattr(cores, "_SECONDS_TO_START_PROCESSES", 0)
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)


@needs_two_cores
def test_long_jobs_move_to_processes_unless_their_rows_are_many(impatient):
    first, *others = cores.run_on_cores([os.getpid] * 4, 4, rows=10)
    assert first == os.getpid() not in others
    assert len(others) == 3
    assert list(cores.run_on_cores([os.getpid] * 4, 4, rows=10**6)) == [os.getpid()] * 4


def test_results_and_errors_arrive(impatient):
    assert sorted(cores.run_on_cores((partial(int, text) for text in "31415"), 5, rows=10)) == [1, 1, 3, 4, 5]
    with pytest.raises(ValueError, match="invalid literal"):
        list(cores.run_on_cores((partial(int, text) for text in "314x5"), 5, rows=10))


def test_no_job_outlives_an_error_and_a_slow_one_holds_back_no_result(impatient):
    released, ended = threading.Event(), []

    def slow():
        released.wait(60)
        ended.append(True)

    results = cores.run_on_threads([slow, lambda: "quick", lambda: (released.set(), 1 / 0)], 3, rows=10_000)
    assert next(results) == "quick"
    with pytest.raises(ZeroDivisionError):
        list(results)
    assert ended


def test_processes_do_not_change_the_fit(request):
    a, b, c, d = torch.randn(4, 1000).double()
    table = pd.DataFrame({"a": a, "b": a.sin() + b / 4, "c": (a + c).exp(), "d": a * b + d > 0})
    graph = [("a", "b"), ("a", "c"), ("a", "d"), ("b", "d")]
    expected = cnf.fit(table, graph, progress=False).state_dict()
    request.getfixturevalue("impatient")
    found = cnf.fit(table, graph, progress=False).state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
