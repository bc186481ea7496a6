"""Stein importance weights.

References: Liu and Lee (2017), Black-box importance sampling; Li, Dwivedi and Mackey (2024), Debiased
distribution compression.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ksd_jax import kernels, pairwise
from ksd_jax.draws import as_draws
from ksd_jax.driver import Driver, Interrupted, require_memory
from ksd_jax.inputs import check_positive
from ksd_jax.kernels import Kernel, KernelLike, matmul
from ksd_jax.pytree import PyTree
from ksd_jax.stein import Scored, SteinPairs, stein_aligned
from ksd_jax.target import LogDensity
from ksd_jax.tools import geometry, simplex
from ksd_jax.tools.problem import Problem, pose

_RANK = 256
_STORED_ROWS = 4096  # a matrix up to this size, 128 MiB, is kept and not recomputed
_TILE_FLOATS = 2**19
_MAX_STEPS = 150
_ROUNDING = 1e-11  # a ridge, relative to the diagonal, that keeps float64 matrices definite
_DEFAULT_RIDGE = 1e-2


class _Matrix(NamedTuple):
    """The Stein matrix with a ridge: stored, or recomputed in tiles, or replaced by its model."""

    model: simplex.Model
    ridge: Array
    stored: Array | None = None
    source: tuple[SteinPairs, Scored] | None = None

    def multiply(self, weights: Array) -> Array:
        if self.stored is not None:
            return matmul(self.stored, weights) + self.ridge * weights
        if self.source is not None:
            pairs, scored = self.source
            return pairwise.matvec(pairs, scored, scored, weights) + self.ridge * weights
        return self.model.multiply(weights)


def _columns(pairs: SteinPairs, x: Scored, y: Scored) -> Array:
    """The whole matrix of x against y, for a y of bounded length."""
    count, dim = y[0].shape

    def compute(exact: bool) -> Array:
        rows = _TILE_FLOATS // (count * max(pairs.floats_per_pair(dim), dim * exact))
        return pairwise.map_rows(lambda tile: pairs.gram(tile, y, exact), x, max(1, rows))

    return pairwise.guarded(pairs, x, compute)


@partial(jax.jit, static_argnames="exact")
def _start(
    kernel: Kernel, scored: Scored, landmarks: Array, members: Array, shares: Array, exact: bool
) -> tuple[_Matrix, simplex.State]:
    pairs, transposed = SteinPairs(kernel), (scored[0].T, scored[1].T)
    diagonal = stein_aligned(kernel, transposed, transposed)
    stored = _columns(pairs, scored, scored) if exact and len(diagonal) <= _STORED_ROWS else None
    chosen = scored[0][landmarks], scored[1][landmarks]
    columns = _columns(pairs, scored, chosen) if stored is None else stored[landmarks].T
    root = jnp.linalg.cholesky(columns[landmarks] + jnp.diag(100 * _ROUNDING * diagonal[landmarks]))
    factor = lax.linalg.triangular_solve(root, columns, lower=True, transpose_a=True)  # the Nystrom factor

    ridge = (_ROUNDING if exact else _DEFAULT_RIDGE) * diagonal
    remainder = jnp.maximum(diagonal - jnp.sum(factor**2, axis=1), 0) + ridge
    if not exact:  # the Stein features of each coordinate's mean and variance, which a low rank may miss
        features = jnp.hstack([scored[1], scored[0] * scored[1] + 1])
        sizes = jnp.mean(jnp.abs(features[landmarks]), axis=0)
        factor = jnp.hstack([factor, features / jnp.where(sizes > 0, sizes, 1)])
    precision = members / diagonal[:, None]
    stiffness = jnp.sqrt(members.sum(axis=0) / precision.sum(axis=0))  # of the size of a mode's diagonal
    model = simplex.Model(factor, remainder, members * stiffness, shares * stiffness)
    matrix = _Matrix(model, ridge, stored, (pairs, scored) if exact and stored is None else None)
    weights = members / (diagonal[:, None] + stiffness**2)
    return matrix, simplex.init(matrix.multiply, matmul(weights, shares / weights.sum(axis=0)))


@jax.jit
def _step(matrix: _Matrix, state: simplex.State) -> simplex.State:
    return simplex.step(matrix.model, matrix.multiply, state)


def _default_kernel(problem: Problem) -> Kernel:
    """For whitened draws. The linear part pins a single mode's covariance; across modes it would be noise."""
    dim = problem.points.shape[1]
    return kernels.IMQ((2.0 * dim) ** 0.5) + (len(problem.shares) == 1) / dim * kernels.Linear()


