"""The weighted sum over all pairs, with its gradient from the same pass."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ksd_jax.core import budget, devices
from ksd_jax.core.process import isolated
from ksd_jax.core.pytree import PyTree
from ksd_jax.kernels import PairFunction
from ksd_jax.pairwise import grid, neighbours, sweeps, triangle
from ksd_jax.pairwise.neighbours import Boxes
from ksd_jax.pairwise.tiles import any_in_batch, fuses, guarded, positions, tile_limit, tile_rows

Summed = tuple[Array, list[Array]]


class _Leading(NamedTuple):
    """The pairs of tiles that include one of those marked."""

    marked: Array

    def partners(self, i: Array) -> Array:
        return self.marked | self.marked[i]


class _Close(NamedTuple):
    """The pairs of tiles that come within reach of each other."""

    boxes: Boxes
    reach: Array

    def partners(self, i: Array) -> Array:
        return self.boxes.within(self.reach, triangle.at(self.boxes, i))


Chosen = _Leading | _Close | None


def _by_tiles(
    tile_size: int | None,
    wanted: list[bool],
    inputs: PyTree,
    chosen: Chosen = None,
    walker: Callable = triangle.sparse_walk,
) -> Summed:
    """The sum by tiles, and its gradient with respect to the leaves of `inputs` that `wanted` marks.

    If `chosen` is given, only its pairs of tiles are summed.
    """
    pairs, points, weights = inputs
    shares = devices.count() if len(weights) > 1 else 1
    of_points = wanted[len(jax.tree.leaves(pairs)) : -1]
    has_factors = pairs.factored(positions(points).shape[-1]) is not None
    by_factors = has_factors and sum(wanted) == sum(of_points) and not fuses(points)

    def one_share(exact: Any, share: Any, inputs: PyTree, chosen: Chosen) -> Summed:
        limit = min(tile_limit(pairs, points, bool(exact), tile_size), -(-len(weights) // shares))
        walk = partial(
            triangle.walk if chosen is None else partial(walker, chosen.partners), share=share, shares=shares
        )
        if not by_factors:
            return sweeps.by_autodiff(walk, inputs, limit, wanted, exact)
        value, gradients = sweeps.by_factors(walk, inputs, limit, any(wanted), exact)
        return value, list(itertools.compress(jax.tree.leaves(gradients), of_points))

    compute = lambda exact: devices.add_shares(partial(one_share, exact), inputs, chosen)
    # Only a CPU chooses `exact` inside the loop. On an accelerator, a branch at every tile would be slow.
    return compute(None) if by_factors and budget.on_cpu() else guarded(pairs, points, compute)


def _differentiated_as(function: Callable[..., Summed], equal: Callable[..., Summed]) -> Callable:
    """`function`, with the derivatives of an `equal` one.

    The custom JVP rule also hides a loop from the partial evaluation of reverse mode. That would move constants out of
    the loop, compile each branch twice, and store tiles of ones that then have to be read from memory.
    """
    sealed = jax.custom_jvp(lambda *args: function(*args))
    sealed.defjvp(isolated(partial(jax.jvp, equal)))
    return sealed


def _over_chosen(tile_size: int, wanted: list[bool], inputs: PyTree, chosen: Chosen) -> Summed:
    """`_by_tiles` over the chosen pairs of tiles. It must be called inside a `cond`, where JAX keeps its JVP rule."""
    sparse = partial(_by_tiles, tile_size, wanted)
    # The loop's length is traced, so second derivatives take the long way.
    return _differentiated_as(sparse, partial(sparse, walker=triangle.masked_walk))(inputs, chosen)


def _on_grid(plan: grid.Plan, tile_size: int | None, wanted: list[bool], inputs: PyTree) -> Summed:
    """The same results as `_by_tiles`, computed on a grid.

    The points outside the grid are moved to the first tiles. All pairs that involve those tiles are summed directly.
    """
    pairs, points, weights = inputs
    count, num_shared = len(weights), len(jax.tree.leaves(pairs))
    limit = min(tile_limit(pairs, points, True, tile_size), -(-count // max(devices.count(), 2)))
    rows, active = tile_rows(count, limit), [k for k, flag in enumerate(wanted) if flag]
    in_order = lambda order: (pairs, *jax.tree.map(lambda array: array[order], (points, weights)))

    def inside(box: grid.PlacedGrid) -> tuple[Summed, Array, Array]:
        order, outliers = box.outliers_first(points)
        leaves, structure = jax.tree.flatten(in_order(order))
        is_inside = jnp.arange(count) >= -(-outliers // rows) * rows

        def given(moving: dict[int, Array]) -> PyTree:
            pairs, points, weights = jax.tree.unflatten(
                structure, [moving.get(k, leaf) for k, leaf in enumerate(leaves)]
            )
            return pairs, points, jnp.where(is_inside, weights, 0)

        def surrogate(moving: dict[int, Array]) -> tuple[Array, Array]:
            smooth, value = box.total(own := given(moving), given({}))
            if box.reach is None:
                return smooth, value
            size = min(limit, neighbours.tile_limit())
            close = _Close(Boxes.of(positions(own[1]), is_inside, size), box.reach)
            remainder = lambda: _total(partial(_over_chosen, size), (box.remainder(own[0]), *own[1:]), (close,))
            rest = lax.cond(any_in_batch(box.reach > 0), remainder, lambda: jnp.zeros_like(value))
            return smooth + rest, value + rest

        slopes, value = jax.grad(surrogate, has_aux=True)({k: leaves[k] for k in active})
        return (value, [slopes[k] for k in active]), order, outliers

    sums, order, outliers = grid.placed(plan, pairs, points, inside)
    leading = _Leading(jnp.arange(-(-count // limit)) * rows < outliers)
    with_outliers = lambda: jax.tree.map(jnp.add, sums, _over_chosen(limit, wanted, in_order(order), leading))
    value, gradients = lax.cond(any_in_batch(outliers > 0), with_outliers, lambda: sums)
    unsorted = lambda gradient: jnp.zeros_like(gradient).at[order].set(gradient, unique_indices=True)
    return value, [g if k < num_shared else unsorted(g) for k, g in zip(active, gradients, strict=True)]


def _over_all(tile_size: int | None, wanted: list[bool], inputs: PyTree) -> Summed:
    """The sum and its gradient, on a grid if that is faster and by tiles otherwise."""
    plan = grid.plan(inputs[0], inputs[1], inputs[1])
    compute = partial(partial(_on_grid, plan) if plan else _by_tiles, tile_size, wanted)
    return _differentiated_as(compute, compute)(inputs)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(summed: Callable[..., Summed], inputs: PyTree, constants: tuple) -> Array:
    """The value of `summed(wanted, inputs, *constants)`, differentiated by the gradient that it returns."""
    return summed([], inputs, *constants)[0]


@partial(_total.defjvp, symbolic_zeros=True)
@isolated
def _total_jvp(summed: Callable[..., Summed], primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    # One pass gives the value and the gradient. The tangent is the inner product of that gradient with the input
    # tangents, so reverse mode needs no second pass.
    directions = jax.tree.leaves(tangents[0])
    wanted = [not isinstance(direction, SymbolicZero) for direction in directions]
    value, gradients = summed(wanted, primals[0], *primals[1])
    moving = [direction for direction, flag in zip(directions, wanted, strict=True) if flag]
    changes = (jnp.sum(g * direction).astype(value.dtype) for g, direction in zip(gradients, moving, strict=True))
    return value, sum(changes, jnp.zeros_like(value))


def total(pairs: PairFunction, points: PyTree, weights: Array, *, tile_size: int | None = None) -> Array:
    """sum_ij w_i w_j k(x_i, x_j), differentiable in all three arguments, in either mode, to any order."""
    return _total(partial(_over_all, tile_size), (pairs, points, weights), ())
