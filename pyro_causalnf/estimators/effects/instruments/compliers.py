"""The effect of a binary treatment on the rows whose treatment follows the instrument (Imbens and Angrist, 1994)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_causalnf.estimators.effects.instruments.design import (
    Design,
    require_baseline_groups,
    response_domain,
)
from pyro_causalnf.estimators.effects.instruments.first_stage import FirstStage
from pyro_causalnf.estimators.effects.outcome import Outcome
from pyro_causalnf.estimators.effects.population import Population
from pyro_causalnf.estimators.effects.route import Scenario
from pyro_causalnf.mechanisms import Domain

__all__ = ["arm_weights", "complier_means"]

# No row stands for more than a hundred: a learnt propensity is least sure where it is smallest.
_LEAST_PROPENSITY = 0.01


def arm_weights(design: Design, rows: Population, codes: Tensor) -> Tensor:
    """Return inverse propensity weights for each level of a coded instrument: (levels, rows), each of mean 1."""
    levels = tuple(map(float, range(int(codes.max()) + 1)))
    weights = (codes == codes.new_tensor(levels)[:, None]).to(rows.weight)
    if design.tied:
        domain = Domain("ordinal" if len(levels) == 2 else "categorical", levels=levels)
        assignment = design.regress(rows, codes.double(), domain, design.tied)(rows.data.values)
        weights /= assignment.log_prob(codes.double()).exp().clamp(min=_LEAST_PROPENSITY)
    return weights / (weights @ rows.weight / rows.weight.sum())[:, None]


def complier_means(
    design: Design, rows: Population, scenarios: Sequence[Scenario], measure: Outcome
) -> tuple[Tensor, Tensor]:
    """Estimate the compliers' mean outcome in each scenario, in the form that `control_function` returns.

    Each is the instrument's effect on the outcome at one treatment, over its effect on taking that treatment (Abadie,
    2003). For a binary instrument both effects are doubly robust (Tan, 2006). For any other they are covariances with
    the first stage, which weight the compliers of each step of the instrument.
    """
    values, weight, inflation = rows.data.values, rows.weight, 1.0
    outcome, dose = measure(values[design.outcome])[0], values[design.treatment]
    levels, codes = values[design.instrument].unique(return_inverse=True)
    if len(levels) == 2:
        arms = arm_weights(design, rows, codes)
        contrast, worlds = arms[1] - arms[0], [{**values, design.instrument: z.expand_as(dose)} for z in levels]
        parents = (design.instrument, *design.covariates)
    else:
        first = FirstStage.fit(design, rows)
        contrast, inflation, worlds, parents = first.shift, first.inflation, [dict(values)], design.covariates
    require_baseline_groups(design, rows, contrast)
    domain = design.model.mechanism(design.treatment).domain
    low, high = domain.levels
    fits = (
        design.regress(rows, outcome, response_domain(design, measure), parents),
        design.regress(rows, dose, domain, parents),
    )
    mean, chance = (torch.stack([fit(world).mean.expand_as(dose) for world in worlds]) for fit in fits)
    chance, took = (chance - low) / (high - low), (dose == high).to(dose)

    def score(observed: Tensor, predicted: Tensor) -> Tensor:
        """Return each row's part in the instrument's effect on a column."""
        own = predicted[0] if len(worlds) == 1 else torch.where(codes == 1, predicted[1], predicted[0])
        return predicted[-1] - predicted[0] + contrast * (observed - own)

    # Centred, so that the answer does not depend on the outcome's origin.
    origin = weight @ outcome / weight.sum()
    outcome, mean = outcome - origin, mean - origin
    uptake, treated = score(took, chance), score(outcome * took, mean * chance)
    by_level = {high: treated, low: treated - score(outcome, mean)}
    scores = torch.stack([by_level[float(do[design.treatment])] for do in scenarios])  # type: ignore[arg-type]
    shares = rows.members() * weight
    if not (total := shares @ uptake).all():
        raise ValueError(f"{design.instrument!r} moves no row's {design.treatment!r}, so there are no compliers.")
    means = scores @ shares.T / total
    terms = torch.cat([scores[:, None] - means[..., None] * uptake, (uptake - (total / shares.sum(1))[:, None])[None]])
    influence = terms * shares / total[:, None] / rows.copies.sqrt()
    root = torch.linalg.qr(influence.flatten(0, 1).T, mode="r").R * inflation
    return torch.cat([means + origin, torch.ones_like(means[:1])]), root.unflatten(1, terms.shape[:2])
