"""Write the fixture of the current saved format: `python tests/tables/saved/make_fixture.py`.

Run it once per format version. Every later release must load the file and give the answers recorded beside it.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import pyro_causalnf as cnf
from pyro_causalnf.tables.storage import FORMAT_VERSION


def main() -> None:
    rng, n = np.random.default_rng(0), 1500
    x = rng.normal(size=n)
    t = x + rng.logistic(size=n) > 0
    data = pd.DataFrame(
        {
            "x": x,
            "t": t,
            "y": t + np.sin(2 * x) + np.exp(0.3 * x) * rng.gamma(2, 0.2, n),
            "colour": np.array(["red", "green", "blue"])[(rng.gumbel(size=(n, 3)) + np.outer(x, [1, 0, 0])).argmax(1)],
            "grade": pd.cut(x + rng.normal(size=n), [-np.inf, 0, 1, np.inf], labels=["low", "mid", "high"]),
            "visits": rng.poisson(3 + 3 * t),
            "pay": (rng.random(n) < 0.5 + 0.2 * t) * rng.gamma(2, 1000, n),
            "score": x**2 + rng.standard_t(5, n),
            "mood": (rng.gamma(2, size=n) - 2) * np.where(t, 1, -0.6),
            "dose": np.arcsinh(3 * x + rng.normal(size=n)),
        }
    )
    graph = [("x", "t"), ("x", "y"), ("x", "colour"), ("x", "grade"), ("t", "y"), ("t", "visits"), ("t", "pay")]
    graph += [("x", "score"), ("x", "dose"), ("t", "mood")]
    data["z"], data["total"] = x + rng.normal(size=n), data.y + data.score
    graph += [("z", "grade"), ("y", "total"), ("score", "total")]
    flows = dict.fromkeys(["grade", "visits", "dose"], cnf.Flow(hidden=(4,)))
    model, rows, do = cnf.fit(data, graph, mechanisms=flows, progress=False), data[:8], {"t": True}
    path = Path(__file__).with_name(f"format_{FORMAT_VERSION}.safetensors")
    model.save(path)
    answers = {
        "rows": rows.to_dict("list"),
        "log_prob": model.log_prob(rows).tolist(),
        "do": do,
        "y": model.counterfactual(rows, do).y.tolist(),
    }
    path.with_suffix(".json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main()
