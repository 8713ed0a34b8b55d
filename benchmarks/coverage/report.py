"""Tables for docs/benchmarks/coverage.md."""

import pandas as pd

from benchmarks.coverage.designs import DESIGNS
from benchmarks.study import markdown

__all__ = ["learner_table", "sections"]

_OTHER_QUERIES = {
    "new": "Average effect on new rows without outcomes",
    "rows": "Each new row's own effect",
    "half": "Average effect on half of the fitted rows",
    "quartile": "Effect on the upper quartile",
    "coin": "Among rows picked by a coin",
    "lottery": "Among rows picked by a lottery on the outcome",
    "filtered": "A table of only those rows",
    "direct": "Natural direct effect",
    "indirect": "Natural indirect effect",
}


def sections(runs: pd.DataFrame) -> dict[str, str]:
    """Summarise a row per study as Markdown tables, by the name of their place in the page."""
    runs = runs.reindex(columns=runs.columns.union(["aipw.covers", "aipw.width", "aipw.error"]))
    designs = {name: part for name in DESIGNS if len(part := runs[runs["design"] == name])}
    main = pd.DataFrame(_main_row(name, part) for name, part in designs.items())
    by_size = 100 * runs.pivot_table("fitted.covers", "design", "rows").loc[list(designs)]
    others = pd.DataFrame(
        {
            "Query": text,
            "Design": name,
            "Studies": part[f"{query}.covers"].count(),
            "Covers, %": 100 * part[f"{query}.covers"].mean(),
            "Width": part[f"{query}.width"].mean(),
            "Mean error": part[f"{query}.error"].mean(),
            "RMSE": _rmse(part[f"{query}.error"]),
        }
        for query, text in _OTHER_QUERIES.items()
        for name, part in designs.items()
        if f"{query}.covers" in part and part[f"{query}.covers"].notna().any()
    )
    sizes = by_size.rename(columns="{:,} rows".format).rename_axis(index="Design").reset_index()
    return {"main": markdown(main), "sizes": markdown(sizes), "others": markdown(others)}


def learner_table(runs: pd.DataFrame) -> str:
    """Summarise the studies whose outcome SVI trained."""
    rows = (
        {
            "Outcome": learner,
            "Design": name,
            "Studies": len(part),
            "Fitted table covers, %": 100 * part["fitted.covers"].mean(),
            "Its width": part["fitted.width"].mean(),
            "New rows cover, %": 100 * part["new.covers"].mean(),
            "Their width": part["new.width"].mean(),
            "Their mean error": part["new.error"].mean(),
            "Their RMSE": _rmse(part["new.error"]),
        }
        for (learner, name), part in runs.groupby(["learner", "design"])
    )
    return markdown(pd.DataFrame(rows))


def _main_row(name: str, runs: pd.DataFrame) -> dict[str, object]:
    covers, width = 100 * runs["fitted.covers"].mean(), (runs["fitted.width"] / runs["aipw.width"]).mean()
    return {
        "Design": name,
        "Studies": len(runs),
        "Covers, %": covers,
        "AIPW covers, %": 100 * runs["aipw.covers"].mean(),
        "Width / AIPW's": width,
        "RMSE": _rmse(runs["fitted.error"]),
        "AIPW's RMSE": _rmse(runs["aipw.error"]),
        "CPU seconds": runs["seconds"].mean(),
    }


def _rmse(errors: pd.Series) -> float:
    return (errors**2).mean() ** 0.5
