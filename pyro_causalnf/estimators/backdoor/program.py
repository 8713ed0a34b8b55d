"""The Pyro model and guide of backdoor adjustment, and the training of the guide, on flat float64 rows."""

from typing import Any

import pyro
import torch
from pyro.infer import SVI
from torch import Tensor, nn

from pyro_causalnf.estimators.backdoor.blocks import Block
from pyro_causalnf.estimators.backdoor.bound import Bound, bound_loss, evaluate_bound, rows_at_once
from pyro_causalnf.estimators.backdoor.descent import Descent, Split, register
from pyro_causalnf.estimators.backdoor.parts import LinearGaussian, Part
from pyro_causalnf.estimators.backdoor.parts.base import join
from pyro_causalnf.estimators.backdoor.selection import PartFit
from pyro_causalnf.observations import chunks
from pyro_causalnf.tables.columns import MAX_LEVELS

__all__ = ["BackdoorProgram"]

_SIMULATED_ROWS = 100_000
_SIMULATED_CELLS = 2**26
_REFINING_SAMPLES = 5
_REFINING_BATCH = 64
_REFINING_HELD_OUT = 500


class BackdoorProgram(nn.Module):
    """A prior p(z), a decoder p(y | x, z) and an encoder q(z | x, y)."""

    prior: Part
    decoder: Part
    encoder: Part

    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model of z and y under do(x), with sites `z` and `y` in the plate `rows`. Rows are flat.

        It registers no parameters, so inference cannot move the prior and the decoder by accident.
        """
        with pyro.plate("rows", len(x), dim=-1):
            z = pyro.sample("z", self.prior(x[..., :0]))
            return pyro.sample("y", self.decoder(join(x, z)), obs=y)

    def guide(self, x: Tensor, y: Tensor) -> Tensor:
        """The Pyro guide for `model`. It registers the encoder's weights as parameters."""
        register(self.encoder)
        with pyro.plate("rows", len(x), dim=-1):
            return pyro.sample("z", self.encoder(join(x, y)))

    def evaluate(self, x: Tensor, y: Tensor, num_samples: int, naive: bool = False) -> Bound:
        """Compute the bound on flat rows, drawing z from the encoder or, if `naive`, from the prior."""

        def prior_guide(x: Tensor, y: Tensor) -> None:
            with pyro.plate("rows", len(x), dim=-1):
                pyro.sample("z", self.prior(x[..., :0]))

        return evaluate_bound(self.model, prior_guide if naive else self.guide, x, y, num_samples, self._capacity)

    @torch.no_grad()
    def simulate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Draw z and y under do(x) for flat rows of x."""
        z, y = x.new_empty(len(x), self.prior.features), x.new_empty(len(x), self.decoder.features)
        for rows in chunks(len(x), self._capacity):
            z[rows] = self.prior(x[rows, :0]).sample()
            y[rows] = self.decoder(join(x[rows], z[rows])).sample()
        return z, y

    def simulated_encoder(self, choice: Any, x: Tensor, descent: Descent) -> Part:
        """Fit an encoder to the model's own draws, in which z given x and y follows the ideal p(z | do(x), y)."""
        prior, decoder = self.prior, self.decoder
        if choice in ("auto", "linear") and isinstance(prior, LinearGaussian) and isinstance(decoder, LinearGaussian):
            return LinearGaussian.posterior(prior, decoder)
        count = min(_SIMULATED_ROWS, _SIMULATED_CELLS // self._width)
        x = x[torch.randint(len(x), (count,), device=x.device)]
        z, y = self.simulate(x)
        value, context = Block.read("A draw of z", z).as_latent(MAX_LEVELS), Block.read("A draw of y", join(x, y))
        return PartFit("encoder", value, context, descent).run(choice)

    def refine_encoder(self, x: Tensor, y: Tensor, descent: Descent) -> None:
        """Phase two: train the encoder alone on the bound, keeping the change only if held-out rows gain."""
        if all(isinstance(part, LinearGaussian) for part in (self.prior, self.decoder, self.encoder)):
            if descent.steps:
                self.encoder = self.simulated_encoder("linear", x, descent)
            return
        frozen = [weight for part in (self.prior, self.decoder) for weight in part.parameters() if weight.requires_grad]
        svi = SVI(self.model, self.guide, descent.optimizer(self.encoder.learning_rate / 10), bound_loss)
        split = Split.of(x, y, most_held=_REFINING_HELD_OUT)
        try:
            for weight in frozen:
                weight.requires_grad_(False)
            descent.run(
                svi, self.encoder, split, lambda x, y: self.evaluate(x, y, _REFINING_SAMPLES).log_prob, _REFINING_BATCH
            )
        finally:
            for weight in frozen:
                weight.requires_grad_(True)

    @property
    def _width(self) -> int:
        return self.decoder.features + self.decoder.context_features

    @property
    def _capacity(self) -> int:
        return rows_at_once(self._width)
