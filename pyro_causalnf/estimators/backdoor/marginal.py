"""A fitted model's marginal log p(y | do(x)), by the backdoor bound with the other nodes' noise as z."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import networkx as nx
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.errors import listing
from pyro_causalnf.estimators.backdoor.cells import as_series, fixed_values, observed_values
from pyro_causalnf.estimators.backdoor.parts import LinearGaussian, Part
from pyro_causalnf.estimators.backdoor.program import BackdoorProgram
from pyro_causalnf.estimators.backdoor.training import Schedule
from pyro_causalnf.graph.condensation import reachable
from pyro_causalnf.mechanisms.scalar.distribution import MonotoneDistribution
from pyro_causalnf.mechanisms.scalar.levels import UnorderedLevels
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables import Table, TableModel
from pyro_causalnf.tables.frames import to_pandas
from pyro_causalnf.tables.interventions import Do
from pyro_causalnf.tables.rowwise import whole_number

__all__ = ["marginal_log_prob"]

_ENCODER_STEPS = 1000


def marginal_log_prob(
    model: TableModel,
    data: Table,
    outcomes: Hashable | Iterable[Hashable],
    do: Do,
    *,
    num_samples: int = 500,
    seed: int | None = 0,
) -> Any:
    """Return log p(outcomes | do) for each row as a Series, with all other nodes integrated out.

    Each call fits an encoder to the model's own draws, which can take seconds, so ask about many rows at once. Unlike
    the likelihood weighting of `log_prob`, it stays accurate when many outcomes pin their ancestors down.

    Args:
        data: Rows with the outcomes. Other columns are ignored.
        outcomes: The column or columns to score jointly.
        do: A value, or one per row, for each node to set.
        num_samples: The number of importance samples for each row. It warns if their effective number collapses.
        seed: Makes the encoder and the draws repeatable.
    """
    frame, num_samples = to_pandas(data), whole_number(num_samples, "num_samples", least=1)
    labels = outcomes if isinstance(outcomes, Iterable) and not isinstance(outcomes, str) else [outcomes]
    scored = list(dict.fromkeys(map(model.schema.node, labels)))
    settings = fixed_values(model.schema, do, frame.index, model.device)
    if not scored or settings.keys() & scored:
        raise ValueError(f"Name at least one outcome, and none that do sets; got [{listing(scored)}].")
    model.graph.check_intervention(settings, scored)
    y = observed_values(model.schema, frame, scored).to(model.device)
    if not len(y):
        return as_series(y[:, 0], data)
    x = torch.cat([y[:, :0], *(values[:, None] for values in settings.values())], 1)

    decoder = _Outcomes(model, list(settings), scored).to(model.device)
    with seeded(seed, model.device), torch.inference_mode(False):
        nearby = {*settings, *(str(parent) for node in settings for parent in model.graph.parents(node))}
        model.warn_if_unsupported(model.simulate(len(y), settings, outputs=nearby), settings)
        if not decoder.latent:
            return as_series(decoder.log_prob(y, x).detach(), data)
        program = BackdoorProgram()
        program.prior, program.decoder = LinearGaussian(len(decoder.latent), 0).to(model.device), decoder
        program.encoder = program.simulated_encoder("auto", x, Schedule(_ENCODER_STEPS))
        bound = program.evaluate(x, y, num_samples)
    bound.warn_if_collapsed()
    return as_series(bound.log_prob, data)


class _Outcomes(Part):
    """The outcomes given the treatments and one standard normal for each other node that bears on them."""

    def __init__(self, model: TableModel, treatments: Sequence[str], outcomes: Sequence[str]) -> None:
        cut = nx.restricted_view(model.graph.to_networkx(), treatments, [])
        bearing = reachable(cut.reverse(copy=False), outcomes)
        nodes = [node for node in model.nodes if node in bearing]
        latent = [node for node in nodes if node not in outcomes]
        super().__init__(len(outcomes), len(treatments) + len(latent))
        self.treatments, self.outcomes, self.latent = treatments, outcomes, latent
        self._mechanisms = {node: model.mechanism(node) for node in nodes}

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        world = dict(zip(self.outcomes, value.unbind(-1), strict=True))
        return torch.stack(
            [distribution.log_prob(world[node]) for node, distribution in self._sweep(world, context)]
        ).sum(0)

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        world: dict[str, Tensor] = {}
        for node, distribution in self._sweep(world, context.expand(*shape, -1)):
            world[node] = distribution.sample().double()
        return torch.stack([world[node] for node in self.outcomes], -1)

    def _sweep(self, world: dict[str, Tensor], context: Tensor) -> Iterator[tuple[str, Distribution]]:
        """Fill in `world` in topological order, stopping at each outcome, which the caller must fill in."""
        given = dict(zip([*self.treatments, *self.latent], context.unbind(-1), strict=True))
        world.update({node: given[node] for node in self.treatments})
        for node, mechanism in self._mechanisms.items():
            distribution = mechanism(world).expand(context.shape[:-1])
            if node in given:
                world[node] = _from_normal(distribution, given[node])
            else:
                yield node, distribution


def _from_normal(distribution: Distribution, noise: Tensor) -> Tensor:
    if isinstance(distribution, MonotoneDistribution):
        return distribution.from_noise(noise)
    if isinstance(distribution, UnorderedLevels):
        return distribution.levels[
            (distribution.probs[..., :-1].cumsum(-1) < torch.special.ndtr(noise)[..., None]).sum(-1)
        ]
    # A hand-written node ignores the encoder's proposal, which leaves the estimate unbiased.
    return distribution.sample().double()
