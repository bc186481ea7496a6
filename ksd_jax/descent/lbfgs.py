"""One step of L-BFGS on a non-negative loss, with a weak Wolfe line search.

`optax.lbfgs` is not used, for two reasons. It compiles the objective three times. And once the loss has reached the
precision of float32, it silently spends all its line search trials at every step. The line search here compiles the
objective once, and reports when it finds no decrease. It is the bisection of Lewis and Overton (2013), with the
approximate Wolfe test of Hager and Zhang (2005).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ksd_jax.core.pytree import select

_DECREASE, _CURVATURE, _MAX_TRIALS = 1e-4, 0.9, 24
# A predicted decrease below `_SMALL_DECREASE` may be hidden by rounding. It is then estimated from the slopes, unless
# that estimate differs from the computed loss by more than `_MOST_ROUNDING`. Both are in units of eps times the loss.
_SMALL_DECREASE, _MOST_ROUNDING = 1e5, 4e6  # In float32 these are 1% and 50% of the loss.
_PAIRS = 10  # The number of steps that the memory holds.


class Iterate(NamedTuple):
    """Points, with the loss and the gradient there."""

    points: Array
    loss: Array
    gradient: Array


class _LineSearch(NamedTuple):
    best: Iterate
    size: Array
    low: Array  # the largest step size that is known to lower the loss enough
    high: Array  # the smallest step size that is known not to
    trials: Array
    satisfied: Array


class Memory(NamedTuple):
    """The latest steps s and the changes y of the gradient over them, flattened and scaled so that s . y = 1."""

    pairs: Array  # a ring buffer of shape (_PAIRS, 2, N d)
    written: Array  # the number of pairs since the memory was last cleared
    scale: Array  # s . y / y . y for the latest pair, which is the initial estimate of the inverse Hessian
    unit: Array  # Gradients are divided by this, which keeps their squares within the range of float32.


def init(points: Array) -> Memory:
    """An empty memory, on the host if the points are."""
    xp = points.__array_namespace__()
    one = xp.ones((), points.dtype)
    return Memory(xp.zeros((_PAIRS, 2, points.size), points.dtype), xp.uint32(0), one, one)


def _dot(a: Array, b: Array) -> Array:
    return jnp.vdot(a, b, precision="highest")


def _inverse_hessian_times(vector: Array, memory: Memory) -> Array:
    """The two-loop recursion of Nocedal (1980)."""
    held = jnp.minimum(memory.written, _PAIRS)
    pair = lambda age: memory.pairs[lax.rem(memory.written - 1 - age, jnp.uint32(_PAIRS))]

    def backward(age: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (s, y), (vector, weights) = pair(age), carry
        weight = _dot(s, vector)
        return vector - weight * y, lax.dynamic_update_index_in_dim(weights, weight, age, 0)

    def forward(turn: Array, vector: Array) -> Array:
        s, y = pair(age := held - 1 - turn)
        return vector + (weights[age] - _dot(y, vector)) * s

    vector, weights = lax.fori_loop(jnp.uint32(0), held, backward, (vector, jnp.zeros(_PAIRS, vector.dtype)))
    return lax.fori_loop(jnp.uint32(0), held, forward, memory.scale * vector)


def _remember(memory: Memory, old: Iterate, new: Iterate, keep: Array) -> Memory:
    """Add the step from `old` to `new` if `keep` is set and its curvature is positive. Otherwise clear the memory."""
    s, y = jnp.ravel(new.points - old.points), jnp.ravel(new.gradient - old.gradient) / memory.unit
    curvature = _dot(s, y)
    keep &= curvature > 0
    pair = jnp.stack([s, y]) * lax.rsqrt(jnp.where(keep, curvature, 1))
    pairs = memory.pairs.at[lax.rem(memory.written, jnp.uint32(_PAIRS))].set(pair)
    return Memory(pairs, keep * (memory.written + 1), jnp.where(keep, curvature / _dot(y, y), 1), memory.unit)


def step(
    evaluate: Callable[[Array], Iterate], start: Iterate, memory: Memory, reach: Array, restart: Array
) -> tuple[Iterate, Memory, Array]:
    """Return the next iterate, the memory, and whether even steepest descent found no decrease.

    `reach` is the largest length of a first step. With `restart`, the step only evaluates the objective at
    `start.points` and clears the history. The caller then needs no evaluation of its own, which would compile the
    objective a second time.
    """
    is_first = memory.written == 0
    unit = jnp.where(restart | (start.loss == 0), 1, jnp.abs(start.loss) / reach)
    memory = memory._replace(unit=jnp.where(is_first, unit, memory.unit))
    ascent = _inverse_hessian_times(start.gradient.ravel() / memory.unit, memory)
    direction = jnp.where(restart, 0, -ascent).reshape(start.points.shape)
    slope = _dot(direction, start.gradient)
    # The first step size is the one at which the linearised loss reaches zero, which does not depend on the units.
    size = jnp.where(is_first, jnp.minimum(start.loss / -slope, reach / jnp.sqrt(_dot(direction, direction))), 1)
    resolution = jnp.finfo(start.loss.dtype).eps * jnp.abs(start.loss)

    def searching(search: _LineSearch) -> Array:
        measurable = (search.size - search.low) * -slope > resolution
        return ~search.satisfied & (search.trials < _MAX_TRIALS) & (restart | measurable)

    def probe(search: _LineSearch) -> _LineSearch:
        size = search.size
        trial = evaluate(start.points + size * direction)
        trial_slope = _dot(direction, trial.gradient)  # not finite if any part of the gradient is not
        suffices = lambda loss: (loss < search.best.loss) & (loss <= start.loss + _DECREASE * size * slope)
        # A small loss is a sum of large terms that cancel, so rounding can hide a small decrease. The trapezoidal rule
        # on the slopes at both ends still estimates it.
        by_slopes = start.loss + size * (slope + trial_slope) / 2
        hidden = (-size * slope < _SMALL_DECREASE * resolution) & (
            jnp.abs(trial.loss - by_slopes) < _MOST_ROUNDING * resolution
        )
        trial = trial._replace(loss=jnp.where(hidden & ~restart & ~suffices(trial.loss), by_slopes, trial.loss))
        lowered = restart | (jnp.isfinite(trial.loss + trial_slope) & suffices(trial.loss))
        flattened = restart | (trial_slope >= _CURVATURE * slope)
        low, high = jnp.where(lowered, size, search.low), jnp.where(lowered, search.high, size)
        parabola = jnp.nan_to_num(-slope * size / (2 * (trial.loss - start.loss - slope * size)))
        fraction = jnp.where(low > 0, 0.5, jnp.clip(parabola, 0.1, 0.5))
        size = jnp.where(jnp.isinf(high), 4 * size, low + fraction * (high - low))
        best = select(lowered, trial, search.best)
        return _LineSearch(best, size, low, high, search.trials + 1, lowered & flattened)

    zero = jnp.zeros_like(size)
    search = _LineSearch(start, jnp.where(restart, 1, size), zero, zero + jnp.inf, jnp.int32(0), jnp.bool_(False))
    search = lax.while_loop(searching, probe, search)
    # Only a step that met both Wolfe conditions is sure to have positive curvature.
    memory = _remember(memory, start, search.best, keep=search.satisfied & ~restart)
    return search.best, memory, is_first & (search.low == 0)
