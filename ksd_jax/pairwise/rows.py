"""One result for each point: sums along the rows of the matrix of pairs, and its diagonal."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from ksd_jax.core import budget, devices
from ksd_jax.core.pytree import PyTree
from ksd_jax.kernels import PairFunction, matmul, radial
from ksd_jax.kernels.factored import middle
from ksd_jax.pairwise import grid, neighbours, sweeps
from ksd_jax.pairwise.neighbours import Boxes
from ksd_jax.pairwise.tiles import any_in_batch, guarded, map_rows, positions, split, split_weights, tile_limit
from ksd_jax.pairwise.triangle import at, walk

Gram = Callable[[PyTree, PyTree], Array]
TileSum = Callable[[Gram, PyTree, PyTree, Array], PyTree]


def diagonal(pairs: PairFunction, points: PyTree) -> Array:
    """k(x_i, x_i) for each i."""

    def entry(point: PyTree) -> Array:
        row = jax.tree.map(lambda array: array[None], point)
        return pairs.gram(row, row, True)[0, 0]

    return map_rows(jax.vmap(entry), points, tile_limit(pairs, points, True) ** 2)


def _by_rows(
    exact: bool, pairs: PairFunction, reduce_tile: TileSum, x: PyTree, y: PyTree, weights: Array, tile_size: int | None
) -> PyTree:
    def compute(x: PyTree, pairs: PairFunction, y: PyTree, weights: Array) -> PyTree:
        limit = tile_limit(pairs, x, exact, tile_size)
        # Fewer arrays of the size of a tile are in memory at once than in `total`, so the tiles can be larger.
        limit *= 1 if tile_size or (exact and positions(x).shape[-1] > 1) else 2
        share = partial(reduce_tile, lambda x, y: pairs.gram(x, y, exact))

        def over_columns(rows: PyTree) -> PyTree:
            if len(weights) <= limit:
                return share(rows, y, weights)
            columns = split(y, limit), split_weights(weights, limit)
            shapes = jax.eval_shape(share, rows, *jax.tree.map(lambda array: array[0], columns))
            add = lambda sums, tile: (jax.tree.map(jnp.add, sums, share(rows, *tile)), None)
            zeros = jax.tree.map(jnp.zeros_like, shapes)
            return lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, columns)[0]

        return map_rows(over_columns, x, limit)

    return devices.map_shares(compute, x, pairs, y, weights)


def row_sums(
    pairs: PairFunction, reduce_tile: TileSum, x: PyTree, y: PyTree, weights: Array, *, exact: bool = False
) -> PyTree:
    """For each row of x, a sum over all of y, by tiles.

    `reduce_tile(gram, x_tile, y_tile, weights_tile)` returns the contribution of one tile, with a leading axis over
    `x_tile`. It must be linear in the weights, which have shape (len(y), ...).
    """
    compute = lambda exact: _by_rows(exact, pairs, reduce_tile, x, y, weights, None)
    return compute(True) if exact else guarded(pairs, x, compute)


def _product(gram: Gram, x: PyTree, y: PyTree, weights: Array) -> Array:
    # From jax 0.12 on, a matrix-vector product at full precision is several times slower on a CPU than this sum.
    return jnp.sum(gram(x, y) * weights, axis=1) if weights.ndim == 1 else matmul(gram(x, y), weights)


def _products(exact: bool, pairs: PairFunction, x: PyTree, y: PyTree, weights: Array, tile_size: int | None) -> Array:
    """`matvec` by tiles. Within one cloud, a factored function is evaluated once for each unordered pair."""
    (count, dim), limit = positions(x).shape, tile_limit(pairs, x, False, tile_size)
    if exact or x is not y or count <= limit or pairs.factored(dim) is None:
        return _by_rows(exact, pairs, _product, x, y, weights, tile_size)
    limit, shares = limit * (2 if count > 6 * limit and not tile_size else 1), devices.count()
    one_share = lambda share, inputs: sweeps.products(partial(walk, share=share, shares=shares), inputs, limit)
    return devices.add_shares(one_share, (pairs, x, weights.reshape(count, -1))).reshape(weights.shape)


def _add_tiles(
    pairs: PairFunction, reduce_tile: TileSum, sums: PyTree, rows: PyTree, tile: Callable, chosen: Array
) -> PyTree:
    """Add to the sums of some rows the shares of the chosen tiles. `tile(j)` gives the columns and their weights.

    Reverse mode needs loops of fixed length. So the chosen tiles come first, and groups of the others are skipped.
    """
    side, length = math.isqrt(len(chosen) - 1) + 1, jnp.sum(chosen)
    (columns,), steps = jnp.nonzero(chosen, size=side**2), jnp.arange(side**2).reshape(side, side)

    def visit(sums: PyTree, steps: Array) -> tuple[PyTree, None]:
        def add() -> PyTree:
            if steps.ndim:
                return lax.scan(jax.checkpoint(visit, prevent_cse=False), sums, steps)[0]
            share = reduce_tile(partial(pairs.gram, exact=True), rows, *tile(columns[steps]))
            return jax.tree.map(lambda total, own: total + jnp.where(steps < length, own, 0), sums, share)

        return lax.cond(any_in_batch(steps.ravel()[0] < length), add, lambda: sums), None

    return visit(sums, steps)[0]


def _with_remainder(
    box: grid.PlacedGrid, pairs: PairFunction, reduce_tile: TileSum, sums: PyTree, x: PyTree, y: PyTree, weights: Array
) -> PyTree:
    """Add the part of the sums that the grid leaves out. Both clouds must be in the order of `outliers_first`."""
    limit = min(tile_limit(pairs, x, True), neighbours.tile_limit())
    tiles, boxes = (split(y, limit), split_weights(weights, limit)), Boxes.of(positions(y), box.holds(y), limit)

    def complete(remainder: PairFunction, tiles: PyTree, boxes: Boxes, reach: Array, block: PyTree) -> PyTree:
        rows, is_inside, sums = block
        chosen = boxes.within(reach, Boxes.of(positions(rows), is_inside, limit))
        return _add_tiles(remainder, reduce_tile, sums, rows, partial(at, tiles), chosen)

    in_blocks = lambda rows, *shared: map_rows(partial(complete, *shared), rows, limit)
    return devices.map_shares(in_blocks, (x, box.holds(x), sums), box.remainder(pairs), tiles, boxes, box.reach)


def _on_grid(
    plan: grid.Plan, pairs: PairFunction, reduce_tile: TileSum, read: Callable, x: PyTree, y: PyTree, weights: Array
) -> PyTree:
    """The same sums as `row_sums`, computed on a grid.

    `read(matvec, x)` must compute the sums from `matvec(x)`, the grid's approximation of sum_j k(x_i, y_j) w_j. Points
    outside the grid are moved to the front, and the tiles that contain any of them are summed directly.
    """
    limit, take = tile_limit(pairs, x, True), lambda cloud, order: jax.tree.map(lambda array: array[order], cloud)
    is_far = lambda count: (jnp.arange(len(weights)) < count).reshape(-1, *(1,) * (weights.ndim - 1))

    def inside(box: grid.PlacedGrid) -> PyTree:
        row_order, far_rows = box.outliers_first(x)
        column_order, far_columns = (row_order, far_rows) if x is y else box.outliers_first(y)
        rows, columns = take(x, row_order), take(y, column_order)
        masses = jnp.where(is_far(far_columns), 0, take(weights, column_order))
        sums = read(lambda rows: box.matvec(pairs, rows, columns, masses), rows)
        if box.reach is not None:
            sums = _with_remainder(box, pairs, reduce_tile, sums, rows, columns, masses)
        return sums, row_order, column_order, (far_rows, far_columns)

    inner, row_order, column_order, far = grid.placed(plan, pairs, y, inside)
    columns, masses = take((y, weights), column_order)
    tiles = split(columns, limit), *(split_weights(w, limit) for w in (masses, masses * is_far(far[1])))

    def complete(pairs: PairFunction, tiles: PyTree, far: PyTree, block: tuple[PyTree, Array, PyTree]) -> PyTree:
        (rows, index, sums), (columns, all_weights, far_weights), (far_rows, far_columns) = block, tiles, far
        # If any row of this block is outside the grid, the whole block is summed directly over all the columns.
        is_direct = index[0] < far_rows
        chosen = is_direct | (jnp.arange(len(all_weights)) * all_weights.shape[1] < far_columns)
        tile = lambda j: (at(columns, j), jnp.where(is_direct, at(all_weights, j), at(far_weights, j)))
        sums = jax.tree.map(lambda array: jnp.where(is_direct, 0, array), sums)
        return _add_tiles(pairs, reduce_tile, sums, rows, tile, chosen)

    in_blocks = lambda rows, *shared: map_rows(partial(complete, *shared), rows, limit)
    sums = devices.map_shares(in_blocks, (take(x, row_order), jnp.arange(len(row_order)), inner), pairs, tiles, far)
    return jax.tree.map(lambda array: jnp.zeros_like(array).at[row_order].set(array, unique_indices=True), sums)


def matvec(
    pairs: PairFunction, x: PyTree, y: PyTree, weights: Array, *, tile_size: int | None = None, exact: bool = False
) -> Array:
    """sum_j k(x_i, y_j) w_j, for weights of shape (m,) or (m, p). `exact` always takes differences of coordinates."""
    if exact:
        return _products(True, pairs, x, y, weights, tile_size)
    if plan := grid.plan(pairs, x, y, math.prod(weights.shape[1:])):
        return _on_grid(plan, pairs, _product, lambda matvec, x: matvec(x), x, y, weights)
    return guarded(pairs, x, lambda exact: _products(exact, pairs, x, y, weights, tile_size))


def gradient_sums(pairs: PairFunction, x: PyTree, y: PyTree, weights: Array, *, tile_size: int | None = None) -> PyTree:
    """sum_j w_j grad_1 k(x_i, y_j): minus the force of the weighted cloud y on each x_i."""
    gradient = lambda matvec, x: jax.grad(lambda x: jnp.sum(matvec(x)))(x)
    pull = lambda gram, x, y, w: gradient(lambda x: _product(gram, x, y, w), x)
    if plan := grid.plan(pairs, x, y):
        return _on_grid(plan, pairs, pull, gradient, x, y, weights)

    def compute(exact: bool) -> PyTree:
        if exact or (slope := radial.slope(pairs)) is None:
            return _by_rows(exact, pairs, pull, x, y, weights, tile_size)
        centre = middle(x)
        sums = _products(False, slope, x, y, jnp.column_stack([weights[:, None] * (y - centre), weights]), tile_size)
        return (x - centre) * sums[:, -1:] - sums[:, :-1]

    return guarded(pairs, x, compute)


def matrix(pairs: PairFunction, x: PyTree, y: PyTree) -> Array:
    """The whole matrix of x against y, for a y of bounded length."""
    count, dim = positions(y).shape

    def compute(exact: bool) -> Array:
        limit = budget.rows(count * max(pairs.floats_per_pair(dim), dim * exact), scale=0.5)
        return map_rows(lambda tile: pairs.gram(tile, y, exact), x, limit)

    return guarded(pairs, x, compute)
