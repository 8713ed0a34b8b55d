"""Train the conditioners of several nodes as one stack, on one sample site."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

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

H: dict = {
    "lr": 0.02,
    "final": 0.1,
    "hid": 0.3,
    "inp": 0.0,
    "loc": 0.1,
    "scale": 0.3,
    "spl": 0.3,
    "steps": 1.0,
    "batch": 256,
    "avg": 0.95,
    "pat": 5,
    "clip": 10.0,
    "polish": 5000,
}


def stackable(starts: Iterable[Start]) -> list[list[Start]]:
    """Group the parts that have the same outputs, and similar enough sizes that padding costs little."""
    groups = defaultdict(list)
    for start in starts:
        domain, inputs = start.mechanism.domain, len(start.table) - 3
        outputs = (domain.kind, len(domain.levels)) if domain.levels else None
        groups[outputs, max(inputs - 1, 31).bit_length(), max(start.kept, 255).bit_length() // 2].append(start)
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
        # With the last three lines first, padding adds inputs of zero and rows of no weight.
        tables = [start.table.roll(3, 0)[None] for start in starts]
        self.kept = _stacked([table[..., : start.kept] for table, start in zip(tables, starts, strict=True)]).to(device)
        self.held = _stacked([table[..., start.kept :] for table, start in zip(tables, starts, strict=True)]).to(device)
        self.counts = torch.tensor([start.kept for start in starts], device=device)[:, None]
        self.totals = self.kept[:, 2].sum(1)
        if self.first.domain.levels:
            self.offsets = torch.stack([start.mechanism.get_buffer("offsets") for start in starts]).to(self.kept)
            self.contrasts = self.first.get_buffer("contrasts").to(self.kept)
        outputs = self.conditioner.widths[-1]
        block = torch.arange(outputs).clamp(max=0 if self.first.domain.levels else 2)
        self.blocks = (block[:, None] == block.unique()).to(self.kept)
        self.strengths = self.totals.sqrt()[:, None] * self.kept.new_tensor(
            [H["loc"], H["scale"], H["spl"]][: self.blocks.shape[1]]
        )

    def __call__(self, first_row: int, size: int) -> None:
        positions = torch.arange(first_row, first_row + size, device=self.kept.device) % self.counts
        batch = self.kept.gather(2, positions[:, None].expand(-1, self.kept.shape[1], -1))
        # Each node's term is per row, so that an optimizer's settings need not depend on the size of the table.
        pyro.factor("prior of the weights", -(self._penalty() / self.totals).sum())
        scale = batch[:, 2] * (self.counts / (size * self.totals[:, None]))
        distribution, value = self._site(batch)
        with pyro.plate("nodes", len(batch), dim=-2), pyro.plate("rows", size, dim=-1), pyro.poutine.scale(scale=scale):
            pyro.sample("values", distribution, obs=value)

    def train(self, optimizer: PyroOptim | None, loss: Loss | None, progress: str | None) -> None:
        """Train, stopping each node when its held-out rows stop gaining, and hand each mechanism its weights."""
        rows = self.kept.shape[2]
        size = min(rows, H["batch"] * (2 if rows > 10000 else 1))
        steps = int(H["steps"] * min(max(14 * rows**0.5, 300), 2000))
        settings = {"lr": H["lr"], "lrd": H["final"] ** (1 / steps), "betas": (0.9, 0.99), "clip_norm": H["clip"]}
        self.training = train(
            self,
            dict(self.conditioner.named_parameters()),
            [(step * size, size) for step in range(steps)],
            self._held_out_score,
            optimizer or ClippedAdam(settings),
            loss=loss,
            check_every=max(steps // 25, 1),
            patience=H["pat"],
            averaging=H["avg"],
            progress=progress,
        )
        # The normal prior that pulls on the last layer as hard as the group lasso does where it ended.
        precisions = ((self.strengths / self._block_norms()) @ self.blocks.T).detach()
        for index, start in enumerate(self.starts):
            own = start.mechanism.conditioner
            for weight, stacked in zip(own.parameters(), self.conditioner.parameters(), strict=True):
                weight.detach().copy_(stacked[index, : weight.shape[1], : weight.shape[2]].detach())
            precision = precisions[index].repeat_interleave(own.weights[-1].shape[2])
            start.mechanism.precision[: len(precision)] = precision

    def _site(self, batch: Tensor) -> tuple[TorchDistribution, Tensor]:
        target, width, outputs = batch[:, 0], batch[:, 1], self.conditioner.outputs(batch[:, 3:])
        if self.first.domain.levels:
            logits = outputs.movedim(0, -1) @ self.contrasts.T + self.offsets[:, None]
            return Categorical(logits=logits, validate_args=False), target
        stages = transformer_stages(outputs, self.first.bins)  # type: ignore[arg-type]
        return Continuous(stages, Domain(), target.shape, target), target + width * uniform(width.shape[1:], width)

    def _held_out_score(self) -> Tensor:
        distribution, value = self._site(self.held)
        return (distribution.log_prob(value) * self.held[:, 2]).sum(1) / self.held[:, 2].sum(1)

    def _penalty(self) -> Tensor:
        """Weight decay, and a group lasso that switches off what the parents need not move: location, scale, shape."""
        *hidden, _ = self.conditioner.weights
        penalty = (self.strengths * self._block_norms()).sum(1)
        plain = [*(layer * H["hid"] ** 0.5 for layer in hidden), self.conditioner.biases[-1], self.conditioner.linear]
        if H["inp"]:
            penalty = penalty + H["inp"] * self.totals.sqrt() * (hidden[0].square().sum(1) + 1e-6).sqrt().sum(1)
        return penalty + torch.cat([weight.flatten(1) for weight in plain], 1).square().sum(1) / 2

    def _block_norms(self) -> Tensor:
        return (self.conditioner.weights[-1].square().sum(2) @ self.blocks + 1e-6).sqrt()


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors of shape `(1, a, b)` along their first axis, padding the others with zeros."""
    stack = torch.zeros(len(tensors), *(max(t.shape[axis] for t in tensors) for axis in (1, 2)), dtype=torch.float32)
    for member, tensor in zip(stack, tensors, strict=True):
        member[: tensor.shape[1], : tensor.shape[2]] = tensor[0].detach()
    return stack
