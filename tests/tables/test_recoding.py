"""A mechanism moved to another model keeps the meaning of its labels."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from pandas.testing import assert_frame_equal

import pyro_causalnf as cnf

GRAPH = [("x", "site"), ("site", "y")]
MEANS = {"a": 0, "b": 10, "c": 20, "d": 30}


def table(sites="abc", n=400):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    site = np.array(list(sites))[(np.outer(x, range(len(sites))) + rng.gumbel(size=(n, len(sites)))).argmax(1)]
    return pd.DataFrame({"x": x, "site": site, "y": pd.Series(site).map(MEANS) + rng.normal(size=n)})


def fit(rows, **options):
    return cnf.fit(rows, GRAPH, progress=False, **options)


def means(model):
    return model.sample(3000, seed=0).groupby("site").y.mean().round().to_dict()


@pytest.fixture(scope="module")
def host():
    return fit(table())


@pytest.mark.parametrize(
    "options",
    [{"kinds": {"site": ["c", "a", "b"]}}, {"kinds": {"site": ["b", "c", "a"]}, "dequantize": True}],
    ids=["reordered", "dequantized"],
)
@pytest.mark.parametrize("node", ["site", "y"])
def test_labels_keep_their_meaning_and_are_saved(host, options, node, tmp_path):
    other = fit(table(), **options)
    for first, second in ((host, other), (other, host)):
        mixed = first.replace(node, second.mechanism(node))
        assert means(mixed) == pytest.approx({"a": 0, "b": 10, "c": 20}, abs=1)
        source = second if node == "site" else first
        shares = [
            model.sample(4000, do={"x": 1.0}, seed=0).site.value_counts(normalize=True) for model in (mixed, source)
        ]
        assert shares[0].to_dict() == pytest.approx(shares[1].to_dict(), abs=0.03)
        mixed.save(tmp_path / "model")
        assert_frame_equal(cnf.load(tmp_path / "model").sample(50, seed=0), mixed.sample(50, seed=0))


def test_moving_every_mechanism_gives_the_other_models_answers(host):
    rows = table()
    mixed = other = fit(rows, kinds={"site": ["c", "a", "b"]})
    for _ in range(2):
        source, mixed = mixed, host
        for node in host.nodes:
            mixed = mixed.replace(node, source.mechanism(node))
        np.testing.assert_allclose(mixed.log_prob(rows), other.log_prob(rows))
    query = {"do": {"site": "c"}, "versus": {"site": "a"}, "seed": 0}
    effect = mixed.effect(rows, "y", **query)
    assert effect.low < 20 < effect.high < effect.low + 2


def test_a_moved_mechanism_is_refitted_in_its_own_codes(host):
    mixed = host.replace("y", fit(table(), kinds={"site": ["c", "b", "a"]}).mechanism("y"))
    moved, rows = mixed.mechanism("y"), mixed.dataset(table().eval("y = y + 3")).rows("y", ["site"])
    moved.learner.refit({"y": moved}, {"y": lambda: [rows]})
    assert means(mixed) == {"a": 3, "b": 13, "c": 23}


def test_the_event_of_a_binary_node_stays_the_hosts():
    rows = table("ab")
    first, second = fit(rows), fit(rows, kinds={"site": ["b", "a"]})
    mixed, query = first.replace("site", second.mechanism("site")), {"do": {"x": 1}, "versus": {"x": 0}, "seed": 0}
    assert mixed.effect(rows, "site", **query).estimate == pytest.approx(
        first.effect(rows, "site", **query).estimate, abs=0.01
    )


def test_other_sets_of_levels_are_recoded_or_refused_by_name(host):
    fewer, more = fit(table("bc")), fit(table("abcd"))
    assert means(fewer.replace("y", more.mechanism("y"))) == {"b": 10, "c": 20}
    assert means(narrowed := host.replace("site", fewer.mechanism("site"))) == {"b": 10, "c": 20}
    assert means(narrowed.replace("site", host.mechanism("site"))) == means(host)
    with pytest.raises(ValueError, match=r"mechanism of 'y'.*'site'.*level 'a'"):
        host.replace("y", fewer.mechanism("y"))
    with pytest.raises(ValueError, match=r"mechanism of 'y'.*'site'.*level 'd'"):
        host.replace("site", more.mechanism("site"))


def test_numbers_keep_their_meaning_whatever_their_kind():
    rows, wider = (table(sites).assign(site=lambda rows: rows.site.map(MEANS)) for sites in ("bcd", "abcd"))
    numbers, codes = fit(rows), fit(rows, kinds={"site": "categorical"})
    for first, second in ((numbers, codes), (codes, numbers)):
        for node in ("site", "y"):
            assert means(first.replace(node, second.mechanism(node))) == {10: 10, 20: 20, 30: 30}
    with pytest.raises(ValueError, match=r"mechanism of 'y'.*cannot be 0"):
        fit(wider).replace("y", numbers.mechanism("y"))
    with pytest.raises(ValueError, match="continuous here"):
        fit(rows, kinds={"site": "continuous"}).replace("y", codes.mechanism("y"))


def test_a_hand_written_mechanism_moves_too(host):
    written = host.replace("y", lambda parents: dist.Normal(10 * parents["site"], 0.1)).mechanism("y")
    assert means(fit(table(), kinds={"site": ["c", "b", "a"]}).replace("y", written)) == {"a": 0, "b": 10, "c": 20}


def test_a_mechanism_from_a_format_1_file_keeps_its_labels():
    old = cnf.load(Path(__file__).with_name("saved") / "format_1.safetensors")
    rows = old.sample(300, seed=0)[["x", "colour"]]
    new = cnf.fit(rows, [("x", "colour")], progress=False)
    assert new.schema.columns["colour"].labels != old.schema.columns["colour"].labels
    mixed = new.replace("colour", old.mechanism("colour"))
    np.testing.assert_allclose(mixed.log_prob(rows, do={"x": 1.0}), old.log_prob(rows, do={"x": 1.0}))
