"""The tables of docs/benchmarks/speed.md."""

import pandas as pd

from benchmarks.speed.records import OURS, PEERS, RUNG, case_name, contest, ladder, query_times
from benchmarks.study import markdown

__all__ = ["sections"]


def _peer_wins(cases: dict[str, pd.Series]) -> pd.DataFrame:
    """List the interfaces that the fastest peer beats, from each case's seconds by contender."""
    rows = []
    for case, seconds in cases.items():
        peers = seconds.reindex(PEERS).dropna()
        lags = seconds.reindex(OURS) / peers.min()
        if (lags > 1).any():
            beaten = ", ".join(f"{interface} {lag:.2f}" for interface, lag in lags[lags > 1].items())
            rows.append({"Case": case, "Fastest peer": peers.idxmin(), "Our time over its": beaten})
    return pd.DataFrame(rows)


def sections(table: pd.DataFrame) -> dict[str, str]:
    queries = query_times(table)
    paper = contest(table, "paper", ["scm"], ["table", "dowhy"]).drop(columns="size").set_index("scm")
    svi = ladder(table, "svi", ["flow", "peer_svi", "peer_plain", "flow_weights", "peer_weights"])
    cases = {case_name(*case): times for case, times in queries.iterrows()}
    cases |= {f"counterfactual, {scm}": times for scm, times in paper.iterrows()}
    steps = svi.rename(columns={"flow": "transform", "peer_plain": "causalflows-maf"})
    cases |= {f"SVI step against a plain torch step, {nodes} nodes": times for nodes, times in steps.iterrows()}
    tables = {
        "peer-wins": _peer_wins(cases),
        "queries": (1000 * queries).reset_index(),
        "paper": (1000 * paper).reset_index(),
        "svi": svi.mul([1000, 1000, 1000, 1, 1]).reset_index(names="nodes"),
        **{part: ladder(table, part, RUNG) for part in ["rows", "nodes", "additive-nodes", "depth"]},
        "threads": contest(table, "threads", ["work"], ["1", "2"]).rename(columns={"size": "rows"}),
        "cuda": contest(table, "cuda", ["work"], ["cpu", "cuda"]).rename(columns={"size": "rows"}),
        "features": ladder(table, "features"),
        "imports": ladder(table, "imports"),
    }
    return {name: markdown(table) for name, table in tables.items()}
