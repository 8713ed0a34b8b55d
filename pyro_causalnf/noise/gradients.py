"""Gives the value of a node what the gradient of an average needs: the discrete draws behind it, and their scores."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import ref

import torch
from pyro.distributions import Empirical, Normal
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from pyro_causalnf.noise.deferred import Deferred
from pyro_causalnf.noise.estimators import Draw, Draws
from pyro_causalnf.noise.protocol import from_noise, to_noise
from pyro_causalnf.noise.scores import Transition, transition
from pyro_causalnf.noise.traced import MOST_WORLDS, Traced, in_world, merged, moved, plain, worlds_of
from pyro_causalnf.noise.wrappers import innermost
from pyro_causalnf.seeding import seeded

__all__ = [
    "changed",
    "given_noise",
    "guarded",
    "guarded_like",
    "inputs_of",
    "is_guarded",
    "is_reached",
    "is_stepped",
    "leaves",
    "sampled",
]

_PLAIN = frozenset({bool, int, float, str, type(None), torch.Size})
# Fewer ties than this share of the rows are an accident, and cannot move an average.
_FEW_TIES = 1e-3

_UNKNOWN = (
    "whose value is set, or comes from noise of unknown distribution. Let cnf.do or cnf.counterfactual draw the noise, "
    "or compare two settings on the same noise. If you want only a gradient that does not cross the node, ask "
    "torch.autograd.grad for that one, or freeze the weights."
)
_KINK = (
    "at a setting that leaves one of its thresholds where it was in the data. The expected counterfactual has a kink "
    "there. Start from a slightly different setting, or use cnf.do for the average over new rows."
)


def sampled(
    name: str, value: Tensor, distribution: Any, shared: Collection[int] = (), in_place: bool = False
) -> Tensor:
    """Trace a fresh draw from a distribution. Along the batch dimensions in `shared`, its entries share their noise."""
    draws, others = getattr(value, "draws", {}) | _draws_behind(distribution), {}
    bare = _swapped(distribution, plain) if draws else distribution
    if draws and (worlds := worlds_of(_traced_in(distribution))):
        with _aside(name, value), torch.no_grad(), suppress(TypeError, ValueError):
            noise = plain(to_noise(bare, plain(value)))
            others = _in_worlds(worlds, distribution, lambda other: from_noise(other, noise))
    if inputs := inputs_of(distribution, or_unreparametrised=in_place):
        try:
            entries = innermost(bare)
            extra = len(distribution.event_shape) - len(entries.event_shape)
            draw = Draw(name, plain(entries.log_prob(plain(value))), frozenset(dim - extra for dim in shared))
            draws = draws | _own(draw, len(entries.event_shape))
            if len(others) < MOST_WORLDS and is_stepped(bare):
                with _aside(name, value), suppress(TypeError):
                    others |= _neighbour(draw, bare, transition(None, value, bare, plain(value).detach()))
        except (ValueError, NotImplementedError):
            draws = draws | {Draw(name, refused=inputs, reason=_UNKNOWN): ()}
        if in_place:
            _yield_to_pyro(distribution, [*draws][-1])
    return Traced.of(value, draws, others, in_place) if draws else value


def changed(name: str, old: Any, before: Tensor, new: Any, under: Callable[[Any], Tensor]) -> Tensor:
    """Trace a counterfactual value, which `under` gives for the distribution `new`."""
    draws = _draws_behind(new)
    bare = _swapped(new, plain) if draws else new
    after, others = under(bare), {}
    if Draw.alive:
        # Abduction has read the factual value and parents, which may be drawn themselves.
        earlier = merged(_draws_behind(old), getattr(before, "draws", {}))
        draws = merged(getattr(after, "draws", {}) | draws, earlier)
        others = _in_worlds([draw for draw in worlds_of(_traced_in(new)) if draw not in earlier], new, under)
    if after is not before and is_stepped(bare) and (inputs := inputs_of(bare) + inputs_of(old)):
        with _aside(name, after):
            found = transition(_swapped(old, plain), plain(before), bare, plain(after).detach())
        if found is None:
            return guarded(name, Traced.of(after, draws, others), inputs)
        score, ties, event_dim = plain(found.log_prob), plain(found.ties), len(innermost(bare).event_shape)
        has_ties = ties.numel() > _FEW_TIES * score.numel()
        kinks = _kinks(ties, leaves(inputs_of(bare)) ^ leaves(inputs_of(old))) if has_ties else []
        if found.has_moved or kinks:
            rows = before.shape[: before.dim() - event_dim]
            shared = frozenset(dim for dim in range(-score.dim(), 0) if len(rows) < -dim or rows[dim] == 1)
            draw = Draw(name, score, shared, refused=kinks, reason=_KINK)
            draws = draws | _own(draw, event_dim)
            others |= _neighbour(draw, bare, found) if len(others) < MOST_WORLDS else {}
    return Traced.of(after, draws, others) if draws else after


def given_noise(name: str, distribution: Any, noise: Tensor) -> Tensor:
    """Trace the value that a user's noise gives. A discrete node has no chance of jumping then."""
    value = from_noise(distribution, noise)
    if draws := _draws_behind(distribution):
        worlds = [draw for draw in worlds_of(_traced_in(distribution)) if draw not in getattr(noise, "draws", {})]
        others = _in_worlds(worlds, distribution, lambda other: from_noise(other, plain(noise)))
        value = Traced.of(value, merged(getattr(value, "draws", {}) | draws, getattr(noise, "draws", {})), others)
    return guarded(name, value, inputs_of(distribution))


