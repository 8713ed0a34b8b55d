"""Promises about the package as a whole."""

import ast
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

import pyro_causalnf as cnf

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pyro_causalnf"
LAYERS = (
    "errors seeding inference_data paper_scms saving graph noise mechanisms interventions flows handlers scm "
    "observations inference learning uncertainty tables estimators diagnostics plots model preprocessing __init__"
)

IMPORT_CHECK = """
import random, sys
import numpy, pandas, pyro, torch

def settings():
    return (
        torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled(), pyro.settings.get(),
        torch.distributions.Distribution._validate_args, torch.get_rng_state().tolist(), numpy.geterr(),
        numpy.random.get_state()[1].tolist(), random.getstate(), list(pyro.get_param_store().keys()),
    )

before = settings()
import pyro_causalnf
assert settings() == before
loaded = {"arviz", "matplotlib", "sklearn", "zuko", "chirho"} & set(sys.modules)
assert not loaded, loaded
"""


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_go_one_way_and_pandas_stays_out_of_the_tensor_layers():
    rank = LAYERS.split().index
    for path in PACKAGE.rglob("*.py"):
        layer = Path(path.relative_to(PACKAGE).parts[0]).stem
        for name in imported_names(path):
            top, *rest = name.split(".")
            assert top != "pyro_causalnf" or rank(rest[0]) <= rank(layer), f"{path} imports {name}"
            assert top != "pandas" or rank(layer) >= rank("tables"), f"{path} imports pandas"


def test_importing_changes_no_setting_and_loads_no_optional_library():
    result = subprocess.run([sys.executable, "-c", IMPORT_CHECK], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_version_is_a_valid_one():
    assert Version(cnf.__version__) > Version("0.1.0")
