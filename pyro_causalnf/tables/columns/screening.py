"""Catch columns that would fit without complaint and mean nothing: misread numbers, dates, identifiers."""

import re
import unicodedata
from collections.abc import Hashable, Sequence

import numpy as np

from pyro_causalnf.errors import listing, warn

__all__ = ["screen_identifier", "screen_text", "screen_total"]

_NUMBER = re.compile(r"[-+\u2212(]?[$€£¥]?\s?[-+]?[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?\s?[-%$€£¥)]?")
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?([-/.])\d\d?\2\d\d(\d\d)?|\d\d?[- ][a-z]{3,9}[- ]\d{2,4}|[a-z]{3,9} \d\d?, \d{4})"
    r"([T ].*)?|\d\d?:\d\d:\d\d",
    re.IGNORECASE,
)
_DECIMAL_COMMA = re.compile(r"[^,]*,(\d{1,2}|\d{4,})\D*")
_IDENTIFIER_NAME = re.compile(r"(.*[_ .])?(id|ID|Id)|.*[a-z](Id|ID)|index|Unnamed: \d+")
_MISSING_MARKS = {"", "-", "--", "\u2013", "\u2014", ".", "?", "#n/a", "<na>", "n.a.", "n/a", "na", "nan", "null"}
# Colour codes, HTML, Markdown's bold, and characters that do not show.
_MARKUP = re.compile(r"\x1b\[[\d;]*m|</?[a-z]+>|&nbsp;|\*\*|[\x00-\x1f\u200b\ufeff]")
_MAX_TEXT_CODES = (
    12  # up to here, digits stored as text are a survey's codes; more need leading zeros to pass for codes
)
_MIN_IDENTIFIERS = 20  # fewer distinct values may be categories, however few the rows


def _override(label: Hashable, kind: str) -> str:
    return f"To fit it as it is, pass kinds={{{label!r}: {kind!r}}}."


def screen_text(label: Hashable, distinct: Sequence[Hashable], counts: np.ndarray) -> None:
    """Raise if a column of text is not a set of categories, and warn if its levels look untidy."""
    texts = [str(cell).strip() for cell in distinct]
    if dates := _mostly(_DATE, texts, counts):
        raise ValueError(
            f"Column {label!r} holds dates as text, such as {dates[0]!r}. Turn them into a number, such as the days "
            f"since a start date, or leave the column out of the graph. {_override(label, 'categorical')}"
        )
    marks = [text for text in texts if text.lower() in _MISSING_MARKS]
    numbers = _mostly(_NUMBER, texts, counts * np.array([text not in marks for text in texts]))
    is_short_or_padded = len(texts) <= _MAX_TEXT_CODES or any(len(text) > 1 and text[0] == "0" for text in numbers)
    are_codes = is_short_or_padded and not marks and all(text.isdigit() for text in numbers)
    if numbers and not are_codes:
        raise ValueError(
            f"Column {label!r} holds numbers read as text. {_why_text(texts, numbers)} "
            + _override(label, "categorical")
        )
    if len(texts) >= _MIN_IDENTIFIERS and len(texts) > counts.sum() / 2:
        raise ValueError(
            f"Column {label!r} looks like an identifier or free text: {len(texts)} different values in "
            f"{counts.sum()} rows, such as {texts[0]!r}. Leave it out of the graph, or group its values."
        )
    if marks:
        warn(f"Column {label!r}: {listing(marks)} is fitted as a level. If it marks a missing cell, make it None.")
    spellings: dict[str, Hashable] = {}
    for cell, text in zip(distinct, texts, strict=True):
        if (first := spellings.setdefault(_folded(text), cell)) is not cell:
            warn(f"Column {label!r}: {first!r} and {cell!r} are fitted as different levels. Merge them if they agree.")
            break


def _folded(text: str) -> str:
    text = unicodedata.normalize("NFKC", _MARKUP.sub("", text))
    return text.casefold().rstrip(".") if len(text) > 2 else text  # short codes, such as Aa and aa, differ by case


def _mostly(pattern: re.Pattern[str], texts: list[str], counts: np.ndarray) -> list[str]:
    """The texts that match, if they make up most of the rows."""
    matches = np.array([pattern.fullmatch(text) is not None for text in texts])
    return [texts[at] for at in np.flatnonzero(matches)] if counts[matches].sum() > counts.sum() / 2 else []


def _why_text(texts: list[str], numbers: list[str]) -> str:
    if commas := [text for text in numbers if _DECIMAL_COMMA.fullmatch(text)]:
        return f"The likely cause is a decimal comma, as in {commas[0]!r}: read the file with decimal=','."
    if others := sorted(set(texts) - set(numbers)):
        return (
            f"The likely cause is {listing(others, limit=5)} among them: remove the rows that are not data, "
            "and name the marks for missing cells in na_values= (null_values= in Polars) when reading the file."
        )
    if dressed := [text for text in numbers if not re.fullmatch(r"[-+]?\d*\.?\d*([eE][-+]?\d+)?", text)]:
        return (
            f"The likely cause is a separator or a symbol, as in {dressed[0]!r}: "
            "read the file with thousands= or decimal=, or strip the symbol and use pd.to_numeric."
        )
    return f"Convert cells such as {numbers[0]!r} with pd.to_numeric, or leave the column out if it is an identifier."


def screen_identifier(label: Hashable, distinct: np.ndarray, counts: np.ndarray) -> None:
    """Raise if a column of whole numbers only numbers the rows."""
    if len(distinct) < _MIN_IDENTIFIERS or counts.max() > 1:
        return
    counts_rows = len(distinct) > 100 and distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    if counts_rows or _IDENTIFIER_NAME.fullmatch(str(label)):
        raise ValueError(
            f"Column {label!r} looks like an identifier: every row has its own whole number. "
            f"Leave it out of the graph. {_override(label, 'integer')}"
        )


def screen_total(label: Hashable, values: np.ndarray) -> None:
    """Warn if one value is a spreadsheet's total of the others."""
    values = values[~np.isnan(values)]
    largest = np.abs(values).argmax()
    total, others = values[largest], np.delete(values, largest)
    if len(others) >= 5 and abs(total) > 2 * np.abs(others).max() > 0 and np.isclose(total, others.sum(), atol=0):
        warn(f"The value {total:g} of column {label!r} is the sum of the others. If its row is a total, drop it.")
