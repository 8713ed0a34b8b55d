"""A Pyro optimizer for full batches that needs no learning rate, so that weights may have any units."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import PyroOptim
from torch import Tensor
from tqdm.auto import tqdm

from pyro_causalnf.learning.learner import Reduce
from pyro_causalnf.learning.svi.loop import Loss, no_guide, private_store, with_weights

__all__ = ["Preconditioner", "QuasiNewton", "flat"]

Preconditioner = Callable[[], Tensor | Callable[[Tensor], Tensor]]
"""Guesses the inverse Hessian at the present weights: as a root R of it, R R', or as the function that applies it."""

_MEMORY = 40
_BACKTRACKS = 40


class QuasiNewton(PyroOptim):
    """L-BFGS with a line search (Nocedal and Wright, 2006, ch. 7), on the sum of a loss over batches.

    Call `run`, or give SVI `loss_and_grads` as its loss and step on `steps`.

    Args:
        model: A Pyro model with no latent site, called as `model(*batch)`.
        weights: The leaf tensors to train, by name.
        batches: Gives all batches afresh on every call.
        preconditioners: They take turns, whenever progress stalls. It has converged once none leads to a gain.
        tolerance: The least gain that counts.
        renew_every: The most steps that a preconditioner serves for.
        loss: The default is `Trace_ELBO`.
        reduce: Sums a tensor over the processes that each hold some of the batches.

    Attributes:
        is_blocked: Whether the last step was cut short by weights that the model refuses.
        has_bad_gradient: Whether the last loss or gradient was not finite.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        weights: Mapping[str, Tensor],
        batches: Callable[[], Iterable[Sequence[Any]]],
        preconditioners: Sequence[Preconditioner],
        tolerance: float,
        renew_every: int,
        loss: Loss | None = None,
        reduce: Reduce | None = None,
    ) -> None:
        super().__init__(torch.optim.LBFGS, {})
        self._svi = SVI(with_weights(model, weights), no_guide, self, loss or Trace_ELBO())
        self._weights, self._batches, self._reduce = list(weights.values()), batches, reduce or (lambda total: total)
        self._preconditioners, self._tolerance, self._renew_every = deque(preconditioners), tolerance, renew_every
        self.is_blocked = self.has_bad_gradient = False
        self._memory: deque[tuple[Tensor, Tensor]] = deque(maxlen=_MEMORY)
        self._last: tuple[Tensor, Tensor] | None = None
        self._gains: list[float] = []
        self._fruitless = 0

    @property
    def has_converged(self) -> bool:
        return self._fruitless >= len(self._preconditioners)

    @property
    def point(self) -> Tensor:
        """All weights as one float64 vector."""
        return flat(self._weights).detach()

    @point.setter
    def point(self, point: Tensor) -> None:
        for weight, part in zip(self._weights, point.split([w.numel() for w in self._weights]), strict=True):
            weight.detach().copy_(part.view_as(weight))

    def run(self, most_steps: int, progress: str | None = None) -> None:
        """Step SVI until convergence, or until the steps are spent."""
        svi = SVI(self._svi.model, no_guide, self, self.loss_and_grads)
        with private_store(self._weights):
            for _ in tqdm(self.steps(most_steps), desc=progress, disable=progress is None, leave=False):
                svi.step()

    def steps(self, most: int) -> Iterator[tuple[()]]:
        """Yield SVI's (empty) arguments until convergence."""
        return (() for _ in range(most) if not self.has_converged)

    def loss_and_grads(self, *_: Any) -> float:
        """Compute the loss and its gradient at the present weights, for the next step."""
        value = self._sum(self._svi.loss_and_grads)
        gradient = flat(torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self._weights)
        total = self._reduce(torch.cat([gradient.new_tensor([value]), gradient]))
        self._value, self._gradient = float(total[0]), total[1:].nan_to_num(0.0, 0.0, 0.0)
        self.has_bad_gradient = not total.isfinite().all()
        return self._value

    def loss_at(self, point: Tensor) -> float:
        """Move to a point and return its loss, which is infinite if the model refuses those weights."""
        self.point = point
        try:
            with torch.no_grad():
                value = self._sum(self._svi.loss)
        except ValueError:
            value = math.inf
        value = float(self._reduce(point.new_tensor(value)))
        return value if math.isfinite(value) else math.inf

    def __call__(self, *_: Any, **__: Any) -> None:
        point, gradient, root = self.point, self._gradient, None
        if self._last is None:
            guess = self._preconditioners[0]()
            root = guess if isinstance(guess, Tensor) else None
            self._inverse = (lambda vector: guess @ (guess.T @ vector)) if isinstance(guess, Tensor) else guess
            self._preconditioners.rotate(-1)
            self._memory.clear()
            self._gains.clear()
        elif (move := point - self._last[0]) @ (change := gradient - self._last[1]) > 0:
            self._memory.append((move, change))
        gain = self._search(point, -self._direction(gradient))
        if gain <= self._tolerance and root is not None:
            gain = self._leave_saddle(self.point, root[:, 0])
        self._gains.append(gain)
        # A guess that is not a whole matrix knows little of correlated weights, so the memory gets time to find them.
        wait = 1 if root is not None or not gain else 3
        is_stalled = len(self._gains) >= wait and max(self._gains[-wait:]) <= self._tolerance
        if max(self._gains) > self._tolerance:
            self._fruitless = 0
        elif is_stalled:
            self._fruitless += 1
        self._last = None if is_stalled or len(self._gains) >= self._renew_every else (point, gradient)

    def _sum(self, loss: Callable[..., Any]) -> float:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Encountered")  # Pyro's word on a NaN, which a trial may well give
            terms = (loss(self._svi.model, no_guide, *batch) for batch in self._batches())
            return sum(term.item() if isinstance(term, Tensor) else term for term in terms)

    def _direction(self, gradient: Tensor) -> Tensor:
        """Multiply by the inverse Hessian, with the two-loop recursion."""
        shares = []
        for move, change in reversed(self._memory):
            shares.append(move @ gradient / (move @ change))
            gradient = gradient - shares[-1] * change
        direction = self._inverse(gradient)
        if self._memory:
            move, change = self._memory[-1]
            direction *= move @ change / (change @ self._inverse(change))
        for move, change in self._memory:
            direction = direction + (shares.pop() - change @ direction / (move @ change)) * move
        return direction

    def _search(self, point: Tensor, direction: Tensor) -> float:
        """Move along a direction by backtracking, or by doubling while the loss falls fast. Return the gain."""
        slope, length = -float(self._gradient @ direction), 1.0
        gain, self.is_blocked = 0.0, False
        for _ in range(_BACKTRACKS):
            if not length * slope > 1e-3 * self._tolerance:
                break
            if (reached := self._value - self.loss_at(point + length * direction)) > 1e-4 * length * slope:
                gain = reached
                break
            self.is_blocked, length = reached == -math.inf, length / 4
        while gain > 0.6 * length * slope > 0 and length >= 1:
            if not (reached := self._value - self.loss_at(point + 2 * length * direction)) > gain:
                break
            gain, length = reached, 2 * length
        self.point = point + length * direction if gain else point
        return gain

    def _leave_saddle(self, point: Tensor, direction: Tensor) -> float:
        """Try the direction of least curvature. The gradient is zero when two weights that multiply start at 0."""
        trials = [(self.loss_at(point + length * direction), length) for length in (0.1, -0.1)]
        loss, length = min(trials)
        is_gain = self._value - loss > self._tolerance
        self.point = point + length * direction if is_gain else point
        return self._value - loss if is_gain else 0.0


def flat(tensors: Iterable[Tensor]) -> Tensor:
    """Join tensors into one float64 vector."""
    return torch.cat([tensor.reshape(-1).double() for tensor in tensors])
