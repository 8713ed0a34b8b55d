"""The one training loop: Pyro's SVI on minibatches, with early stopping and a private parameter store."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.infer import ELBO, SVI, Trace_ELBO
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from tqdm.auto import tqdm

from pyro_causalnf.seeding import permutation, seeded

__all__ = [
    "HELD_OUT_SHARE",
    "Loss",
    "Training",
    "check_settings",
    "minibatches",
    "no_guide",
    "private_store",
    "split_rows",
    "train",
    "with_weights",
]

Loss = ELBO | Callable[..., Any]
"""What `pyro.infer.SVI` takes as its loss."""

HELD_OUT_SHARE = 0.15
# More rows than this tell two sets of weights apart little better, and slow every check.
_MAX_HELD_OUT = 4000


@dataclass(frozen=True)
class Training:
    """What `train` did.

    Attributes:
        scores: The score before the first step and at every check, along the first axis.
        stopped_early: Whether the score stopped rising before the batches ran out.
    """

    scores: Tensor
    stopped_early: bool


def train(
    model: Callable[..., Any],
    weights: Mapping[str, Tensor],
    batches: Iterable[Sequence[Any]],
    score: Callable[[], Tensor | float],
    optimizer: PyroOptim,
    *,
    guide: Callable[..., Any] | None = None,
    loss: Loss | None = None,
    check_every: int = 25,
    patience: int = 4,
    tolerance: float = 0.0,
    averaging: float = 0.0,
    progress: str | None = None,
) -> Training:
    """Take a step of SVI on each batch until the score stops rising, and leave the weights at their best.

    Args:
        model: A Pyro model, called as `model(*batch)`. It need not register the weights.
        weights: The leaf tensors to train, by name. They require gradients for the time of the call.
        batches: The arguments of the model and the guide, for each step.
        score: Rates the present weights, usually on held-out rows; higher is better. If it gives a vector, the first
            axis of every weight stacks that many separate problems, and each stops early by itself.
        optimizer: A Pyro optimizer. A scheduler is stepped at every check.
        guide: The guide, if the model has latent sites.
        loss: The default is `Trace_ELBO`.
        check_every: The number of steps between two scores.
        patience: How many checks in a row may fail to raise the best score by `tolerance`.
        tolerance: The least gain that counts as progress.
        averaging: If above 0, the weights that are scored and kept are a moving average of the steps, with this decay.
        progress: The label of a progress bar, or None for no bar.
    """
    tensors = list(weights.values())
    average = [weight.detach().clone() for weight in tensors] if averaging else tensors
    stopping = _EarlyStopping(tensors, score, patience, tolerance)
    with private_store(tensors), tqdm(batches, desc=progress, disable=progress is None, leave=False) as steps:
        svi = SVI(with_weights(model, weights), guide or no_guide, optimizer, loss or Trace_ELBO())
        stopping.check(tensors)
        step = 0
        for step, batch in enumerate(steps, 1):
            svi.step(*batch)
            if averaging:
                # A short memory at first, so that the start is soon forgotten.
                share = max(1 - averaging, 5 / (step + 4))
                for mean, weight in zip(average, tensors, strict=True):
                    mean.lerp_(weight.detach(), share)
            if step % check_every == 0:
                if stopping.check(average):
                    break
                _step_scheduler(optimizer, -float(stopping.scores[-1].sum()))
        if step % check_every:
            stopping.check(average)
    _assign(tensors, stopping.best_weights)
    return Training(torch.stack(stopping.scores), stopping.is_over)


class _EarlyStopping:
    """Keeps the best weights of each stacked problem, until that problem runs out of patience."""

    def __init__(
        self, weights: Sequence[Tensor], score: Callable[[], Tensor | float], patience: int, tolerance: float
    ) -> None:
        self.weights, self.score, self.patience, self.tolerance = weights, score, patience, tolerance
        self.best_weights = [weight.detach().clone() for weight in weights]
        self.best, self.misses = torch.tensor(-math.inf, dtype=torch.float64), torch.tensor(0)
        self.scores: list[Tensor] = []

    @property
    def is_over(self) -> bool:
        return bool((self.misses >= self.patience).all())

    @torch.no_grad()
    def check(self, candidate: Sequence[Tensor]) -> bool:
        present, candidate = ([weight.detach().clone() for weight in side] for side in (self.weights, candidate))
        _assign(self.weights, candidate)
        # The same draws every time, so that only the weights move a stochastic score.
        with seeded(0, present[0].device):
            current = torch.as_tensor(self.score(), dtype=torch.float64).cpu().nan_to_num(-math.inf, neginf=-math.inf)
        _assign(self.weights, present)
        is_running = self.misses < self.patience
        is_better = is_running & (current > self.best)
        self.misses = torch.where(is_running & (current > self.best + self.tolerance), 0, self.misses + 1)
        self.best = torch.where(is_better, current, self.best)
        for kept, new in zip(self.best_weights, candidate, strict=True):
            mask = is_better.to(new.device).view(is_better.shape + (1,) * (new.dim() - is_better.dim()))
            kept.copy_(torch.where(mask, new, kept))
        self.scores.append(current)
        return self.is_over


@contextmanager
def private_store(weights: Iterable[Tensor] = ()) -> Iterator[None]:
    """Run a block on an empty parameter store, hidden from the caller's handlers, with gradients for `weights`."""
    flags = [(weight, weight.requires_grad) for weight in weights]
    # Pyro's store and handlers are shared by all threads. `seeded` makes them take turns.
    with (
        seeded(None),
        torch.inference_mode(False),
        torch.enable_grad(),
        pyro.poutine.block(),
        pyro.get_param_store().scope(),
        pyro.settings.context(module_local_params=False),
    ):
        try:
            for weight, _ in flags:
                weight.requires_grad_()
            yield
        finally:
            for weight, flag in flags:
                weight.requires_grad_(flag).grad = None


