"""With its hidden layers fixed, a flow's node is a regression. Find its mode, and a Laplace posterior around it.

This is the last-layer approximation of Kristiadi, Hein and Hennig (2020).
"""

import torch
from torch import Tensor

from pyro_causalnf.flows.mechanisms import FlowNode
from pyro_causalnf.learning.svi.likelihood import Likelihood
from pyro_causalnf.learning.svi.loop import Loss
from pyro_causalnf.observations import Rows, chunks
from pyro_causalnf.seeding import normal

__all__ = ["LastLayer"]

# A gain in log-likelihood that moves no estimate by more than a fifth of its standard error.
_CONVERGED_NATS = 0.02
_MOST_STEPS = 30
# With more weights than this, as for a category of many levels, the outputs count as independent.
_MOST_JOINT_WEIGHTS = 600
_RANDOM_DIRECTIONS = 160
# Smooth units need large weights for the detail that they blur, so the location's prior allows ten times the noise.
_LOCATION_PRECISION = 0.01
_SCORES_AT_ONCE = 2**21


class LastLayer:
    """The information that rows hold on a node's last layer, as the outer product of their scores.

    It covers every weight but those by which parents bend the spline.

    Args:
        node: The mechanism.
        likelihood: That of its rows.
        multiple: How many rows each of them stands for.
    """

    def __init__(self, node: FlowNode, likelihood: Likelihood, multiple: float = 1.0) -> None:
        self.node, self.likelihood, self.weights = node, likelihood, node.conditioner.last_layer()
        (_, outputs, units), (_, linear, inputs) = self.weights["weight"].shape, self.weights["linear"].shape
        # Each weight multiplies one feature (a unit, the constant or an input) and adds to one output.
        parts = [(outputs, range(units)), (outputs, [units]), (linear, range(units + 1, units + 1 + inputs))]
        pairs = [(output, feature) for count, features in parts for output in range(count) for feature in features]
        self.output, self.feature = torch.tensor(pairs, device=node.precision.device).T
        is_covered = (self.output < 2) | (self.feature == units) | bool(node.domain.levels)
        self.blocks = is_covered.nonzero().T
        if node.domain.levels and len(pairs) > _MOST_JOINT_WEIGHTS:
            self.blocks = self.output.argsort(stable=True).view(outputs, -1)
        information = node.precision.new_zeros(*self.blocks.shape, self.blocks.shape[1])
        for _, rows in likelihood.blocks():
            for part in chunks(len(rows), _SCORES_AT_ONCE // self.blocks.numel()):
                scores = self._scores(rows[part])
                information += scores @ scores.mT
        if not node.domain.levels and outputs == 2:
            # Normal noise keeps the location apart from the scale, however skewed the rows are.
            information *= self.output[:, None] == self.output
        self.information = multiple * (likelihood.reduce(information) if likelihood.reduce else information)

    def maximise(self, loss: Loss | None) -> None:
        """Move to the mode of the posterior."""
        root, count = self._root(self.node.precision), self.likelihood.count()

        def inverse_hessian(vector: Tensor) -> Tensor:
            product = count * root @ (root.mT @ vector[self.blocks, None])
            return torch.zeros_like(vector).index_put_((self.blocks,), product[..., 0])

        self.likelihood.optimizer(self.weights, loss, [lambda: inverse_hessian], _CONVERGED_NATS).run(_MOST_STEPS)

    def keep_posterior(self) -> None:
        """Store the posterior in the node. What the lasso switched off may still be there, so its prior is wide."""
        precision = self.node.precision.clamp(max=1)
        if not self.node.domain.levels:
            precision[self.output == 0] = _LOCATION_PRECISION
        root = self._root(precision)
        if len(root) > 1:
            root = root @ normal((*root.shape[:2], _RANDOM_DIRECTIONS), root) / _RANDOM_DIRECTIONS**0.5
        last = root.new_zeros(len(self.output), root.shape[2]).index_put_((self.blocks,), root)
        by_weight = dict(
            zip(self.weights.values(), last.split([w.numel() for w in self.weights.values()]), strict=True)
        )
        weights = (weight for _, weight in sorted(self.node.named_parameters(), key=lambda item: item[0]))
        self.node.posterior_root = torch.cat(
            [by_weight.get(w, last.new_zeros(w.numel(), root.shape[2])) for w in weights]
        )

    def _root(self, precision: Tensor) -> Tensor:
        """Return R for each block, such that R R' is the covariance under this prior."""
        curvature = self.information + precision[self.blocks].diag_embed()
        lower = torch.linalg.cholesky(curvature + 1e-10 * curvature.diagonal(0, 1, 2).diag_embed())
        return torch.linalg.solve_triangular(lower, torch.eye(lower.shape[1]).to(lower), upper=False).mT

    @torch.inference_mode(False)
    def _scores(self, rows: Rows) -> Tensor:
        """Return each row's gradient, times the root of its weight, as `(blocks, weights, rows)`."""
        with torch.no_grad():
            inputs = self.node.inputs(rows.parents)[0].expand(-1, len(rows))
            features = torch.cat([self.node.conditioner.units(inputs[None])[0], inputs.new_ones(1, len(rows)), inputs])
            outputs = self.node.conditioner.outputs(inputs[None])[:, 0]
        with torch.enable_grad():
            distribution = self.node.distribution(inputs, outputs.requires_grad_(), rows.value.shape)
            (slopes,) = torch.autograd.grad(distribution.log_prob(rows.value.clone()).sum(), outputs)
        slopes = slopes.nan_to_num(0.0, 0.0, 0.0) * rows.counts.sqrt()
        return slopes[self.output[self.blocks]] * features[self.feature[self.blocks]]
