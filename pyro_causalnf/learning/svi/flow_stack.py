"""Train the conditioners of several nodes as one stack, on one sample site."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import pyro
import torch
from pyro.distributions import Categorical, TorchDistribution
from pyro.optim import ClippedAdam, PyroOptim
from torch import Tensor

from pyro_causalnf.flows.mechanisms import NodeConditioner, transformer_stages
from pyro_causalnf.learning.svi.flow_start import Start
from pyro_causalnf.learning.svi.loop import Loss, train
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.numeric import Continuous
from pyro_causalnf.seeding import uniform

__all__ = ["Stack", "stackable"]

# The schedule and the penalties were chosen on the development seeds of the accuracy study's random SCMs.
_STEPS_FOR_1000_ROWS, _MOST_STEPS = 280, 1500
_CHECKS, _PATIENCE = 16, 8
_RATE, _LAST_RATE = 0.05, 0.003
# Once a node has stopped, the held-out rows join in for this share of the steps.
_SHARE_ON_ALL_ROWS = 0.2
# Lassos, in units of the root of the number of rows, which is how the noise in a gradient grows. The groups are the
# weights by which parents move the location (or the logits), the scale and the spline. The more a group can fit noise,
# the clearer its evidence must be. The plain lasso lets each first unit settle on few parents.
_GROUP_LASSO, _FIRST_LAYER_LASSO = (0.1, 1.0, 3.0), 0.06
_WEIGHT_DECAY = 0.1


def stackable(starts: Iterable[Start]) -> list[list[Start]]:
    """Group the parts that have the same outputs, and numbers of inputs and rows so alike that padding costs little."""
    groups = defaultdict(list)
    for start in starts:
        domain, inputs = start.mechanism.domain, len(start.mechanism.inputs.centre)
        outputs = (domain.kind, len(domain.levels)) if domain.levels else None
        groups[outputs, max(inputs - 1, 31).bit_length(), max(start.kept, 1023).bit_length() // 2].append(start)
    return list(groups.values())


class Stack:
    """The parts' weights and rows in single precision, padded with zeros to the same size. It is a Pyro model."""

    def __init__(self, starts: Sequence[Start], device: torch.device) -> None:
        self.starts, self.first = starts, starts[0].mechanism
        own = [start.mechanism.conditioner for start in starts]
        self.conditioner = NodeConditioner(
            [_stacked(layer) for layer in zip(*(member.weights for member in own), strict=True)],
            [_stacked(layer) for layer in zip(*(member.biases for member in own), strict=True)],
            _stacked([member.linear for member in own]),
        ).to(device)
        self.table = _stacked([start.table[None] for start in starts]).to(device)
        self.held = _stacked([start.table[None, :, start.kept :] for start in starts]).to(device)
        self.kept = torch.tensor([[start.kept] for start in starts], device=device)
        self.rows = torch.tensor([[start.table.shape[1]] for start in starts], device=device)
        self.totals = self.table[:, 2].sum(1)
        if has_levels := bool(self.first.domain.levels):
            self.offsets = torch.stack([start.mechanism.get_buffer("offsets") for start in starts]).to(self.table)
            self.contrasts = self.first.get_buffer("contrasts").to(self.table)
        group = torch.arange(self.conditioner.widths[-1]).clamp(max=0 if has_levels else 2)
        self.groups = (group[:, None] == group.unique()).to(self.table)
        self.strengths = self.totals.sqrt()[:, None] * self.table.new_tensor(_GROUP_LASSO[: self.groups.shape[1]])

    def __call__(self, first_row: int, size: int, counts: Tensor) -> None:
        """Score a minibatch, which cycles through the first `counts` of each node's shuffled rows."""
        positions = torch.arange(first_row, first_row + size, device=counts.device) % counts
        batch = self.table.gather(2, positions[:, None].expand(-1, self.table.shape[1], -1))
        # Each node's term is per row, so that an optimizer's settings need not depend on the size of the table.
        pyro.factor("prior of the weights", -(self._penalty() / self.totals).sum())
        scale = batch[:, 2] * (self.rows / (size * self.totals[:, None]))
        distribution, value = self._site(batch)
        with pyro.plate("nodes", len(batch), dim=-2), pyro.plate("rows", size, dim=-1), pyro.poutine.scale(scale=scale):
            pyro.sample("values", distribution, obs=value)

    def train(self, optimizer: PyroOptim | None, loss: Loss | None, progress: str | None) -> None:
        """Train, stopping each node when its held-out rows stop gaining, and hand each mechanism its weights."""
        rows = self.table.shape[2]
        size = min(rows, 128 if rows <= 3000 else 256 if rows <= 10_000 else 512)
        steps = min(int(_STEPS_FOR_1000_ROWS * max(rows / 1000, 1) ** 0.55), _MOST_STEPS)
        # A user's optimizer may well be slower than the default, so it gets the steps to make up for that.
        steps, interval = steps if optimizer is None else _MOST_STEPS, steps // _CHECKS
        weights = dict(self.conditioner.named_parameters())
        averaging = 1 - 1 / interval
        run = partial(train, self, weights, score=self._score, loss=loss, averaging=averaging, progress=progress)
        batches = [(step * size, size, self.kept) for step in range(steps)]
        run(batches, optimizer=optimizer or _adam(_RATE, _LAST_RATE, steps), check_every=interval, patience=_PATIENCE)
        if optimizer is None:
            steps = int(steps * _SHARE_ON_ALL_ROWS)
            batches = [(step * size, size, self.rows) for step in range(-steps, 0)]
            run(batches, optimizer=_adam(_LAST_RATE, _LAST_RATE / 3, steps), check_every=steps)
        self._hand_back()

    @torch.no_grad()
    def _hand_back(self) -> None:
        # The normal prior that pulls on the last layer as hard as the group lasso does where it ended.
        precisions = (self.strengths / self._group_norms()) @ self.groups.T
        for index, start in enumerate(self.starts):
            own = start.mechanism.conditioner
            for weight, stacked in zip(own.parameters(), self.conditioner.parameters(), strict=True):
                weight.copy_(stacked[index, : weight.shape[1], : weight.shape[2]])
            precision = precisions[index].repeat_interleave(own.weights[-1].shape[2])
            start.mechanism.precision[: len(precision)].copy_(precision)

    def _site(self, batch: Tensor) -> tuple[TorchDistribution, Tensor]:
        target, width, outputs = batch[:, 0], batch[:, 1], self.conditioner.outputs(batch[:, 3:])
        if self.first.domain.levels:
            logits = outputs.movedim(0, -1) @ self.contrasts.T + self.offsets[:, None]
            return Categorical(logits=logits, validate_args=False), target
        stages = transformer_stages(outputs, self.first.bins)  # type: ignore[arg-type]
        return Continuous(stages, Domain(), target.shape, target), target + width * uniform(width.shape[1:], width)

    def _score(self) -> Tensor:
        distribution, value = self._site(self.held)
        return (distribution.log_prob(value) * self.held[:, 2]).sum(1) / self.held[:, 2].sum(1)

    def _penalty(self) -> Tensor:
        *hidden, (_, last_bias) = self.conditioner.layers()
        penalty = (self.strengths * self._group_norms()).sum(1)
        decayed = [last_bias, self.conditioner.linear, *(weight * _WEIGHT_DECAY**0.5 for weight, _ in hidden)]
        if hidden:
            penalty = penalty + _FIRST_LAYER_LASSO * self.totals.sqrt() * hidden[0][0].abs().sum((1, 2))
        return penalty + torch.cat([weight.flatten(1) for weight in decayed], 1).square().sum(1) / 2

    def _group_norms(self) -> Tensor:
        return (self.conditioner.weights[-1].square().sum(2) @ self.groups + 1e-6).sqrt()


def _adam(first_rate: float, last_rate: float, steps: int) -> PyroOptim:
    return ClippedAdam({"lr": first_rate, "lrd": (last_rate / first_rate) ** (1 / steps), "betas": (0.9, 0.99)})


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors of shape `(1, a, b)` along their first axis, padding the others with zeros."""
    stack = torch.zeros(len(tensors), *(max(t.shape[axis] for t in tensors) for axis in (1, 2)), dtype=torch.float32)
    for member, tensor in zip(stack, tensors, strict=True):
        member[: tensor.shape[1], : tensor.shape[2]] = tensor[0].detach()
    return stack
