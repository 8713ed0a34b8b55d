"""One run of a model at the data, unseen by outer handlers."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.distributions import Delta, MaskedDistribution, NanMaskedNormal, Unit
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, Normal, constraints

from pyro_causalnf.handlers.deterministic import computed_value
from pyro_causalnf.handlers.messengers import SiteHandler
from pyro_causalnf.handlers.randomness import RandomnessWatch
from pyro_causalnf.handlers.site import SITE, Message, Site, wide_dims
from pyro_causalnf.handlers.snapshot import snapshot
from pyro_causalnf.handlers.sources import FactualSite, UnscoredSite
from pyro_causalnf.handlers.stack import PARENTS, supplied_value
from pyro_causalnf.interventions import as_tensor, broadcast, moves_with_parents, require_possible, support_of
from pyro_causalnf.noise.wrappers import representative

__all__ = ["DrawShapeError", "FactualRun", "Query", "SiteValue"]


class SiteValue(NamedTuple):
    """A site's distribution and value. `known` marks the entries that are not draws from the prior; None means all."""

    distribution: Any
    value: Tensor
    known: Tensor | None = None


@dataclass
class Query:
    """What all runs of one query share.

    Attributes:
        model: The model, with its arguments.
        data: The user's values by site.
        posterior: One draw of latent sites, from a guide or from samples.
        subsamples: The indices of each plate.
        mask: The mask of the handlers around the query.
        solved: Latent sites, as far as they have been solved for or enumerated.
    """

    model: Callable[[], Any]
    data: Mapping[str, Any]
    posterior: dict[str, Tensor] = field(default_factory=dict)
    subsamples: dict[str, Tensor] = field(default_factory=dict)
    mask: Any = None
    solved: dict[str, SiteValue] = field(default_factory=dict)


class DrawShapeError(ValueError):
    """A draw from the posterior does not have its site's shape."""


class _Stop(Exception):
    pass


