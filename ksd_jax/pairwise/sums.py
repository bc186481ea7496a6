"""Kernel sums over plain arrays of points, each by the method that is fastest in their dimension."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ksd_jax import pairwise
from ksd_jax.core.pytree import PyTree
from ksd_jax.kernels import Kernel, matmul
from ksd_jax.pairwise import grid
from ksd_jax.pairwise.batched import map_batched

_MOST_GRIDS = 32  # The most clouds whose grids are held in memory together.


def equal_weights(y: Array) -> Array:
    return jnp.full(len(y), 1 / len(y), y.dtype)


def matvec(kernel: Kernel, x: Array, y: Array, weights: Array) -> Array:
    """sum_j w_j k(x_i, y_j). In one dimension, exact differences are faster than matrix products."""
    return pairwise.matvec(kernel, x, y, weights, exact=x.shape[1] == 1 and not grid.plan(kernel, x, y))


def gradient_sums(kernel: Kernel, x: Array, y: Array, weights: Array) -> Array:
    """sum_j w_j grad_1 k(x_i, y_j). In one dimension, one forward-mode derivative gives all gradients of a tile."""
    if x.shape[1] > 1 or grid.plan(kernel, x, y):
        return pairwise.gradient_sums(kernel, x, y, weights)

    def pull(gram: Callable[[Array, Array], Array], x: Array, y: Array, weights: Array) -> Array:
        return matmul(jax.jvp(lambda x: gram(x, y), (x,), (jnp.ones_like(x),))[1], weights)[:, None]

    return pairwise.row_sums(kernel, pull, x, y, weights, exact=True)


def between_clouds(kernel: Kernel, clouds: Array, weights: Array, wanted: tuple[Any, Any], at_once: int) -> Array:
    """The (R, R) matrix of the sums sum_ij w_ri w_sj k(x_ri, x_sj) between clouds r and s, for (R, N, d) clouds.

    `wanted` holds the row and the column indices of the entries that are needed. Other entries may be left at zero.
    Without a grid, `at_once` entries are computed at a time.
    """
    count, (rows, columns) = len(clouds), wanted

    def one_by_one() -> Array:
        product = lambda k: matmul(weights[k[0]], matvec(kernel, clouds[k[0]], clouds[k[1]], weights[k[1]]))
        products = map_batched(product, wanted, at_once)
        return jnp.zeros((count, count), clouds.dtype).at[rows, columns].set(products).at[columns, rows].set(products)

    if count > _MOST_GRIDS or not (plan := grid.plan(kernel, clouds[0], clouds[0], uses=2 * len(rows) / count)):
        return one_by_one()
    box = grid.PlacedGrid.over(plan.side, plan.levels, kernel, points := clouds.reshape(-1, clouds.shape[-1]))
    has_outliers = pairwise.any_in_batch(~jnp.all(box.holds(points)))
    return lax.cond(has_outliers, one_by_one, lambda: box.inner_products(kernel, clouds, weights))


def sum_blocks(function: Callable[[Array, Array], PyTree], points: Array, weights: Array, limit: int) -> PyTree:
    """Add `function(points, weights)`, which is linear in the weights, over blocks of at most `limit` rows."""
    if len(points) <= limit:
        return function(points, weights)
    blocks = pairwise.split(points, limit), pairwise.split_weights(weights, limit)
    return jax.tree.map(lambda shares: shares.sum(0), lax.map(lambda block: function(*block), blocks))
