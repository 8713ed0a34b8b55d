"""The accuracy targets, each beside the figure reached."""

from collections.abc import Iterator

import pandas as pd

from benchmarks.accuracy.plan import PEERS
from benchmarks.accuracy.runs import Runs
from benchmarks.study import Target, geometric_mean

__all__ = ["targets"]

_BOUNDED_KL = {"largebd-nlin": 0.15, "simpson-nlin": 0.03}
_CASE_RATIOS = [
    ("ihdp", "IHDP: error of each person's effect, over a Gaussian process per arm", "gaussian-process", 1.0),
    ("small-linear", "200 linear rows: counterfactual error over least squares", "least-squares", 1.2),
    ("ecoli70", "ecoli70: counterfactual error over least squares", "least-squares", 1.5),
    ("arth150", "arth150: counterfactual error over least squares", "least-squares", 1.5),
]
_CASE_LIMITS = [
    ("refit-spread", "200 linear rows: range of an effect over fitting seeds, in standard errors", 0.25),
    ("far-intervention", "do(a=20) on a linear chain: relative error", 0.1),
    ("wild-tails", "Student-t(1.5) noise: relative error of the effect", 0.05),
    ("scale-1e-9", "Columns times 1e-9: largest change of an answer, in standard deviations", 0.001),
    ("scale-1e9", "Columns times 1e9: largest change of an answer, in standard deviations", 0.001),
    ("mean-1e9", "Columns plus 1e9: largest change of an answer, in standard deviations", 0.001),
]


def _worst(figures: pd.Series) -> str:
    return f", worst is {figures.idxmax()}" if figures.notna().any() else ""


def _paper(runs: Runs) -> Iterator[Target]:
    ours = runs.where(method="default")
    yield Target("Paper suite: ATE error", ours.overall("ate"), at_most=0.013, basis=ours.extent())
    yield Target(
        "Paper suite: counterfactual error", ours.overall("counterfactual"), at_most=0.015, basis=ours.extent()
    )
    for peer in PEERS:
        ratios = runs.ratios(peer, "counterfactual")
        basis = runs.shared(peer, "default").extent() + _worst(ratios)
        yield Target(f"Paper suite, worst SCM: counterfactual error over {peer}", ratios.max(), 1.25, basis=basis)
    kl = ours.by_scm("kl")
    rest = kl.drop(list(_BOUNDED_KL), errors="ignore")
    basis = ours.where(scm=list(rest.index)).extent() + _worst(rest)
    yield Target("KL, worst of the ten SCMs with unbounded noise", rest.max(), at_most=0.01, basis=basis)
    for scm, limit in _BOUNDED_KL.items():
        yield Target(f"KL on {scm}", kl.get(scm), at_most=limit, basis=ours.where(scm=scm).extent())
    for peer, factor in [("causalflows-maf", 10), ("dowhy", 1)]:
        speed = 1 / geometric_mean(runs.ratios(peer, "fit_seconds"))
        basis = runs.shared(peer, "default").extent()
        yield Target(f"Paper suite: fitting speed, as a multiple of {peer}", speed, at_least=factor, basis=basis)


def _random(runs: Runs) -> Iterator[Target]:
    for peer in PEERS:
        ratio = geometric_mean(runs.ratios(peer, "counterfactual"))
        basis = runs.shared(peer, "default").extent()
        yield Target(f"Random suite: counterfactual error over {peer}", ratio, at_most=0.5, basis=basis)


def _cases(runs: Runs) -> Iterator[Target]:
    for case, text, baseline, limit in _CASE_RATIOS:
        basis = runs.where(scm=case).shared(baseline, "default").extent()
        yield Target(text, runs.ratios(baseline, "error").get(case), at_most=limit, basis=basis)
    for case, text, limit in _CASE_LIMITS:
        ours = runs.where(method="default", scm=case)
        yield Target(text, ours.table["error"].max(), at_most=limit, basis=f"{ours.extent()}, worst seed")


def targets(runs: Runs) -> list[Target]:
    return [
        *_paper(runs.where(suite="paper")),
        *_random(runs.where(suite="random")),
        *_cases(runs.where(suite="cases")),
    ]
