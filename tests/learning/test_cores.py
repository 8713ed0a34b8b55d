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


def place():
    return os.getpid(), threading.get_ident()


@needs_two_cores
def test_only_much_work_on_few_rows_goes_to_processes():
    def processes(count, rows, n_jobs):
        return set(cores.run_on_cores([os.getpid] * count, count, rows, n_jobs))

    assert os.getpid() not in processes(100, 1000, n_jobs=2)
    assert processes(10, 20_000, n_jobs=2) == processes(100, 10**6, n_jobs=2) == {os.getpid()}


def test_the_default_follows_torchs_threads_and_leaves_them_alone():
    assert set(cores.run_on_cores([place] * 100, 100, 10_000, None)) == {place()}
    torch.set_num_threads(2)
    try:
        assert place() not in set(cores.run_on_cores([place] * 4, 4, 10_000, None))
        assert set(cores.run_on_cores([place] * 4, 4, 10_000, n_jobs=1)) == {place()}
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("rows", [10, 10_000, 100_000])
def test_results_and_errors_arrive(rows):
    assert sorted(cores.run_on_cores((partial(int, text) for text in "31415"), 5, rows, 2)) == [1, 1, 3, 4, 5]
    with pytest.raises(ValueError, match="invalid literal"):
        list(cores.run_on_cores((partial(int, text) for text in "314x5"), 5, rows, 2))


def test_no_job_outlives_an_error_and_a_slow_one_holds_back_no_result():
    first_seen, failed, ended = threading.Event(), threading.Event(), []

    def slow():
        failed.wait(60)
        threading.Event().wait(0.2)
        ended.append(True)

    def failing():
        first_seen.wait(60)
        failed.set()
        raise ZeroDivisionError

    results = cores.run_on_threads([slow, lambda: "quick", failing], 3, 10_000, 2)
    assert next(results) == "quick"
    first_seen.set()
    with pytest.raises(ZeroDivisionError):
        list(results)
    assert ended


def test_processes_do_not_change_the_fit(monkeypatch):
    a, b, c, d = torch.randn(4, 1000).double()
    table = pd.DataFrame({"a": a, "b": a.sin() + b / 4, "c": (a + c).exp(), "d": a * b + d > 0})
    graph = [("a", "b"), ("a", "c"), ("a", "d"), ("b", "d")]
    expected = cnf.fit(table, graph, progress=False).state_dict()
    monkeypatch.setattr(cores, "_ROWS_FOR_PROCESSES", 0)
    found = cnf.fit(table, graph, progress=False, n_jobs=-1).state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("n_jobs", [0, 1.5, "all"])
def test_a_senseless_number_of_jobs_is_refused(n_jobs):
    with pytest.raises(ValueError, match="n_jobs"):
        cnf.fit(pd.DataFrame({"a": [0, 1], "b": [1, 0]}), [("a", "b")], n_jobs=n_jobs)
