"""Finding cycles along single inputs, from the periodogram of the residuals."""

import math

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from pyro_causalnf.learning.search.regression.basis import fit_features
from pyro_causalnf.learning.search.regression.features import FeatureSet
from pyro_causalnf.learning.search.regression.problem import Fit, Problem
from pyro_causalnf.mechanisms.scalar.terms import Waves

__all__ = ["find_waves", "fit_waves"]

_BINS, _PADDING = 4096, 4  # so the shortest cycle is a 2,000th of the range, and a peak's top is never far off
_LEAST_CYCLES = 3  # fewer across the range are a curve
_LEAST_VALUES = 24  # with fewer, an effect per value does as well
_STEPS_PER_GAP = 2  # values that fill half of a lattice count as evenly spaced
_MAX_WAVES = 8
_NEIGHBOURS = 12  # frequencies on each side, whose power shows that of the noise, trends and steps
_FALSE_ALARM = 1e-3


def find_waves(problem: Problem, line: Fit) -> list[tuple[int, float]]:
    """List the input and the angular frequency of each cycle, strongest first. Harmonics count as cycles."""
    indices = (problem.num_values >= _LEAST_VALUES).nonzero()[:, 0].tolist()
    found: list[tuple[int, float]] = []
    fit = line
    while indices and len(found) < _MAX_WAVES:
        scores = (problem.weight * (problem.target - fit.prediction)).numpy()
        peaks = {index: _peak(problem, index, scores, len(indices)) for index in indices}
        if not (indices := [index for index in indices if peaks[index][0]]):
            break
        best = max(indices, key=peaks.__getitem__)
        found.append((best, _refined(problem.inputs[best].numpy(), scores, *peaks[best][1:])))
        fit = fit_waves(problem, found)
    return found


def fit_waves(problem: Problem, waves: list[tuple[int, float]]) -> Fit:
    """Fit a line, and a cosine and a sine for each cycle."""
    index, frequencies = zip(*waves, strict=True)
    directions = (
        torch.eye(len(problem.inputs))[list(index)].to(problem.inputs) * problem.inputs.new_tensor(frequencies)[:, None]
    )
    phases = problem.inputs.new_tensor([0, -math.pi / 2]).repeat(len(waves))
    zeros = torch.zeros_like(phases)
    return fit_features(problem, FeatureSet(Waves(zeros, zeros, directions.repeat_interleave(2, 0), phases), 2))


def _peak(problem: Problem, index: int, scores: np.ndarray, num_inputs: int) -> tuple[float, float, float]:
    """Return the power of the highest peak that stands out, or 0, then its frequency and the spacing of those tried."""
    column, sample = problem.inputs[index].numpy(), problem.sorted_inputs[index].numpy()
    low, high = sample[len(sample) // 200], sample[-1 - len(sample) // 200]
    if not high > low:
        return 0, 0, 0
    is_inside = (column >= low) & (column <= high)
    bins = ((column[is_inside] - low) * ((_BINS - 1) / (high - low)) + 0.5).astype(int)
    sums = np.bincount(bins, scores[is_inside], _BINS)
    # Past half the number of distinct values, a cycle cannot be told from a longer one.
    count = min(np.count_nonzero(sums) if problem.num_values[index] < len(sample) / 2 else len(bins) // 4, _BINS) // 2
    if problem.num_values[index] >= len(sample) / 2:
        # Evenly spaced values, such as a row per day, show every cycle longer than two of their steps.
        gaps = np.diff(np.unique(column[is_inside]))
        if gaps.mean() < _STEPS_PER_GAP * gaps.min():
            count = max(count, min(round(gaps.sum() / gaps.min()), _BINS) // 2)
    power = np.abs(np.fft.rfft(sums, _PADDING * _BINS)[: _PADDING * (count + 1)]) ** 2
    spacing = 2 * math.pi * (_BINS - 1) / (_PADDING * _BINS * (high - low))
    # Under no cycle each power is exponential, with this mean or that of its neighbours.
    least, bar = scores @ scores, math.log(_PADDING * max(count, 1) * num_inputs / _FALSE_ALARM)
    rises = np.diff(power) > 0
    tops = np.flatnonzero(rises[:-1] & ~rises[1:] & (power[1:-1] > bar * least)) + 1
    for at in sorted(tops[tops >= _PADDING * _LEAST_CYCLES], key=lambda at: -power[at])[:_MAX_WAVES]:
        reach = min(_PADDING * _NEIGHBOURS, at - _PADDING // 2)
        if power[at] > bar * np.median(power[at - reach : at + reach + 1]) / math.log(2):
            return power[at], at * spacing, spacing
    return 0, 0, 0


def _refined(column: np.ndarray, scores: np.ndarray, frequency: float, spacing: float) -> float:
    """Climb to the top of a peak."""

    def loss(trial: float) -> float:
        return -(float(scores @ np.cos(trial * column)) ** 2) - float(scores @ np.sin(trial * column)) ** 2

    bounds = (frequency - spacing, frequency + spacing)
    return float(minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": spacing / 200}).x)
