"""The preparation that the tools for existing draws share: checking the scores, whitening, and finding modes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ksd_jax.core import budget
from ksd_jax.core.compiling import jit
from ksd_jax.core.pytree import PyTree, is_concrete
from ksd_jax.discrepancy.stein import explain_non_finite
from ksd_jax.target import geometry, support
from ksd_jax.target.density import LogDensity
from ksd_jax.target.draws import Draws, GivenScores, as_draws
from ksd_jax.target.whitening import Frame


@jit
def _scores(draws: Draws) -> Array:
    """The scores. Writing each block in place avoids several copies of the whole array."""
    count, dim = draws.points.shape
    if isinstance(draws.target, GivenScores) or (blocks := -(-count // budget.rows(dim))) == 1:
        return draws.target.scores(draws.points)
    size = -(-count // blocks)

    def write(block: Array, scores: Array) -> Array:  # JAX moves the last block back, so that it ends at the last row.
        rows = lax.dynamic_slice_in_dim(draws.points, block * size, size)
        return lax.dynamic_update_slice_in_dim(scores, draws.target.scores(rows), block * size, 0)

    return lax.fori_loop(0, blocks, write, jnp.zeros_like(draws.points))


def read(
    log_density: LogDensity | PyTree,
    samples: PyTree,
    chains: bool | None,
    bounds: tuple[PyTree, PyTree] | None = None,
    name: str = "samples",
) -> tuple[Draws, np.ndarray]:
    """Return the draws in unconstrained coordinates and their scores. Raise an error if a score is not finite."""
    draws = as_draws(log_density, samples, chains, name)
    if not is_concrete(draws):
        raise TypeError("This function runs on the host. Call it outside jit, vmap and grad.")
    draws = support.unconstrain(log_density, draws, bounds)
    if isinstance(draws.target, GivenScores) and bounds is None:
        return draws, np.asarray(draws.target.values)
    scores = np.asarray(_scores(draws))
    if not np.isfinite(scores).all():
        raise explain_non_finite(draws.target, draws.points, draws.name)
    support.check_boundary(draws)
    return draws, scores


class Problem(NamedTuple):
    """The draws and their scores, in the coordinates in which the kernel is applied.

    `modes` labels each draw with its mode, `shares` holds the fraction of the draws in each mode, and `frame` is the
    whitening map. If the user gave a kernel, the draws are not whitened and all belong to one mode.
    """

    points: np.ndarray
    scores: np.ndarray
    modes: np.ndarray
    shares: np.ndarray
    frame: Frame | None


def pose(draws: Draws, scores: np.ndarray, adapt: bool) -> Problem:
    """Build the `Problem`. With `adapt`, which the default kernels use, whiten the draws and find their modes."""
    points = np.asarray(draws.points)
    if not adapt:
        return Problem(points, scores, np.zeros(len(points), np.int8), np.ones(1), None)
    support.check_coverage(draws, scores)
    return whitened(geometry.estimate_shape(points, scores), points, scores)


def whitened(shape: geometry.TargetShape, points: np.ndarray, scores: np.ndarray) -> Problem:
    """Whiten the draws and label their modes, according to an estimated `shape`. Their dtype is kept."""
    return Problem(*shape.frame.apply(points, scores), shape.modes(points), shape.shares, shape.frame)
