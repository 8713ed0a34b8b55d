"""A structural causal model as a Pyro model."""

from collections.abc import Mapping
from typing import Self

import pyro
from torch import Tensor

from pyro_causalnf.flows import CausalFlow, TriangularTransform
from pyro_causalnf.graph import CausalGraph, GraphLike, as_graph
from pyro_causalnf.handlers.queries import outlook
from pyro_causalnf.interventions import as_tensor
from pyro_causalnf.mechanisms import Domain, Mechanism, Values
from pyro_causalnf.mechanisms.written import Equation, WrittenMechanism
from pyro_causalnf.scm.chirho import ChiRhoAdapter
from pyro_causalnf.scm.evaluator import evaluate
from pyro_causalnf.scm.flow_nodes import FlowMechanism
from pyro_causalnf.scm.sweeps import MechanismGraph
from pyro_causalnf.scm.views import JointDistribution, ModelTransform

__all__ = ["StructuralModel"]


class StructuralModel(MechanismGraph):
    """A Pyro model with one sample site per node of a causal graph.

    Calling it returns a dict of name -> tensor; batch it with `pyro.plate`. Its weights are constants to Pyro's
    inference unless the model calls `register_weights`.

    Args:
        graph: A DAG whose nodes are strings.
        mechanisms: For each node a `Mechanism`, or a function from a dict of its parents' values to a distribution.
        frozen: Switch off the gradients of the mechanisms' weights.

    >>> from pyro.distributions import Normal
    >>> equations = {"x": lambda _: Normal(0.0, 1.0), "y": lambda parents: Normal(2 * parents["x"], 1.0)}
    >>> scm = StructuralModel([("x", "y")], equations)
    >>> with pyro.plate("rows", 5):
    ...     scm()["y"].shape
    torch.Size([5])
    """

    def __init__(self, graph: GraphLike, mechanisms: Mapping[str, Mechanism | Equation], frozen: bool = True) -> None:
        graph = as_graph(graph)
        super().__init__(graph, {node: _as_mechanism(graph, node, given) for node, given in mechanisms.items()})
        if frozen:
            self.requires_grad_(False)

    @staticmethod
    def from_flow(flow: CausalFlow) -> "StructuralModel":
        """View a flow as a model with a site per node, named `str(node)`. The two share their weights."""
        if flow.network.depth > 1:
            raise ValueError("Stacked layers have no mechanism per node. Use the handlers on flow.distribution().")
        mechanisms = {str(node): FlowMechanism(flow, column) for column, node in enumerate(flow.nodes)}
        return StructuralModel(flow.graph.relabel(str), mechanisms, frozen=False)

    def forward(self) -> dict[str, Tensor]:
        ahead = outlook()
        if targets := [name for name in ahead.targets if name in self._index]:
            self.graph.check_intervention(targets)

        def sample_site(node: str, world: Values, _: bool) -> Tensor:
            mechanism = self.mechanism(node)
            may_wait = ahead.is_counterfactual and mechanism.is_pure
            value = pyro.sample(node, self.deferred(node, world) if may_wait else mechanism(world))
            return value if isinstance(value, Tensor) else as_tensor(node, value, self.device)

        with ChiRhoAdapter():
            return evaluate(self, self.nodes, sample_site)

    def replace(self, name: str, mechanism: Mechanism | Equation, domain: Domain | None = None) -> Self:
        """Return a model with another mechanism at one node. It shares the rest with this one, which is unchanged.

        Args:
            name: The node.
            mechanism: A `Mechanism`, or a function from a dict of the node's parents' values to a distribution.
            domain: The values that the function's distribution can take. The default is the old mechanism's.
        """
        new = _as_mechanism(self.graph, name, mechanism, domain or self.mechanism(name).domain)
        self._check_parents(name, new)
        return self.with_mechanisms({name: new})

    def joint(self) -> JointDistribution:
        """Return the distribution of all nodes as one vector, with columns in the order of `nodes`.

        One vector site costs Pyro less than a site per node, so train on this one.
        """
        return JointDistribution(self)

    def as_transform(self) -> TriangularTransform:
        """View a model of continuous nodes as a transform from noise to values. Learnt noise is standard normal."""
        return ModelTransform(self)

    def register_weights(self) -> None:
        """Make the weights trainable Pyro parameters. Call it inside a model, where you would call `pyro.module`."""
        for name, weight in self.named_parameters():
            # Under a name that is already in the parameter store, a second model would silently never train.
            pyro.param(f"{name}@{id(weight):x}", weight.requires_grad_())


def _as_mechanism(
    graph: CausalGraph, node: str, given: Mechanism | Equation, domain: Domain | None = None
) -> Mechanism:
    if isinstance(given, Mechanism):
        return given
    return WrittenMechanism([str(parent) for parent in graph.parents(node)], given, domain)
