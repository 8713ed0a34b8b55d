"""Training ever wider networks, for as long as each is worth its weights."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyro_causalnf.learning.search.regression.mallows import RAMP_MARGIN, fall_in_cp, mallows_average
from pyro_causalnf.learning.search.regression.network import Network, TrainingSet
from pyro_causalnf.learning.search.regression.problem import Fit, Problem, average

__all__ = ["fit_networks"]

# Networks find patterns in pure noise, so the first must lower Cp by a margin, under a higher penalty.
_FIRST_NETWORK_PENALTY, _FIRST_NETWORK_MARGIN = 4.5, 8
_LEAST_GAIN_PER_DOF = 0.1  # a further network must cut the estimation error, about 1 per weight, by a tenth
_LEAST_SHARE_OF_LAG = 0.1  # and make up this share of what the ramps are ahead
_RETRIES, _MAX_INPUTS_FOR_RETRIES = 2, 8  # small networks are cheap, and often end in a poor optimum
_WIDTHS = (4, 8, 8, 16, 16, 32)  # a repeated width is a second random start
_STEPS_ON_SUBSAMPLE, _STEPS_ON_ALL_ROWS, _MAX_FURTHER_ROUNDS = 40, 12, 8
_MAX_WEIGHTS = 420  # a step's time grows with the square of the weights


def fit_networks(
    problem: Problem, base: Fit, rivals: list[Fit], sharp: list[Fit], trained: list[Network], generator: torch.Generator
) -> list[Fit]:
    """Train ever wider networks on the residual of `base`, while they improve the average with `rivals`.

    `trained` holds those of earlier problems, which train on. They must also gain on any `sharp` fit
    quickly enough to catch up with it.
    """
    residual = problem.target - base.prediction
    unit = (problem.squared_error(base.prediction) / float(problem.weight.sum())) ** 0.5 + 1e-12
    weight = problem.weight * unit**2 if problem.known_variance else problem.weight
    subsample, all_rows = TrainingSet.pair(replace(problem, target=residual / unit, weight=weight), generator)
    directions = _starting_directions(problem, base)
    fits: list[Fit] = []
    before = mallows_average(problem, rivals)

    def with_base(network: Network) -> Fit:
        fit = average([(1.0, base), (unit, network.as_fit(problem.inputs))])
        return replace(fit, dof=base.dof + network.dof - min(network.linear_dof, base.dof))

    def lag(fit: Fit) -> float:
        """Return by how much the sharp fit would lower Cp."""
        return fall_in_cp(problem, fit, mallows_average(problem, [fit, *sharp]))

    def least_gain(fit: Fit) -> float:
        return max(_LEAST_GAIN_PER_DOF * fit.dof + 1, _LEAST_SHARE_OF_LAG * lag(fit))

    retries = _RETRIES if len(problem.inputs) <= _MAX_INPUTS_FOR_RETRIES else 0
    for position, width in enumerate(_WIDTHS):
        if position == len(trained):
            width = min(width, max(_MAX_WEIGHTS // (len(problem.inputs) + 2), 3))
            trained.append(Network(problem.inputs, width, directions, generator))
            trained[-1].train(subsample, _STEPS_ON_SUBSAMPLE if position else _STEPS_ON_SUBSAMPLE // 2)
        network = trained[position]
        network.train(all_rows, _STEPS_ON_ALL_ROWS)
        fit = with_base(network)
        needs_proof = not position and (len(base.terms) > 1 or len(rivals) == 1)
        if needs_proof and fall_in_cp(problem, base, fit, _FIRST_NETWORK_PENALTY) < _FIRST_NETWORK_MARGIN:
            break
        fits.append(fit)
        after = mallows_average(problem, rivals + fits)
        if position and fall_in_cp(problem, before, after) < least_gain(after):
            # Where ramps still find something, the networks may only have been unlucky in their starts.
            if not retries or lag(after) < RAMP_MARGIN:
                break
            retries -= 1
        before = after
    if fits:
        # Training was cut short, so the best network goes on for as long as it gains much.
        best = max(range(len(fits)), key=lambda at: fall_in_cp(problem, base, fits[at]))
        for _ in range(_MAX_FURTHER_ROUNDS):
            if trained[best].last_gain < least_gain(fits[best]):
                break
            trained[best].train(all_rows, _STEPS_ON_ALL_ROWS)
            fits[best] = with_base(trained[best])
    return fits


def _starting_directions(problem: Problem, base: Fit) -> Tensor:
    """Return the direction of the fit's slopes, and two principal Hessian directions of its residual (Li, 1992)."""
    inputs = problem.inputs
    bends, axes = torch.linalg.eigh((inputs * (problem.weight * (problem.target - base.prediction))) @ inputs.T)
    slopes = base.terms[0].weight[1:]
    return torch.cat([normalize(slopes, dim=0)[None], axes.T[bends.abs().argsort(descending=True)[:2]]])
