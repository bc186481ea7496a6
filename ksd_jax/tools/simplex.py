"""Minimise w' K w over w >= 0, with a fixed mass in each group, in memory linear in len(w).

The method is Mehrotra's predictor-corrector interior point method, which takes a few tens of steps however
ill-conditioned K is. Each Newton system is solved by conjugate gradients. The preconditioner is a low-rank
approximation of K, called the model, whose rank doubles whenever they converge slowly. The constraints on the masses
are replaced by a quadratic penalty. For one group that is exact after normalising, because w' K w is homogeneous.

Each step is one compiled call, from which the host reads three numbers. They are NaN if a factorisation has failed.
Everything is in float64, which no device rounds, so the products need no `precision`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from ksd_jax.core import budget
from ksd_jax.core.compiling import quick_jit
from ksd_jax.core.pytree import Module

Operator = Callable[[Array], Array]

_PIVOT_BLOCK = 32
# The ridge added for stability, relative to the diagonal. With less, the Woodbury identity loses all its precision.
_JITTER = 1e-9
_CG_TOLERANCE, _CG_STEPS = 0.02, 100
# A step with more products than this doubles the rank. Those with a stored matrix are cheap, and a new rank compiles.
_CG_SLOW, _CG_SLOW_IF_STORED = 10, 30


def _cholesky(matrix: Array, diagonal: Array | float) -> Array:
    """The lower factor of matrix + diag(diagonal), from its upper triangle. That saves LAPACK a transposed copy."""
    return lax.linalg.cholesky((matrix + jnp.eye(len(matrix)) * diagonal).T, symmetrize_input=False)


def _gram(parts: list[Array], scale: Array) -> Array:
    """The upper triangle of A @ A.T for A = vstack(parts) * scale, which is formed one block of columns at a time."""
    rank, count = sum(map(len, parts)), len(scale)
    blocks = -(-count // budget.rows(rank, scale=0.5))
    width = -(-count // blocks)

    def add(index: Array, total: Array) -> Array:
        start = jnp.minimum(index * width, count - width)  # The last block overlaps the one before it.
        *pieces, scales = (lax.dynamic_slice_in_dim(array, start, width, -1) for array in (*parts, scale))
        block = jnp.vstack(pieces) * jnp.where(start + jnp.arange(width) < index * width, 0, scales)
        a, b = block[: rank // 2], block[rank // 2 :]
        return total + jnp.block([[a @ a.T, a @ b.T], [jnp.zeros((len(b), len(a))), b @ b.T]])

    return lax.fori_loop(0, blocks, add, jnp.zeros((rank, rank)))


class Matrix(Protocol):
    """A pytree that gives access to a positive semi-definite K."""

    def multiply(self, weights: Array) -> Array: ...

    def rows(self, indices: Array) -> Array: ...


class Stored(Module):
    """A matrix that is held in memory."""

    entries: Array

    def multiply(self, weights: Array) -> Array:
        return self.entries @ weights

    def rows(self, indices: Array) -> Array:
        return self.entries[indices]

    def inverse(self, rows: Array, diagonal: Array) -> Operator:
        """The inverse after adding rows.T @ rows + diag(diagonal)."""
        return partial(cho_solve, (_cholesky(self.entries + rows.T @ rows, diagonal), True))


class LowRank(Module):
    """The matrix factor.T @ factor + diag(remainder)."""

    factor: Array
    remainder: Array

    def multiply(self, weights: Array) -> Array:
        return self.factor @ weights @ self.factor + self.remainder * weights

    def inverse(self, rows: Array, diagonal: Array) -> Operator:
        """The inverse after adding rows.T @ rows + diag(diagonal), by the Woodbury identity."""
        parts, reciprocal = [self.factor, rows], 1 / (self.remainder + diagonal)
        root = _cholesky(_gram(parts, jnp.sqrt(reciprocal)), 1.0)

        def solve(b: Array) -> Array:
            inner = cho_solve((root, True), jnp.concatenate([part @ (reciprocal * b) for part in parts]))
            return reciprocal * (b - inner[: len(self.factor)] @ self.factor - inner[len(self.factor) :] @ rows)

        return solve


@partial(quick_jit, static_argnames="rank")
def _pivoted_cholesky(matrix: Matrix, diagonal: Array, priority: Array, rank: int) -> LowRank:
    block = min(_PIVOT_BLOCK, rank)

    def extend(index: Array, model: LowRank) -> LowRank:
        pivots = lax.top_k((priority * model.remainder).astype(jnp.float32), block)[1]  # float64 would be sorted
        residual = matrix.rows(pivots) - model.factor[:, pivots].T @ model.factor
        root = _cholesky(residual[:, pivots], _JITTER * diagonal[pivots])
        new = lax.linalg.triangular_solve(root, residual.T, lower=True, transpose_a=True).T
        remainder = jnp.maximum(model.remainder - jnp.sum(new**2, axis=0), 0)
        return LowRank(lax.dynamic_update_slice_in_dim(model.factor, new, index * block, 0), remainder)

    return lax.fori_loop(0, rank // block, extend, LowRank(jnp.zeros((rank // block * block, len(diagonal))), diagonal))


def approximate(matrix: Matrix, diagonal: np.ndarray, rank: int, priority: np.ndarray) -> LowRank:
    """A model of about this rank, by randomly pivoted Cholesky, one block of pivots at a time.

    Pivots are more likely to be drawn where `priority` times the remaining diagonal is large.
    """
    priority = priority / np.random.default_rng(0).exponential(size=len(priority))
    return _pivoted_cholesky(matrix, diagonal, priority, rank=rank)


def _conjugate_gradients(
    multiply: Operator, rest: Operator, inverse: Operator, residual: Array
) -> tuple[Array, Array, Array]:
    """Roughly solve (multiply + rest) x = residual. Return x, multiply(x) and the number of products."""

    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, size, direction, residual, x, product = state
        change = multiply(direction)
        image = change + rest(direction)
        length = size / (direction @ image)
        x, product, residual = x + length * direction, product + length * change, residual - length * image
        previous, size = size, residual @ (preconditioned := inverse(residual))
        return count + 1, size, preconditioned + size / previous * direction, residual, x, product

    size, zeros = residual @ (direction := inverse(residual)), jnp.zeros_like(residual)
    goal = _CG_TOLERANCE**2 * size
    is_unfinished = lambda state: (state[0] < _CG_STEPS) & (state[1] > goal) & (goal > 0)
    start: tuple[Array, ...] = jnp.array(0), size, direction, residual, zeros, zeros
    count, *_, x, product = lax.while_loop(is_unfinished, iterate, start)
    return x, product, count


class _Objective(NamedTuple):
    """w' K w + |indicators @ w - masses|^2, where each row of the indicators and each mass has its group's scale."""

    matrix: Matrix | LowRank
    diagonal: Array
    indicators: Array
    masses: Array


class _Iterate(NamedTuple):
    weights: Array
    product: Array  # K @ weights
    slack: Array  # the multipliers of w >= 0


@quick_jit
def _start(matrix: Matrix | LowRank, weights: Array, floor: Array) -> _Iterate:
    """The point of the central path with these weights."""
    product = matrix.multiply(weights)
    return _Iterate(weights, product, (jnp.abs(product) @ weights / len(weights) + floor) / weights)


@quick_jit
def _step(objective: _Objective, model: LowRank | Stored, iterate: _Iterate) -> tuple[_Iterate, Array]:
    """One predictor-corrector step. It also returns the value, the gap and the number of products."""
    (matrix, diagonal, indicators, masses), (weights, product, slack) = objective, iterate
    penalty = lambda weights, masses: (indicators @ weights - masses) @ indicators
    gradient, barrier = product + penalty(weights, masses), slack / weights
    inverse = model.inverse(indicators, barrier + _JITTER / (100 if isinstance(model, Stored) else 1) * diagonal)

    def follow(move: Array, target: Array | float) -> tuple[Array, Array]:
        """The change of the slack for this `move`, and a step length that keeps weights and slack positive."""
        dual = target / weights - slack - barrier * move
        return dual, 1 / jnp.maximum(1, -jnp.minimum(move / weights, dual / slack).min() / 0.995)

    move = inverse(-gradient)
    dual, length = follow(move, 0.0)
    duality, predicted = weights @ slack, (weights + length * move) @ (slack + length * dual)
    target = duality / len(weights) * jnp.maximum((predicted / duality) ** 3, 1e-3) - length * move * dual

    rest = lambda x: barrier * x + penalty(x, 0.0)
    move, change, count = _conjugate_gradients(matrix.multiply, rest, inverse, target / weights - gradient)
    dual, length = follow(move, target)
    weights, product, slack = weights + length * move, product + length * change, slack + length * dual
    gap = weights @ (slack + jnp.abs(product + penalty(weights, masses) - slack))
    return _Iterate(weights, product, slack), jnp.stack([weights @ product, gap, count])


class Solution(NamedTuple):
    iterate: _Iterate
    model: LowRank | Stored  # K itself, once factorising that is cheaper
    steps: int = 0
    value: float = 0.0  # w' K w
    gap: float = np.inf  # the duality gap and the dual residual: about how far w' K w can still fall
    products: float = 0  # how many the last step took


class QuadraticProgram:
    """The problem: K and its diagonal, the group of each weight, the mass of each group, and the largest rank."""

    def __init__(
        self, matrix: Matrix | LowRank, diagonal: np.ndarray, groups: np.ndarray, masses: np.ndarray, max_rank: int
    ) -> None:
        self.matrix, self.diagonal, self.groups, self.masses, self.max_rank = matrix, diagonal, groups, masses, max_rank
        self.scales = np.bincount(groups) / np.bincount(groups, 1 / diagonal)  # a typical diagonal of each group
        indicators = (groups == np.arange(len(masses))[:, None]) * np.sqrt(self.scales)[:, None]
        self.objective = _Objective(matrix, *jax.device_put((diagonal, indicators, masses * np.sqrt(self.scales))))

    def normalize(self, weights: Array | np.ndarray) -> np.ndarray:
        weights = np.asarray(weights)
        return weights * (self.masses / np.bincount(self.groups, weights))[self.groups]

    def init(self, model: LowRank | Stored) -> Solution:
        weights = self.normalize(1 / (self.diagonal + self.scales[self.groups]))
        return Solution(_start(self.matrix, weights, _JITTER * self.scales.min()), model)

    def _improve(self, state: Solution) -> LowRank | Stored:
        """Double the rank of a model that was slow, preferring as pivots the weights that are not driven to zero."""
        matrix, model = self.matrix, state.model
        slow = _CG_SLOW_IF_STORED if isinstance(matrix, Stored) else _CG_SLOW
        if isinstance(matrix, LowRank) or isinstance(model, Stored) or state.products <= slow:
            return model
        rank = 2 * len(model.factor)
        if rank > self.max_rank:
            return matrix if isinstance(matrix, Stored) else model
        weights, slack, remainder = jax.device_get((state.iterate.weights, state.iterate.slack, model.remainder))
        return approximate(matrix, self.diagonal, rank, 1 / (slack / weights + remainder))

    def step(self, state: Solution) -> Solution:
        model = self._improve(state)
        iterate, report = _step(self.objective, model, state.iterate, short_sums=True)
        return Solution(iterate, model, state.steps + 1, *jax.device_get(report).tolist())
