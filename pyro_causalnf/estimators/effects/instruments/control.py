"""The control function estimator for a numeric treatment (Imbens and Newey, 2009).

The treatment's noise carries all that it shares with the outcome's, so the outcome is learnt as a function of the
treatment, the covariates and that noise. A ridge regression of the residuals then corrects it, as in `robust.py`. The
slopes in the treatment and in its first-stage residual are not penalised, so for a linear fit the answer is that
of two-stage least squares, whatever the learner shrank.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from pyro_causalnf.estimators.effects.instruments.design import Design, learn, projected, response_domain
from pyro_causalnf.estimators.effects.instruments.first_stage import FirstStage, linear_terms
from pyro_causalnf.estimators.effects.outcome import Outcome
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.route import Scenario
from pyro_causalnf.mechanisms import Domain, Mechanism, Values
from pyro_causalnf.mechanisms.scalar.numeric import Continuous
from pyro_causalnf.uncertainty import Laplace, stored_steps
from pyro_causalnf.uncertainty.overlooked import OVERLOOKED

__all__ = ["control_function"]

_NOISE = "\0noise"
# The fit may move by this many posterior standard deviations along its own directions, which undoes its shrinkage.
_SLACK = 3.0
_STEP = 0.25  # of the noise, for a slope in it
_NOTABLE_SHIFT = 0.01  # of the noise; a smaller one is not worth another fit
_NEGLIGIBLE = 1e-12

Features = Callable[[Values], Tensor]


def control_function(
    design: Design, rows: Population, scenarios: Sequence[Scenario], measure: Outcome, per_row: bool = False
) -> tuple[Tensor, Tensor]:
    """Estimate the mean outcome in each scenario, and last the instrument's strength relative to its estimate.

    Returns:
        A (scenarios + 1, groups or rows) matrix, and its independent errors on a new first axis.
    """
    first = FirstStage.fit(design, rows)
    noise, *noise_error = first.control(rows.data.values[design.treatment])
    second_stage = partial(_second_stage, design, first, scenarios, measure, per_row)
    mean, deviations, shift = second_stage(noise, *noise_error)
    if shift.std() < _NOTABLE_SHIFT:
        return mean, deviations
    # The outcome shows where the first stage erred. A flexible fit bends to those errors, so it is learnt again without
    # them. That overshoots, so the two answers are averaged, and the distance between them counts as an error.
    rival, errors, _ = second_stage(noise + shift, *noise_error)
    return (mean + rival) / 2, torch.cat([deviations / 2**0.5, errors / 2**0.5, (mean - rival)[None]])


def _second_stage(
    design: Design,
    first: FirstStage,
    scenarios: Sequence[Scenario],
    measure: Outcome,
    per_row: bool,
    noise: Tensor,
    noise_moves: Tensor,
    noise_errors: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what `control_function` does, and the shift in each row's noise that the outcomes call for."""
    rows, weight, values = first.rows, first.rows.weight, first.rows.data.values
    dose, outcome = values[design.treatment], measure(values[design.outcome])[0]
    factual = {**values, _NOISE: noise}
    parents = design.domains([design.treatment, *design.covariates]) | {_NOISE: Domain()}
    fit = learn(factual, rows, outcome, response_domain(design, measure), parents)
    residual = outcome - fit(factual).mean
    spread = (weight @ residual.square() / weight.sum()).sqrt().clamp(min=1e-100)

    shares = None if per_row else rows.members() * weight / rows.totals()[:, None]
    worlds = [factual | design.model.propagate(values, do, outputs=tuple(parents)[:-1]) for do in scenarios]

    def averaged(matrix: Tensor) -> Tensor:
        return matrix[..., rows.chosen()] if shares is None else matrix @ shares.T

    def everywhere(features: Features) -> Tensor:
        """Return features of the rows as observed, followed by their means in each scenario."""
        return torch.cat([features(factual), *(averaged(features(world)) for world in worlds)], -1)

    unmoved = _standardised(dose - first.shift, dose)
    free = everywhere(
        lambda world: torch.cat(
            [torch.stack([unmoved, _standardised(world[design.treatment], dose)]), linear_terms(design, rows, world)]
        )
    )
    moves = Laplace(stored_steps(fit)).deviations(lambda: everywhere(lambda world: _typical(fit, world)[None]))
    unseen = everywhere(_unseen_terms(design, rows, fit, factual, spread))
    # An error in the first stage moves each row's noise. Left out, it would act as a false instrument.
    misread = everywhere(lambda world: noise_moves * _slope_in_noise(fit, world)) * _SLACK / spread
    stacked = torch.cat([free, misread, unseen, *(_SLACK / spread * move for move in moves)])
    features, wanted = stacked.tensor_split([len(rows)], 1)
    penalty = torch.ones_like(features[:, 0])
    penalty[: len(free)] = _NEGLIGIBLE * weight.sum()
    inverse = torch.linalg.inv((features * weight) @ features.T + penalty.diag())
    correction = inverse @ (features @ (weight * residual))

    leverage = (features * (inverse @ features)).sum(0) * weight / rows.copies
    residual = (residual - correction @ features) / (1 - leverage).clamp(min=0.05).sqrt()
    predicted = torch.stack([fit(world).mean.expand(len(rows)) for world in worlds])
    plain, balance = averaged(predicted), inverse @ wanted
    by_noise, unbalanced = (spread * balance[len(free) :]).tensor_split([len(misread)])
    by_shift = (first.shift * weight * correction[0] / dose.std()) @ features.T @ balance
    # Each source of error is a few sums over the rows, and a linear map from those to the estimates.
    sums = [first.errors[None], noise_errors, features * residual * weight / rows.copies.sqrt()]
    maps = [by_shift[None], by_noise / _SLACK, balance]
    if shares is not None:
        # The correction's slope in the residual belongs to each row's prediction, as the fit's own slope does.
        predicted = predicted + correction[0] * unmoved
        spreads = (predicted[:, None] - averaged(predicted)[..., None]) * shares
        sums.append(spreads.flatten(0, 1) / rows.copies.sqrt())
        maps.append(torch.eye(plain.numel()).to(plain))
    root = torch.linalg.qr(torch.cat(sums).T, mode="r").R * first.inflation
    errors, of_strength = root @ torch.cat(maps), root[:, :1]
    deviations = torch.cat([errors, of_strength.expand(-1, plain.shape[1])], 1)
    deviations = torch.cat([deviations, torch.nn.functional.pad(unbalanced, (0, plain.shape[1]))])
    mean = torch.cat([plain + (correction @ wanted).view_as(plain), torch.ones_like(plain[:1])])
    shift = correction[len(free) :][: len(misread)] @ noise_moves * _SLACK / spread
    return mean, deviations.unflatten(1, mean.shape), shift