def is_reached(distribution: Any) -> bool:
    """Whether a distribution depends on a discrete draw that has a gradient."""
    return bool(Draw.alive) and bool(_traced_in(distribution))


def guarded(name: str, value: Tensor, inputs: list[Tensor]) -> Tensor:
    """Return a node's value, such that a gradient through it to any of the inputs raises."""
    if not inputs:
        return value
    return Traced.of(
        value,
        getattr(value, "draws", {}) | {Draw(name, refused=inputs, reason=_UNKNOWN): ()},
        getattr(value, "others", None),
    )


def is_guarded(value: object) -> bool:
    return type(value) is Traced


def guarded_like(value: Tensor, parents: Iterable[Any], shifts: Iterable[int] = ()) -> Tensor:
    """Say that each row of a value depends on the same row of its parents, however its mechanism has read them.

    `shifts` holds, for each parent, its number of event dimensions less the value's.
    """
    draws, shifts = Draws(), iter(shifts)
    for parent in parents:
        shift = next(shifts, 0)
        if is_guarded(parent):
            draws = merged(draws, moved(parent.draws, not shift or (lambda axis, shift=shift: axis + shift)))  # type: ignore[misc]
    return (
        Traced.of(value, getattr(value, "draws", {}) | draws, getattr(value, "others", None), is_guarded(value))
        if draws
        else value
    )


def inputs_of(distribution: Any, or_unreparametrised: bool = False) -> list[Tensor]:
    """List the differentiable tensors that decide a discrete value. For any other value the list is empty."""
    if not torch.is_grad_enabled() or not (
        is_stepped(distribution) or (or_unreparametrised and not distribution.has_rsample)
    ):
        return []
    # A deferred distribution that was never computed holds its mechanism and its parents instead.
    holder = vars(distribution).get("base_dist", distribution) if isinstance(distribution, Deferred) else distribution
    return [found for tensor in _tensors(holder) if (found := plain(tensor)).requires_grad]


