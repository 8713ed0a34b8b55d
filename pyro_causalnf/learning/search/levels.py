"""Fitting binary, ordinal and categorical nodes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pyro_causalnf.learning.search.averaging import with_averaged_ramps
from pyro_causalnf.learning.search.candidate import Candidate
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.cumulative import Cumulative, Cutpoints
from pyro_causalnf.mechanisms.scalar.frequencies import Frequencies
from pyro_causalnf.mechanisms.scalar.regression import SearchedMechanism
from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.mechanisms.scalar.stepwise import Stepwise, stops_at
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.rows import MAX_DENSE_LEVELS

__all__ = ["BINARY", "fit_cumulative", "fit_levels", "tally"]

BINARY = Domain("ordinal", levels=(0.0, 1.0))

_MAX_LEVELS_FOR_STEPWISE_ORDINAL = 12  # each level takes a search of its own
_STEPWISE_MARGIN = 3  # nats by which a logit per level must beat proportional odds
_MIN_EVENTS_FOR_CURVES = 25  # fewer rows outside the commonest level cannot show a curve
_CUTPOINT_PRECISION = 0.02  # vague, for the log of the distance between two cutpoints
_LARGE_GAIN = 10  # nats; the working regression holds only nearby, so the search is repeated after such a step


def fit_levels(
    domain: Domain, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator
) -> SearchedMechanism:
    """Fit a proportional-odds model where that is enough, and otherwise continuation-ratio logits."""
    count = len(domain.levels)
    if count > MAX_DENSE_LEVELS and not parents:
        frequencies = Frequencies(domain, tally(domain, rows))
        frequencies.history = (("frequencies", rows.mean_log_density(frequencies)),)
        return frequencies
    if count == 1 or (domain.kind == "categorical" and parents and count > 2):
        return _fit_stepwise(domain, parents, rows, generator)[0]
    candidate = fit_cumulative(domain, parents, rows, generator)
    if parents and 2 < count <= _MAX_LEVELS_FOR_STEPWISE_ORDINAL:
        stepwise, score = _fit_stepwise(domain, parents, rows, generator)
        if score > candidate.score + _STEPWISE_MARGIN:
            return stepwise
    return candidate.finished()


def fit_cumulative(
    domain: Domain, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator
) -> Candidate[Cumulative]:
    rows = rows.tallied()
    frequencies = tally(domain, rows)
    # Half a row at each level keeps a level that these rows lack possible.
    cuts = ((frequencies + 0.5).cumsum(0)[:-1] / (frequencies + 0.5).sum()).logit()
    log_widths = cuts.diff().log()
    cutpoints = Cutpoints(log_widths, torch.full_like(log_widths, _CUTPOINT_PRECISION))
    mechanism = Cumulative(rows.inputs(parents), domain, Regressor.constant(-cuts[0]), cutpoints)
    candidate = Candidate.of(mechanism, rows, generator).changed("frequencies")
    if not parents:
        return candidate
    for _ in range(2):
        candidate = candidate.with_location(candidate.search.line(candidate.location_problem()))
    if frequencies.sum() - frequencies.max() < _MIN_EVENTS_FOR_CURVES:
        return candidate
    for _ in range(3):
        previous, candidate = candidate, candidate.unless_beaten(candidate.with_new_location(), margin=1)
        if candidate.score < previous.score + _LARGE_GAIN:
            break
    return with_averaged_ramps(candidate)


def _fit_stepwise(
    domain: Domain, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator
) -> tuple[Stepwise, float]:
    frequencies = tally(domain, rows)
    # Unordered levels go by frequency, which no renaming changes.
    order = frequencies.argsort(descending=True, stable=True)
    ranks = order.argsort() if domain.kind == "categorical" else order.sort().values
    steps, score = [], 0.0
    for step in range(len(frequencies) - 1):
        reached = rows.with_value(stops_at(domain, ranks, step, rows.parents, rows.value))
        if not len(reached):
            reached = Rows({}, rows.value.new_tensor(BINARY.levels))
        candidate = fit_cumulative(BINARY, {name: parents[name] for name in reached.parents}, reached, generator)
        steps.append(candidate.finished())
        score += candidate.score
    stepwise = Stepwise(list(parents), domain, ranks, steps)
    stepwise.history = (("levels", rows.mean_log_density(stepwise)),)
    return stepwise, score


def tally(domain: Domain, rows: Rows) -> Tensor:
    """Count the rows at each level."""
    return domain.codes(rows.value).bincount(rows.counts, minlength=len(domain.levels))
