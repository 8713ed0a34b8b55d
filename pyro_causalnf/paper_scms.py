"""The twelve synthetic SCMs of Javaloy, Sánchez-Martín and Valera (2023), as plain Pyro models.

Each has one named site per node with an exact density, so it can be sampled, scored, intervened on and abducted.

>>> import pyro
>>> scm = PAPER_SCMS["triangle-lin"]
>>> list(scm.graph.edges), scm.targets
([('x1', 'x2'), ('x1', 'x3'), ('x2', 'x3')], ('x1', 'x2'))
>>> with pyro.plate("rows", 100):
...     scm()["x3"].shape
torch.Size([100])

Where the paper subtracts a normal noise, these models add it: the sign of that noise changes and no answer does.
In `triangle-nlin`, x1 is standard normal, as in the authors' code; their text gives it a mean of one.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from math import sqrt

import networkx as nx
import pyro
import torch
from pyro.distributions import Laplace, Normal, TorchDistribution, TransformedDistribution, Uniform
from torch import Tensor, exp, sigmoid, tanh
from torch.distributions import AffineTransform, SoftplusTransform, TanhTransform
from torch.nn.functional import softplus

__all__ = ["PAPER_SCMS", "PaperSCM"]


class PaperSCM:
    """A Pyro model that returns a dict of float64 tensors, one per node.

    Args:
        targets: The nodes that the paper's protocol intervenes on.
        **equations: For each node, in causal order, a function from its parents, by name, to its distribution.

    Attributes:
        nodes: The node names, in causal order.
        graph: The causal graph, as a NetworkX `DiGraph`.

    >>> sorted(PAPER_SCMS["fork-lin"]())
    ['x1', 'x2', 'x3', 'x4']
    """

    def __init__(self, targets: Sequence[str], **equations: Callable[..., TorchDistribution]) -> None:
        self.targets = tuple(targets)
        self.equations = equations
        self.nodes = tuple(equations)
        self.graph = nx.DiGraph()
        for node, equation in equations.items():
            self.graph.add_node(node)
            self.graph.add_edges_from((parent, node) for parent in inspect.signature(equation).parameters)
        nx.freeze(self.graph)

    def distribution(self, node: str, values: Mapping[str, Tensor]) -> TorchDistribution:
        """Give a node's distribution, reading its parents from `values`."""
        return self.equations[node](**{parent: values[parent] for parent in self.graph.predecessors(node)})

    def __call__(self) -> dict[str, Tensor]:
        values: dict[str, Tensor] = {}
        for node in self.nodes:
            values[node] = pyro.sample(node, self.distribution(node, values))
        return values


# In float32, rounding would now and then push a bounded node's own sample off its support.
def _double(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64)


def _root(mean: float = 0.0) -> TorchDistribution:
    return Normal(_double(mean), 1.0)


def _uniform(low: Tensor, width: float) -> TorchDistribution:
    return TransformedDistribution(Uniform(_double(0.0), 1.0), AffineTransform(low, width))


def _softplus_of_uniform(low: float, width: float, shift: Tensor | float) -> TorchDistribution:
    steps = [AffineTransform(low, width), SoftplusTransform(), AffineTransform(shift, 1.0)]
    return TransformedDistribution(Uniform(_double(0.0), 1.0), steps)


def _backdoor_link(parent: Tensor) -> TorchDistribution:
    return _softplus_of_uniform(0.5, 1.0, shift=softplus(parent + 1) - 3)


def _tanh_of_normal(shift: Tensor) -> TorchDistribution:
    return TransformedDistribution(_root(), [TanhTransform(), AffineTransform(shift, 1.0)])


