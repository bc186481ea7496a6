"""Apply a compiled function from the host to any number of rows, in blocks of one fixed size.

The last block is padded with copies of the last row. Every call then has the same shape, so one compiled program serves
any number of rows, and the function only ever sees valid input.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from ksd_jax.core import budget, precision
from ksd_jax.core.compiling import jit
from ksd_jax.core.pytree import PyTree
from ksd_jax.core.tracing import Lifted, lift

LARGEST_BLOCK = 1024  # rows


class PaddedBlock(NamedTuple):
    """Consecutive rows of a pytree of arrays.

    Attributes:
        rows: The position of the block in the original arrays.
        length: The number of rows that are not padding.
        values: The rows, padded to the block size.
    """

    rows: slice
    length: int
    values: PyTree


def padded(rows: np.ndarray, size: int) -> np.ndarray:
    """Extend an array to `size` rows, with copies of its last row."""
    return rows if len(rows) == size else rows.take(np.arange(size), axis=0, mode="clip")


def padded_blocks(arrays: PyTree, size: int) -> Iterator[PaddedBlock]:
    """Split a pytree of arrays along their common leading axis into blocks of exactly `size` rows."""
    leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, arrays))
    chex.assert_equal_shape_prefix(leaves, 1)
    count = len(leaves[0])
    for start in range(0, count, size):
        rows, length = slice(start, start + size), min(size, count - start)
        yield PaddedBlock(rows, length, jax.tree.unflatten(structure, [padded(leaf[rows], size) for leaf in leaves]))


def map_blocks(function: Callable[[PyTree], PyTree], arrays: PyTree, size: int) -> PyTree:
    """Call `function` on each padded block, and concatenate its results as NumPy arrays without the padding."""
    count = len(jax.tree.leaves(arrays)[0])
    results = [jax.tree.map(np.asarray, function(block.values)) for block in padded_blocks(arrays, size)]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


@jit
def _vectorised(function: Lifted, rows: PyTree) -> PyTree:
    return jax.vmap(function)(rows)


def map_traced(function: Lifted, rows: PyTree) -> PyTree:
    """Evaluate a traced function of one point at every row, in the largest blocks that the memory budget allows."""
    size = min(budget.rows(function.program.footprint, scale=4), LARGEST_BLOCK)
    return map_blocks(partial(_vectorised, function), rows, size)


def _trace_and_map(function: Callable[[PyTree], PyTree], rows: PyTree, dtype: Any) -> PyTree:
    rows = jax.tree.map(lambda leaf: leaf.astype(dtype, copy=False) if leaf.dtype.kind == "f" else leaf, rows)
    return map_traced(lift(function, jax.tree.map(lambda leaf: leaf[0], rows)), rows)


def over_points(function: Callable[[PyTree], PyTree], points: PyTree, axes: int = 1) -> PyTree:
    """Evaluate a function of one point at points that are indexed by their first `axes` axes.

    The results are NumPy arrays. They are computed in float64 if the function can be traced in float64, and otherwise
    in JAX's default precision.
    """
    shape = np.shape(jax.tree.leaves(points)[0])[:axes]
    rows = jax.tree.map(lambda leaf: np.reshape(np.asarray(leaf), (np.prod(shape), *np.shape(leaf)[axes:])), points)
    try:
        with precision.float64():
            values = _trace_and_map(function, rows, np.float64)
    except (TypeError, ValueError):
        # An example is a `scan` whose carry starts from float32 data. An error with another cause is raised again here.
        values = _trace_and_map(function, rows, jax.dtypes.canonicalize_dtype(float))
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), values)
