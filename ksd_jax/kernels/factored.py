"""Pair functions that are elementwise in a few inner products, so that a tile is a few matrix products.

Points are `x` for a plain kernel and `(x, scores)` for a Stein kernel, with rows as points.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ksd_jax.core.pytree import Module, PyTree, Scalar, static

matmul = partial(jnp.matmul, precision="highest")  # GPUs would otherwise round float32 to ten bits
UNROLL = 6
_ONES = -2  # the column of ones in a right factor with an offset


class Factored(Module):
    """k(x_i, y_j) = combine(left(x_i) . right(y_j)), where each side is a pytree of factors."""

    def factors(self, centred: PyTree, points: PyTree) -> tuple[PyTree, PyTree]:
        """The left and the right factors, each (..., k). `centred` is `points` less a point in their midst."""
        raise NotImplementedError

    def combine(self, products: PyTree) -> Array:
        raise NotImplementedError

    def exact_products(self, x: PyTree, y: PyTree, unroll: int) -> PyTree:
        """The same products from differences of coordinates, which cancel nothing."""
        raise NotImplementedError

    def with_slopes(self, products: PyTree) -> tuple[Array, PyTree]:
        """`combine`, and its derivative in each product."""
        values, derivative = jax.vjp(self.combine, products)
        return values, derivative(jnp.ones_like(values))[0]

    def value_sums(self, values: Array, weights: Array, slope_sums: PyTree) -> Array:
        """`values @ weights`. It may come from `slope_sums`, each slope times its weighted right factor."""
        return matmul(values, weights)

    def gram(self, x: PyTree, y: PyTree, exact: bool) -> Array:
        if exact:
            return self.combine(self.exact_products(x, y, UNROLL))
        centre = middle(x)
        (left, _), (_, right) = (self.factors(jax.tree.map(jnp.subtract, z, centre), z) for z in (x, y))
        return self.combine(jax.tree.map(lambda a, b: matmul(a, b.T), left, right))


def middle(points: PyTree) -> PyTree:
    """Products are taken about this point, so that an offset does not swamp the differences."""

    def rounded_mean(array: Array) -> Array:
        # Unless it is rounded here, a fused multiply-add gives each of its uses a slightly different centre.
        kind = jnp.finfo(array.dtype)
        return lax.reduce_precision(jnp.mean(lax.stop_gradient(array), axis=0), kind.nexp, kind.nmant - 1)

    return jax.tree.map(rounded_mean, points)


def coordinate_sums(summands: Callable[..., list[Array]], *arrays: Array, unroll: int) -> list[Array]:
    """Sum `summands(*rows)` over the leading axis. Unrolled rounds fuse into one pass, and take longer to compile."""
    add = lambda totals, rows: (list(map(jnp.add, totals, summands(*rows))), None)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(summands, *(array[0] for array in arrays)))
    return lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, arrays, unroll=min(unroll, len(arrays[0])))[0]


def _exact_stein_products(x: tuple[Array, Array], y: tuple[Array, Array], scale: Scalar, unroll: int) -> list[Array]:
    """scale |x - y|^2, s_x . s_y and (s_x - s_y) . (x - y). Scaling before squaring keeps gradients in range."""
    root = scale**0.5

    def summands(x: Array, s: Array, y: Array, t: Array) -> list[Array]:
        gaps = x[:, None] - y
        return [(root * gaps) ** 2, s[:, None] * t, (s[:, None] - t) * gaps]

    return coordinate_sums(summands, *(array.T for array in (*x, *y)), unroll=unroll)


def with_derivative(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """Turn an elementwise function into one that returns its value and its derivative."""
    return lambda u: jax.jvp(function, (u,), (jnp.ones_like(u),))


def radial_stein(profile: Callable[[Array], Array], sharpness: Scalar, u: Array, a: Array, b: Array, dim: int) -> Array:
    """The Stein kernel of profile(u), from u = sharpness |x - y|^2, a = s_x . s_y and b = (s_x - s_y) . (x - y)."""
    (f, slope), (_, curvature) = with_derivative(with_derivative(profile))(u)
    return f * a - 2 * sharpness * (slope * (b + dim) + 2 * u * curvature)


def _with_offset(left: Array, right: Array, offset: Array) -> tuple[Array, Array]:
    """Factors of left_i . right_j + offset_i + offset_j."""
    offset, one = offset[..., None], jnp.ones_like(offset)[..., None]
    return jnp.concatenate([left, offset, one], -1), jnp.concatenate([right, one, offset], -1)


def _squared_distances(x: Array, scale: Scalar) -> tuple[Array, Array]:
    return _with_offset(-2 * scale * x, x, scale * jnp.sum(x * x, axis=-1))


class Plain(Factored):
    """A radial kernel."""

    kernel: Any

    def factors(self, centred: Array, points: Array) -> tuple[Array, Array]:
        return _squared_distances(centred, self.kernel.sharpness())

    def combine(self, products: Array) -> Array:
        return self.kernel.profile(products)

    def exact_products(self, x: Array, y: Array, unroll: int) -> Array:
        (squared,) = coordinate_sums(lambda x, y: [(x[:, None] - y) ** 2], x.T, y.T, unroll=unroll)
        return self.kernel.sharpness() * squared


class Stein(Factored):
    """The Stein kernel of a radial kernel, from the three arguments of its `stein_profile`."""

    kernel: Any
    sharpness: Scalar
    dim: int = static()

    def factors(self, centred: tuple[Array, Array], points: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
        (x, s), scores = centred, points[1]
        u = _squared_distances(x, self.sharpness)
        b = _with_offset(-jnp.concatenate([x, s], -1), jnp.concatenate([s, x], -1), jnp.sum(x * s, axis=-1))
        return (u[0], scores, b[0]), (u[1], scores, b[1])

    def combine(self, products: tuple[Array, Array, Array]) -> Array:
        return self.kernel.stein_profile(*products, self.dim)

    def exact_products(self, x: tuple[Array, Array], y: tuple[Array, Array], unroll: int) -> tuple[Array, Array, Array]:
        u, a, b = _exact_stein_products(x, y, self.sharpness, unroll)
        return u, a, b


class GaussianStein(Factored):
    """Every derivative of the Gaussian profile is a multiple of it, which halves the arithmetic of `Stein`."""

    sharpness: Scalar

    def factors(self, centred: tuple[Array, Array], points: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
        x, scores, h = centred[0], points[1], self.sharpness
        exponent, q = _squared_distances(x, -h / 2), scores - h * x
        folded = _with_offset(q, q, h * (jnp.sum(x * (scores - h / 2 * x), axis=-1) + x.shape[-1] / 2))
        return (exponent[0], folded[0]), (exponent[1], folded[1])

    def combine(self, products: tuple[Array, Array]) -> Array:
        exponent, folded = products
        return jnp.exp(exponent) * (folded + self.sharpness * exponent)

    def value_sums(self, values: Array, weights: Array, slope_sums: tuple[Array, Array]) -> Array:
        return slope_sums[0][:, _ONES] - self.sharpness * slope_sums[1][:, _ONES]  # no tile of values is stored

    def exact_products(self, x: tuple[Array, Array], y: tuple[Array, Array], unroll: int) -> tuple[Array, Array]:
        u, a, b = _exact_stein_products(x, y, self.sharpness, unroll)
        return -u / 2, a + self.sharpness * (b + x[0].shape[1] - u / 2)


class Combination(Factored):
    """A sum of (coefficient, factored function)."""

    parts: tuple[tuple[Scalar, Factored], ...]

    def factors(self, centred: PyTree, points: PyTree) -> tuple[PyTree, PyTree]:
        left, right = zip(*(part.factors(centred, points) for _, part in self.parts), strict=True)
        return left, right

    def combine(self, products: PyTree) -> Array:
        first, *rest = (c * part.combine(own) for (c, part), own in zip(self.parts, products, strict=True))
        return sum(rest, first)

    def exact_products(self, x: PyTree, y: PyTree, unroll: int) -> PyTree:
        return tuple(part.exact_products(x, y, unroll) for _, part in self.parts)
