"""Solves deterministic sites that have data, such as y = f(t, u), for their latent noise.

The model is only ever run, never inspected, so f may be any code. It must be one-to-one in u, entry by entry.
"""

from collections.abc import Callable
from functools import cache, reduce
from itertools import zip_longest
from typing import NoReturn

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from pyro_causalnf.handlers.dependence import changed_entries, draws_of, extremes, halves
from pyro_causalnf.handlers.factual import FactualRun, SiteValue
from pyro_causalnf.interventions import require_possible, support_of
from pyro_causalnf.noise.wrappers import innermost

__all__ = ["agrees", "require_consistency", "solved"]

# Where to look for a root, in standard deviations of the prior from its median. A function must be monotone on these.
_GRID = (-1e6, -1e3, -30, -8, *(quarter / 4 for quarter in range(-16, 17)), 8, 30, 1e3, 1e6)
# A root is unique if the function moves within this many standard deviations on either side.
_FLAT = 0.05
# Enough for bisection alone to reach a root of 1e-40.
_MOST_STEPS = 200
# Data agree with the model to five digits, which single precision keeps through a few operations.
_TOLERANCE = 2e-5

_Function = Callable[[Tensor], Tensor]


def solved(run: FactualRun) -> FactualRun:
    """Solve for each latent entry that is the only unknown of a deterministic site. Returns the run at the roots."""
    pending = list(run.equations)
    while run.latent and (step := _next_step(run, pending)):
        name, unknown, entries = step
        run.query.solved[unknown] = _Equation(run, name, unknown, entries).solution()
        run = FactualRun(run.query)()
    return run


def require_consistency(run: FactualRun) -> None:
    """Raise if the data at a deterministic site are not what the model computes from the other data."""
    for name, (delta, value, _) in run.equations.items():
        if name not in run.stored and not (holds := agrees(delta.v, value)).all():
            given, computed = (x.expand(holds.shape)[~holds][0].item() for x in (value, delta.v))
            raise ValueError(
                f"The data for {name!r} holds {given:g}, but the site is deterministic and the other data make it "
                f"{computed:g}. Leave it out of the data, or give it noise."
            )


def agrees(computed: Tensor, given: Tensor) -> Tensor:
    """Mark the entries at which data are what the model computes, up to rounding."""
    if not computed.is_floating_point():
        return computed == given
    size = given.detach().double().abs()
    return (computed - given).abs() <= _TOLERANCE * (size + size.mean() + 0.5)


@torch.no_grad()
def _next_step(run: FactualRun, pending: list[str]) -> tuple[str, str, Tensor] | None:
    """Find a deterministic site, a latent site, and the entries of the first that depend on that latent site alone.

    Sites that turn out to depend on no latent site leave `pending`.
    """
    order, ends = list(run.seen), cache(lambda unknown: extremes(run.latent[unknown]))
    for name in [name for name in pending if name in run.equations]:
        delta, value, known = run.equations[name]
        moved = {}
        for unknown in (unknown for unknown in run.latent if order.index(unknown) < order.index(name)):
            others = (_computed(run, name, unknown, end) for end in ends(unknown))
            changes = [changed_entries(delta.v, other) for other in others if other.shape == delta.v.shape]
            moved[unknown] = reduce(torch.logical_or, changes, torch.zeros_like(value, dtype=torch.bool))
        if not any(entries.any() for entries in moved.values()):
            pending.remove(name)
        for unknown, entries in moved.items():
            entries = entries & (sum(moved.values()) == 1) & (True if known is None else known)
            if entries.any():
                return name, unknown, entries
    return None


def _computed(run: FactualRun, name: str, unknown: str, guess: Tensor) -> Tensor:
    """Return what the model computes for a site at a guess, or NaN if it is undefined there."""
    equations = run.rerun({unknown: guess}, until=name).equations
    return equations[name].distribution.v if name in equations else torch.tensor(torch.nan, device=guess.device)


