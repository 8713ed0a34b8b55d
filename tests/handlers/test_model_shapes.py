"""Counterfactuals for the shapes that Pyro models commonly have, against closed forms or known noise."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import config_enumerate
from scipy import stats

import pyro_causalnf as cnf

STANDARD = dist.Normal(0.0, 1.0)
PEOPLE, DAYS = 60, 5


def sir():
    susceptible, infected = torch.tensor(PEOPLE - 5.0), torch.tensor(5.0)
    for day in range(DAYS):
        rate = pyro.deterministic(f"rate{day}", torch.tensor(0.9))
        cases = pyro.sample(f"cases{day}", dist.Binomial(susceptible, 1 - (-rate * infected / PEOPLE).exp()))
        cured = pyro.sample(f"cured{day}", dist.Binomial(infected, 0.3))
        susceptible, infected = susceptible - cases, infected + cases - cured
    return PEOPLE - susceptible


def simulate_sir(rates, ranks):
    """The same epidemic in SciPy, with each count the quantile of a known rank."""
    susceptible, infected, counts = PEOPLE - 5.0, 5.0, {}
    for day, rate in enumerate(rates):
        cases = stats.binom.ppf(ranks[day, 0], susceptible, -np.expm1(-rate * infected / PEOPLE))
        cured = stats.binom.ppf(ranks[day, 1], infected, 0.3)
        susceptible, infected = susceptible - cases, infected + cases - cured
        counts |= {f"cases{day}": torch.tensor(cases).float(), f"cured{day}": torch.tensor(cured).float()}
    return counts, PEOPLE - susceptible


def test_an_epidemic_with_an_earlier_lockdown():
    rng = np.random.default_rng(0)
    ranks = rng.uniform(size=(DAYS, 2, 300))
    data, size = simulate_sir([0.9] * DAYS, ranks)
    _, truth = simulate_sir([0.9, 0.9, 0.4, 0.4, 0.4], ranks)
    lockdown = {f"rate{day}": 0.4 for day in range(2, DAYS)}
    model = pyro.plate("towns", 300)(sir)
    draws = cnf.counterfactual(
        model, data, lockdown, num_samples=40, parallel=True, return_sites=["_RETURN", "cases1"]
    )()
    sizes = draws["_RETURN"].numpy()
    assert (draws["cases1"] == data["cases1"]).all() and (sizes.mean(0) < size).mean() > 0.95
    # The truth is one more draw from the same posterior, so its rank among ours is uniform.
    rank = ((sizes < truth).sum(0) + rng.uniform(size=300) * (1 + (sizes == truth).sum(0))) / 41
    assert stats.kstest(rank, "uniform").pvalue > 0.01
    assert np.std(sizes.mean(0) - truth) < 0.2 * truth.std()


def test_a_state_space_model_under_the_kalman_smoother():
    steps, y = 6, torch.randn(6)

    def model():
        state = 0.0
        for step in range(steps):
            push = pyro.sample(f"push{step}", STANDARD, obs=torch.tensor(0.0))
            state = pyro.sample(f"state{step}", dist.Normal(0.8 * state + push, 1.0))
            pyro.sample(f"y{step}", dist.Normal(state, 0.5), obs=y[step])

    innovations = torch.eye(steps) - 0.8 * torch.ones(steps - 1).diag(-1)
    precision = innovations.T @ innovations + 4 * torch.eye(steps)
    smoother = dist.MultivariateNormal(torch.linalg.solve(precision, 4 * y), precision_matrix=precision)

    def guide():
        states = pyro.sample("states", smoother, infer={"is_auxiliary": True})
        for step in range(steps):
            pyro.sample(f"state{step}", dist.Delta(states[..., step]))

    # Setting a state erases its past, so what follows is as uncertain as that state was.
    draws = cnf.counterfactual(model, {}, {"state2": 3.0}, guide=guide, num_samples=4000, parallel=True)()
    means = smoother.mean.tolist()
    for step in range(steps):
        carried = 0.8 ** (step - 2) if step >= 2 else 0.0
        shift = carried * (3 - means[2])
        assert draws[f"state{step}"].mean().item() == pytest.approx(means[step] + shift, abs=0.03)
        assert draws[f"y{step}"].mean().item() == pytest.approx(y[step].item() + shift, abs=0.03)
        assert draws[f"y{step}"].std().item() == pytest.approx(carried * smoother.stddev[2].item(), abs=0.02)


def test_a_mixture_whose_component_depends_on_the_treatment():
    centres, t, y = torch.tensor([-1.0, 1.0]), torch.zeros(3), torch.tensor([-1.0, 0.0, 0.5])

    @config_enumerate
    def model():
        with pyro.plate("rows", 3):
            kind = pyro.sample("kind", dist.Bernoulli(0.2 + 0.5 * pyro.sample("t", dist.Bernoulli(0.5))))
            pyro.sample("y", dist.Normal(centres[kind.long()], 1.0))

    draws = cnf.counterfactual(model, {"t": t, "y": y}, {"t": 1.0}, num_samples=5000, parallel=True)()
    was_second = torch.sigmoid(torch.tensor(0.25).log() + 2 * y)
    # Of the 80% in the first component, the treatment moves five in eight.
    moves = (1 - was_second) * 5 / 8
    torch.testing.assert_close(draws["kind"].mean(0), was_second + moves, atol=0.025, rtol=0)
    torch.testing.assert_close(draws["y"].mean(0), y + 2 * moves, atol=0.05, rtol=0)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("source", ["guide", "samples"])
def test_nested_plates_with_subsampling(source, parallel):
    slopes, t, noise = torch.arange(6.0)[:, None], torch.randn(6, 8), torch.randn(6, 8)

    def model():
        with pyro.plate("schools", 6, subsample_size=4, dim=-2):
            slope = pyro.sample("slope", STANDARD)
            with pyro.plate("pupils", 8, subsample_size=3, dim=-1):
                pyro.sample("y", dist.Normal(slope * pyro.sample("t", STANDARD), 1.0))

    def guide():
        with pyro.plate("schools", 6, subsample_size=4, dim=-2) as schools:
            pyro.sample("slope", dist.Delta(slopes[schools]))

    def query(**posterior):
        return cnf.counterfactual(
            model, {"t": t, "y": slopes * t + noise}, {"t": t + 1}, parallel=parallel, **posterior
        )

    posterior = {"guide": guide} if source == "guide" else {"posterior_samples": {"slope": slopes[None]}}
    draws = query(num_samples=5, **posterior)()
    expected = (slopes * (t + 1) + noise)[draws.minibatches["schools"]][:, draws.minibatches["pupils"]]
    torch.testing.assert_close(draws["y"], expected.expand(5, 4, 3))
    exported = draws.to_arviz().posterior
    assert exported["slope"].dims == ("chain", "draw", "schools")
    assert exported["slope"][0, 0].values.tolist() == exported["schools"].values.tolist()
    with pytest.raises(ValueError, match="unknown minibatch of 'schools'"):
        query(posterior_samples={"slope": slopes[None, :4]})()
