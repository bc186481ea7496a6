"""The weighted sum over all pairs, with its gradient from the same pass."""

import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ksd_jax import devices
from ksd_jax.kernels import matmul
from ksd_jax.kernels.factored import UNROLL, Factored, middle
from ksd_jax.pairwise.tiles import (
    Pairs,
    either,
    fuses,
    guarded,
    join,
    positions,
    split,
    split_weights,
    tile_limit,
    too_wide,
)
from ksd_jax.pytree import PyTree


class Symmetric(Pairs, Protocol):
    """Pairs that `total` can sum."""

    def factored(self, dim: int) -> Factored | None: ...


def _walk(visit: Callable[..., PyTree], totals: PyTree, count: int, share: Any, shares: int) -> PyTree:
    """Fold `visit(totals, i, j, multiplicity)` over one share of the unordered pairs of `count` tiles."""
    if count == 1:
        return visit(totals, 0, 0, 1)
    steps, tiles = count * (count + 1) // 2, np.uint32(count)

    def step(turn: Array, totals: PyTree) -> PyTree:
        # Walking the wrapped diagonals meets each unordered pair exactly once.
        index = (turn * shares + share).astype(np.uint32)
        offset, i = lax.div(index, tiles), lax.rem(index, tiles)
        multiplicity = jnp.where(offset == 0, 1, 2)
        return visit(
            totals, i, lax.rem(i + offset, tiles), multiplicity * (index < steps) if steps % shares else multiplicity
        )

    return lax.fori_loop(0, -(-steps // shares), jax.checkpoint(step, prevent_cse=False), totals)


def _add_at(totals: PyTree, index: Any, multiplicity: Any, shares: PyTree) -> PyTree:
    add = lambda total, share: lax.dynamic_update_index_in_dim(total, total[index] + multiplicity * share, index, 0)
    return jax.tree.map(add, totals, shares)


def _sweep(walk: Callable[..., PyTree], inputs: PyTree, limit: int, wanted: list[bool], exact: bool) -> PyTree:
    """The sum of any pair function, and by autodiff its gradient in each wanted leaf of the inputs."""
    pairs, points, weights = inputs
    tiles = (split(points, limit), split_weights(weights, limit))
    leaves, structure = jax.tree.flatten((pairs, *tiles))
    num_shared, count = len(jax.tree.leaves(pairs)), len(tiles[1])
    active = [k for k, flag in enumerate(wanted) if flag]

    def tile_sum(rows: dict[int, Array], columns: dict[int, Array], i: Any, j: Any) -> Array:
        def assemble(given: dict[int, Array], index: Any) -> PyTree:
            return jax.tree.unflatten(structure, [given.get(k, take(k, index)) for k in range(len(leaves))])

        (pairs, x, w), (_, y, v) = assemble(rows, i), assemble(columns, j)
        return jnp.sum(w * jnp.sum(pairs.gram(x, y, exact) * v, axis=1))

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
            elif count == 1:  # by symmetry, which lets the compiler drop the sums for the columns
                updated[k] = 2 * by_row[k][None]
            else:
                updated[k] = _add_at(_add_at(gradient, i, multiplicity, by_row[k]), j, multiplicity, by_column[k])
        return _add_at(values, i, multiplicity, value), updated

    zeros = jnp.zeros(count, weights.dtype), {k: jnp.zeros_like(leaves[k]) for k in active}
    values, gradients = walk(visit, zeros, count)
    return jnp.sum(values), [gradients[k] if k < num_shared else join(gradients[k], len(weights)) for k in active]


def _factored_sweep(
    walk: Callable[..., PyTree], inputs: PyTree, limit: int, differentiate: bool
) -> tuple[Array, PyTree]:
    """The same for a factored function and the gradient in the points alone, several times faster.

    Factors are built once, outside the loop. The products that carry a tile's derivative back to them
    have the tile as their right operand: XLA would transpose it in any other order, at ten times the cost.
    """
    pairs, points, weights = inputs
    form, tiles, masses = (
        pairs.factored(positions(points).shape[-1]),
        split(points, limit),
        split_weights(weights, limit),
    )
    exact_values = too_wide(pairs, points)
    exact_gradients = weights.dtype == np.float32 and too_wide(pairs, points, for_gradients=True)

    factors = lambda points: form.factors(jax.tree.map(jnp.subtract, points, middle(points)), points)
    sides, pull_back = jax.vjp(factors, points)
    left, right = split(sides, limit)
    right = jax.tree.map(jnp.matrix_transpose, right)
    weighted_left = jax.tree.map(lambda blocks: blocks.mT * masses[:, None], left)
    weighted_right = jax.tree.map(lambda blocks: blocks * masses[:, None], right)

    def visit(totals: PyTree, i: Any, j: Any, multiplicity: Any) -> PyTree:
        own = lambda: [jax.tree.map(operator.itemgetter(k), tiles) for k in (i, j)]

        def products(exact: bool) -> PyTree:
            if exact:
                return form.exact_products(*own(), UNROLL)
            return jax.tree.map(lambda a, b: matmul(a[i], b[j]), left, right)

        tile, derivative = jax.vjp(form.combine, either(exact_values, products))
        values = _add_at(totals[0], j, multiplicity, matmul(masses[i][None], tile)[0])
        if not differentiate:
            return values, totals[1]
        (slopes,) = derivative(jnp.ones_like(tile))

        def carry_back(exact: bool) -> PyTree:
            """The rows' and the columns' shares of the gradient, each in the factors and in the points."""
            by_factor, by_point = jax.tree.map(lambda blocks: jnp.zeros_like(blocks[0]), (right, tiles))
            if exact:
                weighted = jax.tree.map(lambda slope: masses[i][:, None] * slope * masses[j], slopes)
                rows, columns = jax.vjp(partial(form.exact_products, unroll=1), *own())[1](weighted)
                return by_factor, rows, by_factor, columns
            columns = jax.tree.map(lambda a, slope: matmul(a[i], slope), weighted_left, slopes)
            if len(masses) == 1:  # by symmetry, the rows give as much again
                return by_factor, by_point, jax.tree.map(lambda sums: 2 * sums, columns), by_point
            rows = jax.tree.map(lambda b, slope: matmul(b[j], slope.T), weighted_right, slopes)
            return rows, by_point, columns, by_point

        # The totals stay outside the branches, which would copy them.
        shares, (by_left, by_right, by_point) = either(exact_gradients, carry_back), totals[1]
        by_left, by_point = _add_at((by_left, by_point), i, multiplicity, shares[:2])
        return values, (by_left, *_add_at((by_right, by_point), j, multiplicity, shares[2:]))

    zeros = jax.tree.map(jnp.zeros_like, (masses, (right, right, tiles) if differentiate else None))
    values, sums = walk(visit, zeros, len(masses))
    if not differentiate:
        return jnp.sum(values * masses), ()
    by_factor = jax.tree.map(lambda blocks: (blocks * masses[:, None]).mT, sums[:2])
    gradients = jax.tree.map(jnp.add, *pull_back(join(by_factor, len(weights))), join(sums[2], len(weights)))
    return jnp.sum(values * masses), gradients


def _guarded_sweep(tile_size: int | None, inputs: PyTree, wanted: list[bool]) -> tuple[Array, list[Array]]:
    """The sum, and its gradient in each leaf of the inputs that is wanted."""
    pairs, points, weights = inputs
    shares = devices.count() if len(weights) > 1 else 1
    of_points = wanted[len(jax.tree.leaves(pairs)) : -1]
    factored = sum(wanted) == sum(of_points) and pairs.factored(positions(points).shape[-1]) and not fuses(points)

    def one_share(exact: bool, share: Any, inputs: PyTree) -> tuple[Array, list[Array]]:
        limit = min(tile_limit(pairs, points, exact, tile_size), -(-len(weights) // shares))
        walk = partial(_walk, share=share, shares=shares)
        if not factored:
            return _sweep(walk, inputs, limit, wanted, exact)
        value, gradients = _factored_sweep(walk, inputs, limit, any(wanted))
        return value, list(itertools.compress(jax.tree.leaves(gradients), of_points))

    def compute(exact: bool) -> tuple[Array, list[Array]]:
        return one_share(exact, 0, inputs) if shares == 1 else devices.add_shares(partial(one_share, exact), inputs)

    return compute(False) if factored else guarded(pairs, points, compute)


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


def total(pairs: Symmetric, points: PyTree, weights: Array, *, tile_size: int | None = None) -> Array:
    """sum_ij w_i w_j k(x_i, x_j), differentiable in all three arguments, in either mode, to any order."""
    return _total(tile_size, (pairs, points, weights))
