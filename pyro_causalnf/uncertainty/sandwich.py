"""A posterior for the weights of any differentiable mechanism, from its rows' scores."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.sampling import spread_rows
from pyro_causalnf.uncertainty.laplace import (
    Laplace,
    Steps,
    steps_of,
    thinned,
    weights_of,
)

__all__ = ["keep_posterior", "sandwich_steps"]

# So many rows give a standard error to a few percent. A batched backward pass costs the square of its rows.
_ROWS, _ROWS_PER_PASS = 2048, 64
# A tensor this small holds coefficients in the data's units, and gets a prior this much wider than they are large.
_FEW_WEIGHTS, _VAGUE = 4, 10.0
# The prior's precision is tried at these multiples of the weights' inverse mean square.
_STRENGTHS = [4.0**power for power in range(10)]


def keep_posterior(mechanism: Mechanism, rows: Rows, total: float) -> None:
    """Store `sandwich_steps` in a mechanism that was just fitted."""
    if steps := sandwich_steps(mechanism, rows, total):
        mechanism.posterior_root = torch.cat(list(steps.values()), 1).T.contiguous()


def sandwich_steps(mechanism: Mechanism, rows: Rows, total: float) -> Steps:
    """Estimate the weights' covariance as if they had been fitted to `total` rows like these.

    It is the sandwich of Huber (1967) and White (1982), so it holds where the mechanism's noise is wrong. The data
    leave many of a network's weights open. Those get the weakest Gaussian prior under which the log-likelihood of
    drawn weights is still about quadratic.
    """
    if not (weights := weights_of(mechanism)) or not len(rows):
        return {}
    rows = rows[spread_rows(len(rows), _ROWS // 2 if len(rows) <= _ROWS else _ROWS)]
    counts = rows.counts * (total / rows.total)
    with torch.no_grad():
        simulated = mechanism(rows.parents).expand((len(rows),)).sample()
    expected, observed = (_scores(mechanism, weights, rows, value) for value in (simulated, rows.value))
    information, variability = ((scores.T * counts) @ scores for scores in (expected, observed))
    sizes = _plausible_sizes(weights, information.diagonal())

    @torch.no_grad()
    def log_likelihood() -> Tensor:
        return counts @ mechanism(rows.parents).log_prob(simulated).double()

    peak = log_likelihood()
    for strength in _STRENGTHS:
        prior = (strength / sizes.square()).diag()
        bread, meat = (_cholesky(matrix + prior) for matrix in (information, variability))
        directions = torch.cholesky_solve(meat, bread).T
        predicted = ((directions @ information) * directions).sum() / 2
        if _mean_loss(Laplace([steps_of(weights, directions)], thin=False), log_likelihood, peak) < 2 * predicted + 5:
            break
    return steps_of(weights, thinned(directions))


def _scores(mechanism: Mechanism, weights: Sequence[Tensor], rows: Rows, value: Tensor) -> Tensor:
    """Return each row's gradient of its log-density, as a (rows, weights) matrix."""
    flags, blocks = [weight.requires_grad for weight in weights], []
    try:
        with torch.inference_mode(False), torch.enable_grad():
            mechanism.requires_grad_()
            for start in range(0, len(rows), _ROWS_PER_PASS):
                part = slice(start, start + _ROWS_PER_PASS)
                log_density = mechanism({name: x[part].clone() for name, x in rows.parents.items()}).log_prob(
                    value[part].clone()
                )
                unit = torch.eye(len(log_density)).to(log_density)
                found = (
                    torch.autograd.grad(log_density, weights, unit, allow_unused=True, is_grads_batched=True)
                    if log_density.requires_grad
                    else [None] * len(weights)
                )
                columns = (
                    unit.new_zeros(len(unit), w.numel()) if g is None else g.reshape(len(unit), -1)
                    for w, g in zip(weights, found, strict=True)
                )
                blocks.append(torch.cat([column.double() for column in columns], 1))
    finally:
        for weight, flag in zip(weights, flags, strict=True):
            weight.requires_grad_(flag)
    return torch.cat(blocks).nan_to_num(0, 0, 0)


def _plausible_sizes(weights: Sequence[Tensor], information: Tensor) -> Tensor:
    sizes = []
    for weight, own in zip(weights, information.split([weight.numel() for weight in weights]), strict=True):
        size = weight.detach().double().square().mean().sqrt().clamp(min=1e-6).expand_as(own)
        sizes.append(
            size if len(own) > _FEW_WEIGHTS else _VAGUE * size.maximum(_VAGUE * own.rsqrt().nan_to_num(posinf=0))
        )
    return torch.cat(sizes)


def _cholesky(matrix: Tensor) -> Tensor:
    return torch.linalg.cholesky(matrix + 1e-10 * matrix.diagonal().diag())


def _mean_loss(posterior: Laplace, log_likelihood: Callable[[], Tensor], peak: Tensor, draws: int = 8) -> Tensor:
    losses = []
    for _ in range(draws):
        with posterior.drawn():
            losses.append(peak - log_likelihood())
    return torch.stack(losses).mean()
