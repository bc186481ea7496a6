"""The maximum mean discrepancy (MMD) between two samples, and its descent.

References: Gretton et al. (2012), A kernel two-sample test; Arbel, Korba, Salim and Gretton (2019),
Maximum mean discrepancy gradient flow.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from ksd_jax import flow, kernels, pairwise, solver
from ksd_jax.inputs import Layout, as_cloud, as_count, as_start, as_weights
from ksd_jax.kernels import Kernel, KernelLike
from ksd_jax.pytree import PyTree, is_concrete
from ksd_jax.result import Result
from ksd_jax.stein import safe_sqrt
from ksd_jax.storage import PathLike

_NOT_FINITE = "The MMD is not finite, though the points are. The kernel must be smooth where two points coincide."


def _check_alike(layout: Layout, other: Layout, names: str) -> None:
    """Points must match leaf by leaf, though a scalar may meet an array of shape (1,)."""
    squeezed = [[tuple(n for n in shape if n != 1) for shape in each.shapes] for each in (layout, other)]
    if layout.structure != other.structure or squeezed[0] != squeezed[1]:
        raise ValueError(
            f"The points of {names} must have one structure and shape, after the leading axis. Got "
            f"{layout.structure} with {layout.shapes}, and {other.structure} with {other.shapes}."
        )


@partial(jax.jit, static_argnames="root")
def _discrepancy(kernel: Kernel | None, x: Array, x_weights: Array, y: Array, y_weights: Array, root: bool) -> Array:
    points, signed = jnp.concatenate([x, y]), jnp.concatenate([x_weights, -y_weights])
    if kernel is None:
        kernel = kernels.default_kernel(points, jnp.concatenate([x_weights, y_weights]))
    value = pairwise.total(kernel, points, signed)
    return safe_sqrt(value) if root else value


def _measure(x: PyTree, y: PyTree, kernel: KernelLike | None, x_weights: Any, y_weights: Any, root: bool) -> Array:
    (x, layout), (y, other) = as_cloud(x, "x"), as_cloud(y, "y")
    _check_alike(layout, other, "x and y")
    x, y = (points.astype(jnp.result_type(x, y)) for points in (x, y))
    bound = None if kernel is None else kernels.bind(kernel, x)
    value = _discrepancy(bound, x, as_weights(x_weights, x), y, as_weights(y_weights, y), root)
    if is_concrete(value) and not np.isfinite(np.asarray(value)):
        raise ValueError(_NOT_FINITE)
    return value


def mmd_squared(
    x: PyTree,
    y: PyTree,
    *,
    kernel: KernelLike | None = None,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
) -> Array:
    """The squared MMD as a V-statistic: mean k(x, x') - 2 mean k(x, y) + mean k(y, y').

    It takes O((N + M)^2 d) time and O((N + M) d) memory, and works under `jit`, `vmap` and `grad`.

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


class MeanDiscrepancy(flow.Objective):
    """The squared MMD from equally weighted points to fixed samples."""

    samples: Array  # divided by `unit`
    weights: Array
    unit: Array  # of each coordinate, as the kernel sees it
    constant: Array  # the samples' own term, computed once

    def loss(self, points: Array, kernel: Kernel, score_scale: Array) -> Array:
        points, weights = points / self.unit, jnp.full(len(points), 1 / len(points), points.dtype)
        cross = jnp.mean(pairwise.matvec(kernel, points, self.samples, self.weights))
        value = pairwise.total(kernel, points, weights) - 2 * cross + self.constant
        # The three terms cancel. Below their rounding error the value is noise, and could turn negative.
        return value + jax.lax.stop_gradient(jnp.maximum(jnp.finfo(value.dtype).eps * self.constant - value, 0))

    def explain_non_finite(self, points: Array) -> Exception:
        return ValueError(_NOT_FINITE)


def _spread(samples: Array, weights: Array) -> Array:
    return jax.vmap(lambda column: kernels.bandwidth(column[:, None], weights), in_axes=1)(samples)


