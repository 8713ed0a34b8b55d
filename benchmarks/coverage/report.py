"""Tables for docs/benchmarks/coverage.md."""

import pandas as pd

from benchmarks.coverage.designs import DESIGNS
from benchmarks.study import markdown

__all__ = ["sections"]

_OTHER_QUERIES = {
    "new": "Average effect on new rows without outcomes",
    "half": "Average effect on half of the fitted rows",
    "quartile": "Effect on the upper quartile",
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
        "Met": "yes" if 92 <= round(covers, 6) <= 98 and not width > 1.3 else "**no**",
    }


def _rmse(errors: pd.Series) -> float:
    return (errors**2).mean() ** 0.5
