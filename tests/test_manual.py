"""The manual's examples run, and every public name is documented with one."""

import inspect
import pkgutil
import re
from pathlib import Path

import matplotlib
import pytest

import pyro_causalnf as cnf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run(page):
    """Run a page's Python blocks from top to bottom. One that cannot run here is fenced as `py`."""
    names = {"__name__": page.stem}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    return names


@pytest.mark.parametrize("page", filter(blocks, PAGES[1:]), ids=lambda page: page.stem)
@pytest.mark.filterwarnings("ignore")
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    assert "cnf" in run(page)


def test_the_readme_example_recovers_the_effect_that_it_simulates():
    assert run(PAGES[0])["effect"].estimate == pytest.approx(2, abs=0.25)


def public_objects():
    """The functions and classes that the API reference shows, and the methods of `FlowSCM`."""
    found = {f"cnf.{name}": getattr(cnf, name) for name in cnf.__all__}
    found |= {f"FlowSCM.{name}": member for name, member in vars(cnf.FlowSCM).items() if name[0] != "_"}
    for path in re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE):
        item = pkgutil.resolve_name(path)
        found |= {f"{path}.{n}": getattr(item, n) for n in item.__all__} if inspect.ismodule(item) else {path: item}
    return {name: item for name, item in found.items() if inspect.isfunction(item) or inspect.isclass(item)}


def test_every_public_name_has_an_example_and_says_what_it_returns():
    texts = {name: (item, inspect.getdoc(item) or "") for name, item in public_objects().items()}
    assert not [name for name, (_, text) in texts.items() if ">>>" not in text]
    returning = {n: text for n, (f, text) in texts.items() if inspect.isfunction(f) and f.__annotations__["return"]}
    assert not [name for name, text in returning.items() if not re.search(r"\bReturns?\b", text)]
