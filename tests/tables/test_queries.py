import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyro
import pyro.distributions as dist
import pytest
import torch
from pandas.testing import assert_frame_equal
from scipy import stats

import pyro_causalnf as cnf

pytestmark = pytest.mark.filterwarnings("error::pyro_causalnf.CausalWarning")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("pyro_causalnf.tables.model._CHUNK_ROWS", 128)


def test_two_interventions_on_a_chain(chain_model):
    for do in ({"a": 1, "c": 5}, {"c": 5, "a": 1}):
        answer = chain_model.counterfactual(pd.DataFrame(0, [0], list("abcd")), do)
        np.testing.assert_allclose(answer, [[1, 2, 5, 5]], atol=0.1)


@pytest.mark.parametrize("node", ["y", "t", "z", "colour", "grade", "visits", "pay", "dose"])
def test_setting_a_node_to_its_factual_value_returns_the_table(mixed_model, mixed, node, small_chunks):
    for same in (mixed[node], lambda natural: natural):
        assert_frame_equal(mixed_model.counterfactual(mixed, {node: same}), mixed, check_exact=True)


def test_a_counterfactual_keeps_the_table_and_its_non_descendants(mixed_model, mixed):
    data = mixed.iloc[:, ::-1].assign(note=pd.Series("text", mixed.index, dtype=object), when=pd.Timestamp(0, tz="UTC"))
    before = data.copy()
    answer = mixed_model.counterfactual(data, {"t": True}, seed=0)
    assert answer.dtypes.equals(data.dtypes) and answer.t.all()
    assert_frame_equal(answer[["z", "note", "when"]], data[["z", "note", "when"]])
    assert (answer.y - data.y)[~data.t].mean() == pytest.approx(2, abs=0.3)
    answer.iloc[:, answer.columns.get_loc("z")] = 0.0
    assert_frame_equal(data, before)


def test_samples_look_like_the_table(mixed_model, mixed):
    drawn = mixed_model.sample(3000, {"grade": "high"}, seed=0)
    assert drawn.dtypes.equals(mixed.dtypes) and set(drawn.grade) == {"high"}
    assert set(drawn.dose) == set(mixed.dose) and set(drawn.colour) == set(mixed.colour)
    assert not mixed_model.sample(5).equals(mixed_model.sample(5))


def test_no_rows_in_gives_no_rows_out(mixed_model, mixed):
    assert mixed_model.sample(0).dtypes.equals(mixed.dtypes)
    assert_frame_equal(mixed_model.counterfactual(mixed[:0], {"t": True}), mixed[:0])
    assert mixed_model.log_prob(mixed[:0]).empty and mixed_model.abduct(mixed[:0]).empty


def test_values_per_row_pair_by_index_or_by_position(chain_model, chain, small_chunks):
    data = chain[:300]
    wanted = data.a / 2
    for given in (wanted[::-1], wanted.to_numpy(), list(wanted), torch.tensor(wanted.to_numpy()), pl.Series(wanted)):
        answer = chain_model.counterfactual(data, {"a": given})
        assert answer.a.equals(wanted)
        np.testing.assert_allclose(answer.d, data.d - data.a, atol=0.15)


def test_functions_get_the_natural_values(chain_model, chain, mixed_model, mixed):
    answer = chain_model.counterfactual(chain, {"a": lambda a: a + 0.5, "c": lambda c: (c + 1).clip(upper=20)})
    np.testing.assert_allclose(answer - chain, np.tile([0.5, 1, 2, 2], (len(chain), 1)), atol=0.1)
    answer = mixed_model.counterfactual(mixed, {"t": lambda t: ~t, "colour": lambda c: c.replace("red", "blue")})
    assert answer.t.equals(~mixed.t) and set(answer.colour) == {"blue", "green"}


def test_a_function_sees_the_tables_index(chain_model, chain, small_chunks):
    data = chain[:300][::-1]
    answer = chain_model.counterfactual(data, {"d": lambda d: d - data.c})
    assert answer.d.equals(data.d - data.c)


