"""Base kernels, and the rule that picks a length scale.

A kernel is a function of two points. It also offers its Gram matrix on a tile of points, plain and
after the Stein operator. `Kernel` derives both by nested autodiff; subclasses replace that with matrix
products where they can.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ksd_jax.inputs import as_point, check_positive
from ksd_jax.pytree import Module, PyTree, Scalar, static
from ksd_jax.tracing import Lifted, lift, scalar_valued

KernelLike = Callable[[Any, Any], Any]
matmul = partial(jnp.matmul, precision="highest")  # GPUs would otherwise round float32 to ten bits


class Kernel(Module):
    """A symmetric kernel. Kernels are pytrees, closed under `+`, `-` and scalar `*`."""

    def __call__(self, x: PyTree, y: PyTree) -> Array:
        """Evaluate on two points, each a scalar, an array or a pytree."""
        (x, layout), (y, other) = as_point(x, "x"), as_point(y, "y")
        if layout.size != other.size:
            raise ValueError(f"x and y must have one shape, got {layout.shapes} and {other.shapes}.")
        return self.pair(x, y)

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
        """The (n, m) matrix on a tile. `exact` forbids the expansion of |x - y|^2 into products."""
        return jax.vmap(lambda a: jax.vmap(lambda b: self.pair(a, b))(y))(x)

    def stein_gram(self, x: Array, score_x: Array, y: Array, score_y: Array, exact: bool = False) -> Array:
        """The (n, m) matrix of the Stein kernel on a tile."""
        return jax.vmap(lambda a, s: jax.vmap(partial(self.stein_pair, a, s))(y, score_y))(x, score_x)

    def floats_per_pair(self, dim: int) -> int:
        """The working memory of a tile for each pair, which sets the tile's size."""
        return dim**2

    def sharpness(self) -> Scalar | None:
        """About 1 / length scale^2 if tiles expand |x - y|^2, whose rounding error it magnifies."""
        return None

    def terms(self) -> tuple[tuple[Scalar, "Kernel"], ...]:
        """The kernel as a sum of (coefficient, kernel)."""
        return ((1.0, self),)

    def bind(self, point: jax.ShapeDtypeStruct) -> "Kernel":
        """Ready the kernel for `jit` on flat points of this shape, with parameters of their dtype."""
        cast = lambda leaf: leaf if type(leaf) is float else jnp.asarray(leaf, point.dtype)
        return jax.tree.map(cast, self)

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

    def floats_per_pair(self, dim: int) -> int:
        return max(kernel.floats_per_pair(dim) for _, kernel in self.parts)

    def sharpness(self) -> Scalar | None:
        values = [value for _, kernel in self.parts if (value := kernel.sharpness()) is not None]
        return sum(values) if values else None

    def terms(self) -> tuple[tuple[Scalar, Kernel], ...]:
        return self.parts

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        return Sum(tuple((jnp.asarray(c, point.dtype), kernel.bind(point)) for c, kernel in self.parts))


class Matched(Sum):
    """A kernel known to be about as wide as the cloud, so that no exact path is compiled beside it."""

    def sharpness(self) -> None:
        return None

    def terms(self) -> tuple[tuple[Scalar, Kernel], ...]:
        return ((1.0, self),)

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        return Kernel.bind(self, point)


def _centred(x: Array, y: Array) -> tuple[Array, Array]:
    """Shift two tiles together, so that an offset does not swamp their differences."""
    centre = lax.stop_gradient(jnp.mean(x, axis=0))
    return x - centre, y - centre


def _products(x: Array, y: Array, offset_x: Array, offset_y: Array) -> Array:
    """x_i . y_j + offset_x[i] + offset_y[j], in one matrix product."""
    left = jnp.column_stack([x, offset_x, jnp.ones_like(offset_x)])
    right = jnp.column_stack([y, jnp.ones_like(offset_y), offset_y])
    return matmul(left, right.T)


def _difference_products(x: Array, y: Array, a: Array, b: Array, exact: bool) -> Array:
    """(x_i - y_j) . (a_i - b_j)."""
    if exact:
        return jnp.sum((x[:, None] - y) * (a[:, None] - b), axis=-1)
    (x, y), (a, b) = _centred(x, y), _centred(a, b)
    return _products(-jnp.hstack([x, a]), jnp.hstack([b, y]), jnp.sum(x * a, -1), jnp.sum(y * b, -1))


