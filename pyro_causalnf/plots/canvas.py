"""What the plots share."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["DATA", "FLAGGED", "GREY", "MODEL", "axes_or_new", "literal", "new_grid"]

DATA, MODEL, FLAGGED, GREY = "#0072b2", "#e69f00", "#d55e00", "#777777"
_LONGEST_LABEL = 40


def new_grid(rows: int, columns: int, size: tuple[float, float], **options: Any) -> Any:
    """Open a figure of `size` inches, and return its axes as a 2-D array."""
    from matplotlib import pyplot

    return pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained", **options)[1]


def axes_or_new(ax: "Axes | None", size: tuple[float, float] = (5.0, 3.6)) -> "Axes":
    """Return the caller's axes, or those of a new figure."""
    return new_grid(1, 1, size)[0, 0] if ax is None else ax


def literal(label: object) -> str:
    """Make a label that matplotlib shows as it is, rather than as mathematics between dollar signs."""
    text = str(label)
    return (text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "...").replace("$", r"\$")