class FactualRun(SiteHandler):
    """Runs the model at the data, and sorts its sites by what is known of them.

    Args:
        query: The model and the data.
        guesses: In a rerun, values for latent sites. Others are drawn from their prior.
        skipped: In a rerun, the values of sites that need no second look.
        until: A deterministic site at which to stop.

    Attributes:
        sites: The sites with a value to abduct from.
        observed: The names of those that have data, in some entries at least.
        latent: The sites with entries that were guessed.
        marked: The names of those that ask for enumeration.
        evidence: The sites and factors whose likelihood must not depend on a guess.
        equations: The deterministic sites that have data. Their Delta holds what the model computed.
        stored: The names of those whose data come from an outer handler, and so may be out of date.
        overruled: The data at sites that an inner `do` sets.
        reparametrised: The sites whose data a reparametriser moved to other sites.
        units: The sizes of the batch dimensions that the data added. Each position along them is a unit.
        is_random: Whether the model drew random numbers outside its sites.
    """

    def __init__(
        self,
        query: Query,
        guesses: Mapping[str, Tensor] | None = None,
        skipped: Mapping[str, Tensor] | None = None,
        until: str | None = None,
    ) -> None:
        super().__init__(query.data, strict=False)
        self.query, self.guesses, self.skipped, self.until = query, guesses or {}, skipped or {}, until
        self.sites: dict[str, FactualSite] = {}
        self.observed: list[str] = []
        self.latent: dict[str, SiteValue] = {}
        self.marked: set[str] = set()
        self.evidence: dict[str, SiteValue] = {}
        self.equations: dict[str, SiteValue] = {}
        self.stored: set[str] = set()
        self.overruled: dict[str, Tensor] = {}
        self.reparametrised: set[str] = set()
        self.units: dict[int, int] = {}
        self.is_random = self.is_complete = self.has_guessed = self._has_own_code = False
        self._declared: dict[str, Any] = {}
        self._drawn_plates: set[str] = set()
        self.watch = RandomnessWatch() if guesses is None else None

    def __call__(self) -> "FactualRun":  # type: ignore[override]
        with self:
            self.query.model()
        self.is_complete = True
        self.is_random = self._has_own_code and self.watch is not None and self.watch.has_seen_draws()
        return self

    def rerun(self, guesses: Mapping[str, Tensor], until: str | None = None) -> "FactualRun":
        """Run again with other guesses for some latent sites. If the model is undefined there, the run ends early."""
        guesses = {name: guesses.get(name, site.value) for name, site in self.latent.items()}
        doubtful = set(self.doubtful())
        skipped = {name: site.value for name, site in self.sites.items() if name not in doubtful}
        skipped |= {name: value for name, value in guesses.items() if name not in self.sites}
        run = FactualRun(self.query, guesses, skipped, until)
        run.units |= self.units
        with np.errstate(all="ignore"), suppress(_Stop, ValueError, ArithmeticError, IndexError, RuntimeError):
            run()
        return run

    def doubtful(self) -> list[str]:
        """List the sites that a guess or a stray random number could reach."""
        names = list(self._declared)
        return names if self.is_random else list(dropwhile(lambda name: name not in self.latent, names))

    def graph_rules_out_dependence(self) -> bool:
        """Whether all sites from the first guess on belong to one model, by whose graph no evidence reads a guess."""
        later = {name: self._declared[name] for name in self.doubtful()}
        if None in later.values() or len({model for model, _ in later.values()}) > 1:
            return False
        known = {id(site.value) for name, site in self.sites.items() if name not in self.latent}
        return all(id(parent) in known for name in later if name in self.evidence for parent in later[name][1])

    def needs(self, name: str) -> bool:
        return True

    def handle(self, msg: Message) -> None:
        name, msg["stop"] = msg["name"], True
        declared = self._declared[name] = msg["infer"].pop(PARENTS, None)
        inner = msg["infer"].pop(SITE, None)
        if name in self.skipped and not (
            name in self.guesses and (msg["is_observed"] or computed_value(msg) is not None)
        ):
            msg["value"] = self.skipped[name].clone()
            self.has_guessed |= name in self.guesses
            return
        self._has_own_code = self._has_own_code or (inner is None and not hasattr(msg["fn"], "mechanism"))
        if inner is not None and not msg["is_observed"]:
            msg["value"] = inner.given
        site = self.site(msg, self.units)
        if declared is None:
            site.distribution = snapshot(site.distribution)
        if isinstance(msg["fn"], Unit):
            self.evidence[name] = SiteValue(msg["fn"], msg["value"], self._unmasked(msg, site))
        elif site.computed is None:
            self._random_site(msg, site)
        elif inner is not None and inner.interventions and name in self.values:
            # The data say what happened, also at a site that an inner `do` sets to something else.
            msg["value"] = self.overruled[name] = self._converted(inner, self.values[name], is_computed=True)
        elif name not in self.reparametrised:
            self._deterministic_site(msg, site, is_ours=inner is not None)
        if declared is None:
            # The model may write to the value in place.
            msg["value"] = msg["value"].clone()

    def before_reparam(self, msg: Message) -> None:
        """Hand a reparametriser the data, which it then turns into data for its own sites."""
        if msg["name"] in self.values or msg["is_observed"]:
            self._random_site(msg, Site(msg))
            self.reparametrised.add(msg["name"])
            msg["is_observed"] = True
            del self.sites[msg["name"]]

    def _random_site(self, msg: Message, site: Site) -> None:
        name, distribution = site.name, site.distribution
        is_data = name in self.values or msg["is_observed"]
        given = self.values.get(name, msg["value"])
        if given is None:
            given = self._posterior_draw(site) if name in self.query.posterior else self._supplied(name)
        known = self._unmasked(msg, site, msg["fn"]) if is_data else None
        is_unscored = known is False and name not in self.values
        known = known if isinstance(known, Tensor) else None
        value = None if given is None else self._converted(site, given, known)
        if name in self.query.solved:
            _, value, known = self.query.solved[name]
        if value is None or (known is not None and not known.all()):
            guess = self.guesses[name] if name in self.guesses else self._draw(distribution)
            value = guess if value is None else torch.where(known, value, guess.to(value.dtype))  # type: ignore[arg-type]
            self.latent[name], self.has_guessed = SiteValue(distribution, value, known), True
            if msg["infer"].get("enumerate"):
                self.marked.add(name)
        msg["value"] = value
        if given is not None or name in self.query.solved:
            self.sites[name] = (UnscoredSite if is_unscored else FactualSite)(name, distribution, value)
            if not is_unscored:
                self.evidence[name] = SiteValue(distribution, value, known)
                self.observed += [name] * (is_data or name in self.query.solved)

    def _supplied(self, name: str, replayed: bool = True) -> Any:
        """Return the value that the posterior or an enclosing handler holds for a site, or None."""
        if name in self.query.posterior:
            return self.query.posterior[name]
        return supplied_value(name, replayed) if self.outer else None

    def _posterior_draw(self, site: Site) -> Tensor:
        """Unlike data, a draw must have its site's shape. Other sizes would be chains, or rows of another table."""
        name, draw, distribution = site.name, self.query.posterior[site.name], site.distribution
        shape, event_dim = distribution.batch_shape + distribution.event_shape, len(distribution.event_shape)
        # `Predictive` pads its samples with dimensions of size one.
        while draw.dim() > len(shape) and len(draw) == 1:
            draw = draw[0]
        value = site.subsampled(draw, event_dim)
        if (1,) * (len(shape) - value.dim()) + value.shape != shape:
            raise DrawShapeError(
                f"A posterior draw of {name!r} has shape {tuple(draw.shape)}, but the site has {tuple(shape)}. Infer "
                "it from the same rows, and put the draws on the first axis."
            )
        for dim, plate in site.plates.items():
            rows = draw.shape[dim - event_dim] if draw.dim() >= event_dim - dim else None
            if plate.name in self._drawn_plates and rows == plate.size != plate.full_size:
                raise ValueError(
                    f"The posterior of {name!r} is for an unknown minibatch of {plate.name!r}. Pass a guide that has "
                    "this plate, or samples for all rows."
                )
        return value

    def _draw(self, distribution: Distribution) -> Tensor:
        return distribution.sample() if self.watch is None else self.watch.excusing(distribution.sample)

    def _deterministic_site(self, msg: Message, site: Site, is_ours: bool) -> None:
        name, delta, given = site.name, site.distribution, msg["value"]
        if not msg["infer"].get("_deterministic") and isinstance(msg["fn"], Delta) and msg["fn"].log_density.any():
            self.evidence[name] = SiteValue(Unit(msg["fn"].log_density), delta.v.new_empty(0))
        if name in self.values:
            given = self.values[name]
        elif given is None or _is_view(given, site.computed):
            # A stored value matters only if it can tell of a latent site, and only if it is for these rows.
            given = self._supplied(name, replayed=False) if self.has_guessed and not is_ours else None
            given = None if given is None else as_tensor(name, given)
            given = given.reshape(delta.v.shape) if given is not None and given.numel() == delta.v.numel() else None
            self.stored.add(name)
        msg["value"] = delta.v
        if given is not None:
            # `pyro.deterministic` masks its own Delta, which says nothing of the data.
            known = self._unmasked(msg, site, None if msg["infer"].get("_deterministic") else msg["fn"])
            known = known if isinstance(known, Tensor) else None
            value = self._converted(site, given, known, is_computed=True)
            value = value if known is None else torch.where(known, value, delta.v)
            self.equations[name] = SiteValue(delta, value, known)
            if name not in self.stored:
                msg["value"] = value
        if name == self.until:
            raise _Stop

    def _unmasked(self, msg: Message, site: Site, distribution: Any = None) -> Any:
        """Combine all masks on a site into None, False, or a tensor that broadcasts with its value."""
        has_none = msg["mask"] is None and self.query.mask is None and type(msg["scale"]) is float
        if has_none and not _can_mask(distribution.__class__):
            return None
        masks = [(mask, len(site.distribution.event_shape)) for mask in (msg["mask"], self.query.mask)]
        if isinstance(msg["scale"], Tensor) and not msg["scale"].all():
            masks.append((msg["scale"] != 0, len(site.distribution.event_shape)))
        while isinstance(distribution, MaskedDistribution | Independent):
            masks.append((getattr(distribution, "_mask", None), len(distribution.event_shape)))
            distribution = distribution.base_dist
        if isinstance(distribution, NanMaskedNormal):
            masks.append((~as_tensor(site.name, self.values.get(site.name, msg["value"])).isnan(), 0))
        known: Any = False if any(mask is False for mask, _ in masks) else None
        if known is False and site.name not in self.values:
            return False
        for mask, event_dim in masks:
            if isinstance(mask, Tensor):
                mask = mask[(..., *[None] * event_dim)]
                known = mask & known if isinstance(known, Tensor) else mask
        return known

    def _converted(self, site: Site, given: Any, known: Tensor | None = None, is_computed: bool = False) -> Tensor:
        """Check data for a site, and give it the site's minibatch, shape and dtype."""
        name, distribution, value = site.name, site.distribution, as_tensor(site.name, given)
        batch, event = distribution.batch_shape, distribution.event_shape
        if value.shape != (shape := batch + event):
            value = site.subsampled(value, len(event))
            shape = broadcast(name, value.shape, shape)
            rows = shape[: len(shape) - len(event)]
            self.units |= {dim: rows[dim] for dim in wide_dims(rows) - wide_dims(batch)}
        if known is not None:
            # Padding may be anything, NaN included.
            value = torch.where(known, value, self._draw(distribution))
            shape = broadcast(name, value.shape, shape)
        example = representative(distribution)
        support = constraints.real if is_computed else support_of(example)
        # A support may move with a guess. The likelihood then does too, which is the better complaint.
        support = constraints.real if self.has_guessed and moves_with_parents(support) else support
        require_possible(f"The data for {name!r} holds", _expanded(value, shape), support)
        # A hand-written real site follows the precision of its data. Others take the dtype of their own values.
        if hasattr(example, "like"):
            value = value.to(example.like)
        elif not (isinstance(given, Tensor) and value.is_floating_point()) or isinstance(example, Categorical):
            try:
                value = value.to(example.loc if isinstance(example, Normal) else self._draw(example))
            except NotImplementedError:
                # A likelihood need not be able to sample.
                value = value.to(torch.get_default_dtype())
        return _expanded(value, shape)

    def _pyro_sample(self, msg: Message) -> None:
        if not site_is_subsample(msg):
            return super()._pyro_sample(msg)
        name, msg["stop"] = msg["name"], True
        if msg["value"] is None:
            msg["value"] = self.query.subsamples[name] if name in self.query.subsamples else self._supplied(name)
        if msg["value"] is None:
            msg["value"] = self._draw(msg["fn"])
            self._drawn_plates.add(name)
        self.query.subsamples[name] = msg["value"]

    def _pyro_get_init_messengers(self, msg: Message) -> None:
        super()._pyro_get_init_messengers(msg)
        msg["stop"] = True

    def _pyro_is_counterfactual(self, msg: Message) -> None:
        msg["value"] = True


@cache
def _can_mask(family: type) -> bool:
    return issubclass(family, MaskedDistribution | Independent | NanMaskedNormal)


def _expanded(value: Tensor, shape: torch.Size) -> Tensor:
    return value if value.shape == shape else value.expand(shape)


def _is_view(given: Any, value: Any) -> bool:
    return isinstance(given, Tensor) and given.data_ptr() == value.data_ptr()
