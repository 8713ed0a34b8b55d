"""Guesses at the curvature of a log-likelihood, which make its optimizer blind to the units of the weights."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from pyro_causalnf.learning.svi.likelihood import Likelihood
from pyro_causalnf.learning.svi.quasi_newton import flat
from pyro_causalnf.seeding import normal

__all__ = ["Curvature"]

_PROBES, _SCALING_ROUNDS = 3, 5
# In a matrix with a unit diagonal, a smaller eigenvalue is rounding.
_LEAST_EIGENVALUE = 1e-13


class Curvature:
    """That of a likelihood's mean log-density. `hessian`, `information` and `diagonal` are `Preconditioner`s."""

    def __init__(self, likelihood: Likelihood, weights: Sequence[Tensor]) -> None:
        self.likelihood, self.weights, self.count = likelihood, weights, likelihood.count() or 1
        self.scales = torch.ones_like(flat(weights).detach())
        self._grad = partial(torch.autograd.grad, inputs=weights, retain_graph=True, materialize_grads=True)

    def hessian(self) -> Tensor:
        """Return the inverse root of the Hessian, its eigenvalues made positive (Dauphin et al., 2014)."""
        return self._inverse_root(self._hessian_times(self.scales.new_ones(len(self.scales)).diag()))

    def information(self) -> Tensor:
        """Return that of the scores' outer product, from random sums. It sees kinks, which the Hessian misses."""
        sums = self.scales.new_zeros(2 * len(self.scales) + 8, len(self.scales))
        for log_density, rows in self.likelihood.log_densities():
            for total in sums:
                total += flat(self._grad(log_density @ (normal([len(rows)], log_density) * rows.counts.sqrt())))
        sums = self.likelihood.sum(sums).nan_to_num(0.0, 0.0, 0.0)
        return self._inverse_root(sums.T @ sums / (len(sums) * self.count))

    def standard_errors(self) -> Tensor:
        """Return each weight's, roughly."""
        return self.information().norm(dim=1) / self.count**0.5

    def diagonal(self) -> Callable[[Tensor], Tensor]:
        """Return a scaling that equilibrates the Hessian (Ruiz, 2001), with its rows' norms from random products."""
        for _ in range(_SCALING_ROUNDS):
            probes = normal((_PROBES, len(self.scales)), self.scales) * self.scales
            norms = (self.scales * self._hessian_times(probes)).square().mean(0).sqrt()
            # A weight that hardly matters would take huge steps, so it is scaled like the others in its tensor.
            parts = norms.split([weight.numel() for weight in self.weights])
            norms = torch.cat([part.clamp(min=part.median()) for part in parts])
            self.scales = self.scales / torch.where(norms > 0, norms, 1.0).sqrt()
        return self.scales.square().mul

    def _hessian_times(self, vectors: Tensor) -> Tensor:
        products = torch.zeros_like(vectors)
        for log_density, rows in self.likelihood.log_densities():
            gradient = flat(self._grad(-log_density @ rows.counts, create_graph=True))
            for product, vector in zip(products, vectors, strict=True) if gradient.requires_grad else ():
                product += flat(self._grad(gradient @ vector))
        return self.likelihood.sum(products).nan_to_num(0.0, 0.0, 0.0) / self.count

    def _inverse_root(self, matrix: Tensor) -> Tensor:
        # Scaling first keeps the digits of weights whose units differ by many orders.
        size = matrix.diagonal().abs()
        scales = torch.where(size > 0, size.rsqrt(), flat(self.weights).detach().abs().clamp(min=1))
        values, vectors = torch.linalg.eigh(scales[:, None] * matrix * scales)
        return scales[:, None] * vectors * values.abs().clamp(min=_LEAST_EIGENVALUE).rsqrt()
