"""Run the coverage study, or write its tables into docs/benchmarks/coverage.md."""

import argparse
from functools import partial

from benchmarks.coverage.designs import DESIGNS
from benchmarks.coverage.real import SEEDS, run_real
from benchmarks.coverage.report import sections
from benchmarks.coverage.runs import run_study
from benchmarks.study import Results, markdown, publish, threads


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("command", choices=["run", "real", "report"])
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--studies", type=int, default=200, help="per design; finished ones are not run again")
    parser.add_argument("--forget", action="store_true", help="first delete the results of these designs")
    parser.add_argument("--quick", action="store_true", help="one study per design, kept apart and only printed")
    options = parser.parse_args()
    results = Results("coverage", ["design", "seed"], options.quick)
    real = Results("coverage-real", ["Table", "Seed"], options.quick)
    if options.command == "report":
        publish("coverage", sections(results.table()) | {"real": markdown(real.table())}, options.quick)
        return
    if options.command == "real":
        store, run, keys = real, run_real, [(name, seed) for name, seeds in SEEDS.items() for seed in seeds]
    else:
        seeds = range(1 if options.quick else options.studies)
        store, run, keys = results, run_study, [(name, seed) for seed in seeds for name in options.designs]
    for name in {name for name, _ in keys if options.forget}:
        store.forget(name)
    with threads(1):
        for key in keys:
            store.ensure(key, partial(run, *key))


if __name__ == "__main__":
    main()
