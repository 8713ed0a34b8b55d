"""The estimator that users hold: arrays in, tensors out."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from pyro_causalnf.estimators.backdoor.blocks import Block, as_rows, paired
from pyro_causalnf.estimators.backdoor.bound import Bound, rows_at_once, scores
from pyro_causalnf.estimators.backdoor.checks import warn_if_no_overlap
from pyro_causalnf.estimators.backdoor.ordering import row_order
from pyro_causalnf.estimators.backdoor.parts import Part
from pyro_causalnf.estimators.backdoor.program import BackdoorProgram
from pyro_causalnf.estimators.backdoor.selection import PartFit, check_choice
from pyro_causalnf.estimators.backdoor.storage import parts_from_record, parts_to_record, read_record
from pyro_causalnf.estimators.backdoor.training import Schedule
from pyro_causalnf.observations import chunks
from pyro_causalnf.saving.tensor_file import write_tensor_file
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables.rowwise import whole_number

__all__ = ["VariationalBackdoor"]

_MIN_ROWS = 20
# A count with more distinct values than this is modelled as continuous.
_MAX_CONFOUNDER_LEVELS = 24


class VariationalBackdoor(BackdoorProgram):
    """Estimates log p(y | do(x)) where an observed confounder z blocks the backdoor paths.

    This is variational backdoor adjustment (Israel, Grover and Van den Broeck, 2023). It integrates
    p(y | do(x)) = E_p(z) p(y | x, z) by importance sampling from a learnt encoder, so x, y and z may all be wide.

    Each part is `"auto"`, the name of a form (`"linear"`, `"mechanisms"`, `"mixture"`, `"flow"`, `"mlp"`,
    `"bernoulli"`, `"vae"`), or your own distribution, conditional distribution, flow or function. Your own part is
    trained in place, on flat rows in the data's units.

    Args:
        prior: p(z).
        decoder: p(y | x, z). Its context is x and z side by side.
        encoder: q(z | x, y). Its context is x and y side by side.
        observational: p(y | x), for contrast. None leaves it out, which saves time.

    >>> z, noise, more = torch.randn(3, 5000, 2, generator=torch.Generator().manual_seed(0))
    >>> x = z + noise
    >>> vba = VariationalBackdoor().fit(x=x, y=x - 2 * z + more, z=z)
    >>> vba.log_prob([[1.0, 1.0]], do=[[1.0, 1.0]]).round(decimals=0)  # the truth is -log(10 pi) = -3.4
    tensor([-3.], dtype=torch.float64)
    """

    observational: Part

    def __init__(
        self, prior: Any = "auto", decoder: Any = "auto", encoder: Any = "auto", observational: Any = "auto"
    ) -> None:
        super().__init__()
        self._choices = {"prior": prior, "decoder": decoder, "encoder": encoder, "observational": observational}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for role, choice in self._choices.items():
            check_choice(role, choice)

    def fit(
        self,
        *,
        x: Any,
        y: Any,
        z: Any,
        seed: int | None = 0,
        steps: int = 1500,
        refine_steps: int = 100,
        simulate: bool = True,
        progress: bool = False,
    ) -> Self:
        """Fit each part by maximum likelihood, then the encoder alone on the bound. Returns this estimator.

        Args:
            x: The treatment: an array or tensor with rows first and any shape after. Fitting runs on its device.
            y: The outcome, likewise.
            z: The confounder, likewise.
            seed: The same seed gives the same fit. With None, torch's global generator is used.
            steps: The most SVI steps for each part that has no closed form.
            refine_steps: The most steps of phase two. With 0 it is skipped.
            simulate: Fit the encoder to draws from the fitted prior and decoder. With False it is fitted to the
                observed rows, as in the paper.
            progress: Show progress bars.

        >>> x, y, z = torch.randn(3, 100, 2)
        >>> VariationalBackdoor("linear", "linear", observational=None).fit(x=x, y=y, z=z)
        VariationalBackdoor(prior=LinearGaussian, decoder=LinearGaussian, encoder=LinearGaussian)
        """
        steps, refine_steps = whole_number(steps, "steps", least=0), whole_number(refine_steps, "refine_steps", least=0)
        treatment, outcome, confounder = _training_blocks(x, y, z)
        self._shapes = {}

        def schedule(label: str, steps: int = steps) -> Schedule:
            return Schedule(steps, label if progress else None)

        def fitted(role: str, value: Block, context: Block) -> Part:
            return PartFit(role, value, context, schedule(role)).run(self._choices[role])

        with seeded(seed, treatment.rows.device), torch.inference_mode(False):
            causes = treatment.beside(confounder)
            warn_if_no_overlap(causes.rows, len(treatment.domains))
            self.prior = fitted("prior", confounder, confounder.emptied())
            self.decoder = fitted("decoder", outcome, causes)
            if simulate:
                self.encoder = self.simulated_encoder(self._choices["encoder"], treatment.rows, schedule("encoder"))
            else:
                self.encoder = fitted("encoder", confounder, treatment.beside(outcome))
            self.refine_encoder(treatment.rows, outcome.rows, schedule("phase two", refine_steps))
            if self._choices["observational"] is not None:
                self.observational = fitted("observational", outcome, treatment)
        self._shapes = {"x": treatment.shape, "y": outcome.shape}
        return self

    def refine(self, *, x: Any, y: Any, steps: int = 1000, seed: int | None = 0, progress: bool = False) -> Self:
        """Train the encoder further on the bound, on rows like those you will ask about. Returns this estimator.

        >>> x, y, z = torch.randn(3, 100, 2)
        >>> vba = VariationalBackdoor().fit(x=x, y=y, z=z).refine(x=x, y=y, steps=10)
        """
        y, x = self._read(y=y, x=x)
        whole_number(len(x), "The number of rows", least=_MIN_ROWS)
        order, steps = row_order(y, x), whole_number(steps, "steps", least=1)
        with seeded(seed, x.device), torch.inference_mode(False):
            self.refine_encoder(x[order], y[order], Schedule(steps, "phase two" if progress else None))
        return self

    def log_prob(self, y: Any, do: Any, num_samples: int = 100, *, seed: int | None = 0) -> Tensor:
        """Return log p(y | do(x)) for each row, as the importance-weighted bound from `num_samples` draws of z.

        Either of `y` and `do` may be a single row. The result is a density in the data's units, or a mass where y is
        discrete. It warns if the effective sample size collapses.

        >>> x, y, z = torch.randn(3, 100, 2)
        >>> VariationalBackdoor().fit(x=x, y=y, z=z).log_prob(y, do=[1.0, 0.0]).shape
        torch.Size([100])
        """
        return self.bound(y, do, num_samples, seed=seed).log_prob

    def bound(self, y: Any, do: Any, num_samples: int = 100, *, naive: bool = False, seed: int | None = 0) -> Bound:
        """Return `log_prob` with its standard error and effective sample size, and the ELBO with its three terms.

        With `naive=True`, z is drawn from the prior instead of the encoder: the baseline that fails in high dimension.

        >>> x, y, z = torch.randn(3, 100, 2)
        >>> VariationalBackdoor("linear", "linear").fit(x=x, y=y, z=z).bound(y[0], do=x[0]).effective_samples.round()
        tensor([100.], dtype=torch.float64)
        """
        y, x = self._read(y=y, do=do)
        with seeded(seed, x.device):
            bound = self.evaluate(x, y, whole_number(num_samples, "num_samples", least=1), naive)
        bound.warn_if_collapsed()
        return bound

    def sample(self, do: Any, num_samples: int | None = None, *, seed: int | None = None) -> Tensor:
        """Return draws of y under do(x): one for each row of `do`, or `num_samples` of them on a new first axis.

        >>> x, y, z = torch.randn(3, 100, 2)
        >>> VariationalBackdoor().fit(x=x, y=y, z=z).sample(do=x[:5], num_samples=7).shape
        torch.Size([7, 5, 2])
        """
        x = _repeated(self._read(do=do)[0], num_samples)
        with seeded(seed, x.device):
            return self._shaped(self.simulate(x)[1], num_samples)

    def observational_log_prob(self, y: Any, x: Any, *, seed: int | None = 0) -> Tensor:
        """Return log p(y | x) for each row: what seeing x, rather than setting it, says about y.

        >>> x, y, z = torch.randn(3, 100, 2)
        >>> VariationalBackdoor().fit(x=x, y=y, z=z).observational_log_prob(y, x).shape
        torch.Size([100])
        """
        y, x = self._read(y=y, x=x)
        with seeded(seed, x.device):
            return scores(self._observational(), y, x)

    def observational_sample(self, x: Any, num_samples: int | None = None, *, seed: int | None = None) -> Tensor:
        """Return draws of y from p(y | x), shaped as by `sample`.

        >>> x, y, z = torch.randn(3, 100, 2)
        >>> VariationalBackdoor().fit(x=x, y=y, z=z).observational_sample(x[:5]).shape
        torch.Size([5, 2])
        """
        x, part = _repeated(self._read(x=x)[0], num_samples), self._observational()
        y = x.new_empty(len(x), part.features)
        with seeded(seed, x.device):
            for rows in chunks(len(x), rows_at_once(part)):
                y[rows] = part(x[rows]).sample()
        return self._shaped(y, num_samples)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted parts to one file, with no training rows and no pickled code."""
        write_tensor_file(Path(path), *self.to_record())

    @classmethod
    def load(cls, path: str | os.PathLike[str], **own_parts: Any) -> Self:
        """Return the estimator that `save` wrote, on the CPU.

        The file holds only the weights of parts that you supplied. Build each again and pass it, as in `prior=flow`.

        >>> import tempfile
        >>> x, y, z = torch.randn(3, 100, 2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     VariationalBackdoor().fit(x=x, y=y, z=z).save(f"{folder}/vba")
        ...     vba = VariationalBackdoor.load(f"{folder}/vba")
        """
        return cls.from_record(*read_record(path), **own_parts)

    def to_record(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return what `save` writes: a JSON-ready description, and tensors."""
        self._check_fitted()
        record, tensors = parts_to_record(self._parts())
        return record | {"shapes": self._shapes}, tensors

    @classmethod
    def from_record(cls, record: Mapping[str, Any], tensors: Mapping[str, Tensor], **own_parts: Any) -> Self:
        """Return the estimator that `to_record` took apart."""
        estimator = cls(**own_parts)
        estimator._shapes = {name: tuple(shape) for name, shape in record["shapes"].items()}
        for role, part in parts_from_record(record, tensors, own_parts).items():
            setattr(estimator, role, part)
        return estimator

    def __repr__(self) -> str:
        forms = ", ".join(f"{role}={part.describe()}" for role, part in self._parts().items())
        return f"{type(self).__name__}({forms if self._shapes else 'not fitted'})"

    def _parts(self) -> dict[str, Part]:
        return {role: getattr(self, role) for role in self._choices if hasattr(self, role)}

    def _check_fitted(self) -> None:
        if not self._shapes:
            raise ValueError("This estimator is not fitted yet. Call fit(x=..., y=..., z=...) first.")

    def _observational(self) -> Part:
        if not hasattr(self, "observational"):
            raise ValueError("This estimator has no model of p(y | x). Fit one with observational='auto'.")
        return self.observational

    def _read(self, **given: Any) -> list[Tensor]:
        self._check_fitted()
        shapes, device = self._shapes | {"do": self._shapes["x"]}, self.encoder.device
        return paired(**{name: as_rows(name, rows, shapes[name], device) for name, rows in given.items()})

    def _shaped(self, y: Tensor, num_samples: int | None) -> Tensor:
        y = y.reshape(len(y), *self._shapes["y"])
        return y if num_samples is None else y.unflatten(0, (num_samples, -1))


def _training_blocks(x: Any, y: Any, z: Any) -> tuple[Block, Block, Block]:
    treatment = Block.read("x", x)
    outcome, confounder = (Block.read(name, rows, treatment.rows.device) for name, rows in (("y", y), ("z", z)))
    counts = [len(block.rows) for block in (treatment, outcome, confounder)]
    if len(set(counts)) > 1:
        raise ValueError("x, y and z must have the same number of rows, but have {}, {} and {}.".format(*counts))
    whole_number(counts[0], "The number of rows", least=_MIN_ROWS)
    order = row_order(outcome.rows, treatment.rows, confounder.rows)
    return treatment[order], outcome[order].as_outcome(), confounder[order].as_latent(_MAX_CONFOUNDER_LEVELS)


def _repeated(x: Tensor, num_samples: int | None) -> Tensor:
    return x if num_samples is None else x.repeat(whole_number(num_samples, "num_samples", least=1), 1)
