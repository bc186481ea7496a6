"""The sampler's view of the density: unconstrained, in float64, and safe to evaluate anywhere from the host."""

import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ksd_jax.core import budget, precision
from ksd_jax.core.batching import padded
from ksd_jax.core.compiling import ahead, side_by_side
from ksd_jax.core.inputs import Layout
from ksd_jax.core.interpreting import with_bounded_loops
from ksd_jax.core.tracing import lift, lift_pure, scalar_valued, with_gradient
from ksd_jax.sampling import quantities
from ksd_jax.sampling.chains.ensemble import Model
from ksd_jax.sampling.settings import SETTINGS
from ksd_jax.target.bounds import Bounds
from ksd_jax.target.density import LogDensity, Target, unconstrained_target
from ksd_jax.target.whitening import Frame

CALLBACK_ERRORS = jax.errors.JaxRuntimeError, ValueError  # An exception in a callback arrives as one of these.


class Refusal(Exception):
    """The target cannot be sampled. `sample` attaches these points to the `SamplingError` that it raises."""

    def __init__(self, message: str, points: np.ndarray) -> None:
        super().__init__(message)
        self.points = np.atleast_2d(points)


def unconstrained(log_density: LogDensity, layout: Layout, bounds: Bounds, dtype: Any, widen: bool = True) -> Model:
    """Trace a log-density as a `Model` on unconstrained float64 coordinates.

    In float32, a log-density of 1e7 is rounded to a whole number, which ruins the Metropolis test. So the function is
    evaluated in float64. It is evaluated in `dtype` instead if `widen` is false, if it cannot be traced in float64, or
    if it draws random numbers, which would change with the precision.
    """
    scalar = scalar_valued(log_density, "log_density")
    on_flat = lambda flat: scalar(layout.unflatten(flat))

    def build(function: Callable[[Array], Array]) -> Model:
        def observe(free: Array) -> Array:
            point = bounds.constrain(free, jnp)
            return jnp.concatenate([point, *(value.astype(point.dtype) for value in quantities.derived(plain, point))])

        with precision.float64():
            example = jax.ShapeDtypeStruct((layout.size,), np.float64)
            if bounds.are_free:  # One trace serves both purposes. Tracing an ODE solver takes longer than sampling.
                target = Target(with_gradient(plain := lift_pure(function, "log_density", example)), layout)
            else:
                plain, target = lift(function, example), unconstrained_target(function, layout, bounds, example.dtype)
            return Model(target, lift(observe, example))

    try:
        if widen or dtype == np.float64:
            model = build(on_flat)
            if dtype == np.float64 or "random_bits" not in model.target.value_and_score.program.primitives:
                return model
    except ValueError:
        pass  # If the precision was not the cause, the trace below raises the error again.
    native = lift(on_flat, jax.ShapeDtypeStruct((layout.size,), dtype))
    return build(lambda flat: native(flat.astype(dtype)).astype(flat.dtype))


def _evaluate(target: Target, batches: Array, count: Array, limit: Array) -> tuple[Array, Array]:
    """Evaluate the first `count` batches. In batches of one point, `while` loops stop after `limit` iterations."""

    def one(index: Array, outputs: tuple[Array, Array]) -> tuple[Array, Array]:
        if batches.shape[1] == 1:
            values, scores = (a[None] for a in with_bounded_loops(target.value_and_score, limit, batches[index, 0]))
        else:
            values, scores = target.evaluate(batches[index])
        return outputs[0].at[index].set(values), outputs[1].at[index].set(scores)

    return lax.fori_loop(np.int32(0), count, one, (jnp.zeros_like(batches[..., 0]), jnp.zeros_like(batches)))


