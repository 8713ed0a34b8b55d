"""Questions put to the enclosing handlers. They leave nothing in a trace."""

from dataclasses import dataclass, field
from typing import Any

from pyro.poutine.runtime import apply_stack, effectful

__all__ = ["Outlook", "Question", "outlook", "supplied_value"]


@dataclass
class Outlook:
    """What the enclosing handlers are about to do.

    Attributes:
        targets: The names that are intervened on.
        is_counterfactual: Most sites will be given their values, so their distributions may never be needed.
    """

    targets: list[Any] = field(default_factory=list)
    is_counterfactual: bool = False


@effectful(type="outlook")
def _fill_in(blank: Outlook) -> Outlook:
    """Each of our handlers adds its part as the message passes."""
    return blank


def outlook() -> Outlook:
    """Ask the enclosing handlers what they are about to do."""
    return _fill_in(Outlook())


class _Answer(Exception):
    pass


class Question(dict[str, Any]):
    """A sample message that leaves the stack once a handler gives it a value, or Pyro is about to draw one."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "value":
            raise _Answer(value)
        super().__setitem__(key, value)

    def __getitem__(self, key: str) -> Any:
        if key == "args":
            raise _Answer(None)
        return super().__getitem__(key)


def supplied_value(msg: Any) -> Any:
    """Return the value that `condition`, `replay` or `Predictive` holds for a site, or None.

    Sending the site itself would use up its name in their trace; `block` would hide their values too.
    """
    question: Any = Question(msg, value=None, stop=False, cond_indep_stack=(), infer=dict(msg["infer"]))
    try:
        apply_stack(question)
    except _Answer as answer:
        return answer.args[0]
