"""Run the accuracy study, resuming where it stopped, or write its tables into docs/benchmarks/accuracy.md."""

import argparse
import warnings
from functools import partial
from itertools import product

from benchmarks.accuracy.plan import Problem, problems
from benchmarks.accuracy.report import sections
from benchmarks.methods import METHODS, load_method
from benchmarks.study import Results, publish, threads
from pyro_causalnf import CausalWarning

SUITES = ["paper", "random", "rough", "cases"]


def _score(problem: Problem, method: str, seed: int) -> dict[str, float]:
    fit = load_method(method)
    # The protocol asks doubtful questions on purpose.
    with threads(1), warnings.catch_warnings(action="ignore", category=CausalWarning):
        return problem.score(fit, seed)


def run(results: Results, options: argparse.Namespace) -> None:
    chosen = [
        problem
        for problem in problems(options.quick)
        if problem.suite in options.suites and (not options.scms or problem.name in options.scms)
    ]
    if options.forget:
        for method, problem in product(options.methods, chosen):
            results.forget(method, problem.suite, problem.name)
    # One seed of everything comes first, so that a study cut short still compares all methods.
    for seed, method, problem in product(range(1 if options.quick else options.seeds), options.methods, chosen):
        if method in problem.methods and seed < problem.seeds:
            results.ensure([method, problem.suite, problem.name, seed], partial(_score, problem, method, seed))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("action", choices=["run", "report"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--scms", nargs="+", choices=[problem.name for problem in problems()], help="only these")
    parser.add_argument("--seeds", type=int, default=10, help="at most this many seeds of each problem")
    parser.add_argument("--forget", action="store_true", help="first delete the chosen runs, of every seed")
    parser.add_argument("--quick", action="store_true", help="a few small runs, kept apart; the report is printed")
    options = parser.parse_args(arguments)
    if options.forget and options.methods is METHODS:
        parser.error("--forget needs --methods, since some methods take hours to run again")
    results = Results("accuracy", ["method", "suite", "scm", "seed"], options.quick)
    if options.action == "run":
        run(results, options)
    else:
        publish("accuracy", sections(results.table()), options.quick)


if __name__ == "__main__":
    main()