class Density:
    """Evaluates the log-density and the score at any number of NumPy points, with one compiled program.

    Far from the mass, a solver inside the density may never finish, or may raise an exception. Such a point counts as
    outside the support.
    """

    def __init__(self, target: Target, pulse: Callable[[], None] = lambda: None) -> None:
        program, dim = target.value_and_score.program, target.layout.size
        self.target, self.names, self._pulse = target, target.layout.names, pulse
        self.cost = program.work * (SETTINGS.loop_cost if "while" in program.primitives else 1)
        # `gradient_work` is the cost of one gradient plus the integrator's own work.
        self.gradient_work = self.cost + SETTINGS.work_per_coordinate * dim + SETTINGS.work_per_gradient
        self.calls_out = program.calls_out
        alone = budget.on_cpu() and jax.sharding.get_abstract_mesh().empty and not self.calls_out
        self.num_threads = SETTINGS.threads if alone else 1
        self.evaluations, self.is_cheap = 0, program.work < SETTINGS.quick_work
        # With a `while` loop, points are evaluated one at a time, since a batch would wait for its slowest point.
        size = 1 if "while" in program.primitives else int(np.clip(SETTINGS.batch_work // 4 // self.cost, 8, 32))
        self._shape = (
            max(1, min(SETTINGS.host_floats // dim, 16 * SETTINGS.batch_work // self.cost, 1024) // size),
            size,
            dim,
        )
        self._batch = self._shape[0] * size
        self._loop_limit, self._batch_seconds = np.int32(SETTINGS.least_loop_limit), np.inf
        self._compiled = ahead(
            _evaluate, target, np.zeros(self._shape), np.int32(0), self._loop_limit, quick=self.is_cheap
        )

    def calibrate(self, point: np.ndarray) -> float:
        """Set the limit on loop iterations from a plausible point, and return the log-density there.

        An exception at this point is passed on to the user.
        """
        limit, has_loops = SETTINGS.least_loop_limit // 4, "while" in self.target.value_and_score.program.primitives
        while True:
            values, scores = self._rows(point[None], np.int32(limit))
            if not has_loops or np.isfinite(values + scores.sum()) or limit >= SETTINGS.most_loop_limit:
                self._loop_limit = max(self._loop_limit, np.int32(SETTINGS.loop_margin * limit))
                return float(values[0])
            limit *= 2

    def _rows(self, rows: np.ndarray, limit: np.int32) -> tuple[np.ndarray, np.ndarray]:
        (count, dim), started = rows.shape, time.perf_counter()
        batches, used = padded(rows, self._batch).reshape(self._shape), -(-count // self._shape[1])
        values, scores = map(np.asarray, self._compiled(self.target, batches, np.int32(used), limit))
        self._batch_seconds = min(self._batch_seconds, (time.perf_counter() - started) / used)
        return values.ravel()[:count], scores.reshape(-1, dim)[:count]

    def _guarded(self, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Evaluate the rows. If a callback raises, bisect to find the rows at fault, and give them NaN."""
        try:
            return [self._rows(rows, self._loop_limit)]
        except CALLBACK_ERRORS:
            if not self.calls_out:
                raise
            if len(rows) == 1:
                return [(np.full(1, np.nan), rows * np.nan)]
            return [part for half in np.array_split(rows, 2) for part in self._guarded(half)]

    def raw(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log-densities and scores of points with any leading axes."""
        rows = points.reshape(-1, points.shape[-1])
        # The shares hold whole batches, so the results are the same with any number of threads.
        batches, self.evaluations = -(-len(rows) // self._shape[1]), self.evaluations + len(rows)
        is_long = SETTINGS.threaded_seconds < batches * self._batch_seconds < np.inf
        threads = min(self.num_threads, batches) if is_long else 1
        shares = np.split(rows, np.arange(1, threads) * batches // threads * self._shape[1])

        def evaluate(thread: int) -> list[tuple[np.ndarray, np.ndarray]]:
            parts = []
            for start in range(0, len(shares[thread]), self._batch):
                parts += self._guarded(shares[thread][start : start + self._batch])
                if thread == 0:
                    self._pulse()
            return parts

        parts = evaluate(0) if threads == 1 else list(chain.from_iterable(side_by_side(evaluate, threads)))
        values, scores = (np.concatenate(column) for column in zip(*parts, strict=True))
        return values.reshape(points.shape[:-1]), scores.reshape(points.shape)

    def is_smooth_at(self, points: np.ndarray, perturbations: np.ndarray) -> np.ndarray:
        """Whether the change in log-density over a small perturbation agrees with the score.

        Far from the mass, cancellation between huge terms can produce rounding noise that looks like a local maximum.
        """
        values, scores = self(np.stack([points - perturbations, points + perturbations]))
        change = values[1] - values[0]
        return np.abs(change - np.sum(scores * perturbations, axis=(0, 2))) < 0.05 + 0.01 * np.abs(change)

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `raw`, but a point where anything is not finite has log-density -inf and score zero."""
        values, scores = self.raw(points)
        usable = np.isfinite(values + np.einsum("...i->...", scores))
        if usable.all():
            return values, scores
        return np.where(usable, values, -np.inf), np.where(usable[..., None], scores, 0)


def float32_suffices(narrow: Target, density: Density, frames: Sequence[Frame], rng: np.random.Generator) -> bool:
    """Whether a target that computes in float32 agrees with `density` at draws from the modes' frames."""
    z = rng.standard_normal((max(1, 64 // len(frames)), len(density.names)))
    points = np.array([frame.unwhiten(z) for frame in frames])
    (values, scores), (exact, exact_scores) = Density(narrow)(points), density(points)
    whitened = np.array([frame.whiten_scores(rows) for frame, rows in zip(frames, scores - exact_scores, strict=True)])
    errors = np.nan_to_num(values - exact, nan=0)  # NaN where both are outside the support
    return bool(np.std(errors) < SETTINGS.float32_error and np.std(whitened) < SETTINGS.float32_error)
