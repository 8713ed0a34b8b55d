"""The weights of a causal flow, and the two passes through them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import cast

import torch
from torch import Tensor, nn

from pyro_causalnf.flows.conditioner import Conditioner, check_hidden
from pyro_causalnf.flows.pickling import PicklableModule
from pyro_causalnf.flows.transformers import AffineTransformer
from pyro_causalnf.flows.triangular import Edits, column_order
from pyro_causalnf.graph import CausalGraph

__all__ = ["FlowNetwork"]

# Beyond this many copies of the roots' parameters, a transformer call for each group is cheaper than one for all.
_MOST_REPEATS = 2**15


class _Group(nn.Module):
    """Nodes with a similar number of parents, whose conditioners are stacked in order of generation.

    `parents` lists each member's parents as columns, padded with the column one past the last, which holds zeros.
    """

    column_index: Tensor
    parent_index: Tensor

    def __init__(self, columns: list[int], parents: list[list[int]], layers: Sequence[Conditioner]) -> None:
        super().__init__()
        self.columns, self.parents = columns, parents
        self.layers = nn.ModuleList(layers)
        self.register_buffer("column_index", torch.tensor(columns), persistent=False)
        self.register_buffer("parent_index", torch.tensor(parents, dtype=torch.long), persistent=False)


class FlowNetwork(PicklableModule):
    """Layers of u_i = transformer(x_i; conditioner_i(parents of x_i, context)), listed from values to noise.

    Inside, columns lie on the first axis, so that each node's rows are contiguous.
    """

    restore: Tensor
    batch_shape = torch.Size()
    """That of the weights, if they are several draws from a prior or a posterior."""

    def __init__(
        self,
        graph: CausalGraph,
        transformer: AffineTransformer,
        hidden: Sequence[int],
        activation: Callable[[Tensor], Tensor],
        context_dim: int = 0,
        depth: int = 1,
    ) -> None:
        super().__init__()
        check_hidden(hidden)
        self.transformer, self.depth = transformer, depth
        position = {node: column for column, node in enumerate(column_order(graph))}
        parents = [[position[parent] for parent in graph.parents(node)] for node in position]
        generation = {position[node]: age for age, nodes in enumerate(graph.generations) for node in nodes}
        by_size = defaultdict(list)
        for column in generation:
            by_size[_size_class(len(parents[column]))].append(column)

        self.groups = nn.ModuleList()
        steps = []
        for columns in by_size.values():
            fan_ins = [len(parents[column]) for column in columns]
            padded = [parents[column] + [len(parents)] * (max(fan_ins) - len(parents[column])) for column in columns]
            layers = [
                Conditioner.initial(fan_ins, context_dim, hidden, transformer.size, activation) for _ in range(depth)
            ]
            start = 0
            for age, members in groupby(columns, generation.get):
                stop = start + len(list(members))
                steps.append((age, len(self.groups), start, stop))
                start = stop
            self.groups.append(_Group(columns, padded, layers))
        self.steps = [(group, slice(start, stop)) for _, group, start, stop in sorted(steps)]
        stacked = [column for columns in by_size.values() for column in columns]
        self.register_buffer("restore", torch.tensor(stacked).argsort(), persistent=False)

    def normalize(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the noise and each column's log-slope. All nodes of a group run at once."""
        values, total = self._normalize_layer(0, self._by_column(x, context), context)
        for layer in range(1, self.depth):
            values, log_slopes = self._normalize_layer(layer, values, context)
            total = total + log_slopes
        return values.movedim(0, -1), total.movedim(0, -1)

    def generate(self, u: Tensor, edits: Edits, context: Tensor | None = None) -> Tensor:
        """Return the values, a generation at a time, running each node's conditioners once."""
        noise = self._by_column(u, context).contiguous().unbind()
        # What each layer's conditioners read, by column. Layer 0 reads the values themselves.
        known = [{len(noise): u.new_zeros(())} for _ in range(self.depth)]
        groups = self._groups()
        for index, members in self.steps:
            group = groups[index]
            columns = group.columns[members]
            reads = [parent for parents in group.parents[members] for parent in parents]
            values = [noise[column] for column in columns]
            used: list[Tensor] = []
            for layer in reversed(range(self.depth)):
                stacked = torch.stack(torch.broadcast_tensors(*values, *(known[layer][parent] for parent in reads)))
                own, parents = stacked[: len(columns)], stacked[len(columns) :]
                used.insert(0, group.layers[layer](parents, context, members))
                values = list(self.transformer.generate(used[0], own).unbind())
                known[layer].update(zip(columns, values, strict=True))
            for member, column in enumerate(columns):
                if column in edits:
                    known[0][column] = value = edits[column](values[member])
                    # Later nodes also read this column inside the deeper layers: pin its noise there.
                    for layer in range(1, self.depth):
                        value, _ = self.transformer.normalize(used[layer - 1][:, member], value)
                        known[layer][column] = value
        return torch.stack(torch.broadcast_tensors(*(known[0][column] for column in range(len(noise))))).movedim(0, -1)

    def parameters_of(self, column: int, parents: Sequence[Tensor]) -> Tensor:
        """Return the first layer's transformer parameters `(size, *batch)` for one column, given its parents."""
        group = next(group for group in self._groups() if column in group.columns)
        member = group.columns.index(column)
        zero = next(group.parameters()).new_zeros(())
        padding = [zero] * (1 + len(group.parents[member]) - len(parents))
        stacked = torch.stack(torch.broadcast_tensors(*(parent.to(zero.dtype) for parent in parents), *padding))
        return group.layers[0](self._by_column(stacked[:-1].movedim(0, -1), None), None, slice(member, member + 1))[
            :, 0
        ]

    def _normalize_layer(self, layer: int, values: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        groups, batch = self._groups(), values.shape[1:]
        padded = torch.constant_pad_nd(values, (0, 0) * len(batch) + (0, 1))
        parameters = [
            group.layers[layer](padded.index_select(0, group.parent_index.flatten()), context) for group in groups
        ]

        def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
            shape = (-1,) * (axis + 1) + batch
            return torch.cat([part.expand(shape) for part in parts], axis).index_select(axis, self.restore)

        # The first group holds the roots, whose constants `joined` repeats for every row.
        if len(groups[0].columns) * self.transformer.size * batch.numel() <= _MOST_REPEATS:
            return self.transformer.normalize(joined(parameters, 1), padded[:-1])
        own = [padded.index_select(0, group.column_index) for group in groups]
        noises, log_slopes = zip(*map(self.transformer.normalize, parameters, own), strict=True)
        return joined(noises, 0), joined(log_slopes, 0)

    def _by_column(self, tensor: Tensor, context: Tensor | None) -> Tensor:
        if context is not None or self.batch_shape:
            rows = () if context is None else context.shape[:-1]
            tensor = tensor.expand(*torch.broadcast_shapes(tensor.shape[:-1], rows, self.batch_shape), -1)
        return tensor.movedim(-1, 0)

    def _groups(self) -> list[_Group]:
        return cast(list[_Group], list(self.groups))


def _size_class(parents: int) -> int:
    """Class nodes by 0, up to 8, up to 32, ... parents, which bounds the padding by a multiple of the edges."""
    return parents and max(1, (parents - 1).bit_length() // 2)
