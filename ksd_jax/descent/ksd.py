"""KSD Descent. Reference: Korba, Aubin-Frankowski, Majewski and Ablin (2021)."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from ksd_jax import pairwise
from ksd_jax.core.compiling import quick_jit
from ksd_jax.core.inputs import Layout, as_count, as_start, as_weights, check_positive
from ksd_jax.core.precision import widening
from ksd_jax.core.pytree import PyTree, static
from ksd_jax.descent import checks, flow, moments, solver
from ksd_jax.descent.optimizers import noisy_steps
from ksd_jax.discrepancy.stein import SteinPairs, batched_total, discrepancy, explain_non_finite, stein_total
from ksd_jax.kernels import Kernel, KernelLike
from ksd_jax.runs.result import Result
from ksd_jax.runs.storage import PathLike
from ksd_jax.target.density import LogDensity, Target, as_target, evaluate
from ksd_jax.target.minibatch import Batches, Minibatched, as_batches

_CHECKED = 24  # After a run on minibatches, this many particles are checked with scores from all the data.
_RESOLVED = 10  # A loss this many times the rounding error of one term gives the KSD to about 0.2%.

_diagonal = quick_jit(pairwise.diagonal)


class OnDensity(flow.Objective):
    """An objective that is defined by a log-density.

    With the default kernel, it includes the term of `moments` that keeps the variances from shrinking.
    """

    target: Target
    is_default: bool = static()
    batches: Batches | None = None

    @classmethod
    def of(cls, log_density: LogDensity, layout: Layout, dtype: Any, kernel: Any, optimizer: Any) -> Self:
        batches = as_batches(log_density, layout, dtype)
        if batches is not None and optimizer is None:
            raise ValueError("Pure steps on minibatches need an optimizer, such as optax.adam with a falling rate.")
        return cls(as_target(log_density, layout, dtype), kernel is None, batches)

    def anchor(self, points: Array, step: Array, old: Any) -> Any:
        """Move the anchor to the particles' mean at regular intervals.

        That takes a pass over all the data. The interval is chosen so that these passes cost about as much as the steps
        between them.
        """
        if (batches := self.batches) is None:
            return None
        period = -(-batches.num_rows // (4 * batches.half * len(points)))
        return (points[0],) * 2 if old is None else lax.cond(step % period == 0, batches.anchor, lambda _: old, points)

    def estimates(self, points: Array, setting: flow.Setting) -> Array:
        """The exact scores with shape (1, N, d) or, for minibatches, two independent estimates with shape (2, N, d)."""
        if self.batches is None:
            return setting.score_scale * self.target.scores(points)[None]
        return setting.score_scale * self.batches.halves(points, setting.anchor, setting.step)

    def blank_covariance(self, points: Array) -> Array | None:
        return moments.blank_covariance(points) if self.is_default else None

    def covariance(self, points: Array) -> Array:
        return moments.covariance(self.target, points)

    def explain_non_finite(self, points: Array) -> Exception:
        return explain_non_finite(self.target, points)

    def fault(self, start: Array, end: Array, settled: bool) -> str | None:
        if self.batches is None:
            return checks.fault(self.target, start, end, settled)
        return checks.fault(self.target, start[:_CHECKED], end[:_CHECKED], settled=len(end) >= _CHECKED)

    def single_draw_loss(self, kernel: Kernel | None, points: Array) -> float:
        some = points if self.batches is None else points[:_CHECKED]
        scores = evaluate(self.target, some)[1]
        if kernel is not None:
            return np.mean(np.asarray(_diagonal(SteinPairs(kernel), (some, scores))), dtype=float)
        # For the default kernel, k_pi(x, x) = |s|^2 + d / l^2. That closed form saves a compilation.
        s = np.asarray(scores, float)
        return np.sum(s**2) / len(s) + s.shape[1] / float(flow.host_bandwidth(points)) ** 2


class SteinLoss(OnDensity):
    """The squared KSD of equally weighted points."""

    def loss(self, points: Array, setting: flow.Setting) -> Array:
        (count, dim), scores = points.shape, self.estimates(points, setting)
        total = (
            partial(stein_total, scores=scores[0]) if self.batches is None else partial(batched_total, halves=scores)
        )
        value = total(
            setting.kernel, points, weights=jnp.full(count, 1 / count, points.dtype), is_compact=self.is_default
        )
        if not self.is_default:
            return value
        weight = jnp.where(setting.is_penalised, 2 * dim / setting.length_scale**2, 0)
        return value + weight * moments.penalty(points, scores, setting.covariance)


def measured(objective: Any, kernel: Kernel | None, points: Array) -> Array:
    """The KSD of the final particles, as `ksd` computes it."""
    return discrepancy(
        objective.target, kernel, points, as_weights(None, points), "particles", batches=objective.batches
    )


def _final_ksd(descent: flow.Flow, layout: Layout, record: bool, points: Array) -> Any:
    """The KSD of the final particles.

    Taking it from the descent's own loss saves a compilation. That loss has a larger rounding error than `measured`,
    so it is used only if it is well above that error.
    """
    objective: Any = descent.objective
    if objective.batches is None:
        loss = solver.plain_loss(descent, points, layout, record)
        rounding = np.finfo(points.dtype).eps * abs(objective.single_draw_loss(descent.kernel, points))
        if _RESOLVED * rounding < loss < np.inf:
            return np.sqrt(loss)
    return measured(objective, descent.kernel, points)


def _score_scales(annealing: float | Sequence[float]) -> tuple[float, ...]:
    scales = tuple(np.ravel(annealing).tolist())
    for scale in scales:
        check_positive(scale, "Each factor in annealing")
    return scales if scales[-1:] == (1,) else (*scales, 1.0)


def _build(log_density: LogDensity, points: Array, layout: Layout, **options: Any) -> flow.Flow:
    objective = SteinLoss.of(log_density, layout, points.dtype, options["kernel"], options["optimizer"])
    return flow.make_flow(objective, points, layout, **options)


def ksd_descent(
    log_density: LogDensity,
    *,
    kernel: KernelLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    annealing: float | Sequence[float] = (),
    steps_per_stage: int = 500,
    tolerance: float = 1e-6,
) -> flow.Algorithm:
    """KSD Descent as pure `init` and `step` functions, for use under `jit`, `scan` and `vmap`.

    The arguments are those of `descend`; an annealing stage lasts at most `steps_per_stage` steps.
    A failure raises no error, so check `state.status`. Once the run has ended, further steps change nothing.

    >>> algorithm = ksd_descent(lambda x: -x**2 / 2)
    >>> start = algorithm.init(jnp.array([-1.0, 0.5, 2.0]))
    >>> state, info = algorithm.step(None, start)
    >>> bool(info.loss < start.loss)
    True
    """
    schedule: dict[str, Any] = {"score_scales": _score_scales(annealing), "steps_per_stage": steps_per_stage}
    return flow.as_algorithm(
        partial(_build, log_density, kernel=kernel, optimizer=optimizer, tolerance=tolerance, **schedule)
    )


@widening
def descend(
    log_density: LogDensity,
    particles: PyTree,
    *,
    kernel: KernelLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 2000,
    annealing: float | Sequence[float] = (),
    tolerance: float = 1e-6,
    trajectory: bool = False,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Result:
    """Move particles to a local minimum of their squared KSD.

    This is a local method: it refines a good start very accurately, but explores poorly. To sample a target without a
    good start, call `sample`.

    A step takes O(N^2 d) time and O(N d) memory. For large N in up to three dimensions, with a `Gaussian` or `IMQ`
    kernel such as the default, the time falls to O(N), as in `ksd_squared`.

    Args:
        log_density: Maps one point, an array or any pytree, to a scalar, up to a constant. Or a `Minibatched`,
            for which the default optimiser is Adam, at a rate that falls to zero at `max_steps`.
        particles: The start, with a leading axis of length N. Repeated rows are nudged apart.
        kernel: Used exactly as given. The default is `IMQ` at the particles' `bandwidth`, which is reset whenever the
            cloud has grown or shrunk by a quarter, plus a linear term that keeps the variances from shrinking.
        optimizer: Any Optax optimiser; the default is L-BFGS. `optax.sgd(gamma / 2)` gives plain gradient descent,
            x_i <- x_i - (gamma / N^2) sum_j grad_1 k_pi(x_i, x_j) for all i at once. That is Algorithm 1 of
            Chen and Li (2022).
        max_steps: The most steps to take, shared evenly among the stages of `annealing`.
        annealing: Factors by which to multiply the score in earlier stages, such as `[0.1]`. The flatter target frees
            particles that are stuck between modes. The last stage always uses the score itself.
        tolerance: The run has converged when ten L-BFGS steps in a row each lower the loss by less than this fraction,
            or when the gradient shows that moving the particles by one bandwidth would change it by less.
        trajectory: Whether to record the particles after every step.
        checkpoint: A file to save to as the run goes, and to resume from if it exists.
        progress: Whether a long run shows a bar.

    Returns:
        A `Result`. Ctrl-C returns one too, with the status `INTERRUPTED`.

    Raises:
        SamplingError: If the optimiser diverges, if particles escape or stop far from the target, if the log-density
            has the wrong sign, or if the particles reach a boundary of its support.

    >>> result = descend(lambda x: -x**2 / 2, jnp.linspace(0.0, 1.0, 30))
    >>> round(float(result.particles.std()), 1)
    1.0
    """
    points, layout = as_start(particles)
    scales = _score_scales(annealing)
    annealed = len(scales) > 1
    max_steps = as_count(max_steps, "max_steps", minimum=2 * len(scales) * annealed)
    schedule: dict[str, Any] = {"score_scales": scales, "steps_per_stage": annealed * max_steps // len(scales)}
    optimizer = optimizer or (noisy_steps(max_steps) if isinstance(log_density, Minibatched) else None)
    descent = _build(log_density, points, layout, kernel=kernel, optimizer=optimizer, tolerance=tolerance, **schedule)
    run_options: dict[str, Any] = {"trajectory": trajectory, "checkpoint": checkpoint, "progress": progress}
    measure = partial(_final_ksd, descent, layout, bool(trajectory))
    return solver.solve(
        descent, points, layout, name="KSD Descent", max_steps=max_steps, measure=measure, **run_options
    )
