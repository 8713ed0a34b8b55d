"""The handlers `do` and `exogenous`."""

import functools
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, Self

import torch
from pyro.distributions import Delta
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.messenger import Messenger, block_messengers
from pyro.poutine.reparam_messenger import ReparamMessenger
from pyro.poutine.runtime import apply_stack, get_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, constraints

from pyro_causalnf.errors import unknown
from pyro_causalnf.handlers.columns import graph_of
from pyro_causalnf.handlers.deterministic import computed_value
from pyro_causalnf.handlers.randomness import RandomnessWatch
from pyro_causalnf.handlers.site import SITE, Message, Site, SiteIntervention, wide_dims
from pyro_causalnf.handlers.sources import GivenNoise
from pyro_causalnf.handlers.stack import enclosing_handlers, is_counterfactual, supplied_value
from pyro_causalnf.interventions import as_tensor, broadcast, named, require_possible
from pyro_causalnf.noise import sample_noise
from pyro_causalnf.noise.estimators import Draw
from pyro_causalnf.noise.gradients import inputs_of, is_reached, leaves, sampled

__all__ = ["SiteHandler", "do", "exogenous"]

_SETTLED, _COPIED = "causal_settled", "causal_copied"


class SiteHandler(Messenger):
    """Acts on the sites named in `values`, and raises on exit if one of them never came."""

    watch: RandomnessWatch | None = None
    """If set, looks out for the model's own random numbers, which those of inner handlers are not."""

    def __init__(self, values: Mapping[Any, Any], strict: bool = True) -> None:
        super().__init__()
        self.values, self.strict = values, strict
        self.seen: dict[Hashable, None] = {}
        self.current: Message = None
        self.outer: list[Messenger] = []
        self.conditions: list[ConditionMessenger] = []
        self.reparams: list[ReparamMessenger] = []
        self._until_sampled: ExitStack | None = None

    def __enter__(self) -> Self:
        self.seen, self.outer = {}, enclosing_handlers()
        self.conditions = [handler for handler in self.outer if isinstance(handler, ConditionMessenger)]
        self.reparams = [handler for handler in self.outer if isinstance(handler, ReparamMessenger)]
        self._is_outermost = all(isinstance(handler, SiteHandler) for handler in self.outer)
        self._until_sampled = ExitStack() if self.reparams else None
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._unblock()
        super().__exit__(*error)
        self.current, self.outer, self.conditions, self.reparams = None, [], [], []
        if self.strict and error[0] is None:
            self.require_seen()

    def require_seen(self) -> None:
        for name in self.values:
            if name not in self.seen:
                raise KeyError(unknown("site", name, self.seen))

    def handle(self, msg: Message) -> None:
        raise NotImplementedError

    def site(self, msg: Message, units: dict[int, int] | None = None) -> Site:
        """Read a message. Its plates have broadcast it already, unless it is replayed or torch's own distribution."""
        return Site(msg, units, self._is_outermost and not msg["done"] and hasattr(msg["fn"], "expand_by"))

    def before_reparam(self, msg: Message) -> None:
        """See a site before `poutine.reparam` replaces it."""

    def needs(self, name: str) -> bool:
        """Whether the site cannot be passed over."""
        return name in self.values

    def settle(self, msg: Message) -> None:
        """Keep a site's value from an outer `condition`, which would overwrite it before a trace records it."""
        if msg["infer"].get(_SETTLED):
            return
        msg["infer"][_SETTLED] = True
        if holders := [handler for handler in self.conditions if msg["name"] in handler.data]:
            with block_messengers(lambda handler: handler in holders or handler not in self.outer):
                apply_stack(msg)
            msg["stop"] = True

    def block_reparams(self) -> None:
        """Hide the current site from an outer `poutine.reparam`: nothing random is left in it to reparametrise."""
        if self._until_sampled:
            self._until_sampled.enter_context(block_messengers(self.reparams.__contains__))

    def _unblock(self) -> None:
        if self._until_sampled:
            self._until_sampled.close()

    def resolve(self, msg: Message) -> None:
        """Apply what the handlers have asked of a site so far."""
        site = msg["infer"][SITE]
        if watches := [handler.watch for handler in self.outer if isinstance(handler, SiteHandler) and handler.watch]:
            watches[-1].excusing(lambda: site.resolve(msg))
        else:
            site.resolve(msg)
        if site.fixed is not None:
            self.block_reparams()
        if site.fixed is not None and any(site.name in handler.data for handler in self.conditions):
            if site.computed is None and not site.was_observed and not msg["infer"].get(_SETTLED):
                site.warn_if_other(supplied_value(site.name, replayed=False))
            self.settle(msg)

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            return
        self.seen[msg["name"]], self.current = None, msg
        if msg["done"] and not msg.get(_COPIED):
            # An inner `replay` lends the `infer` dict of its trace, which must not keep what we write.
            msg["infer"] = {key: item for key, item in msg["infer"].items() if key not in (SITE, _SETTLED)}
            msg[_COPIED] = True
        if isinstance(msg["fn"], Distribution):
            self.handle(msg)
        elif self.needs(msg["name"]):
            raise TypeError(f"Site {msg['name']!r} must sample from a torch-based distribution, not {msg['fn']!r}.")

    def _pyro_post_sample(self, msg: Message) -> None:
        self._unblock()
        if SITE in msg["infer"]:
            msg["infer"][SITE].restore(msg)

    def _pyro_intervene(self, msg: Message) -> None:
        """Let ChiRho's `do` change a value that we fixed."""
        if self.current is not None and self.current["name"] == msg["name"] and SITE in self.current["infer"]:
            self.current["infer"][SITE].fixed = None

    def _pyro_get_init_messengers(self, msg: Message) -> None:
        """`poutine.reparam` asks for the handlers that must come before it."""
        msg["value"] = [*(msg["value"] or []), SimpleNamespace(_process_message=self.before_reparam)]


