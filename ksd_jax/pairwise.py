"""The only code that loops over pairs of points.

Every sum runs over tiles, so memory is linear in the number of points, also under differentiation.
Points are pytrees of arrays with one leading axis. The last tile is filled with copies of a real
point at weight zero, which keeps every pair function finite.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ksd_jax import devices
from ksd_jax.kernels import matmul
from ksd_jax.pytree import PyTree, Scalar

_CPU_TILE, _ACCELERATOR_TILE = 512, 4096
_EXPANSION_TOLERANCE = 3e-5  # in squared length scales


class Pairs(Protocol):
    """A pytree that gives the matrix of a symmetric pair function on a tile, as a `Kernel` does."""

    def gram(self, x: PyTree, y: PyTree, exact: bool = False) -> Array: ...

    def floats_per_pair(self, dim: int) -> int: ...

    def sharpness(self) -> Scalar | None: ...


def _positions(points: PyTree) -> Array:
    return jax.tree.leaves(points)[0]


def _tile_limit(pairs: Pairs, points: PyTree, exact: bool, tile_size: int | None) -> int:
    dim = _positions(points).shape[-1]
    side = _CPU_TILE if jax.default_backend() == "cpu" else _ACCELERATOR_TILE
    floats = max(pairs.floats_per_pair(dim), dim if exact else 1)
    return tile_size or max(4, min(side, 2 * side // math.isqrt(floats)))


def split(points: PyTree, limit: int) -> PyTree:
    """Reshape the leading axis to (tiles, rows), with equal tiles of at most `limit` rows."""
    count = len(_positions(points))
    tiles = -(-count // limit)
    rows = -(-count // tiles)
    if tiles > 1 and limit % 16 == 0:
        rows = -(-rows // 16) * 16  # whole vector registers

    def fill(array: Array) -> Array:
        padding = jnp.broadcast_to(array[-1], (tiles * rows - count, *array.shape[1:]))
        return jnp.concatenate([array, padding]).reshape(tiles, rows, *array.shape[1:])

    return jax.tree.map(fill, points)


def _split_weights(weights: Array, limit: int) -> Array:
    tiles = split(weights, limit)
    real = jnp.arange(tiles.size // math.prod(weights.shape[1:])) < len(weights)
    return jnp.where(real.reshape(tiles.shape[:2] + (1,) * (weights.ndim - 1)), tiles, 0)


def map_rows(function: Callable[[PyTree], PyTree], points: PyTree, limit: int) -> PyTree:
    """Apply a function of a block of rows to every block. Reverse mode holds one block at a time too."""
    count = len(_positions(points))
    if count <= limit:
        return function(points)
    blocks = lax.map(jax.checkpoint(function, prevent_cse=False), split(points, limit))
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], blocks)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Array) -> Array:
    """The identity, but `any` under `vmap`: a `cond` on it stays a branch and does not run both sides."""
    return flag


any_in_batch.def_vmap(lambda _size, _batched, flag: (any_in_batch(jnp.any(flag)), False))


def guarded(pairs: Pairs, points: PyTree, compute: Callable[[bool], PyTree]) -> PyTree:
    """Call `compute(exact)`, with exact differences only if matrix products would lose the kernel's scale.

    The expansion of |x - y|^2 errs by eps |x - centre|^2. In float32 that matters from some tens of
    length scales across the cloud, and in float64 from a million.
    """
    sharpness = pairs.sharpness()
    if sharpness is None:
        return compute(False)
    x = _positions(points)
    reach = jnp.max(jnp.sum((x - jnp.mean(x, axis=0)) ** 2, axis=-1))
    error = lax.stop_gradient(jnp.finfo(x.dtype).eps / 2 * reach * sharpness)
    return lax.cond(any_in_batch(error > _EXPANSION_TOLERANCE), lambda: compute(True), lambda: compute(False))


def _sweep(share: Any, inputs: PyTree, *, shares: int, exact: bool, limit: int, wanted: list[bool]) -> PyTree:
    """One share of the sum over the upper triangle of tiles, with the gradient in each wanted leaf of the inputs."""
    pairs, points, weights = inputs
    tiles = (split(points, limit), _split_weights(weights, limit))
    leaves, structure = jax.tree.flatten((pairs, *tiles))
    num_shared, count = len(jax.tree.leaves(pairs)), len(tiles[1])
    active = [k for k, flag in enumerate(wanted) if flag]

    def tile_sum(rows: dict[int, Array], columns: dict[int, Array], i: Any, j: Any) -> Array:
        def assemble(given: dict[int, Array], index: Any) -> PyTree:
            return jax.tree.unflatten(structure, [given.get(k, take(k, index)) for k in range(len(leaves))])

        (pairs, x, w), (_, y, v) = assemble(rows, i), assemble(columns, j)
        return jnp.sum(w * matmul(pairs.gram(x, y, exact), v))

    def take(k: int, index: Any) -> Array:
        return leaves[k] if k < num_shared else leaves[k][index]

    def visit(totals: PyTree, i: Any, j: Any, multiplicity: Any) -> PyTree:
        values, gradients = totals
        rows, columns = ({k: take(k, index) for k in active} for index in (i, j))
        value, (by_row, by_column) = jax.value_and_grad(tile_sum, (0, 1))(rows, columns, i, j)
        updated = {}
        for k, gradient in gradients.items():
            if k < num_shared:
                updated[k] = gradient + multiplicity * by_row[k]
            elif count == 1:  # by symmetry, which lets the compiler drop the products for the columns
                updated[k] = 2 * by_row[k][None]
            else:
                updated[k] = gradient.at[i].add(multiplicity * by_row[k]).at[j].add(multiplicity * by_column[k])
        return values.at[i].add(multiplicity * value), updated

    def step(turn: Array, totals: PyTree) -> PyTree:
        # Walking the wrapped diagonals meets each unordered pair of tiles exactly once.
        index = jnp.int32(turn * shares + share)
        offset, i = lax.div(index, jnp.int32(count)), lax.rem(index, jnp.int32(count))
        return visit(totals, i, lax.rem(i + offset, jnp.int32(count)), jnp.where(offset == 0, 1, 2) * (index < steps))

    totals = jnp.zeros(count, weights.dtype), {k: jnp.zeros_like(leaves[k]) for k in active}
    steps = count * (count + 1) // 2
    if count == 1:
        values, gradients = visit(totals, 0, 0, 1)
    else:
        values, gradients = lax.fori_loop(0, -(-steps // shares), jax.checkpoint(step, prevent_cse=False), totals)
    untile = lambda array: array.reshape(-1, *array.shape[2:])[: len(weights)]
    return jnp.sum(values), [gradients[k] if k < num_shared else untile(gradients[k]) for k in active]


def _guarded_sweep(tile_size: int | None, inputs: PyTree, wanted: list[bool]) -> tuple[Array, list[Array]]:
    pairs, points, weights = inputs
    shares = devices.count()

    def sweep(exact: bool) -> PyTree:
        limit = min(_tile_limit(pairs, points, exact, tile_size), -(-len(weights) // shares))
        own = partial(_sweep, shares=shares, exact=exact, limit=limit, wanted=wanted)
        return own(0, inputs) if len(weights) == 1 else devices.add_shares(own, inputs)

    return guarded(pairs, points, sweep)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(tile_size: int | None, inputs: PyTree) -> Array:
    return _guarded_sweep(tile_size, inputs, [])[0]


@partial(_total.defjvp, symbolic_zeros=True)
def _total_jvp(tile_size: int | None, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    # One sweep gives the value and the gradient. The tangent is linear in it, so reverse mode is free.
    directions = jax.tree.leaves(tangents)
    wanted = [not isinstance(direction, SymbolicZero) for direction in directions]
    value, gradients = _guarded_sweep(tile_size, primals[0], wanted)
    moving = [direction for direction, flag in zip(directions, wanted, strict=True) if flag]
    changes = (jnp.sum(g * direction).astype(value.dtype) for g, direction in zip(gradients, moving, strict=True))
    return value, sum(changes, jnp.zeros_like(value))


def total(pairs: Pairs, points: PyTree, weights: Array, *, tile_size: int | None = None) -> Array:
    """sum_ij w_i w_j k(x_i, x_j), differentiable in all three arguments, in either mode, to any order."""
    return _total(tile_size, (pairs, points, weights))


def diagonal(pairs: Pairs, points: PyTree) -> Array:
    """k(x_i, x_i) for each i."""

    def entry(point: PyTree) -> Array:
        row = jax.tree.map(lambda array: array[None], point)
        return pairs.gram(row, row, True)[0, 0]

    return map_rows(jax.vmap(entry), points, _tile_limit(pairs, points, True, None) ** 2)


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
        limit = _tile_limit(pairs, x, exact, tile_size)
        share = partial(reduce_tile, lambda x, y: pairs.gram(x, y, exact))

        def over_columns(rows: PyTree) -> PyTree:
            if len(weights) <= limit:
                return share(rows, y, weights)
            columns = split(y, limit), _split_weights(weights, limit)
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
