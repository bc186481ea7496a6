"""The optimisation step that all descent methods share, as a pure function that works under `jit` and `vmap`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from ksd_jax import kernels
from ksd_jax.core.compiling import jit, quick_jit
from ksd_jax.core.inputs import Layout, as_cloud
from ksd_jax.core.process import isolated
from ksd_jax.core.pytree import Module, PyTree, select, static
from ksd_jax.core.tracing import Lifted, lift
from ksd_jax.descent import lbfgs
from ksd_jax.descent.lbfgs import Iterate
from ksd_jax.kernels import Kernel
from ksd_jax.runs.result import Status

# The default kernel's length scale is reset when the cloud has grown or shrunk by this factor.
_BANDWIDTH_DRIFT = 1.25
_PATIENCE = 10  # A run ends after more than this many consecutive steps without progress.
_MEASURABLE = 100  # The smallest relative decrease of the loss that counts as progress, in machine epsilons.


def host_bandwidth(points: Any) -> Any:
    """`kernels.bandwidth`, computed with NumPy."""
    with np.errstate(over="ignore", invalid="ignore"):
        x = np.asarray(points, float)
        return points.dtype.type(np.sqrt(2 * np.var(x - x[0], axis=0).sum()) or 1)


class Setting(NamedTuple):
    """Everything that the loss depends on besides the points. L-BFGS restarts whenever this changes."""

    kernel: Kernel
    score_scale: Array
    is_penalised: Array
    length_scale: Array
    covariance: Array | None
    anchor: Any = None  # For minibatches, the reference point of the control variate and the full-data score there.
    step: Any = 0


class Objective(Module):
    """The function that a descent minimises. To add a descent method, subclass this."""

    def loss(self, points: Array, setting: Setting) -> Array:
        """A squared discrepancy of the (N, d) points."""
        raise NotImplementedError

    def loss_and_gradient(self, points: Array, setting: Setting) -> tuple[Array, Array]:
        return jax.value_and_grad(self.loss)(points, setting)

    def blank_covariance(self, points: Array) -> Array | None:
        """An array with the shape of `covariance`, for the initial state, or None if the loss needs no covariance."""
        return None

    def covariance(self, points: Array) -> Array:
        raise NotImplementedError

    def anchor(self, points: Array, step: Array, old: Any) -> Any:
        """For minibatches, the anchor of the control variate at this step. If `old` is None, it is a placeholder."""
        return None

    def fault(self, start: Array, end: Array, settled: bool) -> str | None:
        """Explain why the final particles are not a valid result, or return None. This runs on the host."""
        return None

    def single_draw_loss(self, kernel: Kernel | None, points: Array) -> float:
        """The expected squared discrepancy of one draw from the target, which the points represent.

        That of N independent draws is N times smaller. This runs on the host.
        """
        raise NotImplementedError

    def default_kernel(self, length_scale: Array) -> Kernel:
        return kernels.FittedIMQ(length_scale)

    def explain_non_finite(self, points: Array) -> Exception:
        """Why the loss or its gradient is not finite at the start."""
        raise NotImplementedError


class State(Module):
    """The state of a descent between two steps. `status` holds a `Status` as an integer."""

    iterate: Iterate
    optimizer_state: Any
    length_scale: Array  # the length scale of the default kernel
    covariance: Array | None
    anchor: Any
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
    is_penalised: Array  # whether the loss includes the objective's penalty, if it has one
    may_pause: bool = static(default=False)  # whether the optimiser may leave the points unchanged and move them later

    def setting(self, length_scale: Array, covariance: Array | None, stage: Any, anchor: Any, step: Any) -> Setting:
        kernel = self.objective.default_kernel(length_scale) if self.kernel is None else self.kernel
        return Setting(kernel, self.score_scales[stage], self.is_penalised, length_scale, covariance, anchor, step)

    def start(self, points: Array, layout: Layout) -> State:
        """The state before step 0, which evaluates the loss and moves nothing.

        With L-BFGS, NumPy points give a state of NumPy arrays, which needs no compilation.
        """
        xp, bandwidth = (np, host_bandwidth) if isinstance(points, np.ndarray) else (jnp, kernels.bandwidth)
        iterate = Iterate(points, xp.full((), np.inf, points.dtype), xp.zeros_like(points))
        memory = lbfgs.init(points) if self.optimizer is None else self.optimizer[0](points)
        zero, scales = xp.int32(0), (bandwidth(points), self.objective.blank_covariance(points))
        anchor = self.objective.anchor(points, zero, None)
        return State(iterate, memory, *scales, anchor, zero, xp.bool_(True), zero, zero - 1, zero, layout)

    def step(self, state: State) -> State:
        """Take one step. A finished state stays as it is."""
        return select(state.status == Status.RUNNING, self.move(state), state)

    def move(self, state: State) -> State:
        """Take one step from a state that is still running."""
        old, covariance = state.iterate, state.covariance
        if covariance is not None:
            is_due = state.restart & self.is_penalised
            covariance = lax.cond(is_due, lambda: self.objective.covariance(old.points), lambda: covariance)
        anchor = self.objective.anchor(old.points, state.steps + 1, state.anchor)
        setting = self.setting(state.length_scale, covariance, state.stage, anchor, state.steps + 1)
        evaluate = lambda points: Iterate(points, *self.objective.loss_and_gradient(points, setting))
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
            converged, stalled = jnp.bool_(False), (idle > _PATIENCE) & (not self.may_pause)

        finite = jnp.isfinite(new.loss) & jnp.all(jnp.isfinite(new.gradient) & jnp.isfinite(new.points))
        length_scale = kernels.bandwidth(new.points)
        # A dimensionless measure of the gradient: the relative change of the loss, to first order, if each particle
        # moved by one length scale.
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
            covariance=covariance,
            anchor=anchor,
            stage=state.stage + next_stage,
            restart=drifted | next_stage,
            idle=jnp.where(next_stage, 0, idle),
            steps=jnp.where(finite, steps, state.steps),
            status=jnp.where(finite, status, Status.NON_FINITE).astype(jnp.int32),
            layout=state.layout,
        )


def _with_optimizer(optimizer: Any, flow: Flow, points: Array, layout: Layout) -> Flow:
    """Trace an Optax optimiser, so that two equal ones share an executable.

    The optimiser receives the particles in the user's pytree structure and in JAX's default float dtype, since Optax's
    line searches assume that dtype.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an Optax optimiser, such as optax.adam(0.1); got {optimizer!r}.")
    optimizer, searches = optax.with_extra_args_support(optimizer), []
    as_users = lambda flat: layout.unflatten(flat.astype(float))

    def init(points: Array) -> optax.OptState:
        # Weakly typed leaves would change their type in the first step, which would then be compiled a second time.
        strongly_typed = lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf))
        return jax.tree.map(strongly_typed, optimizer.init(as_users(points)))

    def update(old: Iterate, state: optax.OptState, objective: Objective, setting: Setting) -> Any:
        def loss(particles: PyTree) -> Array:
            searches.append(True)
            return objective.loss(layout.flatten(particles).astype(points.dtype), setting).astype(float)

        extras = {"value": old.loss.astype(float), "grad": as_users(old.gradient), "value_fn": loss}
        updates, new = optimizer.update(extras["grad"], state, as_users(old.points), **extras)
        new = jax.tree.map(lambda leaf, like: jnp.asarray(leaf).astype(like.dtype), new, state)
        return old.points + layout.flatten(updates).astype(points.dtype), new

    cloud, scalar = (jax.ShapeDtypeStruct(shape, points.dtype) for shape in (points.shape, ()))
    zero, objective = jnp.int32(0), flow.objective
    blank = lambda x, scale: flow.setting(
        scale, objective.blank_covariance(x), 0, objective.anchor(x, zero, None), zero
    )
    setting = jax.eval_shape(blank, cloud, scalar)
    state = jax.eval_shape(init, cloud)
    lifted = lift(init, cloud), lift(update, Iterate._make((cloud, scalar, cloud)), state, flow.objective, setting)
    # An optimiser with state, such as a schedule or a gradient accumulator, may leave the points unchanged for any
    # number of steps. If one with a line search does so, it has stalled.
    return flow.replace(optimizer=lifted, may_pause=bool(jax.tree.leaves(state)) and not searches)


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
    """Build a `Flow`, with its kernel and optimiser traced for the shape and dtype of `points`."""
    bound = None if kernel is None else kernels.bind(kernel, points)
    numbers = (
        np.array(score_scales, points.dtype),
        np.int32(steps_per_stage),
        np.array(tolerance, points.dtype),
        np.True_,
    )
    flow = Flow(objective, bound, None, *jax.device_put(numbers))
    return flow if optimizer is None else _with_optimizer(optimizer, flow, points, layout)


_step = jit(Flow.step)
start = quick_jit(Flow.start)


def as_algorithm(build: Callable[[Array, Layout], Flow]) -> Algorithm:
    """The pure `init` and `step` of the flow that `build(points, layout)` makes."""

    @isolated
    def init(particles: PyTree, key: Any = None) -> State:
        points, layout = as_cloud(particles)
        flow = build(points, layout)
        return _step(flow, start(flow, points, layout))

    @isolated
    def step(key: Any, state: State) -> tuple[State, Info]:
        state = _step(build(state.iterate.points, state.layout), state)
        return state, Info(state.loss, jnp.linalg.norm(state.iterate.gradient), state.status)

    return Algorithm(init, step)
