"""The loop over unordered pairs of tiles, which halves the work of a symmetric sum."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ksd_jax.core.pytree import PyTree

Partners = Callable[[Array], Array]  # For the index of one tile, a mask over all the tiles.


def nth_pair(index: Array, count: Any) -> tuple[Array, Array]:
    """The pair of tiles (i, j) that is visited at step `index`, out of `count` tiles.

    The steps run along the main diagonal of the matrix of tiles, then along the next diagonal, and so on, wrapping
    around at the edge. The first count (count + 1) / 2 steps visit each unordered pair exactly once.
    """
    index, tiles = index.astype(np.uint32), jnp.asarray(count, np.uint32)
    i = lax.rem(index, tiles)
    return i, lax.rem(i + lax.div(index, tiles), tiles)


def walk(visit: Callable[..., PyTree], totals: PyTree, count: int, share: Any, shares: int) -> PyTree:
    """Update `totals = visit(totals, i, j, multiplicity)` for the unordered pairs (i, j) of `count` tiles.

    The pairs are divided among `shares` devices, and this call visits those of the device with index `share`. The
    multiplicity is 1 if i = j and 2 otherwise. It is 0 for the extra steps that give all devices loops of equal length.
    """
    if count == 1:
        return visit(totals, 0, 0, 1)
    steps = count * (count + 1) // 2

    def step(turn: Array, totals: PyTree) -> PyTree:
        index = turn * shares + share
        multiplicity = jnp.where(index < count, 1, 2)
        return visit(totals, *nth_pair(index, count), multiplicity * (index < steps) if shares > 1 else multiplicity)

    return lax.fori_loop(0, -(-steps // shares), jax.checkpoint(step, prevent_cse=False), totals)


def sparse_walk(
    partners: Partners, visit: Callable[..., PyTree], totals: PyTree, count: int, share: Any, shares: int
) -> PyTree:
    """Like `walk`, but only over the pairs i <= j for which `partners(i)[j]` is set."""

    def row(i: Array, totals: PyTree) -> PyTree:
        chosen = partners(i) & (jnp.arange(count) >= i)
        (columns,), length = jnp.nonzero(chosen, size=count), jnp.sum(chosen)

        def step(turn: Array, totals: PyTree) -> PyTree:
            j = columns[index := turn * shares + share]
            return visit(totals, i, j, jnp.where(i == j, 1, 2) * (index < length))

        return lax.fori_loop(0, -(-length // shares), step, totals)

    return lax.fori_loop(0, count, row, totals)


def masked_walk(partners: Partners, visit: Callable[..., PyTree], *args: Any, **options: Any) -> PyTree:
    """The result of `sparse_walk`, from a loop over all the pairs, which reverse mode can differentiate."""

    def masked(totals: PyTree, i: Any, j: Any, multiplicity: Any) -> PyTree:
        return visit(totals, i, j, multiplicity * partners(jnp.minimum(i, j))[jnp.maximum(i, j)])

    return walk(masked, *args, **options)


def at(tiles: PyTree, index: Any) -> PyTree:
    """The tile with this index, from each array of a pytree."""
    return jax.tree.map(lambda array: lax.dynamic_index_in_dim(array, index, keepdims=False), tiles)


def add_at(totals: PyTree, index: Any, multiplicity: Any, shares: PyTree) -> PyTree:
    """Add `multiplicity * shares` to one tile of each array, in place.

    Update each array only once in a step of a loop. With two updates, XLA would copy the whole array.
    """
    add = lambda total, share: lax.dynamic_update_index_in_dim(total, at(total, index) + multiplicity * share, index, 0)
    return jax.tree.map(add, totals, shares)
