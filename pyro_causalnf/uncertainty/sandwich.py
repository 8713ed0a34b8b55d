"""A posterior for the weights of any differentiable mechanism, from its rows' scores."""

from collections.abc import Callable
from itertools import islice

import torch
from torch import Tensor

from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.sampling import spread_rows
from pyro_causalnf.seeding import normal
from pyro_causalnf.uncertainty.laplace import MAX_DIRECTIONS, Laplace, Steps, weights_of
from pyro_causalnf.uncertainty.scores import scores

__all__ = ["keep_posterior", "sandwich_steps"]

# Rows by weights. The usual rows give a standard error to a few percent; few weights afford more, and very many fewer.
_USUAL_ROWS, _MOST_ROWS, _CHEAP_CELLS, _MOST_CELLS = 2048, 8192, 2**20, 2**26
# A vague prior is this many times wider than a weight is large or uncertain.
_VAGUE = 30.0
# A tensor this small holds coefficients in the data's units, not a layer.
_FEW_WEIGHTS = 4
# A layer's weights could well be this large. Wider priors gained no coverage, and a third of it lost much.
_LAYER_PRIOR = 1.0
# For draws, a layer's prior is narrowed to these multiples of its weights' root mean square in turn.
_NARROWER = [2.0**-power for power in range(1, 10)]
_TEST_DRAWS = 6


def keep_posterior(mechanism: Mechanism, rows: Rows, total: float) -> None:
    """Store `sandwich_steps` in a mechanism that was just fitted."""
    for steps in sandwich_steps(mechanism, rows, total):
        mechanism.posterior_root, mechanism.posterior_is_local = steps.directions.T.contiguous(), steps.is_local


@torch.no_grad()
def sandwich_steps(mechanism: Mechanism, rows: Rows, total: float, for_draws: bool = False) -> list[Steps]:
    """Estimate the weights' covariance as if they had been fitted to `total` rows like these.

    It is the sandwich of Huber (1967) and White (1982), so it holds where the mechanism's noise is wrong. A network's
    likelihood is far from quadratic, so it gets the local posterior of its linearisation (Immer, Korzepa and Bauer,
    2021), with the step that early stopping held back as one more error. `for_draws` instead narrows its prior until
    the likelihood is quadratic.
    """
    weights = weights_of(mechanism)
    if not (count := sum(weight.numel() for weight in weights)) or not len(rows):
        return []
    affordable = min(max(_CHEAP_CELLS // count, _USUAL_ROWS), _MOST_ROWS, _MOST_CELLS // count + 1)
    rows = rows[spread_rows(len(rows), affordable)]
    counts = rows.counts * (total / rows.total)
    simulated = mechanism(rows.parents).expand((len(rows),)).sample()
    observed = expected = scores(mechanism, rows.parents, rows.value) * counts.sqrt()[:, None]
    # A built-in mechanism learns the shape of its noise too, so its own draws would give the same scores.
    if not mechanism.support_is_inferred:
        expected = scores(mechanism, rows.parents, simulated) * counts.sqrt()[:, None]

    def log_likelihood() -> Tensor:
        return counts @ mechanism(rows.parents).log_prob(simulated).double()

    def under(prior: Tensor) -> Steps:
        return Steps(weights, solve(_gradient_noise(observed, prior), prior))

    def is_quadratic(steps: Steps) -> bool:
        predicted = (steps.directions @ expected.T).square().sum() / 2
        return bool(_mean_loss(Laplace([steps]), log_likelihood, peak) < 2 * predicted + 5)

    peak, solve = log_likelihood(), _solver(expected)
    sizes = torch.cat([w.double().square().mean().sqrt().clamp(min=1e-6).expand(w.numel()) for w in weights])
    in_layer = torch.cat([sizes.new_full((w.numel(),), w.numel() > _FEW_WEIGHTS, dtype=torch.bool) for w in weights])
    vague = _VAGUE * sizes.maximum(expected.square().sum(0).rsqrt().nan_to_num(posinf=0))
    if is_quadratic(steps := under(vague)):
        return [steps]
    if for_draws:
        narrowed = (under(share * torch.where(in_layer, sizes, vague)) for share in _NARROWER)
        return list(islice(filter(is_quadratic, narrowed), 1))
    prior = torch.where(in_layer, sizes.clamp(min=_LAYER_PRIOR), vague.minimum(_VAGUE * sizes.clamp(min=_LAYER_PRIOR)))
    # On a part of the rows the gradient is mostly their own noise, which must not grow with the rest.
    held_back = solve((counts.sqrt() @ observed)[None] * (rows.total / total) ** 0.5, prior)
    return [Steps(weights, torch.cat([under(prior).directions, held_back]), is_local=True)]


def _gradient_noise(observed: Tensor, prior: Tensor) -> Tensor:
    """Return directions whose products add up to the covariance of the objective's gradient, or do so on average."""
    if len(prior) < MAX_DIRECTIONS:
        return torch.linalg.qr(torch.cat([observed, prior.reciprocal().diag()]), mode="r").R
    from_rows, from_prior = (normal([MAX_DIRECTIONS - 1, size], prior) for size in observed.shape)
    return (from_rows @ observed + from_prior / prior) / len(from_rows) ** 0.5


def _solver(expected: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function that divides directions by the information plus the prior's precision."""
    information = expected.T @ expected if expected.shape[1] <= len(expected) else None

    def solve(directions: Tensor, prior: Tensor) -> Tensor:
        if information is not None:
            return prior * _ridge_solve(information * prior * prior[:, None], directions * prior)
        # With more weights than rows, Woodbury's identity needs only a matrix of the rows.
        scaled, right = expected * prior, directions * prior
        return prior * (right - _ridge_solve(scaled @ scaled.T, right @ scaled.T) @ scaled)

    return solve


def _ridge_solve(gram: Tensor, right: Tensor) -> Tensor:
    root = torch.linalg.cholesky(gram + (1 + 1e-12 * gram.diagonal()).diag())
    return torch.cholesky_solve(right.T, root).T


def _mean_loss(posterior: Laplace, log_likelihood: Callable[[], Tensor], peak: Tensor) -> Tensor:
    losses = []
    for _ in range(_TEST_DRAWS):
        try:
            with posterior.drawn():
                losses.append(peak - log_likelihood())
        except ValueError:  # The weights went so far that the distribution refuses its arguments.
            return peak + torch.inf
    return torch.stack(losses).mean()
