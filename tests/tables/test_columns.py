import datetime
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_causalnf import CausalWarning, Domain
from pyro_causalnf.tables.columns import MAX_LEVELS, impossible, infer_column
from pyro_causalnf.tables.schema import Schema

INF = math.inf
N = 1000


def column(values, kind=None, dtype=None, name="x"):
    return infer_column(pd.Series(values, name=name, dtype=dtype), kind)


@pytest.mark.parametrize(
    ("make", "kind", "bounds", "atoms"),
    [
        (lambda r: r.normal(size=N), "continuous", (-INF, INF), ()),
        (lambda r: 1e9 + r.normal(size=N), "continuous", (-INF, INF), ()),
        (lambda r: 1e-9 * r.normal(10, size=N), "continuous", (-INF, INF), ()),
        (lambda r: 1e30 * r.normal(size=N), "continuous", (-INF, INF), ()),
        (lambda r: r.normal(size=N).round(1), "continuous", (-INF, INF), ()),
        (lambda r: np.repeat(r.normal(size=20), 50), "continuous", (-INF, INF), ()),
        (lambda r: r.lognormal(size=N), "continuous", (0, INF), ()),
        (lambda r: -r.lognormal(size=N), "continuous", (-INF, 0), ()),
        (lambda r: r.normal(-4, size=N), "continuous", (-INF, INF), ()),
        (lambda r: r.integers(1, 8, (3, N)).mean(0), "continuous", (1, 7), (1, 7)),
        (lambda r: r.beta(2, 5, N), "continuous", (0, 1), ()),
        (lambda r: r.normal(6, size=N), "continuous", (-INF, INF), ()),
        (lambda r: r.gamma(10, size=N), "continuous", (0, INF), ()),
        (lambda r: r.beta(2, 8, N), "continuous", (0, 1), ()),
        (lambda r: r.beta(8, 8, N), "continuous", (0, 1), ()),
        (lambda r: 100 * r.beta(2, 2, N), "continuous", (0, 100), ()),
        (lambda r: 100 * r.random(N), "continuous", (0, 100), ()),
        (lambda r: (r.random(N) > 0.4) * r.lognormal(size=N), "continuous", (0, INF), (0,)),
        (lambda r: np.append(r.exponential(size=N), 0), "continuous", (0, INF), (0,)),
        (lambda r: r.normal(size=N).clip(max=1.5), "continuous", (-INF, 1.5), (1.5,)),
        (lambda r: r.poisson(0.7, N), "integer", (0, INF), ()),
        (lambda r: r.integers(250, 18000, N), "integer", (0, INF), ()),
        (lambda r: r.integers(1950, 2020, N).astype(float), "integer", (-INF, INF), ()),
        (lambda r: [23, 45, 31, 60], "integer", (0, INF), ()),
        (lambda r: r.integers(1, 6, N), "ordinal", (-INF, INF), ()),
        (lambda r: r.choice([0.5, 1, 2.5], N), "ordinal", (-INF, INF), ()),
        (lambda r: r.random(N) < 0.01, "binary", (-INF, INF), ()),
        (lambda r: r.choice(["0", "1"], N), "binary", (-INF, INF), ()),
        (lambda r: r.choice(["a", "b", "c"], N), "categorical", (-INF, INF), ()),
        (lambda r: pd.Categorical(r.integers(0, 4, N)), "categorical", (-INF, INF), ()),
        (lambda r: pd.cut(r.random(N), 3), "ordinal", (-INF, INF), ()),
        (lambda r: [7.5] * 5, "constant", (-INF, INF), ()),
    ],
)
def test_inferred_kind_bounds_and_atoms(rng, make, kind, bounds, atoms):
    found = column(make(rng))
    assert (found.kind, (found.domain.lower, found.domain.upper), found.domain.atoms) == (kind, bounds, atoms)


def test_kinds_override_inference():
    assert column([1, 2, 3] * 9, "continuous").kind == "continuous"
    assert column([1, 2, 3] * 9, "integer").kind == "integer"
    assert column([3, 1, 2] * 9, "categorical").labels == (1, 2, 3)
    assert column(["M", "S", "L"], ["S", "M", "L", "XL"]).labels == ("S", "M", "L")
    assert column([2.5, 3.5, 4.5], Domain(lower=2, upper=5)).domain == Domain(lower=2, upper=5)


