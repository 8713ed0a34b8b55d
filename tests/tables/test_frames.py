"""A table means the same in every library and dtype."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_causalnf as cnf
from pyro_causalnf.tables.columns import infer_column
from pyro_causalnf.tables.frames import named_columns, to_pandas

SIZES = ["S", "M", "L"]


def read(table, kind=None):
    cells = named_columns(to_pandas(table), ["x"])["x"]
    column = infer_column(cells, kind)
    return column.kind, column.labels, np.nan_to_num(column.encode(cells), nan=-1).tolist()


def arrow_backed(table):
    return table.to_pandas(types_mapper=pd.ArrowDtype)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(["yes", "no", "é", "B", None]), min_size=2, max_size=12).filter(any))
def test_unordered_labels_are_coded_in_sorted_order_in_every_library(cells):
    labels = tuple(sorted(set(cells) - {None}))
    halves = [pa.array(half, pa.string()).dictionary_encode() for half in (cells[:1], cells[1:])]
    encoded = [pa.chunked_array(halves), pa.array(cells, pa.string_view()), pc.run_end_encode(pa.array(cells))]
    tables = [
        *(pd.DataFrame({"x": cells}, dtype=dtype) for dtype in (object, "string", "category")),
        *(pl.DataFrame({"x": cells}, {"x": dtype}) for dtype in (pl.String, pl.Categorical)),
        *(pa.table({"x": column}) for column in encoded),
        arrow_backed(pa.table({"x": encoded[0]})),
        pa.record_batch({"x": cells}),
    ]
    for table in tables:
        assert read(table)[1:] == (labels, [-1 if cell is None else labels.index(cell) for cell in cells])


def test_labels_of_mixed_types_are_sorted():
    cells = ["b", 10, ("a", 1), 2.5, "a", ("a", "z")]
    for order in (cells, cells[::-1]):
        assert read(pd.DataFrame({"x": order}), "categorical")[1] == (2.5, 10, "a", "b", ("a", 1), ("a", "z"))


def test_a_stated_order_is_kept_in_every_library(tmp_path):
    cells = ["L", "S", None, "M"]
    frame = pd.DataFrame({"x": pd.Categorical(cells, ["XS", *SIZES], ordered=True)})
    enum = pl.DataFrame({"x": cells}, {"x": pl.Enum(["XS", *SIZES])})
    for table in (frame, enum, enum.to_arrow(), pa.table(frame), arrow_backed(pa.table(frame))):
        assert read(table) == ("ordinal", tuple(SIZES), [2, 0, -1, 1])
    assert read(pd.DataFrame({"x": pd.Categorical(["a", "b"], ["b", "a"])}))[1] == ("b", "a")
    cnf.fit(arrow_backed(pa.table(frame.loc[[0, 1, 3] * 5])), cnf.CausalGraph(nodes=["x"])).save(tmp_path / "model")
    assert list(cnf.load(tmp_path / "model").sample(5).x.cat.categories) == SIZES


def test_an_order_is_not_made_up():
    with pytest.raises(ValueError, match="'x' has no order"):
        read(pl.DataFrame({"x": SIZES}, {"x": pl.Categorical}), "ordinal")


def test_nan_is_missing_beside_null():
    assert read(pl.DataFrame({"x": [3.0, np.nan, None, 1.0, 2.0]}), "categorical")[1:] == ((1, 2, 3), [2, -1, -1, 0, 1])


def test_unused_columns_of_any_dtype_pass_through(rng):
    n = 60
    used = {"x": rng.normal(size=n), "y": pl.Series(rng.poisson(20, n), dtype=pl.Int128)}
    unused = {
        "wide": pl.Series([1] * n, dtype=pl.Int128),
        "nested": pl.Series([[2**100]] * n, dtype=pl.List(pl.Int128)),
        "struct": [{"a": "text"}] * n,
        "bytes": [b"\xff"] * n,
        "nothing": [None] * n,
        "nan": [np.nan] * n,
        "size": pl.Series(SIZES * 20, dtype=pl.Enum(SIZES)),
        "code": pl.Series(SIZES * 20, dtype=pl.Categorical),
    }
    table = pl.DataFrame(used | unused | {"object": pl.Series([object()] * n, dtype=pl.Object)})
    model = cnf.fit(table, [("x", "y")], progress=False)
    result = model.counterfactual(table, {"x": 0.0}, num_samples=1, seed=0).drop("draw")
    assert result.schema == table.schema
    assert repr(result.select(*unused).rows()) == repr(table.select(*unused).rows())
    batch = pa.record_batch(
        [used["x"], used["y"].to_list(), pa.nulls(n), pa.array([b""] * n, pa.binary_view())], ["x", "y", "twin", "twin"]
    )
    np.testing.assert_allclose(cnf.fit(batch, [("x", "y")], progress=False).log_prob(table), model.log_prob(table))
