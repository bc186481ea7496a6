"""Particles that follow a gradient: the pure step, and the run that every descent shares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from ksd_jax import kernels, lbfgs
from ksd_jax.driver import Driver, Interrupted, require_memory
from ksd_jax.inputs import Layout, as_cloud
from ksd_jax.kernels import Kernel
from ksd_jax.lbfgs import Iterate
from ksd_jax.pytree import Module, PyTree, select, static
from ksd_jax.result import Result, SamplingError, Status
from ksd_jax.tracing import Lifted, lift

_BANDWIDTH_DRIFT = 1.25  # the factor by which a cloud may grow or shrink before the default kernel follows
_PATIENCE = 10  # consecutive steps without progress that end a run
_MEASURABLE = 100  # the least decrease that is progress, in units of the loss's last place
_WIDEST_FLOAT32 = 1e10  # of a cloud, whose gradient goes as the inverse cube of that
_CHUNK_STEPS, _CHUNK_FLOATS = 256, 2**22


class Objective(Module):
    """What a flow lowers. A method of descent is a subclass, and nothing more."""

    def loss(self, points: Array, kernel: Kernel, score_scale: Array) -> Array:
        """A squared discrepancy of the (N, d) points."""
        raise NotImplementedError

    def loss_and_gradient(self, points: Array, kernel: Kernel, score_scale: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(self.loss)(points, kernel, score_scale)

    def default_kernel(self, length_scale: Array) -> Kernel:
        return kernels.Matched(kernels.IMQ(length_scale).terms())

    def explain_non_finite(self, points: Array) -> Exception:
        """Why the loss or its gradient is not finite at the start."""
        raise NotImplementedError


class State(Module):
    """What one step hands to the next. `status` holds a `Status` as an integer."""

    iterate: Iterate
    optimizer_state: Any
    length_scale: Array  # of the default kernel
    stage: Array  # the index into the annealing schedule
    restart: Array  # whether the loss and gradient are still to be evaluated
    idle: Array  # consecutive steps without progress
    steps: Array
    status: Array
    layout: Layout = static()

    @property
    def particles(self) -> PyTree:
        return self.layout.unflatten(self.iterate.points)

    @property
    def loss(self) -> Array:
        return self.iterate.loss


class Info(NamedTuple):
    """Diagnostics of one step."""

    loss: Array
    gradient_norm: Array
    status: Array


class Algorithm(NamedTuple):
    """`init(particles) -> state` and `step(key, state) -> (state, info)`, both pure. The key is unused."""

    init: Callable[..., State]
    step: Callable[[Any, State], tuple[State, Info]]


class Flow(Module):
    """An objective with its kernel, optimiser and stopping rule, as one pytree. Build it by `make_flow`."""

    objective: Objective
    kernel: Kernel | None
    optimizer: tuple[Lifted, Lifted] | None  # an Optax optimiser's init and update; None is L-BFGS
    score_scales: Array
    steps_per_stage: Array
    tolerance: Array

    def kernel_at(self, length_scale: Array) -> Kernel:
        return self.objective.default_kernel(length_scale) if self.kernel is None else self.kernel

    def start(self, points: Array, layout: Layout) -> State:
        """The state before step 0, which evaluates the loss and moves nothing."""
        iterate = Iterate(points, jnp.full((), jnp.inf, points.dtype), jnp.zeros_like(points))
        memory = lbfgs.init(points) if self.optimizer is None else self.optimizer[0](points)
        zero = jnp.int32(0)
        return State(iterate, memory, kernels.bandwidth(points), zero, jnp.bool_(True), zero, zero - 1, zero, layout)

    def step(self, state: State) -> State:
        """Take one step. A finished state stays as it is."""
        return select(state.status == Status.RUNNING, self.move(state), state)

    def move(self, state: State) -> State:
        """Take one step from a state that is still running."""
        old = state.iterate
        setting = self.kernel_at(state.length_scale), self.score_scales[state.stage]
        evaluate = lambda points: Iterate(points, *self.objective.loss_and_gradient(points, *setting))
        if self.optimizer is None:
            reach = state.length_scale * len(old.points) ** 0.5
            new, memory, stalled = lbfgs.step(evaluate, old, state.optimizer_state, reach, state.restart)
            measurable = _MEASURABLE * jnp.finfo(old.loss.dtype).eps
            slow = ~state.restart & (old.loss - new.loss < jnp.maximum(self.tolerance, measurable) * new.loss)
            idle = jnp.where(slow, state.idle + 1, 0)
            converged, stalled = (idle > _PATIENCE) & (self.tolerance >= measurable), stalled | (idle > _PATIENCE)
        else:
            moved = self.optimizer[1](old, state.optimizer_state, self.objective, setting)
            points, memory = select(state.steps < 0, (old.points, state.optimizer_state), moved)
            new = evaluate(points)
            rounding = jnp.finfo(points.dtype).eps * jnp.maximum(jnp.abs(points), state.length_scale)
            idle = jnp.where(jnp.all(jnp.abs(points - old.points) <= rounding), state.idle + 1, 0)
            converged, stalled = jnp.bool_(False), idle > _PATIENCE

        finite = jnp.isfinite(new.loss) & jnp.all(jnp.isfinite(new.gradient) & jnp.isfinite(new.points))
        length_scale = kernels.bandwidth(new.points)
        # The first-order relative change of the loss if each particle moved by a length scale: free of all units.
        change = jnp.linalg.norm(new.gradient * length_scale / jnp.abs(new.loss)) * len(new.points) ** 0.5
        converged |= change < self.tolerance
        steps = state.steps + 1

        drifted = jnp.abs(jnp.log(length_scale / state.length_scale)) > np.log(_BANDWIDTH_DRIFT)
        drifted &= self.kernel is None
        settled = (converged | stalled) & ~drifted
        out_of_time = steps >= (state.stage + 1) * self.steps_per_stage
        next_stage = (state.stage < len(self.score_scales) - 1) & (settled | out_of_time)
        status = jnp.where(settled & ~next_stage, jnp.where(converged, Status.CONVERGED, Status.STALLED), 0)
        return State(
            iterate=select(finite, new, old),
            optimizer_state=memory,
            length_scale=jnp.where(drifted, length_scale, state.length_scale),
            stage=state.stage + next_stage,
            restart=drifted | next_stage,
            idle=jnp.where(next_stage, 0, idle),
            steps=jnp.where(finite, steps, state.steps),
            status=jnp.where(finite, status, Status.NON_FINITE).astype(jnp.int32),
            layout=state.layout,
        )


def _lift_optimizer(optimizer: Any, flow: Flow, points: Array, layout: Layout) -> tuple[Lifted, Lifted]:
    """Trace an Optax optimiser, so that two equal ones share an executable. It sees the user's structure."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an Optax optimiser, such as optax.adam(0.1); got {optimizer!r}.")
    optimizer = optax.with_extra_args_support(optimizer)

    def init(points: Array) -> optax.OptState:
        strongly_typed = lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf))  # or step 1 would compile again
        return jax.tree.map(strongly_typed, optimizer.init(layout.unflatten(points)))

    def update(old: Iterate, state: optax.OptState, objective: Objective, setting: Any) -> Any:
        particles, gradient = layout.unflatten(old.points), layout.unflatten(old.gradient)
        loss = lambda particles: objective.loss(layout.flatten(particles), *setting)
        updates, new = optimizer.update(gradient, state, particles, value=old.loss, grad=gradient, value_fn=loss)
        new = jax.tree.map(lambda leaf, like: jnp.asarray(leaf).astype(like.dtype), new, state)
        return old.points + layout.flatten(updates).astype(old.points.dtype), new

    cloud, scalar = (jax.ShapeDtypeStruct(shape, points.dtype) for shape in (points.shape, ()))
    setting = jax.eval_shape(flow.kernel_at, scalar), scalar
    example = Iterate._make((cloud, scalar, cloud)), jax.eval_shape(init, cloud), flow.objective, setting
    return lift(init, cloud), lift(update, *example)


