"""The default kernel of `thin` and `stein_points`: a Stein kernel, plus features that match the target's moments.

In the KSD, each point contributes the term k_pi(x, x), which is smallest where the score is small. A greedy choice
therefore puts too many points near the mode of a light-tailed target, and too many in heavy tails. In ten dimensions,
the standard deviations come out worse than those of random draws. The features remove that bias.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import optimize
from scipy.linalg import blas

from ksd_jax.core.pytree import Module
from ksd_jax.discrepancy.problem import Problem
from ksd_jax.kernels import IMQ, Kernel, matmul
from ksd_jax.kernels.factored import coordinate_sums
from ksd_jax.target import geometry
from ksd_jax.target.controls import coefficients, linear_controls

_ROWS, _ROWS_PER_PICK = 2**13, 16  # The size of the subsample that estimates the moments: its minimum, and per pick.
_UNROLL = 64  # As in `stein_aligned`, so that XLA fuses both sums into one pass over the points.
_SHRINKAGE = 3e-3  # A ridge penalty that keeps the exponential tilt finite when the draws miss part of the target.
_LEAST_SPREAD = 1e-4  # A feature that varies less, relative to its size, is taken as constant and is not scaled up.
_EACH, _RADIUS = 0.3, 3.0  # The weights in the kernel of each moment, and of the mean squared radius.


def greedy_kernel(dim: int) -> Kernel:
    """The base kernel in whitened coordinates: `IMQ` at half the typical distance between draws."""
    return IMQ((dim / 2) ** 0.5)


class Moments(Module):
    """The target's first and second moments about the centre of each mode."""

    centres: Array  # (modes, d)
    expected: Array  # (2 d,)
    spread: Array

    def features(self, points: Array, modes: Array) -> Array:
        """2 d + 1 features of each column of `points`, whose mean is zero under the target."""
        dim, offsets = len(points), points - (self.centres.T if len(self.centres) == 1 else self.centres.T[:, modes])
        errors = (jnp.vstack([offsets, offsets**2]) - self.expected[:, None]) / self.spread[:, None]
        radius = matmul(jnp.full(dim, (_RADIUS / dim) ** 0.5, errors.dtype), errors[dim:])
        return jnp.vstack([_EACH**0.5 * errors, radius])

    def _sums(self, summands: Callable[..., list[Array]], points: Array, modes: Array, *tables: Array) -> list[Array]:
        """Sum `summands(offset, *pairs)` over the coordinates, without storing the features.

        `offset` is a coordinate's distance from its centre. Each table of 2 d numbers gives it a pair: one number for
        the offset and one for its square.
        """

        def of_coordinate(row: Array, centres: Array, *pairs: Array) -> list[Array]:
            return summands(row - (centres[0] if len(centres) == 1 else centres[modes]), *pairs)

        # Without the barrier, XLA stores the offsets before a loop, and reading them is slower than computing them.
        constants = lax.optimization_barrier((self.centres.T, *(table.reshape(2, -1).T for table in tables)))
        return coordinate_sums(of_coordinate, points, *constants, unroll=_UNROLL)

    def squares(self, points: Array, modes: Array) -> Array:
        """The squared norm of each column's features."""

        def summands(offset: Array, expected: Array, scales: Array) -> list[Array]:
            first, second = (offset - expected[0]) * scales[0], (offset**2 - expected[1]) * scales[1]
            return [first**2 + second**2, second]

        each, radius = self._sums(summands, points, modes, self.expected, 1 / self.spread)
        return _EACH * each + _RADIUS / len(points) * radius**2

    def products(self, points: Array, modes: Array, other: Array) -> Array:
        """The inner product of each column's features with the vector `other`, which is a quadratic in the offsets."""
        radius = (_RADIUS / len(points)) ** 0.5 * other[-1]
        slopes = (_EACH**0.5 * other[:-1]).at[len(points) :].add(radius) / self.spread
        quadratic = lambda offset, slopes: [offset * (slopes[0] + slopes[1] * offset)]
        return self._sums(quadratic, points, modes, slopes)[0] - jnp.sum(slopes * self.expected)


class Sample(NamedTuple):
    """A subsample of the draws without burn-in, with weights that correct its bias."""

    points: np.ndarray
    scores: np.ndarray
    modes: np.ndarray
    weights: np.ndarray


def debias(problem: Problem, size: int) -> Sample:
    """Take a subsample that is large enough for `size` picks, and weight it to correct its bias.

    The weights are an exponential tilt, chosen so that each coordinate satisfies the Stein identities
    E[s] = 0 and E[x s] = -1.
    """
    rows = geometry.subsample(len(problem.points), max(_ROWS, _ROWS_PER_PICK * size))
    if len(problem.shares) > 1:
        rows = np.union1d(rows, np.unique(problem.modes, return_index=True)[1])
    some = [array.take(rows, axis=0) for array in (problem.points, problem.scores, problem.modes)]
    typical = np.concatenate(geometry.typical_rows(*some))
    x, s, modes = (array.take(typical, axis=0) for array in some)
    controls = np.hstack(linear_controls(x, s), dtype=np.float64)
    sizes = np.mean(np.abs(controls), axis=0)
    controls = np.divide(controls, np.where(sizes > 0, sizes, 1), out=controls).T  # in Fortran order, for BLAS

    def dual(tilt: np.ndarray) -> tuple[float, np.ndarray]:
        exponents = blas.dgemv(1, controls, tilt, trans=1)
        weights = np.exp(exponents - exponents.max())
        value = exponents.max() + np.log(weights.sum()) + _SHRINKAGE / 2 * np.sum(tilt**2)
        return value, blas.dgemv(1 / weights.sum(), controls, weights) + _SHRINKAGE * tilt

    tilt = optimize.minimize(dual, np.zeros(len(controls)), jac=True, method="L-BFGS-B", options={"gtol": 1e-3}).x
    exponents = blas.dgemv(1, controls, tilt, trans=1)
    weights = np.exp(np.maximum(exponents - exponents.max(), -100))  # The floor keeps every mode's total positive.
    return Sample(x, s, modes, weights * (problem.shares / np.bincount(modes, weights))[modes])


def match_moments(sample: Sample) -> Moments:
    """Estimate the moments with Stein control variates, which are exact for a Gaussian however biased the draws."""
    x, s, modes, weights = sample
    shares = weights * (modes == np.arange(modes.max() + 1)[:, None])
    centres, roots = shares @ x / shares.sum(axis=1, keepdims=True), np.sqrt(weights)

    def statistics(x: np.ndarray, s: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and covariance of one coordinate's offset, its square and its two control variates."""
        offsets = (x := x.astype(np.float64)) - centres[modes]
        rows = np.array([offsets, offsets**2, *linear_controls(x, s)])
        rows -= (means := rows @ weights)[:, None]
        rows *= roots
        return means, rows @ rows.T

    means, covariances = map(np.array, zip(*map(statistics, x.T, s.T, centres.T), strict=True))
    shifts = np.einsum("jfc,jc->jf", coefficients(covariances[:, :2, 2:], covariances[:, 2:, 2:]), means[:, 2:])
    expected, spread = means[:, :2] - shifts, np.sqrt(np.einsum("jff->jf", covariances[:, :2, :2]) + shifts**2)
    arrays = centres, expected.T.ravel(), np.where(spread > _LEAST_SPREAD * np.abs(expected), spread, 1).T.ravel()
    return Moments(*jax.device_put([array.astype(sample.points.dtype) for array in arrays]))