def _squared_distances(x: Array, y: Array, scale: Scalar, exact: bool) -> Array:
    """scale |x_i - y_j|^2."""
    if exact:
        return scale * _difference_products(x, y, x, y, exact)
    x, y = _centred(x, y)
    return _products(-2 * scale * x, y, scale * jnp.sum(x * x, -1), scale * jnp.sum(y * y, -1))


def _with_derivative(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    return lambda u: jax.jvp(function, (u,), (jnp.ones_like(u),))


class Radial(Kernel):
    """A kernel `profile(|x - y|^2 / length_scale^2)`. Subclass it and write the profile, nothing more.

    >>> class Cauchy(Radial):
    ...     def profile(self, u):
    ...         return 1 / (1 + u)
    >>> float(Cauchy(2.0)(0.0, 2.0))
    0.5

    The profile acts elementwise, and must be smooth at zero and just below it.
    """

    length_scale: Scalar = 1.0

    def __post_init__(self) -> None:
        check_positive(self.length_scale, "length_scale")

    def profile(self, u: Array) -> Array:
        raise NotImplementedError

    def pair(self, x: Array, y: Array) -> Array:
        return self.profile(jnp.sum((x - y) ** 2) * self.sharpness())

    def stein_pair(self, x: Array, score_x: Array, y: Array, score_y: Array) -> Array:
        return self.stein_gram(x[None], score_x[None], y[None], score_y[None], exact=True)[0, 0]

    def gram(self, x: Array, y: Array, exact: bool = False) -> Array:
        return self.profile(_squared_distances(x, y, self.sharpness(), exact))

    def stein_gram(self, x: Array, score_x: Array, y: Array, score_y: Array, exact: bool = False) -> Array:
        u = _squared_distances(x, y, self.sharpness(), exact)
        b = _difference_products(x, y, score_x, score_y, exact)
        return self.stein_profile(u, matmul(score_x, score_y.T), b, x.shape[1])

    def stein_profile(self, u: Array, a: Array, b: Array, dim: int) -> Array:
        """The Stein kernel from u = |x - y|^2 / l^2, a = s_x . s_y and b = (s_x - s_y) . (x - y)."""
        (f, slope), (_, curvature) = _with_derivative(_with_derivative(self.profile))(u)
        return f * a - 2 * self.sharpness() * (slope * (b + dim) + 2 * u * curvature)

    def floats_per_pair(self, dim: int) -> int:
        return 1

    def sharpness(self) -> Scalar:
        return 1 / self.length_scale**2


class Gaussian(Radial):
    """exp(-r^2 / (2 l^2)), with r = |x - y| and l the length scale."""

    def profile(self, u: Array) -> Array:
        return jnp.exp(-u / 2)

    def stein_gram(self, x: Array, score_x: Array, y: Array, score_y: Array, exact: bool = False) -> Array:
        if exact:
            return super().stein_gram(x, score_x, y, score_y, exact)
        # Every derivative of this profile is a multiple of it. With q = s - h x, that folds the three
        # products of the general formula into two, and halves the arithmetic.
        h = self.sharpness()
        exponent = _squared_distances(x, y, -h / 2, exact)
        x, y = _centred(x, y)
        offset = lambda x, score: h * (jnp.sum(x * (score - h / 2 * x), -1) + x.shape[1] / 2)
        folded = _products(score_x - h * x, score_y - h * y, offset(x, score_x), offset(y, score_y))
        return jnp.exp(exponent) * (folded + h * exponent)


@jax.tree_util.register_static
class _Constant(float):
    """A number that the compiler sees."""


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _odd_root(order: int, base: Array) -> Array:
    """base^(-order / 2). Its derivatives reuse the one square root, and need no division."""
    return lax.rsqrt(base) ** order


@_odd_root.defjvp
def _odd_root_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _odd_root(order, *primals), -order / 2 * _odd_root(order + 2, *primals) * tangents[0]


class IMQ(Radial):
    """The inverse multiquadric (1 + r^2 / l^2)^-power. For power < 1 its KSD detects non-convergence.

    A Python number as `power` is compiled in. Pass an array to differentiate with respect to it.
    Reference: Gorham and Mackey (2017), Measuring sample quality with kernels.
    """

    power: Scalar = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self.power, "power")
        if isinstance(self.power, int | float):
            object.__setattr__(self, "power", _Constant(self.power))

    def profile(self, u: Array) -> Array:
        if not isinstance(self.power, _Constant):
            return (1 + u) ** -self.power
        return _odd_root(1, 1 + u) if self.power == 0.5 else (1 + u) ** -float(self.power)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bessel(order: int, r_squared: Array) -> Array:
    """exp(-r) times the reverse Bessel polynomial of this order, as a function of r^2.

    Its derivative is -1/2 of the order below, so autodiff never meets the square root. Negative
    orders are singular at zero, where the chain rule multiplies them by factors that vanish faster.
    """
    degree = order if order >= 0 else -order - 1
    r = jnp.sqrt(jnp.maximum(r_squared, 0))
    polynomial = jnp.ones_like(r)
    for k in range(1, degree + 1):
        polynomial = polynomial * r + math.perm(degree + k, 2 * k) / (math.factorial(k) * 2**k)
    if order < 0:
        polynomial = jnp.where(r > jnp.finfo(r.dtype).eps, polynomial * r ** (2 * order + 1), 0)
    return polynomial * jnp.exp(-r)


