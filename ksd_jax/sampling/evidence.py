"""What a block of draws proves: whether the chains have mixed, and the target's moments with their errors.

Draws have shape (times, chains, ...). The chains are independent, so every standard error is the
spread of the chains' own averages, and no autocorrelation has to be estimated.
"""

from typing import NamedTuple

import numpy as np

from ksd_jax.sampling.density import Density
from ksd_jax.sampling.frames import Frame, transform
from ksd_jax.sampling.hmc import Chains

LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])


def _standard_errors(series: np.ndarray) -> np.ndarray:
    return series.mean(axis=0).std(axis=0, ddof=1) / series.shape[1] ** 0.5


def _subsample(rows: np.ndarray) -> np.ndarray:
    return rows[:: len(rows) // 2048 | 1]


def tamed(rows: np.ndarray) -> np.ndarray:
    """Columns centred, scaled and softly limited to (-3, 3), so that they have moments whatever the tails."""
    low, middle, high = np.quantile(_subsample(rows), [0.16, 0.5, 0.84], axis=0)
    standard = (rows - middle) / np.maximum((high - low) / 2, 1e-300)
    return standard / np.hypot(1, standard / 3)


class Mixing(NamedTuple):
    """For each coordinate, then the log-density, then the choice of mode."""

    draws_per_chain: np.ndarray  # effective
    drift: np.ndarray  # between the block's two halves, in standard errors

    @property
    def is_stationary(self) -> bool:
        return bool(self.drift.max() < np.sqrt(2 * np.log(2 * len(self.drift))) + 1.5)


def mixing(draws: Chains) -> Mixing:
    times, chains = draws.values.shape
    location = tamed(np.dstack([draws.points, draws.values]).reshape(times * chains, -1))
    visits = draws.modes.reshape(-1, 1) == np.arange(draws.modes.max() + 1)
    visits = visits[:, visits.mean(axis=0) >= 1 / chains]  # a rarer mode would not get a particle

    def measure(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        series = features.reshape(times, chains, -1)
        change = (series[times // 2 :].mean(axis=0) - series[: times // 2].mean(axis=0))[None]
        effective = (features.var(axis=0) + 1e-300) / (chains * _standard_errors(series) ** 2 + 1e-300 / times)
        return effective, np.abs(change[0].mean(axis=0)) / (_standard_errors(change) + 1e-300)

    first, second, modes = measure(location), measure(location**2), measure(visits * 1.0)
    return Mixing(
        np.append(np.minimum(first[0], second[0]), modes[0].min()),
        np.append(np.maximum(first[1], second[1]), modes[1].max()),
    )


def score_is_faithful(density: Density, points: np.ndarray, values: np.ndarray) -> bool:
    """Whether the score integrates to the change in log-density between draws. A step in the density fails."""
    nodes, weights = np.polynomial.legendre.leggauss(6)
    gaps = np.diff(points[:129], axis=0)
    scores = density(points[:128] + (1 + nodes[:, None, None]) / 2 * gaps)[1]
    mismatch = np.diff(values[:129]) - weights / 2 @ np.sum(scores * gaps, axis=-1)
    return bool(np.minimum(np.abs(mismatch), 1).mean() < 0.01)


def stein_controls(draws: Chains, frame: Frame) -> np.ndarray:
    """Two functions for each coordinate, (2, times, chains, d), of mean zero under a smooth target.

    Under a Gaussian target they are the coordinate and its square, so they cancel all the noise.
    """
    pull = transform(frame.scale, frame.whiten_scores(draws.scores)) / frame.sds
    return np.stack([pull, pull * (draws.points - frame.mean) / frame.sds + 1])


def identity_violation(controls: np.ndarray) -> np.ndarray:
    """For each coordinate, by how many standard errors a control's mean is materially off zero."""
    return np.max([(np.abs(c.mean(axis=(0, 1))) - 0.03) / (_standard_errors(c) + 1e-300) for c in controls], axis=0)


class Moments(NamedTuple):
    """Estimates of E y and E y^2 for y = (x - centre) / scale, each (2, d)."""

    centre: np.ndarray
    scale: np.ndarray
    means: np.ndarray
    sds: np.ndarray  # of one draw
    errors: np.ndarray  # standard errors of the means, in units of `sds`

    def features(self, points: np.ndarray) -> np.ndarray:
        """The two powers of each coordinate, standardised to mean zero under the target: (N, 2 d)."""
        y = (points - self.centre) / self.scale
        return np.hstack((np.stack([y, y**2]) - self.means[:, None]) / self.sds[:, None])


def moments(points: np.ndarray, controls: np.ndarray | None) -> Moments:
    """Average over (times, chains, d) points, after regressing each coordinate on its own controls."""
    mean = lambda array: array.mean(axis=(-3, -2), keepdims=True)
    centre, scale = points.mean(axis=(0, 1)), points.std(axis=(0, 1)) + 1e-300
    y = (points - centre) / scale
    powers = np.stack([y, y**2])
    sds = powers.std(axis=(1, 2)) + 1e-300
    if controls is not None:
        first, second = controls
        second = second - first * mean((first - mean(first)) * second) / (first.var(axis=(0, 1)) + 1e-300)
        for control in (first, second):  # now uncorrelated, so one at a time is the joint regression
            powers -= control * mean(powers * (control - mean(control))) / (control.var(axis=(0, 1)) + 1e-300)
    errors = np.stack([_standard_errors(power) for power in powers]) / sds
    return Moments(centre, scale, powers.mean(axis=(1, 2)), sds, errors)


def quantile_features(rows: np.ndarray, reference: np.ndarray, levels: np.ndarray = LEVELS) -> np.ndarray:
    """Whether each entry is below each quantile of its reference column, standardised: (N, levels x columns)."""
    cuts = np.quantile(_subsample(reference), levels, axis=0)[:, None]
    shares = (reference < cuts).mean(axis=1, keepdims=True, dtype=np.float32)
    return np.hstack(((rows < cuts) - shares) / np.sqrt(levels * (1 - levels), dtype=np.float32)[:, None, None])