def leaves(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Return the leaves of autograd's graph that the tensors were computed from."""
    tensors = [plain(tensor) for tensor in tensors]
    found, seen = {tensor for tensor in tensors if tensor.is_leaf}, set()
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            found.update([node.variable] if hasattr(node, "variable") else [])
            nodes += [earlier for earlier, _ in node.next_functions]
    return found


@contextmanager
def _aside(name: str, like: Tensor) -> Iterator[None]:
    """Draw random numbers without advancing the model's, so that asking for a gradient changes no value."""
    with seeded(None), torch.random.fork_rng([]):
        seed = int(torch.randint(2**31, ())) ^ zlib.crc32(name.encode())
    with seeded(seed, like.device):
        yield


def _neighbour(draw: Draw, distribution: Any, found: Transition | None) -> dict[Draw, Tensor]:
    """Give a draw its rate of jumps. Returns the value in the world where it has jumped."""
    if found is None or found.noise is None or found.rate is None:
        return {}
    draw.rate = plain(found.rate)
    return {draw: plain(from_noise(distribution, plain(found.noise))).detach()}


def _in_worlds(worlds: list[Draw], distribution: Any, value_of: Callable[[Any], Tensor]) -> dict[Draw, Tensor]:
    found = {}
    for draw in worlds:
        # The distribution may be undefined there, which must not stop the model.
        with torch.no_grad(), suppress(ValueError, RuntimeError, KeyError):
            found[draw] = in_world(draw, value_of(_swapped(distribution, partial(in_world, draw))))
    return found


def _swapped(item: Any, swap: Callable[[Tensor], Tensor]) -> Any:
    """Copy a distribution, with other tensors in place of those that are traced."""
    if isinstance(item, Tensor):
        return swap(item) if is_guarded(item) else item
    if type(item) in (list, tuple):
        return type(item)(_swapped(part, swap) for part in item)
    if not isinstance(item, Distribution | Transform) or isinstance(item, nn.Module) or not _traced_in(item):
        return item
    if isinstance(item, Deferred):
        parents = {name: _swapped(parent, swap) for name, parent in item.parents.items()}
        return Deferred(item.mechanism, parents, item.event_dims, item.batch_shape)
    copy = object.__new__(type(item))
    # A transform keeps its inverse by a weak reference, which would lead back to the old tensors.
    vars(copy).update(
        {key: None if isinstance(part, ref) else _swapped(part, swap) for key, part in vars(item).items()}
    )
    return copy


def _traced_in(distribution: Any) -> list[Traced]:
    tensors = distribution.parents.values() if isinstance(distribution, Deferred) else _tensors(distribution)
    return [tensor for tensor in tensors if type(tensor) is Traced]


def _own(draw: Draw, event_dim: int) -> Draws:
    return {draw: tuple(axis - event_dim for axis in draw.axes)}


def _yield_to_pyro(distribution: Any, draw: Draw) -> None:
    """An ELBO asks for `score_parts` at the sites of a guide, to add their scores itself. They must not count twice."""

    def score_parts(value: Tensor) -> Any:
        draw.score, draw.refused = None, []
        return type(distribution).score_parts(distribution, value)

    distribution.score_parts = score_parts


def _kinks(ties: Tensor, candidates: set[Tensor]) -> list[Tensor]:
    """List the candidates that would break a tie."""
    if not candidates or not ties.requires_grad:
        return []
    weights = torch.arange(1, len(ties) + 1).to(ties).cos()
    slopes = torch.autograd.grad(ties, listed := list(candidates), weights, retain_graph=True, allow_unused=True)
    return [leaf for leaf, slope in zip(listed, slopes, strict=True) if slope is not None and slope.any()]


def _draws_behind(distribution: Any) -> Draws:
    """Collect the draws that a distribution's parameters depend on, by where their rows lie in its values."""
    draws = Draws()
    if not Draw.alive:
        return draws
    if isinstance(distribution, Deferred):
        own = len(distribution.event_shape)
        shifts = [distribution.event_dims.get(name, 0) - own for name in distribution.parents]
        return getattr(guarded_like(torch.empty(0), distribution.parents.values(), shifts), "draws", draws)
    entries = innermost(distribution)
    batch, event_dim = entries.batch_shape, len(entries.event_shape)
    for tensor in _tensors(entries):
        if type(tensor) is Traced:
            # A parameter has the batch's dimensions first, unless it was left to broadcast.
            extra = tensor.plain.dim() - len(batch) if tensor.plain.shape[: len(batch)] == batch else event_dim

            def move(axis: int, extra: int = extra) -> int | None:
                return axis + extra - event_dim if axis + extra < 0 else None

            draws = merged(draws, moved(tensor.draws, extra == event_dim == 0 or move))
    return draws


def _tensors(holder: Any) -> list[Tensor]:
    """Find the tensors that an object holds. It is far quicker than a `log_prob`."""
    # A domain holds only plain numbers, but many.
    found, seen, items = [], {id(getattr(holder, "domain", None))}, [holder]
    for item in items:
        if type(item) in _PLAIN or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, nn.Module):
            items += (*item._parameters.values(), *item._modules.values())
        elif isinstance(item, (list, tuple)):
            items += item
        else:
            items += (item if isinstance(item, dict) else getattr(item, "__dict__", {})).values()
    return found


def is_stepped(distribution: Any) -> bool:
    """Whether a value is a step function of its parameters."""
    mechanism = getattr(distribution, "mechanism", None)
    domain = mechanism.domain if mechanism and mechanism.support_is_inferred else getattr(distribution, "domain", None)
    if domain is not None:
        # A point mass leaves a learnt value continuous in its noise.
        return domain.kind != "continuous"
    if type(distribution) is Normal:
        return False
    if hasattr(distribution, "base_dist"):
        return is_stepped(distribution.base_dist)
    try:
        return getattr(distribution.support, "is_discrete", False) or isinstance(distribution, Empirical)
    except NotImplementedError:
        return False