PAPER_SCMS: dict[str, PaperSCM] = {
    "chain3-lin": PaperSCM(
        ["x1", "x2"],
        x1=lambda: _root(),
        x2=lambda x1: Normal(10 * x1, 1.0),
        x3=lambda x2: Normal(x2 / 4, 2.0),
    ),
    "chain3-nlin": PaperSCM(
        ["x1", "x2"],
        x1=lambda: _root(),
        x2=lambda x1: Normal(exp(x1 / 2), 0.25),
        x3=lambda x2: Normal((x2 - 5) ** 3 / 15, 1.0),
    ),
    "chain4-lin": PaperSCM(
        ["x1", "x2", "x3"],
        x1=lambda: _root(),
        x2=lambda x1: Normal(5 * x1, 1.0),
        x3=lambda x2: Normal(-x2 / 2, 1.5),
        x4=lambda x3: Normal(x3, 1.0),
    ),
    "chain5-lin": PaperSCM(
        ["x1", "x2", "x3"],
        x1=lambda: _root(),
        x2=lambda x1: Normal(10 * x1, 1.0),
        x3=lambda x2: Normal(x2 / 4, 2.0),
        x4=lambda x3: Normal(x3, 1.0),
        x5=lambda x4: Normal(-x4, 1.0),
    ),
    "collider-lin": PaperSCM(
        ["x2"],
        x1=lambda: _root(),
        x2=lambda: _root(2.0),
        x3=lambda x1, x2: Normal(x2 / 4 - x1 / 2, 0.5),
    ),
    "fork-lin": PaperSCM(
        ["x2", "x3"],
        x1=lambda: _root(),
        x2=lambda: _root(2.0),
        x3=lambda x1, x2: Normal(x2 / 4 - 1.5 * x1, 0.5),
        x4=lambda x3: Normal(x3, 0.25),
    ),
    "fork-nlin": PaperSCM(
        ["x2", "x3"],
        x1=lambda: _root(),
        x2=lambda: _root(),
        x3=lambda x1, x2: Normal(4 * sigmoid(x1 + x2) - x2**2, 0.5),
        x4=lambda x3: Normal(20 * sigmoid(x3 - x3**2 / 2), 1.0),
    ),
    "largebd-nlin": PaperSCM(
        ["x1", "x2", "x3", "x5"],
        x1=lambda: _softplus_of_uniform(0.0, 1.8, shift=-1.0),
        x2=lambda x1: _uniform(1.5 * (softplus(x1 + 1) + softplus(_double(0.5)) - 3), 0.25),
        x3=lambda x1: _backdoor_link(x1),
        x4=lambda x2: _backdoor_link(x2),
        x5=lambda x3: _backdoor_link(x3),
        x6=lambda x4: _backdoor_link(x4),
        x7=lambda x5: _backdoor_link(x5),
        x8=lambda x6: _uniform(softplus(x6 + 1) - 1, 0.3),
        x9=lambda x7, x8: Laplace(2 - softplus((1.3 * x7 + x8) / 3 + 1), 0.6),
    ),
    "simpson-nlin": PaperSCM(
        ["x1", "x2", "x3"],
        x1=lambda: _root(),
        x2=lambda x1: Normal(softplus(1 - x1), sqrt(0.15)),
        x3=lambda x1, x2: _tanh_of_normal(tanh(2 * x2) + 1.5 * x1 - 1),
        x4=lambda x3: Normal((x3 - 4) / 5 + 3, sqrt(0.1)),
    ),
    "simpson-symprod": PaperSCM(
        ["x1", "x2", "x3"],
        x1=lambda: _root(),
        x2=lambda x1: Normal(2 * tanh(2 * x1), sqrt(0.1)),
        x3=lambda x1, x2: Normal(x1 * x2 / 2, sqrt(0.5)),
        x4=lambda x1: Normal(tanh(1.5 * x1), sqrt(0.3)),
    ),
    "triangle-lin": PaperSCM(
        ["x1", "x2"],
        x1=lambda: _root(1.0),
        x2=lambda x1: Normal(10 * x1, 1.0),
        x3=lambda x1, x2: Normal(x1 + x2 / 2, 1.0),
    ),
    "triangle-nlin": PaperSCM(
        ["x1", "x2"],
        x1=lambda: _root(),
        x2=lambda x1: Normal(2 * x1**2, 1.0),
        x3=lambda x1, x2: Normal(20 * sigmoid(x2**2 - x1), 1.0),
    ),
}
"""The twelve models by name."""
