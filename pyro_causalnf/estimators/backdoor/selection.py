"""Build and fit one part: the form that the user names, or the simplest that the rows support."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyro_causalnf.errors import unknown
from pyro_causalnf.estimators.backdoor import parts
from pyro_causalnf.estimators.backdoor.blocks import Block
from pyro_causalnf.estimators.backdoor.bound import scores
from pyro_causalnf.estimators.backdoor.checks import leaves_structure
from pyro_causalnf.estimators.backdoor.ordering import column_order
from pyro_causalnf.estimators.backdoor.parts import Chain, LinearGaussian, Part
from pyro_causalnf.estimators.backdoor.parts.base import join
from pyro_causalnf.estimators.backdoor.training import Schedule, Split
from pyro_causalnf.seeding import permutation

__all__ = ["PartFit", "check_choice"]

_FORMS = ("auto", "linear", "mechanisms", "mixture", "vae", "flow", "mlp", "bernoulli")
# Up to this width each column can have a model of its own.
_MAX_NARROW = 128
# Testing residuals on no more rows than these lets faults pass that are too small to matter.
_ROWS_TO_TEST_A_LINE = 20_000
_ROWS_TO_TEST_A_CHAIN = 5_000


def check_choice(role: str, choice: Any) -> None:
    """Refuse a misspelt form, and a VAE as the encoder."""
    if isinstance(choice, str) and choice not in _FORMS:
        raise ValueError(unknown(f"form of {role}", choice, _FORMS))
    if role == "encoder" and (choice == "vae" or isinstance(choice, parts.VAE)):
        raise ValueError("The encoder cannot be a VAE: the bound needs its exact density. Use 'mlp' or 'bernoulli'.")


@dataclass(frozen=True)
class PartFit:
    """The job of fitting the prior, decoder, encoder or observational model to `value` given `context`."""

    role: str
    value: Block
    context: Block
    schedule: Schedule

    def run(self, choice: Any) -> Part:
        if choice == "auto":
            return self._choose_wide() if len(self.value.domains) > _MAX_NARROW else self._choose_narrow()
        if choice == "linear":
            return self._line(*self._rows)
        return self._chain(*self._rows) if choice == "mechanisms" else self._trained(choice, Split.of(*self._rows))

    def _choose_narrow(self) -> Part:
        """Go from a line to learnt mechanisms to a mixture network, for as long as the residuals show a need."""
        domains, own = self.value.domains, [index - self._widths[1] for index in self._order[self._widths[1] :]]
        line = None if any(domain.levels or domain.atoms for domain in domains) else self._line(*self._rows)
        if line:
            # This rotation gives the residuals that the line would have with its columns in that order.
            rotation = torch.linalg.qr(line.scale_tril[own].T).Q
            if not self._leaves_structure(lambda *rows: line.noise(*rows) @ rotation, _ROWS_TO_TEST_A_LINE):
                return line
        split = Split.of(*self._rows)
        # Mechanisms keep one noise shape, which a posterior seldom does, nor a density with a cause integrated out.
        suits_chain = self.role in ("prior", "decoder") or (self.role != "encoder" and any(d.discrete for d in domains))
        chain = self._chain(*split.kept) if suits_chain else None
        rivals: list[Part] = [rival for rival in (line and self._line(*split.kept), chain) if rival]
        # The mixture gives no mass to counts or atoms, so its scores could not be compared there.
        if not chain or (
            all(domain.levels or not domain.discrete for domain in domains)
            and self._leaves_structure(lambda *rows: chain.noise(*rows)[:, own], _ROWS_TO_TEST_A_CHAIN)
        ):
            rivals.append(self._trained("mixture", split))
        best = _simplest_of_the_best(rivals, split)
        if chain and best is chain:
            chain.refit(*self._rows)
        return line if line and best is rivals[0] else best

    def _choose_wide(self) -> Part:
        split = Split.of(*self._rows)
        if self._is_binary:
            return self._trained("bernoulli" if self.role == "encoder" else "vae", split)
        rivals = [self._line(*split.kept), self._trained("mlp" if self.context.domains else "vae", split)]
        best = _simplest_of_the_best(rivals, split)
        return self._line(*self._rows) if best is rivals[0] else best

    @torch.no_grad()
    def _leaves_structure(self, noise: Callable[..., Tensor], most_rows: int) -> bool:
        rows = permutation(len(self.value.rows))[:most_rows]
        value, context = (block[rows] for block in self._rows)
        return leaves_structure(noise(value, context), join(context, value).T[self._order])

    def _line(self, value: Tensor, context: Tensor) -> LinearGaussian:
        line = LinearGaussian(*self._widths).to(value.device)
        line.start(value, context)
        return line

    def _chain(self, value: Tensor, context: Tensor) -> Chain:
        return Chain.fit(value, context, self.context.domains + self.value.domains, self._order)

    def _trained(self, choice: Any, split: Split) -> Part:
        part = self._build(choice).to(self.value.rows.device)
        part.start(*split.kept)
        self.schedule.maximise_likelihood(part, split)
        return part

    def _build(self, choice: Any) -> Part:
        match choice:
            case "mixture":
                return parts.Mixture([domain.levels for domain in self.value.domains], self._widths[1], self._order)
            case "flow":
                return parts.Flow(*self._widths, self._order)
            case "mlp":
                return parts.GaussianMLP(*self._widths)
            case "vae":
                return parts.VAE(*self._widths, binary=self._is_binary)
            case "bernoulli" if self._is_binary:
                return parts.BernoulliMLP(*self._widths)
            case "bernoulli":
                raise ValueError(f"A 'bernoulli' {self.role} needs zeros and ones. Binarise the data, or use 'auto'.")
        return choice if isinstance(choice, Part) else parts.Adapter(choice, *self._widths)

    @cached_property
    def _order(self) -> list[int]:
        return column_order(*self._rows)

    @property
    def _rows(self) -> tuple[Tensor, Tensor]:
        return self.value.rows, self.context.rows

    @property
    def _widths(self) -> tuple[int, int]:
        return len(self.value.domains), len(self.context.domains)

    @property
    def _is_binary(self) -> bool:
        return all(domain.levels and set(domain.levels) <= {0, 1} for domain in self.value.domains)


def _simplest_of_the_best(rivals: list[Part], split: Split) -> Part:
    """Pass over a part only for a later one that beats it on the held-out rows by more than a standard error."""
    best, best_scores = rivals[0], scores(rivals[0], *split.held)
    for rival in rivals[1:]:
        gains = (rival_scores := scores(rival, *split.held)) - best_scores
        # A chain only ever meets a line that tests on far more rows have rejected, so any gain will do.
        if gains.mean() > (0 if isinstance(rival, Chain) else gains.std() / len(gains) ** 0.5):
            best, best_scores = rival, rival_scores
    return best
