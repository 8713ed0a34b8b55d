"""What resumable studies share: a folder of results, and tables written into a docs page."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

__all__ = [
    "ROOT",
    "Results",
    "geometric_mean",
    "markdown",
    "publish",
    "threads",
    "write_sections",
]

ROOT = Path(__file__).parents[1]


class Results:
    """One JSON file of numbers per run, at a path made of the run's key. Quick runs are kept apart."""

    def __init__(self, study: str, key_names: Sequence[str], quick: bool = False) -> None:
        self.folder = ROOT / "benchmarks" / "results" / (f"{study}-quick" if quick else study)
        self.key_names = key_names

    def ensure(self, key: Sequence[object], run: Callable[[], Mapping[str, float]]) -> None:
        """Run and record, unless this key already has a record."""
        path = self.folder / ("/".join(map(str, key)) + ".json")
        if path.exists():
            return
        scores = run()
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renaming is atomic, so an interrupted run leaves no half record.
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(scores), encoding="utf-8")
        draft.replace(path)
        print(*key, *(f"{name}={value:.3g}" for name, value in scores.items()), flush=True)

    def forget(self, *key_start: str) -> None:
        folder = self.folder.joinpath(*key_start)
        if folder.exists():
            shutil.rmtree(folder)

    def table(self) -> pd.DataFrame:
        """A row per run: its key as text, then its numbers."""
        return pd.DataFrame(
            dict(zip(self.key_names, path.relative_to(self.folder).with_suffix("").parts, strict=True))
            | json.loads(path.read_text(encoding="utf-8"))
            for path in sorted(self.folder.rglob("*.json"))
        )


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Limit torch, and the BLAS and OpenMP libraries loaded so far."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count):
            yield
    finally:
        torch.set_num_threads(before)


def geometric_mean(figures: pd.Series) -> float:
    return float(np.exp(np.log(figures.astype(float)).mean()))


def _cell(value: object) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"
    return str(value)


def markdown(table: pd.DataFrame) -> str:
    """Three significant digits, and an empty cell for what was not run."""
    if table.empty:
        return "None recorded."
    return table.astype(object).map(_cell).to_markdown(index=False, disable_numparse=True)


def write_sections(page: Path, sections: Mapping[str, str]) -> None:
    """Replace what stands between `<!-- NAME -->` and `<!-- /NAME -->`, for each section's name."""
    text = page.read_text(encoding="utf-8")
    for name, body in sections.items():
        before, _, after = re.split(f"<!-- /?{name} -->", text)
        text = f"{before}<!-- {name} -->\n\n{body}\n\n<!-- /{name} -->{after}"
    page.write_text(text, encoding="utf-8")


def publish(study: str, sections: Mapping[str, str], quick: bool) -> None:
    """Write a study's tables into its docs page. A quick run's figures mean little, so they are only printed."""
    if quick:
        print("\n\n".join(sections.values()))
    else:
        write_sections(ROOT / "docs" / "benchmarks" / f"{study}.md", sections)
