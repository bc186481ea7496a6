"""Stein thinning.

References: Riabiz et al. (2022), Optimal thinning of MCMC output; Benard, Staber and Da Veiga (2023),
Kernel Stein discrepancy thinning: a theoretical perspective of pathologies and a practical fix.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ksd_jax import kernels, pairwise
from ksd_jax.core.compiling import jit
from ksd_jax.core.inputs import as_count, as_flag
from ksd_jax.core.precision import widening
from ksd_jax.core.process import single_blas_thread
from ksd_jax.core.pytree import PyTree
from ksd_jax.discrepancy.problem import Problem, pose, read
from ksd_jax.discrepancy.stein import explain_non_finite, stein_aligned
from ksd_jax.kernels import Kernel, KernelLike
from ksd_jax.runs.driver import Driver
from ksd_jax.target.density import LogDensity, Target
from ksd_jax.target.selection import apportion
from ksd_jax.tools import dispersion
from ksd_jax.tools.moments import Moments, Sample, debias, greedy_kernel, match_moments

_LANE = 256  # `_argmin` searches in blocks of this length, so the candidates are padded to a multiple of it.
_LAPLACIAN_ROWS = 256
_BANDS = 12  # Within each mode, the draws are stratified into this many quantile bands of the score's norm.
# The default rule picks from a random subsample of the draws. These give its least size, and its size per pick.
_FEWEST_CANDIDATES, _CANDIDATES_PER_PICK = 2**13, 128
_MOST_PICKS = 10**6


class _Pool(NamedTuple):
    """The candidate draws. They are stored with one row per coordinate, so that a step reads memory sequentially."""

    points: Array  # (d, N)
    scores: Array
    strata: Array
    moments: Moments | None  # None if the user gave a kernel. The strata are then ignored too.
    drift: Array | None = None  # The entropic regularisation, which is added to the cost at every step.


class _Selection(NamedTuple):
    cost: Array  # For each candidate, how much picking it would add to the objective.
    indices: Array
    picked: Array


def _fill(rows: Array) -> Array:
    """Pad the rows to a multiple of `_LANE`, by repeating the last one."""
    return jnp.concatenate([rows, jnp.broadcast_to(rows[-1], (-len(rows) % _LANE, *rows.shape[1:]))])


def _argmin(values: Array) -> Array:
    """A faster `jnp.argmin`: find the block with the least minimum, then search it. XLA vectorises only `min`."""
    lanes = values.reshape(-1, _LANE)
    lane = jnp.argmin(lanes.min(axis=1))
    return (lane * _LANE + jnp.argmin(lanes[lane])).astype(jnp.int32)


@jit
def _columns(rows: Array) -> Array:
    return _fill(rows).T


@jit
def _first_costs(kernel: Kernel, pool: _Pool) -> Array:
    cost = stein_aligned(kernel, (pool.points, pool.scores), (pool.points, pool.scores))
    return cost if pool.moments is None else cost + pool.moments.squares(pool.points, pool.strata // _BANDS)


@jit
def _select(kernel: Kernel, pool: _Pool, schedule: Array, selection: _Selection, stop: Array) -> _Selection:
    def step(selection: _Selection) -> _Selection:
        cost, indices, count = selection
        best = _argmin(cost if pool.moments is None else jnp.where(pool.strata == schedule[count], cost, jnp.inf))
        chosen = pool.points[:, best, None], pool.scores[:, best, None]
        cost += 2 * stein_aligned(kernel, (pool.points, pool.scores), chosen)
        if pool.moments is not None:
            features = pool.moments.features(chosen[0], pool.strata[best, None] // _BANDS)[:, 0]
            cost += 2 * pool.moments.products(pool.points, pool.strata // _BANDS, features)
        return _Selection(cost if pool.drift is None else cost + pool.drift, indices.at[count].set(best), count + 1)

    return lax.while_loop(lambda selection: selection.picked < stop, step, selection)


@jit
def _regularisers(target: Target, points: Array, axes: Array) -> tuple[Array, Array]:
    """The log-density, and the sum of its positive second derivatives along `axes`."""

    def convexity(block: Array) -> Array:
        def along(total: Array, axis: Array) -> tuple[Array, None]:
            change = jax.jvp(target.scores, (block,), (jnp.broadcast_to(axis, block.shape),))[1]
            return total + jnp.maximum(kernels.matmul(change, axis), 0), None

        return lax.scan(along, jnp.zeros(len(block), block.dtype), axes.T)[0]

    return _fill(target.evaluate(points)[0]), _fill(pairwise.map_rows(convexity, points, _LAPLACIAN_ROWS))


def _stratify(problem: Problem, sample: Sample, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The stratum of each draw, and the stratum from which each pick must come.

    A stratum is a mode together with a band of the score's norm. The greedy rule penalises draws with large scores.
    Without the bands, a narrow component of the target inside a wide one would get almost no picks.
    """
    norms, known = (np.einsum("ij,ij->i", scores, scores) for scores in (problem.scores, sample.scores))
    modes = apportion(problem.shares, size)
    strata, schedule = _BANDS * problem.modes.astype(np.int16), _BANDS * modes.astype(np.int16)
    for mode in range(len(problem.shares)):
        own, weights = known[sample.modes == mode], sample.weights[sample.modes == mode]
        edges = np.quantile(own, np.arange(1, _BANDS) / _BANDS, weights=weights, method="inverted_cdf")
        edges *= 1.001  # equal norms stay together, however they were rounded
        band = lambda values, edges=edges: np.sum(values > edges[:, None], axis=0, dtype=np.int16)
        strata += band(norms) * (problem.modes == mode)
        shares = np.bincount(band(own), weights) + np.finfo(np.float32).tiny
        schedule[modes == mode] += apportion(shares, int(np.sum(modes == mode)))
    return strata, schedule