def make_flow(
    objective: Objective,
    points: Array,
    layout: Layout,
    *,
    kernel: kernels.KernelLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    score_scales: tuple[float, ...] = (1.0,),
    steps_per_stage: int = 0,
    tolerance: float,
) -> Flow:
    """Bind users' arguments to the shape and dtype of `points`."""
    bound = None if kernel is None else kernels.bind(kernel, points)
    numbers = (
        np.array(score_scales, points.dtype),
        np.int32(steps_per_stage),
        np.array(tolerance, points.dtype),
    )
    flow = Flow(objective, bound, None, *jax.device_put(numbers))
    return flow if optimizer is None else flow.replace(optimizer=_lift_optimizer(optimizer, flow, points, layout))


_step = jax.jit(Flow.step)
_start = jax.jit(Flow.start)


def as_algorithm(build: Callable[[Array, Layout], Flow]) -> Algorithm:
    """The pure `init` and `step` of the flow that `build(points, layout)` makes."""

    def init(particles: PyTree, key: Any = None) -> State:
        points, layout = as_cloud(particles)
        flow = build(points, layout)
        return _step(flow, _start(flow, points, layout))

    def step(key: Any, state: State) -> tuple[State, Info]:
        state = _step(build(state.iterate.points, state.layout), state)
        return state, Info(state.loss, jnp.linalg.norm(state.iterate.gradient), state.status)

    return Algorithm(init, step)


