"""The paper's X-ray experiment, on PneumoniaMNIST in place of ChestMNIST."""

import math
import time

import numpy as np
import torch

import pyro_causalnf as cnf
from benchmarks.backdoor.report import contact_sheet, encoder_variants, publish_tables, save_figure
from benchmarks.study import ROOT

__all__ = ["run"]

FILE = ROOT.parent / "shared" / "data" / "chest_xray" / "pneumoniamnist_balanced.npz"
ROWS, TEST_ROWS, SAMPLES = 8000, 200, 20
STEPS, REFINE_STEPS = 500, 50
ROW, COLUMN = np.mgrid[:28, :28]
TUMOURS = np.stack([np.hypot(ROW - 14, COLUMN - centre) <= 3 for centre in (7, 20)])
MARKERS = np.stack([(abs(ROW - 14) <= 3) & (abs(COLUMN - centre) <= 3) for centre in (7, 20)])


def triples(images, rows, accuracy, seed):
    """The marker x lies on the tumour's side with probability `accuracy`, and there it cures 70% of cases."""
    rng = np.random.default_rng(seed)
    healthy, side = 0.8 * images[rng.integers(len(images), size=rows)] / 255, rng.integers(2, size=rows)
    z, is_on_target = healthy + 0.2 * TUMOURS[side], rng.random(rows) < accuracy
    y = np.where((is_on_target & (rng.random(rows) < 0.7))[:, None, None], healthy, z)
    x = MARKERS[np.where(is_on_target, side, 1 - side)]
    return [(np.round(255 * image) + rng.random(image.shape)) / 256 for image in (x, y, z)]


def bits_per_dimension(log_prob):
    return 8 - float(log_prob.mean()) / (28 * 28 * math.log(2))


def run():
    with np.load(FILE) as archive:
        train, test = np.concatenate([archive["train_images"], archive["val_images"]]), archive["test_images"]
    (x, y, z), start = triples(train, ROWS, 0.6, seed=0), time.process_time()
    vba = cnf.VariationalBackdoor(observational=None)
    vba.fit(x=x, y=y, z=z, steps=STEPS, refine_steps=0, simulate=False)
    print(vba, f"{time.process_time() - start:.0f} CPU s")

    do, outcome, confounder = triples(test, TEST_ROWS, 0.6, seed=1)
    terms, pictures = [], {"z": confounder[:10], "x": do[:10], "y": outcome[:10]}
    for name, variant in encoder_variants(vba, x, y, STEPS, REFINE_STEPS):
        bound = variant.bound(outcome, do, SAMPLES)
        columns = {"log p(z)": bound.log_prior, "log p(y given x, z)": bound.log_likelihood, "-log q": bound.entropy}
        columns |= {"ELBO": bound.elbo, f"Bound, K = {SAMPLES}": bound.log_prob, "ESS": bound.effective_samples}
        terms.append({"Encoder fitted to": name} | {label: float(column.mean()) for label, column in columns.items()})

    accuracies = {}
    for accuracy in (0, 0.3, 0.5, 0.7, 1):
        marker, result, _ = triples(test, TEST_ROWS, accuracy, seed=1)
        accuracies[f"Accuracy {accuracy}"] = f"{bits_per_dimension(variant.log_prob(result, marker, SAMPLES)):.3f}"
    publish_tables(xray_terms=terms, xray_bits=[accuracies])

    context = torch.tensor(np.concatenate([do[:10], outcome[:10]], 1)).flatten(1)
    pictures["z from the encoder"] = variant.encoder(context).sample().reshape(-1, 28, 28)
    save_figure(contact_sheet(pictures | {"y under do(x)": variant.sample(do[:10], seed=0)}), "xray")
