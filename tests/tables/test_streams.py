import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import pyro_causalnf as cnf
from pyro_causalnf.learning import trainer
from pyro_causalnf.learning.search import learner

GRAPH = [("a", "b"), ("b", "c")]

WORKER = """
import sys
import torch.distributed
import pyro_causalnf as cnf

folder, rank = sys.argv[1], int(sys.argv[2])
cnf.tables.streams.SAMPLE_ROWS = 500
torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
options = {"distributed": True, "device": sys.argv[3], "checkpoint": f"{folder}/steps"}
model = cnf.fit(f"{folder}/rows.parquet", [("a", "b"), ("b", "c")], **options)
model.save(f"{folder}/{rank}.cnf")
torch.distributed.destroy_process_group()
"""


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr("pyro_causalnf.tables.streams.SAMPLE_ROWS", 500)


@pytest.fixture
def parquet(chain, tmp_path):
    # Sorted rows make every batch, and every process's share, unlike the whole.
    chain.sort_values("b").to_parquet(tmp_path / "rows.parquet", row_group_size=1500)
    return tmp_path / "rows.parquet"


def gap(model, other, rows):
    return (model.log_prob(rows) - other.log_prob(rows)).abs().mean()


def test_a_stream_gives_the_fit_of_the_whole_table(chain, chain_model, parquet):
    for source in (parquet, lambda: (chain[start::3] for start in range(3)), [chain[:10], chain[:0], chain[10:]]):
        model = cnf.fit(source, GRAPH, progress=False)
        assert model.setup.rows == 4000 and gap(model, chain_model, chain[["a", "b", "c"]]) < 0.003


@pytest.fixture(scope="module")
def typed():
    """A table whose first and second halves hold different labels, and whole and fractional doses."""
    rng, n = np.random.default_rng(3), 120
    sizes = np.r_[rng.choice(["S", "M"], 60), rng.choice(["M", "L"], 60)]
    return pd.DataFrame(
        {
            "dose": np.r_[rng.integers(1, 3, 60), rng.choice([0.5, 1], 60)],
            "size": pd.Categorical(sizes, ["S", "M", "L"], ordered=True),
            "code": pd.Categorical(np.r_[rng.choice([7, 30], 60), rng.choice([2, 7], 60)]),
            "flag": rng.random(n) < 0.5,
            "zip": rng.choice(["01", "1"], n),
            "late": np.r_[[None] * 60, rng.choice(["u", "v"], 60)],
            "y": rng.normal(size=n),
        }
    )


def assert_same_model(source, table, **options):
    graph = cnf.CausalGraph([("dose", "y")], nodes=table.columns)
    streamed, whole = (cnf.fit(data, graph, progress=False, **options) for data in (source, table))
    for node, column in whole.schema.columns.items():
        found = streamed.schema.columns[node]
        assert (found.domain, list(map(repr, found.choices))) == (column.domain, list(map(repr, column.choices)))
    assert gap(streamed, cnf.fit([table], graph, progress=False, **options), table) < 1e-9


def halves(table):
    first, second = table[:60].astype({"dose": int}), table[60:].iloc[:, ::-1]
    return [
        half.assign(size=half["size"].cat.remove_unused_categories(), code=half.code.cat.remove_unused_categories())
        for half in (first, second)
    ]


def test_batches_that_disagree_on_types_categories_and_columns(typed):
    first, second = halves(typed)
    assert_same_model([first, second], typed)
    assert_same_model([second, first.drop(columns="late").assign(unused=[[{}]] * 60)], typed)
    assert_same_model([pa.record_batch(first), second], typed)
    assert_same_model([first.assign(y=first.y.map(Decimal)), second], typed)
    polars = [
        pl.from_pandas(half.drop(columns="code"))
        for half in (first.astype({"size": str}), second.astype({"size": str}))
    ]
    assert_same_model(polars, typed.drop(columns="code").astype({"size": str}))


def test_parquet_files_that_disagree(typed, tmp_path):
    for number, half in enumerate(halves(typed)):
        half.assign(unused=[[number], "text"][number : number + 1] * 60).to_parquet(tmp_path / f"{number}.parquet")
    assert_same_model(tmp_path.as_uri(), typed)
    with pytest.raises(KeyError, match="Did you mean 'dose'"):
        cnf.fit(tmp_path, [("dosr", "y")])


@pytest.mark.parametrize("keys", [["flag", "dose"], ["code", "zip"]])
def test_hive_partitions_keep_their_types(typed, tmp_path, keys):
    typed.to_parquet(tmp_path, partition_cols=keys)
    assert_same_model(tmp_path, typed)


