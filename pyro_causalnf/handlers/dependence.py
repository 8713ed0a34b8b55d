"""Finds what depends on latent sites, by running the model again at other values of them.

A draw from a latent site's prior is a draw from its posterior only if the likelihood is the same at all its values.
Comparing runs sees that through `.item()`, NumPy, in-place writes and control flow, where tensors cannot be followed.
"""

from collections.abc import Container, Iterator
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from pyro_causalnf.errors import listing
from pyro_causalnf.handlers.factual import FactualRun, SiteValue
from pyro_causalnf.interventions import require_possible, support_of
from pyro_causalnf.noise.wrappers import innermost, unwrapped

__all__ = ["changed_entries", "draws_of", "extremes", "halves", "require_independence"]

# The least and the greatest of this many draws lie 3.6 standard deviations out, and hold a level of chance 0.002.
_DRAWS, _EXTREME = 4096, 3.6
# Plain draws meet what neither extreme does, such as a window or a contrast between entries.
_PLAIN_DRAWS = 2
# Each site that an error message could blame takes a run of the model.
_MOST_SUSPECTS = 12
# A site with more levels is taken to be a count, for which the extremes suffice.
_MOST_LEVELS = 64


def draws_of(site: SiteValue, least: int = 2) -> Tensor:
    """Draw a site many times from its prior. Many rows need few draws each."""
    return site.distribution.sample(torch.Size([max(least, _DRAWS // max(1, site.value.numel()))]))


def extremes(site: SiteValue) -> tuple[Tensor, Tensor]:
    """Return an unusually low and an unusually high value of a site."""
    inner = innermost(site.distribution)
    if isinstance(inner, Normal) and inner.loc.shape == site.value.shape:
        return inner.loc.add(inner.scale, alpha=-_EXTREME), inner.loc.add(inner.scale, alpha=_EXTREME)
    draws = draws_of(site)
    if not inner.event_shape:
        return draws.amin(0), draws.amax(0)
    # The entries of a simplex or a matrix belong together, so whole draws are ranked along a random direction.
    entries = draws.double().flatten(-len(inner.event_shape))
    scores = (entries @ entries.new_empty(entries.shape[-1]).normal_())[(..., *[None] * len(inner.event_shape))]
    low, high = (draws.take_along_dim(pick(0, keepdim=True), 0)[0] for pick in (scores.argmin, scores.argmax))
    return low, high


def halves(count: int) -> Iterator[Tensor]:
    """Yield masks over `count` things, such that for any two, some mask holds the first and not the second."""
    for bit in range((count - 1).bit_length()):
        chosen = (torch.arange(count) >> bit) % 2 == 1
        yield from (chosen, ~chosen)


def changed_entries(first: Tensor, second: Tensor) -> Tensor:
    """Mark the entries that differ. Two NaNs do not."""
    return (first != second) & ((first == first) | (second == second))


def require_independence(run: FactualRun) -> None:
    """Raise if the likelihood of the data depends on a guess, or on random numbers drawn outside the sites."""
    if not run.is_random and (not run.latent or run.graph_rules_out_dependence()):
        return
    certain = set(run.seen).difference(run.doubtful())
    points = {name: _second_point(site) for name, site in run.evidence.items() if name not in certain}
    expected = _likelihoods(run, points, certain)

    def first_change(guess: dict[str, Tensor]) -> str | None:
        other = run.rerun(guess)
        if other.is_complete and not run.latent.keys() <= other.seen.keys():
            _require_sampled_again(run)
        found = _likelihoods(other, points, certain)
        names = {**expected, **found} if other.is_complete else found
        return next((name for name in names if _differ(expected.get(name), found.get(name))), None)

    with torch.no_grad():
        if run.is_random and (name := first_change({})):
            raise ValueError(
                f"Site {name!r} depends on random numbers that the model draws outside pyro.sample, so their noise "
                "cannot be recovered. Draw them at a site, and put modules with dropout in eval() mode."
            )
        for guess in _trials(run):
            if name := first_change(guess):
                earlier = [site for site in takewhile(name.__ne__, map(str, run.seen)) if site in guess] or list(guess)
                causes = [site for site in earlier[-_MOST_SUSPECTS:] if first_change({site: guess[site]}) == name]
                raise ValueError(_complaint(run, name, causes or earlier))
    for name in points:
        distribution, value, _ = run.evidence[name]
        require_possible(f"The data for {name!r} holds", value, support_of(distribution))


def _require_sampled_again(run: FactualRun) -> None:
    seen = run.rerun({}).seen
    if kept := [name for name in run.latent if name not in seen]:
        raise ValueError(
            f"The model does not sample {listing(kept)} again when it is rerun. A PyroModule keeps its samples until "
            "its outermost call ends, so call the query from outside the module."
        )


def _trials(run: FactualRun) -> Iterator[dict[str, Tensor]]:
    """Yield values for the latent sites. Any two sites meet in all four pairs of their extremes."""
    if not run.latent:
        return
    ends = {name: extremes(site) for name, site in run.latent.items()}
    yield from ({name: pair[side] for name, pair in ends.items()} for side in (0, 1))
    # With no evidence after the first guess, only a branch that was not taken can hold any.
    if not any(name in run.evidence or name in run.equations for name in run.doubtful()):
        return
    for chosen in halves(len(ends)):
        yield {name: pair[side] for (name, pair), side in zip(ends.items(), chosen.tolist(), strict=True)}
    for _ in range(_PLAIN_DRAWS):
        yield {name: site.distribution.sample() for name, site in run.latent.items()}
    levels = {name: values for name, site in run.latent.items() if (values := _levels(site.distribution)) is not None}
    for level in range(max(map(len, levels.values()), default=0)):
        yield {name: values[level % len(values)] for name, values in levels.items()}


def _levels(distribution: Any) -> Tensor | None:
    distribution = unwrapped(distribution)
    try:
        values = distribution.enumerate_support()
    except NotImplementedError:
        return None
    return values if 2 < len(values) <= _MOST_LEVELS else None


def _likelihoods(run: FactualRun, points: dict[str, Tensor], certain: Container[object]) -> dict[str, list[Tensor]]:
    """Return, by site, all that a guess must leave as it is. A second point tells apart what scores the data alike."""
    found = {}
    for name, (distribution, value, known) in run.evidence.items():
        if name in certain:
            continue
        distribution = innermost(distribution)
        scores = [_score(distribution, point) for point in (value, points.get(name, value))]
        if isinstance(known, Tensor):
            event_dim = len(distribution.event_shape)
            rows = known.flatten(-event_dim).any(-1) if event_dim else known
            value, scores = torch.where(known, value, 0), [torch.where(rows, score, 0) for score in scores]
        found[name] = [] if known is False else [value, *scores]
    for name, (delta, _, known) in run.equations.items():
        found[name] = [delta.v if known is None else torch.where(known, delta.v, 0)]
    return found


def _second_point(site: SiteValue) -> Tensor:
    try:
        return site.distribution.sample()
    except NotImplementedError:
        # A user's likelihood need not be able to sample.
        return site.value


def _score(distribution: Distribution, value: Tensor) -> Tensor:
    if not support_of(distribution).check(value).all():
        return torch.tensor(torch.nan, device=value.device)
    return distribution.log_prob(value)


def _differ(first: list[Tensor] | None, second: list[Tensor] | None) -> bool:
    if first is None or second is None:
        return bool(first or second)
    return any(a.shape != b.shape or changed_entries(a, b).any() for a, b in zip(first, second, strict=True))


def _complaint(run: FactualRun, name: str, causes: list[str]) -> str:
    what = "masked entries of " if all(cause in run.sites for cause in causes) else ""
    why = f" Its data do not single out one value of {listing(causes)}." if name in run.equations else ""
    return (
        f"Site {name!r} depends on {what}{listing(causes)}, for which there is no data.{why} Add it, or give "
        "cnf.counterfactual a guide= or posterior_samples=. For discrete sites, wrap the model in config_enumerate."
    )
