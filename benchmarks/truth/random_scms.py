"""A seeded generator of SCMs unlike the paper's. Develop on seeds 0 to 99; report on 100 and up.

>>> scm = random_scm(1)
>>> noise = scm.draw_noise(training_rows(1), np.random.default_rng(0))
>>> factual, counterfactual = scm.simulate(noise), scm.simulate(noise, do={scm.targets[0]: 0.5})
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from benchmarks.truth.equation import Term, TermEquation
from benchmarks.truth.laws import CURVES, NOISES
from benchmarks.truth.scm import Columns, TrueSCM

__all__ = ["random_scm", "scm_on_graph", "training_rows", "widest_node"]

# Five sizes and four widths, so that any twenty consecutive seeds meet every pair once.
_ROWS = (200, 1_000, 5_000, 20_000, 100_000)
_WIDTHS = (1, 3, 10, 30)
_PILOT_ROWS = 4000
_FORMS = {"additive": 0.3, "varying-spread": 0.25, "multiplicative": 0.2, "inside": 0.25}


def training_rows(seed: int) -> int:
    return _ROWS[seed % len(_ROWS)]


def widest_node(seed: int) -> int:
    """Give the largest number of parents in the SCM of this seed."""
    return _WIDTHS[seed % len(_WIDTHS)]


def random_scm(seed: int) -> TrueSCM:
    """Draw an SCM whose columns each have a mean near zero and a spread near one."""
    rng = np.random.default_rng(seed)
    return scm_on_graph(_random_parents(widest_node(seed), rng), rng)


def scm_on_graph(parents_of: Mapping[str, Sequence[str]], rng: np.random.Generator, additive: bool = False) -> TrueSCM:
    """Draw equations for nodes given in causal order, and pick up to three nodes with children as targets.

    With `additive`, the curves are as varied as ever, but all noise is normal, additive and of constant spread.
    """
    pilot: dict[str, np.ndarray] = {}
    equations = {}
    for node, parents in parents_of.items():
        equations[node] = _random_equation(parents, pilot, rng, additive)
        pilot[node] = equations[node].value(pilot, equations[node].draw_noise(_PILOT_ROWS, rng))
    causes = [node for node in equations if any(node in parents for parents in parents_of.values())]
    return TrueSCM(equations, sorted(rng.permutation(causes)[:3].tolist(), key=causes.index))


def _random_parents(width: int, rng: np.random.Generator) -> dict[str, tuple[str, ...]]:
    """A sparse graph, then one node with `width` parents, then a child of that node."""
    names = [f"x{index}" for index in range(width + rng.integers(3, 6))]
    counts = [rng.integers(0 if width > 3 else min(index, 1), min(index, width, 3) + 1) for index in range(len(names))]
    counts[-2] = width
    parents = {
        name: tuple(names[pick] for pick in np.sort(rng.permutation(index)[:count]))
        for index, (name, count) in enumerate(zip(names, counts, strict=True))
    }
    return parents | {names[-1]: (names[-2],)}


def _random_equation(
    parents: Sequence[str], pilot: Mapping[str, np.ndarray], rng: np.random.Generator, additive: bool
) -> TermEquation:
    """Draw one node's equation, scaled on `pilot`, a sample of its parents."""
    form = str(rng.choice(list(_FORMS), p=list(_FORMS.values()))) if parents and not additive else "additive"
    wrap = {"multiplicative": "exp", "inside": str(rng.choice(["softplus", "sigmoid", "asinh"]))}.get(form, "none")
    # A heavy tail has no mean once exponentiated, and is lost to rounding once squashed.
    family = str(rng.choice([name for name in NOISES if name != "heavy-tailed" or wrap in ("none", "asinh")]))
    family = "normal" if additive else family

    # Under a wrap the parents' pull levels off; otherwise chained exponentials overflow.
    location_terms = [replace(term, capped=wrap != "none") for term in _random_terms(parents, rng)]
    spread_terms = []
    if form == "varying-spread":
        for parent in rng.permutation(parents)[:2].tolist():
            spread_terms.append(Term(parent, str(rng.choice(["saturating", "bump"])), rng.uniform(0.4, 0.9)))
    spread_weights = [np.log(rng.uniform(0.25, 0.8)), *_signed(0.4, 0.8, len(spread_terms), rng)]
    equation = TermEquation(
        parents=tuple(parents),
        law=NOISES[family](rng),
        wrap=wrap,
        location_terms=location_terms,
        location_weights=_standardising_weights(location_terms, pilot, rng),
        spread_terms=spread_terms,
        spread_weights=np.array(spread_weights),
    )
    sample = equation.value(pilot, equation.draw_noise(_PILOT_ROWS, rng))
    return replace(equation, centre=sample.mean(), unit=sample.std())


def _random_terms(parents: Sequence[str], rng: np.random.Generator) -> list[Term]:
    terms = [
        Term(parent, str(rng.choice(list(CURVES))), rng.uniform(0.6, 1.4), rng.normal(0, 0.5)) for parent in parents
    ]
    for _ in range(rng.integers(0, min(len(parents) // 2, 3) + 1)):
        parent, partner = rng.permutation(parents)[:2].tolist()
        terms.append(Term(parent, "linear", partner=partner))
    return terms


def _signed(low: float, high: float, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.uniform(low, high, count) * rng.choice([-1, 1], count)


def _standardising_weights(terms: Sequence[Term], pilot: Columns, rng: np.random.Generator) -> np.ndarray:
    """An intercept and a weight per term that give the location a mean of zero and a spread of one."""
    if not terms:
        return np.zeros(1)
    design = np.column_stack([term(pilot) for term in terms])
    weights = _signed(0.3, 1.0, len(terms), rng) / design.std(axis=0)
    location = design @ weights
    return np.array([-location.mean(), *weights]) / location.std()
