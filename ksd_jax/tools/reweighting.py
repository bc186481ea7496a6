"""Stein importance weights.

References: Liu and Lee (2017), Black-box importance sampling; Li, Dwivedi and Mackey (2024), Debiased
distribution compression; Chen, Epperly, Tropp and Webber (2022), Randomly pivoted Cholesky.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ksd_jax import kernels, pairwise
from ksd_jax.core import precision
from ksd_jax.core.compiling import quick_jit
from ksd_jax.core.inputs import check_positive
from ksd_jax.core.precision import widening
from ksd_jax.core.process import single_blas_thread
from ksd_jax.core.pytree import Module, PyTree
from ksd_jax.discrepancy.problem import Problem, pose, read
from ksd_jax.discrepancy.stein import Scored, SteinPairs, explain_non_finite
from ksd_jax.kernels import Kernel, KernelLike
from ksd_jax.runs.driver import Driver
from ksd_jax.runs.memory import require_memory
from ksd_jax.target import geometry
from ksd_jax.target.controls import linear_controls
from ksd_jax.target.density import LogDensity
from ksd_jax.tools import dispersion, simplex

_RANK = 256  # The largest rank of the first low-rank approximation.
_STORED_ROWS = 4096  # A Stein matrix with up to this many rows, which take 128 MiB, is stored and not recomputed.
_MAX_STEPS = 150
_NEGLIGIBLE = 1e-9  # The absolute tolerance on the squared KSD, as a multiple of a typical k_pi(x, x).
_DEFAULT_RIDGE = 0.2
# The scale of the moment features. It is large enough for them to outweigh the ridge, even for badly biased draws.
_MOMENT_GAIN = 2.0
_INDEFINITE = "The kernel must be positive semi-definite, and smooth where two points coincide."


class _SteinMatrix(Module):
    """The Stein matrix, recomputed in tiles whenever it is needed."""

    pairs: SteinPairs
    scored: Scored

    def multiply(self, weights: Array) -> Array:
        return pairwise.matvec(self.pairs, self.scored, self.scored, weights)

    def rows(self, indices: Array) -> Array:
        return pairwise.matrix(self.pairs, self.scored, jax.tree.map(lambda array: array[indices], self.scored)).T


_diagonal = quick_jit(pairwise.diagonal)


@quick_jit
def _stored(pairs: SteinPairs, scored: Scored) -> tuple[simplex.Stored, Array]:
    entries = pairwise.matrix(pairs, scored, scored)
    return simplex.Stored(entries), jnp.diagonal(entries)


def _stein_matrix(kernel: KernelLike, problem: Problem, store: bool) -> tuple[simplex.Matrix, np.ndarray]:
    """The Stein matrix in float64, and its diagonal."""
    scored = jax.device_put((problem.points.astype(np.float64), problem.scores.astype(np.float64)))
    pairs = SteinPairs(kernels.bind(kernel, scored[0]))
    matrix, diagonal = _stored(pairs, scored) if store else (_SteinMatrix(pairs, scored), _diagonal(pairs, scored))
    return matrix, np.asarray(diagonal)


def _default_kernel(problem: Problem) -> Kernel:
    """The default kernel for whitened draws: `IMQ`, plus `Linear` if there is only one mode.

    The linear term matches the covariance of a single mode. With several modes it would only add noise.
    """
    dim = problem.points.shape[1]
    return kernels.IMQ((2.0 * dim) ** 0.5) + (len(problem.shares) == 1) / dim * kernels.Linear()


def _program(
    problem: Problem, matrix: simplex.Matrix, diagonal: np.ndarray, exact: bool
) -> tuple[simplex.QuadraticProgram, simplex.LowRank | simplex.Stored]:
    """The quadratic program, and a first approximation of its matrix.

    `exact` says that the user gave a kernel. Otherwise the approximation replaces the matrix in the program.
    """
    count, typical = len(diagonal), geometry.is_typical(problem.points, problem.scores)
    program = partial(simplex.QuadraticProgram, diagonal=diagonal, groups=problem.modes, masses=problem.shares)
    priority = np.where(typical, 1, 1e-12) / diagonal  # Avoid choosing burn-in draws as pivots.
    approximate = partial(simplex.approximate, matrix, diagonal, priority=priority)
    if isinstance(matrix, simplex.Stored):
        # Above half its size, a low-rank approximation costs more to factorise than the matrix does.
        return program(matrix, max_rank=count // 2), matrix if count <= _RANK else approximate(min(count // 3, _RANK))
    model = approximate(min(count, _RANK))
    if exact:
        return program(matrix, max_rank=2 * _RANK), model
    # Add the Stein features for each coordinate's mean and variance, which a low-rank approximation may miss.
    features = np.hstack(linear_controls(problem.points, problem.scores))
    # They are scaled by a low quantile, which is less inflated than the mean if the draws are overdispersed.
    sizes = np.quantile(np.abs(features[typical]), 0.25, axis=0)
    factor = jnp.vstack([model.factor, (_MOMENT_GAIN * features / np.where(sizes > 0, sizes, 1)).T.astype(np.float64)])
    # The diagonal that the low-rank factor leaves out is replaced by a constant ridge. The true diagonal would
    # favour draws with small scores, and that bias would not vanish as the number of draws grows.
    ridge = np.median(np.asarray(model.remainder)[typical]) + _DEFAULT_RIDGE * np.mean(diagonal[typical])
    model = simplex.LowRank(factor, jax.device_put(ridge + ~typical * diagonal))
    return program(model, max_rank=0), model


@widening
@single_blas_thread
def reweight(
    log_density: LogDensity | PyTree,
    samples: PyTree,
    *,
    kernel: KernelLike | None = None,
    tolerance: float | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    chains: bool | None = None,
    progress: bool = True,
) -> Array:
    """Weights on the simplex that minimise the draws' KSD, and so correct their bias and cut their noise.

        w = argmin  sum_ij w_i w_j k_pi(x_i, x_j)   over w >= 0 with sum w = 1

    Memory is linear in N, and so is the time with the default kernel. A given kernel needs up to a few hundred
    matrix-vector products, each of up to O(N^2 d) time. The solver runs in float64 whatever the draws' dtype.

    Args:
        log_density: Maps one point to a scalar, up to a constant. Or the precomputed scores, in the
            structure and shapes of `samples`.
        samples: An array or pytree with a leading axis of length N, or with the axes (chain, draw).
        kernel: Used exactly as given. The default is a low-rank Stein kernel on the whitened draws, with
            a small ridge that spreads the weights. It gives each separated mode its share of the draws.
        tolerance: The relative error allowed in the squared KSD. The default is 1e-7 for a given kernel
            on up to 4,096 draws, and 1e-2 otherwise.
        bounds: `(lower, upper)`, as in `sample`. They are needed unless the density vanishes at the edge
            of its support. The kernel is then applied in the unconstrained coordinates.
        chains: Whether the arrays start with the axes (chain, draw). By default the shapes and the
            log-density decide, and an ambiguous case is an error.
        progress: Whether a long run shows a bar.

    Returns:
        Weights of shape (N,) or (chains, draws), which sum to one.

    Raises:
        ValueError: With the default kernel, if the draws are too wide or too narrow to represent the target.

    >>> draws = np.linspace(-4.0, 8.0, 300)
    >>> weights = reweight(lambda x: -x**2 / 2, draws)
    >>> round(float(weights @ draws**2), 1)
    1.0
    """
    draws, scores = read(log_density, samples, chains, bounds)
    (count, dim), exact = draws.points.shape, kernel is not None
    store = exact and count <= _STORED_ROWS
    tolerance = (1e-7 if store else 1e-2) if tolerance is None else tolerance
    check_positive(tolerance, "tolerance")
    columns = 2 * _RANK if exact else _RANK + 2 * dim
    require_memory(3 * 8 * columns * count, f"reweight on {count:,} draws", "Call `thin` first.")
    if exact:
        rows, problem = np.arange(count), pose(draws, scores, adapt=False)
    else:
        _, rows, problem = dispersion.candidates(draws, scores, count)

    def finished(state: simplex.Solution) -> bool:
        return state.gap <= tolerance * state.value + _NEGLIGIBLE * program.scales.min()

    def advance(state: simplex.Solution, budget: int) -> simplex.Solution:
        if np.isnan(state.gap):
            raise ValueError(f"The Stein matrix has a negative eigenvalue. {_INDEFINITE}")
        if state.steps == _MAX_STEPS:
            raise ValueError(f"reweight found no minimum in {state.steps} steps. {_INDEFINITE} Try a larger tolerance.")
        return program.step(state)

    def weights(state: simplex.Solution) -> Array:
        every = np.bincount(rows, program.normalize(state.iterate.weights), count)
        return jax.device_put(every.astype(draws.points.dtype).reshape(draws.shape))

    with precision.float64():
        matrix, diagonal = _stein_matrix(_default_kernel(problem) if kernel is None else kernel, problem, store)
        if not np.isfinite(diagonal).all():
            raise explain_non_finite(draws.target, draws.points, draws.name)
        if diagonal.min() <= 0:
            raise ValueError(f"k_pi(x, x) is not positive at row {diagonal.argmin()}. {_INDEFINITE}")
        program, model = _program(problem, matrix, diagonal, exact)
        state = Driver(None, progress=progress).run(
            "Stein weights", advance, program.init(model), count=lambda s: s.steps, finished=finished, salvage=weights
        )
    if not exact:
        dispersion.check_spread(draws, problem.points, problem.scores, program.normalize(state.iterate.weights))
    return weights(state)
