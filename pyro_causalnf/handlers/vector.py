"""The distribution of a vector site when some of its columns are intervened on."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints, transform_to

from pyro_causalnf.errors import unknown
from pyro_causalnf.flows.triangular import Edits, column_order
from pyro_causalnf.handlers.columns import ColumnDistribution, column_log_probs, generate, graph_of, with_column
from pyro_causalnf.interventions import Intervention, intervened_value, is_function
from pyro_causalnf.noise import sample_noise, to_noise

__all__ = ["IntervenedVector"]


class _PartlySet(constraints.Constraint):
    """The support of a vector with set columns. Inference that took it for all vectors would let them wander."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return constraints.real_vector.check(value)


@biject_to.register(_PartlySet)
@transform_to.register(_PartlySet)
def _(constraint: _PartlySet) -> NoReturn:
    raise ValueError(
        "A vector site with intervened columns cannot be a latent variable of NUTS or an autoguide. "
        "Use a site per node: StructuralModel.from_flow(flow)."
    )


class IntervenedVector(ColumnDistribution):
    """A triangular distribution under interventions on columns. Its density is the truncated factorisation.

    Args:
        natural: The distribution before these interventions.
        interventions: By node name, or by position if the columns have no names.
    """

    def __init__(self, natural: Distribution, interventions: Mapping[Hashable, Intervention]) -> None:
        if len(natural.event_shape) != 1:
            raise ValueError(
                f"Only a vector site has columns to set, but this one's event shape is {tuple(natural.event_shape)}."
            )
        super().__init__(graph_of(natural), natural.batch_shape, natural.event_shape[0])
        self.natural, self.interventions, self.has_rsample = natural, interventions, natural.has_rsample
        self.original: Distribution = getattr(natural, "original", natural)
        names = range(self.event_shape[0]) if self.graph is None else column_order(self.graph)
        for name in interventions:
            if name not in names:
                raise KeyError(unknown("column", name, names))
        if self.graph is not None:
            self.graph.check_intervention(interventions)
        self.by_column = {column: name for column, name in enumerate(names) if name in interventions}

    @property
    def support(self) -> constraints.Constraint:
        return _PartlySet()

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "IntervenedVector":
        return IntervenedVector(self.natural.expand(torch.Size(batch_shape)), self.interventions)

    def sample_noise(self, shape: torch.Size) -> Tensor:
        return sample_noise(self.natural, shape)

    def to_noise(self, value: Tensor) -> Tensor:
        return to_noise(self.natural, self._with_set_values(value))

    def generate(self, noise: Tensor, edits: Edits) -> Tensor:
        ours = {column: partial(self._edit, name, edits.get(column)) for column, name in self.by_column.items()}
        return generate(self.natural, noise, {**edits, **ours})

    def overwrite(self, value: Tensor) -> Tensor:
        """Apply the interventions to a vector that no longer follows from the mechanisms."""
        for column, name in self.by_column.items():
            value = with_column(value, column, self._edit(name, None, value[..., column]))
        return value

    def column_log_probs(self, value: Tensor) -> Tensor:
        value = self._with_set_values(value)
        terms = column_log_probs(self.natural, value)
        for column, name in self.by_column.items():
            distribution = self.interventions[name]
            term = (
                distribution.log_prob(value[..., column])
                if isinstance(distribution, Distribution)
                else terms.new_zeros(())
            )
            terms = with_column(terms, column, term)
        return terms

    def _with_set_values(self, value: Tensor) -> Tensor:
        for column, name in self.by_column.items():
            if is_function(self.interventions[name]):
                raise ValueError(f"Cannot score the function given for {name!r}. Set it to a value or a distribution.")
            if not isinstance(self.interventions[name], Distribution):
                value = with_column(value, column, self._edit(name, None, value[..., column]))
        return value

    def _edit(self, name: Hashable, then: Callable[[Tensor], Tensor] | None, natural: Tensor) -> Tensor:
        value = intervened_value(name, self.interventions[name], natural)
        return value if then is None else then(torch.broadcast_tensors(value, natural)[0])
