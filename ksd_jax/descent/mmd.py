"""MMD Descent. Reference: Arbel, Korba, Salim and Gretton (2019), Maximum mean discrepancy gradient flow."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from ksd_jax import kernels, pairwise
from ksd_jax.core.compiling import jit, quick_jit
from ksd_jax.core.inputs import Layout, as_cloud, as_count, as_start, as_weights
from ksd_jax.core.precision import widening
from ksd_jax.core.process import isolated
from ksd_jax.core.pytree import PyTree
from ksd_jax.descent import flow, solver
from ksd_jax.discrepancy.mmd import NOT_FINITE, check_alike
from ksd_jax.kernels import Kernel, KernelLike
from ksd_jax.runs.result import Result
from ksd_jax.runs.storage import PathLike

_diagonal = quick_jit(pairwise.diagonal)


class MeanDiscrepancy(flow.Objective):
    """The squared MMD from equally weighted points to fixed samples."""

    samples: Array  # divided by `unit`
    weights: Array
    unit: Array  # the scale by which each coordinate is divided before the kernel is applied
    constant: Array  # the sum over pairs of samples, which does not depend on the particles

    def loss(self, points: Array, setting: flow.Setting) -> Array:
        kernel = setting.kernel
        points, weights = points / self.unit, jnp.full(len(points), 1 / len(points), points.dtype)
        cross = jnp.mean(pairwise.matvec(kernel, points, self.samples, self.weights))
        value = pairwise.total(kernel, points, weights) - 2 * cross + self.constant
        # The three terms nearly cancel, so rounding could make the value negative. It is raised to at least the size of
        # that rounding error, without changing the gradient.
        return value + jax.lax.stop_gradient(jnp.maximum(jnp.finfo(value.dtype).eps * self.constant - value, 0))

    def single_draw_loss(self, kernel: Kernel | None, points: Array) -> float:
        own = np.average(np.asarray(_diagonal(kernel, self.samples), float), weights=np.asarray(self.weights))
        return own - float(self.constant)

    def explain_non_finite(self, points: Array) -> Exception:
        return ValueError(NOT_FINITE)


def _spread(samples: Array, weights: Array) -> Array:
    return jax.vmap(lambda column: kernels.bandwidth(column[:, None], weights), in_axes=1)(samples)


@jit
def _objective(kernel: Kernel | None, samples: Array, weights: Array) -> tuple[MeanDiscrepancy, Kernel]:
    unit = _spread(samples, weights) if kernel is None else jnp.ones_like(samples[0])
    samples = samples / unit
    if kernel is None:
        length_scale = kernels.bandwidth(samples, weights)
        kernel = 0.5 * (kernels.IMQ(length_scale) + kernels.IMQ(length_scale / 4))
    return MeanDiscrepancy(samples, weights, unit, pairwise.total(kernel, samples, weights)), kernel


class _PreparedSamples(NamedTuple):
    """The checked samples with their own term of the MMD, which is computed once and shared by all steps."""

    objective: MeanDiscrepancy
    kernel: KernelLike
    layout: Layout

    def build(self, points: Array, layout: Layout, **options: Any) -> flow.Flow:
        check_alike(layout, self.layout, "particles and samples")
        objective = jax.tree.map(lambda leaf: leaf.astype(points.dtype), self.objective)
        return flow.make_flow(objective, points, layout, kernel=self.kernel, **options)


def _prepare(samples: PyTree, weights: ArrayLike | None, kernel: KernelLike | None) -> _PreparedSamples:
    samples, layout = as_cloud(samples, "samples")
    bound = None if kernel is None else kernels.bind(kernel, samples)
    kernels.check_definite(bound, samples)
    objective, bound = _objective(bound, samples, as_weights(weights, samples))
    return _PreparedSamples(objective, bound if kernel is None else kernel, layout)


@isolated
def mmd_descent(
    samples: PyTree,
    *,
    weights: ArrayLike | None = None,
    kernel: KernelLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    tolerance: float = 1e-6,
) -> flow.Algorithm:
    """MMD Descent as pure `init` and `step` functions, for use under `jit`, `scan` and `vmap`. See `descend_mmd`."""
    return flow.as_algorithm(
        partial(_prepare(samples, weights, kernel).build, optimizer=optimizer, tolerance=tolerance)
    )


@widening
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

    Start the particles among the samples, for example at a subset of them. Particles that start far away may stay
    there.

    A step takes O(N (N + M) d) time for M samples. For large N and M in up to three dimensions, with `Gaussian` or
    `IMQ` kernels such as the default, the time falls to O(N + M), as in `mmd_squared`.

    Args:
        samples: The M points to approach, with a leading axis on every array.
        particles: The start: N points of the same structure. Repeated rows are nudged apart.
        weights: The weights of the samples, such as those from `reweight`.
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
    descent = _prepare(samples, weights, kernel).build(points, layout, optimizer=optimizer, tolerance=tolerance)
    unit = np.ones(layout.size, points.dtype)
    if optimizer is None:  # L-BFGS runs in the rescaled coordinates, where the problem is better conditioned.
        unit, objective = np.asarray(descent.objective.unit), descent.objective.replace(unit=unit)  # type: ignore[attr-defined]
        descent, points = descent.replace(objective=objective), jax.device_put(np.asarray(points) / unit)
    run_options: dict[str, Any] = {"trajectory": trajectory, "checkpoint": checkpoint, "progress": progress}
    result = solver.solve(descent, points, layout, name="MMD descent", max_steps=max_steps, **run_options)
    restore = lambda cloud: jax.tree.map(jnp.multiply, cloud, layout.unflatten(unit))
    return result.replace(
        particles=restore(result.particles), trajectory=restore(result.trajectory) if trajectory else None
    )
