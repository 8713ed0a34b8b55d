"""Questions put to the enclosing handlers. They leave nothing in a trace."""

from typing import Any

from pyro.poutine.runtime import apply_stack, effectful

__all__ = ["Question", "intervened_names", "supplied_value"]


@effectful(type="intervened_names")
def _collect(names: list[str]) -> list[str]:
    """Each enclosing `do` adds its names to the list as the message passes."""
    return names


def intervened_names() -> list[str]:
    """Return the names that the enclosing `do` handlers intervene on."""
    return _collect([])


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
