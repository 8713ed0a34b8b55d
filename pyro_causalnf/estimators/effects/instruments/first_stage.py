"""The part of a treatment that its instrument moves, and the part that it leaves."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_causalnf.estimators.effects.instruments.design import Design, projected
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.mechanisms.ranked import expected_noise
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.rows import MAX_DENSE_LEVELS
from pyro_causalnf.uncertainty import Laplace, stored_steps

__all__ = ["FirstStage", "linear_terms"]

# A learnt shape flatters a weak instrument, so it must add more to the F statistic than a search finds by chance.
_LEARNT_MARGIN = 30.0
# Above this F statistic the first stage's error is minor (Lee, McCrary, Moreira and Porter, 2022). Below it, a learnt
# mechanism may have shrunk the instrument away, so the plain residual is the control.
_STRONG = 100.0
_SMALL_STEP = 0.01  # of a posterior standard deviation; over a whole one the log-density is far from straight
_REFERENCE_VALUES = 8
_EXACT = 1e-6
_ROUNDING = 1e-9


@dataclass(frozen=True)
class FirstStage:
    """A regression of the treatment on one number that sums the instrument up.

    Attributes:
        mechanism: The treatment given the instrument and the covariates.
        shift: How far the instrument moves each row's treatment. Its mean is 0 given the covariates.
        residual: What the shift and the covariates leave of the treatment.
        inflation: A factor on standard errors, for the noise in a shift that is estimated level by level.
    """

    mechanism: Mechanism
    shift: Tensor
    residual: Tensor
    rows: Population
    inflation: float = 1.0

    @classmethod
    def fit(cls, design: Design, rows: Population) -> "FirstStage":
        values, weight, instrument = rows.data.values, rows.weight, design.instrument
        dose, own = values[design.treatment], design.model.mechanism(design.treatment)
        parents = (instrument, *design.covariates)
        is_reusable = (
            rows.is_fitted and own.learner is not None and stored_steps(own) and set(own.parents) == set(parents)
        )
        mechanism = copy.deepcopy(own) if is_reusable else design.regress(rows, dose, own.domain, parents)
        ranks = (torch.arange(_REFERENCE_VALUES).to(dose) + 0.5) / _REFERENCE_VALUES
        references = Rows({}, dose, weight).quantiles(values[instrument], ranks)
        baseline = torch.stack([mechanism({**values, instrument: z.expand_as(dose)}).mean for z in references]).mean(0)
        controls = torch.cat([linear_terms(design, rows, values), baseline[None]])
        left = dose - projected(dose, controls, weight)

        def using(column: Tensor, inflation: float = 1.0) -> "FirstStage":
            size = column.norm()
            if design.tied and column.std() > 0:
                column = column - design.regress(rows, column, Domain(), design.tied)(values).mean
            column = column - projected(column, controls, weight)
            shift = projected(left, column[None], weight) * (column.norm() > _ROUNDING * size)
            return cls(mechanism, shift, left - shift, rows, inflation)

        if design.model.mechanism(instrument).domain.kind == "categorical":
            plain = using(*_leave_one_out_means(values[instrument].long(), left, rows))
        else:
            plain = using(values[instrument])
        if not plain.shift.any():
            raise ValueError(f"{instrument!r} does not vary in these rows once the covariates are given.")
        learnt = mechanism(values).mean - baseline
        if plain.inflation > 1 or learnt.std() <= _ROUNDING * dose.std():
            return plain
        rival = using(learnt)
        return rival if rival.strength > plain.strength + _LEARNT_MARGIN else plain

    @property
    def errors(self) -> Tensor:
        """Each row's part in the relative error of the shift's size."""
        weighted = self.rows.weight * self.shift
        return weighted * self.residual / self.rows.copies.sqrt() / (weighted @ self.shift)

    @property
    def strength(self) -> float:
        """The robust F statistic."""
        return float(self.errors.norm() ** -2)

    def control(self, dose: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Abduct the treatment's noise.

        Returns:
            The noise, its change along each direction in which the fit may err, and each row's part in that error.
        """
        rows, steps = self.rows, stored_steps(self.mechanism)
        if self.residual.std() <= _EXACT * dose.std():
            # Rounding error is a function of the treatment, and would take a part of its effect.
            blank = torch.zeros_like(dose)
            return blank, blank[None], blank[None]
        if self.strength < _STRONG or not steps:
            unit = self.residual.std()
            return self.residual / unit, -self.shift[None] / unit, self.errors[None]

        def read() -> Tensor:
            distribution = self.mechanism(rows.data.values)
            return torch.stack([expected_noise(distribution, dose), distribution.log_prob(dose)])

        moves = torch.stack(list(Laplace([block * _SMALL_STEP for block in steps]).deviations(read))) / _SMALL_STEP
        return read()[0], moves[:, 0], moves[:, 1].nan_to_num(0, 0, 0) * rows.weight / rows.copies.sqrt()


def linear_terms(design: Design, rows: Population, world: Mapping[str, Tensor]) -> Tensor:
    """Return a constant and the standardised covariates of a world, as a (terms, rows) matrix."""
    ones = torch.ones_like(rows.weight)
    if not design.covariates:
        return ones[None]
    inputs = Rows(rows.data.values, ones).inputs(design.domains(design.covariates), MAX_DENSE_LEVELS)
    return torch.cat([ones[None], inputs(world)[0].expand(-1, len(ones))])


def _leave_one_out_means(codes: Tensor, dose: Tensor, rows: Population) -> tuple[Tensor, float]:
    """Return the mean dose of the other rows at each row's level (Angrist, Imbens and Krueger, 1999).

    The noise in these means counts twice in the estimate's variance, so a factor for that is returned too.
    """
    own, sums, totals = rows.weight / rows.copies, codes.bincount(rows.weight * dose), codes.bincount(rows.weight)
    if (levels := int((totals > 0).sum())) <= 2:
        return (codes == codes[0]).to(dose), 1.0
    means = (sums[codes] - own * dose) / (totals[codes] - own).clamp(min=_ROUNDING)
    noise_share = levels * (rows.weight @ dose.square() / totals.sum()) / (rows.weight @ means.square())
    return means, float(1 + noise_share.clamp(max=1)) ** 0.5
