"""Sums of a smooth radial kernel, or of its Stein kernel, in O(N) time in up to three dimensions.

The weights of the points are spread onto a regular grid with B-splines, convolved with the kernel by FFT, and
interpolated back to the points. This is the smooth particle-mesh method of Essmann et al. (1995). For a Stein kernel,
the Stein operator (s + grad) is applied to the splines that spread the weights, and to the convolved field. That takes
d fields, one for each component of the operator, and one for their divergence.

The spacing of the grid is a known fraction of the kernel's length scale, so the accuracy does not depend on the cloud.
The grid is centred on the bulk of the cloud. Points outside it, called outliers, are summed directly by tiles, at a
cost of O(N) each. If there would be many, a wide grid takes over. It has more nodes, and it may be too coarse for the
kernel's peak. `splitting` then leaves a remainder of short range, which is summed over neighbouring tiles.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import fft

from ksd_jax.core import budget
from ksd_jax.core.pytree import PyTree
from ksd_jax.kernels import PairFunction, Sum, matmul
from ksd_jax.pairwise import neighbours, splines, splitting
from ksd_jax.pairwise.convolution import convolved
from ksd_jax.pairwise.splitting import Level
from ksd_jax.pairwise.tiles import any_in_batch, either, map_rows, positions

_SIDES = {1: (256, 1024), 2: (96, 1024), 3: (48, 80)}  # By dimension, the fewest and the most nodes along an axis.
_WIDEST = {1: splitting.LONGEST, 2: 2048, 3: 256}  # The most for a wide grid, limited by rounding and memory.
_WIDE_NODES = 24  # The nodes of a wide grid for each point, which balance the costs of its FFT and of the remainder.
# The cost model, in units of one pair of the direct sum. The grid has a cost for each point, for each node that a
# point's spline covers, and for each node of the zero-padded FFT. Its fixed cost is far larger on an accelerator.
_POINT_COST, _SPLINE_COST, _FFT_COST, _FIXED_COST, _LAUNCH_COST = 200, 2.5, 25, 2e6, 2.5e8
# The cost of a pair within reach relative to a pair with an outlier, allowing for the other pairs of the same tiles.
_REMAINDER_COST = 7
_GAIN = 2  # The smallest predicted speed-up that justifies compiling the grid as well as the tiles.
_WIDE_GAIN = 500  # The smallest direct sum, in fixed costs, that justifies compiling a wide grid too.
_SAMPLE = 1024  # The most points that are used to locate the bulk of the cloud.


def _coefficients(pairs: Any) -> list[Any]:
    return [coefficient for coefficient, _ in pairs.stationary().terms]


def _kernels(pairs: Any) -> list[Any]:
    return [kernel for _, kernel in pairs.stationary().terms]


class Plan(NamedTuple):
    """The grids for one sum, one for each term of the kernel.

    Attributes:
        side: The number of nodes along each axis, which is the same for all the grids.
        levels: For each term, the level that needs no remainder.
        wide_side: The side of the wide grids, or 0 if they are not worth compiling.
        most_outliers: The share of outliers beyond which the wide grids are cheaper.
    """

    side: int
    levels: tuple[Level, ...]
    wide_side: int
    most_outliers: float


def plan(pairs: PairFunction, x: PyTree, y: PyTree, columns: int = 1, uses: float = 1) -> Plan | None:
    """The grids for a sum between two clouds, or None if the tiles are faster or no grid is accurate enough.

    `columns` is the number of weights per point. `uses` is the number of direct sums that one convolution replaces.
    """
    (rows, dim), count, dtype = positions(x).shape, len(positions(y)), positions(x).dtype
    if dim > 3 or (form := pairs.stationary()) is None:
        return None
    touched, (fewest, most) = splines.order(dtype) ** dim, _SIDES[dim]
    points, direct = (rows + count) / 2, rows * count * uses
    channels, fixed = columns * (dim if form.scores else 1), _FIXED_COST if budget.on_cpu() else _LAUNCH_COST
    # At this side, the FFT takes about a quarter of the time.
    affordable = (points * touched * _SPLINE_COST / (3 * _FFT_COST)) ** (1 / dim) / 2
    side = fft.next_fast_len(int(np.clip(affordable, fewest * splines.order(dtype) / 8, most)), real=True)
    transforms = lambda side: len(form.terms) * channels * (2 * side) ** dim * _FFT_COST
    cost = len(form.terms) * points * (_POINT_COST + channels * touched * _SPLINE_COST) + transforms(side)
    if _GAIN * (cost + fixed) > direct:
        return None
    levels = tuple(splitting.finest(jax.tree.structure(kernel), dtype) for kernel in _kernels(pairs))
    if not all(levels):
        return None
    wide_side = fft.next_fast_len(int(np.clip((_WIDE_NODES * points) ** (1 / dim), side, _WIDEST[dim])), real=True)
    is_worthwhile = not form.is_fitted and direct > max(_WIDE_GAIN * fixed, _GAIN * transforms(wide_side))
    return Plan(side, levels, wide_side * is_worthwhile, transforms(wide_side) / direct)  # type: ignore[arg-type]


def placed(plan: Plan, pairs: PairFunction, points: PyTree, compute: Callable[["PlacedGrid"], PyTree]) -> PyTree:
    """Call `compute` with the grids that suit the cloud. If there are wide ones, both cases are compiled."""
    box = PlacedGrid.over(plan.side, plan.levels, pairs, points)
    is_wide = plan.wide_side > 0 and any_in_batch(jnp.mean(~box.holds(points), dtype=float) > plan.most_outliers)
    return either(is_wide, lambda is_wide: compute(_wide(plan, pairs, points) if is_wide else box))


def _wide(plan: Plan, pairs: PairFunction, points: PyTree) -> "PlacedGrid":
    """The wide grids at the spacing that leaves the least direct work, for the outliers and the remainder together."""
    x, kernels = lax.stop_gradient((positions(points), _kernels(pairs)))
    ladders = [splitting.ladder(jax.tree.structure(kernel), x.dtype) for kernel in kernels]
    spacings = [
        kernel.length_scale / jnp.asarray(ladder.density) for kernel, ladder in zip(kernels, ladders, strict=True)
    ]
    least, some = jnp.min(jnp.stack([own[0] for own in spacings])), x[:: -(-len(x) // _SAMPLE)]
    distances = jnp.linalg.norm((some[::2, None] - some[1::2]) / least, axis=-1) * least

    def at(factor: Array) -> PlacedGrid:
        rungs = (jnp.sum(own[:-1] < 0.99 * factor * least) for own in spacings)
        levels = tuple(Level(*(jnp.asarray(field)[k] for field in own)) for own, k in zip(ladders, rungs, strict=True))
        return PlacedGrid.over(plan.wide_side, levels, pairs, points)

    def cost(factor: Array) -> Array:
        box: Any = at(factor)
        outside, close = (jnp.mean(flags, dtype=x.dtype) for flags in (~box.holds(points), distances < box.reach))
        adjacent = 3 ** x.shape[1] * neighbours.tile_limit() / len(x)  # However short the reach, these tiles touch.
        return 2 * outside + _REMAINDER_COST * close + jnp.where(box.reach > 0, adjacent, 0)

    factors = jnp.asarray(splitting.COARSENING ** np.arange(splitting.NUM_LEVELS), x.dtype)
    return at(factors[jnp.argmin(lax.map(cost, factors))])


class PlacedGrid(NamedTuple):
    """Grids with one `Level` for each term of the kernel, centred on a cloud."""

    side: int
    levels: tuple[Level, ...]
    centre: Array
    radius: Array  # Half the side of the cube that the grids of all the terms cover.
    reach: Array | None  # The range of the remainder, or None if it is known that there is none.

    @classmethod
    def over(cls, side: int, levels: tuple[Level, ...], pairs: Any, points: PyTree) -> "PlacedGrid":
        """Centre the grids on the bulk of the cloud or, along an axis where that does not fit, on its median."""
        x, terms = lax.stop_gradient(positions(points)), zip(_kernels(pairs), levels, strict=True)
        spacings = lax.stop_gradient(
            jnp.asarray([kernel.length_scale / level.density for kernel, level in terms], x.dtype)
        )
        radius, reaches = (side - splines.order(x.dtype) - 2) / 2 * jnp.min(spacings), [own.reach for own in levels]
        reach = jnp.max(spacings * jnp.stack(reaches)) if isinstance(reaches[0], Array) else None
        some = jnp.sort(x[:: -(-len(x) // _SAMPLE)], axis=0)
        low, median, high = (some[int(level * (len(some) - 1))] for level in (0.002, 0.5, 0.998))
        return cls(side, levels, jnp.where(high - low < 2 * radius, (low + high) / 2, median), radius, reach)

    def remainder(self, pairs: Any) -> PairFunction:
        """The part of the pair function that the grids leave out."""
        parts = map(splitting.Remainder.of, _kernels(pairs), self.levels)
        return pairs.stationary().rebuilt(Sum(tuple(zip(_coefficients(pairs), parts, strict=True))))

    def holds(self, points: PyTree) -> Array:
        """For each point, whether it lies inside the grid."""
        return jnp.all(jnp.abs(positions(points) - self.centre) <= self.radius, axis=1)

    def outliers_first(self, points: PyTree) -> tuple[Array, Array]:
        """A permutation that moves the points outside the grid to the front, and the number of those points.

        If there is a remainder, it also puts the other points next to their neighbours.
        """
        outside = ~self.holds(points)
        if self.reach is not None:
            unit = lax.stop_gradient(positions(points) - self.centre) / (2 * self.radius) + 0.5
            keys = jnp.where(outside, -1, neighbours.hilbert_keys(unit))
            return jnp.argsort(keys, stable=False).astype(jnp.int32), jnp.sum(outside, dtype=jnp.int32)
        index, earlier = lax.iota(jnp.int32, len(outside)), jnp.cumsum(outside, dtype=jnp.int32)
        ranks = jnp.where(outside, earlier - 1, earlier[-1] + index - earlier)
        return jnp.zeros_like(index).at[ranks].set(index, unique_indices=True), earlier[-1]

    def _scaled(self, points: PyTree, spacing: Any) -> Array:
        """The offsets from the centre, in units of the spacing. Coordinates outside the grid are set to zero.

        That keeps the indices in range. The caller gives such points weight zero and ignores their results.
        """
        offsets = positions(points) - self.centre
        return jnp.where(jnp.abs(offsets) <= self.radius, offsets, 0) / spacing

    def _masses(self, spacing: Any, y: PyTree, scores: Array | None, weights: Array) -> Array:
        """Spread the weights of the points y onto the nodes. With scores, the Stein operator is applied as well."""
        z = self._scaled(y, spacing)
        if scores is None:
            return splines.spread(z, weights, None, self.side)
        return splines.spread(z, weights, spacing * scores, self.side) / spacing

    def _read(self, field: Array, spacing: Any, x: PyTree, scores: Array | None) -> Array:
        """Interpolate a field at the points x. With scores, apply the Stein operator to it and its divergence."""
        z = self._scaled(x, spacing)

        def block(rows: tuple[Array, Array | None]) -> Any:
            z, scores = rows
            values = splines.derivatives(0, field, z).reshape(len(z), -1)
            if scores is None:
                return values
            *components, divergence = jnp.split(values, z.shape[1] + 1, axis=1)
            return sum((scores[:, k, None] * own for k, own in enumerate(components)), divergence / spacing)

        return map_rows(block, (z, scores), splines.block_rows(z, field.shape[-1]))

    def _terms(self, readers: Any, x: PyTree, sources: Any, y: PyTree, weights: Array) -> list[Array]:
        """For each term, without its coefficient, the field that `sources` spreads from y and `readers` reads at x."""
        reading, spreading, terms = readers.stationary(), sources.stationary(), []
        x_scores, y_scores = (form.scores and form.scores(z) for form, z in ((reading, x), (spreading, y)))
        for (_, reader), (_, source), level in zip(reading.terms, spreading.terms, self.levels, strict=True):
            masses = self._masses(source.length_scale / level.density, y, y_scores, weights)
            field = convolved(level, masses, with_divergence=x_scores is not None)
            terms.append(self._read(field, reader.length_scale / level.density, x, x_scores))
        return terms

    def matvec(self, pairs: PairFunction, x: PyTree, y: PyTree, weights: Array) -> Array:
        """sum_j k(x_i, y_j) w_j without the remainder, which is valid for the x_i inside the grid.

        The weights have shape (m,) or (m, p), and must be zero for the y_j outside the grid.
        """
        terms = self._terms(pairs, x, pairs, y, weights.reshape(len(weights), -1))
        total: Any = sum(c * sums for c, sums in zip(_coefficients(pairs), terms, strict=True))
        return total.reshape(-1, *weights.shape[1:])

    def inner_products(self, pairs: Any, clouds: Array, weights: Array) -> Any:
        """The (R, R) weighted sums over pairs between the (R, N, d) clouds. All points must be inside the grid."""
        form = pairs.stationary()

        def of_term(kernel: Any, level: Level) -> Array:
            def spread(cloud: tuple[Array, Array]) -> Array:
                scores = form.scores(cloud[0]) if form.scores else None
                return self._masses(kernel.length_scale / level.density, cloud[0], scores, cloud[1][:, None])

            masses = lax.map(spread, (clouds, weights))
            row = lambda own: matmul(masses.reshape(len(clouds), -1), convolved(level, own).ravel())
            return lax.map(row, masses)

        terms = zip(form.terms, self.levels, strict=True)
        return sum(coefficient * of_term(kernel, level) for (coefficient, kernel), level in terms)

    def total(self, moving: PyTree, fixed: PyTree) -> tuple[Any, Any]:
        """From two equal copies of `(pairs, points, weights)`, a surrogate for sum_ij w_i w_j k_ij, and that sum.

        The surrogate's gradient in the first copy is the sum's. By symmetry that is twice the gradient with the field
        held fixed, so it needs no second convolution.
        """
        (pairs, points, weights), (sources, y, masses) = moving, fixed
        halves = [jnp.sum(weights * sums[:, 0]) for sums in self._terms(pairs, points, sources, y, masses[:, None])]
        first, second = (sum(map(operator.mul, _coefficients(copy), halves)) for copy in (pairs, sources))
        return first + second, second
