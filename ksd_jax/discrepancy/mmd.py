"""The maximum mean discrepancy (MMD) between two samples.

Reference: Gretton et al. (2012), A kernel two-sample test.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ksd_jax import kernels, pairwise
from ksd_jax.core.compiling import jit
from ksd_jax.core.inputs import Layout, as_cloud, as_weights, rows_on_host
from ksd_jax.core.precision import widening
from ksd_jax.core.pytree import PyTree, is_concrete
from ksd_jax.discrepancy.stein import safe_sqrt
from ksd_jax.kernels import Kernel, KernelLike

NOT_FINITE = "The MMD is not finite, though the points are. The kernel must be smooth where two points coincide."


def check_alike(layout: Layout, other: Layout, names: str) -> None:
    """Require two layouts to have the same structure and shapes, apart from axes of length one."""
    squeezed = [[tuple(n for n in shape if n != 1) for shape in each.shapes] for each in (layout, other)]
    if layout.structure != other.structure or squeezed[0] != squeezed[1]:
        raise ValueError(
            f"The points of {names} must have one structure and shape, after the leading axis. Got "
            f"{layout.structure} with {layout.shapes}, and {other.structure} with {other.shapes}."
        )


@partial(jit, static_argnames="root")
def _discrepancy(kernel: Kernel | None, x: Array, x_weights: Array, y: Array, y_weights: Array, root: bool) -> Array:
    points, signed = jnp.concatenate([x, y]), jnp.concatenate([x_weights, -y_weights])
    if kernel is None:
        kernel = kernels.default_kernel(points, jnp.concatenate([x_weights, y_weights]))
    value = pairwise.total(kernel, points, signed)
    return safe_sqrt(value) if root else value


def _measure(x: PyTree, y: PyTree, kernel: KernelLike | None, x_weights: Any, y_weights: Any, root: bool) -> Array:
    (x, layout), (y, other) = as_cloud(x, "x"), as_cloud(y, "y")
    check_alike(layout, other, "x and y")
    x, y = (points.astype(jnp.result_type(x, y)) for points in (x, y))
    bound = None if kernel is None else kernels.bind(kernel, x)
    if kernel is not None and is_concrete(x, y):
        kernels.check_definite(
            bound, np.concatenate([rows_on_host(z, slice(None, None, len(z) // 64 + 1)) for z in (x, y)])
        )
    value = _discrepancy(bound, x, as_weights(x_weights, x), y, as_weights(y_weights, y), root)
    if is_concrete(value) and not np.isfinite(np.asarray(value)):
        raise ValueError(NOT_FINITE)
    return value


@widening
def mmd_squared(
    x: PyTree,
    y: PyTree,
    *,
    kernel: KernelLike | None = None,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
) -> Array:
    """The squared MMD as a V-statistic: mean k(x, x') - 2 mean k(x, y) + mean k(y, y').

    It takes O((N + M)^2 d) time and O((N + M) d) memory, and works under `jit`, `vmap` and `grad`. For large samples in
    up to three dimensions, a `Gaussian` or `IMQ` kernel, such as the default, is summed on a grid in O(N + M) time,
    as in `ksd_squared`.

    Args:
        x: N points, with a leading axis on every array.
        y: M points of the same structure.
        kernel: A kernel, or any function k(x, y) of two flat vectors. The default is `IMQ` at the
            `bandwidth` of the even mixture of the two samples, so repeating a sample changes nothing.
        x_weights: Non-negative, of shape (N,). They are normalised.
        y_weights: Likewise, of shape (M,).

    >>> round(float(mmd_squared([0.0], [1.0], kernel=kernels.Gaussian(1.0))), 4)  # 2 - 2 exp(-1/2)
    0.7869
    """
    return _measure(x, y, kernel, x_weights, y_weights, root=False)


@widening
def mmd(
    x: PyTree,
    y: PyTree,
    *,
    kernel: KernelLike | None = None,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
) -> Array:
    """The maximum mean discrepancy: the root of `mmd_squared`, with the same arguments."""
    return _measure(x, y, kernel, x_weights, y_weights, root=True)
