"""From a node's domain and rows to its fitted mechanism."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch

from pyro_causalnf.learning.learner import Reduce
from pyro_causalnf.learning.search.levels import BINARY, fit_cumulative, fit_levels, step_rows
from pyro_causalnf.learning.search.newton import maximise
from pyro_causalnf.learning.search.numeric import error_rows, fit_numeric, noise_rows
from pyro_causalnf.learning.search.objective import in_blocks
from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.mechanisms.scalar.centred import Centred
from pyro_causalnf.mechanisms.scalar.inflated import Inflated
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.mechanisms.scalar.reshaped import Reshaped
from pyro_causalnf.mechanisms.scalar.stepwise import Stepwise
from pyro_causalnf.observations import Batches, Rows

__all__ = ["fit_mechanism", "refit_mechanism"]

# The form is chosen on at most this many rows; the weights are then fitted on all.
_SEARCH_ROWS = 100_000
_MOST_REMEMBERED_ROWS = 2**24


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
    if rows.weight is not None:
        rows = rows[rows.weight > 0]
    if len(rows) <= _SEARCH_ROWS:
        return _fit(domain, parent_domains, rows.to("cpu"), generator).to(home)
    sample = torch.randperm(len(rows), generator=generator)[:_SEARCH_ROWS].to(home)
    mechanism = _fit(domain, parent_domains, rows[sample].to("cpu"), generator).to(device or home)
    rows = rows.to(device or home)
    refit_mechanism(mechanism, lambda: [rows])
    return mechanism.to(home)


@torch.inference_mode(False)
def refit_mechanism(mechanism: Mechanism, batches: Batches, reduce: Reduce | None = None) -> None:
    """Refit the weights of a learnt mechanism in place, keeping its form.

    Args:
        mechanism: What `fit_mechanism` returned.
        batches: Gives all rows afresh on every call, in batches of any size.
        reduce: Sums a tensor over the processes that each hold some of the rows.
    """
    if isinstance(mechanism, RegressionMechanism):
        compact = Rows.tallied if mechanism.domain.discrete else lambda rows: rows
        is_trainable = mechanism.location.affine.weight.requires_grad
        optimum = maximise(mechanism.requires_grad_(), _mapped(compact, batches), 15, tolerance=0.005, reduce=reduce)
        mechanism.requires_grad_(is_trainable)
        if optimum.log_density == -torch.inf:
            raise ValueError("Some rows are impossible under the fitted mechanism; check for values out of its domain.")
    elif isinstance(mechanism, Inflated):
        refit_mechanism(mechanism.gate, _mapped(partial(_gate_rows, mechanism.domain), batches), reduce)
        refit_mechanism(mechanism.rest, _mapped(partial(_rest_rows, mechanism.domain), batches), reduce)
    elif isinstance(mechanism, Centred):
        refit_mechanism(mechanism.base, batches, reduce)
        refit_mechanism(mechanism.error, _errors(mechanism.base, batches), reduce)
    elif isinstance(mechanism, Reshaped):
        refit_mechanism(mechanism.base, batches, reduce)
        refit_mechanism(mechanism.noise, _mapped(partial(noise_rows, mechanism.base), in_blocks(batches)), reduce)
    elif isinstance(mechanism, Stepwise):
        for index, step in enumerate(mechanism.steps):
            select = partial(step_rows, mechanism.domain, mechanism.ranks, step=index)
            refit_mechanism(step, _mapped(select, batches), reduce)
    else:
        raise TypeError(f"Only learnt mechanisms can be refitted, and a {type(mechanism).__name__} is not one.")


def _fit(domain: Domain, parents: Mapping[str, Domain], rows: Rows, generator: torch.Generator) -> Mechanism:
    if domain.levels:
        return fit_levels(domain, parents, rows, generator)
    if not domain.atoms:
        return fit_numeric(domain, parents, rows, generator)
    atom, *other_atoms = domain.atoms
    rest_domain = replace(domain, atoms=tuple(other_atoms))
    if domain.kind == "integer":
        lower, upper = domain.lower + (atom == domain.lower), domain.upper - (atom == domain.upper)
        rest_domain = replace(rest_domain, lower=lower, upper=upper)
    gate = fit_cumulative(BINARY, parents, _gate_rows(domain, rows), generator).finished()
    rest_rows = _rest_rows(domain, rows)
    rest = _fit(rest_domain, parents, rest_rows if len(rest_rows) else rows, generator)
    inflated = Inflated(domain, gate, rest)
    inflated.history = rest.history
    return inflated


def _gate_rows(domain: Domain, rows: Rows) -> Rows:
    return replace(rows, value=(rows.value == domain.atoms[0]).to(rows.value.dtype))


def _rest_rows(domain: Domain, rows: Rows) -> Rows:
    return rows[rows.value != domain.atoms[0]]


def _mapped(select: Callable[[Rows], Rows], batches: Batches) -> Callable[[], Iterator[Rows]]:
    return lambda: map(select, batches())


def _errors(base: Numeric, batches: Batches) -> Batches:
    """Give `error_rows` on every pass, but compute them only once as far as memory allows."""
    remembered: dict[int, torch.Tensor] = {}

    def again() -> Iterator[Rows]:
        start = 0
        for rows in in_blocks(batches)():
            rows = replace(rows, value=remembered[start]) if start in remembered else error_rows(base, rows)
            if start < _MOST_REMEMBERED_ROWS:
                remembered[start] = rows.value
            start += len(rows)
            yield rows

    return again
