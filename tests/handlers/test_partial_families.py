"""Families that lack a sampler or a density."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_causalnf as cnf


def outcome(family, value):
    def model():
        return pyro.sample("y", family(pyro.sample("t", dist.Normal(0.0, 1.0))))

    return cnf.counterfactual(model, {"t": 1.0, "y": value}, {"t": 1.00001})()


def test_a_family_without_a_sampler_takes_plain_numbers():
    torch.manual_seed(0)
    assert outcome(lambda t: dist.LogNormalNegativeBinomial(torch.tensor(5.0), t, torch.tensor(0.5)), 4) == 4


def test_a_family_without_a_rule_or_a_sampler_is_refused_only_if_reached():
    def family(mean):
        return dist.GroupedNormalNormal(mean[None], torch.ones(()), torch.ones(2), torch.zeros(2, dtype=torch.long))

    assert torch.equal(outcome(lambda t: family(0 * t), torch.ones(2)), torch.ones(2))
    with pytest.raises(TypeError, match="No exogenous noise"):
        outcome(family, torch.ones(2))


def test_a_transform_without_a_density_is_refused_by_name():
    with pytest.raises(TypeError, match="AbsTransform"):
        outcome(lambda t: dist.TransformedDistribution(dist.Normal(0.0, t), dist.transforms.AbsTransform()), 3.0)
