"""Draws that are much wider or narrower than the target, for the default rules of `thin` and `reweight`.

Under the target, the mean of (m - x) . score is d for any point m. That mean over d is called the variance ratio here,
because for a Gaussian target it is the variance of the draws over that of the target.
"""

from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from ksd_jax.discrepancy.problem import Problem, pose
from ksd_jax.target import geometry
from ksd_jax.target.density import Target, evaluate
from ksd_jax.target.draws import Draws

_WIDE = 1.5  # Above this variance ratio, a greedy choice from the draws can overstate a heavy tail.
_WIDE_IF_LIGHT = 10.0  # Above this, it can overstate a light tail too.
_FAR_TOO_WIDE = 6.0  # Above this, the draws are nearly uniform across the bulk of the target.
_DEEPEST_BULK = 10.0  # For each dimension, how far the median log-density can lie below the highest. A funnel has 5.
_FEWEST_PER_DIMENSION = 2  # The effective draws that a resample needs to fix each mean and variance.
_FEWEST_TYPICAL = 0.6  # If a smaller share of a subsample is past burn-in, all the rows are used.
_TOLERATED = 1.25, 1.6  # The factors by which a result's ratio may differ from 1: on average, and in one coordinate.
_STANDARD_ERRORS = 5.0
_FEWEST_CHECKED = 16  # A standard error from fewer points is not reliable.
_BISECTIONS = 10
_REMEDY = "Run the chain for longer, or call `sample`. With `kernel=`, the published rule runs without this check."


def _exceeds(values: np.ndarray, limit: float) -> bool:
    """Whether the mean is clearly above the limit. If huge values inflate its error, the lower quartile decides."""
    if len(values) < _FEWEST_CHECKED:
        return False
    lowest_mean = values.mean() - _STANDARD_ERRORS * values.std() / len(values) ** 0.5
    return bool(lowest_mean > limit or np.quantile(values, 0.25) > limit)