@pytest.mark.parametrize(
    ("values", "kind", "cause"),
    [
        (["1,5", "2,25", "3"], None, "decimal comma"),
        (["1.5", "n/a", "2.5"], None, "'n/a'.*na_values"),
        (["1", "?", "?", "?", "2"], None, "na_values"),
        (["1,200", "3,400"], None, "thousands="),
        (["12%", "15%"], None, "symbol"),
        ([1.5, 2.5, "missing"], None, "'missing'"),
        ([f"P{i:03}" for i in range(50)], None, "identifier"),
        (range(500), None, "identifier"),
        (pd.date_range("2020", periods=5), None, "dates"),
        ([datetime.date(2020, 1, 2)] * 3, None, "dates"),
        (["2020-01-02", "2020-03-04"], None, "dates"),
        (["02/01/2020", "04/03/2020"], None, "dates"),
        ([1.0, 2.0, np.inf], None, "inf.*division by zero"),
        ([2**60, 2**60 + 1, 2**60 + 5], None, "more digits"),
        ([None, None], None, "no values"),
        ([[1], [2]], None, "nested"),
        ([1j, 2j], None, "complex"),
        ([f"c{i}" for i in range(MAX_LEVELS + 1)] * 3, None, f"limit is {MAX_LEVELS}"),
        (range(201), "ordinal", "limit is 200"),
        ([f"c{i}" for i in range(201)], [f"c{i}" for i in range(201)], "limit is 200"),
        ([1, 2], "continous", "Did you mean 'continuous'"),
        ([1, 2, 3], "binary", "cannot be binary"),
        ([1.5, 2, 3], "integer", "cannot be integer"),
        (["a", "b", "c"], "continuous", "takes numbers"),
        (["a", "b", "c"], "ordinal", "List the levels"),
        (["a", "b", "c"], ["a", "b"], "'c'"),
        ([-1.0, 0.5, 1.0], Domain(lower=0), "outside"),
    ],
)
def test_a_bad_column_is_named_with_its_cause(values, kind, cause):
    with pytest.raises((ValueError, TypeError), match=f"'income'.*{cause}"):
        column(values, kind, name="income")


@pytest.mark.parametrize(
    ("values", "doubt"),
    [
        (["yes", "no", "Yes "], "'Yes ' and 'yes'"),
        (["café", "cafe\u0301"], "different levels"),
        (["a", "b", "n/a"], "n/a"),
        (["south", "north", "south\u200b"], "different levels"),
        (["south", "north", "<b>south</b>"], "different levels"),
        ([3, 1, 4, 1, 5, 14], "total"),
        ([3, 1, 14, 4, None, 1, 5], "total"),
    ],
)
def test_untidy_cells_warn(values, doubt):
    with pytest.warns(CausalWarning, match=doubt):
        column(values)


@pytest.mark.parametrize(
    ("dtype", "value", "widened"),
    [
        ("int8", 300, "int64"),
        ("uint8", -1, "int64"),
        ("int64", 2.5, "float64"),
        ("int64", 1e30, "float64"),
        ("Int8", 300, "Int64"),
        ("float16", 1e6, "float64"),
        ("float32", 1e-60, "float64"),
    ],
)
def test_a_dtype_is_widened_rather_than_overflowed(dtype, value, widened):
    decoded = column([1, 5, 9], dtype=dtype).decode(np.array([float(value)]))
    assert (decoded[0], decoded.dtype) == (value, widened)


NUMBERS = st.floats(-1e6, 1e6, width=32, allow_subnormal=False)
CELLS = {
    **dict.fromkeys(["float64", "float32", "Float64", "double[pyarrow]"], NUMBERS),
    **dict.fromkeys(["int8", "Int64", "int32[pyarrow]", "object", "category"], st.integers(-100, 100)),
    **dict.fromkeys(["bool", "boolean", "bool[pyarrow]"], st.booleans()),
    **dict.fromkeys(["string", "string[pyarrow]"], st.sampled_from(["a", "é b", "$c$"])),
}


@pytest.mark.parametrize("dtype", CELLS)
@given(st.data())
def test_cells_survive_encoding_and_lie_in_their_domain(dtype, data):
    cells = pd.Series(data.draw(st.lists(CELLS[dtype], min_size=1, max_size=30)), name="x", dtype=dtype)
    found = infer_column(cells)
    values = found.encode(cells)
    assert (
        np.isin(values, found.domain.levels).all()
        if found.domain.levels
        else not impossible(found.domain, values).any()
    )
    pd.testing.assert_series_equal(
        pd.Series(found.decode(values), name="x", dtype=found.dtype), cells, check_exact=True
    )


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1))
def test_a_frequency_table_has_the_columns_of_its_repeated_rows(seed):
    rng = np.random.default_rng(seed)
    counts = rng.geometric(0.1, 40) - 1
    counts[0] = 400
    frame = pd.DataFrame(
        {
            "amount": np.r_[0, np.nan, rng.lognormal(size=38)],
            "visits": rng.poisson(3, 40),
            "town": rng.choice(["Ayr", "Bath", "Cork", None], 40),
        }
    )
    repeated = frame.loc[frame.index.repeat(counts)]
    was_set = rng.random(40) < 0.2
    expected = Schema.infer(dict(repeated.items()), {}, {"amount": was_set.repeat(counts)}, False, "pandas")
    assert Schema.infer(dict(frame.items()), {}, {"amount": was_set}, False, "pandas", counts) == expected