def test_a_distribution_per_row_can_be_drawn_but_not_scored(chain_model, chain, small_chunks):
    law = dist.Normal(torch.tensor(chain.a[:300].to_numpy()), 0.01)
    np.testing.assert_allclose(chain_model.sample(300, {"b": law}).b, chain.a[:300], atol=0.06)
    with pytest.raises(ValueError, match="one distribution for all rows"):
        chain_model.log_prob(chain[:300], {"b": law})


def test_distributions_as_interventions(chain_model, mixed_model):
    drawn = chain_model.sample(5000, {"b": dist.Normal(1.0, 0.5)}, seed=0)
    assert abs(drawn.a.corr(drawn.b)) < 0.05 and drawn.c.mean() == pytest.approx(1, abs=0.1)
    drawn = mixed_model.sample(5000, {"colour": {"blue": 0.8, "red": 0.2}, "t": dist.Bernoulli(0.3)}, seed=0)
    assert ((drawn.colour == "blue").mean(), drawn.t.mean()) == pytest.approx((0.8, 0.3), abs=0.02)


def test_several_draws_per_row(mixed_model, mixed):
    rows = mixed[~mixed.t].reset_index(drop=True)[:3]
    draws = mixed_model.counterfactual(rows, {"t": True, "z": rows.z}, num_samples=50, outcomes=["z", "visits"], seed=0)
    assert draws.index.equals(pd.MultiIndex.from_product([range(3), range(50)])) and draws.index.names[-1] == "draw"
    assert draws.z.groupby(level=0).max().equals(rows.z) and (draws.visits.groupby(level=0).min() >= rows.visits).all()


def test_log_prob_matches_the_true_density(chain_model, chain, small_chunks):
    terms = stats.norm.logpdf([chain.a, chain.b - 2 * chain.a, chain.c - chain.b, chain.d - chain.c])
    assert (chain_model.log_prob(chain) - terms.sum(0)).abs().mean() < 0.06
    truncated = chain_model.log_prob(chain, do={"b": chain.b})
    assert (truncated - terms[[0, 2, 3]].sum(0)).abs().mean() < 0.06


def test_abduction_recovers_the_noise(chain_model, chain, mixed_model, mixed):
    assert (chain_model.abduct(chain).b - (chain.b - 2 * chain.a)).abs().mean() < 0.05
    noise = mixed_model.abduct(mixed, seed=0)
    assert (
        noise.index.equals(mixed.index) and "colour[red]" in noise and noise.visits.std() == pytest.approx(1, abs=0.1)
    )


def test_tables_and_the_pyro_model_agree(mixed_model, mixed):
    values = mixed_model.encode(mixed)
    with pyro.plate("rows", len(mixed)):
        trace = pyro.poutine.trace(pyro.condition(mixed_model, values)).get_trace()
    assert trace.log_prob_sum().item() == pytest.approx(mixed_model.log_prob(mixed).sum())
    assert_frame_equal(mixed_model.decode(values, mixed.index), mixed)


@pytest.mark.parametrize(
    ("do", "message"),
    [
        ({"color": "red"}, "'color'. Did you mean 'colour'.*'visits'"),
        ({"colour": "pink"}, "'colour'.*'pink'.*'green'"),
        ({"t": 7}, "'t'.*7.*False, True"),
        ({"t": 0.5}, "'t'.*0.5.*False, True"),
        ({"z": "high"}, "'z' takes numbers"),
        ({"z": None}, "'z' to a missing value"),
        ({"z": np.inf}, "'z' holds inf"),
        ({"z": [1, 2]}, "one entry per row"),
        ({"z": pd.Series(np.zeros(600))}, "index of do\\['z'\\]"),
        ({"t": lambda t: t + 5}, "'t'.*Valid choices"),
        ({"t": dist.Normal(0.0, 1.0)}, "'t'.*Valid choices"),
        ({"t": {0: 0.5}}, "add up to 1"),
        ({"colour": dist.Categorical(torch.ones(3))}, "dict from levels"),
        (["t"], "must be a dict"),
    ],
)
def test_a_bad_intervention_is_named(mixed_model, mixed, do, message):
    with pytest.raises((KeyError, ValueError, TypeError), match=message):
        mixed_model.counterfactual(mixed, do)


