"""The base class of kernels, sums of kernels, and wrappers that turn a user's function into a kernel.

A kernel only has to define `pair`, its value at two points. From that, `Kernel` derives the Stein kernel by nested
automatic differentiation, and the blocks of the kernel matrix (tiles) that `pairwise` sums over. The built-in kernels
override those methods with faster ones, based on matrix products.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from ksd_jax.core.inputs import as_pair
from ksd_jax.core.precision import widening
from ksd_jax.core.pytree import PyTree, Scalar, static
from ksd_jax.core.tracing import Lifted, lift_pure, scalar_valued
from ksd_jax.kernels import distance
from ksd_jax.kernels.factored import Combination, Factored, Stein, matmul, radial_stein
from ksd_jax.kernels.pair_function import PairFunction, Stationary
from ksd_jax.kernels.peak import probe

KernelLike = Callable[[Any, Any], Any]

_ROOTS = frozenset({"abs", "cbrt", "pow", "rsqrt", "sqrt"})


class Kernel(PairFunction):
    """A symmetric kernel. Kernels are pytrees, closed under `+`, `-` and scalar `*`."""

    @widening
    def __call__(self, x: PyTree, y: PyTree) -> Array:
        """Evaluate on two points, each a scalar, an array or a pytree."""
        return self.pair(*as_pair(x, y)[:2])

    def pair(self, x: Array, y: Array) -> Array:
        """Evaluate on two flat vectors."""
        raise NotImplementedError

    def stein_pair(self, x: Array, score_x: Array, y: Array, score_y: Array) -> Array:
        """The Stein kernel at two flat vectors with given scores."""

        def applied_to_x(y: Array) -> tuple[Array, Array]:
            value, gradient = jax.value_and_grad(self.pair)(x, y)
            return (score_x * value + gradient,) * 2

        jacobian, field = jax.jacfwd(applied_to_x, has_aux=True)(y)
        return jnp.sum(field * score_y) + jnp.trace(jacobian)

    def gram(self, x: Array, y: Array, exact: bool = False) -> Array:
        return jax.vmap(lambda a: jax.vmap(lambda b: self.pair(a, b))(y))(x)

    def stein_gram(self, x: Array, score_x: Array, y: Array, score_y: Array, exact: bool = False) -> Array:
        """The (n, m) matrix of the Stein kernel on a tile."""
        return jax.vmap(lambda a, s: jax.vmap(partial(self.stein_pair, a, s))(y, score_y))(x, score_x)

    def factored(self, dim: int, stein: bool = False) -> Factored | None:
        """The kernel, or its Stein kernel, as matrix products, if it has that form."""
        return None

    def floats_per_pair(self, dim: int) -> int:
        return dim**2

    def terms(self) -> tuple[tuple[Scalar, "Kernel"], ...]:
        """The kernel as a sum of (coefficient, kernel)."""
        return ((1.0, self),)

    def bind(self, point: jax.ShapeDtypeStruct) -> "Kernel":
        """Prepare the kernel to be passed to `jit`, for flat points of this shape and dtype.

        By default `pair` is traced, and any values that it captures become leaves of the returned kernel.
        """
        function = lift_pure(self.pair, "kernel", point, point)
        rooted = any(equation.primitive.name in _ROOTS for equation in function.program.equations)
        return (_Rooted if rooted else _Traced)(function)

    def cast(self, dtype: Any) -> Self:
        """Cast the kernel's parameters to `dtype`. For a kernel that captures no other values, `bind` needs no more."""
        return jax.tree.map(lambda leaf: leaf if type(leaf) is float else jnp.asarray(leaf, dtype), self)

    def __add__(self, other: KernelLike) -> "Kernel":
        return Sum(self.terms() + as_kernel(other).terms())

    def __radd__(self, other: KernelLike) -> "Kernel":
        return self if other == 0 else as_kernel(other) + self  # `sum` starts from 0

    def __mul__(self, factor: Scalar) -> "Kernel":
        if callable(factor) or jnp.ndim(factor) != 0:
            raise TypeError("A kernel can be multiplied by a scalar only. Write a product as k(x, y).")
        return Sum(tuple((factor * coefficient, kernel) for coefficient, kernel in self.terms()))

    __rmul__ = __mul__
    __array_ufunc__ = None  # a NumPy scalar on the left defers to __rmul__

    def __neg__(self) -> "Kernel":
        return -1.0 * self

    def __sub__(self, other: KernelLike) -> "Kernel":
        return self + -as_kernel(other)


class Sum(Kernel):
    """A linear combination of kernels, as built by `+` and `*`."""

    parts: tuple[tuple[Scalar, Kernel], ...]

    def _combine(self, evaluate: Callable[[Kernel], Array]) -> Array:
        first, *rest = (coefficient * evaluate(kernel) for coefficient, kernel in self.parts)
        return sum(rest, first)

    def pair(self, x: Array, y: Array) -> Array:
        return self._combine(lambda kernel: kernel.pair(x, y))

    def stein_pair(self, x: Array, score_x: Array, y: Array, score_y: Array) -> Array:
        return self._combine(lambda kernel: kernel.stein_pair(x, score_x, y, score_y))

    def gram(self, x: Array, y: Array, exact: bool = False) -> Array:
        return self._combine(lambda kernel: kernel.gram(x, y, exact))

    def stein_gram(self, x: Array, score_x: Array, y: Array, score_y: Array, exact: bool = False) -> Array:
        return self._combine(lambda kernel: kernel.stein_gram(x, score_x, y, score_y, exact))

    def factored(self, dim: int, stein: bool = False) -> Factored | None:
        parts = tuple((c, form) for c, kernel in self.parts if (form := kernel.factored(dim, stein)) is not None)
        return Combination(parts) if len(parts) == len(self.parts) else None

    def floats_per_pair(self, dim: int) -> int:
        return max(kernel.floats_per_pair(dim) for _, kernel in self.parts)

    def sharpness(self) -> Scalar | None:
        values = [value for _, kernel in self.parts if (value := kernel.sharpness()) is not None]
        return sum(values) if values else None

    def stationary(self) -> Stationary | None:
        forms = [(c, form) for c, kernel in self.parts if (form := kernel.stationary()) is not None]
        if len(forms) < len(self.parts) or (len(forms) > 1 and any(form.scores for _, form in forms)):
            return None
        return forms[0][1]._replace(terms=tuple((c * own, term) for c, form in forms for own, term in form.terms))

    def terms(self) -> tuple[tuple[Scalar, Kernel], ...]:
        return self.parts

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        return Sum(tuple((jnp.asarray(c, point.dtype), kernel.bind(point)) for c, kernel in self.parts))


