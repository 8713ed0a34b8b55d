"""A structural causal model as a Pyro model."""

from collections.abc import Mapping
from typing import Any, Self

import pyro
from torch import Tensor

from pyro_causalnf.flows import CausalFlow, TriangularTransform
from pyro_causalnf.flows.param_store import register_weights, require_trainable
from pyro_causalnf.graph import CausalGraph, GraphLike, as_graph
from pyro_causalnf.handlers.stack import PARENTS, is_counterfactual
from pyro_causalnf.interventions import as_tensor
from pyro_causalnf.mechanisms import Domain, Mechanism, Values
from pyro_causalnf.mechanisms.written import Equation, WrittenMechanism
from pyro_causalnf.noise.gradients import is_guarded
from pyro_causalnf.scm.chirho import InterventionWatcher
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
        # The dependence among roots that the graph leaves out. The posterior reads it, and the Pyro model does not.
        self.copula: Mapping[str, Any] = {}
        if frozen:
            self.requires_grad_(False)

    @staticmethod
    def from_flow(flow: CausalFlow) -> "StructuralModel":
        """View a flow as a model with a site per node, named `str(node)`.

        Returns:
            A model that shares the flow's weights.

        >>> StructuralModel.from_flow(CausalFlow([("x", "y")])).nodes
        ('x', 'y')
        """
        if flow.network.depth > 1:
            raise ValueError("Stacked layers have no mechanism per node. Use the handlers on flow.distribution().")
        mechanisms = {str(node): FlowMechanism(flow, column) for column, node in enumerate(flow.nodes)}
        return StructuralModel(flow.graph.relabel(str), mechanisms, frozen=False)

    def forward(self) -> dict[str, Tensor]:
        """Sample each node at a site of its name.

        Returns:
            The values by node.
        """
        require_trainable(self)
        is_abducted = is_counterfactual()

        def sample_site(node: str, world: Values, _: bool) -> Tensor:
            mechanism = self.mechanism(node)
            # A gradient across a discrete parent needs the mechanism at that parent's other values too.
            is_deferred = is_abducted or any(is_guarded(world[parent]) for parent in mechanism.parents)
            distribution = self.deferred(node, world) if is_deferred and mechanism.is_pure else mechanism(world)
            infer: Any = {PARENTS: (id(self), [world[parent] for parent in mechanism.parents])} if is_abducted else None
            value = pyro.sample(node, distribution, infer=infer)
            return value if isinstance(value, Tensor) else as_tensor(node, value, self.device)

        with InterventionWatcher() as watcher:
            values = evaluate(self, self.nodes, sample_site)
        if targets := [node for node in self.nodes if node in watcher.targets]:
            self.graph.check_intervention(targets)
        # The caller may write to the values in place, and some are the user's data.
        return {node: value.clone() for node, value in values.items()} if is_abducted else values

    def replace(self, name: str, mechanism: Mechanism | Equation, domain: Domain | None = None) -> Self:
        """Put another mechanism at one node.

        Args:
            name: The node.
            mechanism: A `Mechanism`, or a function from a dict of the node's parents' values to a distribution.
            domain: The values that the function's distribution can take. The default is the old mechanism's.

        Returns:
            A new model that shares the other mechanisms with this one, which is unchanged.

        >>> from pyro.distributions import Normal
        >>> scm = StructuralModel.from_flow(CausalFlow([("x", "y")]))
        >>> scm.replace("y", lambda parents: Normal(parents["x"], 1.0)).mechanism("y").describe()
        'hand-written'
        """
        new = _as_mechanism(self.graph, name, mechanism, domain or self.mechanism(name).domain)
        self._check_parents(name, new)
        return self.with_mechanisms({name: new})

    def joint(self) -> JointDistribution:
        """View a model of scalar nodes as one distribution. One site costs Pyro less than many, so train on this.

        Returns:
            A distribution over vectors, with columns in the order of its own `nodes`.

        >>> StructuralModel.from_flow(CausalFlow([("x", "y")])).joint().sample([5]).shape
        torch.Size([5, 2])
        """
        require_trainable(self)
        return JointDistribution(self)

    def as_transform(self) -> TriangularTransform:
        """View a model of continuous scalar nodes as a normalizing flow. Learnt noise is standard normal.

        Returns:
            A transform from noise to values that shares the weights, with columns in the order of its own `nodes`.

        >>> import torch
        >>> from pyro.distributions import Normal
        >>> equations = {"x": lambda _: Normal(0.0, 1.0), "y": lambda parents: Normal(2 * parents["x"], 1.0)}
        >>> StructuralModel([("x", "y")], equations).as_transform()(torch.ones(2))
        tensor([1., 3.])
        """
        return ModelTransform(self)

    def register_weights(self) -> None:
        """Make the weights trainable Pyro parameters. Call it inside a model, where you would call `pyro.module`.

        Two models never share a name. If the parameter store was restored, the weights take its values.

        >>> scm = StructuralModel.from_flow(CausalFlow([("x", "y")]))
        >>> with pyro.get_param_store().scope() as store:
        ...     scm.register_weights()
        >>> len(store["params"]) == len(list(scm.parameters()))
        True
        """
        register_weights(self)


def _as_mechanism(
    graph: CausalGraph, node: str, given: Mechanism | Equation, domain: Domain | None = None
) -> Mechanism:
    if isinstance(given, Mechanism):
        return given
    return WrittenMechanism([str(parent) for parent in graph.parents(node)], given, domain)
