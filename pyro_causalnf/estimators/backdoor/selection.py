"""Build and fit one part: the form that the user names, or the simplest that the rows support."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyro_causalnf.errors import unknown
from pyro_causalnf.estimators.backdoor.blocks import Block
from pyro_causalnf.estimators.backdoor.checks import leaves_structure
from pyro_causalnf.estimators.backdoor.descent import Descent, Split, scores
from pyro_causalnf.estimators.backdoor.parts import (
    VAE,
    Adapter,
    BernoulliMLP,
    Chain,
    Flow,
    GaussianMLP,
    LinearGaussian,
    Mixture,
    Part,
)

__all__ = ["PartFit", "check_choice"]

_NETWORKS: dict[str, Callable[[int, int], Part]] = {"flow": Flow, "mlp": GaussianMLP, "bernoulli": BernoulliMLP}
_FORMS = ("auto", "linear", "mechanisms", "mixture", "vae", *_NETWORKS)
# Up to this width each column can have a model of its own.
_MAX_NARROW = 128
_ROWS_TO_DOUBT_A_LINE = 20_000
_ROWS_TO_DOUBT_A_CHAIN = 5_000


def check_choice(role: str, choice: Any) -> None:
    """Refuse a misspelt form, and a VAE as the encoder."""
    if isinstance(choice, str) and choice not in _FORMS:
        raise ValueError(unknown(f"form of {role}", choice, _FORMS))
    if role == "encoder" and (choice == "vae" or isinstance(choice, VAE)):
        raise ValueError("The encoder cannot be a VAE: the bound needs its exact density. Use 'mlp' or 'bernoulli'.")


@dataclass(frozen=True)
class PartFit:
    """The job of fitting the prior, decoder, encoder or observational model to `value` given `context`."""

    role: str
    value: Block
    context: Block
    descent: Descent

    def run(self, choice: Any) -> Part:
        form = choice if isinstance(choice, str) else None
        if form == "auto":
            return self._choose_wide() if len(self.value.domains) > _MAX_NARROW else self._choose_narrow()
        if form == "linear":
            return self._line(*self._rows)
        if form == "mechanisms":
            return self._chain(*self._rows)
        return self._trained(choice, Split.of(*self._rows))

    def _choose_narrow(self) -> Part:
        """Go from a line to learnt mechanisms to a mixture network, for as long as the residuals show a need."""
        domains = self.value.domains
        is_continuous = not any(domain.levels or domain.atoms for domain in domains)
        line = self._line(*self._rows) if is_continuous else None
        if line and not leaves_structure(line, *self._rows, _ROWS_TO_DOUBT_A_LINE):
            return line
        split = Split.of(*self._rows)
        rivals: list[Part] = [self._line(*split.kept)] if line else []
        chain = self._chain(*split.kept) if self._suits_mechanisms else None
        rivals += [chain] if chain else []
        # The mixture gives no mass to counts or atoms, so its scores could not be compared there.
        is_comparable = all(domain.levels or not domain.discrete for domain in domains)
        if not chain or (is_comparable and leaves_structure(chain, *self._rows, _ROWS_TO_DOUBT_A_CHAIN)):
            rivals.append(self._trained("mixture", split))
        best = _simplest_of_the_best(rivals, split)
        if isinstance(best, Chain):
            best.refit(*self._rows)
        return line if line and best is rivals[0] else best

    def _choose_wide(self) -> Part:
        split = Split.of(*self._rows)
        if self._is_binary:
            return self._trained("bernoulli" if self.role == "encoder" else "vae", split)
        rivals = [self._line(*split.kept), self._trained("mlp" if self.context.domains else "vae", split)]
        best = _simplest_of_the_best(rivals, split)
        return self._line(*self._rows) if best is rivals[0] else best

    def _line(self, value: Tensor, context: Tensor) -> LinearGaussian:
        line = LinearGaussian(*self._widths).to(value.device)
        line.start(value, context)
        return line

    def _chain(self, value: Tensor, context: Tensor) -> Chain:
        return Chain.fit(value, context, self.context.domains + self.value.domains).to(value.device)

    def _trained(self, choice: Any, split: Split) -> Part:
        part = self._build(choice).to(self.value.rows.device)
        part.start(*split.kept)
        self.descent.maximise_likelihood(part, split)
        return part

    def _build(self, choice: Any) -> Part:
        if not isinstance(choice, str):
            return choice if isinstance(choice, Part) else Adapter(choice, *self._widths)
        if choice == "mixture":
            return Mixture([domain.levels for domain in self.value.domains], len(self.context.domains))
        if choice == "vae":
            return VAE(*self._widths, binary=self._is_binary)
        if choice == "bernoulli" and not self._is_binary:
            raise ValueError(f"A 'bernoulli' {self.role} needs data of zeros and ones. Binarise them, or use 'auto'.")
        return _NETWORKS[choice](*self._widths)

    @property
    def _rows(self) -> tuple[Tensor, Tensor]:
        return self.value.rows, self.context.rows

    @property
    def _widths(self) -> tuple[int, int]:
        return len(self.value.domains), len(self.context.domains)

    @property
    def _suits_mechanisms(self) -> bool:
        """Mechanisms keep one noise shape, which a posterior seldom does, nor a density with a cause integrated out."""
        if self.role == "observational":
            return any(domain.discrete for domain in self.value.domains)
        return self.role != "encoder"

    @property
    def _is_binary(self) -> bool:
        return all(domain.levels and set(domain.levels) <= {0, 1} for domain in self.value.domains)


def _simplest_of_the_best(rivals: list[Part], split: Split) -> Part:
    """Pass over a part only for a later one that beats it on the held-out rows by more than a standard error."""
    best, best_scores = rivals[0], scores(rivals[0], *split.held)
    for rival in rivals[1:]:
        gains = (rival_scores := scores(rival, *split.held)) - best_scores
        if gains.mean() > gains.std() / len(gains) ** 0.5:
            best, best_scores = rival, rival_scores
    return best