@_bessel.defjvp
def _bessel_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _bessel(order, *primals), -_bessel(order - 1, *primals) / 2 * tangents[0]


class Matern(Radial):
    """The Matern kernel with smoothness nu = 2.5, 3.5, ...

    For 2.5 it is (1 + t + t^2 / 3) exp(-t), with t = sqrt(5) r / l. KSD Descent takes three
    derivatives of the kernel, so rougher members of the family do not qualify.
    """

    nu: float = static(default=2.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nu < 2.5 or self.nu % 1 != 0.5:
            raise ValueError(f"nu must be one of 2.5, 3.5, 4.5, ...; got {self.nu}.")

    def profile(self, u: Array) -> Array:
        order = int(self.nu)
        return _bessel(order, 2 * self.nu * u) / float(math.prod(range(1, 2 * order, 2)))


class Linear(Kernel):
    """1 + x . y. Its KSD is |mean s|^2 + |mean x s^T + I|^2, which costs O(N d^2) and no pair sum."""

    def pair(self, x: Array, y: Array) -> Array:
        return 1 + jnp.sum(x * y)

    def gram(self, x: Array, y: Array, exact: bool = False) -> Array:
        return 1 + matmul(x, y.T)

    def stein_gram(self, x: Array, score_x: Array, y: Array, score_y: Array, exact: bool = False) -> Array:
        alone = jnp.sum(x * score_x, -1)[:, None] + jnp.sum(y * score_y, -1) + x.shape[1]
        return matmul(score_x, score_y.T) * self.gram(x, y) + alone

    def floats_per_pair(self, dim: int) -> int:
        return 1


class Custom(Kernel):
    """A user's function k(x, y) of two flat vectors."""

    function: KernelLike = static()

    def pair(self, x: Array, y: Array) -> Array:
        return scalar_valued(self.function, "kernel")(x, y)

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        return _Traced(lift(self.pair, point, point))


class _Traced(Kernel):
    """A `Custom` kernel, with what it closes over as leaves."""

    function: Lifted

    def pair(self, x: Array, y: Array) -> Array:
        return self.function(x, y)

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        return self


def as_kernel(kernel: KernelLike) -> Kernel:
    """Wrap a plain function; a `Kernel` passes through."""
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(f"kernel must be a kernel, such as IMQ(1.0), or a function k(x, y); got {kernel!r}.")
    return kernel if isinstance(kernel, Kernel) else Custom(kernel)


def bind(kernel: KernelLike, points: Array) -> Kernel:
    """Ready any kernel or function for `jit` on the rows of `points`."""
    return as_kernel(kernel).bind(jax.ShapeDtypeStruct(points.shape[-1:], points.dtype))


def bandwidth(points: Array, weights: Array | None = None) -> Array:
    """The root-mean-square distance between the rows of `points`, or 1 if they all coincide.

    Unlike the median distance it takes O(N d) time and memory, is smooth, and treats a repeated row
    as a doubled weight. On a whitened cloud it is sqrt(2 d).
    """
    shifted = points - lax.stop_gradient(points[0])  # identical rows give exactly zero
    centred = shifted - jnp.average(shifted, axis=0, weights=weights)
    mean_square = 2 * jnp.average(jnp.sum(centred**2, axis=-1), weights=weights)
    return jnp.sqrt(jnp.where(mean_square > 0, mean_square, 1))


def default_kernel(points: Array, weights: Array | None = None) -> Kernel:
    """What `kernel=None` means: `IMQ` at the cloud's `bandwidth`."""
    return IMQ(bandwidth(points, weights))
