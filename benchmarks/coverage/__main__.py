"""Run the coverage study, or write its tables into docs/benchmarks/coverage.md."""

import argparse
from functools import partial

from benchmarks.coverage.designs import DESIGNS
from benchmarks.coverage.learners import LEARNER_DESIGNS, LEARNERS
from benchmarks.coverage.real import SEEDS, run_real
from benchmarks.coverage.report import learner_table, sections
from benchmarks.coverage.runs import run_study
from benchmarks.study import Results, markdown, publish, threads


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("command", choices=["run", "learners", "real", "report"])
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--studies", type=int, default=200, help="per design; finished ones are not run again")
    parser.add_argument("--first-seed", type=int, default=0, help="develop on other seeds than those reported")
    parser.add_argument("--forget", action="store_true", help="first delete the results of these designs")
    parser.add_argument("--quick", action="store_true", help="one study per design, kept apart and only printed")
    options = parser.parse_args()
    results = Results("coverage", ["design", "seed"], options.quick)
    real = Results("coverage-real", ["Table", "Seed"], options.quick)
    trained = Results("coverage-learners", ["design", "seed", "learner"], options.quick)
    seeds = range(options.first_seed, options.first_seed + (1 if options.quick else options.studies))
    if options.command == "report":
        others = {"real": markdown(real.table()), "learners": learner_table(trained.table())}
        publish("coverage", sections(results.table()) | others, options.quick)
        return
    if options.command == "real":
        store, run, keys = real, run_real, [(name, seed) for name, seeds in SEEDS.items() for seed in seeds]
    elif options.command == "learners":
        names = [name for name in options.designs if name in LEARNER_DESIGNS]
        store, run, keys = trained, run_study, [(name, seed, x) for seed in seeds for name in names for x in LEARNERS]
    else:
        store, run, keys = results, run_study, [(name, seed) for seed in seeds for name in options.designs]
    for name in {name for name, *_ in keys if options.forget}:
        store.forget(name)
    with threads(1):
        for key in keys:
            store.ensure(key, partial(run, *key))


if __name__ == "__main__":
    main()
