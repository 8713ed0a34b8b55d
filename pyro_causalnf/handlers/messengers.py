"""The handlers `do` and `exogenous`."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, constraints

from pyro_causalnf.errors import unknown
from pyro_causalnf.handlers.columns import graph_of
from pyro_causalnf.handlers.queries import Question
from pyro_causalnf.handlers.site import SITE, Message, Site, SiteIntervention, wide_dims
from pyro_causalnf.handlers.sources import GivenNoise
from pyro_causalnf.interventions import as_tensor, broadcast, named, require_possible
from pyro_causalnf.noise import sample_noise

__all__ = ["SiteHandler", "do", "exogenous"]


class SiteHandler(Messenger):
    """Acts on the sites named in `values`, and raises on exit if one of them never came."""

    def __init__(self, values: Mapping[Any, Any], strict: bool = True) -> None:
        super().__init__()
        self.values, self.strict = values, strict
        self.seen: dict[Hashable, None] = {}
        self.current: Message = None

    def __enter__(self) -> Self:
        self.seen = {}
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.current = None
        if self.strict and error[0] is None:
            for name in self.values:
                if name not in self.seen:
                    raise KeyError(unknown("site", name, self.seen))

    def handle(self, msg: Message) -> None:
        raise NotImplementedError

    def needs(self, name: str) -> bool:
        """Whether the site cannot be passed over."""
        return name in self.values

    def _pyro_sample(self, msg: Message) -> None:
        if isinstance(msg, Question) or site_is_subsample(msg):
            return
        self.seen[msg["name"]], self.current = None, msg
        if isinstance(msg["fn"], Distribution):
            self.handle(msg)
        elif self.needs(msg["name"]):
            raise TypeError(f"Site {msg['name']!r} must sample from a torch-based distribution, not {msg['fn']!r}.")

    def _pyro_post_sample(self, msg: Message) -> None:
        if SITE in msg["infer"]:
            msg["infer"][SITE].restore(msg)

    def _pyro_intervene(self, msg: Message) -> None:
        """Let ChiRho's `do` change a value that we fixed."""
        if self.current is not None and self.current["name"] == msg["name"] and SITE in self.current["infer"]:
            self.current["infer"][SITE].fixed = None


class _Do(SiteHandler):
    def __enter__(self) -> Self:
        self.scenario_dims: set[int] = set()
        self.row_dims: set[int] = set()
        return super().__enter__()

    def handle(self, msg: Message) -> None:
        steps = [self.values[msg["name"]]] if msg["name"] in self.values else []
        distribution = msg["infer"][SITE].distribution if SITE in msg["infer"] else msg["fn"]
        graph = graph_of(distribution) if distribution.event_shape else None
        if graph is not None:
            self.seen.update(dict.fromkeys(graph.nodes))
            if columns := {
                node: self.values[node] for node in graph.nodes if node in self.values and node != msg["name"]
            }:
                steps.append(columns)
        if steps or (not msg["is_observed"] and self.scenario_dims & wide_dims(msg["fn"].batch_shape)):
            site = Site.of(msg)
            site.interventions += steps
            site.shared_dims |= self.scenario_dims
            site.resolve(msg)

    def _pyro_post_sample(self, msg: Message) -> None:
        super()._pyro_post_sample(msg)
        if SITE in msg["infer"]:
            self.scenario_dims |= msg["infer"][SITE].scenario_dims - self.row_dims
        if isinstance(msg["value"], Tensor) and isinstance(msg["fn"], Distribution):
            rows = msg["value"].shape[: msg["value"].dim() - len(msg["fn"].event_shape)]
            self.row_dims |= wide_dims(rows) - self.scenario_dims

    def _pyro_outlook(self, msg: Message) -> None:
        msg["args"][0].targets.extend(self.values)


class _Exogenous(SiteHandler):
    def handle(self, msg: Message) -> None:
        name = msg["name"]
        if name in self.values:
            site = Site.of(msg)
            # An empty draw tells the noise's dtype, device and event shape.
            like = sample_noise(site.distribution, torch.Size([0]))
            noise = as_tensor(name, self.values[name], like.device).to(like.dtype)
            require_possible(f"The noise for {name!r} holds", noise, constraints.real)
            noise = site.subsampled(noise, like.dim() - 1)
            broadcast(name, noise.shape, site.distribution.batch_shape + like.shape[1:])
            site.source = GivenNoise(noise)
            site.resolve(msg)


def do(
    fn: Callable[..., Any] | Mapping[Any, SiteIntervention] | None = None,
    data: Mapping[Any, SiteIntervention] | None = None,
    *,
    strict: bool = True,
) -> Any:
    """Intervene on sites of a Pyro model. Use it as `do(model, data)`, `@do(data=...)` or `with do(data=...)`.

    A site set to a value keeps its name, fills its plates and adds nothing to the log-density, which is then the
    truncated factorisation. Of two nested interventions on a site, the outer acts on the result of the inner.

    Args:
        fn: The model.
        data: By site name: a value, a function of the value the site would have had, or a distribution. Dimensions
            of a value that its site lacks are scenarios, and later sites share their noise along them. To set columns
            of a vector site, name the nodes of its flow, or give `{site: {column: intervention}}`.
        strict: Raise if a name is never sampled. Switch it off for models whose sites vary from run to run.

    >>> import pyro, pyro.distributions as dist
    >>> def model():
    ...     x = pyro.sample("x", dist.Normal(0.0, 1.0))
    ...     return pyro.sample("y", dist.Normal(2 * x, 0.01))
    >>> do(model, {"x": 3.0})().round()
    tensor(6.)
    """
    return _apply(_Do, fn, data, "The interventions", strict)


def exogenous(
    fn: Callable[..., Any] | Mapping[str, Any] | None = None,
    noise: Mapping[str, Any] | None = None,
    *,
    strict: bool = True,
) -> Any:
    """Fix the exogenous noise of sites, which makes them functions of their parents. Use it like `do`.

    Args:
        fn: The model.
        noise: By site name, as `abduct` returns it. Other sites draw fresh noise.
        strict: Raise if a name is never sampled.

    >>> import pyro, pyro.distributions as dist
    >>> with exogenous(noise={"x": 0.5}):
    ...     pyro.sample("x", dist.Normal(10.0, 2.0))
    tensor(11.)
    """
    return _apply(_Exogenous, fn, noise, "The noise", strict)


def _apply(handler: type[SiteHandler], fn: Any, values: object, what: str, strict: bool) -> Any:
    if isinstance(fn, Mapping) and values is None:
        fn, values = None, fn
    messenger = handler(named(values, what), strict)
    if fn is None:
        return messenger
    # A module's annotations cannot be pickled, as parallel MCMC chains need.
    return functools.update_wrapper(messenger(fn), fn, assigned=("__module__", "__name__", "__doc__"), updated=())
