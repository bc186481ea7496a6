"""Radial kernels, which depend only on the distance between two points, and the default length scale."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ksd_jax.core.inputs import as_cloud, check_positive
from ksd_jax.core.precision import widening
from ksd_jax.core.process import isolated
from ksd_jax.core.pytree import Scalar, static
from ksd_jax.core.tracing import lift
from ksd_jax.kernels.base import Kernel, Sum
from ksd_jax.kernels.factored import Factored, GaussianStein, Plain, Stein, radial_stein, with_derivative
from ksd_jax.kernels.pair_function import PairFunction, Stationary


class Radial(Kernel):
    """A kernel `profile(|x - y|^2 / length_scale^2)`. To define one, subclass this and implement `profile`.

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

    def factored(self, dim: int, stein: bool = False) -> Factored:
        return Stein(self, self.sharpness(), dim) if stein else Plain(self)

    def gram(self, x: Array, y: Array, exact: bool = False) -> Array:
        return self.factored(x.shape[1]).gram(x, y, exact)

    def stein_gram(self, x: Array, score_x: Array, y: Array, score_y: Array, exact: bool = False) -> Array:
        return self.factored(x.shape[1], stein=True).gram((x, score_x), (y, score_y), exact)

    def stein_profile(self, u: Array, a: Array, b: Array, dim: int) -> Array:
        """The Stein kernel from u = |x - y|^2 / l^2, a = s_x . s_y and b = (s_x - s_y) . (x - y)."""
        return radial_stein(self.profile, self.sharpness(), u, a, b, dim)

    def floats_per_pair(self, dim: int) -> int:
        return 1

    def sharpness(self) -> Scalar:
        return 1 / self.length_scale**2

    def stationary(self) -> Stationary | None:
        return Stationary(((1.0, self),)) if len(jax.tree.leaves(self)) == 1 else None

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        kernel = self.cast(point.dtype)
        if type(self).profile.__module__.startswith("ksd_jax."):
            return kernel
        return _Profiled(kernel.length_scale, lift(kernel.profile, jax.ShapeDtypeStruct((), point.dtype)))


class _Profiled(Radial):
    """A user's radial kernel after tracing. The values that its profile captures are leaves."""

    function: Any = None

    def profile(self, u: Array) -> Array:
        return jnp.vectorize(self.function)(u)

    def stationary(self) -> None:
        return None  # The profile was traced in the dtype of the points, but a grid needs it in float64.

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        return self


class _Slope(Radial):
    """The function g such that grad_1 k(x, y) = g(x, y) (x - y), for a radial kernel k."""

    kernel: Any = None

    def profile(self, u: Array) -> Array:
        return 2 * self.sharpness() * with_derivative(self.kernel.profile)(u)[1]


def slope(pairs: PairFunction) -> Kernel | None:
    """For a sum of radial kernels, the function g with grad_1 k(x, y) = g(x, y) (x - y)."""
    if not isinstance(pairs, Kernel):
        return None
    parts = tuple((c, _Slope(term.length_scale, term)) for c, term in pairs.terms() if isinstance(term, Radial))
    return Sum(parts) if len(parts) == len(pairs.terms()) else None


class Gaussian(Radial):
    """exp(-r^2 / (2 l^2)), with r = |x - y| and l the length scale."""

    def profile(self, u: Array) -> Array:
        return jnp.exp(-u / 2)

    def factored(self, dim: int, stein: bool = False) -> Factored:
        return GaussianStein(self.sharpness()) if stein else Plain(self)


@jax.tree_util.register_static
class _Constant(float):
    """A float that is static in a pytree, so that it is a compile-time constant."""


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _odd_root(order: int, base: Array) -> Array:
    """base^(-order / 2). Its derivatives reuse the one square root, and need no division."""
    return lax.rsqrt(base) ** order


@_odd_root.defjvp
@isolated
def _odd_root_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _odd_root(order, *primals), -order / 2 * _odd_root(order + 2, *primals) * tangents[0]


class IMQ(Radial):
    """The inverse multiquadric (1 + r^2 / l^2)^-power. For power < 1 its KSD detects non-convergence.

    A Python number as `power` is a compile-time constant. Pass an array to differentiate with respect to it.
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

    Its derivative is -1/2 times the same function of the next lower order, so automatic differentiation never has to
    differentiate the square root. Negative orders are singular at zero. They are set to zero there, since the chain
    rule multiplies them by factors that vanish faster.
    """
    degree = order if order >= 0 else -order - 1
    # JAX discards the custom JVP rule when it differentiates a loop twice. So this code must itself have finite
    # derivatives at zero.
    apart = r_squared > jnp.finfo(r_squared.dtype).eps ** 2
    safe_r = jnp.sqrt(jnp.where(apart, r_squared, 1))
    r = jnp.where(apart, safe_r, 0)
    polynomial = jnp.ones_like(r)
    for k in range(1, degree + 1):
        polynomial = polynomial * r + math.perm(degree + k, 2 * k) / (math.factorial(k) * 2**k)
    if order < 0:
        polynomial = jnp.where(apart, polynomial * safe_r ** (2 * order + 1), 0)
    return polynomial * jnp.exp(-r)


@_bessel.defjvp
@isolated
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


@widening
def bandwidth(points: Any, weights: Array | None = None) -> Array:
    """The root-mean-square distance between the rows of `points`, or 1 if they all coincide.

    Unlike the median distance it takes O(N d) time and memory, is smooth, and treats a repeated row
    as a doubled weight. On a whitened cloud it is sqrt(2 d).
    """
    points = points if isinstance(points, Array) and points.ndim == 2 else as_cloud(points, "points")[0]
    shifted = points - lax.stop_gradient(points[0])  # identical rows give exactly zero
    centred = shifted - jnp.average(shifted, axis=0, weights=weights)
    mean_square = 2 * jnp.average(jnp.sum(centred**2, axis=-1), weights=weights)
    return jnp.sqrt(jnp.where(mean_square > 0, mean_square, 1))


class FittedIMQ(IMQ):
    """`IMQ` with a length scale near the `bandwidth` of the cloud. Sums of it omit the code for far wider clouds."""

    def stationary(self) -> Stationary:
        return Stationary(((1.0, self),), is_fitted=True)


def default_kernel(points: Array, weights: Array | None = None) -> Kernel:
    """The kernel that `kernel=None` stands for: `IMQ`, with the `bandwidth` of the points as its length scale."""
    return FittedIMQ(bandwidth(points, weights))
