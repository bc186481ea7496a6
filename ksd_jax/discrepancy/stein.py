"""The Stein kernel and the kernel Stein discrepancy (KSD)."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ksd_jax import kernels, pairwise
from ksd_jax.core import budget
from ksd_jax.core.compiling import quick_jit
from ksd_jax.core.inputs import Layout, as_pair
from ksd_jax.core.precision import widening
from ksd_jax.core.pytree import PyTree, Scalar, is_concrete, static
from ksd_jax.kernels import Kernel, KernelLike, Linear, PairFunction, Radial, Stationary, Sum, matmul
from ksd_jax.kernels.factored import Factored, Stein, coordinate_sums
from ksd_jax.target import support
from ksd_jax.target.density import LogDensity, Target, as_target
from ksd_jax.target.draws import GivenScores, as_draws
from ksd_jax.target.minibatch import Batches, as_batches

Scored = tuple[Array, Array]  # points and their scores, each (N, d)

_QUICK_POINTS = 20_000  # Up to this many points, compiling takes longer than computing the sum.


def _stein_of(pairs: Any, scores: Callable[[PyTree], Array]) -> Stationary | None:
    if (form := pairs.kernel.stationary()) is None or form.scores:
        return None
    return form._replace(scores=scores, rebuilt=lambda kernel: pairs.replace(kernel=kernel))


class SteinPairs(PairFunction):
    """The Stein kernel as a function of two `(points, scores)` tuples, which `pairwise` can sum."""

    kernel: Kernel
    # Whether the cloud is known to span few length scales. The code for exact differences is then not compiled.
    is_compact: bool = static(default=False)

    def gram(self, x: Scored, y: Scored, exact: bool = False) -> Array:
        return self.kernel.stein_gram(*x, *y, exact)

    def factored(self, dim: int) -> Factored | None:
        return self.kernel.factored(dim, stein=True)

    def floats_per_pair(self, dim: int) -> int:
        return self.kernel.floats_per_pair(dim)

    def sharpness(self) -> Scalar | None:
        return None if self.is_compact else self.kernel.sharpness()

    def stationary(self) -> Stationary | None:
        return _stein_of(self, operator.itemgetter(1))


def stein_total(
    kernel: Kernel, points: Array, scores: Array, weights: Array, tile_size: int | None = None, is_compact: bool = False
) -> Array:
    """sum_ij w_i w_j k_pi(x_i, x_j) from given scores. The weights need not sum to one."""
    linear = [coefficient for coefficient, term in kernel.terms() if isinstance(term, Linear)]
    others = tuple(part for part in kernel.terms() if not isinstance(part[1], Linear))
    value = jnp.zeros((), points.dtype)
    if others:
        pairs = SteinPairs(Sum(others) if linear else kernel, is_compact)
        value += pairwise.total(pairs, (points, scores), weights, tile_size=tile_size)
    if linear:
        weighted = weights[:, None] * scores
        moments = matmul(points.T, weighted) + jnp.sum(weights) * jnp.eye(points.shape[1], dtype=points.dtype)
        value += sum(linear) * (jnp.sum(jnp.sum(weighted, axis=0) ** 2) + jnp.sum(moments**2))
    return value


def stein_aligned(kernel: Kernel, x: Scored, y: Scored) -> Array:
    """k_pi(x_i, y_i) for each i, where the points and scores are transposed to shape (d, N).

    If those of y have shape (d, 1), the result is one column of the Stein matrix.
    """
    dim = len(x[0])

    def summands(x: Array, s: Array, y: Array, t: Array) -> list[Array]:
        return [(x - y) ** 2, s * t, (s - t) * (x - y), x * y, x * s + y * t]

    squared, a, b, inner, alone = coordinate_sums(summands, *x, *y, unroll=64)

    def evaluate(term: Kernel) -> Array:
        if isinstance(term, Radial):
            return term.stein_profile(squared * term.sharpness(), a, b, dim)
        if isinstance(form := term.factored(dim, stein=True), Stein):  # a function of the distance
            return form.combine((squared * form.sharpness, a, b))
        if isinstance(term, Linear):
            return a * (1 + inner) + alone + dim
        rows = tuple(array.T for array in jnp.broadcast_arrays(*x, *y))
        limit = budget.rows(term.floats_per_pair(dim))
        return pairwise.map_rows(lambda rows: jax.vmap(term.stein_pair)(*rows), rows, limit)

    first, *rest = (coefficient * evaluate(term) for coefficient, term in kernel.terms())
    return sum(rest, first)


def batched_total(kernel: Kernel, points: Array, halves: Array, weights: Array, **options: Any) -> Array:
    """An unbiased estimate of `stein_total`, from two independent minibatch estimates of each score.

    The terms with i != j use the mean of the two. The terms with i = j multiply one by the other, since squaring a
    single estimate would add its variance.
    """
    scores = jnp.mean(halves, axis=0)
    own = lambda first, second: stein_aligned(kernel, (points.T, first.T), (points.T, second.T))
    excess = own(scores, scores) - (own(halves[0], halves[1]) + own(halves[1], halves[0])) / 2
    return stein_total(kernel, points, scores, weights, **options) - jnp.sum(weights**2 * excess)


class SteinKernel(Kernel):
    """k_pi(x, y), as built by `stein_kernel`."""

    log_density: LogDensity = static()
    kernel: Kernel

    @widening
    def __call__(self, x: PyTree, y: PyTree) -> Array:
        x, y, layout = as_pair(x, y)
        return self._bound(layout, x.dtype).pair(x, y)

    def pair(self, x: Array, y: Array) -> Array:
        return self(x, y)

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        return self._bound(Layout(jax.tree.structure(0), (point.shape,)), point.dtype)

    def _bound(self, layout: Layout, dtype: np.dtype) -> Kernel:
        kernel = self.kernel.bind(jax.ShapeDtypeStruct((layout.size,), dtype))
        return BoundSteinKernel(as_target(self.log_density, layout, dtype), kernel)


class BoundSteinKernel(Kernel):
    """A `SteinKernel` whose log-density has been traced."""

    target: Target
    kernel: Kernel

    def pair(self, x: Array, y: Array) -> Array:
        score_x, score_y = self.target.scores(jnp.stack([x, y]))
        return self.kernel.stein_pair(x, score_x, y, score_y)

    def gram(self, x: Array, y: Array, exact: bool = False) -> Array:
        return self.kernel.stein_gram(x, self.target.scores(x), y, self.target.scores(y), exact)

    def floats_per_pair(self, dim: int) -> int:
        return self.kernel.floats_per_pair(dim)

    def sharpness(self) -> Scalar | None:
        return self.kernel.sharpness()

    def stationary(self) -> Stationary | None:
        return _stein_of(self, self.target.scores)

    def bind(self, point: jax.ShapeDtypeStruct) -> Kernel:
        return self


def stein_kernel(log_density: LogDensity, kernel: KernelLike) -> Kernel:
    """The Stein kernel of a target, itself a kernel. It integrates to zero against the target.

        k_pi(x, y) = s(x).s(y) k + s(x).grad_y k + s(y).grad_x k + trace(grad_x grad_y k)

    where s is the score, the gradient of `log_density`.

    >>> k_pi = stein_kernel(lambda x: -x**2 / 2, kernels.Gaussian(1.0))
    >>> float(k_pi(2.0, 2.0))
    5.0
    """
    return SteinKernel(log_density, kernels.as_kernel(kernel))


@partial(quick_jit, static_argnames=("statistic", "root", "tile_size", "is_compact"))
def _discrepancy(
    target: Target | GivenScores | Batches,
    kernel: Kernel | None,
    points: Array,
    weights: Array,
    *,
    statistic: str,
    root: bool,
    tile_size: int | None,
    is_compact: bool,
) -> Array:
    is_batched, unit = isinstance(target, Batches), jnp.ones((), points.dtype)
    scores = target.halves(points, target.anchor(points), 0) if isinstance(target, Batches) else target.scores(points)
    # In units of the bandwidth the default kernel has no parameter to differentiate, so the faster gradient of
    # `sweeps.by_factors` applies.
    if kernel is None:
        unit, origin = kernels.bandwidth(points, weights), lax.stop_gradient(points[jnp.argmax(weights)])
        kernel, points, scores = kernels.FittedIMQ(1.0), (points - origin) / unit, scores * unit
    if is_batched and statistic == "u":
        scores, is_batched = jnp.mean(scores, axis=0), False
    value = (batched_total if is_batched else stein_total)(
        kernel, points, scores, weights, tile_size=tile_size, is_compact=is_compact
    )
    if statistic == "u":
        own = jnp.sum(weights**2 * pairwise.diagonal(SteinPairs(kernel), (points, scores)))
        value = (value - own) / (1 - jnp.sum(weights**2))
    return safe_sqrt(value) / unit if root else value / unit**2


def safe_sqrt(value: Array) -> Array:
    """The square root of a value that rounding may have made negative. It is then zero, with a zero gradient.

    NaN stays NaN.
    """
    return jnp.where(value <= 0, 0, jnp.sqrt(jnp.where(value <= 0, 1, value)))


def explain_non_finite(target: Target | GivenScores, points: Array, name: str = "particles") -> ValueError:
    """Find out why a Stein sum over finite points is not finite."""
    target.check(points, name)
    return ValueError(
        f"The KSD of {name} is not finite, though their scores are. Either the kernel is not smooth where two "
        f"points coincide, or the scores overflow {points.dtype} when squared: start nearer to the target's "
        "mass, or call `sample`."
    )


def _check_definite(target: Target | GivenScores, kernel: Kernel, points: Array, weights: Array) -> None:
    """Raise an error if the squared KSD is more negative than rounding can explain."""
    scores = target.scores(points)
    size = weights @ jnp.abs(pairwise.diagonal(SteinPairs(kernel), (points, scores)))
    if (value := stein_total(kernel, points, scores, weights)) < -100 * jnp.finfo(points.dtype).eps * size:
        raise ValueError(
            f"The kernel is not positive semi-definite: it gives a squared KSD of {value:.3g}. Check its sign."
        )


def _is_compact(kernel: Kernel | None, points: Array, weights: Array) -> bool:
    """Whether the cloud is known, before compiling, to span so few length scales that matrix products are accurate."""
    if budget.on_cpu() and is_concrete(kernel, points, weights) and (kernel is None or isinstance(kernel, Radial)):
        with np.errstate(all="ignore"):
            x, masses = np.asarray(points) - np.asarray(points)[0], np.asarray(weights)
            squares = lambda centre: np.einsum("ij,ij->i", *(x - centre,) * 2)
            mean = partial(np.einsum, "i,i...", masses)  # BLAS would leave threads spinning on the cores
            scale = 2 * mean(squares(mean(x))) if kernel is None else np.square(kernel.length_scale)
            return pairwise.is_compact(squares(x.mean(axis=0)).max() / scale, x.dtype)
    return False


def discrepancy(
    target: Target | GivenScores,
    kernel: Kernel | None,
    points: Array,
    weights: Array,
    name: str,
    statistic: str = "v",
    root: bool = True,
    tile_size: int | None = None,
    batches: Batches | None = None,
    is_even: bool = False,
) -> Array:
    """The KSD of arguments that have already been checked and flattened.

    Outside JAX transformations, it raises an error if the value is not finite or is clearly negative. `is_even` says
    that the weights are equal.
    """
    # Under equal weights, no point is further than sqrt(N / 2) bandwidths from the mean.
    is_bounded = is_even and kernel is None and pairwise.is_compact(len(points) / 2, points.dtype)
    options = {"tile_size": tile_size, "is_compact": is_bounded or _is_compact(kernel, points, weights)}
    quick = len(points) <= _QUICK_POINTS
    value = _discrepancy(
        batches or target, kernel, points, weights, statistic=statistic, root=root, quick=quick, **options
    )
    if is_concrete(value) and not np.isfinite(np.asarray(value)):
        raise explain_non_finite(target, points, name)
    if kernel is not None and batches is None and is_concrete(value) and np.asarray(value) <= 0:
        _check_definite(target, kernel, points, weights)
    return value


def _measure(
    log_density: LogDensity | PyTree,
    particles: PyTree,
    kernel: KernelLike | None,
    weights: ArrayLike | None,
    bounds: Any,
    chains: bool | None,
    **options: Any,
) -> Array:
    draws = support.unconstrain(log_density, as_draws(log_density, particles, chains, "particles"), bounds)
    points, masses = draws.points, draws.weights(weights)
    if options["statistic"] == "u" and (len(points) < 2 or (is_concrete(masses) and np.max(np.asarray(masses)) == 1)):
        raise ValueError("The U-statistic needs at least two particles with positive weight.")
    bound = None if kernel is None else kernels.bind(kernel, points)
    if (batches := as_batches(log_density, draws.layout, points.dtype)) and bounds is not None:
        raise ValueError("Minibatches take no bounds. Write the model in unconstrained coordinates.")
    value = discrepancy(
        draws.target, bound, points, masses, draws.name, batches=batches, is_even=weights is None, **options
    )
    if is_concrete(value) and batches is None:
        support.check_boundary(draws)
    return value


@widening
def ksd_squared(
    log_density: LogDensity | PyTree,
    particles: PyTree,
    *,
    kernel: KernelLike | None = None,
    weights: ArrayLike | None = None,
    statistic: Literal["v", "u"] = "v",
    bounds: tuple[PyTree, PyTree] | None = None,
    chains: bool | None = None,
    tile_size: int | None = None,
) -> Array:
    """The squared KSD, sum_ij w_i w_j k_pi(x_i, x_j): the loss of KSD Descent.

    It takes O(N^2 d) time and O(N d) memory. For large N in up to three dimensions, a `Gaussian` or `IMQ` kernel, such
    as the default, is summed on a grid in O(N) time. A kernel that is much narrower than the cloud also needs a direct
    sum over each point's neighbours, and is slower.

    It works under `jit` and `vmap`. It is differentiable in forward and reverse mode with respect to the particles, the
    weights, the kernel's parameters and whatever `log_density` or `kernel` closes over.

    Args:
        log_density: Maps one point, an array or any pytree, to a scalar, up to a constant. Or the
            precomputed scores, in the structure and shapes of `particles`, or a `Minibatched`.
        particles: The points, with a leading axis of length N on every array.
        kernel: The base kernel, or any function k(x, y) of two flat vectors. The default is `IMQ` at
            the particles' `bandwidth`; fix a kernel to compare one cloud with another.
        weights: Non-negative, of shape (N,) or (chains, draws). They are normalised.
        statistic: "v" keeps the terms i = j. "u" drops them, which is unbiased for independent draws
            and can be negative.
        bounds: `(lower, upper)`, as in `sample`. They are needed unless the density vanishes at the edge
            of its support. The kernel is then applied in the unconstrained coordinates.
        chains: Whether every array starts with the axes (chain, draw). By default the shapes and the
            log-density decide, and an ambiguous case is an error.
        tile_size: The most rows in one block of the matrix of pairs. It affects only speed, memory and rounding.

    >>> float(ksd_squared(lambda x: -x**2 / 2, [2.0], kernel=kernels.Gaussian(1.0)))
    5.0
    """
    if statistic not in ("v", "u"):
        raise ValueError(f'statistic must be "v" or "u", got {statistic!r}.')
    return _measure(
        log_density, particles, kernel, weights, bounds, chains, statistic=statistic, root=False, tile_size=tile_size
    )


@widening
def ksd(
    log_density: LogDensity | PyTree,
    particles: PyTree,
    *,
    kernel: KernelLike | None = None,
    weights: ArrayLike | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    chains: bool | None = None,
    tile_size: int | None = None,
) -> Array:
    """The kernel Stein discrepancy: the root of the V-statistic `ksd_squared`, with the same arguments."""
    return _measure(
        log_density, particles, kernel, weights, bounds, chains, statistic="v", root=True, tile_size=tile_size
    )