@jax.jit
def _objective(kernel: Kernel | None, samples: Array, weights: Array) -> tuple[MeanDiscrepancy, Kernel]:
    unit = _spread(samples, weights) if kernel is None else jnp.ones_like(samples[0])
    samples = samples / unit
    if kernel is None:
        length_scale = kernels.bandwidth(samples, weights)
        kernel = 0.5 * (kernels.IMQ(length_scale) + kernels.IMQ(length_scale / 4))
    return MeanDiscrepancy(samples, weights, unit, pairwise.total(kernel, samples, weights)), kernel


class _Goal(NamedTuple):
    """The samples, read and summed over once, for any number of flows."""

    objective: MeanDiscrepancy
    kernel: KernelLike
    layout: Layout

    def build(self, points: Array, layout: Layout, **options: Any) -> flow.Flow:
        _check_alike(layout, self.layout, "particles and samples")
        objective = jax.tree.map(lambda leaf: leaf.astype(points.dtype), self.objective)
        return flow.make_flow(objective, points, layout, kernel=self.kernel, **options)


def _goal(samples: PyTree, weights: ArrayLike | None, kernel: KernelLike | None) -> _Goal:
    samples, layout = as_cloud(samples, "samples")
    bound = None if kernel is None else kernels.bind(kernel, samples)
    objective, bound = _objective(bound, samples, as_weights(weights, samples))
    return _Goal(objective, bound if kernel is None else kernel, layout)


def mmd_descent(
    samples: PyTree,
    *,
    weights: ArrayLike | None = None,
    kernel: KernelLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    tolerance: float = 1e-6,
) -> flow.Algorithm:
    """The pure `init` and `step` beneath `descend_mmd`, for `jit`, `scan` and `vmap`."""
    return flow.as_algorithm(partial(_goal(samples, weights, kernel).build, optimizer=optimizer, tolerance=tolerance))


def descend_mmd(
    samples: PyTree,
    particles: PyTree,
    *,
    weights: ArrayLike | None = None,
    kernel: KernelLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 2000,
    tolerance: float = 1e-6,
    trajectory: bool = False,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Result:
    """Move particles to a local minimum of their squared MMD to `samples`. It needs no density.

    A step takes O(N (N + M) d) time for M samples. Start inside the samples, at a subset of them for
    instance: particles that start far away can be left there.

    Args:
        samples: The M points to approach, with a leading axis on every array.
        particles: The start: N points of the same structure. Repeated rows are nudged apart.
        weights: Of the samples, such as those of `reweight`.
        kernel: Used exactly as given. The default is the mean of two `IMQ`s, at the samples' `bandwidth`
            and at a quarter of it, with each coordinate in units of the samples' spread.
        optimizer: Any Optax optimiser; the default is L-BFGS.
        max_steps: The most steps to take.
        tolerance: As in `descend`.
        trajectory: Whether to record the particles after every step.
        checkpoint: A file to save to as the run goes, and to resume from if it exists.
        progress: Whether a long run shows a bar.

    Returns:
        A `Result`, whose `ksd` field holds the MMD and whose `history` holds its square.

    >>> samples = jnp.linspace(0.0, 1.0, 200)
    >>> result = descend_mmd(samples, samples[:10])
    >>> round(float(result.particles.mean()), 2)
    0.5
    """
    points, layout = as_start(particles)
    max_steps = as_count(max_steps, "max_steps", minimum=0)
    descent = _goal(samples, weights, kernel).build(points, layout, optimizer=optimizer, tolerance=tolerance)
    unit = np.ones(layout.size, points.dtype)
    if optimizer is None:  # L-BFGS works in the kernel's units, where the problem is well scaled
        unit, objective = np.asarray(descent.objective.unit), descent.objective.replace(unit=unit)  # type: ignore[attr-defined]
        descent, points = descent.replace(objective=objective), jax.device_put(np.asarray(points) / unit)
    run_options: dict[str, Any] = {"trajectory": trajectory, "checkpoint": checkpoint, "progress": progress}
    result = solver.solve(descent, points, layout, name="MMD descent", max_steps=max_steps, **run_options)
    restore = lambda cloud: jax.tree.map(jnp.multiply, cloud, layout.unflatten(unit))
    return result.replace(
        particles=restore(result.particles), trajectory=restore(result.trajectory) if trajectory else None
    )
