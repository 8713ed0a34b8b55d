"""Draws discrete latent sites from their exact posterior, with Pyro's `infer_discrete`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro.distributions import Independent, MaskedDistribution
from pyro.infer import infer_discrete
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger, block_messengers
from pyro.poutine.runtime import get_plates
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_causalnf.errors import listing
from pyro_causalnf.handlers.dependence import require_independence
from pyro_causalnf.handlers.deterministic import computed_value
from pyro_causalnf.handlers.equations import agrees
from pyro_causalnf.handlers.factual import FactualRun, SiteValue
from pyro_causalnf.handlers.site import SITE, Message
from pyro_causalnf.noise.gradients import guarded
from pyro_causalnf.noise.wrappers import innermost, unwrapped

__all__ = ["enumerable", "enumerated"]

# More joint values than this at one site would take gigabytes.
_MOST_CASES = 2**27


def enumerable(run: FactualRun, only_marked: bool) -> list[str]:
    """List the latent sites with finitely many values that come before some evidence."""
    names = list(run.seen)
    while names and names[-1] not in run.evidence and names[-1] not in run.equations:
        names.pop()
    # A reparametriser moves data to other sites without the Jacobian, which would weigh the cases wrongly.
    return [
        name
        for name in ([] if run.reparametrised else map(str, names))
        if name in run.latent and name not in run.sites and (name in run.marked or not only_marked)
        if unwrapped(run.latent[name].distribution).has_enumerate_support
    ]


def enumerated(run: FactualRun, names: Collection[str]) -> FactualRun:
    """Draw these sites given all the evidence. Returns the run at that draw."""
    handler, query = _Enumeration(run, names), run.query
    try:
        with block_messengers(lambda _: True):
            infer_discrete(handler(query.model), first_available_dim=-1 - handler.batch_dims)()
        scores = handler.checked_scores()
    except (ValueError, RuntimeError, IndexError, TypeError, AssertionError) as error:
        raise ValueError(
            f"The data depend on latent sites, and enumerating {listing(names)} failed. Give them data, or cover them "
            f"by guide= or posterior_samples=. The cause: {error}"
        ) from error
    if len(run.latent) > len(names):
        # The other latent sites were guessed, so they must not matter in any of the enumerated cases.
        cases = {name: handler.cases[name] for name in names}
        require_independence(FactualRun(replace(query, solved=query.solved | cases))())
    # A gradient in what the posterior depends on would lack that share.
    inputs = [score for score in scores if score.requires_grad]
    for name in names:
        distribution, value, _ = handler.drawn[name]
        query.solved[name] = SiteValue(distribution, guarded(name, value, inputs))
    return FactualRun(query)()


class _Enumeration(Messenger):
    """Shows `infer_discrete` the evidence of a run and the sites to enumerate, in all plates around the query.

    Attributes:
        cases: Each site in the first pass, in which the values to enumerate lie along dimensions of their own.
        drawn: Each site in the second pass, at the draw.
    """

    def __init__(self, run: FactualRun, names: Collection[str]) -> None:
        super().__init__()
        self.run, self.names = run, set(names)
        self.cases: dict[str, SiteValue] = {}
        self.drawn: dict[str, SiteValue] = {}
        units = (CondIndepStackFrame(f"_units{dim}", dim, size, 0, size) for dim, size in run.units.items())
        self.frames = {frame.dim: frame for frame in (*units, *get_plates()) if frame.dim is not None}
        sites = (*run.latent.values(), *run.evidence.values(), *run.equations.values())
        self.batch_dims = max(*(len(site.distribution.batch_shape) for site in sites), *(-dim for dim in self.frames))
        self.minibatches: dict[str, set[str]] = {}

    def _pyro_sample(self, msg: Message) -> None:
        name, run = msg["name"], self.run
        msg["infer"].pop("enumerate", None)
        if site_is_subsample(msg):
            msg["value"] = run.query.subsamples[name]
            return
        if name in run.overruled:
            msg["value"] = run.overruled[name]
        if (computed := computed_value(msg)) is not None:
            if name in run.equations and name not in run.stored:
                delta, value, known = run.equations[name]
                holds = agrees(computed, value) | (False if known is None else ~known)
                pyro.factor(f"{name}_holds", _by_row(~holds, delta.event_dim).logical_not().log())
        elif name in self.names:
            # A mask would replace the prior by a uniform distribution.
            msg["fn"], msg["mask"], msg["value"] = unwrapped(msg["fn"]), None, None
            msg["infer"]["enumerate"] = "parallel"
        elif name in run.seen:
            self._observe(msg)
        msg["infer"].pop(SITE, None)
        if not msg["stop"]:
            self._add_plates(msg)

    def _observe(self, msg: Message) -> None:
        name, run = msg["name"], self.run
        if not msg["is_observed"] or name in run.values or name in run.latent:
            msg["value"], msg["is_observed"] = (run.sites.get(name) or run.latent[name]).value.clone(), True
        known: Any = run.evidence[name].known if name in run.evidence else False
        if known is False:
            msg["stop"] = True
            return
        # The run has decided which masks count.
        entries = innermost(msg["fn"])
        entries = entries if known is None else MaskedDistribution(entries, _by_row(known, len(entries.event_shape)))
        msg["fn"], msg["mask"] = Independent(entries, len(msg["fn"].event_shape) - len(entries.event_shape)), None

    def _add_plates(self, msg: Message) -> None:
        own = {frame.dim: frame for frame in msg["cond_indep_stack"] if frame.dim is not None}
        added = [frame for dim, frame in self.frames.items() if dim not in own]
        msg["cond_indep_stack"] = (*added, *msg["cond_indep_stack"])
        sizes = ((abs(frame.size),) + (1,) * (-dim - 1) for dim, frame in (self.frames | own).items())
        shape = torch.Size(np.broadcast_shapes(msg["fn"].batch_shape, *sizes))
        if shape.numel() > _MOST_CASES:
            raise ValueError(f"Site {msg['name']!r} depends on too many combinations of them.")
        if msg["name"] in self.names:
            msg["fn"] = msg["fn"].expand(shape)
        self.minibatches[msg["name"]] = {f.name for f in msg["cond_indep_stack"] if f.full_size not in (None, f.size)}

    def _pyro_post_sample(self, msg: Message) -> None:
        site = self.drawn[msg["name"]] = SiteValue(msg["fn"], msg["value"])
        self.cases.setdefault(msg["name"], site)

    def checked_scores(self) -> list[Tensor]:
        """Return the log-probabilities that were summed over. Those at the draw must be among them."""
        scores, shared = [], set.intersection(*(self.minibatches[name] for name in self.names))
        for name in (*self.names, *self.run.evidence):
            if name not in self.minibatches:
                continue
            cases, drawn = (site.distribution.log_prob(site.value) for site in (self.cases[name], self.drawn[name]))
            is_found, extra = torch.isclose(cases, drawn, 1e-3, 1e-3, equal_nan=True), cases.dim() - self.batch_dims
            if not (is_found.flatten(0, extra - 1).any(0) if extra > 0 else is_found).all():
                raise ValueError(f"Site {name!r} does not broadcast over their values, as Pyro's enumeration needs.")
            if extra > 0 and (plates := self.minibatches[name] - shared):
                raise ValueError(f"Not all of them lie in {listing(sorted(plates))}, which holds only a minibatch.")
            scores += [cases] * (extra > 0)
        return scores


def _by_row(marks: Tensor, event_dim: int) -> Tensor:
    return marks.flatten(-event_dim).any(-1) if event_dim else marks
