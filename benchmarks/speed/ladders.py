"""How time and memory grow with rows, nodes, depth and threads, and what the other features cost."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyro_causalnf as cnf
from benchmarks.methods.default import fit
from benchmarks.speed import interfaces
from benchmarks.speed.clock import best_seconds, peak_gigabytes, timed
from benchmarks.speed.workloads import DO, workload
from benchmarks.study import threads
from benchmarks.task import Task

__all__ = ["cuda", "features", "fit_and_query", "imports", "threading"]

_IMPORT_TIMER = "import time; start = time.process_time(); import {}; print(time.process_time() - start)"


def fit_and_query(nodes: int, rows: int, thread_count: int = 1, **options: bool) -> dict[str, float]:
    """Wall seconds of one fit and of each query on all its rows, and the peak memory."""
    task = workload(nodes, rows, **options)
    record = {"nodes": nodes, "edges": task.graph.number_of_edges(), "rows": rows}
    with threads(thread_count):
        with timed(record, "fit", time.perf_counter):
            scm = fit(task)
        for name, query in interfaces.table(scm, task.train, DO).items():
            with timed(record, name, time.perf_counter):
                query()
    return record | {"peak_gb": peak_gigabytes()}


def _wall_seconds(task: Task, label: object, device: str = "cpu", on_tensors: bool = False) -> dict[str, float]:
    record: dict[str, float] = {}
    with timed(record, f"fit/{label}", time.perf_counter):
        scm = cnf.fit(task.train, task.graph, progress=False, device=device)
    queries = interfaces.table(scm, task.train, DO)
    if on_tensors:
        values = scm.encode(task.train)
        # Reading a number waits for the GPU.
        queries["counterfactual on tensors"] = lambda: float(scm.propagate(values, DO)[scm.nodes[-1]][0])
    return record | {f"{name}/{label}": best_seconds(query, time.perf_counter) for name, query in queries.items()}


def threading(nodes: int, rows: int) -> dict[str, float]:
    """Wall seconds on one thread and on two."""
    task, record = workload(nodes, rows), {}
    # Two threads go first, and so bear any cost of warming up.
    for count in (2, 1):
        with threads(count):
            record |= _wall_seconds(task, count)
    return record


def cuda(nodes: int, rows: int) -> dict[str, float]:
    """Wall seconds with a GPU and without, on four threads."""
    task = workload(nodes, rows)
    with threads(4):
        return _wall_seconds(task, "cuda", "cuda", on_tensors=True) | _wall_seconds(task, "cpu", on_tensors=True)


def features(nodes: int, rows: int) -> dict[str, float]:
    """CPU seconds of one call of each feature, with default settings."""
    task = workload(nodes, rows)
    table, outcome = task.train, f"x{nodes - 1}"
    z, x, y = (table[[name]].to_numpy() for name in ["x0", "x1", "x2"])
    record: dict[str, float] = {"rows": rows}
    with threads(1), tempfile.TemporaryDirectory() as folder:
        with timed(record, "fit"):
            scm = fit(task)
        path = Path(folder) / "model"
        calls = {
            "effect": lambda: scm.effect(table, outcome, do=DO, versus={"x0": 0.0}, seed=0),
            "check": lambda: scm.check(table),
            "save": lambda: scm.save(path),
            "load": lambda: cnf.load(path),
        }
        for name, call in calls.items():
            with timed(record, name):
                call()
        with timed(record, "backdoor fit"):
            backdoor = cnf.VariationalBackdoor().fit(x=x, y=y, z=z, seed=0)
        with timed(record, "backdoor log_prob"):
            backdoor.log_prob(y, do=x)
    return record


def imports(modules: list[str]) -> dict[str, float]:
    """CPU seconds to import each module in a new interpreter, the faster of two tries."""

    def once(module: str) -> float:
        return float(subprocess.check_output([sys.executable, "-c", _IMPORT_TIMER.format(module)]))

    return {module: min(once(module), once(module)) for module in modules}
