"""The host loop of a descent, which runs the steps in compiled chunks and builds the `Result`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ksd_jax import kernels
from ksd_jax.core import precision
from ksd_jax.core.compiling import quick_jit
from ksd_jax.core.inputs import Layout, as_flag
from ksd_jax.descent.flow import Flow, State, start
from ksd_jax.runs.driver import Driver, Interrupted
from ksd_jax.runs.memory import require_memory
from ksd_jax.runs.result import Result, SamplingError, Status

# The widest cloud that float32 can handle. The gradient of the loss scales as the inverse cube of the width.
_WIDEST_FLOAT32 = 1e10
_TINY = 1e-60  # Samples that all coincide leave independent draws with no error.
_CHUNK_STEPS, _CHUNK_FLOATS = 256, 2**22
_SHORT_SUM = 2**13  # If no array of particles or data is larger, sums are accurate enough without a tree.


def _take_steps(flow: Flow, state: State, budget: Array, record: bool) -> tuple[State, Array, Array]:
    """Take up to `budget` steps. Return the state, a buffer of the losses and, if `record`, a buffer of the points."""
    points, first = state.iterate.points, state.steps
    capacity = min(_CHUNK_STEPS, max(1, _CHUNK_FLOATS // points.size)) if record else _CHUNK_STEPS

    def running(carry: tuple[State, Array, Array]) -> Array:
        return (carry[0].status == Status.RUNNING) & (carry[0].steps - first < jnp.minimum(budget, capacity))

    def step(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, losses, path = carry
        index, state = state.steps - first, flow.move(state)
        return (
            state,
            losses.at[index].set(state.loss),
            path.at[index].set(state.iterate.points) if record else path,
        )

    path = jnp.zeros((capacity * record, *points.shape), points.dtype)
    return lax.while_loop(running, step, (state, jnp.zeros(capacity, points.dtype), path))


_advance = quick_jit(_take_steps, static_argnames="record")


def _effort(flow: Flow, points: Array) -> dict[str, bool]:
    """The options of `quick_jit`. On a small problem, full compiler optimisation would cost more time than it saves."""
    return {
        "quick": len(points) ** 2 * (points.shape[1] + 20) < 1.5e7,
        "short_sums": max(map(np.size, jax.tree.leaves((flow, points)))) <= _SHORT_SUM,
    }


def _start(flow: Flow, points: Array, layout: Layout) -> State:
    """The state before step 0. For L-BFGS on a small problem it is built on the host, which saves a compilation.

    Under a mesh it would cost one instead, because the first step changes the sharding of such a state.
    """
    if flow.optimizer is None and _effort(flow, points)["quick"] and jax.sharding.get_abstract_mesh().empty:
        return jax.device_put(flow.start(np.asarray(points), layout))  # type: ignore[arg-type]
    return start(flow, points, layout)


class Run(NamedTuple):
    """A state, with what has been recorded on the host up to it."""

    state: State
    losses: np.ndarray
    path: np.ndarray


def drive(
    flow: Flow,
    points: Array,
    layout: Layout,
    driver: Driver,
    stage: str,
    max_steps: int,
    record: bool = False,
) -> Run:
    """Step until the flow stops by itself or has taken `max_steps` steps."""
    effort = _effort(flow, points)

    def advance(run: Run, budget: int) -> Run:
        first = int(run.state.steps)
        state, losses, path = _advance(flow, run.state, np.int32(min(budget, max_steps - first)), record, **effort)
        taken = int(state.steps) - first
        recorded = (np.concatenate([a, np.asarray(b)[:taken]]) for a, b in ((run.losses, losses), (run.path, path)))
        return Run(state, *recorded)

    run = Run(_start(flow, points, layout), np.zeros(0, points.dtype), np.zeros((0, *points.shape), points.dtype))
    finished = lambda run: int(run.state.status) != Status.RUNNING or int(run.state.steps) >= max_steps
    return driver.run(stage, advance, run, finished=finished, count=lambda run: len(run.losses), total=max_steps + 1)


def plain_loss(flow: Flow, points: Array, layout: Layout, record: bool) -> np.ndarray:
    """The loss without annealing or a penalty. It is step 0 of a new run, so the run's compiled loop computes it."""
    scales, is_penalised = jax.device_put((np.ones_like(flow.score_scales), np.False_))
    flow = flow.replace(score_scales=scales, is_penalised=is_penalised)
    effort = _effort(flow, points)
    return np.asarray(_advance(flow, _start(flow, points, layout), np.int32(1), record, **effort)[0].loss)