class _Editor(SiteHandler):
    """Changes some sites. A later deterministic site follows, even if posterior samples hold a value for it."""

    def __enter__(self) -> Self:
        self.has_edited = self.has_drawn = False
        self.left_alone: list[str] = []
        return super().__enter__()

    def edit(self, msg: Message) -> bool:
        """Act on a site. Returns whether the user asked for a change to it."""
        raise NotImplementedError

    def handle(self, msg: Message) -> None:
        if self.edit(msg):
            self.has_edited = True
        elif (computed := computed_value(msg)) is None:
            self.left_alone.append(msg["name"])
        elif self.has_edited and SITE not in msg["infer"] and not msg["infer"].get(_SETTLED):
            self._recompute(msg, computed)

    def _recompute(self, msg: Message, computed: Tensor) -> None:
        name, is_scored = msg["name"], isinstance(msg["fn"], Delta) and get_mask() is not False
        if is_scored or supplied_value(name, replayed=False) is None:
            return
        if self.has_drawn and all(supplied_value(site, replayed=False) is None for site in self.left_alone):
            raise ValueError(
                f"The deterministic site {name!r} is given a value, which would hide the intervention. Give values for "
                f"the sites that it is computed from instead, or pass it as data to cnf.counterfactual."
            )
        msg["value"], msg["is_observed"] = computed, True
        self.settle(msg)

    def _pyro_post_sample(self, msg: Message) -> None:
        super()._pyro_post_sample(msg)
        self.has_drawn |= not msg["is_observed"] and self.left_alone[-1:] == [msg["name"]]


