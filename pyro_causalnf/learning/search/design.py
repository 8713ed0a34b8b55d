"""A mechanism on fixed rows, with its features computed once."""

from typing import Any, cast

from torch import Tensor

from pyro_causalnf.mechanisms.scalar.block import ParameterBlock
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.mechanisms.scalar.terms import Term
from pyro_causalnf.observations import Rows

__all__ = ["Design"]


class Design:
    """Evaluates a mechanism on the same rows as its weights move.

    Attributes:
        inputs: The parents' standardised matrix.
        slots: Each row's level effects, as a (parents, rows) matrix.
        blocks: The components that are not regressors: splines and cutpoints.
        regressors: For each regressor, its terms with their (weights, rows) features.
    """

    def __init__(self, mechanism: RegressionMechanism, rows: Rows) -> None:
        self.mechanism, self.rows = mechanism, rows
        self.inputs = mechanism.inputs(rows.parents)[0].expand(-1, len(rows))
        self.slots = self.inputs[:0] if mechanism.by_value is None else mechanism.by_value.grouping(rows.parents)
        self.blocks: dict[str, ParameterBlock] = {}
        self.regressors: dict[str, list[tuple[Term, Tensor]]] = {}
        for name, component in mechanism.components().items():
            if isinstance(component, ParameterBlock):
                self.blocks[name] = component
            else:
                seen = self.inputs[:0] if component.is_constant else mechanism.view(component)(self.inputs)
                self.regressors[name] = [(term, term.features(seen)) for term in cast(list[Term], component.terms)]

    def outputs(self) -> dict[str, Any]:
        """Return what the mechanism builds its distribution from."""
        outputs = {name: block.function() for name, block in self.blocks.items()}
        outputs |= {name: self._predict(name) for name in self.regressors}
        if (effects := self.mechanism.by_value) is not None:
            outputs["location"] = outputs["location"] + effects.weight.take(self.slots).sum(0)
        return outputs

    def log_prob(self, outputs: dict[str, Any]) -> Tensor:
        return self.mechanism.distribution(self.rows.value.shape, **outputs).log_prob(self.rows.value)

    def _predict(self, name: str) -> Tensor:
        (affine, features), *others = self.regressors[name]
        total = affine.weight @ features if others or len(features) > 1 else affine.weight[0]
        for term, features in others:
            total = total + term.weight.to(features.dtype) @ features
        return total
