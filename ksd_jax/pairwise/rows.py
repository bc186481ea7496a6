"""One result for each point: sums along the rows of the matrix of pairs, and its diagonal."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from ksd_jax.core import devices
from ksd_jax.core.pytree import PyTree
from ksd_jax.kernels import matmul
from ksd_jax.pairwise.tiles import Pairs, guarded, map_rows, split, split_weights, tile_limit


def diagonal(pairs: Pairs, points: PyTree) -> Array:
    """k(x_i, x_i) for each i."""

    def entry(point: PyTree) -> Array:
        row = jax.tree.map(lambda array: array[None], point)
        return pairs.gram(row, row, True)[0, 0]

    return map_rows(jax.vmap(entry), points, tile_limit(pairs, points, True) ** 2)


def row_sums(
    pairs: Pairs,
    reduce_tile: Callable[[Callable[[PyTree, PyTree], Array], PyTree, PyTree, Array], PyTree],
    x: PyTree,
    y: PyTree,
    weights: Array,
    *,
    tile_size: int | None = None,
) -> PyTree:
    """For each row of x, a sum over all of y.

    `reduce_tile(gram, x_tile, y_tile, weights_tile)` returns one tile's share, with a leading axis
    over `x_tile`. It must be linear in the weights, which have shape (len(y), ...).
    """

    def compute(exact: bool, x: PyTree, pairs: Pairs, y: PyTree, weights: Array) -> PyTree:
        limit = tile_limit(pairs, x, exact, tile_size)
        limit *= 1 if exact or tile_size else 2  # fewer tiles are alive at once than in `total`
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

    return guarded(pairs, x, lambda exact: devices.map_shares(partial(compute, exact), x, pairs, y, weights))


def matvec(pairs: Pairs, x: PyTree, y: PyTree, weights: Array, *, tile_size: int | None = None) -> Array:
    """sum_j k(x_i, y_j) w_j, for weights of shape (m,) or (m, p)."""
    return row_sums(pairs, lambda gram, x, y, w: matmul(gram(x, y), w), x, y, weights, tile_size=tile_size)


def gradient_sums(pairs: Pairs, x: PyTree, y: PyTree, weights: Array, *, tile_size: int | None = None) -> PyTree:
    """sum_j w_j grad_1 k(x_i, y_j): minus the force of the weighted cloud y on each x_i."""

    def pull(gram: Callable[[PyTree, PyTree], Array], x: PyTree, y: PyTree, w: Array) -> PyTree:
        return jax.grad(lambda x: jnp.sum(matmul(gram(x, y), w)))(x)

    return row_sums(pairs, pull, x, y, weights, tile_size=tile_size)