class Linear(Kernel):
    """The linear kernel 1 + x . y. Its squared KSD, |mean s|^2 + |mean x s^T + I|^2, takes only O(N d^2) time."""

    def pair(self, x: Array, y: Array) -> Array:
        return 1 + jnp.sum(x * y)

    def gram(self, x: Array, y: Array, exact: bool = False) -> Array:
        return 1 + matmul(x, y.T)

    def stein_gram(self, x: Array, score_x: Array, y: Array, score_y: Array, exact: bool = False) -> Array:
        alone = jnp.sum(x * score_x, -1)[:, None] + jnp.sum(y * score_y, -1) + x.shape[1]
        return matmul(score_x, score_y.T) * self.gram(x, y) + alone

    def floats_per_pair(self, dim: int) -> int:
        return 1

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        return self


class Custom(Kernel):
    """A user's function k(x, y) of two flat vectors."""

    function: KernelLike = static()

    def pair(self, x: Array, y: Array) -> Array:
        return scalar_valued(self.function, "kernel")(x, y)


class _Traced(Kernel):
    """A user's kernel after tracing. The values that it captures are leaves."""

    function: Lifted

    def pair(self, x: Array, y: Array) -> Array:
        return self.function(x, y)

    def factored(self, dim: int, stein: bool = False) -> Factored | None:
        return Stein(self, self._rough_sharpness(), dim) if stein and distance.is_radial(self.function) else None

    def _rough_sharpness(self) -> Array:
        """A rough estimate of 1 / length scale^2.

        It is accurate enough to scale derivatives into the range of float32, but not to decide whether matrix products
        would lose precision.
        """
        return probe(self.function, distance.origin(self.function)).sharpness

    def stein_gram(self, x: Array, score_x: Array, y: Array, score_y: Array, exact: bool = False) -> Array:
        if (form := self.factored(x.shape[1], stein=True)) is None:
            return super().stein_gram(x, score_x, y, score_y)
        return form.gram((x, score_x), (y, score_y), exact=True)

    def stein_profile(self, u: Array, a: Array, b: Array, dim: int) -> Array:
        """As for `Radial`, if the function is radial."""
        sharpness = self._rough_sharpness()
        return radial_stein(distance.profile(self.function, sharpness), sharpness, u, a, b, dim)

    def sharpness(self) -> float | None:
        return math.inf if distance.is_radial(self.function) else None

    def floats_per_pair(self, dim: int) -> int:
        # Nested automatic differentiation holds one copy of the largest intermediate array for each coordinate.
        footprint = self.function.program.footprint
        return max(dim, footprint) * (1 if distance.is_radial(self.function) else dim)

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        return self


class _Rooted(_Traced):
    """A user's kernel that contains a root, a power or an absolute value, and so may be written with |x - y|.

    Automatic differentiation of such a kernel can fail at x = y even though the derivatives exist. In that case, the
    value at x = y is replaced by the average of the values at a tiny offset to either side. All other pairs are
    evaluated exactly.
    """

    def pair(self, x: Array, y: Array) -> Array:
        peak = probe(self.function, x)
        offset = jnp.where((peak.singular | peak.kinked) & jnp.all(x == y), peak.offset, 0)
        return (self.function(x - offset, y + offset) + self.function(x + offset, y - offset)) / 2

    def stein_pair(self, x: Array, score_x: Array, y: Array, score_y: Array) -> Array:
        undefined = probe(self.function, x).kinked & jnp.all(x == y)
        return super().stein_pair(x, score_x, y, score_y) + jnp.where(undefined, jnp.nan, 0)

    def stein_profile(self, u: Array, a: Array, b: Array, dim: int) -> Array:
        peak = probe(self.function, distance.origin(self.function))
        apart = jnp.where(peak.singular, dim * (2 * peak.offset) ** 2 * peak.sharpness, 0)
        return super().stein_profile(u + jnp.where(u == 0, jnp.where(peak.kinked, jnp.nan, apart), 0), a, b, dim)


def as_kernel(kernel: KernelLike) -> Kernel:
    """Wrap a plain function; a `Kernel` passes through."""
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(f"kernel must be a kernel, such as IMQ(1.0), or a function k(x, y); got {kernel!r}.")
    return kernel if isinstance(kernel, Kernel) else Custom(kernel)


def bind(kernel: KernelLike, points: Array) -> Kernel:
    """Prepare a kernel, or a plain function k(x, y), to be passed to `jit` and evaluated on the rows of `points`."""
    return as_kernel(kernel).bind(jax.ShapeDtypeStruct(points.shape[-1:], points.dtype))
