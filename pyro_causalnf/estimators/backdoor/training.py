"""How parts are trained by the package's SVI loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import pyro
from torch import Tensor

from pyro_causalnf.estimators.backdoor.bound import IMPOSSIBLE, scores
from pyro_causalnf.estimators.backdoor.parts import Part
from pyro_causalnf.learning.svi import minibatches, split_rows, train

__all__ = ["Schedule", "Split"]

# The learning rate decays to this share of its start.
_FINAL_RATE = 0.03
_CHECKS = 25


class Split(NamedTuple):
    """Some blocks' rows to train on, and their rows that are held out."""

    kept: Sequence[Tensor]
    held: Sequence[Tensor]

    @classmethod
    def of(cls, *blocks: Tensor, most_held: int | None = None) -> "Split":
        kept, held = split_rows(len(blocks[0]))
        return cls([block[kept] for block in blocks], [block[held[:most_held]] for block in blocks])


@dataclass(frozen=True)
class Schedule:
    """The most steps to train a part for, and the label of its progress bar, if any."""

    steps: int
    progress: str | None = None

    def maximise_likelihood(self, part: Part, rows: Split) -> None:
        """Phase one, on values and contexts."""

        def model(value: Tensor, context: Tensor) -> None:
            pyro.factor("penalty", -part.penalty())
            with pyro.plate("rows", len(value)), pyro.poutine.scale(scale=1 / len(value)):
                pyro.sample("value", part(context), obs=value)

        self.run(model, part, rows, partial(scores, part), part.learning_rate, part.batch_size)

    def run(
        self, model: Callable, part: Part, rows: Split, score: Callable, rate: float, size: int, **svi: Any
    ) -> None:
        """Train a part on batches of `size` until its held-out score stops rising, and leave it at its best."""
        (kept, held), weights = rows, {name: own for name, own in part.named_parameters() if own.requires_grad}
        if not weights or not self.steps:
            return
        settings = {"lr": rate, "lrd": _FINAL_RATE ** (1 / self.steps), "betas": (0.9, 0.99), "clip_norm": 1.0}
        train(
            model,
            weights,
            ([block[batch] for block in kept] for batch in islice(minibatches(len(kept[0]), size), self.steps)),
            lambda: score(*held).clamp(min=IMPOSSIBLE).mean(),
            pyro.optim.ClippedAdam(settings),
            # A small table overfits within a few steps, so it is checked more often.
            check_every=max(min(self.steps // _CHECKS, 3 * len(kept[0]) // size), 10),
            progress=self.progress,
            **svi,
        )
