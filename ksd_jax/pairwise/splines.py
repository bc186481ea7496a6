"""Cardinal B-splines on a regular grid: spreading weights onto it, interpolating from it, and a kernel's spectrum.

Positions are measured from the middle node, in units of the grid's spacing. A field is an array of values at the nodes,
of shape (side, ..., side, channels).
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from numpy.polynomial import Polynomial
from scipy import fft, interpolate

from ksd_jax.core import budget
from ksd_jax.core.process import isolated
from ksd_jax.pairwise.tiles import split, split_weights

_GROUP = 2**14  # The points whose masses are added into one running total, unless the grid is far larger.


def order(dtype: Any) -> int:
    """The order of the B-spline, which is the number of nodes that it covers along each axis."""
    return 14 if dtype == np.float64 else 8


def _cardinal(width: int) -> interpolate.BSpline:
    return interpolate.BSpline.basis_element(np.arange(width + 1) - width / 2, extrapolate=False)


@functools.cache
def _pieces(width: int, derivatives: int) -> np.ndarray:
    """The weight of each node, and its derivatives, as polynomials in a point's offset from the middle of its cell.

    The coefficients have the axes (power, derivative, node).
    """
    middles, spline = (width - 1) / 2 - np.arange(width), _cardinal(width)
    taylor = np.array([spline(middles, power) / math.factorial(power) for power in range(width)])
    rows = [[Polynomial(column).deriv(k).coef for column in taylor.T] for k in range(derivatives + 1)]
    return np.array([[np.pad(row, (0, width - len(row))) for row in nodes] for nodes in rows]).transpose(2, 0, 1)


def _weights(z: Array, side: int, derivatives: int) -> tuple[Array, Array]:
    """The first node that each point's spline covers, and the spline's weights with their derivatives.

    The shapes are (n, d) and (n, d, derivatives + 1, order).
    """
    width, cells = order(z.dtype), lax.stop_gradient(jnp.floor(z))
    offsets, (*rest, weights) = (z - cells - 0.5)[..., None, None], _pieces(width, derivatives).astype(z.dtype)
    for coefficient in reversed(rest):
        weights = weights * offsets + coefficient
    return cells.astype(jnp.int32) + (side // 2 + 1 - width // 2), weights


def block_rows(z: Array, channels: int) -> int:
    return budget.rows(order(z.dtype) ** z.shape[1] * channels)


def spread(z: Array, weights: Array, scores: Array | None, side: int) -> Array:
    """Spread weighted points onto the grid. This is the transpose of interpolation at the points.

    The result has one channel for each column of `weights`. With scores it has d times as many, one for each component
    of the Stein operator (s + grad). Every position must be at least `order / 2` nodes from the edges.
    """
    (dim, width), channels = (z.shape[1], order(z.dtype)), weights.shape[1] * (1 if scores is None else z.shape[1])
    strides = (channels * side ** np.arange(dim - 1, -1, -1)).astype(np.int32)
    lines = (np.indices((width,) * (dim - 1) + (1,)).reshape(dim, -1).T @ strides).astype(np.int32)

    @partial(jax.checkpoint, prevent_cse=False)
    def stencils(z: Array, scores: Array | None, masses: Array) -> tuple[Array, Array]:
        # The tensor-product spline is built one axis at a time. The first row of `parts` holds the coefficient of its
        # value, and each other row holds the coefficient of its derivative along one axis.
        operator: Any = np.eye(2, 1, dtype=z.dtype)[None]
        if scores is not None:
            operator = scores[:, None] * np.eye(1 + dim, 1, dtype=z.dtype) + np.eye(1 + dim, dim, -1, z.dtype)
        parts = (operator[..., None] * masses[:, None, None]).reshape(len(z), -1, channels)
        first, weights = _weights(z, side, 1)
        for axis in range(dim - 1, -1, -1):
            # The last row belongs to the derivative along this axis. `mixing` adds it into the first row.
            count = parts.shape[1]
            mixing = np.zeros((2, max(count - 1, 2 if axis else 1), count), z.dtype)
            mixing[0], mixing[1, 0, -1] = np.eye(*mixing.shape[1:]), 1
            terms = jnp.sum(weights[:, axis, :, None, :, None] * mixing[:, :, None], axis=1)
            # XLA stores the result of an einsum. It would recompute an elementwise form for each node of the first
            # axis.
            if axis > 0:
                parts = jnp.einsum("btis,bsk->btik", terms, parts, precision="highest").reshape(*terms.shape[:2], -1)
            else:
                parts = sum(terms[:, 0, :, k, None] * parts[:, None, k] for k in range(count))
        return (jnp.sum(first * strides, axis=1, dtype=jnp.int32)[:, None] + lines).reshape(-1, 1), parts

    def add(field: Array, block: tuple[Array, ...]) -> tuple[Array, None]:
        # The values are scattered as contiguous runs of nodes, which XLA vectorises, and not as d-dimensional boxes.
        starts, values = stencils(*block)
        numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
        return lax.scatter_add(field, starts, values.reshape(len(starts), -1), numbers, mode="promise_in_bounds"), None

    # Each group of points is summed separately. In a single running total, small weights would be lost to rounding.
    empty, size = jnp.zeros(side**dim * channels, z.dtype), max(_GROUP, side**dim // 64)
    limit = min(block_rows(z, channels), size)

    def add_group(field: Array, group: tuple[Array, ...]) -> tuple[Array, None]:
        return field + lax.scan(add, empty, (*split(group[:2], limit), split_weights(group[2], limit)))[0], None

    field = lax.scan(add_group, empty, (*split((z, scores), size), split_weights(weights, size)))[0]
    return field.reshape((side,) * dim + (channels,))


def _read(highest: int, field: Array, z: Array) -> Array:
    (count, dim), width, channels = z.shape, order(z.dtype), field.shape[-1]
    first, weights = _weights(z, len(field), highest)
    numbers = lax.GatherDimensionNumbers(tuple(range(1, dim + 1)), (), tuple(range(dim)))
    window, steps = (width,) * (dim - 1) + (width * channels,), np.array([1] * (dim - 1) + [channels], np.int32)
    values: Any = lax.gather(
        field.reshape(*field.shape[:-2], -1), first * steps, numbers, window, mode="promise_in_bounds"
    )
    for axis in range(dim):
        values = values.reshape(count, (highest + 1) ** axis, width, -1)
        values = sum(weights[:, None, axis, :, node, None] * values[:, :, None, node] for node in range(width))
    return values.reshape(count, *(highest + 1,) * dim, channels)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def derivatives(highest: int, field: Array, z: Array) -> Array:
    """Evaluate the spline with the coefficients `field` at the rows of z, with its partial derivatives.

    The result has shape (n, highest + 1, ..., highest + 1, channels). Each of the d middle axes runs over the order of
    the derivative along one coordinate.
    """
    return _read(highest, field, z)


@partial(derivatives.defjvp, symbolic_zeros=True)
@isolated
def _derivatives_jvp(highest: int, primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    # The derivative with respect to z comes from evaluating one more order in the same pass over the field. That is
    # several times cheaper than automatic differentiation of `_read` in reverse mode.
    (field, z), dim = primals, primals[1].shape[1]
    more = derivatives(highest + 1, field, z)
    shifted = lambda axis: more[:, *(slice(int(k == axis), highest + 1 + (k == axis)) for k in range(dim))]
    change: Any = jnp.zeros_like(value := shifted(None))
    if not isinstance(tangents[1], SymbolicZero):
        change = sum(shifted(axis) * tangents[1][:, axis].reshape(-1, *(1,) * (dim + 1)) for axis in range(dim))
    return value, change if isinstance(tangents[0], SymbolicZero) else change + _read(highest, tangents[0], z)


def interpolated(nodes: np.ndarray, values: np.ndarray, at: np.ndarray, dtype: Any) -> np.ndarray:
    """Evaluate the spline that takes the rows of `values` at the nodes, on the host."""
    return interpolate.make_interp_spline(nodes, values, order(dtype) - 1)(at)


def spectra(kernels: Callable[[np.ndarray], np.ndarray], side: int, dtype: Any) -> np.ndarray:
    """The spectra of kernels on a line of twice the side, with one row per frequency and one column per kernel.

    Each is the FFT of the coefficients of the spline that interpolates the kernel in both of its arguments. It is
    computed in float64 on the host, because rounding errors in the kernel's values would ruin the third derivative.
    """
    width = order(dtype)
    # The kernels are sampled beyond the grid, far enough that the truncation does not affect the coefficients.
    reach = side + 3 * width**2 // 4
    lags = lambda half: fft.ifftshift(np.arange(-half, half))
    # The Fourier transform of the spline's values at the integers. As a sum of positive aliases it has no cancellation.
    symbol = np.sum(np.sinc(fft.rfftfreq(2 * reach)[:, None] + lags(width)) ** (2 * width), axis=1)
    coefficients = fft.irfft(fft.rfft(kernels(lags(reach)), axis=0) / symbol[:, None], axis=0)
    return fft.fft(coefficients[lags(side)], axis=0)
