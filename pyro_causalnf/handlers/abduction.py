"""The handlers `abduct` and `counterfactual`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from pyro.distributions import Delta, Unit
from pyro.ops.provenance import get_provenance, track_provenance
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Categorical, Distribution, constraints

from pyro_causalnf.errors import listing
from pyro_causalnf.handlers.messengers import SiteHandler, do
from pyro_causalnf.handlers.queries import Question, supplied_value
from pyro_causalnf.handlers.site import SITE, Message, Site, SiteIntervention
from pyro_causalnf.handlers.sources import FactualSite
from pyro_causalnf.interventions import as_tensor, broadcast, named, require_possible, support_of
from pyro_causalnf.mechanisms.scalar.distribution import ScalarDistribution
from pyro_causalnf.noise.deferred import Deferred
from pyro_causalnf.noise.wrappers import representative, unwrapped

__all__ = ["abduct", "counterfactual"]


class _FactualRun(SiteHandler):
    """Runs the model at the data, unseen by outer handlers, and keeps each site's distribution and value."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        super().__init__(data)
        self.sites: dict[str, FactualSite] = {}
        self.observed: list[str] = []
        self.subsamples: dict[str, Tensor] = {}
        self.has_guesses = False

    def handle(self, msg: Message) -> None:
        name, msg["stop"] = msg["name"], True
        inner = msg["infer"].pop(SITE, None)
        if inner is not None and not msg["is_observed"]:
            msg["value"] = inner.given
        if _is_deterministic(msg):
            if inner is not None and inner.interventions and name in self.values:
                # The data say what happened, also at a site that an inner `do` sets to something else.
                msg["value"] = _site_value(inner, self.values[name], constraints.real)
            return
        site = Site(msg)
        is_observed = name in self.values or msg["is_observed"]
        value = self.values.get(name, msg["value"])
        value = supplied_value(msg) if value is None and not is_observed else value
        if value is None and not is_observed:
            # A draw from the prior is right only if no data depends on it, so follow where it goes.
            msg["value"], self.has_guesses = track_provenance(site.distribution.sample(), frozenset({name})), True
            return
        msg["value"] = self._record(site, value).value
        if is_observed:
            self.observed.append(name)

    def needs(self, name: str) -> bool:
        return True

    def _record(self, site: Site, given: Any) -> FactualSite:
        name, distribution = site.name, site.distribution
        value = _site_value(site, given, support_of(distribution))
        if self.has_guesses and (guesses := get_provenance(distribution.log_prob(value))):
            raise ValueError(
                f"Site {name!r} depends on {listing(sorted(guesses))}, for which there is no data. Add it, or pass "
                "posterior samples with Predictive(model, posterior_samples)."
            )
        self.sites[name] = FactualSite(name, distribution, value)
        return self.sites[name]

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) and not isinstance(msg, Question):
            msg["value"] = supplied_value(msg) if msg["value"] is None else msg["value"]
            msg["stop"] = True
        super()._pyro_sample(msg)

    def _pyro_outlook(self, msg: Message) -> None:
        msg["args"][0].is_counterfactual = True

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            self.subsamples[msg["name"]] = msg["value"]


class _CounterfactualRun(SiteHandler):
    """Runs the model again, on the noise and the minibatches of the factual run."""

    def __init__(self, factual: _FactualRun) -> None:
        super().__init__({})
        self.factual = factual
        self.diverged = False

    def handle(self, msg: Message) -> None:
        source = self.factual.sites.get(msg["name"])
        if source is not None:
            # What inner handlers did is part of the model, not of this query.
            site = msg["infer"][SITE] = Site(msg)
            site.source, source.unchanged = source, None if self.diverged else site.distribution
            site.resolve(msg)

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) and msg["name"] in self.factual.subsamples and not isinstance(msg, Question):
            msg["value"] = self.factual.subsamples[msg["name"]]
        super()._pyro_sample(msg)

    def _pyro_outlook(self, msg: Message) -> None:
        msg["args"][0].is_counterfactual = True

    def _pyro_post_sample(self, msg: Message) -> None:
        super()._pyro_post_sample(msg)
        site = msg["infer"].get(SITE)
        if site is not None and (site.interventions or site.fixed is None or not isinstance(site.source, FactualSite)):
            self.diverged = True

    def _pyro_intervene(self, msg: Message) -> None:
        super()._pyro_intervene(msg)
        self.diverged = True


