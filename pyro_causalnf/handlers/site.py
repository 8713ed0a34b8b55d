"""One sample statement and everything our handlers ask of it.

Each handler only adds its request to the site and calls `resolve`, so `do` and `exogenous` commute.
"""

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import pyro
import torch
from pyro.distributions import Delta
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.runtime import get_plates
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.errors import warn
from pyro_causalnf.handlers.deterministic import as_delta, computed_value
from pyro_causalnf.handlers.pushforward import Pushforward
from pyro_causalnf.handlers.sources import GivenNoise, Source
from pyro_causalnf.handlers.vector import IntervenedVector
from pyro_causalnf.interventions import Intervention, as_tensor, broadcast, intervened_value, is_function
from pyro_causalnf.noise import from_noise, sample_noise, with_rule

__all__ = ["SITE", "Message", "Site", "SiteIntervention", "wide_dims"]

Message: TypeAlias = Any
SiteIntervention: TypeAlias = Intervention | Mapping[Hashable, Intervention]
"""An intervention on a whole site, or a dict of them by column."""

SITE = "causal_site"
"""The key of a message's `infer` dict under which its `Site` travels."""


class Site:
    """A sample statement as the model made it, broadcast to all enclosing plates.

    Args:
        msg: The statement's message.
        units: The sizes of batch dimensions that no plate declares.
        is_outermost: No plate encloses the handler, so the message lists them all, which is quicker than asking.

    Attributes:
        computed: The value that the model computed, if the site is deterministic. Plates do not expand it.
        source: Fixes the site's noise.
        interventions: From the innermost handler to the outermost. Each acts on the result of the one before.
        shared_dims: Batch dimensions along which a fresh draw must use one noise.
        scenario_dims: Batch dimensions that the interventions added.
        fixed: The site's value, if nothing is left to chance.
    """

    def __init__(self, msg: Message, units: dict[int, int] | None = None, is_outermost: bool = False) -> None:
        self.name: str = msg["name"]
        # Outer plates have not seen the message yet, but a value that is set now must already fill them.
        frames = msg["cond_indep_stack"] if is_outermost else get_plates()
        self.plates = {frame.dim: frame for frame in frames if frame.dim is not None and frame.full_size is not None}
        self.given = None if msg["value"] is None else as_tensor(self.name, msg["value"])
        self.was_observed: bool = msg["is_observed"]
        self.computed = computed_value(msg)
        self.source: Source | None = None
        if self.computed is None:
            shape = torch.Size(msg["fn"].batch_shape)
            for dim, frame in () if is_outermost else self.plates.items():
                # A plate without a size has the size -1.
                shape = broadcast(self.name, shape, (abs(frame.size),) + (1,) * (-dim - 1))
            self.distribution: Any = _expanded(msg["fn"], shape)
            if "noise" in msg["infer"]:
                self.distribution = with_rule(self.distribution, msg["infer"]["noise"])
        else:
            sizes = {**(units or {}), **{dim: frame.size for dim, frame in self.plates.items()}}
            self.distribution = as_delta(self.computed, len(msg["fn"].event_shape), sizes)
            self.source = GivenNoise(self.name, self.computed)
        self.interventions: list[SiteIntervention] = []
        self.shared_dims: set[int] = set()
        self.scenario_dims: set[int] = set()
        self.fixed: Tensor | None = None

    @classmethod
    def of(cls, msg: Message) -> "Site":
        if SITE not in msg["infer"]:
            msg["infer"][SITE] = cls(msg)
        return msg["infer"][SITE]

    def subsampled(self, value: Any, event_dim: int) -> Any:
        """Pick the current minibatch from a tensor that spans a whole subsampled plate."""
        if isinstance(value, Tensor):
            rows = value.shape[: max(0, value.dim() - event_dim)]
            for dim, frame in self.plates.items():
                if len(rows) >= -dim and rows[dim] == frame.full_size != frame.size:
                    return pyro.subsample(value, event_dim=event_dim)
        return value

    def resolve(self, msg: Message) -> None:
        """Rewrite the message. A site with nothing left to chance becomes an observed, masked Delta."""
        distribution, value, is_fixed = self._intervened()
        is_observed = is_fixed or (value is not None and self.was_observed)
        if value is None:
            value = self._draw(distribution)
            if any(isinstance(step, Distribution) for step in self.interventions):
                # The new distribution may draw a value that the site cannot take, or one of another dtype.
                value = intervened_value(self.name, value, self.distribution.sample(), self.distribution)
        rows = broadcast(self.name, self._rows(value), self.distribution.batch_shape)
        # An untouched value stays the same object, which tells its children that nothing moved.
        value = (
            value if value.shape == rows + distribution.event_shape else value.expand(rows + distribution.event_shape)
        )
        if is_fixed and not hasattr(distribution, "mechanism") and not hasattr(distribution, "domain"):
            # A hand-written model may write to the value in place, and it may be the user's own tensor.
            value = value.clone()
        batch = self.distribution.batch_shape
        added = set() if rows == batch else wide_dims(rows) - wide_dims(batch)
        if added and self.interventions:
            natural = self.source.like(self.distribution) if self.source else self.given
            self.scenario_dims = added - (set() if natural is None else wide_dims(self._rows(natural)))
        if added:
            # Undeclared, these dimensions would collide with the one that a parallel Predictive adds.
            declared = {frame.dim for frame in msg["cond_indep_stack"]}
            frames = (CondIndepStackFrame(f"_batch{dim}", dim, rows[dim], 0) for dim in sorted(added - declared))
            msg["cond_indep_stack"] = (*frames, *msg["cond_indep_stack"])
        msg["fn"] = _unscored(value, len(distribution.event_shape)) if is_fixed else _expanded(distribution, rows)
        msg["value"], msg["is_observed"] = value, is_observed
        self.fixed = value if is_fixed else None

    def restore(self, msg: Message) -> None:
        """Undo an outer handler's value for a fixed site, so that the order of the two handlers does not matter."""
        if msg["name"] != self.name:
            # That is how `poutine.do` marks its intervention.
            self.fixed = None
        if self.fixed is not None and msg["value"] is not self.fixed:
            self.warn_if_other(msg["value"])
            msg["value"] = self.fixed

    def warn_if_other(self, value: Any) -> None:
        if self.fixed is not None and value is not None:
            other = as_tensor(self.name, value, self.fixed.device)
            if not torch.isclose(other.double(), self.fixed.double()).all():
                warn(
                    f"An outer handler gives site {self.name!r} another value than the one it is fixed to. The model "
                    "keeps the fixed one. Leave the site out of that handler's data."
                )

    def _intervened(self) -> tuple[Distribution, Tensor | None, bool]:
        """Return the site's distribution, its value unless one must be drawn, and whether that value is fixed."""
        distribution, source, is_fixed = self.distribution, self.source, False
        value = given = None if source else self.given
        for step in self.interventions:
            if isinstance(step, Distribution):
                distribution, value, source, is_fixed = self._replacement(step), given, None, False
            elif isinstance(step, Mapping):
                distribution = IntervenedVector(
                    distribution, {name: self.subsampled(item, 0) for name, item in step.items()}
                )
                value = None if value is None else distribution.overwrite(value)
            elif is_function(step) and value is None and source is None:
                distribution = Pushforward(self.name, distribution, step)
            else:
                if source:
                    value = source.under(distribution) if is_function(step) else source.like(distribution)
                natural = self._natural(distribution, value)
                value = intervened_value(
                    self.name, self.subsampled(step, len(distribution.event_shape)), natural, self.distribution
                )
                # Only the shape is read, or `render_model` would draw the old parents' edges to the children.
                value = value.expand(broadcast(self.name, value.shape, natural.shape))
                source, is_fixed = None, True
        return (distribution, source.under(distribution), True) if source else (distribution, value, is_fixed)

    def _natural(self, distribution: Distribution, value: Tensor | None) -> Tensor:
        if value is None:
            # Also when it is not read: the draw keeps later sites' random numbers the same as without the handler.
            return distribution.sample()
        return value.expand(broadcast(self.name, value.shape, self.distribution.batch_shape + distribution.event_shape))

    def _replacement(self, distribution: Distribution) -> Distribution:
        if distribution.event_shape != self.distribution.event_shape:
            raise ValueError(
                f"Site {self.name!r} has event shape {tuple(self.distribution.event_shape)}, "
                f"but the distribution given for it has {tuple(distribution.event_shape)}."
            )
        rows = self._rows(self.source.like(self.distribution)) if self.source else self.distribution.batch_shape
        rows = broadcast(self.name, rows, self.distribution.batch_shape)
        # A batch of distributions is a batch of scenarios, which share their noise.
        self.shared_dims |= wide_dims(distribution.batch_shape) - wide_dims(rows)
        return _expanded(distribution, broadcast(self.name, distribution.batch_shape, rows))

    def _draw(self, distribution: Distribution) -> Tensor:
        shared = (self.shared_dims & wide_dims(distribution.batch_shape)).difference(self.plates)
        if not shared:
            return distribution.rsample() if distribution.has_rsample else distribution.sample()
        shape = [
            1 if dim in shared else distribution.batch_shape[dim] for dim in range(-len(distribution.batch_shape), 0)
        ]
        return from_noise(distribution, sample_noise(distribution, torch.Size(shape)))

    def _rows(self, value: Tensor) -> torch.Size:
        return value.shape[: max(0, value.dim() - len(self.distribution.event_shape))]


def wide_dims(shape: torch.Size) -> set[int]:
    """Return the dimensions, counted from the right, whose size is not one."""
    return {dim for dim in range(-len(shape), 0) if shape[dim] != 1}


def _expanded(distribution: Distribution, shape: torch.Size) -> Distribution:
    return distribution if distribution.batch_shape == shape else distribution.expand(shape)


def _unscored(value: Tensor, event_dim: int) -> Distribution:
    """Return a masked Delta. Its mask spares it a log-density for each row."""
    return Delta(value, value.new_zeros(()), event_dim, validate_args=False).mask(False)
