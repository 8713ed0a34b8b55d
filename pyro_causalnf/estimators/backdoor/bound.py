"""The importance-weighted bound of a model and a guide: its value in bounded memory, and its gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_causalnf.errors import warn
from pyro_causalnf.observations import chunks
from pyro_causalnf.tables.rowwise import whole_number

__all__ = ["IMPOSSIBLE", "Bound", "bound_loss", "evaluate_bound", "rows_at_once"]

Program = Callable[[Tensor, Tensor], object]

# Stands for a log-density of minus infinity, which would make means and gradients useless.
IMPOSSIBLE = -1e9
_COLLAPSED_SAMPLES = 3
_TOLERATED_SHARE = 0.01


@dataclass(frozen=True)
class Bound:
    """What K draws of z say about log p(y | do(x)). Each tensor has one entry per row, in nats.

    Attributes:
        log_prob: The log of the mean importance weight. Its expectation is a lower bound that tightens as K grows.
        effective_samples: The effective sample size of the weights, from 1 to K.
        log_prior: The mean of log p(z), the ELBO's first term.
        log_likelihood: The mean of log p(y | x, z), its second.
        entropy: The mean of -log q(z | x, y), its third.
        num_samples: K.
    """

    log_prob: Tensor
    effective_samples: Tensor
    log_prior: Tensor
    log_likelihood: Tensor
    entropy: Tensor
    num_samples: int

    @property
    def elbo(self) -> Tensor:
        """The backdoor ELBO: the mean log weight."""
        return self.log_prior + self.log_likelihood + self.entropy

    @property
    def standard_error(self) -> Tensor:
        """The Monte Carlo error of `log_prob`, NaN for K = 1. It leaves out the error of the fitted parts."""
        excess = (self.num_samples / self.effective_samples - 1).clamp(min=0)
        return (excess / (self.num_samples - 1)).sqrt()

    def warn_if_collapsed(self) -> None:
        """Warn if a few draws carry all the weight in more than a stray row."""
        limit = min(_COLLAPSED_SAMPLES, self.num_samples / 4)
        count, rows = int((self.effective_samples < limit).sum()), len(self.log_prob)
        if count > _TOLERATED_SHARE * rows:
            warn(
                f"The effective sample size collapsed to under {limit:g} of {self.num_samples} draws in {count} of "
                f"{rows} rows. There the estimate is only a lower bound on log p(y | do(x)), perhaps a loose one, and "
                "its standard error is too small. Raise num_samples, and check that such rows resemble the data."
            )


def rows_at_once(width: int) -> int:
    """Say how many rows of `width` numbers to put through the parts together."""
    return max(min(2**20 // width, 2**14), 1)


@torch.no_grad()
def evaluate_bound(model: Program, guide: Program, x: Tensor, y: Tensor, num_samples: int, capacity: int) -> Bound:
    """Accumulate the bound, holding no more than `capacity` draws of z at a time."""
    powers, terms = x.new_full((2, len(x)), -torch.inf), x.new_zeros(3, len(x))
    for rows in chunks(len(x), capacity // num_samples):
        for draws in chunks(num_samples, capacity):
            with poutine.block():
                drawn, _ = _terms(model, guide, x[rows], y[rows], draws.stop - draws.start)
            log_weights = drawn.sum(0)
            powers[:, rows] = powers[:, rows].logaddexp(torch.stack([log_weights, 2 * log_weights]).logsumexp(1))
            terms[:, rows] += drawn.sum(1) / num_samples
    effective = (2 * powers[0] - powers[1]).exp().nan_to_num(1).clamp(1, num_samples)
    return Bound(powers[0] - math.log(num_samples), effective, terms[0], terms[1], terms[2], num_samples)


def bound_loss(model: Program, guide: Program, x: Tensor, y: Tensor, num_samples: int = 5) -> Tensor:
    """A loss for `SVI`: minus the mean K-sample bound, with an unbiased gradient for discrete z too.

    Draws that cannot be reparametrised get the score-function term of VIMCO (Mnih and Rezende, 2016), in which each
    draw's baseline is the bound with that draw's log weight replaced by the mean of the others.
    """
    terms, reparametrised = _terms(model, guide, x, y, whole_number(num_samples, "num_samples", least=2))
    log_weights = terms.sum(0).clamp(min=IMPOSSIBLE)
    total = log_weights.logsumexp(0)
    if not reparametrised:
        fixed, is_own = log_weights.detach(), torch.eye(num_samples, dtype=torch.bool, device=x.device)[..., None]
        stand_in = (fixed.sum(0) - fixed) / (num_samples - 1)
        advantage = total.detach() - torch.where(is_own, stand_in, fixed[:, None]).logsumexp(0)
        total = total - (advantage * (terms[2] - terms[2].detach())).sum(0)
    return math.log(num_samples) - total.mean()


def _terms(model: Program, guide: Program, x: Tensor, y: Tensor, count: int) -> tuple[Tensor, bool]:
    """Stack the three terms of the log weight for `count` draws, and say whether gradients pass through z."""
    with pyro.plate("draws", count, dim=-2):
        proposal = poutine.trace(guide).get_trace(x, y)
        joint = poutine.trace(poutine.replay(model, proposal)).get_trace(x, y)
    sites: tuple[Any, ...] = joint.nodes["z"], joint.nodes["y"], proposal.nodes["z"]
    prior, likelihood, proposed = (site["fn"].log_prob(site["value"]) for site in sites)
    return torch.stack([prior, likelihood, -proposed]), sites[2]["fn"].has_rsample
