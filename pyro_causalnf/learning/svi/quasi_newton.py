"""A Pyro optimizer for full batches that needs no learning rate, so that weights may have any units."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from pyro.infer import Trace_ELBO
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_causalnf.learning.learner import Reduce
from pyro_causalnf.learning.svi.loop import Loss, no_guide, with_weights
from pyro_causalnf.seeding import normal

__all__ = ["FEW_WEIGHTS", "QuasiNewton"]

FEW_WEIGHTS = 48
"""Up to this many weights the whole Hessian is computed, at one backward pass for each."""

_MEMORY = 40
_HALVINGS = 40
_PROBES = 3
_SCALING_ROUNDS = 5


class QuasiNewton(PyroOptim):
    """L-BFGS with a line search (Nocedal and Wright, 2006, ch. 7), on the sum of a loss over batches.

    Its first guess at the curvature, renewed now and then, is the Hessian with its eigenvalues made positive or, for
    many weights, a diagonal that equilibrates the Hessian. Give SVI `loss_and_grads` as its loss, and step on `steps`.

    Args:
        model: A Pyro model with no latent site, called as `model(*batch)`.
        weights: The leaf tensors to train, by name.
        batches: Gives all batches afresh on every call.
        tolerance: It has converged when a fresh curvature leads to no larger gain than this.
        loss: The default is `Trace_ELBO`.
        reduce: Sums a tensor over the processes that each hold some of the batches.
        scales: Each weight's rough standard error. If given, no Hessian is computed.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        weights: Mapping[str, Tensor],
        batches: Callable[[], Iterable[Sequence[Any]]],
        tolerance: float,
        loss: Loss | None = None,
        reduce: Reduce | None = None,
        scales: Tensor | None = None,
    ) -> None:
        super().__init__(torch.optim.LBFGS, {})
        loss = loss or Trace_ELBO()
        self._loss: Any = getattr(loss, "differentiable_loss", loss)
        self.model, self._weights = with_weights(model, weights), list(weights.values())
        self._batches, self._tolerance, self._reduce = batches, tolerance, reduce or (lambda total: total)
        self._given, self._scales = scales, torch.ones_like(self.point)
        self.has_converged = self.is_blocked = False
        self._memory: deque[tuple[Tensor, Tensor]] = deque(maxlen=_MEMORY)
        self._last: tuple[Tensor, Tensor] | None = None
        self._age = self._stalls = 0

    @property
    def point(self) -> Tensor:
        """All weights as one float64 vector."""
        return _flat(self._weights).detach()

    @point.setter
    def point(self, point: Tensor) -> None:
        for weight, part in zip(self._weights, point.split([w.numel() for w in self._weights]), strict=True):
            weight.detach().copy_(part.view_as(weight))

    def steps(self, most: int) -> Iterator[tuple[()]]:
        """Yield SVI's (empty) arguments until convergence."""
        for _ in range(most):
            if not self.has_converged:
                yield ()

    def loss_and_grads(self, *_: Any) -> float:
        """Compute the loss and its gradient at the present weights, for the next step."""
        total = self._scales.new_zeros(len(self._scales) + 1)
        for loss in self._losses():
            total += _flat([loss.detach(), *torch.autograd.grad(loss, self._weights, materialize_grads=True)])
        total = self._reduce(total)
        self._value, self._gradient = float(total[0]), total[1:].nan_to_num(0.0, 0.0, 0.0)
        return self._value

    @torch.no_grad()
    def loss_at(self, point: Tensor) -> float:
        """Move to a point and return its loss, which is infinite if the weights are not valid there."""
        self.point = point
        try:
            total = sum(self._losses(), point.new_zeros(()))
        except ValueError:
            total = point.new_tensor(math.inf)
        value = float(self._reduce(total))
        return value if math.isfinite(value) else math.inf

    def __call__(self, *_: Any, **__: Any) -> None:
        point, gradient = self.point, self._gradient
        if self._last is None:
            self._memory.clear()
            self._root, self._age = self._inverse_root(), 0
        elif (move := point - self._last[0]) @ (change := gradient - self._last[1]) > 0:
            self._memory.append((move, change))
        gain = self._search(point, -self._direction(gradient))
        self._age += 1
        self._stalls = self._stalls + 1 if gain <= self._tolerance else 0
        is_exact = self._root.dim() == 2
        # A diagonal knows nothing of correlated weights, so its memory gets a few steps to find them.
        is_stalled = self._stalls >= (1 if is_exact or not gain else 4)
        self.has_converged = is_stalled and (self._given is not None or self._stalls >= self._age)
        is_stale = self._given is None and self._age >= (max(len(point) // 2, 4) if is_exact else 5 * _MEMORY)
        self._last = None if is_stalled or is_stale else (point, gradient)
        self._stalls *= not is_stalled

    def _losses(self) -> Iterator[Tensor]:
        for batch in self._batches():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Encountered")  # Pyro's word on a NaN, which a trial may well give
                loss = self._loss(self.model, no_guide, *batch)
            if not isinstance(loss, Tensor):
                raise TypeError(f"The loss must give a tensor, as Trace_ELBO().differentiable_loss does, not {loss!r}.")
            yield loss

    def _direction(self, gradient: Tensor) -> Tensor:
        """Multiply by the inverse curvature, with the two-loop recursion."""
        shares = []
        for move, change in reversed(self._memory):
            shares.append(move @ gradient / (move @ change))
            gradient = gradient - shares[-1] * change
        if self._root.dim() == 2:
            direction = self._root @ (self._root.T @ gradient)
        else:
            direction = self._root.square() * gradient
            if self._memory:
                move, change = self._memory[-1]
                direction *= move @ change / (self._root * change).square().sum()
        for move, change in self._memory:
            direction = direction + (shares.pop() - change @ direction / (move @ change)) * move
        return direction

    def _search(self, point: Tensor, direction: Tensor) -> float:
        """Move along a direction by backtracking, or by doubling while the loss falls fast. Return the gain."""
        slope, length = -float(self._gradient @ direction), 1.0
        gain, self.is_blocked = 0.0, False
        for _ in range(_HALVINGS):
            if not length * slope > 1e-3 * self._tolerance:
                break
            reached = self._value - self.loss_at(point + length * direction)
            self.is_blocked = reached == -math.inf
            if reached > 1e-4 * length * slope:
                gain = reached
                break
            length /= 4
        if not gain:
            length = 0.0
        while gain > 0.6 * length * slope and length >= 1:
            if not (reached := self._value - self.loss_at(point + 2 * length * direction)) > gain:
                break
            gain, length = reached, 2 * length
        self.point = point + length * direction if length else point
        return gain

    def _inverse_root(self) -> Tensor:
        """Return R, a matrix or its diagonal, such that R R' stands for the inverse Hessian."""
        if self._given is not None:
            return self._given
        if len(self._scales) <= FEW_WEIGHTS:
            hessian = self._hessian_times(torch.eye(len(self._scales)).to(self._scales))
            # Scaling first keeps the digits of weights whose units differ by many orders.
            size = hessian.diagonal().abs()
            scales = torch.where(size > 0, size.rsqrt(), self.point.abs().clamp(min=1))
            values, vectors = torch.linalg.eigh(scales[:, None] * hessian * scales)
            return scales[:, None] * vectors * values.abs().clamp(min=1e-13).rsqrt()
        for _ in range(_SCALING_ROUNDS):
            # Ruiz's equilibration, with each row's norm estimated from random products.
            probes = normal((_PROBES, len(self._scales)), self._scales)
            norms = (self._scales * self._hessian_times(probes * self._scales)).square().mean(0).sqrt()
            self._scales = self._scales / _typical_per_tensor(norms, self._weights).sqrt()
        return self._scales

    def _hessian_times(self, vectors: Tensor) -> Tensor:
        total = torch.zeros_like(vectors)
        for loss in self._losses():
            gradient = _flat(torch.autograd.grad(loss, self._weights, create_graph=True, materialize_grads=True))
            for row, vector in zip(total, vectors, strict=True) if gradient.requires_grad else ():
                row += _flat(
                    torch.autograd.grad(gradient, self._weights, vector, retain_graph=True, materialize_grads=True)
                )
        return self._reduce(total).nan_to_num(0.0, 0.0, 0.0)


def _typical_per_tensor(norms: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Raise each norm to the median of its tensor, since a weight that hardly matters would take huge steps."""
    parts = norms.split([weight.numel() for weight in weights])
    raised = torch.cat([part.clamp(min=part.median()) for part in parts])
    return torch.where(raised > 0, raised, 1.0)


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1).double() for tensor in tensors])
