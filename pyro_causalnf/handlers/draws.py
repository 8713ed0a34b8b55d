"""Many draws of a counterfactual world, stacked."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from pyro.distributions import Unit
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_causalnf.errors import listing, unknown
from pyro_causalnf.flows.triangular import column_order
from pyro_causalnf.handlers.columns import graph_of
from pyro_causalnf.handlers.deterministic import as_delta, computed_value
from pyro_causalnf.handlers.factual import DrawShapeError, FactualRun, SiteValue
from pyro_causalnf.handlers.site import SITE, Message
from pyro_causalnf.inference_data import inference_data
from pyro_causalnf.noise.wrappers import innermost

__all__ = ["Draws", "Sampler"]

_World = Callable[[dict[str, Tensor], dict[str, Tensor]], tuple[FactualRun, Any]]
_ROUNDING = 1e-2  # of a log-density; a batch rounds otherwise than one draw, and a narrow site magnifies that


class Draws(dict[str, Tensor]):
    """What `counterfactual` draws, by site. The draws lie on the first axis, or chains and draws on the first two.

    Attributes:
        minibatches: For each subsampled plate, the indices of the rows that all draws are about.

    >>> import pyro.distributions as dist
    >>> from pyro_causalnf import counterfactual
    >>> def model():
    ...     pyro.sample("y", dist.Normal(pyro.sample("t", dist.Normal(0.0, 1.0)), 1.0))
    >>> counterfactual(model, {"t": 0.0, "y": 2.0}, {"t": 1.0}, num_samples=2)()
    {'t': tensor([1., 1.]), 'y': tensor([3., 3.])}
    """

    def __init__(
        self,
        values: Mapping[str, Tensor],
        sites: Mapping[str, Message],
        minibatches: dict[str, Tensor],
        has_chains: bool,
    ) -> None:
        super().__init__(values)
        self.minibatches, self._has_chains = minibatches, has_chains
        # `do` declares its scenarios as plates, under private names.
        frames = (frame for site in sites.values() for frame in site.get("cond_indep_stack", ()))
        scenarios = {frame.dim: frame for frame in frames if frame.name.startswith("_batch")}
        self._axes = {
            (name, site["value"].shape): _axes(site, scenarios) for name, site in sites.items() if "fn" in site
        }

    def to_arviz(self) -> Any:
        """Export the draws as ArviZ's group `posterior`. Dimensions are named after plates, and columns after nodes.

        Returns:
            An `InferenceData` under ArviZ 0.23, and a `DataTree` under ArviZ 1.

        >>> import pyro.distributions as dist
        >>> from pyro_causalnf import counterfactual
        >>> def model():
        ...     with pyro.plate("rows", 3):
        ...         pyro.sample("y", dist.Normal(pyro.sample("t", dist.Normal(0.0, 1.0)), 1.0))
        >>> counterfactual(model, {"t": 0.0}, {"t": 1.0}, num_samples=5)().to_arviz().posterior["y"].dims
        ('chain', 'draw', 'rows')
        """
        arrays, dims, coords = {}, {}, {name: rows.cpu().numpy() for name, rows in self.minibatches.items()}
        for name, value in self.items():
            value = value if self._has_chains else value[None]
            # The user may have added or reduced an entry.
            axes, labels = self._axes.get((name, value.shape[2:])) or _axes({"name": name, "value": value[0, 0]}, {})
            arrays[name] = value.squeeze([2 + axis for axis, dim in enumerate(axes) if dim is None]).cpu().numpy()
            dims[name] = [dim for dim in axes if dim is not None]
            coords |= labels
        return inference_data({"posterior": arrays}, dims, coords, has_chains=True)


@dataclass
class Sampler:
    """Draws many worlds, as `Predictive` does."""

    samples: dict[str, Tensor]
    count: int | None
    return_sites: Collection[str] | None
    parallel: bool

    def __post_init__(self) -> None:
        if self.count is not None and (not hasattr(self.count, "__index__") or self.count < 1):
            raise ValueError(f"num_samples must be a positive integer, not {self.count!r}.")
        sizes = {sample.shape[:1].numel() if sample.dim() else 0 for sample in self.samples.values()}
        if len(sizes) > 1 or 0 in sizes or (not sizes and self.count is None):
            shapes = {name: tuple(sample.shape) for name, sample in self.samples.items()}
            raise ValueError(f"posterior_samples needs equally many draws of each site on its first axis: {shapes}.")

    @torch.no_grad()
    def __call__(self, world: _World) -> Draws:
        """`world` maps one draw of the samples, and the minibatches, to the factual run and the model's result."""
        try:
            first, shape = self._first(world, 1)
        except DrawShapeError:
            # `get_samples(group_by_chain=True)` has two leading axes, and no more chains than draws.
            leading, *unlike = {sample.shape[:2] for sample in self.samples.values()} or {torch.Size()}
            if unlike or len(leading) < 2 or leading[0] > leading[1]:
                raise
            first, shape = self._first(world, 2)
        (factual, sites), total = first, shape.numel()
        count = self.count or total
        # Evenly spaced draws thin a chain, or repeat it.
        picks = torch.arange(count) * total // count
        samples = {name: sample.flatten(0, len(shape) - 1)[picks] for name, sample in self.samples.items()}
        minibatches = factual.query.subsamples
        if self.parallel:
            values = self._in_parallel(world, factual, sites, samples, count)
        else:
            draws = [self._values(sites)]
            for index in range(1, count):
                _, others = _traced(world, {name: sample[index] for name, sample in samples.items()}, minibatches)
                draws.append(self._values(others))
                sites = others | sites if others.keys() - sites.keys() else sites
            values = {name: _stacked(name, draws) for name in self._values(sites)}
        for name in self.return_sites or ():
            if name not in values:
                raise KeyError(unknown("site", name, sites))
        if has_chains := count == total and len(shape) > 1:
            values = {name: value.unflatten(0, shape) for name, value in values.items()}
        frames = (frame for site in sites.values() for frame in site.get("cond_indep_stack", ()))
        subsampled = {frame.name for frame in frames if frame.full_size not in (None, frame.size)}
        return Draws(
            values, sites, {name: rows for name, rows in minibatches.items() if name in subsampled}, has_chains
        )

    def _first(self, world: _World, axes: int) -> tuple[tuple[FactualRun, dict[str, Message]], torch.Size]:
        shape = next((sample.shape[:axes] for sample in self.samples.values()), torch.Size([1]))
        return _traced(world, {name: sample[(0,) * axes] for name, sample in self.samples.items()}, {}), shape

    def _values(self, sites: dict[str, Message]) -> dict[str, Tensor]:
        names = self.return_sites or [name for name in sites if name != "_RETURN"]
        return {name: torch.as_tensor(sites[name]["value"]) for name in names if name in sites}

    def _in_parallel(
        self, world: _World, factual: FactualRun, sites: dict[str, Message], samples: dict[str, Tensor], count: int
    ) -> dict[str, Tensor]:
        """Run once more, in a plate to the left of every batch dimension of the first draw."""
        events = {name: len(site.distribution.event_shape) for name, site in factual.sites.items()}
        batch_dims = max(
            0,
            *(site.value.dim() - events[name] for name, site in factual.sites.items()),
            *(len(site["fn"].batch_shape) for site in sites.values() if "fn" in site),
            *(-dim for dim in factual.units),
        )
        for name in samples.keys() & events:
            padded = (1,) * (batch_dims + events[name]) + samples[name].shape[1:]
            samples[name] = samples[name].reshape(count, *padded[samples[name].dim() - 1 :])
        with pyro.plate("num_particles_vectorized", count, dim=-1 - batch_dims):
            many, batched = _traced(world, samples, factual.query.subsamples)
        _require_separate_draws(factual, many, count)
        values = self._values(batched)
        for name, one in self._values(sites).items():
            draws = _by_draw(name, values[name], one, count)
            # A value that all draws share must not be a sum or a mean over them.
            if len(draws) < count and not draws[0].to(one).allclose(one, equal_nan=True):
                raise _unbroadcast(name)
            values[name] = draws.expand(count, *one.shape).contiguous()
        return values