def _site_value(site: Site, given: Any, support: constraints.Constraint) -> Tensor:
    """Check data for a site, and give it the site's minibatch, shape and dtype."""
    name, distribution = site.name, site.distribution
    value = site.subsampled(as_tensor(name, given), len(distribution.event_shape))
    shape = broadcast(name, value.shape, distribution.batch_shape + distribution.event_shape)
    require_possible(f"The data for {name!r} holds", value.expand(shape), support)
    return _in_dtype_of(distribution, value, keep_float=isinstance(given, Tensor)).expand(shape)


def _in_dtype_of(distribution: Distribution, value: Tensor, keep_float: bool) -> Tensor:
    """Convert data to what the site itself would give. A hand-written real site follows the precision of its data."""
    distribution = representative(distribution)
    if isinstance(distribution, ScalarDistribution):
        return value.to(distribution.like)
    if keep_float and value.is_floating_point() and not isinstance(distribution, Categorical):
        return value
    return value.to(distribution.sample())


def _is_deterministic(msg: Message) -> bool:
    return not isinstance(msg["fn"], Deferred) and isinstance(unwrapped(msg["fn"]), Delta | Unit)


def abduct(fn: Callable[..., Any], data: Mapping[str, Any] | None = None) -> Callable[..., dict[str, Tensor]]:
    """Turn a model into a function of the same arguments that returns the exogenous noise behind the data.

    The noise of a discrete value is drawn from its posterior.

    Args:
        fn: The model.
        data: Values by site name. Sites that the model observes itself count too.

    >>> import pyro, pyro.distributions as dist
    >>> def model():
    ...     x = pyro.sample("x", dist.Normal(0.0, 1.0))
    ...     return pyro.sample("y", dist.Normal(2 * x, 0.5))
    >>> abduct(model, {"x": 1.0, "y": 3.0})()
    {'x': tensor(1.), 'y': tensor(2.)}
    """
    values = named({} if data is None else data, "The data")

    @functools.wraps(fn, updated=())
    def noise(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
        with _FactualRun(values) as factual:
            fn(*args, **kwargs)
        return {name: factual.sites[name].noise for name in factual.observed}

    return noise


def counterfactual(
    fn: Callable[..., Any], data: Mapping[str, Any], interventions: Mapping[Any, SiteIntervention]
) -> Callable[..., Any]:
    """Turn a model into the model of what the data would have been under interventions.

    Each call runs `fn` twice: unseen at the data, then intervened on with the same noise. A value that the
    intervention does not reach stays exactly as it was. Latent sites that the data depends on, such as a Bayesian
    model's parameters, take their values from an enclosing `Predictive` or `condition`.

    Args:
        fn: The model.
        data: Factual values by site name. Sites that the model observes itself count too.
        interventions: As for `do`.

    >>> import pyro, pyro.distributions as dist
    >>> def model():
    ...     x = pyro.sample("x", dist.Normal(0.0, 1.0))
    ...     return pyro.sample("y", dist.Normal(2 * x, 0.5))
    >>> counterfactual(model, {"x": 1.0, "y": 3.0}, {"x": 0.0})()
    tensor(1.)
    """
    values, interventions = named(data, "The data"), named(interventions, "The interventions")

    @functools.wraps(fn, updated=())
    def model(*args: Any, **kwargs: Any) -> Any:
        with _FactualRun(values) as factual:
            fn(*args, **kwargs)
        with do(data=interventions), _CounterfactualRun(factual):
            return fn(*args, **kwargs)

    return model
