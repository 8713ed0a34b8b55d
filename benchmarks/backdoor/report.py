"""What the backdoor studies share: encoder variants, pictures, and their page in the docs."""

import copy

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

from benchmarks.study import ROOT, markdown, write_sections
from pyro_causalnf.estimators.backdoor.training import Schedule

__all__ = ["contact_sheet", "encoder_variants", "mean_error", "publish_tables", "save_figure"]


def mean_error(estimate, truth):
    return float(np.abs(np.asarray(estimate) - truth).mean())


def encoder_variants(vba, x, y, steps=1500, refine_steps=100):
    """From a fit with `simulate=False, refine_steps=0`, yield four estimators that differ only in the encoder."""
    simulated, flat = copy.deepcopy(vba), torch.as_tensor(x, dtype=torch.float64).reshape(len(x), -1)
    torch.manual_seed(0)
    simulated.encoder = simulated.simulated_encoder("auto", flat, Schedule(steps))
    for name, variant in [("observed rows", vba), ("simulated rows", simulated)]:
        yield name, variant
        yield f"{name}, then phase two", variant.refine(x=x, y=y, steps=refine_steps)


def publish_tables(**tables):
    """Write lists of records into the docs page, each under its section's name."""
    sections = {name: markdown(pd.DataFrame(records)) for name, records in tables.items()}
    print(*sections.values(), sep="\n\n", flush=True)
    write_sections(ROOT / "docs" / "benchmarks" / "backdoor.md", sections)


def save_figure(figure, name):
    figure.savefig(ROOT / "docs" / "images" / f"backdoor_{name}.png", dpi=80, bbox_inches="tight")
    plt.close(figure)


def contact_sheet(rows, axes=None):
    """Draw a labelled row of images for each entry of a dict."""
    axes = axes or plt.figure(figsize=(8, 0.8 * len(rows))).add_subplot()
    strips = [np.pad(np.asarray(images), [(0, 0), (1, 1), (1, 1)], constant_values=1) for images in rows.values()]
    axes.imshow(np.vstack([np.hstack(strip) for strip in strips]), cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=(np.arange(len(rows)) + 0.5) * strips[0].shape[1], yticklabels=list(rows))
    return axes.figure
