"""Backdoor adjustment as a three-node model with a guide, on flat float64 rows."""

from functools import cached_property
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from pyro_causalnf.estimators.backdoor.blocks import Block
from pyro_causalnf.estimators.backdoor.bound import Bound, bound_loss, evaluate_bound, rows_at_once
from pyro_causalnf.estimators.backdoor.parts import LinearGaussian, Part
from pyro_causalnf.estimators.backdoor.parts.base import Given, from_draws, join
from pyro_causalnf.estimators.backdoor.selection import PartFit
from pyro_causalnf.estimators.backdoor.training import Schedule, Split
from pyro_causalnf.flows.param_store import register_weights
from pyro_causalnf.flows.pickling import PicklableModule
from pyro_causalnf.graph import CausalGraph
from pyro_causalnf.learning.svi.loop import private_store
from pyro_causalnf.observations import chunks
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.scm.evaluator import evaluate
from pyro_causalnf.seeding import generator
from pyro_causalnf.tables.columns import MAX_ORDERED_LEVELS

__all__ = ["BackdoorProgram"]

# Setting x cuts the edge from z.
_GRAPH = CausalGraph([("x", "y"), ("z", "y")])
_PARENTS = {"prior": (), "decoder": ("x", "z"), "encoder": ("x", "y"), "observational": ("x",)}
_SIMULATED_ROWS = 100_000
_SIMULATED_CELLS = 2**26
_REFINING_SAMPLES = 5
_REFINING_BATCH = 64
_REFINING_HELD_OUT = 500


class BackdoorProgram(PicklableModule):
    """A prior p(z) and a decoder p(y | x, z), which make a model, and an encoder q(z | x, y), which is its guide."""

    prior: Part
    decoder: Part
    encoder: Part

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _PARENTS:
            value.parents = _PARENTS[name]
            vars(self).pop("_scm", None)
        super().__setattr__(name, value)

    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model of z and y under do(x), with sites `z` and `y` in the plate `rows`. It returns y.

        It registers no parameters, so inference cannot move the prior and the decoder by accident.
        """
        given: Any = {"x": x, "y": y}
        with pyro.plate("rows", len(x), dim=-1), poutine.block(hide=["x"]), poutine.condition(data=given):
            return self._scm()["y"]

    def guide(self, x: Tensor, y: Tensor) -> Tensor:
        """The Pyro guide for `model`. It registers the encoder's weights as parameters, and returns z."""
        register_weights(nn.ParameterList(weight for weight in self.encoder.parameters() if weight.requires_grad))
        with pyro.plate("rows", len(x), dim=-1):
            return pyro.sample("z", self.encoder({"x": x, "y": y}))

    def evaluate(self, x: Tensor, y: Tensor, num_samples: int, naive: bool = False) -> Bound:
        """Compute the bound, drawing z from the encoder or, if `naive`, from the prior."""
        scm, guide = self._scm, self.prior if naive else self.encoder

        def terms(rows: slice, count: int) -> Tensor:
            known = {"x": x[rows], "y": y[rows]}
            proposal = guide(known).expand((count, len(known["x"])))
            joint = scm.log_probs(known | {"z": (z := proposal.sample())})
            return torch.stack([joint["z"], joint["y"], -proposal.log_prob(z)])

        return evaluate_bound(terms, x, num_samples, rows_at_once(self.decoder))

    def simulate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Draw z and y under do(x)."""
        scm, z, y = self._scm, x.new_empty(len(x), self.prior.features), x.new_empty(len(x), self.decoder.features)
        for rows in chunks(len(x), rows_at_once(self.decoder)):
            world = evaluate(scm, ["z", "y"], from_draws(scm, x[rows].shape[:1]), {"x": x[rows]})
            z[rows], y[rows] = world["z"], world["y"]
        return z, y

    def simulated_encoder(self, choice: Any, x: Tensor, schedule: Schedule) -> Part:
        """Fit an encoder to the model's own draws, in which z given x and y follows the ideal p(z | do(x), y)."""
        prior, decoder = self.prior, self.decoder
        if choice in ("auto", "linear") and isinstance(prior, LinearGaussian) and isinstance(decoder, LinearGaussian):
            return LinearGaussian.posterior(prior, decoder)
        count = min(_SIMULATED_ROWS, _SIMULATED_CELLS // (decoder.features + decoder.context_features))
        x = x[torch.randint(len(x), (count,), generator=generator())]
        z, y = self.simulate(x)
        value, context = (
            Block.read("A draw of z", z).as_latent(MAX_ORDERED_LEVELS),
            Block.read("A draw of y", join(x, y)),
        )
        return PartFit("encoder", value, context, schedule).run(choice)

    def refine_encoder(self, x: Tensor, y: Tensor, schedule: Schedule) -> None:
        """Phase two: train the encoder alone on the bound, keeping the change only if held-out rows gain."""
        if all(isinstance(part, LinearGaussian) for part in (self.prior, self.decoder, self.encoder)):
            if schedule.steps:
                self.encoder = self.simulated_encoder("linear", x, schedule)
            return

        def score(x: Tensor, y: Tensor) -> Tensor:
            return self.evaluate(x, y, _REFINING_SAMPLES).log_prob

        model, rate = nn.ModuleList([self.prior, self.decoder]), self.encoder.learning_rate / 10
        # The model is frozen until the block ends, which puts its weights' flags back.
        with private_store(model.parameters()):
            model.requires_grad_(False)
            rows, svi = Split.of(x, y, most_held=_REFINING_HELD_OUT), {"guide": self.guide, "loss": bound_loss}
            schedule.run(self.model, self.encoder, rows, score, rate, _REFINING_BATCH, **svi)

    @cached_property
    def _scm(self) -> StructuralModel:
        x = Given(self.decoder.context_features - self.prior.features)
        return StructuralModel(_GRAPH, {"x": x, "z": self.prior, "y": self.decoder}, frozen=False)
