"""A stepwise search for products of steps, hinges and lines, on top of a line.

This follows multivariate adaptive regression splines (Friedman, 1991): every product in the fit, and each with one
factor dropped, is multiplied by every ramp in a dictionary, and the best of these are tried.
"""

import numpy as np
import torch
from torch import Tensor

from pyro_causalnf.learning.search.regression.dictionary import Dictionary, Screen
from pyro_causalnf.learning.search.regression.problem import Problem
from pyro_causalnf.learning.search.regression.selection import Selection
from pyro_causalnf.mechanisms.scalar.ramps import Product

__all__ = ["Stepwise"]

_MAX_ROUNDS = 20
_PRICE_PER_FACTOR = 0.15  # as a share of the first factor's; a longer product is the best of more candidates
_KNOT_SHIFTS = (0.1, 0.2, 0.05)  # in standard deviations, tried in turn
_LEAST_ROWS = 5  # a product that rests on fewer would only fit their noise


class Stepwise:
    """The search on some rows. Features are scaled by the root of each row's weight.

    Args:
        prior: The ridge penalty of the intercept and of each slope, in units of the weighted squared error.
        price: The squared error that a single ramp must explain, in noise variances.
    """

    def __init__(self, problem: Problem, prior: Tensor, price: float) -> None:
        self.problem, self.price, self.root_weight = problem, price, problem.weight.sqrt()
        self.line = torch.cat([torch.ones_like(problem.target)[None], problem.inputs]) * self.root_weight
        self.target = problem.target * self.root_weight
        self.line_gram = self.line @ self.line.T + prior.diag()
        self._features: dict[Product, Tensor] = {(): self.root_weight}
        self._orders: dict[int, tuple[np.ndarray, ...]] = {}

    def search(self, entries: Dictionary, start: list[Product]) -> Selection:
        """Add, move and drop products, beginning with `start`, until that gains little."""
        screen, best = Screen(entries, self.problem.inputs, self._feature), self.refitted(start)
        for round_ in range(_MAX_ROUNDS):
            shorter = [product[:at] + product[at + 1 :] for product in best.products for at in range(len(product))]
            self._features = {product: self._feature(product) for product in [(), *best.products, *shorter]}
            residual = self._residual(best)
            found, most = screen.best([*shorter, *best.products], residual)
            if not best.products and most < best.variance * self.price / 2:
                break
            shifted = [other for product in best.products for other in _with_shifted_knots(product, round_)]
            offered = [product for product in dict.fromkeys([*best.products, *shorter, *shifted, *found]) if product]
            wide = self._selection(offered, residual)
            new = self._settled(wide.grown(len(best.products)))
            gain = wide.only(range(len(best.products))).cost(new.variance) - new.cost(new.variance)
            best = new if gain > 0 else best
            if gain < self.price / 2:
                break
        return best

    def refitted(self, products: list[Product]) -> Selection:
        """Fit the products' weights and thresholds to these rows, and drop those that do not pay."""
        return self._settled(self._selection(products, self.target))

    def _settled(self, fit: Selection) -> Selection:
        return self._selection(*self._with_moved_steps(fit)).pruned() if fit.products else fit

    def _feature(self, product: Product) -> Tensor:
        if product not in self._features:
            index, start, end, floor, ceiling = product[-1]
            ramp = (self.problem.inputs[index] - start).div_(end - start).clamp_(floor, ceiling)
            self._features[product] = ramp.mul_(self._feature(product[:-1]))
        return self._features[product]

    def _selection(self, products: list[Product], residual: Tensor) -> Selection:
        features = torch.stack([*map(self._feature, products), self.target])
        cross, own = self.line @ features.T, features @ features.T
        own.diagonal().clamp_(min=1e-30)  # a product can be zero on all these rows
        gram = torch.cat([torch.cat([self.line_gram, cross], 1), torch.cat([cross.T, own], 1)])
        features, residual, norms = features[:-1].float(), residual.float(), own.diagonal()[:-1]
        sizes = (features / self.root_weight.float().clamp(min=1e-30)).abs_().amax(1).double()
        # A product costs more where the noise is larger than elsewhere. Only by the root of that ratio, since a
        # large residual may also be a pattern that is still to be found.
        left = torch.addcmul(residual, features, (features @ residual / norms.float())[:, None], value=-1)
        noise = (left.mul_(features).norm(dim=1) / (norms * residual.square().mean()).sqrt()).nan_to_num(1).clamp(min=1)
        prices = self.price * noise.numpy() * [1 + _PRICE_PER_FACTOR * (len(product) - 1) for product in products]
        rows = (norms / features.square_().norm(dim=1)).square() * (self.problem.num_rows / len(residual))
        return Selection(self.problem, products, gram, np.where(rows.numpy() > _LEAST_ROWS, prices, 1e12), sizes)

    def _residual(self, fit: Selection) -> Tensor:
        residual = self.target - fit.weight[: fit.line_size] @ self.line
        for product, weight in zip(fit.products, fit.weight[fit.line_size :].tolist(), strict=True):
            residual.sub_(self._feature(product), alpha=weight)
        return residual

    def _with_moved_steps(self, fit: Selection) -> tuple[list[Product], Tensor]:
        """Move each threshold, in all the products that share it, to where it leaves the least error."""
        products, weights = list(fit.products), fit.weight[fit.line_size :].tolist()
        residual = self._residual(fit).numpy()
        for step in dict.fromkeys(min(ramp.sides) for product in products for ramp in product if ramp.is_step):
            order, values, ends = self._order(step.input)
            signs = dict(zip(step.sides, (1, -1), strict=True))
            users = [at for at, product in enumerate(products) if not signs.keys().isdisjoint(product)]
            if len(values) <= 2 or any(sum(ramp in signs for ramp in products[at]) > 1 for at in users):
                continue
            jump = np.zeros_like(residual)
            for at in users:
                others = tuple(ramp for ramp in products[at] if ramp not in signs)
                jump += (1 if step in products[at] else -1) * weights[at] * self._feature(others).numpy()
            column = self.problem.inputs[step.input].numpy()
            all_above = residual - jump * np.clip((step.end - column) / (step.end - step.start), 0, 1)
            # The change in the error as the rows up to each value pass below the threshold.
            place = (jump * (2 * all_above + jump))[order].cumsum()[ends].argmin()
            moved = step._replace(start=float(values[place]), end=float(values[place + 1]))
            residual = all_above + jump * (column <= moved.start)
            swap = dict(zip(step.sides, moved.sides, strict=True))
            for at in users:
                products[at] = tuple(sorted(swap.get(ramp, ramp) for ramp in products[at]))
        return list(dict.fromkeys(products)), torch.from_numpy(residual)

    def _order(self, index: int) -> tuple[np.ndarray, ...]:
        """Return the rows in order of an input, its distinct values, and the place of each one's last row."""
        if index not in self._orders:
            order = (column := self.problem.inputs[index].numpy()).argsort()
            ends = np.flatnonzero(np.diff(column[order]))
            self._orders[index] = order, column[order[np.r_[ends, -1]]], ends
        return self._orders[index]


def _with_shifted_knots(product: Product, round_: int) -> list[Product]:
    """Return a single hinge with its knot moved a little each way. A longer product has too many such neighbours."""
    if len(product) > 1 or product[0].is_step or product[0].floor < 0:
        return []
    (hinge,), shift = product, _KNOT_SHIFTS[round_ % len(_KNOT_SHIFTS)]
    return [(hinge._replace(start=hinge.start + by, end=hinge.end + by),) for by in (shift, -shift)]
