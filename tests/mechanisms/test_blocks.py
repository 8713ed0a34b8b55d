import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import functional_call, jacrev

from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.cumulative import Cutpoints
from pyro_causalnf.mechanisms.scalar.curve import Edges
from pyro_causalnf.mechanisms.scalar.levels import over_levels
from pyro_causalnf.mechanisms.scalar.ramps import Ramp, Ramps
from pyro_causalnf.mechanisms.scalar.spline import Spline
from pyro_causalnf.mechanisms.scalar.stages import Link, LogTails, SinhArcsinh, Standardise
from pyro_causalnf.mechanisms.scalar.terms import Affine, HiddenUnits, Monomials, Waves
from pyro_causalnf.seeding import seeded


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def spline():
    return Spline(normal(6), torch.ones(6).double(), (normal(7).abs() + 0.1).cumsum(0) - 3, 0.3, -0.2)


def monomials(weight, factors):
    return Monomials(weight, weight, torch.tensor(factors), -torch.ones(2, 1).double(), torch.ones(2, 1).double())


STEP, HINGE, LINE = Ramp(0, 0.0, 0.5), Ramp(1, 0.0, -1.0, 0.0, torch.inf), Ramp(0, 0.0, 1.0, -torch.inf, torch.inf)


def ramps(products, reach=10.0):
    ones, edge = torch.ones(len(products)).double(), 2 * torch.ones(2, 1).double()
    return Ramps.of(ones, ones, products, reach * ones, -edge, edge)


STAGES = {
    "spline": lambda: spline().function(),
    "link above": lambda: Link(lower=-6.0, knee=2.0, centre=1.0, spread=3.0),
    "link below": lambda: Link(upper=6.0, knee=0.1),
    "link between": lambda: Link(-6.0, 5.5, knee=20.0),
    "standardise": lambda: Standardise(normal(40), normal(40)),
    "log tails": lambda: LogTails(2.0),
    "sinh-arcsinh": lambda: SinhArcsinh(normal(40), normal(40) / 2, 3.0),
}
BLOCKS = {
    "affine": lambda: (Affine(normal(3), normal(3)), normal(2, 9)),
    "monomials": lambda: (monomials(normal(2), [[0, 0], [0, 1], [1, 1]]), 2 * normal(2, 9)),
    "hidden units": lambda: (HiddenUnits(normal(4), normal(4), normal(4, 2), normal(4)), normal(2, 9)),
    "waves": lambda: (Waves(normal(4), normal(4), normal(4, 2), normal(4)), normal(2, 9)),
    "ramps": lambda: (ramps([(STEP,), (STEP, HINGE), (LINE, HINGE, HINGE)]), 2 * normal(2, 9)),
    "cutpoints": lambda: (Cutpoints(normal(3), normal(3)), torch.randint(4, (9,))),
    "spline": lambda: (spline(), 3 * normal(30)),
}


@pytest.mark.parametrize("name", STAGES)
@given(seed=st.integers(0, 10**6))
def test_stages_invert_and_report_their_slope(name, seed):
    with seeded(seed):
        stage, inputs = STAGES[name](), (10 * torch.rand(40).double() - 5).requires_grad_()
    outputs, log_slope = stage(inputs)
    assert torch.equal(stage.apply(inputs), outputs)
    assert torch.allclose(stage.inverse(outputs), inputs, atol=1e-7)
    assert torch.allclose(torch.autograd.grad(outputs.sum(), inputs)[0], log_slope.exp())


@pytest.mark.parametrize("name", BLOCKS)
def test_jacobians_match_automatic_differentiation(name):
    block, inputs = BLOCKS[name]()
    automatic = jacrev(lambda weight: functional_call(block, {"weight": weight}, (inputs,)))(block.weight.detach())
    automatic = automatic if isinstance(automatic, tuple) else (automatic,)
    for written, expected in zip(block.jacobians(inputs), automatic, strict=True):
        assert torch.allclose(written.T, expected)


def test_monomials_follow_their_tangent_off_the_data():
    cube = monomials(torch.ones(1).double(), [[0], [0], [0]])
    values = cube(torch.tensor([[0.5, 1.0, 11.0, -3.0], [0.0] * 4]).double())
    assert values.tolist() == pytest.approx([0.125, 1, 31, -7], rel=1e-14)


def test_ramps_multiply_level_off_at_their_reach_and_follow_their_tangent_off_the_data():
    inputs = torch.tensor([[-1.0, 0.25, 1.0, 2.0, 1.0, 1.0], [-1.0, -1.0, 1.0, -2.0, -2.0, -5.0]]).double()
    features = ramps([(STEP,), (STEP, HINGE), (LINE, HINGE, HINGE)], reach=5).features(inputs)
    assert features.tolist() == [[0, 0.5, 1, 1, 1, 1], [0, 0.5, 0, 2, 2, 5], [-1, 0.25, 0, 5, 4, 16]]


@given(seed=st.integers(0, 10**6))
def test_joined_ramps_add_up(seed):
    with seeded(seed):
        terms, inputs = [ramps([(STEP,), (LINE, HINGE)]), ramps([(LINE, STEP, HINGE), (STEP,)])], 2 * normal(2, 30)
    joined = Ramps.joined(terms, torch.ones(4).double(), torch.ones(4).double())
    assert len(joined.weight) == 3
    assert torch.allclose(joined(inputs), terms[0](inputs) + terms[1](inputs))


@given(seed=st.integers(0, 10**6), degree=st.integers(2, 4), count=st.integers(1, 5))
def test_monomials_sum_their_features(seed, degree, count):
    with seeded(seed):
        term, inputs = monomials(normal(count), torch.randint(2, (degree, count)).tolist()), 2 * normal(2, 30)
    for _ in range(2):
        assert torch.allclose(term(inputs), term.weight @ term.features(inputs))
        term.factors.data.copy_(1 - term.factors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("logits", "value"), [([-2000, 0, -2000], 0), ([-2000, 0, -2000], 2), ([0, -3, 0], 1)])
def test_a_level_however_unlikely_comes_back_from_its_noise(logits, value, dtype):
    distribution = over_levels(
        torch.tensor(logits).to(dtype).log_softmax(0), Domain("ordinal", levels=(0, 1, 2)), (10_000,)
    )
    assert (distribution.from_noise(distribution.to_noise(value)) == value).all()


@given(seed=st.integers(0, 10**6), dtype=st.sampled_from([torch.float32, torch.float64]), tightest=st.integers(0, 12))
def test_the_grid_finds_the_pieces_that_a_search_does(seed, dtype, tightest):
    with seeded(seed):
        edges = (normal(1) * 50 + (10 ** (-tightest * torch.rand(21))).double().cumsum(0)).to(dtype)
        far = torch.tensor([-torch.inf, -1e30, 1e30, torch.inf], dtype=dtype)
        points = torch.cat([edges[10] + edges.std() * normal(3000).to(dtype), edges, edges.nextafter(far[-1]), far])
    assert torch.equal(Edges(edges).pieces(points), torch.bucketize(points, edges))


def test_a_curve_passes_nan_on():
    points = torch.full((5000,), torch.nan).double()
    assert spline().function().apply(points).isnan().all()
    assert spline().function().inverse(points).isnan().all()
