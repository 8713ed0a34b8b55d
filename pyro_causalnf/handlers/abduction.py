"""The handlers `abduct` and `counterfactual`."""

import functools
from collections.abc import Callable, Collection, Container, Mapping
from contextlib import suppress
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Unit
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.messenger import block_messengers
from pyro.poutine.plate_messenger import PlateMessenger
from pyro.poutine.runtime import get_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_causalnf.handlers.dependence import require_independence
from pyro_causalnf.handlers.draws import Sampler
from pyro_causalnf.handlers.enumeration import enumerable, enumerated
from pyro_causalnf.handlers.equations import require_consistency, solved
from pyro_causalnf.handlers.factual import FactualRun, Query
from pyro_causalnf.handlers.messengers import SiteHandler, do
from pyro_causalnf.handlers.site import SITE, Message, Site, SiteIntervention
from pyro_causalnf.handlers.sources import AnyValue, FactualSite
from pyro_causalnf.handlers.stack import PARENTS, enclosing_handlers, supplied_value
from pyro_causalnf.interventions import named

__all__ = ["abduct", "counterfactual"]


def abduct(fn: Callable[..., Any], data: Mapping[str, Any] | None = None) -> Callable[..., dict[str, Tensor]]:
    """Recover the exogenous noise behind the data: the first step of a counterfactual (Pearl, 2009, section 7.1).

    The noise of a discrete value is drawn from its posterior. Data at a deterministic site give the noise of the latent
    site that they determine. Latent sites that are marked for enumeration are drawn from their posterior.

    Args:
        fn: The model.
        data: Values by site name. Sites that the model observes itself count too.

    Returns:
        A function of the model's arguments, which returns the noise by site name, as `exogenous` takes it.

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
        factual = _factual_run(Query(functools.partial(fn, *args, **kwargs), values))
        return {name: factual.sites[name].noise for name in factual.observed if name in factual.sites}

    return noise


def counterfactual(
    fn: Callable[..., Any],
    data: Mapping[str, Any],
    interventions: Mapping[Any, SiteIntervention],
    *,
    guide: Callable[..., Any] | None = None,
    posterior_samples: Mapping[str, Any] | None = None,
    num_samples: int | None = None,
    return_sites: Collection[str] | None = None,
    parallel: bool = False,
) -> Callable[..., Any]:
    """Ask what the data would have been under interventions: abduction, action, prediction (Pearl, 2009, section 7.1).

    Each call runs `fn` at the data, unseen by outer handlers, and then intervened on with the same noise. A value that
    the intervention does not reach stays exactly as it was. Latent sites that the data depend on take their factual
    values from the guide, the posterior samples, or an enclosing `Predictive` or `condition`. Discrete ones that are
    left are enumerated, if they are marked for that or a guide or samples are given.

    Args:
        fn: The model.
        data: Factual values by site name. Sites that the model observes itself count too.
        interventions: As for `do`.
        guide: A guide that was trained on these data. It takes the model's arguments.
        posterior_samples: Draws by site name, as from `MCMC.get_samples`, grouped by chain or not, or `Predictive`.
        num_samples: How many worlds to draw. The default is one for each posterior sample.
        return_sites: The sites to keep in the draws. The default is all, and `"_RETURN"` is the model's result.
        parallel: Draw all worlds in one run. The model must broadcast, as for a parallel `Predictive`.

    Returns:
        A model with the arguments, sites and return value of `fn`, in the counterfactual world. With
        `posterior_samples` or `num_samples`, a function of those arguments that returns `Draws` of its sites.

    >>> import pyro, pyro.distributions as dist
    >>> def model():
    ...     x = pyro.sample("x", dist.Normal(0.0, 1.0))
    ...     slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    ...     return pyro.sample("y", dist.Normal(slope * x, 0.5))
    >>> counterfactual(model, {"x": 1.0, "slope": 2.0, "y": 3.0}, {"x": 0.0})()
    tensor(1.)
    >>> samples = {"slope": torch.tensor([2.0, 2.5])}
    >>> counterfactual(model, {"x": 1.0, "y": 3.0}, {"x": 0.0}, posterior_samples=samples)()["y"]
    tensor([1.0000, 0.5000])
    """
    values, interventions = named(data, "The data"), named(interventions, "The interventions")
    if guide is not None and (posterior_samples is not None or not callable(guide)):
        raise TypeError("Give either guide=, a function or an autoguide, or posterior_samples=, a dict of tensors.")
    only_marked, sampler = guide is None and posterior_samples is None, None
    if posterior_samples is not None or num_samples is not None:
        samples = named({} if posterior_samples is None else posterior_samples, "posterior_samples")
        sites = [return_sites] if isinstance(return_sites, str) else return_sites
        sampler = Sampler(
            {name: torch.as_tensor(draws) for name, draws in samples.items()}, num_samples, sites, parallel
        )
    elif return_sites is not None or parallel:
        raise TypeError("return_sites and parallel are about many draws. Give num_samples or posterior_samples too.")

    def world(args: Any, kwargs: Any, posterior: dict[str, Tensor], subsamples: dict[str, Tensor]) -> Any:
        query = Query(functools.partial(fn, *args, **kwargs), values, posterior, subsamples)
        if guide is not None:
            _draw_from_guide(query, guide, args, kwargs)
        factual = _factual_run(query, only_marked)
        with do(data=interventions), _CounterfactualRun(factual, interventions):
            return factual, query.model()

    @functools.wraps(fn, updated=())
    def model(*args: Any, **kwargs: Any) -> Any:
        return world(args, kwargs, {}, {})[1] if sampler is None else sampler(functools.partial(world, args, kwargs))

    return model


def _draw_from_guide(query: Query, guide: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """The guide sees the enclosing plates, so that each particle gets its own draw, and no other handler."""
    if getattr(guide, "prototype_trace", True) is None:
        raise ValueError("The guide has never been run. Train it on the data with SVI first.")
    with block_messengers(lambda handler: not isinstance(handler, PlateMessenger)):
        trace: Any = poutine.trace(poutine.condition(guide, query.subsamples)).get_trace(*args, **kwargs)
    for name, site in trace.nodes.items():
        if site["type"] == "sample" and site_is_subsample(site):
            query.subsamples[name] = site["value"]
        elif site["type"] == "sample" and not site["is_observed"]:
            query.posterior[name] = site["value"]


def _factual_run(query: Query, only_marked: bool = True) -> FactualRun:
    """Run the model at the data, with every latent site at a draw from its posterior, or raise."""
    if handlers := enclosing_handlers():
        # `Predictive` masks everything, only to save work.
        with block_messengers(lambda handler: getattr(handler, "mask", None) is False):
            query.mask = get_mask()
    run = FactualRun(query)()
    if any(isinstance(handler, InitMessenger) for handler in handlers):
        # `Predictive` first runs a model without its posterior samples, to learn the shapes of the sites.
        with suppress(ValueError):
            run = solved(run)
        for name, (distribution, value, _) in run.latent.items():
            run.sites[name] = AnyValue(name, distribution, value)
        return run
    try:
        run = solved(run)
        require_independence(run)
    except ValueError:
        run = FactualRun(query)() if query.solved else run
        if not (names := enumerable(run, only_marked)):
            raise
        run = enumerated(run, names)
        require_independence(run)
    run.require_seen()
    require_consistency(run)
    return run


class _CounterfactualRun(SiteHandler):
    """Runs the model again, on the noise and the minibatches of the factual run."""

    def __init__(self, factual: FactualRun, targets: Container[object]) -> None:
        super().__init__({})
        self.factual, self.targets = factual, targets
        self.diverged = False
        self.settled: Tensor | None = None

    def handle(self, msg: Message) -> None:
        name, source = msg["name"], self.factual.sites.get(msg["name"])
        msg["infer"].pop(PARENTS, None)
        if isinstance(msg["fn"], Unit):
            return
        site = self.site(msg)
        if site.computed is not None:
            if SITE not in msg["infer"]:
                msg["value"], msg["is_observed"] = self._recomputed(site), True
        elif source is not None:
            # What inner handlers did is part of the model, not of this query.
            msg["infer"][SITE] = site
            site.source, source.unchanged = source, None if self.diverged else site.distribution
            # The enclosing `do` resolves its own targets.
            if name not in self.targets:
                site.resolve(msg)
        else:
            if msg["is_observed"] and supplied_value(name) is None:
                # This branch of the model did not happen, so its `obs=` is not about this site.
                msg["value"], msg["is_observed"] = None, False
            return
        self.settled = msg["value"]
        self.block_reparams()
        self.settle(msg)

    def before_reparam(self, msg: Message) -> None:
        if msg["name"] in self.factual.reparametrised:
            msg["value"], msg["is_observed"] = None, False

    def _recomputed(self, site: Site) -> Tensor | None:
        if site.name not in self.factual.equations or site.name in self.factual.stored:
            return site.computed
        delta, value, _ = self.factual.equations[site.name]
        return FactualSite(site.name, delta, value).under(site.distribution)

    def _pyro_sample(self, msg: Message) -> None:
        self.settled = None
        if site_is_subsample(msg) and msg["name"] in self.factual.query.subsamples:
            msg["value"] = self.factual.query.subsamples[msg["name"]]
        super()._pyro_sample(msg)

    def _pyro_post_sample(self, msg: Message) -> None:
        super()._pyro_post_sample(msg)
        site = msg["infer"].get(SITE)
        is_changed = self.settled is not None and msg["value"] is not self.settled
        if is_changed or (site is not None and (site.interventions or site.name not in self.factual.sites)):
            self.diverged = True

    def _pyro_intervene(self, msg: Message) -> None:
        super()._pyro_intervene(msg)
        self.diverged = True

    def _pyro_is_counterfactual(self, msg: Message) -> None:
        msg["value"] = True
