"""The part of a graph that carries an intervention to an outcome."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pyro_causalnf.interventions import Intervention, is_function
from pyro_causalnf.scm import StructuralModel

__all__ = ["Route", "Scenario"]

Scenario = Mapping[str, Intervention]


@dataclass(frozen=True)
class Route:
    """Sorts the nodes that bear on an outcome by their role in some scenarios. Each tuple is in topological order.

    Attributes:
        treatments: The nodes that are set and can reach the outcome.
        responding: The nodes that are recomputed. The outcome is the last.
        affected: Those and their descendants, whose values tell of their noise.
        held: Their other parents, which keep the rows' values. Adjusting for these removes confounding.
        read: The nodes whose values in the rows the scenarios need: `held`, and treatments that are not always set.
        is_sequential: Whether a treatment depends on a node that responds to another.
    """

    outcome: str
    treatments: tuple[str, ...]
    responding: tuple[str, ...]
    affected: tuple[str, ...]
    held: tuple[str, ...]
    read: tuple[str, ...]
    is_sequential: bool

    @classmethod
    def of(cls, model: StructuralModel, outcome: str, scenarios: Sequence[Scenario]) -> "Route":
        """Trace the route, or raise if the graph does not identify a scenario's effect on the outcome."""
        targets = {node for do in scenarios for node in do}
        if outcome in targets:
            raise ValueError(f"{outcome!r} is the outcome, so it cannot also be set. Set one of its causes.")
        for nodes in dict.fromkeys(map(tuple, scenarios)):
            model.graph.check_intervention(nodes, [outcome])
        cut = {node for node in targets if all(node in do and not is_function(do[node]) for do in scenarios)}
        bearing = {outcome}
        for node in reversed(model.nodes):
            if node in bearing and node not in cut:
                bearing.update(model.mechanism(node).parents)
        responding: dict[str, tuple[str, ...]] = {}
        for node in (node for node in model.nodes if node in bearing and node not in cut):
            parents = model.mechanism(node).parents
            if node == outcome or any(parent in targets or parent in responding for parent in parents):
                responding[node] = parents
        inputs = {parent for parents in responding.values() for parent in parents}
        treatments = tuple(node for node in model.nodes if node in targets and node in bearing)
        held = tuple(node for node in model.nodes if node in inputs and node not in targets and node not in responding)
        natural = tuple(node for node in treatments if node not in cut and node not in responding)
        is_sequential = not responding.keys().isdisjoint(model.graph.ancestors(treatments))
        is_sequential |= not responding.keys().isdisjoint(treatments)
        below = {*responding, *model.graph.descendants(responding)}
        affected = tuple(node for node in model.nodes if node in below)
        return cls(outcome, treatments, tuple(responding), affected, held, (*held, *natural), is_sequential)

    def last_step(self, model: StructuralModel) -> "Route":
        """Return the route through the outcome's own mechanism, for which the mediators are held like other causes."""
        parents = model.mechanism(self.outcome).parents
        treatments = tuple(node for node in self.treatments if node in parents)
        held = tuple(node for node in model.nodes if node in parents and node not in treatments)
        return replace(self, treatments=treatments, responding=(self.outcome,), held=held)