def _require_separate_draws(first: FactualRun, many: FactualRun, count: int) -> None:
    """Run one of the draws alone. A model that sums or indexes across draws gives it other densities in the batch."""

    def random_sites(run: FactualRun) -> dict[str, Any]:
        return {**run.latent, **run.sites}

    def middle(name: str, batch: Tensor, one: Tensor) -> Tensor:
        draws = _by_draw(name, batch, one, count)
        return draws[len(draws) // 2]

    ones, batches = random_sites(first), random_sites(many)
    draw = {
        name: SiteValue(one.distribution, middle(name, batches[name].value, one.value))
        for name, one in ones.items()
        if name in batches
    }
    for name, alone in FactualRun(replace(first.query, solved=draw))().sites.items():
        # A site need not have a density, and padding need not lie in its support.
        scores = []
        with suppress(KeyError, NotImplementedError, ValueError):
            scores = [innermost(site.distribution).log_prob(site.value) for site in (batches[name], alone)]
        if scores and not middle(name, *scores).to(scores[1]).allclose(scores[1], _ROUNDING, _ROUNDING, equal_nan=True):
            raise _unbroadcast(name)


def _by_draw(name: str, batch: Tensor, one: Tensor, count: int) -> Tensor:
    """Put the draws on a first axis, whose size is 1 if they share one value."""
    if batch.numel() not in (one.numel(), count * one.numel()):
        raise _unbroadcast(name)
    return batch.reshape(1 if batch.numel() == one.numel() else count, *one.shape)


def _unbroadcast(name: str) -> ValueError:
    return ValueError(
        f"Site {name!r} does not broadcast over the draws. Pass parallel=False, or sum and index only along axes "
        "counted from the right."
    )


def _traced(
    world: _World, posterior: dict[str, Tensor], minibatches: dict[str, Tensor]
) -> tuple[FactualRun, dict[str, Message]]:
    with _Recorder() as recorder:
        factual, result = world(posterior, dict(minibatches))
    return factual, recorder.sites | {"_RETURN": {"name": "_RETURN", "value": result}}


class _Recorder(Messenger):
    """Keeps each site's value as it was sampled. A trace would show what the model wrote to it later."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, Message] = {}

    def _pyro_post_sample(self, msg: Message) -> None:
        if isinstance(msg["fn"], torch.distributions.Distribution) and not isinstance(msg["fn"], Unit):
            if msg["name"] in self.sites:
                raise ValueError(f"The model samples {msg['name']!r} twice. Give each site a name of its own.")
            self.sites[msg["name"]] = {**msg, "value": torch.as_tensor(msg["value"]).clone()}


def _stacked(name: str, draws: list[dict[str, Tensor]]) -> Tensor:
    """A site is NaN in the draws in which the model did not reach it."""
    found = [draw[name] for draw in draws if name in draw]
    if len(shapes := {tuple(value.shape) for value in found}) > 1:
        raise ValueError(f"Site {name!r} has the shapes {listing(shapes)} in different draws. Set return_sites.")
    missing = torch.full(found[0].shape, torch.nan, device=found[0].device)
    return torch.stack([draw.get(name, missing) for draw in draws])


def _axes(site: Message, scenarios: dict[int, Any]) -> tuple[list[str | None], dict[str, Any]]:
    """Name a value's axes, with None for those that only pad it. Also returns the labels of a flow's columns."""
    name, shape = site["name"], site["value"].shape
    axes: list[str | None] = [f"{name}_dim_{axis}" for axis in range(len(shape))]
    if "fn" not in site:
        return axes, {}
    plates = {f.dim: f for f in site["cond_indep_stack"] if f.dim is not None and not f.name.startswith("_")}
    distribution = site["infer"][SITE].distribution if SITE in site["infer"] else site["fn"]
    if (computed := computed_value(site)) is not None and SITE not in site["infer"]:
        distribution = as_delta(computed, len(site["fn"].event_shape), {dim: f.size for dim, f in plates.items()})
    batch_dims = len(shape) - len(distribution.event_shape)
    for axis in range(batch_dims):
        if (plate := plates.get(axis - batch_dims)) is not None and plate.size == shape[axis]:
            axes[axis] = plate.name
        elif (scenario := scenarios.get(axis - batch_dims)) is not None and scenario.size == shape[axis]:
            axes[axis] = "scenario" if len(scenarios) == 1 else f"scenario_{sorted(scenarios).index(scenario.dim)}"
        elif shape[axis] == 1:
            axes[axis] = None
    if len(distribution.event_shape) != 1 or (graph := graph_of(distribution)) is None:
        return axes, {}
    axes[-1] = f"{name}_node"
    return axes, {f"{name}_node": list(column_order(graph))}