class _Do(_Editor):
    def __enter__(self) -> Self:
        self.scenario_dims: set[int] = set()
        self.row_dims: set[int] = set()
        self.differentiable: set[Tensor] = set()
        self.own_infer: Any = None
        self.last_shapes: Any = None
        return super().__enter__()

    def edit(self, msg: Message) -> bool:
        name, self.own_infer = msg["name"], msg["infer"]
        steps = [self.values[name]] if name in self.values else []
        distribution = msg["infer"][SITE].distribution if SITE in msg["infer"] else msg["fn"]
        graph = graph_of(distribution) if distribution.event_shape else None
        if graph is not None:
            self.seen.update(dict.fromkeys(graph.nodes))
            if columns := {node: self.values[node] for node in graph.nodes if node in self.values and node != name}:
                steps.append(columns)
        if steps:
            self._require_no_inner_do(name)
        if steps or (self.scenario_dims and self._spans_scenarios(msg)):
            site = Site.of(msg)
            site.interventions += steps
            site.shared_dims |= self.scenario_dims
            self.resolve(msg)
        return bool(steps)

    def _spans_scenarios(self, msg: Message) -> bool:
        is_random = not msg["is_observed"] and computed_value(msg) is None
        return is_random and bool(self.scenario_dims & wide_dims(msg["fn"].batch_shape))

    def _require_no_inner_do(self, name: str) -> None:
        inner = enclosing_handlers()[len(self.outer) :]
        if any(isinstance(handler, DoMessenger) and handler.data.get(name) is not None for handler in inner):
            raise ValueError(f"An inner poutine.do sets {name!r}, and hides that from this intervention. Use cnf.do.")

    def _pyro_post_sample(self, msg: Message) -> None:
        super()._pyro_post_sample(msg)
        site, value = msg["infer"].get(SITE), msg["value"]
        if not isinstance(value, Tensor) or not isinstance(msg["fn"], Distribution):
            return
        steps = [] if site is None else site.interventions
        if site is not None:
            self.scenario_dims |= site.scenario_dims - self.row_dims
        if (shapes := (value.shape, msg["fn"].event_shape)) != self.last_shapes:
            self.last_shapes = shapes
            self.row_dims |= wide_dims(value.shape[: value.dim() - len(shapes[1])]) - self.scenario_dims
        if steps and value.requires_grad:
            self.differentiable |= leaves([value])
        if not msg["is_observed"] and (Draw.alive or not msg["fn"].has_rsample) and torch.is_grad_enabled():
            self._trace_draw(msg, steps, set() if site is None else site.shared_dims - site.plates.keys())

    def _trace_draw(self, msg: Message, steps: list[SiteIntervention], shared: set[int]) -> None:
        """Let gradients cross a discrete draw. Those in parameters are Pyro's affair, unless in a counterfactual."""
        # `replay` swaps the `infer` dict. Neither its values nor enumerated ones are draws of the model.
        if msg["infer"] is not self.own_infer or "_enumerate_dim" in msg["infer"]:
            return
        is_wanted = any(isinstance(step, Distribution) for step in steps) or is_counterfactual()
        if not is_wanted and self.differentiable:
            is_wanted = not leaves(inputs_of(msg["fn"], or_unreparametrised=True)).isdisjoint(self.differentiable)
        if is_wanted or is_reached(msg["fn"]):
            sampled(msg["name"], msg["value"], msg["fn"], shared, in_place=True)


class _Exogenous(_Editor):
    def edit(self, msg: Message) -> bool:
        name = msg["name"]
        if name in self.values:
            site = Site.of(msg)
            # An empty draw tells the noise's dtype, device and event shape.
            like = sample_noise(site.distribution, torch.Size([0]))
            noise = as_tensor(name, self.values[name], like.device).to(like.dtype)
            require_possible(f"The noise for {name!r} holds", noise, constraints.real)
            noise = site.subsampled(noise, like.dim() - 1)
            broadcast(name, noise.shape, site.distribution.batch_shape + like.shape[1:])
            site.source = GivenNoise(name, noise)
            self.resolve(msg)
        return name in self.values


def do(
    fn: Callable[..., Any] | Mapping[Any, SiteIntervention] | None = None,
    data: Mapping[Any, SiteIntervention] | None = None,
    *,
    strict: bool = True,
) -> Any:
    """Intervene on sites of a Pyro model. Use it as `do(model, data)`, `@do(data=...)` or `with do(data=...)`.

    A site set to a value keeps its name, fills its plates and adds nothing to the log-density, which is then the
    truncated factorisation (Pearl, 2009, section 3.2). Of two nested interventions on a site, the outer acts on the
    result of the inner.

    Args:
        fn: The model.
        data: By site name: a value, a function of the value the site would have had, or a distribution. Dimensions
            of a value that its site lacks are scenarios, and later sites share their noise along them. To set columns
            of a vector site, name the nodes of its flow, or give `{site: {column: intervention}}`.
        strict: Raise if a name is never sampled. Switch it off for models whose sites vary from run to run.

    Returns:
        The intervened model, or without `fn` a handler.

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

    Returns:
        The model with that noise, or without `fn` a handler.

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
