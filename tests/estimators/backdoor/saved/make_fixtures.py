"""How the format 1 fixtures were written, by release 0.1.0. They are never written again.

Every later release must load the files and give the answers in `format_1.json`.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import nn

import pyro_causalnf as cnf
from pyro_causalnf.estimators.backdoor import Part

FOLDER = Path(__file__).parent
ROWS = 4


class Regression(Part):
    """A user's subclass of `Part`."""

    has_rsample = True

    def __init__(self, features, context_features):
        super().__init__(features, context_features)
        self.mean = nn.Linear(context_features, features).double()
        self.register_buffer("scale", torch.ones(features, dtype=torch.float64))

    def start(self, value, context):
        self.scale = value.std(0)

    def log_prob(self, value, context):
        return dist.Normal(self.mean(context), self.scale).log_prob(value).sum(-1)

    def sample(self, context, shape):
        return dist.Normal(self.mean(context), self.scale).expand((*shape, self.features)).rsample()


def own_parts():
    return {
        "prior": dist.Normal(0.0, 1.0),
        "decoder": Regression(2, 4),
        "encoder": cnf.ConditionalCausalFlow(ordering=["a", "b"], context_dim=4),
    }


def array_answers(vba, x, y, z):
    """Seeded queries, and each part's density at the rows."""
    x, y, z = (torch.tensor(block, dtype=torch.float64) for block in (x, y, z))
    answers = {"log_prob": vba.log_prob(y, x, 20), "sample": vba.sample(x, seed=1)}
    if hasattr(vba, "observational"):
        answers["observational_log_prob"] = vba.observational_log_prob(y, x)
    x, y, z = (block.reshape(len(block), -1) for block in (x, y, z))
    for role, value, context in [("prior", z, [x[:, :0]]), ("decoder", y, [x, z]), ("encoder", z, [x, y])]:
        # A VAE's density is a random estimate, so only the seeded queries pin it.
        if (part := getattr(vba, role)).describe() != "VAE":
            answers[role] = part(torch.cat(context, 1)).log_prob(value)
    return {name: answer.tolist() for name, answer in answers.items()}


def table_answers(fitted, rows):
    do = {"arm": "drug"}
    return {
        "log_prob": fitted.log_prob(rows, do, 20).tolist(),
        "observational_log_prob": fitted.observational_log_prob(rows).tolist(),
        "sample": fitted.sample(ROWS, do, seed=1).y.tolist(),
    }


def main():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    z, noise, more = rng.standard_normal((3, 600, 2))
    x = z + noise
    y = x - z**2 + more
    mixed = np.c_[np.digitize(z[:, 0], [-0.5, 0.5]), z[:, 1]]
    cases = {
        "linear": (cnf.VariationalBackdoor(*["linear"] * 4), (x, 10 + y.reshape(-1, 1, 2), z)),
        "mechanisms": (cnf.VariationalBackdoor("mechanisms", "mechanisms", "mixture", None), (x, y, mixed)),
        "networks": (cnf.VariationalBackdoor("vae", "mlp", "flow", None), (x, y, z)),
        "binary": (cnf.VariationalBackdoor("bernoulli", "vae", "bernoulli", None), (x, 1 * (y > 0), 1 * (z > 0))),
        "own": (cnf.VariationalBackdoor(**own_parts(), observational=None), (x, y, z)),
    }
    record = {}
    for name, (vba, blocks) in cases.items():
        vba.fit(**dict(zip("xyz", blocks, strict=True)), steps=200, refine_steps=10)
        vba.save(FOLDER / f"format_1_{name}.safetensors")
        rows = [block[:ROWS].tolist() for block in blocks]
        record[name] = {"repr": repr(vba), "rows": rows, "answers": array_answers(vba, *rows)}

    region = rng.integers(3, size=600)
    table = pd.DataFrame({"region": np.array(["north", "east", "west"])[region], "age": 40 + 10 * z[:, 0]})
    table["arm"] = np.where(x[:, 0] + region > 1, "drug", "placebo")
    table["y"] = (table.arm == "drug") + (region == 1) + z[:, 0] + more[:, 0]
    edges = [(cause, effect) for cause in ("region", "age") for effect in ("arm", "y")] + [("arm", "y")]
    fitted = cnf.fit_backdoor(table, edges, "arm", "y", steps=200, refine_steps=10)
    fitted.save(FOLDER / "format_1_table.safetensors")
    rows = table[:ROWS]
    record["table"] = {"repr": repr(fitted), "rows": rows.to_dict("list"), "answers": table_answers(fitted, rows)}
    (FOLDER / "format_1.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