class _Equation:
    """Some entries of a deterministic site with data, as a function of the one latent site that they depend on."""

    def __init__(self, run: FactualRun, name: str, unknown: str, entries: Tensor) -> None:
        self.run, self.name, self.unknown, self.entries = run, name, unknown, entries
        self.site, (delta, self.target, _) = run.latent[unknown], run.equations[name]
        self.prior, event_dim = innermost(self.site.distribution), len(self.site.distribution.event_shape)
        # A latent site outside all plates has a value for each unit of the data.
        units = [run.units.get(dim, 1) for dim in range(min(run.units, default=0), 0)] + [1] * event_dim
        self.start = self.site.value.detach() * self.site.value.new_ones(units)
        # A scalar may bear on a whole vector.
        added = max(0, min(len(delta.event_shape) - event_dim, entries.dim() - self.start.dim()))
        self.aligned = self.start.shape + (1,) * added

    def __call__(self, guess: Tensor) -> Tensor:
        return _computed(self.run, self.name, self.unknown, guess.to(self.start.dtype))

    def total(self, values: Tensor) -> Tensor:
        """Add up, for each entry of the latent site, the values at the entries that depend on it."""
        return torch.where(self.entries, values, 0).sum_to_size(self.aligned).reshape(self.start.shape)

    def misses(self, guess: Tensor) -> Tensor:
        return self.total(~agrees(self(guess), self.target)) > 0

    def solution(self) -> SiteValue:
        with torch.no_grad():
            if not self._is_elementwise():
                self._refuse(f"its entries do not each depend on the matching entry of {self.unknown!r} alone")
            wanted = self.total(self.entries) > 0
            if self.prior.event_shape and not (wanted.all() and support_of(self.prior) is constraints.real_vector):
                self._refuse(f"the entries of {self.unknown!r} depend on each other")
            root, is_unique = self._enumerate() if self.prior.has_enumerate_support else self._search(wanted)
            root = torch.where(wanted, root.to(self.start.dtype), self.start)
            if self.misses(root).any():
                self._refuse(f"no value of {self.unknown!r} gives those data")
            if (wanted & ~is_unique).any():
                self._refuse(f"several values of {self.unknown!r} give those data")
        require_possible(f"The data for {self.name!r} need {self.unknown!r} to be", root, support_of(self.prior))
        if torch.is_grad_enabled() and not support_of(self.prior).is_discrete:
            root = self._with_gradient(root, wanted)
        return SiteValue(self.site.distribution, root, wanted if self.site.known is None else wanted | self.site.known)

    def _is_elementwise(self) -> bool:
        """Whether moving some entries of the latent site leaves the results at all other entries as they were."""
        pairs = zip_longest(self.aligned[::-1], self.entries.shape[::-1])
        if any(ours not in (None, 1, theirs) or theirs is None for ours, theirs in pairs):
            return False
        low, high = extremes(self.site)
        before, other = self(self.start), torch.where(self.start == low, high, low)
        for half in halves(self.start.numel()):
            half = half.to(other.device)
            after = self(torch.where(half.reshape(self.start.shape), other, self.start))
            if after.shape != before.shape:
                return False
            if (changed_entries(before, after) & self.entries & ~half.reshape(self.aligned)).any():
                return False
        return True

    def _enumerate(self) -> tuple[Tensor, Tensor]:
        """Try every level. Returns a root, and whether it is the only one."""
        levels = torch.stack([level.expand(self.start.shape) for level in self.prior.enumerate_support(expand=False)])
        fits = torch.stack([~self.misses(level) for level in levels])
        return levels.take_along_dim(fits.long().argmax(0)[None], 0)[0], fits.sum(0) < 2

    def _search(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Bracket a root on a grid and close in on it. Returns it, and whether it is the only one."""
        grid, spread, inside = _grid(self.site, self.prior, self.start)
        values = torch.stack([self(point).double().expand(self.entries.shape) for point in grid])
        rises, falls = (values.diff(dim=0) > 0).any(0), (values.diff(dim=0) < 0).any(0)
        if (rises & falls & self.entries).any():
            self._refuse(f"it is not monotone in {self.unknown!r}")
        self.sign = 1 - 2 * falls.double()
        residuals = torch.stack([self._residual(value) for value in values])
        root = _root(lambda guess: self._residual(self(guess)), grid, residuals, wanted, self.start.dtype)
        root, step = (root.round(), 1) if support_of(self.prior).is_discrete else (root, _FLAT * spread)
        at_root, nearby = self(root), (inside(root - step), inside(root + step))
        is_flat = [(self.total(self(point) != at_root) == 0) & (point != root) for point in nearby]
        return root, ~(is_flat[0] | is_flat[1])

    def _residual(self, computed: Tensor) -> Tensor:
        """It rises with the latent site, and is zero at the root."""
        return self.total(self.sign * (computed.double() - self.target))

    def _with_gradient(self, root: Tensor, wanted: Tensor) -> Tensor:
        """Give a root its gradient in the data and the parameters, by the implicit function theorem."""
        residual = self._residual(self(root))
        if not residual.requires_grad:
            return root
        point = root.clone().requires_grad_()
        moved = self._residual(self(point)).sum()
        (slope,) = torch.autograd.grad(moved, point, allow_unused=True) if moved.requires_grad else (None,)
        if slope is None:
            # The model reads the site where autograd cannot follow, so a central difference stands in.
            move = torch.finfo(root.dtype).eps ** (1 / 3) * (1 + root.abs())
            slope = (self._residual(self(root + move)) - self._residual(self(root - move))).detach() / (2 * move)
        step = (residual - residual.detach()) / torch.where(wanted & (slope != 0), slope, 1.0)
        return root - step.to(root.dtype)

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(
            f"Cannot recover {self.unknown!r} from the data for {self.name!r}: {reason}. Add data for "
            f"{self.unknown!r}, or give cnf.counterfactual a guide= or posterior_samples=."
        )


def _grid(site: SiteValue, inner: Distribution, like: Tensor) -> tuple[Tensor, Tensor, _Function]:
    """Return increasing points across a site's support, their scale, and the function that clamps to the support."""
    draws, support = draws_of(site, least=16).double(), support_of(inner)
    centre = draws.median(0).values
    spread = (draws - centre).abs().median(0).values * 1.5
    spread = spread.clamp(min=1.0 if support.is_discrete else 1e-30)
    low, high = (
        torch.as_tensor(getattr(support, bound, default)).detach().to(centre)
        for bound, default in (("lower_bound", -torch.inf), ("upper_bound", torch.inf))
    )

    def inside(point: Tensor) -> Tensor:
        return point.clamp(low, high).expand(like.shape)

    return torch.stack([inside(centre + distance * spread) for distance in _GRID]), spread, inside


def _root(function: _Function, grid: Tensor, values: Tensor, wanted: Tensor, dtype: torch.dtype) -> Tensor:
    """Find where an increasing function is zero, by the Illinois method, from its values on a grid."""
    # Where the function is undefined, it counts as infinite on that side of the points at which it is defined.
    is_before = (~values.isnan()).cumsum(0) == 0
    values = torch.where(values.isnan(), torch.where(is_before, -torch.inf, torch.inf), values)
    above = (values < 0).sum(0, keepdim=True).clamp(1, len(grid) - 1)
    (low, f_low), (high, f_high) = ([x.gather(0, at)[0] for x in (grid, values)] for at in (above - 1, above))
    best = torch.where(f_low.abs() < f_high.abs(), low, high)
    error, was_low = torch.minimum(f_low.abs(), f_high.abs()), None
    active = wanted & (f_low < 0) & (f_high > 0)
    for step in range(_MOST_STEPS):
        if not active.any():
            break
        secant = (low - f_low * (high - low) / (f_high - f_low)).to(dtype).double()
        # Every third step bisects, which bounds the work on a steep function.
        is_useful = (secant > low) & (secant < high) & (step % 3 < 2)
        point = torch.where(is_useful, secant, ((low + high) / 2).to(dtype).double())
        value = function(point)
        active = active & (point > low) & (point < high) & (value != 0)
        best, error = torch.where(value.abs() < error, point, best), torch.fmin(value.abs(), error)
        is_low = torch.where(value.isnan(), f_low.isinf(), value < 0)
        value = torch.where(value.isnan(), torch.where(is_low, -torch.inf, torch.inf), value)
        kept = 1.0 if was_low is None else torch.where(is_low == was_low, 0.5, 1.0)
        low, f_low = torch.where(is_low, point, low), torch.where(is_low, value, f_low * kept)
        high, f_high = torch.where(is_low, high, point), torch.where(is_low, f_high * kept, value)
        was_low = is_low
    return best