def with_weights(model: Callable[..., Any], weights: Mapping[str, Tensor]) -> Callable[..., Any]:
    """Return the model with a `pyro.param` statement for each weight."""

    def registering(*batch: Any) -> Any:
        for name, weight in weights.items():
            pyro.param(name, weight)
        return model(*batch)

    return registering


def no_guide(*_: Any) -> None:
    """The guide of a model with no latent site, whose ELBO is its log-likelihood."""


def check_settings(optimizer: object, loss: object) -> None:
    """Refuse an optimizer or a loss that SVI cannot use."""
    if not isinstance(optimizer, PyroOptim | None):
        raise TypeError(
            f"optimizer must be a Pyro optimizer, such as pyro.optim.Adam({{'lr': 0.01}}), not {optimizer!r}."
        )
    if isinstance(loss, type) or not (loss is None or callable(loss)):
        raise TypeError(f"loss must be a Pyro loss, such as pyro.infer.Trace_ELBO(), not {loss!r}.")
    if type(loss).__name__.startswith("Jit"):
        raise TypeError(f"The loss {type(loss).__name__} would trace one batch for ever. Use it without Jit.")


def split_rows(count: int) -> tuple[Tensor, Tensor]:
    """Draw the positions of the rows to train on, and of those to hold out. A single row is in both."""
    order, held = permutation(count), min(math.ceil(HELD_OUT_SHARE * count), _MAX_HELD_OUT)
    return order[min(held, count - 1) :], order[:held]


def minibatches(count: int, size: int, device: torch.device | str = "cpu") -> Iterator[Tensor]:
    """Yield the positions of at most `size` among `count` rows without end, in a new order for each epoch."""
    while True:
        yield from permutation(count).to(device).tensor_split(math.ceil(count / size))


def _step_scheduler(optimizer: PyroOptim, loss: float) -> None:
    if isinstance(optimizer, PyroLRScheduler):
        optimizer.step(*[loss] * (optimizer.pt_scheduler_constructor is ReduceLROnPlateau))


def _assign(weights: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for weight, value in zip(weights, values, strict=True):
        weight.detach().copy_(value)
