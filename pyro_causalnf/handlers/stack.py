"""What our handlers ask of the handlers that enclose them. Nothing here leaves a mark in a trace."""

from typing import Any, cast

import pyro
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.messenger import Messenger, block_messengers
from pyro.poutine.replay_messenger import ReplayMessenger
from pyro.poutine.runtime import am_i_wrapped, effectful

__all__ = ["PARENTS", "enclosing_handlers", "is_counterfactual", "supplied_value"]

PARENTS = "causal_parents"
"""The key of `infer` under which a model with a graph gives its own id and the tensors that a site reads."""

_NO_VALUE: Any = object()


def enclosing_handlers() -> list[Messenger]:
    """List the active handlers, outermost first."""
    handlers: list[Any] = []
    if not am_i_wrapped():
        return handlers
    # The predicate is shown each handler, and blocks none.
    with block_messengers(cast(Any, handlers.append)):
        return handlers


def supplied_value(name: str, replayed: bool = True) -> Any:
    """Return the value that `condition` (and so `Predictive`) or `replay` holds for a site, or None."""
    holders = (ConditionMessenger, BlockMessenger, *[ReplayMessenger] * replayed)
    with block_messengers(lambda handler: not isinstance(handler, holders)):
        value = pyro.sample(name, lambda: _NO_VALUE)  # type: ignore[arg-type]
    return None if value is _NO_VALUE else value


@effectful(type="is_counterfactual")
def is_counterfactual() -> bool:
    """Whether the model runs inside `abduct` or `counterfactual`, which need few of its distributions."""
    return False