def test_an_order_is_kept_or_asked_for(typed, tmp_path):
    table = typed[["dose", "size", "y"]]
    enum = pl.from_pandas(table.astype({"size": str})).cast({"size": pl.Enum(["S", "M", "L"])})
    enum.write_parquet(tmp_path / "polars", partition_by="size")
    assert_same_model(tmp_path / "polars", table)
    table.to_parquet(tmp_path / "pandas", partition_cols=["size"])
    reversed_part = table.assign(size=table["size"].cat.reorder_categories(["L", "M", "S"]))
    for source in (tmp_path / "pandas", [table[:60], reversed_part[60:]]):
        with pytest.raises(ValueError, match=r"'size' is ordered.*kinds="):
            assert_same_model(source, table)
        assert_same_model(source, table, kinds={"size": ["S", "M", "L"]})


def test_the_sample_of_a_stream_does_not_depend_on_its_library(chain):
    batches = [chain[:2000], chain[2000:]]
    first = cnf.fit(batches, GRAPH, progress=False)
    second = cnf.fit([pl.from_pandas(batch.iloc[:, ::-1]) for batch in batches], GRAPH, progress=False)
    assert gap(first, second, chain) < 1e-9


def test_what_only_one_late_row_shows_is_not_missed(rng):
    data = pd.DataFrame({"x": rng.choice(["u", "v"], 5000), "y": rng.poisson(20, 5000).astype(float), "z": 0})
    data.iloc[4321], data.iloc[4322, 1] = ("w", -3.0, 1), 20.5
    model = cnf.fit([data], [("x", "y"), ("x", "z")], progress=False)
    assert model.kinds == {"x": "categorical", "y": "continuous", "z": "binary"}
    assert np.isfinite(model.log_prob(data)).all()


def test_a_stream_with_missing_cells_weights_and_experiments(chain, rng):
    data = chain.assign(w=np.where(chain.b > 0, 2.0, 1.0), arm=None)
    data = data[rng.random(4000) < 1 / data.w]
    data.loc[rng.random(len(data)) < 0.5 * (data.b > 0), "a"] = np.nan
    data.loc[data.index[:500], ["c", "arm"]] = 9.0, "c"
    data.loc[data.index[-1], ["b", "w"]] = np.inf, 0.0
    drawn = cnf.fit([data], GRAPH, weights="w", intervened="arm", progress=False).sample(50_000, seed=0)
    np.testing.assert_allclose(drawn.mean() / drawn.std(), 0, atol=0.06)


def test_a_stream_that_cannot_be_read_twice_is_refused(chain, tmp_path):
    once = iter([chain[:100]])
    with pytest.raises(TypeError, match="twice"):
        cnf.fit(once, GRAPH)
    with pytest.raises(ValueError, match="100 rows when first read, and then 0"):
        cnf.fit(lambda: once, GRAPH, progress=False)
    chain.to_csv(tmp_path / "rows.csv")
    with pytest.raises(ValueError, match="not Parquet"):
        cnf.fit(tmp_path / "rows.csv", GRAPH)


@pytest.mark.parametrize(
    ("step", "has_missing"), [("fit_mechanism", False), ("refit_mechanism", False), ("completed", True)]
)
def test_an_interrupted_fit_resumes(chain, tmp_path, monkeypatch, step, has_missing):
    data = chain[:400].assign(a=chain.a.mask(chain.index < 20)) if has_missing else [chain[:1000]]
    owner = trainer if has_missing else learner
    calls, original, limit = [], getattr(owner, step), [0 if has_missing else 2]

    def interruptible(*arguments):
        if len(calls) == limit[0]:
            raise KeyboardInterrupt
        calls.append(step)
        return original(*arguments)

    straight = cnf.fit(data, GRAPH, progress=False)
    monkeypatch.setattr(owner, step, interruptible)
    with pytest.raises(KeyboardInterrupt):
        cnf.fit(data, GRAPH, checkpoint=tmp_path, progress=False)
    limit[0] = None
    resumed = cnf.fit(data, GRAPH, checkpoint=tmp_path, progress=False)
    assert len(calls) == (1 if has_missing else 3) and gap(resumed, straight, chain) < 1e-12


def test_a_checkpoint_of_other_data_is_not_used(chain, tmp_path):
    cnf.fit(chain[:200], GRAPH, checkpoint=tmp_path, progress=False)
    model = cnf.fit(chain[:200] + 100 * np.eye(200, 4), GRAPH, checkpoint=tmp_path, progress=False)
    assert gap(model, cnf.fit(chain[:200] + 100 * np.eye(200, 4), GRAPH, progress=False), chain) == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_two_processes_agree_with_one(chain, parquet, tmp_path, device):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    commands = ([sys.executable, "-c", WORKER, str(tmp_path), str(rank), device] for rank in range(2))
    workers = [subprocess.Popen(command, env=environment, cwd=Path(cnf.__file__).parents[1]) for command in commands]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (cnf.load(tmp_path / f"{rank}.cnf") for rank in range(2))
    assert first.setup.rows == 4000 and gap(first, second, chain) == 0
    assert gap(first, cnf.fit(parquet, GRAPH, progress=False), chain) < 1e-6
