"""Choosing the parents that get an effect per value beside the smooth function, and how far to shrink those effects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyro_causalnf.learning.search.bordered import Curvature, LevelGram, level_sums
from pyro_causalnf.learning.search.level_scores import LevelScores
from pyro_causalnf.learning.search.mundlak import MEANS_PRECISION, input_moments, level_means
from pyro_causalnf.learning.search.regression import Fit, FunctionSearch, Problem, fit_line
from pyro_causalnf.learning.search.regression.mallows import PENALTY
from pyro_causalnf.mechanisms.scalar.inputs import LEFT_OUT, Inputs
from pyro_causalnf.mechanisms.scalar.level_effects import Grouping, LevelEffects
from pyro_causalnf.mechanisms.scalar.terms import Affine
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.order import hashed

__all__ = ["LocationSearch", "MixedFit"]

_LEAST_EVIDENCE = 3.0  # nats of marginal likelihood; a parent with no such effects reaches it under once in 100
_PRICE_OF_FRACTIONS = 20.0  # further nats; such values are seldom codes, and simulated ones seldom meet them
_MOST_VALUES_PER_ROW = 0.75  # as when half the rows come in pairs
_ROWS_PER_CODE = 4  # whole numbers that repeat this often are codes, even if all the rows at each are alike
_ROWS_PER_SPARSE_VALUE = 20  # with fewer, the effects use a noticeable share of the degrees of freedom
_MAX_BACKFITS = 2  # each is a search
_CLEARLY_CURVED = 0.9  # of a line's squared error; curves that only mimic the effects gain less
_MARGIN = 10.0  # in noise variances, for chance
_MAX_ROUNDS, _TOLERANCE = 30, 0.02  # of the fixed point for the variances, and for the change in their logs
_LEAST_LEVELS_FOR_CURVE = 8  # a few per weight of the simplest curve


@dataclass(frozen=True, kw_only=True)
class MixedFit(Fit):
    """A smooth function with level effects. Its `prediction` and `dof` count both."""

    smooth: Fit
    effects: LevelEffects

    @property
    def offset(self) -> Tensor:
        return self.prediction - self.smooth.prediction


class _Parents:
    """The parents that could have level effects on some rows.

    Attributes:
        required: The categories that give no inputs.
        optional: The numbers that repeat, each with its rows' slots and its count of values.
    """

    def __init__(self, inputs: Inputs, rows: Rows) -> None:
        self.rows, self.places = rows, inputs.places()
        kinds = dict(zip(inputs.parents, inputs.num_levels, strict=True))
        self.required = [name for name, kind in kinds.items() if kind == LEFT_OUT]
        self.optional: dict[str, tuple[Tensor, int]] = {}
        for name in (name for name, kind in kinds.items() if not kind):
            values = torch.from_numpy(np.unique(rows.parents[name].numpy()))
            # A line already fits two values.
            if not 2 < len(values) <= _MOST_VALUES_PER_ROW * rows.total:
                continue
            if self._repeats(values, slots := torch.searchsorted(values, rows.parents[name].contiguous())):
                self.optional[name] = slots[None], len(values)

    @cached_property
    def _keys(self) -> Tensor:
        columns = (self.rows.value, *self.rows.parents.values())
        return hashed([column.contiguous().view(torch.int64) for column in columns])

    def _repeats(self, values: Tensor, slots: Tensor) -> bool:
        """Whether most rows share their value with another row that is no mere copy."""
        if _ROWS_PER_CODE * len(values) <= self.rows.total and not values.frac().any():
            return True
        one_key = self._keys.new_zeros(len(values)).scatter_reduce(0, slots, self._keys, "amax", include_self=False)
        is_varied = slots.bincount((self._keys != one_key[slots]).double()) > 0
        return bool(self.rows.counts[is_varied[slots]].sum() > self.rows.total / 2)


class LocationSearch:
    """A `FunctionSearch` with random intercepts for the parents whose values the smooth function leaves unexplained.

    The two are fitted by backfitting. A category with too many levels for an input each always has them.
    """

    def __init__(self, smooth: FunctionSearch, parents: _Parents, chosen: Sequence[str]) -> None:
        self.smooth, self.generator = smooth, smooth.generator
        self.parents, self.chosen = parents, list(chosen)
        self._is_screened = False

    @classmethod
    def of(cls, inputs: Inputs, rows: Rows, generator: torch.Generator) -> "LocationSearch":
        parents = _Parents(inputs, rows)
        return cls(FunctionSearch(generator), parents, parents.required)

    def restarted(self) -> "LocationSearch":
        """Return a search on the same inputs, with no networks yet."""
        return LocationSearch(self.smooth.restarted(), self.parents, self.chosen)

    def line(self, problem: Problem) -> Fit:
        """Fit the simplest form."""
        line = fit_line(problem)
        return self._with_effects(problem, line) if self.chosen else line

    def fit(self, problem: Problem, networks: bool = True) -> Fit:
        if self.parents.optional and not self._is_screened:
            self._choose_codes(problem)
        self._is_screened, fit = True, self._backfit(problem, networks)
        smooth, count = fit.smooth if isinstance(fit, MixedFit) else fit, len(self.chosen)
        while (name := self._clearest(problem, fit)) is not None:
            self.chosen.append(name)
            fit = self._with_effects(problem, smooth)
        if len(self.chosen) == count:
            return fit
        # The features found so far may have bent towards the effects, so a fresh search competes by Mallows' Cp.
        first_search, self.smooth = self.smooth, FunctionSearch(self.generator)
        fresh, error = self._backfit(problem, networks), problem.squared_error(fit.prediction)
        loss = (problem.squared_error(fresh.prediction) - error) / problem.variance(error, fit.dof)
        if loss < PENALTY * (fit.dof - fresh.dof) + _MARGIN:
            return fresh
        self.smooth = first_search
        return fit

    def _choose_codes(self, problem: Problem) -> None:
        """Choose plain codes before the search, which would spend long on their largest contrasts and hide the rest."""
        while (name := self._clearest(problem, self.line(problem), codes_only=True)) is not None:
            # No curve can hide a sparse code, but a curve that the line lacks can pass for any.
            quick = self._backfit(problem, networks=False)
            with_name = LocationSearch(self.smooth, self.parents, [*self.chosen, name]).line(problem)
            errors = [problem.squared_error(fit.prediction) for fit in (quick, with_name)]
            if self._is_sparse(name) or errors[0] < _CLEARLY_CURVED * errors[1]:
                name = self._clearest(problem, quick, codes_only=True)
            if name is None:
                return
            self.chosen.append(name)

    def _is_sparse(self, name: str) -> bool:
        return self.parents.rows.total < _ROWS_PER_SPARSE_VALUE * self.parents.optional[name][1]

    def _clearest(self, problem: Problem, fit: Fit, codes_only: bool = False) -> str | None:
        """Return the further parent whose values the residuals depend on most clearly, if there is one."""
        if not (others := [name for name in self.parents.optional if name not in self.chosen]):
            return None
        weight = problem.weight / problem.variance(problem.squared_error(fit.prediction), fit.dof)
        scores, counts = weight * (problem.target - fit.prediction), self.parents.rows.counts
        per_row = torch.stack([scores, weight, scores**2 / counts, scores**4 / counts**3, counts])
        clearest, most = None, _LEAST_EVIDENCE + math.log(len(self.parents.optional))
        for name in others:
            levels = LevelScores(*self.parents.optional[name], per_row)
            # An effect for every few rows is too dear a way to mend the errors of a smooth function.
            is_eligible = not (codes_only or self._is_sparse(name)) or levels.are_rough()
            is_eligible &= not codes_only or self._is_sparse(name) or levels.jump_often()
            price = _PRICE_OF_FRACTIONS * bool(self.parents.rows.parents[name].frac().any())
            if is_eligible and (evidence := levels.evidence() - price) > most:
                clearest, most = name, evidence
        return clearest

    def _backfit(self, problem: Problem, networks: bool) -> Fit:
        if not self.chosen:
            return self.smooth.fit(problem, networks)
        line = fit_line(problem)
        mixed = self._with_effects(problem, line)
        # Level effects would take in a curve of their own parent, which must stay smooth to serve unseen values.
        if curves := [curve for name in self.chosen if (curve := self._curve(problem, mixed, name)) is not None]:
            mixed = self._with_effects(replace(problem, target=problem.target - sum(curves)), line)
        # Beside a line they also take in part of every other curve.
        curved = self._with_effects(problem, self.smooth.fit(problem, networks=False))
        if problem.squared_error(curved.prediction) < _CLEARLY_CURVED * problem.squared_error(mixed.prediction):
            mixed = curved
        for _ in range(_MAX_BACKFITS):
            offset, level_dof = mixed.offset, mixed.dof - mixed.smooth.dof
            rest = replace(problem, target=problem.target - offset, num_rows=max(problem.num_rows - level_dof, 1))
            mixed = self._with_effects(problem, self.smooth.fit(rest, networks))
            noise = problem.variance(problem.squared_error(mixed.prediction), mixed.dof)
            if problem.weight @ (mixed.offset - offset).square() < noise * (level_dof + _MARGIN):
                break
        return mixed

    def _curve(self, problem: Problem, mixed: MixedFit, name: str) -> Tensor | None:
        """Return, on the rows, any curve in a parent's value that its effects follow. Each level counts as a row."""
        if name not in self.parents.optional:
            return None
        (slots, size), effects = self.parents.optional[name], mixed.effects
        if size < _LEAST_LEVELS_FOR_CURVE:
            return None
        per_row = torch.stack([problem.target - mixed.prediction, problem.inputs[self.parents.places[name]]])
        weight = level_sums(slots, size, problem.weight[None])[:, 0]
        residual, value = level_sums(slots, size, per_row * problem.weight).T / weight
        unshrunk = effects.grouping.by_parent(effects.weight.detach())[name][:-1] + residual
        noise = problem.variance(problem.squared_error(mixed.prediction), mixed.dof)
        variance = effects.variance[self.chosen.index(name)] + noise / weight
        curve = FunctionSearch(self.generator).fit(Problem(value[None], unshrunk, 1 / variance, size), networks=False)
        return curve.prediction[slots[0]] if len(curve.terms) > 1 else None

    def _with_effects(self, problem: Problem, fit: Fit) -> MixedFit:
        """Fit the effects together with the fit's slopes, and their variances by the marginal likelihood."""
        rows, line = self.parents.rows, fit.terms[0]
        grouping = Grouping.of({name: rows.parents[name] for name in self.chosen})
        slots, size = grouping(rows.parents), len(grouping.values)
        means = level_means(grouping, input_moments(slots, size, problem.inputs, rows.counts))
        features = torch.cat([line.features(problem.inputs), means[slots].sum(0).T])
        weighted, residual = features * problem.weight, problem.target - fit.prediction
        dense, border = weighted @ features.T, level_sums(slots, size, weighted)
        gram, vague = LevelGram.of(slots, size, problem.weight), means.new_full(means.shape[1:], MEANS_PRECISION)
        precision, pull = torch.cat([line.precision, vague]), torch.cat([line.precision * line.weight, 0 * vague])
        moments = weighted @ residual, level_sums(slots, size, (problem.weight * residual)[None])[:, 0]

        def per_parent(per_slot: Tensor) -> Tensor:
            return torch.stack([own.sum() for own in grouping.by_parent(per_slot).values()])

        noise = problem.variance(problem.squared_error(fit.prediction), fit.dof)
        variance = residual.new_full([len(slots)], noise * problem.num_rows / float(problem.weight.sum()))
        for _ in range(_MAX_ROUNDS):
            penalty = noise / grouping.per_slot(variance)
            system = Curvature.bordered(dense + (noise * precision).diag(), border, gram, penalty)
            right = torch.cat([moments[0] - noise * pull, moments[1]])
            slopes, deviations = system.solve(right[:, None])[:, 0].split([len(dense), size])
            prediction = fit.prediction + slopes @ features + deviations[slots].sum(0)
            spread = 1 / (gram.diagonal + penalty) + (system.response @ system.root()).square().sum(1)
            level_dof = per_parent(1 - penalty * spread).clamp(min=1e-3)
            dof = fit.dof + len(vague) + float(level_dof.sum())
            noise = problem.variance(problem.squared_error(prediction), dof)
            # MacKay's update, floored at its own standard error: the rows cannot show that the effects are smaller.
            least = noise * (2 / per_parent(gram.diagonal.square())).sqrt()
            variance, before = (per_parent(deviations.square()) / level_dof).maximum(least), variance
            if (variance / before).log().abs().max() < _TOLERANCE:
                break

        change, mean_slopes = slopes.split([len(line.weight), len(vague)])
        terms = [Affine(line.weight + change, line.precision), *fit.terms[1:]]
        smooth = replace(fit, terms=terms, prediction=fit.prediction + change @ features[: len(change)])
        effects = LevelEffects(grouping, means @ mean_slopes + deviations, variance)
        return MixedFit(terms, prediction, dof, smooth=smooth, effects=effects)
