"""Which methods meet which problems, and on how many seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.accuracy import cases
from benchmarks.accuracy.protocol import evaluate
from benchmarks.accuracy.suites import make_task
from benchmarks.task import Fit
from pyro_causalnf.paper_scms import PAPER_SCMS

__all__ = ["ABLATIONS", "ABLATION_SCMS", "PEERS", "Problem", "problems"]

PEERS = ["dowhy", "causalflows-maf", "causalflows-nsf"]
ABLATIONS = ["flow-learnt-normal", "flow-laplace", "flow-learnt-laplace", "flow-spline"]
ABLATION_SCMS = ["simpson-nlin", "triangle-lin"]
_REPORTING_SEEDS, _ROUGH_SEEDS = range(100, 120), range(200, 209)


@dataclass(frozen=True)
class Problem:
    suite: str
    name: str
    score: Callable[[Fit, int], dict[str, float]]
    methods: Sequence[str]
    seeds: int


def _synthetic(suite: str, name: str, methods: Sequence[str], seeds: int, quick: bool) -> Problem:
    return Problem(suite, name, lambda fit, seed: evaluate(fit, make_task(suite, name, seed, quick)), methods, seeds)


def _cases(quick: bool) -> list[Problem]:
    case, baseline = partial(Problem, "cases"), ["default", "least-squares"]
    synthetic = [
        case("small-linear", cases.small_linear, baseline, 10),
        case("refit-spread", cases.refit_spread, baseline, 3),
        case("far-intervention", cases.far_intervention, [*baseline, "dowhy"], 5),
        case("wild-tails", cases.wild_tails, [*baseline, "dowhy"], 5),
        case("scale-1e-9", partial(cases.rescaled, scale=1e-9), ["default"], 1),
        case("scale-1e9", partial(cases.rescaled, scale=1e9), ["default"], 1),
        case("mean-1e9", partial(cases.rescaled, shift=1e9), ["default"], 1),
    ]
    networks = [] if quick else ["ecoli70", "arth150"]
    public = [
        case("ihdp", cases.ihdp, ["default", "svi-flow", "gaussian-process", "least-squares"], 5),
        *(case(name, partial(cases.network, name=name), baseline, 2) for name in networks),
    ]
    return synthetic + public if cases.DATA.is_dir() else synthetic


def problems(quick: bool = False) -> list[Problem]:
    """List every problem, or for a quick run a few small ones. Those on public data need ../shared/data."""
    shared = ["default", "svi-flow", "floor", *PEERS]
    paper = [
        _synthetic("paper", name, [*shared, "flow", "carefl", "vaca", *ABLATIONS * (name in ABLATION_SCMS)], 5, quick)
        for name in (ABLATION_SCMS if quick else PAPER_SCMS)
    ]
    # Each random SCM is itself a draw, so one sample of each is enough.
    random = [_synthetic("random", str(seed), shared, 1, quick) for seed in (range(2) if quick else _REPORTING_SEEDS)]
    rough = [_synthetic("rough", str(seed), ["default", *PEERS], 1, quick) for seed in ([2] if quick else _ROUGH_SEEDS)]
    return paper + random + rough + _cases(quick)
