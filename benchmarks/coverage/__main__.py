"""Run the coverage study, or write its tables into docs/benchmarks/coverage.md."""

import argparse
from functools import partial
from itertools import product

from benchmarks.coverage.designs import DESIGNS
from benchmarks.coverage.report import sections
from benchmarks.coverage.runs import run_study
from benchmarks.study import Results, publish, threads


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("command", choices=["run", "report"])
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--studies", type=int, default=200, help="per design; finished ones are not run again")
    parser.add_argument("--forget", action="store_true", help="first delete the results of these designs")
    parser.add_argument("--quick", action="store_true", help="one study per design, kept apart and only printed")
    options = parser.parse_args()
    results = Results("coverage", ["design", "seed"], options.quick)
    if options.command == "report":
        publish("coverage", sections(results.table()), options.quick)
        return
    for name in options.designs * options.forget:
        results.forget(name)
    with threads(1):
        for seed, name in product(range(1 if options.quick else options.studies), options.designs):
            results.ensure((name, seed), partial(run_study, name, seed))


if __name__ == "__main__":
    main()
