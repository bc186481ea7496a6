"""Ordering points so that each tile is compact, and finding the pairs of tiles that lie close together."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ksd_jax.core import budget
from ksd_jax.pairwise.tiles import split

_CPU_TILE, _ACCELERATOR_TILE = 128, 2048


def tile_limit() -> int:
    """The most rows in a tile of neighbours. Smaller tiles follow a neighbourhood more closely, but each has a cost."""
    return _CPU_TILE if budget.on_cpu() else _ACCELERATOR_TILE


def hilbert_keys(x: Array) -> Array:
    """The positions, below 2^30, of points of the unit cube along a Hilbert curve. The method is Skilling's (2004)."""
    dim, bits = x.shape[1], min(20, 30 // x.shape[1])
    axes = list((jnp.clip(x * 2**bits, 0, 2**bits - 1)).astype(jnp.int32).T)

    def turn(step: Array, axes: list[Array]) -> list[Array]:
        bit = np.int32(2 ** (bits - 1)) >> step
        for k in range(dim):
            is_set = axes[k] & bit > 0
            swapped = jnp.where(is_set, 0, (axes[0] ^ axes[k]) & (bit - 1))
            axes[k] ^= swapped
            axes[0] ^= jnp.where(is_set, bit - 1, swapped)
        return axes

    axes = lax.fori_loop(np.int32(0), np.int32(bits - 1), turn, axes)
    keys = sum((axes[k] >> bit & 1) << (bit * dim + dim - 1 - k) for k in range(dim) for bit in range(bits))
    for shift in (1, 2, 4, 8, 16):  # Decode the Gray code.
        keys ^= keys >> shift
    return jnp.asarray(keys)


class Boxes(NamedTuple):
    """The bounding box of each tile."""

    low: Array
    high: Array

    @classmethod
    def of(cls, x: Array, counted: Array, limit: int) -> "Boxes":
        """The boxes around the `counted` rows of the tiles that `split` makes. A tile with none is far from all."""
        x, counted = split((lax.stop_gradient(x), counted[:, None]), limit)
        return cls(x.min(axis=1, where=counted, initial=jnp.inf), x.max(axis=1, where=counted, initial=-jnp.inf))

    def within(self, reach: Array, box: "Boxes") -> Array:
        """For each of these boxes, whether it comes closer than `reach` to the one `box`."""
        gaps = jnp.maximum(jnp.maximum(self.low - box.high, box.low - self.high), 0) / reach
        return jnp.sum(gaps**2, axis=-1) < 1
