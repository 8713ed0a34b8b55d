"""The tables of docs/benchmarks/accuracy.md."""

from pathlib import Path

import pandas as pd

from benchmarks.accuracy.plan import ABLATION_SCMS, ABLATIONS, PEERS
from benchmarks.accuracy.runs import Runs
from benchmarks.study import geometric_mean, markdown
from benchmarks.truth.random_scms import training_rows, widest_node

__all__ = ["sections"]

_MAIN = ["default", "floor", *PEERS, "flow", "carefl", "vaca"]
_PUBLISHED = ["published flow", "published carefl", "published vaca"]
_BASELINES = ["least-squares", "gaussian-process"]
_ERRORS = {"counterfactual": "Counterfactual error", "ate": "ATE error", "kl": "KL"}
_TIMES = {"fit_seconds": "Fit, s", "counterfactual_us": "Counterfactual, µs a row", "log_prob_us": "Density, µs a row"}


def _published() -> pd.DataFrame:
    """Each mean stands for five seeds, under labels that no run here shares."""
    means = pd.read_csv(Path(__file__).with_name("published.csv"), comment="#")
    return means.assign(suite="paper").merge(pd.DataFrame({"seed": list("abcde")}), how="cross")


def _present(runs: Runs, methods: list[str]) -> dict[str, Runs]:
    return {method: runs.where(method=method) for method in methods if method in set(runs.table["method"])}


def _summary(runs: Runs) -> pd.DataFrame:
    return pd.DataFrame(
        {"Method": method, "SCMs x seeds": own.extent()}
        | {title: own.overall(metric) for metric, title in (_ERRORS | _TIMES).items()}
        | {"Default's counterfactual error over this": geometric_mean(runs.ratios(method, "counterfactual"))}
        for method, own in _present(runs, _MAIN + _PUBLISHED).items()
    )


def _by_scm(runs: Runs, metric: str, methods: list[str]) -> pd.DataFrame:
    columns = {f"{method} ({own.seeds()})": own.by_scm(metric) for method, own in _present(runs, methods).items()}
    return pd.DataFrame(columns).dropna(axis="columns", how="all").rename_axis("SCM").reset_index()


def _random_by_scm(runs: Runs) -> pd.DataFrame:
    table = _by_scm(runs, "counterfactual", _MAIN)
    table.insert(1, "Rows", table["SCM"].astype(int).map(training_rows))
    table.insert(2, "Most parents", table["SCM"].astype(int).map(widest_node))
    return table.sort_values(["Rows", "Most parents"])


def _flow_beside_peers(runs: Runs) -> pd.DataFrame:
    """Compare `Flow()` with the better of causalflows' two flows, on the seed that all three ran."""
    columns = {"Flow()": "svi-flow", "MAF": "causalflows-maf", "NSF": "causalflows-nsf"}
    first = runs.where(seed="0", suite=["paper", "random"])
    table = pd.DataFrame({title: first.where(method=m).by_scm("counterfactual") for title, m in columns.items()})
    table["Over the better"] = table["Flow()"] / table[["MAF", "NSF"]].min(axis="columns")
    return table.rename_axis("SCM").reset_index()


def _ablations(runs: Runs) -> pd.DataFrame:
    return pd.DataFrame(
        {"SCM": scm, "Method": method, "Seeds": own.seeds()}
        | {title: own.overall(metric) for metric, title in _ERRORS.items()}
        for scm in ABLATION_SCMS
        for method, own in _present(runs.where(scm=scm), ["flow", *ABLATIONS]).items()
    )


def _cases(runs: Runs) -> pd.DataFrame:
    errors = runs.table.groupby(["scm", "method"])["error"].agg(["size", "mean", "max"]).reset_index()
    return errors.set_axis(["Case", "Method", "Seeds", "Mean error", "Worst error"], axis="columns")


def _peer_wins(runs: Runs) -> pd.DataFrame:
    rows = []
    for metric, title in (_ERRORS | {"error": "Error", "fit_seconds": "Fit, s"}).items():
        for peer in PEERS + _BASELINES:
            ours, theirs = runs.shared("default", peer).by_scm(metric), runs.shared(peer, "default").by_scm(metric)
            wins = [f"{scm} ({theirs[scm]:.3g} against {ours[scm]:.3g})" for scm in ours.index[theirs < ours]]
            if wins:
                count = f"{len(wins)} of {theirs.count()}"
                rows.append({"Measure": title, "Winner": peer, "Wins": count, "Where": ", ".join(wins)})
    return pd.DataFrame(rows)


def sections(table: pd.DataFrame) -> dict[str, str]:
    runs = Runs(pd.concat([table, _published()], ignore_index=True))
    paper, random = runs.where(suite="paper"), runs.where(suite="random")
    tables = {
        "svi-flow": _flow_beside_peers(runs),
        "paper": _summary(paper),
        **{f"paper-{metric}": _by_scm(paper, metric, _MAIN + _PUBLISHED[:1]) for metric in _ERRORS},
        "ablations": _ablations(paper),
        "random": _summary(random),
        "random-counterfactual": _random_by_scm(random),
        "rough": _summary(runs.where(suite="rough")),
        "cases": _cases(runs.where(suite="cases")),
        "peer-wins": _peer_wins(runs),
    }
    return {name: markdown(table) for name, table in tables.items()}
