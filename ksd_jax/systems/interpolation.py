"""Kernel sums in O(N) on the line and the plane, by Chebyshev interpolation on the cloud's bounding box.

A cloud becomes signed masses on a few nodes, the kernel acts between nodes, and the result is
interpolated back. This holds for any smooth kernel, the Stein kernel included. Each use is checked
against the plain sum at a few particles, so a box that has outgrown its degree is always noticed.
Reference: Fong and Darve (2009), The black-box fast multipole method, with one level.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import fft

from ksd_jax import pairwise
from ksd_jax.kernels import Gaussian, Kernel, Sum, matmul
from ksd_jax.pytree import Module, PyTree
from ksd_jax.systems import grids

_DEGREES = (8, 16, 24, 32, 40, 48, 64, 80, 96, 128, 192, 256, 384, 512)  # 0 stands for the plain pair sum
_PROBES = 4
_BLOCK_FLOATS = 2**20


class Exact(Module):
    """A kernel whose tiles take differences directly, which in low dimension is also the faster way."""

    kernel: Kernel

    def gram(self, x: Array, y: Array, exact: bool = False) -> Array:
        return self.kernel.gram(x, y, True)

    def floats_per_pair(self, dim: int) -> int:
        return max(dim, self.kernel.floats_per_pair(dim))

    def sharpness(self) -> None:
        return None


def sum_blocks(function: Callable[[Array, Array], PyTree], points: Array, weights: Array, limit: int) -> PyTree:
    """Add `function(points, weights)`, which is linear in the weights, over blocks of at most `limit` rows."""
    if len(points) <= limit:
        return function(points, weights)
    blocks = pairwise.split(points, limit)
    padded = jnp.pad(weights, (0, blocks.shape[0] * blocks.shape[1] - len(weights))).reshape(blocks.shape[:2])
    return jax.tree.map(lambda shares: shares.sum(0), lax.map(lambda block: function(*block), (blocks, padded)))


def _angles(degree: int) -> np.ndarray:
    return np.pi * (np.arange(degree) + 0.5) / degree


class Box(NamedTuple):
    """The Chebyshev points along each axis of a box, of shape (d, degree)."""

    axes: Array

    @classmethod
    def around(cls, degree: int, *clouds: Array) -> "Box":
        points = lax.stop_gradient(jnp.concatenate([cloud.reshape(-1, cloud.shape[-1]) for cloud in clouds]).T)
        lower, upper = points.min(axis=1, keepdims=True), points.max(axis=1, keepdims=True)
        centre, eps = (lower + upper) / 2, jnp.finfo(points.dtype).eps
        radius = jnp.maximum((upper - lower) / 2, eps * (degree**2 * jnp.abs(centre) + eps))  # keeps nodes distinct
        return cls(centre + radius * np.cos(_angles(degree)).astype(points.dtype))

    @property
    def nodes(self) -> Array:
        return jnp.stack(jnp.meshgrid(*self.axes, indexing="ij"), axis=-1).reshape(-1, len(self.axes))

    def _basis(self, x: Array) -> tuple[list[Array], Array]:
        """The barycentric terms along each axis, each (degree, n), and the factor that normalises them."""
        degree = self.axes.shape[1]
        signs = ((-1.0) ** np.arange(degree) * np.sin(_angles(degree))).astype(x.dtype)[:, None]
        terms, total = [], 1.0
        for axis, coordinates in zip(self.axes, x.T, strict=True):
            gaps, width = coordinates - axis[:, None], axis[0] - axis[-1]
            terms.append(signs * width / jnp.where(gaps == 0, width * jnp.finfo(x.dtype).eps ** 2, gaps))
            total *= matmul(jnp.ones(degree, x.dtype), terms[-1])  # type: ignore[assignment]
        return terms, 1 / jnp.asarray(total)

    def masses(self, y: Array, weights: Array) -> Array:
        """Masses on the nodes that integrate every polynomial of the box's degree as the cloud does."""

        def share(y: Array, weights: Array) -> Array:
            (first, *second), factor = self._basis(y)
            weights = weights * factor
            return matmul(first, (second[0] * weights).T if second else weights).ravel()

        return sum_blocks(share, y, weights, _BLOCK_FLOATS // self.axes.size)

    def interpolate(self, values: Array, x: Array) -> Array:
        """From vectors at the nodes, of shape (degree^d, p), to the rows of x."""

        def block(x: Array) -> Array:
            (first, *second), factor = self._basis(x)
            if not second:
                return (matmul(values[:, 0], first) * factor)[:, None]
            tables = values.T.reshape(-1, len(first), len(first))
            return jnp.stack([jnp.sum(first * matmul(table, second[0]), axis=0) * factor for table in tables], axis=1)

        return pairwise.map_rows(block, x, _BLOCK_FLOATS // self.axes.size)

    def gradients(self, kernel: Kernel, masses: Array) -> Array:
        """sum_b masses_b grad_1 k(node_a, node_b)."""
        if not _is_separable(kernel, len(self.axes)):
            return pairwise.gradient_sums(Exact(kernel), self.nodes, self.nodes, masses)
        gaps, total = self.axes[:, :, None] - self.axes[:, None], jnp.zeros((2, len(masses)), masses.dtype)
        for coefficient, term in kernel.terms():
            factors = jnp.exp(-term.sharpness() * gaps**2 / 2)  # type: ignore[operator]
            slopes, table = -term.sharpness() * gaps * factors, masses.reshape(gaps.shape[1:])  # type: ignore[operator]
            sides = (slopes[0], factors[1]), (factors[0], slopes[1])
            total += coefficient * jnp.stack([matmul(matmul(a, table), b.T).ravel() for a, b in sides])
        return total.T


def _is_separable(kernel: Kernel, dim: int) -> bool:
    """Whether the kernel is a sum of products over the plane's two axes."""
    return dim == 2 and all(type(term) is Gaussian for _, term in kernel.terms())


def _probe_rows(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, _PROBES).astype(int)


def _agrees(found: Array, pair: Callable[..., Array], x: Array, y: Array, weights: Array, tolerance: Any) -> Array:
    """Whether `found` is the weighted sum of `pair` over y, at the few rows of x, relative to its largest term."""
    terms = jax.vmap(lambda a: jax.vmap(pair, (None, 0), -1)(a, y))(x)
    error = jnp.abs(found - jnp.sum(terms * weights, axis=-1)).max()
    return error <= tolerance * jnp.abs(terms).max() + jnp.finfo(x.dtype).tiny


def force_tolerance(dtype: Any) -> float:
    return 32 * float(jnp.finfo(dtype).eps)


def gradient_sums(kernel: Kernel, x: Array, y: Array, weights: Array, degree: int) -> tuple[Array, Array]:
    """sum_j w_j grad_1 k(x_i, y_j), and whether it is accurate to working precision."""
    box = Box.around(degree, *((x,) if x is y else (x, y)))
    sums, rows = box.interpolate(box.gradients(kernel, box.masses(y, weights)), x), _probe_rows(len(x))
    return sums, _agrees(sums[rows], jax.grad(kernel.pair), x[rows], y, weights, force_tolerance(x.dtype))


def inner_products(kernel: Kernel, clouds: Array, degree: int, tolerance: float) -> tuple[Array, Array]:
    """The mean of k over the pairs from each two of the (R, N, d) clouds, and whether it is accurate."""
    box, weights = Box.around(degree, clouds), jnp.full(clouds.shape[1], 1 / clouds.shape[1], clouds.dtype)
    masses, probes = lax.map(lambda cloud: box.masses(cloud, weights), clouds), clouds[-1, _probe_rows(len(weights))]
    fields = pairwise.matvec(Exact(kernel), jnp.concatenate([box.nodes, probes]), box.nodes, masses.T)
    accurate = _agrees(fields[-_PROBES:, 0], kernel.pair, probes, clouds[0], weights, tolerance)
    return matmul(masses, fields[:-_PROBES]), accurate


def degree_from(least: int, kernel: Kernel, count: int, dim: int, separable: bool = True) -> int:
    """The first degree of at least `least`, or 0 if the plain sum over `count` points would be faster."""
    degree = next((degree for degree in _DEGREES if degree >= least), 0)
    between_nodes = degree**3 / 2 if separable and _is_separable(kernel, dim) else degree ** (2 * dim)
    per_point = 2 * _PROBES + dim * degree + (dim - 1) * degree**2 / 16  # in evaluations of the kernel
    return degree if dim <= 2 and count * per_point + between_nodes < count**2 / 1.5 else 0


def needed_degree(kernel: Kernel, points: np.ndarray, tolerance: float) -> int:
    """A first guess, from the decay of the kernel's Chebyshev series across a box a little wider than the points."""
    if points.shape[1] > 2:
        return _DEGREES[-1] + 1
    centre, radius = (points.max(0) + points.min(0)) / 2, 0.6 * np.ptp(points, axis=0)
    line = np.cos(_angles(2 * _DEGREES[-1]))[:, None]
    partners = centre + radius * np.array([0.1, 0.7])[:, None, None]
    lines = centre + radius * np.eye(len(centre))[:, None, None] * line
    series = np.abs(fft.dct(grids.pair_values(Sum(kernel.terms()), lines, partners))).max(axis=(0, 1))
    slopes = series * np.arange(len(series))
    floor = max(
        tolerance * slopes.max(), 8 * slopes[_DEGREES[-1] :].max() * (slopes[-64:].max() < 1e-11 * slopes.max())
    )
    return int(np.flatnonzero(~(slopes <= floor)).max(initial=0)) + 1
