"""From the `mechanisms=` of a fit to a learner for each node."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyro.optim import PyroOptim

from pyro_causalnf.errors import unknown
from pyro_causalnf.learning.learner import Learner
from pyro_causalnf.learning.svi import HandWritten
from pyro_causalnf.learning.svi.loop import Loss
from pyro_causalnf.mechanisms import Equation

__all__ = ["Choice", "learners_of"]

Choice = Learner | Equation | None
"""What fits a node: a learner, a function or module to train, or None for the search."""


def learners_of(
    nodes: Sequence[str], mechanisms: Choice | Mapping[Any, Choice], optimizer: PyroOptim | None, loss: Loss | None
) -> dict[str, Learner]:
    """Return the learners of the nodes that are not searched. Those with no optimizer or loss get the given ones."""
    given = dict(mechanisms) if isinstance(mechanisms, Mapping) else dict.fromkeys(nodes, mechanisms)
    if strays := [label for label in given if str(label) not in nodes]:
        raise KeyError(f"In mechanisms: {unknown('node', strays[0], nodes)}")
    learners = {str(label): _learner(label, choice) for label, choice in given.items() if choice is not None}
    for name, setting in {"optimizer": optimizer, "loss": loss}.items():
        if setting is not None:
            if not (takers := [node for node, learner in learners.items() if hasattr(learner, name)]):
                raise ValueError(f"{name}= is for the nodes that SVI trains. Name some, as in mechanisms=cnf.Flow().")
            unset: dict[str, Any] = {node: learners[node] for node in takers if getattr(learners[node], name) is None}
            learners |= {node: replace(learner, **{name: setting}) for node, learner in unset.items()}
    written = {node: learner for node, learner in learners.items() if isinstance(learner, HandWritten)}
    return learners | (dict.fromkeys(written, HandWritten.together(written)) if written else {})


def _learner(node: object, choice: Any) -> Learner:
    if isinstance(choice, HandWritten):
        return choice.of(str(node))
    if isinstance(choice, Learner):
        return choice
    if isinstance(choice, type):
        raise TypeError(f"In mechanisms: {node!r} got the class {choice.__name__}. Pass {choice.__name__}(...).")
    if (
        not callable(choice)
        or hasattr(choice, "log_prob")
        or (hasattr(choice, "distribution") and hasattr(choice, "graph"))
    ):
        raise TypeError(
            f"In mechanisms: {node!r} got a {type(choice).__name__}. Pass cnf.Flow(), or a function or a module from "
            "the parents' values to a distribution, such as lambda parents: dist.Normal(parents['x'], 1.0)."
        )
    return HandWritten(choice)
