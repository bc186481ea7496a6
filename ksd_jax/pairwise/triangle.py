"""The walk over unordered pairs of tiles, which halves the work of a symmetric sum."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ksd_jax.core.pytree import PyTree


def nth_pair(index: Array, count: int) -> tuple[Array, Array]:
    """The tiles i and j at a step. The wrapped diagonals meet each unordered pair once in count (count + 1) / 2."""
    index, tiles = index.astype(np.uint32), np.uint32(count)
    i = lax.rem(index, tiles)
    return i, lax.rem(i + lax.div(index, tiles), tiles)


def walk(visit: Callable[..., PyTree], totals: PyTree, count: int, share: Any, shares: int) -> PyTree:
    """Fold `visit(totals, i, j, multiplicity)` over one share of the unordered pairs of `count` tiles."""
    if count == 1:
        return visit(totals, 0, 0, 1)
    steps = count * (count + 1) // 2

    def step(turn: Array, totals: PyTree) -> PyTree:
        index = turn * shares + share
        multiplicity = jnp.where(index < count, 1, 2)
        return visit(
            totals, *nth_pair(index, count), multiplicity * (index < steps) if steps % shares else multiplicity
        )

    return lax.fori_loop(0, -(-steps // shares), jax.checkpoint(step, prevent_cse=False), totals)


def at(tiles: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda array: lax.dynamic_index_in_dim(array, index, keepdims=False), tiles)


def add_at(totals: PyTree, index: Any, multiplicity: Any, shares: PyTree) -> PyTree:
    """Add to one tile of each array, in place. After two such updates in one step, XLA would copy the array."""
    add = lambda total, share: lax.dynamic_update_index_in_dim(total, at(total, index) + multiplicity * share, index, 0)
    return jax.tree.map(add, totals, shares)