def test_a_bad_table_is_named(mixed_model, mixed):
    with pytest.raises(ValueError, match=r"'colour'.*'pink'"):
        mixed_model.log_prob(mixed.assign(colour="pink"))
    with pytest.raises(KeyError, match="none of the model's columns"):
        mixed_model.log_prob(pd.DataFrame({"other": [1]}))
    with pytest.warns(cnf.CausalWarning, match="no column 'visits'.*'Visits'"):
        mixed_model.log_prob(mixed.rename(columns={"visits": "Visits"}))


def test_unidentified_queries_are_refused(chain):
    model = cnf.fit(chain[:200], cnf.CausalGraph([("a", "b"), ("a", "c")], bidirected=[("a", "b")]), progress=False)
    with pytest.raises(ValueError, match="'a' does to 'b'"):
        model.sample(5, {"a": 0})
    assert list(model.sample(5, {"a": 0}, outcomes=["c"])) == ["c"]


def test_one_row_as_a_series(mixed_model, mixed):
    assert mixed_model.log_prob(mixed.iloc[3]).item() == pytest.approx(mixed_model.log_prob(mixed).iloc[3])


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_nullable_and_arrow_dtypes_survive(mixed, backend):
    data = mixed[["t", "y", "visits", "colour"]].convert_dtypes(dtype_backend=backend)
    data.iloc[:3, 1:] = pd.NA
    model = cnf.fit(data, [("t", "y"), ("t", "visits"), ("t", "colour")], progress=False)
    for answer in (model.sample(5), model.counterfactual(data, {"t": True})):
        assert answer.dtypes.equals(data.dtypes) and answer.notna().all().all()


def test_polars_in_polars_out(mixed, mixed_model):
    data = pl.from_pandas(mixed).with_columns(
        pl.col("grade").cast(pl.String).cast(pl.Enum(["low", "mid", "high"])),
        pl.col("colour").cast(pl.Categorical),
        pl.col("visits").replace(0, None),
        name=pl.lit("text"),
    )
    model = cnf.fit(data, [("t", "grade"), ("t", "colour"), ("t", "visits")], progress=False)
    assert model.sample(5).schema == data.select("t", "colour", "grade", "visits").schema
    assert model.counterfactual(data, {"t": ~data["t"]}).schema == data.schema
    assert model.impute(data[:2], num_samples=3)["draw"].to_list() == [0, 1, 2] * 2
    for table in (pl.from_pandas(mixed), pa.Table.from_pandas(mixed)):
        np.testing.assert_allclose(mixed_model.log_prob(table).to_numpy(), mixed_model.log_prob(mixed))


def test_one_outcome_can_be_an_integer_label(chain):
    scm = cnf.fit(chain.set_axis(range(4), axis=1).head(50), [(0, 1)], progress=False)
    assert scm.sample(2, outcomes=1).columns.tolist() == [1]


@pytest.mark.parametrize("family", [lambda mean: dist.Normal(mean, 1.0), dist.Delta])
def test_replace_refuses_a_mechanism_that_mixes_rows(chain_model, family):
    with pytest.raises(ValueError, match="each row's parents alone"):
        chain_model.replace("b", lambda parents: family(parents["a"] - parents["a"].mean()))
    with pyro.get_param_store().scope() as store:
        chain_model.replace("b", lambda parents: family(parents["a"] * pyro.param("slope", torch.tensor(2.0))))
    assert not store["params"]