def _landmarks(problem: Problem) -> np.ndarray:
    """Rows at random, burn-in last."""
    order = np.random.default_rng(0).permutation(len(problem.points))[: 16 * _RANK]
    atypical = ~geometry.is_typical(problem.points[order], problem.scores[order])
    return order[np.argsort(atypical, kind="stable")[:_RANK]]


def reweight(
    log_density: LogDensity | PyTree,
    samples: PyTree,
    *,
    kernel: KernelLike | None = None,
    tolerance: float | None = None,
    chains: bool | None = None,
    progress: bool = True,
) -> Array:
    """Weights on the simplex that minimise the draws' KSD, and so correct their bias and cut their noise.

        w = argmin  sum_ij w_i w_j k_pi(x_i, x_j)   over w >= 0 with sum w = 1

    Memory is linear in N. So is the time with the default kernel; a given kernel takes O(N^2 d) for
    each of up to a few hundred products. The solve runs in float64 whatever the draws' dtype.

    Args:
        log_density: Maps one point to a scalar, up to a constant. Or the precomputed scores, in the
            structure and shapes of `samples`. The density must vanish at the edge of its support.
        samples: An array or pytree with a leading axis of length N, or with the axes (chain, draw).
        kernel: Used exactly as given. The default is a low-rank Stein kernel on the whitened draws, with
            a small ridge that spreads the weights. It gives each separated mode its share of the draws.
        tolerance: The relative error allowed in the squared KSD. The default is 1e-7 for a given kernel
            on up to 4,096 draws, and 1e-2 otherwise.
        chains: Whether the arrays start with the axes (chain, draw). By default the shapes and the
            log-density decide, and an ambiguous case is an error.
        progress: Whether a long run shows a bar.

    Returns:
        Weights of shape (N,) or (chains, draws), which sum to one.

    >>> draws = jnp.linspace(-4.0, 8.0, 300)
    >>> weights = reweight(lambda x: -x**2 / 2, draws)
    >>> round(float(weights @ draws**2), 1)
    1.0
    """
    draws = as_draws(log_density, samples, chains)
    (count, dim), exact = draws.points.shape, kernel is not None
    tolerance = (1e-7 if exact and count <= _STORED_ROWS else 1e-2) if tolerance is None else tolerance
    check_positive(tolerance, "tolerance")
    require_memory(5 * 8 * (_RANK + 2 * dim) * count, f"reweight on {count:,} draws", "Call `thin` first.")
    problem = pose(draws, adapt=not exact)
    members = (problem.modes[:, None] == np.arange(len(problem.shares))).astype(np.float64)

    def normalised(state: simplex.State) -> Array:
        weights = np.asarray(state.weights)
        weights = weights * (problem.shares / (weights @ members))[problem.modes]
        return jax.device_put(weights.astype(draws.points.dtype).reshape(draws.shape))

    with jax.enable_x64(True):
        scored = jax.device_put((problem.points.astype(np.float64), problem.scores.astype(np.float64)))
        bound = kernels.bind(_default_kernel(problem) if kernel is None else kernel, scored[0])
        matrix, state = _start(bound, scored, _landmarks(problem), members, problem.shares, exact)
        finished = lambda state: not float(state.gap) > tolerance or int(state.steps) == _MAX_STEPS
        try:
            state = Driver(None, progress=progress).run(
                "Stein weights", lambda s, _: _step(matrix, s), state, finished=finished, count=lambda s: int(s.steps)
            )
        except Interrupted as interruption:
            raise Interrupted(normalised(interruption.result)) from None
    if not 0 <= float(state.gap) <= max(tolerance, 1e-2):
        raise ValueError(
            f"reweight found no minimum in {int(state.steps)} steps (relative gap {float(state.gap):.2g}). The kernel "
            "must be positive semi-definite, and smooth where two points coincide."
        )
    return normalised(state)
