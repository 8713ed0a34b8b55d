"""The package's warning class, and the wording its errors share."""

import difflib
import inspect
import warnings
from collections.abc import Iterable
from pathlib import Path
from traceback import walk_stack

__all__ = ["CausalWarning", "listing", "unknown", "warn"]

_PACKAGE = str(Path(__file__).parent)


class CausalWarning(UserWarning):
    """An answer was given, but there is a reason to doubt it.

    >>> with warnings.catch_warnings(action="error", category=CausalWarning):  # makes doubts fatal
    ...     warn("Poor overlap.")
    Traceback (most recent call last):
    pyro_causalnf.errors.CausalWarning: Poor overlap.
    """


def warn(message: str) -> None:
    """Issue a `CausalWarning` that points at the user's line, however deep the call."""
    stack = walk_stack(inspect.currentframe())
    ours = [depth for depth, (frame, _) in enumerate(stack) if frame.f_code.co_filename.startswith(_PACKAGE)]
    warnings.warn(message, CausalWarning, stacklevel=max(ours, default=0) + 2)


def listing(items: Iterable[object], limit: int = 20) -> str:
    """Join items for a message, cutting a long list short."""
    texts = [repr(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def unknown(what: str, name: object, choices: Iterable[object]) -> str:
    """Say that a name is not among the choices, and suggest the nearest.

    >>> unknown("node", "agee", ["age", "sex"])
    "Unknown node 'agee'. Did you mean 'age'? Valid choices: 'age', 'sex'."
    """
    by_text = {str(choice): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name), by_text, n=1)
    hint = f" Did you mean {by_text[nearest[0]]!r}?" if nearest else ""
    return f"Unknown {what} {name!r}.{hint} Valid choices: {listing(by_text.values())}."
