"""The speed targets, each beside the figure reached. Where a target spans several cases, the worst is given."""

from collections.abc import Iterator

import pandas as pd

from benchmarks.speed.records import QUERIES, RUNG, case_name, contest, ladder, query_times
from benchmarks.study import Target, geometric_mean

__all__ = ["targets"]

_DRAWS = "query in ['sample', 'intervene', 'counterfactual'] and rows > 1"
_DENSITY = "query == 'log_prob' and rows > 1"
_ONE_ROW = "query == 'counterfactual' and rows == 1 and nodes == 10"
_SPEEDUPS = [
    (
        "Sampling, interventions and counterfactuals, 10 nodes or more",
        f"{_DRAWS} and nodes >= 10",
        "causalflows-maf",
        10,
    ),
    ("The same, 3 nodes", f"{_DRAWS} and nodes == 3", "causalflows-maf", 5),
    ("The same, all graphs", _DRAWS, "causalflows-nsf", 20),
    ("`log_prob`", _DENSITY, "causalflows-maf", 1),
    ("`log_prob`", _DENSITY, "causalflows-nsf", 3),
    ("One-row counterfactual, 10 nodes", _ONE_ROW, "causalflows-maf", 1),
    ("One-row counterfactual, 10 nodes", _ONE_ROW, "dowhy", 1),
]


def _worst(ratios: pd.Series, highest: bool = False) -> str:
    ratios = ratios.dropna()
    if ratios.empty:
        return ""
    worst = ratios.idxmax() if highest else ratios.idxmin()
    others = f"; all {len(ratios)} cases span {ratios.min():.3g} to {ratios.max():.3g}" if len(ratios) > 1 else ""
    return case_name(*worst) + others


def _queries(times: pd.DataFrame) -> Iterator[Target]:
    for text, cases, peer, factor in _SPEEDUPS:
        chosen = times.query(cases)
        for ours, noise in [("table", "mixed"), ("additive", "additive")]:
            # DoWhy's time depends on the table, and it was fitted to the mixed one.
            if ours == "table" or peer != "dowhy":
                ratios = chosen[peer] / chosen[ours]
                yield Target(
                    f"{text}, {noise} noise: times {peer}", ratios.min(), at_least=factor, basis=_worst(ratios)
                )
    large = times.query("rows == 100000")
    ratios = large["handlers"] / large["table"]
    text = "Handlers' time over the table methods', 100,000 rows"
    yield Target(text, ratios.max(), at_most=1.5, basis=_worst(ratios, highest=True))


def _other_peers(table: pd.DataFrame) -> Iterator[Target]:
    paper = contest(table, "paper", ["scm"], ["table", "dowhy"])
    text = "Counterfactuals on the paper's SCMs: times dowhy"
    yield Target(text, geometric_mean(paper["dowhy"] / paper["table"]), at_least=2, basis=f"mean of {len(paper)} SCMs")
    svi = ladder(table, "svi", ["flow", "peer_svi", "peer_plain"])
    for step, how in [("peer_svi", "under SVI"), ("peer_plain", "in plain torch")]:
        text = f"One SVI step on `CausalFlow`: times causalflows-maf {how}"
        yield Target(text, (svi[step] / svi["flow"]).min(), at_least=1, basis=f"worst of {len(svi)} graphs")


def _growth(text: str, records: pd.DataFrame, unit: str) -> Target:
    """Compare the time per row, or per edge, of the two largest sizes."""
    per_unit = records[["fit", *QUERIES]].div(records[unit], axis="index")
    if len(per_unit) < 2:
        return Target(text, None, at_most=1.5)
    ratios = per_unit.iloc[-1] / per_unit.iloc[-2]
    before, after = records[unit].iloc[-2:]
    return Target(text, ratios.max(), at_most=1.5, basis=f"{ratios.idxmax()}, {before:,.0f} to {after:,.0f} {unit}")


def _scaling(table: pd.DataFrame) -> Iterator[Target]:
    rows, nodes, depth = (ladder(table, part, RUNG) for part in ["rows", "nodes", "depth"])
    yield _growth("Linear in rows: growth of the time per row over the last step", rows, "rows")
    yield _growth("Linear in edges: growth of the time per edge over the last step", nodes, "edges")
    yield Target("10 million rows by 10 columns: peak GB", rows["peak_gb"].get("10000000"), at_most=4)
    for noise, records in [("mixed", nodes), ("additive", ladder(table, "additive-nodes", RUNG))]:
        text = f"1,000 nodes by 20,000 rows, {noise} noise: seconds to fit"
        yield Target(text, records["fit"].get("1000"), at_most=300, basis="2 cores")
    yield Target("Nodes in a chain fitted and queried", depth["nodes"].max(), at_least=1000)
    walls = contest(table, "threads", ["work"], ["1", "2"]).query("size == '100000'").set_index("work")
    gains = walls["1"] / walls["2"]
    basis = ", ".join(f"{work} {gain:.2f}" for work, gain in gains.items())
    yield Target("Speed on two threads as a multiple of one, 100,000 rows", gains.min(), at_least=1, basis=basis)


def targets(table: pd.DataFrame) -> list[Target]:
    return [*_queries(query_times(table)), *_other_peers(table), *_scaling(table)]
