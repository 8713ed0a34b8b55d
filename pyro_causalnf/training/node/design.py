"""A leaf on fixed rows, with its features computed once."""

from typing import Any, cast

from torch import Tensor

from pyro_causalnf.mechanisms.leaf import Leaf
from pyro_causalnf.mechanisms.part import Part
from pyro_causalnf.mechanisms.terms import Term
from pyro_causalnf.training.node.rows import Rows

__all__ = ["Design"]


class Design:
    """Evaluates a leaf on the same rows as its weights move.

    Attributes:
        inputs: The parents' standardised matrix.
        parts: The components that are not regressors.
        regressors: For each regressor, its terms with their (weights, rows) features.
    """

    def __init__(self, leaf: Leaf, rows: Rows) -> None:
        self.leaf, self.rows = leaf, rows
        self.inputs = leaf.inputs(rows.parents)[0].expand(-1, len(rows))
        self.parts: dict[str, Part] = {}
        self.regressors: dict[str, list[tuple[Term, Tensor]]] = {}
        for name, component in leaf.components().items():
            if isinstance(component, Part):
                self.parts[name] = component
            else:
                seen = self.inputs[:0] if component.is_constant else leaf.view(component)(self.inputs)
                self.regressors[name] = [(term, term.features(seen)) for term in cast(list[Term], component.terms)]

    def outputs(self) -> dict[str, Any]:
        """Return what the leaf builds its distribution from."""
        functions = {name: part.function() for name, part in self.parts.items()}
        return functions | {name: self._predict(name) for name in self.regressors}

    def log_prob(self, outputs: dict[str, Any]) -> Tensor:
        return self.leaf.distribution(self.rows.value.shape, **outputs).log_prob(self.rows.value)

    def _predict(self, name: str) -> Tensor:
        (affine, features), *others = self.regressors[name]
        total = affine.weight @ features if others or len(features) > 1 else affine.weight[0]
        for term, features in others:
            total = total + term.weight.to(features.dtype) @ features
        return total
