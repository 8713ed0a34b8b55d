"""The speed study's records, reshaped for comparison."""

from collections.abc import Sequence

import pandas as pd

__all__ = ["OURS", "PEERS", "QUERIES", "RUNG", "case_name", "contest", "ladder", "query_times"]

QUERIES = ["sample", "intervene", "counterfactual", "log_prob", "abduct"]
RUNG = ["nodes", "edges", "rows", "fit", *QUERIES, "peak_gb"]
OURS = ["table", "additive", "handlers", "predictive", "transform"]
PEERS = ["causalflows-maf", "causalflows-nsf", "dowhy"]


def case_name(nodes: int, rows: int, query: str) -> str:
    return f"{query}, {nodes} nodes, " + ("one row" if rows == 1 else f"{rows:,} rows")


def ladder(table: pd.DataFrame, part: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """Give one part's records, a row per size."""
    table = table.reindex(columns=table.columns.union(["part", "size"], sort=False))
    records = table[table["part"] == part].drop(columns="part").set_index("size").dropna(axis="columns", how="all")
    records = records.sort_index(key=lambda sizes: pd.to_numeric(sizes, errors="coerce")).astype(float)
    return records if columns is None else records.reindex(columns=columns)


def contest(table: pd.DataFrame, part: str, labels: Sequence[str], contenders: Sequence[str]) -> pd.DataFrame:
    """Unpack numbers named `label/.../contender` into a row per size and labels, and a column per contender."""
    entries = [(size, *name.split("/"), value) for (size, name), value in ladder(table, part).stack().dropna().items()]
    long = pd.DataFrame(entries, columns=["size", *labels, "contender", "seconds"]).astype({"seconds": float})
    wide = long.pivot(index=["size", *labels], columns="contender", values="seconds")
    return wide.reindex(columns=contenders).reset_index()


def query_times(table: pd.DataFrame) -> pd.DataFrame:
    """Give seconds, indexed by nodes, rows and query."""
    times = contest(table, "queries", ["rows", "query"], OURS + PEERS).rename(columns={"size": "nodes"})
    return times.astype({"nodes": int, "rows": int}).set_index(["nodes", "rows", "query"]).sort_index()
