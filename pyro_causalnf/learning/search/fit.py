"""From a node's domain and rows to its fitted mechanism."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from pyro_causalnf.learning.learner import Reduce
from pyro_causalnf.learning.search.arms import fit_by_arm
from pyro_causalnf.learning.search.exact import fit_exact
from pyro_causalnf.learning.search.levels import BINARY, fit_cumulative, fit_levels, tally
from pyro_causalnf.learning.search.mean import with_corrected_mean
from pyro_causalnf.learning.search.newton import maximise
from pyro_causalnf.learning.search.numeric import fit_numeric
from pyro_causalnf.learning.search.objective import in_blocks
from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.mechanisms.scalar.frequencies import Frequencies
from pyro_causalnf.mechanisms.scalar.inflated import Inflated
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism, Response, SearchedMechanism
from pyro_causalnf.observations import Batches, Rows

__all__ = ["fit_mechanism", "refit_mechanism"]

_SEARCH_ROWS = 100_000  # the form is chosen on at most this many; the weights are then fitted on all
_MOST_REMEMBERED_ROWS = 2**24  # 128 MB of responses
_REFIT_STEPS, _REFIT_TOLERANCE = 15, 0.005  # finer than the search's, since EM's rounds move the weights only a little


@torch.inference_mode(False)
@torch.no_grad()
def fit_mechanism(
    domain: Domain, parent_domains: Mapping[str, Domain], rows: Rows, seed: int, device: torch.device | None = None
) -> Mechanism:
    """Choose a node's form and maximise its log-density. Touches no global random state, and is thread-safe.

    The form is always chosen on the CPU. The search is thousands of small steps that each wait for the last, so a GPU
    is no faster at it, and its rounding would lead to another form. Passes over more rows than the search takes run on
    `device`, by default that of the rows. The result is on the rows' device.
    """
    generator, home = torch.Generator().manual_seed(seed), rows.value.device
    fit = partial(_fit, domain, generator=generator)
    if rows.weight is not None:
        rows = rows[rows.weight > 0]
    if len(rows) <= _SEARCH_ROWS:
        return fit_by_arm(fit, parent_domains, rows.to("cpu")).to(home)
    sample = torch.randperm(len(rows), generator=generator)[:_SEARCH_ROWS].to(home)
    mechanism = fit_by_arm(fit, parent_domains, rows[sample].to("cpu")).to(device or home)
    rows = rows.to(device or home)
    refit_mechanism(mechanism, lambda: [rows])
    return mechanism.to(home)


@torch.inference_mode(False)
@torch.no_grad()
def refit_mechanism(mechanism: Mechanism, batches: Batches, reduce: Reduce | None = None) -> None:
    """Refit the weights of a learnt mechanism in place, keeping its form.

    Args:
        mechanism: What `fit_mechanism` returned.
        batches: Gives all rows afresh on every call, in batches of any size.
        reduce: Sums a tensor over the processes that each hold some of the rows.
    """
    if isinstance(mechanism, Frequencies):
        counts = sum((tally(mechanism.domain, rows) for rows in batches()), torch.zeros_like(mechanism.counts))
        mechanism.counts = counts if reduce is None else reduce(counts)
    for regression, response in cast(SearchedMechanism, mechanism).regressions():
        is_trainable, rows = regression.location.affine.weight.requires_grad, _responses(regression, response, batches)
        optimum = maximise(regression.requires_grad_(), rows, _REFIT_STEPS, _REFIT_TOLERANCE, reduce)
        regression.requires_grad_(is_trainable)
        if optimum.log_density == -torch.inf:
            raise ValueError("Some rows are impossible under the fitted mechanism; check for values out of its domain.")


def _fit(domain: Domain, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator) -> SearchedMechanism:
    if (exact := fit_exact(domain, parents, rows)) is not None:
        return exact
    if domain.levels:
        return fit_levels(domain, parents, rows, generator)
    if not domain.atoms:
        return with_corrected_mean(fit_numeric(domain, parents, rows, generator), parents, rows, generator)
    atom, *other_atoms = domain.atoms
    rest_domain, is_atom = replace(domain, atoms=tuple(other_atoms)), rows.value == atom
    if domain.kind == "integer":
        lower, upper = domain.lower + (atom == domain.lower), domain.upper - (atom == domain.upper)
        rest_domain = replace(rest_domain, lower=lower, upper=upper)
    gate = fit_cumulative(BINARY, parents, rows.with_value(is_atom.to(rows.value.dtype)), generator).finished()
    rest = _fit(rest_domain, parents, rows if is_atom.all() else rows[~is_atom], generator)
    inflated = Inflated(domain, gate, rest)
    inflated.history = rest.history
    return inflated


def _responses(regression: RegressionMechanism, response: Response, batches: Batches) -> Batches:
    """Give a regression's own rows on every pass. A response can be dear, so it is kept as far as memory allows."""
    remembered: dict[int, Tensor] = {}

    def again() -> Iterator[Rows]:
        start = 0
        for rows in in_blocks(batches)():
            value = remembered[start] if start in remembered else response(rows.parents, rows.value)
            if value is not rows.value and start < _MOST_REMEMBERED_ROWS:
                remembered[start] = value
            start += len(rows)
            own = rows.with_parents(regression.parents).with_value(value)
            yield own.tallied() if regression.domain.discrete else own

    return again
