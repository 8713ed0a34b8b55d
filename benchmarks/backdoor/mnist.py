"""The paper's MNIST experiment: z is a digit, x the next digit, and y shows both, rotated and side by side."""

import gzip
import time

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.neural_network import MLPClassifier
from torch.nn.functional import affine_grid, grid_sample

import pyro_causalnf as cnf
from benchmarks.backdoor.report import contact_sheet, encoder_variants, publish_tables, save_figure
from benchmarks.study import ROOT

__all__ = ["run"]

FOLDER = ROOT.parent / "shared" / "data" / "mnist"
ROWS, TRAINING_IMAGES, PER_CELL = 20_000, 8000, 5


def read(name, header):
    return torch.tensor(np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8, offset=header))


def pick(images, labels, digits):
    """Draw a random image of each digit."""
    counts = labels.bincount()
    places = (counts.cumsum(0) - counts)[digits] + (torch.rand(len(digits)) * counts[digits]).long()
    return images[labels.argsort()[places]]


def half(images):
    """Rotate within 30 degrees, squeeze to half the width, and binarise."""
    angle = torch.empty(len(images)).uniform_(-30, 30).deg2rad()
    turn = torch.stack([angle.cos(), -angle.sin(), 0 * angle, angle.sin(), angle.cos(), 0 * angle], 1).reshape(-1, 2, 3)
    grid = affine_grid(turn, [len(images), 1, 28, 14], align_corners=False)
    return grid_sample(images[:, None], grid, align_corners=False)[:, 0] > 0.5


def triples(pool, x_digits, z_digits):
    x, z = pick(*pool, x_digits), pick(*pool, z_digits)
    return x > 0.5, torch.cat([half(z), half(x)], -1), z > 0.5


def run():
    torch.manual_seed(0)
    images = read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28) / 255
    labels = read("t10k-labels-idx1-ubyte.gz", 8).long()
    train, test = zip(images.split(TRAINING_IMAGES), labels.split(TRAINING_IMAGES), strict=True)
    digits = torch.randint(10, (ROWS,))
    (x, y, z), start = triples(train, (digits + 1) % 10, digits), time.process_time()
    vba = cnf.VariationalBackdoor().fit(x=x, y=y, z=z, simulate=False, refine_steps=0)
    print(vba, f"{time.process_time() - start:.0f} CPU s")

    x_digits, z_digits = torch.cartesian_prod(torch.arange(10), torch.arange(10)).repeat_interleave(PER_CELL, 0).T
    (do, outcome, _), is_seen = triples(test, x_digits, z_digits), x_digits == (z_digits + 1) % 10
    grids = {"p(y given x)": vba.observational_log_prob(outcome, do)}
    for name, variant in encoder_variants(vba, x, y):
        grids[f"do(x), encoder fitted to {name}"] = variant.log_prob(outcome, do, num_samples=20)
    likelihoods = [
        {"Model": name, "Successive digits": float(grid[is_seen].mean()), "Others": float(grid[~is_seen].mean())}
        for name, grid in grids.items()
    ]

    reader = MLPClassifier(max_iter=15, random_state=0).fit(y[..., :14].flatten(1), digits)
    drawn = {"y, as observed": triples(test, x_digits, (x_digits - 1) % 10)[1]}
    drawn |= {"y given x": vba.observational_sample(do, seed=0), "y under do(x)": vba.sample(do, seed=0)}
    shares = []
    for name, pictures in drawn.items():
        left, right = (reader.predict(side.flatten(1)) for side in pictures.chunk(2, -1))
        tied, faithful = np.mean((left + 1) % 10 == x_digits.numpy()), np.mean(right == x_digits.numpy())
        shares.append({"Images": name, "Left digit precedes x's": tied, "Right digit is x's": faithful})
    publish_tables(mnist_samples=shares, mnist_grid=likelihoods)

    shown = slice(None, None, 10 * PER_CELL)
    save_figure(contact_sheet({"x": do[shown]} | {name: own[shown].float() for name, own in drawn.items()}), "mnist")
    figure, panels = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    seeing, *_, setting = grids.values()
    for axes, title, grid in zip(panels, ["log p(y | x)", "log p(y | do(x))"], [seeing, setting], strict=True):
        figure.colorbar(axes.imshow(grid.reshape(10, 10, -1).mean(-1)))
        axes.set(title=title, xlabel="Digit of z", ylabel="Digit of x", xticks=range(10), yticks=range(10))
    save_figure(figure, "mnist_grid")