def _take_steps(flow: Flow, state: State, budget: Array, record: bool) -> tuple[State, Array, Array]:
    """Take up to `budget` steps, and return a buffer each of their losses and, on request, their points."""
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


_advance = jax.jit(_take_steps, static_argnames="record")
# Where XLA still has its older CPU emitters, they compile this loop in half the time, and run it a third slower.
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
_advance_briefly = jax.jit(_take_steps, static_argnames="record", compiler_options=_OLDER_EMITTERS)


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
    brief: bool = False,
) -> Run:
    """Step until the flow stops by itself or has taken `max_steps` steps. A `brief` run favours its compilation."""
    take_steps = _advance_briefly if brief else _advance

    def advance(run: Run, budget: int) -> Run:
        first = int(run.state.steps)
        state, losses, path = take_steps(flow, run.state, np.int32(min(budget, max_steps - first)), record)
        taken = int(state.steps) - first
        recorded = (np.concatenate([a, np.asarray(b)[:taken]]) for a, b in ((run.losses, losses), (run.path, path)))
        return Run(state, *recorded)

    run = Run(_start(flow, points, layout), np.zeros(0, points.dtype), np.zeros((0, *points.shape), points.dtype))
    finished = lambda run: int(run.state.status) != Status.RUNNING or int(run.state.steps) >= max_steps
    return driver.run(stage, advance, run, finished=finished, count=lambda run: len(run.losses), total=max_steps + 1)


def _final_loss(flow: Flow, run: Run, record: bool) -> np.ndarray:
    """The loss as a user would measure it: on the plain score, and at the final particles' own bandwidth."""
    state = run.state
    fresh = _start(flow, state.iterate.points, state.layout).replace(stage=np.int32(len(flow.score_scales) - 1))
    return np.asarray(_advance(flow, fresh, np.int32(1), record)[0].loss)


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
) -> Result:
    """Run a flow for a user, from the checks before it to the result or the error after it."""
    copies = 60 + 3 * trajectory * (max_steps + 1)
    remedy = "Use fewer particles" + (", fewer steps or trajectory=False." if trajectory else ".")
    require_memory(copies * points.nbytes, f"{name} on {len(points):,} particles", remedy)
    spread = np.ptp(np.asarray(points), axis=0).max()
    if points.dtype == np.float32 and spread > 0 and not 1 / _WIDEST_FLOAT32 < spread < _WIDEST_FLOAT32:
        raise ValueError(
            f"The particles span {spread:.3g}, so their gradients are beyond the range of float32. Change the units "
            'of the model, or pass float64 particles after jax.config.update("jax_enable_x64", True).'
        )
    # Without annealing, max_steps is no part of the problem, so a resumed run may raise it.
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
    loss = run.losses[-1] if status == Status.INTERRUPTED else _final_loss(flow, run, trajectory)
    particles = layout.unflatten(np.asarray(run.state.iterate.points))
    path = layout.unflatten(run.path) if trajectory else None
    result = jax.device_put(Result(particles, np.sqrt(np.maximum(loss, 0)), status, run.losses, path))
    if status == Status.NON_FINITE:
        raise SamplingError(
            f"{name} diverged at step {len(run.losses)}: the loss or its gradient is no longer finite. Lower the "
            "optimiser's learning rate, and check that particles cannot leave the support of the target. The "
            "last finite particles are in this error's `result`.",
            result,
        )
    return result