@widening
@single_blas_thread
def thin(
    log_density: LogDensity | PyTree,
    samples: PyTree,
    size: int,
    *,
    kernel: KernelLike | None = None,
    regularize: bool = False,
    bounds: tuple[PyTree, PyTree] | None = None,
    chains: bool | None = None,
    progress: bool = True,
) -> Array | tuple[Array, Array]:
    """Pick `size` of the draws, each in turn the one that most lowers the KSD of those picked so far.

        next = argmin_i  k_pi(x_i, x_i) + 2 sum_{j picked} k_pi(x_i, x_j)

    This also discards burn-in and corrects bias. It takes O(N d size) time and O(N d) memory.

    Args:
        log_density: Maps one point to a scalar, up to a constant. Or the precomputed scores, in the
            structure and shapes of `samples`.
        samples: An array or pytree with a leading axis of length N, or with the axes (chain, draw).
        size: How many to pick, up to a million. A draw can be picked more than once.
        kernel: Used exactly as given, which is the published algorithm. The default whitens the draws and also matches
            their bias-corrected means and variances. It picks from each separated mode in proportion to its number of
            draws, because the score cannot detect those proportions. It considers only a random subsample of 128 draws
            for each pick, and at least 8,192.
        regularize: Adds the Laplacian and entropic terms of Benard et al. (2023), which keep points away from saddle
            points of the density. They need the log-density itself.
        bounds: `(lower, upper)`, as in `sample`. They are needed unless the density vanishes at the edge
            of its support. The kernel is then applied in the unconstrained coordinates.
        chains: Whether the arrays start with the axes (chain, draw). By default the shapes and the
            log-density decide, and an ambiguous case is an error.
        progress: Whether a long run shows a bar.

    Returns:
        Indices in the order picked, such that `array[indices]` thins any array of `samples`. With
        chains they are a pair of arrays, (chain, draw).

    Raises:
        ValueError: With the default kernel, if the draws are too wide or too narrow to represent the target.

    >>> draws = jnp.linspace(-4.0, 8.0, 1000)
    >>> picked = draws[thin(lambda x: -x**2 / 2, draws, 40)]
    >>> abs(round(float(picked.mean()), 1)), round(float(picked.std()), 1)
    (0.0, 1.0)
    """
    size, regularize = as_count(size, "size", maximum=_MOST_PICKS), as_flag(regularize, "regularize")
    draws, scores = read(log_density, samples, chains, bounds)
    dim, limit = draws.points.shape[1], max(_FEWEST_CANDIDATES, _CANDIDATES_PER_PICK * size)
    if kernel is None:
        draws, rows, problem = dispersion.candidates(draws, scores, limit)
    else:
        rows, problem = np.arange(len(scores)), pose(draws, scores, adapt=False)
    bound = kernels.bind(greedy_kernel(dim) if kernel is None else kernel, draws.points)
    kernels.check_definite(None if kernel is None else bound, draws.points)
    del scores  # Free this copy, which is large if there are a million draws.
    moments, strata, schedule = None, problem.modes, np.zeros(size, np.int8)
    if kernel is None:
        sample = debias(problem, size)
        moments, (strata, schedule) = match_moments(sample), _stratify(problem, sample, size)
    x, s = (_columns(array).block_until_ready() for array in (problem.points, problem.scores))
    pool = _Pool(x, s, jax.device_put(np.pad(strata, (0, -len(strata) % _LANE), "edge")), moments)
    cost = _first_costs(bound, pool)
    if regularize:
        if not isinstance(draws.target, Target):
            raise ValueError("regularize=True needs the log-density itself, not precomputed scores.")
        axes = np.eye(dim) if problem.frame is None else problem.frame.matrix
        values, convexity = map(np.asarray, _regularisers(draws.target, draws.points, axes.astype(cost.dtype)))
        drift = (values.max() - values) / size
        pool, cost = pool._replace(drift=jax.device_put(drift)), cost + (np.nan_to_num(convexity) + drift)
    del problem

    def advance(selection: _Selection, budget: int) -> _Selection:
        return _select(bound, pool, schedule, selection, np.int32(min(int(selection.picked) + budget, size)))

    def indices(selection: _Selection) -> Array | tuple[Array, Array]:
        flat = rows.take(np.asarray(selection.indices)[: int(selection.picked)], mode="clip").astype(np.int32)
        return jax.device_put(flat if len(draws.shape) == 1 else np.divmod(flat, np.int32(draws.shape[1])))

    start = _Selection(cost, *jax.device_put((np.zeros(size, np.int32), np.int32(0))))
    selection = Driver(None, progress=progress).run(
        "Stein thinning", advance, start, count=lambda s: int(s.picked), total=size, unit="draw", salvage=indices
    )
    if not np.isfinite(np.asarray(selection.cost)).all():
        raise explain_non_finite(draws.target, draws.points, draws.name)
    if kernel is None and not regularize:
        picked = np.asarray(selection.indices)
        dispersion.check_spread(draws, np.asarray(x).T[picked], np.asarray(s).T[picked], np.full(size, 1 / size))
    return indices(selection)
