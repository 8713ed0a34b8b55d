"""How the format 2 fixtures were written. Every later release must load them and give the recorded answers."""

import json

import numpy as np
import pandas as pd
import torch

import pyro_causalnf as cnf
from tests.estimators.backdoor.saved.make_fixtures import FOLDER, ROWS, array_answers, own_parts, table_answers


def main():
    torch.manual_seed(0)
    z, noise, more = np.random.default_rng(0).standard_normal((3, 600, 2))
    x, y = z + noise, noise - z**2 + more
    vba = cnf.VariationalBackdoor("mechanisms", own_parts()["decoder"], "mixture", "linear")
    vba.fit(x=x, y=y, z=z, steps=200, refine_steps=10)
    vba.save(FOLDER / "format_2.safetensors")
    rows = [block[:ROWS].tolist() for block in (x, y, z)]
    answers = array_answers(vba, *rows)
    # A user's part draws from torch's global generator, whose stream for a seed is not part of the format.
    del answers["sample"]
    record = {"arrays": {"repr": repr(vba), "rows": rows, "answers": answers}}

    table = pd.DataFrame({"age": 40 + 10 * z[:, 0], "arm": np.where(x[:, 0] > 0, "drug", "placebo")})
    table["y"] = (table.arm == "drug") + z[:, 0] + more[:, 0]
    fitted = cnf.fit_backdoor(table, [("age", "arm"), ("age", "y"), ("arm", "y")], "arm", "y", steps=200)
    fitted.save(FOLDER / "format_2_table.safetensors")
    record["table"] = {"rows": table[:ROWS].to_dict("list"), "answers": table_answers(fitted, table[:ROWS])}
    (FOLDER / "format_2.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
