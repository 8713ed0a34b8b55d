"""A formula for an interventional distribution, written in the conditionals of the fitted DAG."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pyro_causalnf.graph.declaration import Node

__all__ = ["Estimand", "Factor", "Ratio", "Step", "Variable", "factors"]


class Variable(NamedTuple):
    """A node's value in a formula. A node that is also summed over gets further variables, written with primes."""

    node: Node
    primes: int = 0

    def __str__(self) -> str:
        return str(self.node) + "'" * self.primes


@dataclass(frozen=True)
class Factor:
    """The conditional of a variable given its fitted parents.

    Its `role` says how to read the formula as a sampler: the variable is drawn from it, or has a value that it scores,
    or may have any value (so it is drawn from its marginal), or is set by the intervention, from `parents` if any.
    """

    variable: Variable
    parents: tuple[Variable, ...]
    role: Literal["drawn", "scored", "arbitrary", "set"]

    def __str__(self) -> str:
        return "" if self.role == "set" else _probability([self.variable], map(str, self.parents))


@dataclass(frozen=True)
class Ratio:
    """The steps of `target`, averaged over the posterior of the `summed` variables, which `weights` draw and score."""

    summed: tuple[Variable, ...]
    weights: tuple["Step", ...]
    target: tuple["Step", ...]

    def __str__(self) -> str:
        return f"[{_sum(self.summed, self.weights + self.target)}] / [{_sum(self.summed, self.weights)}]"


Step = Factor | Ratio


@dataclass(frozen=True, repr=False)
class Estimand:
    """The distribution of `outcomes` given `given`, once `targets` are set. `str` gives the formula.

    Attributes:
        steps: The terms of the product, each after those that it reads. What is not asked about is summed over.
        exchanged: The given nodes that are set instead, which rule 2 of the do-calculus allows.
        natural: For each target whose own value matters, the variable that holds it.

    >>> from pyro_causalnf import read_graph
    >>> print(read_graph("dag { t -> m -> y; t <-> y }").identify("t", "y"))
    P(y | do(t)) = sum_{t', m} P(t') P(m | t) P(y | t', m)
    """

    targets: tuple[Node, ...]
    outcomes: tuple[Node, ...]
    given: tuple[Node, ...]
    steps: tuple[Step, ...]
    exchanged: tuple[Node, ...]
    natural: Mapping[Node, Variable]

    def variable(self, node: Node) -> Variable:
        """Return the variable that holds the value which a node takes by itself."""
        return self.natural.get(node, Variable(node))

    def __str__(self) -> str:
        outcomes, given = [Variable(node) for node in self.outcomes], [self.variable(node) for node in self.given]
        own = (step.variable for step in factors(self.steps, nested=False) if step.role in ("drawn", "arbitrary"))
        summed = [variable for variable in own if variable not in {*outcomes, *given}]
        formula = _sum(summed, self.steps)
        if len(self.given) > len(self.exchanged):
            formula = f"[{formula}] / [{_sum([*summed, *outcomes], self.steps)}]"
        settings = [f"do({', '.join(map(str, self.targets))})"] if self.targets else []
        return f"{_probability(outcomes, [*settings, *map(str, given)])} = {formula}"

    __repr__ = __str__


def factors(steps: Iterable[Step], nested: bool = True) -> Iterator[Factor]:
    """Yield the factors of the numerators in order. Unless `nested`, a ratio gives only that of its target."""
    for step in steps:
        if isinstance(step, Factor):
            yield step
        else:
            yield from factors(step.weights + step.target) if nested else [*factors(step.target)][-1:]


def _probability(variables: Iterable[Variable], conditions: Iterable[str]) -> str:
    return f"P({' | '.join(filter(None, [', '.join(map(str, variables)), ', '.join(conditions)]))})"


def _sum(variables: Iterable[Variable], steps: Iterable[Step]) -> str:
    names = ", ".join(map(str, variables))
    return " ".join(filter(None, [names and f"sum_{{{names}}}", *map(str, steps)])) or "1"
