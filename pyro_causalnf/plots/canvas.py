"""What the plots share."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["DATA", "FLAGGED", "GREY", "MODEL", "axes_or_new", "legend", "literal", "new_grid"]

DATA, MODEL, FLAGGED, GREY = "#0072b2", "#e69f00", "#d55e00", "#777777"
_LINE_LETTERS, _MAX_LINES = 40, 4  # a longer label would squeeze the axes out of the figure


def new_grid(rows: int, columns: int, size: tuple[float, float], **options: Any) -> Any:
    """Open a figure of `size` inches, and return its axes as a 2-D array."""
    from matplotlib import pyplot

    return pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained", **options)[1]


def axes_or_new(ax: "Axes | None", size: tuple[float, float] = (5.0, 3.6)) -> "Axes":
    """Return the caller's axes, or those of a new figure."""
    return new_grid(1, 1, size)[0, 0] if ax is None else ax


def literal(label: object) -> str:
    """Wrap a label, and keep matplotlib from reading what lies between dollar signs as mathematics."""
    text = ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return textwrap.fill(text, _LINE_LETTERS, max_lines=_MAX_LINES, placeholder="...").replace("$", r"\$")


def legend(ax: "Axes", lines: Sequence[Any], labels: Sequence[object], **options: Any) -> None:
    """Add these lines to the legend."""
    earlier, names = ax.get_legend_handles_labels()
    # The labels are set afterwards, because matplotlib leaves out those that start with an underscore.
    texts = ax.legend([*earlier, *lines], names + [" "] * len(lines), frameon=False, **options).get_texts()
    for line, text, label in zip(lines, texts[len(earlier) :], labels, strict=True):
        line.set_label(literal(label))
        text.set_text(literal(label))
