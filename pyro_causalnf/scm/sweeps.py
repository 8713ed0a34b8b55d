"""Causal queries as single passes over a graph's mechanisms: plain tensors, no effect handlers."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_causalnf.errors import listing, unknown
from pyro_causalnf.flows.pickling import PicklableModule
from pyro_causalnf.graph import GraphLike, as_graph
from pyro_causalnf.interventions import as_tensor, broadcast, intervened_value, is_function
from pyro_causalnf.mechanisms import Mechanism, Values
from pyro_causalnf.noise import sample_noise, to_noise
from pyro_causalnf.noise.deferred import Deferred
from pyro_causalnf.scm.evaluator import Do, evaluate, from_factual, from_noises

__all__ = ["MechanismGraph"]


class MechanismGraph(PicklableModule):
    """A DAG with a mechanism at each node, and the sweeps over it.

    Sweeps take and return dicts of tensors whose shapes broadcast. Rows lie on the last axis, so an intervention of
    shape `(scenarios, 1)` gives results of shape `(scenarios, rows)` that share their noise. Results may be views of
    the inputs: copy before writing to them. Sweeps check names and levels. Whether the graph identifies a query is
    the caller's question (`graph.check_intervention`).
    """

    def __init__(self, graph: GraphLike, mechanisms: Mapping[str, Mechanism]) -> None:
        super().__init__()
        self.graph = as_graph(graph)
        if strays := [node for node in self.graph.nodes if not isinstance(node, str)]:
            raise TypeError(f"Nodes name Pyro sites, so {listing(strays)} must be strings. Use graph.relabel(str).")
        self.nodes = cast(tuple[str, ...], self.graph.nodes)
        # A list, because a ModuleDict refuses names with dots.
        self._index = {node: index for index, node in enumerate(self.nodes)}
        self._known(mechanisms)
        if missing := [node for node in self.nodes if node not in mechanisms]:
            raise ValueError(f"Every node needs a mechanism, but there is none for {listing(missing)}.")
        for node, mechanism in mechanisms.items():
            self._check_parents(node, mechanism)
        self._hold(mechanisms)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        # Far quicker than listing `parameters()`, which every query would do.
        members: list[Any] = list(reversed(self.mechanisms._modules.values()))
        while members:
            member = members.pop()
            for tensor in chain(member._buffers.values(), member._parameters.values()):
                if tensor is not None:
                    return tensor.device
            members += filter(None, reversed(member._modules.values()))
        return torch.device("cpu")

    def mechanism(self, name: str) -> Mechanism:
        """Return a node's mechanism: a module that maps a dict of its parents' values to its distribution."""
        if name not in self._index:
            raise KeyError(unknown("node", name, self.nodes))
        # Indexing a ModuleList costs more than a small mechanism's arithmetic.
        members: Any = self._modules["mechanisms"]
        return members._modules[str(self._index[name])]

    def simulate(
        self,
        shape: int | Sequence[int] = (),
        do: Do | None = None,
        *,
        noise: Values | None = None,
        outputs: Iterable[str] | None = None,
    ) -> dict[str, Tensor]:
        """Sample the nodes under an intervention.

        Args:
            shape: The number of rows, or a batch shape.
            do: Interventions by node. An intervened node still draws its noise, so two calls from the same random
                state share all other noise (unless an intervention is itself random).
            noise: Noise to use for some or all nodes, instead of drawing it.
            outputs: Compute and return only these nodes. The default is all.
        """
        do, noise = do or {}, noise or {}
        self._known([*do, *noise])
        size = torch.Size([shape] if isinstance(shape, int) else shape)
        wanted = self.nodes if outputs is None else self._known(outputs)

        def draw(node: str, distribution: Distribution) -> Tensor:
            return noise[node] if node in noise else sample_noise(distribution, size)

        values = evaluate(self, self.upstream(wanted), from_noises(self, draw, size, noise), do=do)
        return self._aligned(values, wanted, size)

    def infer_noise(self, values: Values, nodes: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Abduct the noise of `nodes` (default: all) from the values of them and their parents.

        The noise of a discrete value is drawn from its posterior.
        """
        nodes = self.nodes if nodes is None else self._known(nodes)
        return {
            node: to_noise(self.mechanism(node)(self._parents(node, values)), self.read(values, node)) for node in nodes
        }

    def affected(self, do: Do, outputs: Iterable[str] | None = None) -> tuple[str, ...]:
        """Return the nodes that `propagate` recomputes from their noise, in topological order."""
        return tuple(node for node in self._changing(do, outputs) if node not in do or is_function(do[node]))

    def propagate(
        self, values: Values, do: Do, *, noise: Values | None = None, outputs: Iterable[str] | None = None
    ) -> dict[str, Tensor]:
        """Compute counterfactuals: what `values` would have been under an intervention.

        Only descendants of the intervened nodes are evaluated, and a row whose parents did not change keeps its
        factual value exactly.

        Args:
            values: The factual rows.
            do: Interventions by node.
            noise: Noise already abducted from `values`. To share it between calls, pass
                `infer_noise(values, affected(do, outputs))`. What is missing is abducted here.
            outputs: Compute and return only these nodes. The default is all.
        """
        wanted = self.nodes if outputs is None else self._known(outputs)
        values = {node: as_tensor(node, value) for node, value in values.items()}
        changing = self._changing(do, None if outputs is None else wanted)
        world = evaluate(self, changing, from_factual(self, values, noise or {}), values, do)
        return self._aligned(
            {node: self.read(world, node) for node in (*wanted, *changing)}, wanted, self._rows(values)
        )

    def log_probs(self, values: Values, do: Do | None = None) -> dict[str, Tensor]:
        """Return each node's log-density given its parents. Their sum is the joint's.

        Under `do` this is the truncated factorisation. A node set to a value takes that value, whatever `values`
        holds, and has no term. A node set to a distribution is scored by it.
        """
        do = do or {}
        world = dict(values)
        for node in self._known(do):
            if is_function(do[node]):
                raise ValueError(f"Cannot score the function given for {node!r}. Set it to a value or a distribution.")
            if not isinstance(do[node], Distribution):
                like = torch.zeros((), dtype=torch.float64, device=self.device).expand(
                    self._rows(values) + self.mechanism(node).domain.shape
                )
                world[node] = intervened_value(node, do[node], like, self.settable(node, world))
        terms = {}
        for node in self.nodes:
            value = self.read(world, node)
            distribution = do[node] if node in do else self.mechanism(node)(world)
            if isinstance(distribution, Distribution):
                terms[node] = distribution.log_prob(value)
        return terms

    def deferred(self, node: str, values: Values) -> Deferred:
        """Return a node's distribution given its parents' values, to be computed when it is needed."""
        return Deferred(self.mechanism(node), self._parents(node, values), self._event_dims)

    def settable(self, node: str, values: Values) -> Distribution | Sequence[float]:
        """Return what limits an intervention on a node: its levels, or a distribution with the right support."""
        mechanism = self.mechanism(node)
        if mechanism.support_is_inferred or not all(parent in values for parent in mechanism.parents):
            return () if mechanism.domain.is_open else mechanism.domain.levels
        return self.deferred(node, values).first_row

    def with_mechanisms(self, mechanisms: Mapping[str, Mechanism]) -> Self:
        """Return a model that has these mechanisms at some nodes, and shares everything else with this one."""
        # `copy.copy` would prepare the weights for pickling, which undoes `register_weights` in the middle of a step.
        model = object.__new__(type(self))
        vars(model).update(vars(self), _modules=dict(self._modules))
        model._hold({node: mechanisms[node] if node in mechanisms else self.mechanism(node) for node in self.nodes})
        return model

    def _hold(self, mechanisms: Mapping[str, Mechanism]) -> None:
        self.mechanisms = nn.ModuleList(mechanisms[node] for node in self.nodes)
        self._event_dims = {node: len(shape) for node in self.nodes if (shape := mechanisms[node].domain.shape)}

    def _parents(self, node: str, values: Values) -> dict[str, Tensor]:
        return {parent: self.read(values, parent) for parent in self.mechanism(node).parents}

    def _rows(self, values: Values) -> torch.Size:
        """Return the batch shape that the values broadcast to."""
        rows = torch.Size()
        for node, value in values.items():
            shape = getattr(value, "shape", ())
            shape = shape[: -self._event_dims[node]] if node in self._event_dims else shape
            rows = rows if shape == rows else broadcast(node, shape, rows)
        return rows

    def _aligned(self, values: Values, wanted: Iterable[str], rows: torch.Size) -> dict[str, Tensor]:
        rows = broadcast("do", self._rows(values), rows)
        shapes = {
            node: rows + self.mechanism(node).domain.shape if node in self._event_dims else rows for node in wanted
        }
        return {
            node: values[node] if values[node].shape == shape else values[node].expand(shape)
            for node, shape in shapes.items()
        }

    def _changing(self, do: Do, outputs: Iterable[str] | None) -> list[str]:
        """List the intervened nodes and their descendants, as far as they bear on the outputs."""
        self._known(do)
        cut = {node for node in do if not is_function(do[node])}
        changing: dict[str, None] = {}
        for node in self.upstream(self.nodes if outputs is None else self._known(outputs), cut):
            if node in do or not changing.keys().isdisjoint(self.mechanism(node).parents):
                changing[node] = None
        return list(changing)

    def upstream(self, outputs: Iterable[str], cut: Iterable[str] = ()) -> Sequence[str]:
        """List the outputs and their ancestors, not looking past the nodes in `cut`."""
        needed, cut = set(outputs), set(cut)
        if len(needed) == len(self.nodes):
            return self.nodes
        for node in reversed(self.nodes):
            if node in needed and node not in cut:
                needed.update(self.mechanism(node).parents)
        return [node for node in self.nodes if node in needed]

    def _known(self, names: Iterable[str]) -> tuple[str, ...]:
        names = (names,) if isinstance(names, str) else tuple(names)
        for name in names:
            if name not in self._index:
                raise KeyError(unknown("node", name, self.nodes))
        return names

    def _check_parents(self, node: str, mechanism: Mechanism) -> None:
        if strays := set(mechanism.parents).difference(self.graph.parents(node)):
            raise ValueError(
                f"The mechanism of {node!r} reads {listing(sorted(strays))}, not its parents in the graph."
            )

    @staticmethod
    def read(values: Values, node: str) -> Tensor:
        """Return a node's value, or say that the query lacks it."""
        if node not in values:
            raise KeyError(f"This query needs values for node {node!r}, but got only {listing(values)}.")
        value = values[node]
        return value if isinstance(value, Tensor) else as_tensor(node, value)
