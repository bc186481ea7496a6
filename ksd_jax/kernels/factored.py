"""Pair functions that are elementwise in a few inner products, so that a tile is a few matrix products.

Points are `x` for a plain kernel and `(x, scores)` for a Stein kernel, with rows as points.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ksd_jax.pytree import Module, PyTree, Scalar, static

matmul = partial(jnp.matmul, precision="highest")  # GPUs would otherwise round float32 to ten bits


class Factored(Module):
    """k(x_i, y_j) = combine(left(x_i) . right(y_j)), where each side is a pytree of factors."""

    def factors(self, centred: PyTree, points: PyTree) -> tuple[PyTree, PyTree]:
        """The left and the right factors, each (n, k). `centred` is `points` less a point in their midst."""
        raise NotImplementedError

    def combine(self, products: PyTree) -> Array:
        raise NotImplementedError

    def gram(self, x: PyTree, y: PyTree) -> Array:
        centre = middle(x)
        (left, _), (_, right) = (self.factors(jax.tree.map(jnp.subtract, z, centre), z) for z in (x, y))
        return self.combine(jax.tree.map(lambda a, b: matmul(a, b.T), left, right))


def middle(points: PyTree) -> PyTree:
    """Products are taken about this point, so that an offset does not swamp the differences."""
    return jax.tree.map(lambda array: jnp.mean(lax.stop_gradient(array), axis=0), points)


def _with_offset(left: Array, right: Array, offset: Array) -> tuple[Array, Array]:
    """Factors of left_i . right_j + offset_i + offset_j."""
    one = jnp.ones_like(offset)
    return jnp.column_stack([left, offset, one]), jnp.column_stack([right, one, offset])


def _squared_distances(x: Array, scale: Scalar) -> tuple[Array, Array]:
    return _with_offset(-2 * scale * x, x, scale * jnp.sum(x * x, axis=1))


class Plain(Factored):
    """A radial kernel."""

    kernel: Any

    def factors(self, centred: Array, points: Array) -> tuple[Array, Array]:
        return _squared_distances(centred, self.kernel.sharpness())

    def combine(self, products: Array) -> Array:
        return self.kernel.profile(products)


class Stein(Factored):
    """The Stein kernel of a radial kernel, from the three arguments of its `stein_profile`."""

    kernel: Any
    dim: int = static()

    def factors(self, centred: tuple[Array, Array], points: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
        (x, s), scores = centred, points[1]
        u = _squared_distances(x, self.kernel.sharpness())
        b = _with_offset(-jnp.hstack([x, s]), jnp.hstack([s, x]), jnp.sum(x * s, axis=1))
        return (u[0], scores, b[0]), (u[1], scores, b[1])

    def combine(self, products: tuple[Array, Array, Array]) -> Array:
        return self.kernel.stein_profile(*products, self.dim)


class GaussianStein(Factored):
    """Every derivative of the Gaussian profile is a multiple of it, which halves the arithmetic of `Stein`."""

    sharpness: Scalar

    def factors(self, centred: tuple[Array, Array], points: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
        x, scores, h = centred[0], points[1], self.sharpness
        exponent, q = _squared_distances(x, -h / 2), scores - h * x
        folded = _with_offset(q, q, h * (jnp.sum(x * (scores - h / 2 * x), axis=1) + x.shape[1] / 2))
        return (exponent[0], folded[0]), (exponent[1], folded[1])

    def combine(self, products: tuple[Array, Array]) -> Array:
        exponent, folded = products
        return jnp.exp(exponent) * (folded + self.sharpness * exponent)


class Combination(Factored):
    """A sum of (coefficient, factored function)."""

    parts: tuple[tuple[Scalar, Factored], ...]

    def factors(self, centred: PyTree, points: PyTree) -> tuple[PyTree, PyTree]:
        left, right = zip(*(part.factors(centred, points) for _, part in self.parts), strict=True)
        return left, right

    def combine(self, products: PyTree) -> Array:
        first, *rest = (c * part.combine(own) for (c, part), own in zip(self.parts, products, strict=True))
        return sum(rest, first)
