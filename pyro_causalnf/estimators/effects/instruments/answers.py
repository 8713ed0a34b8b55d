"""`effect` and `dose_response` with an instrument."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_causalnf.errors import listing
from pyro_causalnf.estimators.effects.averages import Averages, pooled
from pyro_causalnf.estimators.effects.instruments.compliers import complier_means
from pyro_causalnf.estimators.effects.instruments.control import control_function
from pyro_causalnf.estimators.effects.instruments.design import Design, confounded_query
from pyro_causalnf.estimators.effects.outcome import Outcome
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.query import Query, check_size
from pyro_causalnf.estimators.effects.report import Report, comparison
from pyro_causalnf.estimators.effects.result import Effect
from pyro_causalnf.estimators.effects.scales import difference
from pyro_causalnf.tables import Do, Table, TableModel
from pyro_causalnf.tables.frames import to_pandas

__all__ = ["InstrumentEffect", "instrument_doses", "instrument_effect"]

_IMPUTATIONS = 6  # each costs a fit of both stages
_LEAST_ROWS = 30
_WEAK = 10  # the F statistic of Staiger and Stock's (1997) rule of thumb


@dataclass(frozen=True, eq=False, repr=False)
class InstrumentEffect(Effect):
    """An `Effect` that was estimated with an instrument.

    The estimate is a ratio, whose denominator is the instrument's effect on the treatment. Its interval holds what
    the test of Anderson and Rubin (1949) accepts, so it is lopsided for a weak instrument, and has no ends if the
    instrument may have no effect at all. `standard_error` and `draws` describe a strong instrument only.

    Attributes:
        relative: The denominator's relative errors, laid out like `deviations`.

    >>> import numpy as np, pandas as pd, pyro_causalnf as cnf
    >>> z, u, a, b = np.random.default_rng(0).normal(size=(4, 1000))
    >>> df = pd.DataFrame({"z": z, "t": z + u + a}).assign(y=lambda df: 2 * df.t + 3 * u + b)
    >>> scm = cnf.fit(df, cnf.CausalGraph([("z", "t"), ("t", "y")], bidirected=[("t", "y")]), progress=False)
    >>> e = scm.effect(df, "y", do={"t": 1}, versus={"t": 0}, instrument="z")
    >>> e.low < 2 < e.high, e.first_stage_f > 100
    (True, True)
    """

    relative: np.ndarray = field(default_factory=lambda: np.ones((1, 1)))

    @property
    def first_stage_f(self) -> Any:
        """The robust F statistic of the instrument's effect on the treatment."""
        return self._labelled(1 / np.square(self.relative).sum(0).clip(min=1e-300), "first_stage_f")

    def _margins(self) -> tuple[np.ndarray, np.ndarray]:
        """Solve d² = c² |deviations + d relative|² for the distances d from the estimate down to the two ends."""
        squared, error = self._critical() ** 2, self._error()
        a = 1 - squared * np.square(self.relative).sum(0)
        b = squared * (self.deviations * self.relative).sum(0)
        root = np.sqrt((b**2 + a * squared * error**2).clip(min=0))
        below, above = (np.where(a > 0, (root + side * b) / a.clip(min=1e-100), np.inf) for side in (1, -1))
        return np.where(error > 0, below, 0.0), np.where(error > 0, above, 0.0)


def instrument_effect(
    model: TableModel,
    data: Table,
    outcome: Hashable,
    scenarios: tuple[Do, Do | None],
    instrument: Hashable,
    measure: Outcome,
    population: Population,
    level: float,
    per_row: bool,
) -> Effect:
    """Compare two scenarios. Call it inside a `seeded` block."""
    query = confounded_query(model, data, outcome, scenarios, population)
    answer = _Answer.of(Design.read(model, query, instrument), query, measure, per_row)
    if per_row:
        places, order = population.position[population.chosen()].sort()
        labelled = replace(population, labels=to_pandas(data).index[places.cpu().numpy()])
        answer = _Answer(answer.design, query, answer.mean[:, order], answer.deviations[..., order], labelled)
    arms = answer.means(measure, pd.Index(["do", "versus"], name="arm"), level)
    return answer.effect(
        f"Difference in {measure.name}{answer.whom}, {comparison(query, *scenarios)}",
        difference(answer.mean, answer.deviations, 0, 1),
        [],
        level,
        arms=arms,
        bounds=measure.difference_bounds,
    )