def _width(draws: Draws, scores: np.ndarray, rows: np.ndarray) -> tuple[bool, bool]:
    """Whether the draws at these rows, which exclude burn-in, are wide, and whether they are far too wide."""
    points, scores = (np.asarray(array).take(rows, axis=0).astype(np.float64) for array in (draws.points, scores))
    ratios = geometry.inward_scores(points, scores) / points.shape[1]
    # On a long slope to one side of the peak, large ratios of both signs cancel. They do so among modes too, but then
    # the log-densities are close to the highest.
    if isinstance(draws.target, Target) and np.median(np.abs(ratios)) > _FAR_TOO_WIDE:
        values = np.asarray(evaluate(draws.target, draws.points)[0])
        if values.max() - np.median(values[rows]) > _DEEPEST_BULK * points.shape[1]:
            return True, True
    # In a light tail the ratio keeps growing with the distance, and the default kernels can correct more.
    is_correctable = ratios.mean() < min(_WIDE_IF_LIGHT, np.quantile(ratios, 0.95) / 2)
    if is_correctable or not _exceeds(ratios, _WIDE):
        return False, False
    # In a heavy tail the score decays, and the ratio stays small however wide the draws are. So the tenth of them
    # nearest to their median is tested too. Under the target, its ratio would be below 1.
    distances = np.linalg.norm((points - np.median(points, axis=0)) / (points.std(axis=0) + 1e-300), axis=1)
    central = np.argsort(distances)[: len(points) // 10]
    return True, _exceeds(ratios, _FAR_TOO_WIDE) or _exceeds(ratios[central], _WIDE)


def _importance_weights(draws: Draws, may_be_uniform: bool) -> np.ndarray:
    """Weights proportional to a power of the density, which are exact if the draws' density is also a power of it.

    The power is the one that makes the variance ratio 1. Among several modes that ratio is noisy, so the power of
    uniform draws, 1, is kept unless it is clearly too large.
    """
    points, values, scores = (np.asarray(a, np.float64) for a in (draws.points, *evaluate(draws.target, draws.points)))
    ratios = lambda weights: np.einsum("ij,ij->i", weights @ points - points, scores) / points.shape[1]
    if may_be_uniform:
        each = ratios(weights := special.softmax(values))
        if weights @ each + _STANDARD_ERRORS * np.linalg.norm(weights * (each - weights @ each)) > 1:
            return weights
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        weights = special.softmax((power := (low + high) / 2) * values)
        low, high = (power, high) if weights @ ratios(weights) > 1 else (low, power)
    return special.softmax(high * values)


class Candidates(NamedTuple):
    """The draws to choose from, their rows among all the draws, and their whitened form. Rows can repeat."""

    draws: Draws
    rows: np.ndarray
    problem: Problem


def candidates(draws: Draws, scores: np.ndarray, limit: int) -> Candidates:
    """A random subsample of at most `limit` draws or, if the draws are wide, an importance resample of that size."""
    points, rows = np.asarray(draws.points), geometry.subsample(len(scores), limit)
    size, some = len(rows), rows[geometry.subsample(len(rows))]
    typical = some[geometry.is_typical(points.take(some, axis=0), scores.take(some, axis=0))]
    is_wide, is_far_too_wide = _width(draws, scores, typical)
    if len(typical) <= _FEWEST_TYPICAL * len(some):
        rows, is_wide = np.arange(len(points)), True
    has_density = isinstance(draws.target, Target)
    if is_far_too_wide and not has_density:
        raise ValueError(
            f"Most of {draws.name} lie far outside the bulk of the target, and scores alone cannot correct that. "
            "Pass the log-density itself."
        )
    # Unless the draws are uniform, the weights would spoil the shares of several modes, and could lose a low, wide one.
    if is_far_too_wide or (
        is_wide and has_density and not geometry.estimate_shape(points[typical], scores[typical]).cuts
    ):
        weights = _importance_weights(draws, is_far_too_wide)
        if (effective := 1 / np.sum(weights**2)) >= _FEWEST_PER_DIMENSION * (points.shape[1] + 3):
            rows = np.searchsorted(np.cumsum(weights), (np.arange(size) + 0.5) / size)  # systematic resampling
        elif is_far_too_wide:
            raise ValueError(
                f"Only about {effective:.0f} of the {len(points):,} {draws.name} lie in the bulk of the target, which "
                f"is too few to represent it. {_REMEDY}"
            )
    if not np.array_equal(rows, np.arange(len(points))):
        draws, scores = draws.replace(points=jax.device_put(points.take(rows, axis=0))), scores.take(rows, axis=0)
    return Candidates(draws, rows, pose(draws, scores, adapt=True))


def check_spread(draws: Draws, points: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> None:
    """Raise an error if the weighted points that were chosen from `draws` clearly have the wrong variance."""
    ratios = (weights @ points - points) * scores
    ratios = np.column_stack([ratios.mean(axis=1), ratios])
    means, limits = weights @ ratios, np.repeat(_TOLERATED, [1, points.shape[1]])
    margins = _STANDARD_ERRORS * np.sqrt(weights @ (ratios - means) ** 2 / len(points))
    # A coordinate that the draws or the density leave constant has no variance to match.
    varies = (np.ptp(points, axis=0) > 0) & (np.ptp(scores, axis=0) > 0)
    is_wrong = ((means - margins > limits) | (means + margins < 1 / limits)) & np.r_[varies.all(), varies]
    for j in np.flatnonzero(is_wrong)[: len(points) >= _FEWEST_CHECKED]:
        where = f" along {draws.layout.names[j - 1]}" if j else ""
        raise ValueError(
            f"{draws.name} are too {'wide' if means[j] > 1 else 'narrow'}{where} to represent the target. By the Stein "
            f"identity, the best choice from them has {means[j]:.2g} times its variance. {_REMEDY}"
        )
