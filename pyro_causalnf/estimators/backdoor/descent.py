"""Stochastic variational inference on minibatches, keeping the weights that score best on held-out rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import ClippedAdam
from torch import Tensor
from tqdm.auto import trange

from pyro_causalnf.estimators.backdoor.bound import IMPOSSIBLE, rows_at_once
from pyro_causalnf.estimators.backdoor.parts import Part
from pyro_causalnf.observations import chunks
from pyro_causalnf.seeding import seeded

__all__ = ["Descent", "Split", "register", "scores"]

_HELD_OUT_SHARE = 0.15
_MAX_HELD_OUT = 4000
_FINAL_RATE = 0.03
_CHECKS = 25
_PATIENCE = 4


@dataclass(frozen=True)
class Split:
    """The same columns for the rows to train on and for the rows held out."""

    kept: Sequence[Tensor]
    held: Sequence[Tensor]

    @classmethod
    def of(cls, *blocks: Tensor, most_held: int = _MAX_HELD_OUT) -> "Split":
        order = torch.randperm(len(blocks[0]), device=blocks[0].device)
        count = min(math.ceil(_HELD_OUT_SHARE * len(order)), most_held)
        return cls([block[order[count:]] for block in blocks], [block[order[:count]] for block in blocks])


def register(part: Part) -> None:
    """Make a part's trainable weights Pyro parameters, under names that no other part shares."""
    for name, weight in part.named_parameters():
        # A query runs the guide without gradients, and must leave the parameter store alone.
        if weight.requires_grad and torch.is_grad_enabled():
            pyro.param(f"{name}@{id(weight):x}", weight)


@torch.no_grad()
def scores(part: Part, value: Tensor, context: Tensor) -> Tensor:
    """Return each row's log-density, in bounded memory."""
    total = value.new_empty(len(value))
    for rows in chunks(len(value), rows_at_once(part.features + part.context_features)):
        total[rows] = part.log_prob(value[rows], context[rows])
    return total


@dataclass(frozen=True)
class Descent:
    """How long to train one part, and whether to show a progress bar with this label."""

    steps: int
    label: str = ""
    progress: bool = False

    def maximise_likelihood(self, part: Part, split: Split) -> None:
        """Phase one, on a split of values and contexts."""

        def model(value: Tensor, context: Tensor) -> None:
            register(part)
            pyro.factor("penalty", -part.penalty())
            with pyro.plate("rows", len(value)), pyro.poutine.scale(scale=1 / len(value)):
                pyro.sample("value", part(context), obs=value)

        svi = SVI(model, lambda *_: None, self.optimizer(part.learning_rate), Trace_ELBO())
        self.run(svi, part, split, lambda value, context: scores(part, value, context), part.batch_size)

    def optimizer(self, learning_rate: float) -> pyro.optim.PyroOptim:
        decay = _FINAL_RATE ** (1 / max(self.steps, 1))
        return ClippedAdam({"lr": learning_rate, "lrd": decay, "betas": (0.9, 0.99), "clip_norm": 1.0})

    @torch.enable_grad()
    def run(self, svi: SVI, part: Part, split: Split, score: Callable[..., Tensor], batch_size: int) -> None:
        """Step until the held-out score stops rising, and leave the part at its best."""
        weights, device = [weight for weight in part.parameters() if weight.requires_grad], split.kept[0].device
        if not weights or not self.steps:
            return

        def held_out_score() -> float:
            # The same draws every time, so that only the weights move a stochastic score.
            with seeded(0, device):
                return float(score(*split.held).clamp(min=IMPOSSIBLE).mean())

        best, best_weights, misses = held_out_score(), [weight.detach().clone() for weight in weights], 0
        count = len(split.kept[0])
        # A small table overfits within a few steps, so it is checked more often.
        interval = max(min(self.steps // _CHECKS, 3 * count // batch_size), 10)
        with pyro.poutine.block(), pyro.get_param_store().scope(), pyro.settings.context(module_local_params=False):
            for step in trange(1, self.steps + 1, desc=self.label, disable=not self.progress, leave=False):
                batch = torch.randint(count, (batch_size,), device=device)
                svi.step(*(block[batch] for block in split.kept))
                if step % interval and step < self.steps:
                    continue
                if (current := held_out_score()) > best:
                    best, best_weights, misses = current, [weight.detach().clone() for weight in weights], 0
                elif (misses := misses + 1) == _PATIENCE:
                    break
        with torch.no_grad():
            for weight, kept in zip(weights, best_weights, strict=True):
                weight.copy_(kept)
                weight.grad = None