def instrument_doses(
    model: TableModel,
    data: Table,
    outcome: Hashable,
    doses: pd.Index,
    versus: Any,
    instrument: Hashable,
    measure: Outcome,
    population: Population,
    level: float,
) -> Effect:
    """Give the mean outcome at each dose of the treatment that names `doses`. Call it inside a `seeded` block."""
    scenarios = [{doses.name: dose} for dose in [*doses, *([] if versus is None else [versus])]]
    query = confounded_query(model, data, outcome, scenarios, population)
    answer = _Answer.of(Design.read(model, query, instrument), query, measure)
    if versus is None:
        return answer.means(measure, doses, level)
    title = f"Difference in {measure.name}{answer.whom}, versus {doses.name} = {versus}"
    contrasts = difference(answer.mean, answer.deviations, slice(-2), slice(-2, -1))
    return answer.effect(title, contrasts, [doses], level, bounds=measure.difference_bounds)


@dataclass(frozen=True)
class _Answer:
    """Each scenario's means, and last the instrument's relative strength, for the groups of `population`."""

    design: Design
    query: Query
    mean: Tensor
    deviations: Tensor
    population: Population

    @classmethod
    def of(cls, design: Design, query: Query, measure: Outcome, per_row: bool = False) -> "_Answer":
        population = query.population
        _check(design, query, per_row)
        check_size((len(query.scenarios) + 1) * population.num_groups, "Use fewer doses or groups.")
        estimate = complier_means if _is_binary(design) else partial(control_function, per_row=per_row)
        needed = [design.instrument, design.treatment, design.outcome, *design.covariates]
        design.model.schema.require_no_wild(population.data.values, needed, population.data.counts)
        imputed = islice(query.imputations(needed), 1 if per_row else _IMPUTATIONS)
        found = [estimate(design, rows, query.scenarios, measure) for rows in imputed]
        if len(found) == 1:
            return cls(design, query, *found[0], population)
        parts = [Averages(mean, errors.flatten(1).T @ errors.flatten(1), mean[0]) for mean, errors in found]
        averages = pooled(parts, is_fitted=True)
        return cls(design, query, averages.mean, averages.deviations(), population)

    @property
    def whom(self) -> str:
        return " among compliers" * _is_binary(self.design)

    def means(self, measure: Outcome, axis: pd.Index, level: float) -> Effect:
        estimates = self.mean[:-1], self.deviations[:, :-1]
        return self.effect(measure.name + self.whom, estimates, [axis], level, bounds=measure.bounds)

    def effect(
        self, title: str, estimates: tuple[Tensor, Tensor], axes: Sequence[pd.Index], level: float, **options: Any
    ) -> Effect:
        design, strength = self.design, self.deviations[:, -1]
        dof = (self.population.weight.sum() - len(design.covariates) - 2).clamp(min=3)
        report = Report(replace(self.query, population=self.population), False, dof, level)
        plain = report.effect(title, *estimates, axes, **options)
        weakest = float(strength.norm(dim=0).max().clamp(min=1e-6) ** -2)
        method = "compliers with" if _is_binary(design) else "control function with"
        given = f", given {listing(design.covariates)}" if design.covariates else ""
        basis = (
            f"{plain.basis.partition(';')[0]}; {method} the instrument {design.instrument}{given}; "
            f"first-stage F = {weakest:,.1f}{' (weak)' * (weakest < _WEAK)}"
        )
        relative = strength.repeat(1, len(plain.centre) // strength.shape[1]).cpu().numpy()
        return InstrumentEffect._extending(plain, basis=basis, relative=relative)


def _is_binary(design: Design) -> bool:
    return len(design.model.mechanism(design.treatment).domain.levels) == 2


def _check(design: Design, query: Query, per_row: bool) -> None:
    treatment, domain = design.treatment, design.model.mechanism(design.treatment).domain
    if query.population.copies.sum() < _LEAST_ROWS:
        raise ValueError(
            f"With an instrument the effect is estimated from the rows, and that needs at least {_LEAST_ROWS}. "
            "Pass the whole table, and pick rows with among=."
        )
    if not query.population.whole().varies(treatment).all() and not query.filled.whole().varies(treatment).all():
        raise ValueError(f"{treatment!r} does not vary in these rows. Pass the whole table.")
    if query.is_selected:
        raise ValueError(
            f"These rows were picked by {design.outcome!r} or a mediator, and among such rows {design.instrument!r} "
            "is no instrument. Pass the whole table, and pick rows by what the treatment does not affect."
        )
    if _is_binary(design):
        settings = [do.get(treatment) if len(do) == 1 else None for do in query.scenarios]
        if per_row or not all(torch.is_tensor(x) and x.numel() == 1 and float(x) in domain.levels for x in settings):
            raise ValueError(
                f"For a binary treatment, an instrument gives only the average effect on compliers. Set {treatment!r} "
                "alone, to one level in do and the other in versus, without per_row. For all rows, use "
                f"bounds(..., instrument={design.instrument!r})."
            )
    elif domain.kind == "categorical":
        raise ValueError(
            f"{treatment!r} has several unordered levels, whose effects one instrument cannot tell apart. "
            f"Use bounds(..., instrument={design.instrument!r}), or give the levels an order with kinds=."
        )
