"""Work divided among the devices of the mesh that `jax.set_mesh` has made current.

Arrays are whole on every device before and after each function here, so no other code knows of the
mesh, and no size has to be a multiple of it. Without a mesh, each function is a plain call.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from ksd_jax.core.pytree import PyTree, is_concrete


def _free_axes() -> tuple[Any, ...]:
    """The axes that no enclosing `shard_map` has divided already."""
    mesh = jax.sharding.get_abstract_mesh()
    return () if mesh.manual_axes else mesh.axis_names


def count() -> int:
    """How many devices share the work."""
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in _free_axes())


def _on_each(compute: Callable[..., PyTree], combine: Callable[..., PyTree], *args: PyTree) -> PyTree:
    axes, whole = _free_axes(), PartitionSpec()
    program = lambda *args: combine(compute(lax.axis_index(axes), *args), axes)
    return jax.shard_map(program, in_specs=whole, out_specs=whole, check_vma=False)(*args)


def add_shares(compute: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """The sum of `compute(index, *args)` over `range(count())`, each device computing its own term.

    Here and below, traced arrays must come as arguments: `shard_map` cannot retype those in a closure.
    """
    return compute(0, *args) if count() == 1 else _on_each(compute, lax.psum, *args)


def map_shares(function: Callable[..., PyTree], rows: PyTree, *args: PyTree) -> PyTree:
    """`function(rows, *args)`, each device taking one block of the rows. The last row fills the last block."""
    if count() == 1:
        return function(rows, *args)
    total = len(jax.tree.leaves(rows)[0])
    size = -(-total // count())

    def share(index: Array, rows: PyTree, *args: PyTree) -> PyTree:
        own = jnp.minimum(index * size + jnp.arange(size), total - 1)
        return function(jax.tree.map(lambda array: array[own], rows), *args)

    blocks = _on_each(share, lax.all_gather, rows, *args)
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:total], blocks)


def gathered(array: Array) -> Array:
    """A user's array, whole on every device that holds a part of it."""
    if is_concrete(array):
        if array.is_fully_replicated:
            return array
        return jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec()))  # type: ignore[attr-defined]
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else array


def agreed(value: float) -> float:
    """The first process's value. Processes that share a mesh must base their decisions on the same numbers."""
    mesh = jax.sharding.get_mesh()
    if mesh.empty or not mesh.is_multi_process:
        return value
    with jax.set_mesh(None):
        return float(multihost_utils.broadcast_one_to_all(np.float32(value)))
