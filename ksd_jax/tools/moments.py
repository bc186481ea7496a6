"""The default kernel of the greedy tools: a Stein kernel, plus features that hold the moments in place.

The KSD alone charges each point k_pi(x, x), which is least where the score is small. So a greedy choice
crowds the mode of a light-tailed target and strays into heavy tails: in ten dimensions, standard
deviations come out worse than those of random draws. The features remove that bias.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ksd_jax.kernels import IMQ, Kernel, matmul
from ksd_jax.pytree import Module
from ksd_jax.tools import geometry
from ksd_jax.tools.problem import Problem

_ROWS = 2**14
_EACH, _RADIUS = 0.3, 3.0  # the weights of each moment, and of the mean squared radius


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


def match_moments(problem: Problem) -> Moments:
    """Estimate the moments with Stein control variates, which are exact for a Gaussian however biased the draws."""
    rows = geometry.subsample(len(problem.points), _ROWS)
    rows = np.union1d(rows, np.unique(problem.modes, return_index=True)[1])
    x, s, modes = problem.points[rows], problem.scores[rows], problem.modes[rows]
    members = geometry.typical_rows(x, s, modes)
    centres, kept = np.stack([x[rows].mean(axis=0) for rows in members]), np.concatenate(members)
    x, s, offsets = (np.ascontiguousarray(a[kept].T, np.float64) for a in (x, s, x - centres[modes]))
    values, controls = np.stack([offsets, offsets**2], axis=1), np.stack([s, x * s + 1], axis=1)  # (d, 2, N)
    means = controls.mean(axis=2, keepdims=True)
    controls -= means
    slopes = values @ controls.mT @ np.linalg.pinv(controls @ controls.mT, rtol=1e-10, hermitian=True)
    expected = values.mean(axis=2) - (slopes @ means)[..., 0]
    spread = np.sqrt(np.mean((values - expected[..., None]) ** 2, axis=2))
    arrays = centres, expected.T.ravel(), np.where(spread > 0, spread, 1).T.ravel()
    return Moments(*(jnp.asarray(array.astype(problem.points.dtype)) for array in arrays))
