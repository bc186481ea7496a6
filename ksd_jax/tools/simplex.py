"""Minimise w' K w over w >= 0, with a fixed mass in each group, in memory linear in len(w).

The method is Mehrotra's interior point, which takes a few tens of steps however ill-conditioned K is. A
low-rank model of K solves each Newton system, either outright or as the preconditioner of conjugate
gradients. The masses enter as a quadratic penalty. For one group that is exact after normalising,
because w' K w is homogeneous.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ksd_jax.kernels import matmul

Operator = Callable[[Array], Array]

_CG_TOLERANCE, _CG_STEPS = 0.03, 60


class Model(NamedTuple):
    """K is about factor @ factor.T + diag(remainder). The penalty is |groups.T @ w - masses|^2."""

    factor: Array  # (N, rank)
    remainder: Array
    groups: Array  # (N, groups): scaled indicators
    masses: Array

    def multiply(self, weights: Array) -> Array:
        return matmul(self.factor, matmul(weights, self.factor)) + self.remainder * weights


class State(NamedTuple):
    weights: Array
    product: Array  # K @ weights
    slack: Array  # the multipliers of w >= 0
    gap: Array  # the duality gap and the dual residual, relative to w' K w
    steps: Array


def _gradient(model: Model, weights: Array, product: Array) -> Array:
    return product + matmul(model.groups, matmul(weights, model.groups) - model.masses)


def init(multiply: Operator, weights: Array) -> State:
    """Start on the central path, from positive weights with the right masses."""
    product = multiply(weights)
    slack = jnp.mean(jnp.abs(product * weights)) / weights
    return State(weights, product, slack, jnp.full((), jnp.inf, weights.dtype), jnp.int32(0))


def _inverse(factor: Array, diagonal: Array) -> Operator:
    """(factor @ factor.T + diag(diagonal))^-1 by the Woodbury identity."""
    root = lax.rsqrt(diagonal)
    scaled = factor * root[:, None]
    core = jax.scipy.linalg.cho_factor(jnp.eye(factor.shape[1], dtype=factor.dtype) + matmul(scaled.T, scaled))
    return lambda b: root * (root * b - matmul(scaled, jax.scipy.linalg.cho_solve(core, matmul(root * b, scaled))))


def _conjugate_gradients(multiply: Operator, rest: Operator, inverse: Operator, b: Array) -> tuple[Array, Array]:
    """Roughly solve (multiply + rest) x = b. Return multiply(x) too, which spares the caller a pair sum."""
    first = inverse(b)
    goal = _CG_TOLERANCE**2 * jnp.vdot(b, first)

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, product, residual, direction, size, count = carry
        change = multiply(direction)
        image = change + rest(direction)
        length = size / jnp.vdot(direction, image)
        residual -= length * image
        new = jnp.vdot(residual, preconditioned := inverse(residual))
        direction, x = preconditioned + new / size * direction, x + length * direction
        return x, product + length * change, residual, direction, new, count + 1

    start: tuple[Array, ...] = (jnp.zeros_like(b), jnp.zeros_like(b), b, first, jnp.vdot(b, first), jnp.int32(0))
    x, product, *_ = lax.while_loop(lambda carry: (carry[4] > goal) & (carry[5] < _CG_STEPS), step, start)
    return x, product


def step(model: Model, multiply: Operator, state: State) -> State:
    """One predictor-corrector step. `multiply` applies K."""
    weights, product, slack = state.weights, state.product, state.slack
    gradient, barrier = _gradient(model, weights, product), slack / weights
    inverse = _inverse(jnp.hstack([model.factor, model.groups]), barrier + model.remainder)

    def follow(move: Array, target: Array | float) -> tuple[Array, Array]:
        """The matching move of the slack, and the longest step that keeps both positive."""
        dual = target / weights - slack - barrier * move
        return dual, 1 / jnp.maximum(1, jnp.max(-jnp.minimum(move / weights, dual / slack)) / 0.995)

    move = inverse(-gradient)
    dual, length = follow(move, 0.0)
    duality = jnp.mean(weights * slack)
    predicted = jnp.mean((weights + length * move) * (slack + length * dual))
    target = duality * jnp.maximum((predicted / duality) ** 3, 0.01) - length * move * dual

    rest = lambda x: barrier * x + matmul(model.groups, matmul(x, model.groups))
    move, change = _conjugate_gradients(multiply, rest, inverse, target / weights - gradient)
    dual, length = follow(move, target)
    weights, product, slack = weights + length * move, product + length * change, slack + length * dual
    gap = jnp.vdot(weights, slack + jnp.abs(_gradient(model, weights, product) - slack))
    return State(weights, product, slack, gap / jnp.vdot(weights, product), state.steps + 1)
