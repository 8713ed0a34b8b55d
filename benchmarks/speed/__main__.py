"""Run the speed study, resuming where it stopped, or write its tables into docs/benchmarks/speed.md."""

import argparse
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.speed.plan import PARTS, Measure, measurements
from benchmarks.speed.report import sections
from benchmarks.study import Results, publish
from pyro_causalnf import CausalWarning


def _in_new_process(measure: Measure) -> dict[str, float]:
    """Peak memory belongs to a process, and so do the torch settings that importing a peer changes."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), warnings.simplefilter, ("ignore", CausalWarning)
    ) as pool:
        return pool.submit(measure).result()


def run(results: Results, options: argparse.Namespace) -> None:
    if options.forget:
        for part in options.parts:
            results.forget(part)
    for (part, size), measure in measurements(options.quick).items():
        if part in options.parts and f"{part}/{size}" not in options.skip:
            results.ensure([part, size], partial(_in_new_process, measure))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("action", choices=["run", "report"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--skip", nargs="+", choices=["/".join(key) for key in measurements()], default=[])
    parser.add_argument("--forget", action="store_true", help="first delete the chosen parts' records")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, kept apart; the report is printed")
    options = parser.parse_args(arguments)
    results = Results("speed", ["part", "size"], options.quick)
    if options.action == "run":
        run(results, options)
    else:
        publish("speed", sections(results.table()), options.quick)


if __name__ == "__main__":
    main()
