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
from pyro_causalnf.estimators.backdoor.parts import Part
from pyro_causalnf.observations import chunks
from pyro_causalnf.tables.rowwise import whole_number

__all__ = ["IMPOSSIBLE", "Bound", "bound_loss", "evaluate_bound", "rows_at_once", "scores"]

Program = Callable[[Tensor, Tensor], object]

# Stands for a log-density of minus infinity, which would make means and gradients useless.
IMPOSSIBLE = -1e9
# Fewer effective draws than this, in more than this share of the rows, earn a warning.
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

    >>> Bound(*torch.tensor([[-1.0], [50], [-2], [-3], [3.5]]), num_samples=100).elbo
    tensor([-1.5000])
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


def rows_at_once(part: Part) -> int:
    """Say how many rows to put through a part together, so that they stay in the processor's cache."""
    return max(min(2**20 // (part.features + part.context_features), 2**14), 1)


@torch.no_grad()
def scores(part: Part, value: Tensor, context: Tensor) -> Tensor:
    """Return each row's log-density, in bounded memory."""
    total = value.new_empty(len(value))
    for rows in chunks(len(value), rows_at_once(part)):
        total[rows] = part.log_prob(value[rows], context[rows])
    return total


@torch.no_grad()
def evaluate_bound(draw: Callable[[slice, int], Tensor], x: Tensor, num_samples: int, capacity: int) -> Bound:
    """Accumulate the bound, `capacity` draws at a time. `draw(rows, count)` stacks the log weights' three terms."""
    powers, terms = x.new_full((2, len(x)), -torch.inf), x.new_zeros(3, len(x))
    for rows in chunks(len(x), capacity // num_samples):
        for draws in chunks(num_samples, capacity):
            drawn = draw(rows, draws.stop - draws.start)
            log_weights = drawn.sum(0)
            powers[:, rows] = powers[:, rows].logaddexp(torch.stack([log_weights, 2 * log_weights]).logsumexp(1))
            terms[:, rows] += drawn.sum(1) / num_samples
    effective = (2 * powers[0] - powers[1]).exp().nan_to_num(1).clamp(1, num_samples)
    return Bound(powers[0] - math.log(num_samples), effective, terms[0], terms[1], terms[2], num_samples)


def bound_loss(model: Program, guide: Program, x: Tensor, y: Tensor, num_samples: int = 5) -> Tensor:
    """Return minus the mean K-sample bound: a loss for `SVI`, with an unbiased gradient for discrete z too.

    Draws that cannot be reparametrised get the score-function term of VIMCO (Mnih and Rezende, 2016), in which each
    draw's baseline is the bound with that draw's log weight replaced by the mean of the others.

    >>> from pyro_causalnf import VariationalBackdoor
    >>> x, y, z = torch.randn(3, 100, 2)
    >>> vba = VariationalBackdoor().fit(x=x, y=y, z=z)
    >>> loss = pyro.infer.SVI(vba.model, vba.guide, pyro.optim.Adam({"lr": 1e-3}), bound_loss).step(x, y)
    """
    with pyro.plate("draws", whole_number(num_samples, "num_samples", least=2), dim=-2):
        proposal = poutine.trace(guide).get_trace(x, y)
        joint = poutine.trace(poutine.replay(model, proposal)).get_trace(x, y)
    sites: tuple[Any, ...] = joint.nodes["z"], joint.nodes["y"], proposal.nodes["z"]
    prior, likelihood, proposed = (site["fn"].log_prob(site["value"]) for site in sites)
    log_weights = (prior + likelihood - proposed).clamp(min=IMPOSSIBLE)
    total = log_weights.logsumexp(0)
    if not sites[2]["fn"].has_rsample:
        fixed, is_own = log_weights.detach(), torch.eye(num_samples, dtype=torch.bool, device=x.device)[..., None]
        stand_in = (fixed.sum(0) - fixed) / (num_samples - 1)
        advantage = total.detach() - torch.where(is_own, stand_in, fixed[:, None]).logsumexp(0)
        total = total + (advantage * (proposed - proposed.detach())).sum(0)
    return math.log(num_samples) - total.mean()
