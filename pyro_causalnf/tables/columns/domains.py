"""Read a numeric column's kind, bounds and atoms from its distinct values and their counts."""

import math
from typing import Literal

import numpy as np

from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.tables.columns.numeric import is_whole

__all__ = ["numeric_kind", "wide_domain"]

_MAX_SCALE_LEVELS = 12  # months, and ratings from 0 to 10
_MAX_ATOMS = 3  # a floor, a ceiling and a zero
_RATING_TOPS = (5, 7, 10)
_NEAR = 3  # standard deviations, within which an unbounded fit would put visible mass


def numeric_kind(distinct: np.ndarray, counts: np.ndarray) -> Literal["ordinal", "integer", "continuous"]:
    """Tell a closed set of levels from whole numbers and from measurements."""
    whole = is_whole(distinct)
    few = len(distinct) <= _MAX_SCALE_LEVELS and np.median(counts) >= 2
    if len(distinct) <= 2 or (few and not (whole and _trails_off(distinct, counts))):
        return "ordinal"
    return "integer" if whole else "continuous"


def _trails_off(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the top value is so rare that a higher one may well turn up, as in a count but not in a rating."""
    could_be_open = len(distinct) > 7 or (len(distinct) > 3 and distinct[0] == 0)
    return could_be_open and counts[-1] <= max(2, 0.02 * counts.sum())


def wide_domain(kind: Literal["integer", "continuous"], distinct: np.ndarray, counts: np.ndarray) -> Domain:
    """Find the bounds and atoms of a column that has many possible values."""
    atoms = _atoms(distinct, counts)
    if len(heaps := atoms - {distinct[0], distinct[-1], 0}) > 1 and kind == "integer":
        atoms -= heaps  # several are a habit of rounding, for which the mechanism widens their cells
    lower, upper = _usual_bounds(kind, distinct, counts)
    # A heap at an end is a floor or a ceiling, such as a detection limit or a top code.
    lower = distinct[0] if distinct[0] in atoms else lower
    upper = distinct[-1] if distinct[-1] in atoms else upper
    if kind == "continuous":
        atoms |= {lower, upper} & {distinct[0], distinct[-1]}  # a density leaves no room for a value on its bound
    return Domain(kind, float(lower), float(upper), atoms=tuple(sorted(map(float, atoms))))


def _usual_bounds(kind: str, distinct: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Bound at 0 or at the ends of a usual scale, but only where the data come so near that a fit would cross."""
    least, greatest = distinct[0], distinct[-1]
    centred = distinct - np.average(distinct, weights=counts)
    spread = math.sqrt(np.average(centred**2, weights=counts))
    # In units of its standard error in a normal sample.
    skewness = np.average((centred / spread) ** 3, weights=counts) / math.sqrt(6 / counts.sum())
    if least < 0:
        # Fewer quantities are negative by nature than positive, so this takes more evidence than its mirror below.
        return -math.inf, (0 if 0 <= -greatest <= _NEAR * spread and skewness < -4 else math.inf)
    if kind == "continuous" and 0 <= 1 - greatest <= _NEAR * spread:
        return 0, 1
    # A mean of a few ratings moves in steps too long for rounding, and some row gives an end of the scale throughout.
    top = next((top for top in _RATING_TOPS if top >= greatest), None)
    has_steps = kind == "continuous" and np.median(counts) >= 2 and np.median(np.diff(distinct)) > 0.11
    if has_steps and top and least >= 1 and (least == 1 or greatest == top):
        return (1 if least - 1 <= spread else 0), (top if top - greatest <= spread else math.inf)
    # Much that is no percentage happens to stay under 100, so this bound needs more evidence.
    if greatest <= 100 and counts[distinct >= 100 - spread / 2].sum() >= max(5, 0.005 * counts.sum()):
        return 0, 100
    # A symmetric measurement may be positive by luck, so it must come nearer than one that leans away from 0.
    return (0 if least <= (_NEAR if skewness > 2 or kind == "integer" else 1) * spread else -math.inf), math.inf


def _atoms(distinct: np.ndarray, counts: np.ndarray) -> set[float]:
    """The few values that are both common and far commoner than their neighbours."""
    total, atoms = counts.sum(), set[float]()
    common = np.flatnonzero(counts >= max(5, 0.005 * total))
    for at in common[np.argsort(-counts[common], kind="stable")]:
        neighbours = np.r_[counts[max(at - 2, 0) : at], counts[at + 1 : at + 3]]
        if len(atoms) == _MAX_ATOMS or not len(neighbours):
            break
        special = at in (0, len(distinct) - 1) or distinct[at] == 0
        if counts[at] >= 4 * np.median(neighbours) + 4 and (special or counts[at] >= 0.05 * total):
            atoms.add(distinct[at])
    return atoms
