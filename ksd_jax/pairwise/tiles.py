"""Cutting points into tiles, and choosing how a tile computes squared distances.

Expanding |x - y|^2 into matrix products is fast, but suffers from cancellation when the cloud spans many length scales.
The alternative, called `exact` throughout this package, takes differences of coordinates.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ksd_jax.core import budget
from ksd_jax.core.pytree import PyTree
from ksd_jax.kernels import PairFunction

_CPU_TILE, _ACCELERATOR_TILE = 512, 4096
_TOLERANCE = 3e-5  # The largest rounding error accepted from matrix products, with distances in length scales.
_FEW_COORDINATES = 4


def positions(points: PyTree) -> Array:
    """The (N, d) coordinates of the points, which are the first leaf of their pytree."""
    return jax.tree.leaves(points)[0]


def tile_limit(pairs: PairFunction, points: PyTree, exact: bool, tile_size: int | None = None) -> int:
    """The most rows in a tile: `tile_size` if it is given, and otherwise about as many as fit in the cache."""
    dim = positions(points).shape[-1]
    side = _CPU_TILE if budget.on_cpu() else _ACCELERATOR_TILE
    floats = max(pairs.floats_per_pair(dim), dim if exact else 1)
    return tile_size or max(4, min(side, 2 * side // math.isqrt(floats)))


def tile_rows(count: int, limit: int) -> int:
    """The number of rows per tile, when `count` rows are divided among the fewest tiles of at most `limit` rows."""
    tiles = -(-count // limit)
    rows = -(-count // tiles)
    # A multiple of 16 rows fills the SIMD registers evenly.
    return -(-rows // 16) * 16 if tiles > 1 and limit % 16 == 0 else rows


def split(points: PyTree, limit: int) -> PyTree:
    """Reshape the leading axis to (tiles, rows), with equal tiles of at most `limit` rows."""
    count = len(positions(points))
    tiles, rows = -(-count // limit), tile_rows(count, limit)

    def fill(array: Array) -> Array:
        padding = jnp.broadcast_to(array[-1], (tiles * rows - count, *array.shape[1:]))
        return jnp.concatenate([array, padding]).reshape(tiles, rows, *array.shape[1:])

    return jax.tree.map(fill, points)


def split_weights(weights: Array, limit: int) -> Array:
    """Like `split`, but padded with zeros, so that the padding adds nothing to a weighted sum."""
    tiles = split(weights, limit)
    real = jnp.arange(tiles.size // math.prod(weights.shape[1:])) < len(weights)
    return jnp.where(real.reshape(tiles.shape[:2] + (1,) * (weights.ndim - 1)), tiles, 0)


def join(tiles: PyTree, count: int) -> PyTree:
    """Undo `split` on `count` rows."""
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], tiles)


def map_rows(function: Callable[[PyTree], PyTree], points: PyTree, limit: int) -> PyTree:
    """Apply `function` to blocks of at most `limit` rows. Reverse mode also holds only one block at a time."""
    count = len(positions(points))
    if count <= limit:
        return function(points)
    return join(lax.map(jax.checkpoint(function, prevent_cse=False), split(points, limit)), count)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Array) -> Array:
    """Return the flag unchanged, except under `vmap`, where it returns whether any flag in the batch is set.

    The result is never batched, so a `cond` on it runs only one branch. A batched `cond` would run both.
    """
    return flag


any_in_batch.def_vmap(lambda _size, _batched, flag: (any_in_batch(jnp.any(flag)), False))


def too_wide(pairs: PairFunction, points: PyTree, for_gradients: bool = False) -> Array | bool:
    """Whether the cloud spans so many length scales that matrix products would exceed the rounding tolerance.

    The expansion of |x - y|^2 has an error of about eps |x - centre|^2. In float32 that is too large beyond 22 length
    scales from the centre. The matrix products that give a gradient have an error of a few times eps |x - centre|
    for each pair, which is too large beyond 125 length scales.
    """
    x, sharpness = positions(points), pairs.sharpness()
    if sharpness is None or (isinstance(sharpness, float) and sharpness == math.inf):
        return sharpness is not None
    reach = jnp.max(jnp.sum((x - jnp.mean(x, axis=0)) ** 2, axis=-1))
    squared = lax.stop_gradient(reach * sharpness)
    error = jnp.finfo(x.dtype).eps / 2 * (4 * jnp.sqrt(squared) if for_gradients else squared)
    return any_in_batch(error > _TOLERANCE)


def is_compact(squared_reach: float, dtype: Any) -> bool:
    """Whether matrix products are accurate enough for a cloud with this largest |x - mean|^2 / length scale^2."""
    return bool(jnp.finfo(dtype).eps / 2 * squared_reach <= _TOLERANCE)


def fuses(points: PyTree) -> bool:
    """Whether exact differences are faster than matrix products.

    That is so on an accelerator in a few dimensions, where XLA fuses them into the sum and never stores the tile.
    """
    return not budget.on_cpu() and positions(points).shape[-1] <= _FEW_COORDINATES


def either(exact: Array | bool, compute: Callable[[bool], PyTree]) -> PyTree:
    """Call `compute(exact)` with a Python bool. A traced flag becomes a `cond`, which compiles both cases."""
    return compute(exact) if isinstance(exact, bool) else lax.cond(exact, lambda: compute(True), lambda: compute(False))


def guarded(pairs: PairFunction, points: PyTree, compute: Callable[[bool], PyTree]) -> PyTree:
    """Call `compute(exact)`, choosing exact differences if they are faster or if matrix products are inaccurate."""
    return either(fuses(points) or too_wide(pairs, points), compute)