def solve(
    flow: Flow,
    points: Array,
    layout: Layout,
    *,
    name: str,
    max_steps: int,
    trajectory: bool,
    checkpoint: Any,
    progress: bool,
    measure: Callable[[Array], Array] | None = None,
) -> Result:
    """Check the problem, run the flow, and return its result or raise a `SamplingError`.

    The result's `ksd` is the root of the final loss, or `measure` of the final points.
    """
    trajectory = as_flag(trajectory, "trajectory")
    copies = 60 + 3 * trajectory * (max_steps + 1)
    remedy = "Use fewer particles" + (", fewer steps or trajectory=False." if trajectory else ".")
    require_memory(copies * points.nbytes, f"{name} on {len(points):,} particles", remedy)
    spread = np.ptp(np.asarray(points), axis=0).max()
    if points.dtype == np.float32 and spread > 0 and not 1 / _WIDEST_FLOAT32 < spread < _WIDEST_FLOAT32:
        raise precision.TooCoarse(
            f"The particles span {spread:.3g}, so their gradients are beyond the range of float32. Change the units "
            f"of the model, or first call {precision.ENABLE_X64}."
        )
    kernels.check_definite(flow.kernel, points)
    # Without annealing, max_steps is not among the values that a checkpoint must match, so a resumed run may raise it.
    driver = Driver((name, flow, points, layout, trajectory), checkpoint, progress)
    try:
        run = drive(flow, points, layout, driver, name, max_steps, trajectory)
        status = Status(int(run.state.status) or Status.STEP_LIMIT)
    except Interrupted as interruption:
        run, status = interruption.result, Status.INTERRUPTED
        if len(run.losses) == 0:
            raise KeyboardInterrupt from None
    if len(run.losses) == 0:
        raise flow.objective.explain_non_finite(points)
    end, is_whole = run.state.iterate.points, status not in (Status.INTERRUPTED, Status.NON_FINITE)
    particles = layout.unflatten(np.asarray(end))
    fault = flow.objective.fault(points, end, status != Status.STEP_LIMIT) if is_whole else None
    discrepancy, relative_error = np.sqrt(np.maximum(run.losses[-1], 0)), None
    if is_whole and not fault:
        # The last loss of the run will not do, since the line search may only have estimated it from the slopes.
        discrepancy = (
            np.asarray(measure(end)) if measure else np.sqrt(np.maximum(plain_loss(flow, end, layout, trajectory), 0))
        )
        independent = np.sqrt(max(flow.objective.single_draw_loss(flow.kernel, end), _TINY) / len(end))
        relative_error = discrepancy.dtype.type(discrepancy / independent)
    path = layout.unflatten(run.path) if trajectory else None
    result = jax.device_put(Result(particles, discrepancy, status, run.losses, path, relative_error=relative_error))
    if fault:
        raise SamplingError(fault, result.replace(status=Status.REFUSED))
    if status == Status.NON_FINITE:
        raise SamplingError(
            f"{name} diverged at step {len(run.losses)}: the loss or its gradient is no longer finite. Lower the "
            "optimiser's learning rate, and check that particles cannot leave the support of the target. The "
            "last finite particles are in this error's `result`.",
            result,
        )
    return result