def _unseen_terms(
    design: Design, rows: Population, fit: Mechanism, factual: Mapping[str, Tensor], spread: Tensor
) -> Features:
    """Return terms that the fit may lack, each at its plausible size in standard deviations of the outcome's noise."""
    dose, noise = factual[design.treatment], factual[_NOISE]
    overlooked, groups = OVERLOOKED / rows.weight.sum().sqrt(), rows.members()[rows.totals() < rows.weight.sum()]
    # The weaker the instrument, the more of a bend in the treatment can pass for one in its noise.
    along = _typical(fit, {**factual, **{node: factual[node].median().expand_as(dose) for node in design.covariates}})
    line = projected(along, torch.stack([torch.ones_like(dose), _standardised(dose), noise]), rows.weight)
    curvature = ((along - line).std() / spread).clamp(max=1)

    def features(world: Values) -> Tensor:
        own = _standardised(world[design.treatment], dose)
        bends, twins = (
            torch.stack([(x.clamp(-3, 3) ** 2 - 1) / 2**0.5, x.clamp(-3, 3) ** 3 / 4]) for x in (own, noise)
        )
        tilts = own * linear_terms(design, rows, world)[1:] / max(len(design.covariates), 1) ** 0.5
        small = overlooked * torch.cat([bends, twins, tilts, (own * noise)[None]])
        return torch.cat([small, curvature * (bends - twins), groups, groups * own, groups * noise])

    return features


def _typical(fit: Mechanism, world: Values) -> Tensor:
    """Return a number that moves with the weights as the mean does, and needs no quadrature."""
    distribution = fit(world)
    value = (
        distribution.from_noise(world[_NOISE].new_zeros(()))
        if isinstance(distribution, Continuous)
        else distribution.mean
    )
    return value.expand_as(world[_NOISE])


def _slope_in_noise(fit: Mechanism, world: Values) -> Tensor:
    up, down = (_typical(fit, {**world, _NOISE: world[_NOISE] + step}) for step in (_STEP, -_STEP))
    return (up - down) / (2 * _STEP)


def _standardised(column: Tensor, like: Tensor | None = None) -> Tensor:
    like = column if like is None else like
    return ((column - like.mean()) / like.std().clamp(min=1e-100)).expand_as(like)
