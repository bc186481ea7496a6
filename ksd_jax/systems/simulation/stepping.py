"""The pure time stepper beneath `simulate` and `estimate`.

It advances a group of runs on one clock: their interacting particles and, if asked, their independent
copies under the same noise. Steps are fixed, or chosen as the run goes.
"""

import enum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ksd_jax import pairwise
from ksd_jax.core import noise
from ksd_jax.core.inputs import check_positive
from ksd_jax.core.pytree import Module, PyTree, is_concrete, select, static
from ksd_jax.kernels.fourier import Fourier
from ksd_jax.pairwise import sums
from ksd_jax.systems.dynamics import Dynamics, gradients
from ksd_jax.systems.simulation import forces

_SAMPLE = 256  # the particles that are watched to choose and to check a step
_BLOCK_FLOATS = 2**19


class Scheme(NamedTuple):
    """A Runge-Kutta scheme in which each stage starts from the slope before it."""

    offsets: tuple[float, ...]
    weights: tuple[float, ...]
    stability_limit: float


SCHEMES = {
    "euler": Scheme((), (1.0,), 2.0),
    "heun": Scheme((1.0,), (1 / 2, 1 / 2), 2.0),
    "rk4": Scheme((1 / 2, 1 / 2, 1.0), (1 / 6, 1 / 3, 1 / 3, 1 / 6), 2.785),
}


class Fault(enum.IntEnum):
    NONE = 0
    INTERPOLATION = 1  # the step was not taken, and a higher degree can take it
    NON_FINITE = 2
    UNSTABLE = 3
    VANISHING_STEP = 4


class Clouds(NamedTuple):
    """Positions, or anything of their shape."""

    interacting: Array  # (runs, N, d)
    independent: Array | None = None  # (runs, N, d)
    reference: Array | None = None  # (1, M, d): a further interacting cloud, which stands in for mu_t


class State(NamedTuple):
    clouds: Clouds
    drift: Clouds
    seeds: Array  # one for each run, and a last one for the reference
    interval: Array  # the index of the requested time that comes next
    elapsed: Array  # since the one before it
    steps: Array  # taken since then
    step_size: Array  # of the next adaptive step
    growth: Array  # of the drift, over the latest run of unstable steps
    primed: Array  # whether `drift` has been evaluated
    fault: Array


def _sample(cloud: Array, size: int = _SAMPLE) -> Array:
    points = cloud.reshape(-1, cloud.shape[-1])
    return lax.slice_in_dim(points, 0, None, -(-len(points) // size))


def _largest(tree: PyTree) -> Array:
    """The largest magnitude, or NaN if there is one."""
    return jnp.stack([jnp.where(jnp.isnan(leaf), jnp.inf, jnp.abs(leaf)).max() for leaf in jax.tree.leaves(tree)]).max()


class Stepper(Module):
    """A system with its scheme. Build it by `make_stepper`.

    Attributes:
        environment: The nodes and weights of a stationary law, which drive the independent copies. With
            neither this nor a reference cloud, they feel no pair force: that of the limit vanishes.
        step_size: The longest step, or None for adaptive steps.
        resolution: What an adaptive step times the fastest rate should be. The bias is about its square over 4.
        degree: Of the interpolation of pair forces, or 0 for plain sums.
    """

    dynamics: Dynamics
    environment: tuple[Array, Array] | None
    step_size: Array | None
    resolution: Array
    method: str = static()
    degree: int = static(default=0)

    def _drift_under(self, x: Array, y: Array, weights: Array | None = None) -> tuple[Array, Array]:
        drift = self.dynamics.drift_without_pairs(x, y, sums.equal_weights(y))
        if self.dynamics.interaction is None:
            return drift, jnp.bool_(True)
        force, accurate = forces.pair_force(self.dynamics.interaction, x, y, weights, self.degree)
        return drift + force, accurate

    @property
    def _has_pair_sums(self) -> bool:
        return self.dynamics.mean_field is not None or forces.without(self.dynamics.interaction, Fourier) is not None

    def drift(self, clouds: Clouds) -> tuple[Clouds, Array]:
        """The drift of every particle, and whether interpolation was accurate."""
        runs, copies, reference = clouds
        count, dim = runs.shape[1:]
        limit = max(1, _BLOCK_FLOATS // (count * (self.degree // 4 or count))) if self._has_pair_sums else len(runs)
        own, accurate = pairwise.map_rows(jax.vmap(lambda x: self._drift_under(x, x)), runs, limit)
        if copies is None:
            return Clouds(own), accurate.all()
        x = copies.reshape(-1, dim)
        if reference is not None:  # one pass moves the copies and the cloud that drives them
            drift, also = self._drift_under(jnp.concatenate([x, reference[0]]), reference[0])
            return Clouds(own, drift[: len(x)].reshape(runs.shape), drift[None, len(x) :]), accurate.all() & also
        if self.environment is not None:
            drift, also = self._drift_under(x, *self.environment)
            return Clouds(own, drift.reshape(runs.shape)), accurate.all() & also
        drift = self.dynamics.drift_without_pairs(x, x, sums.equal_weights(x))
        return Clouds(own, drift.reshape(runs.shape)), accurate.all()

    def start(self, clouds: Clouds, seeds: Array) -> State:
        dtype, count = clouds.interacting.dtype, jnp.uint32(0)
        zero, drift = jnp.zeros((), dtype), jax.tree.map(jnp.zeros_like, clouds)
        return State(clouds, drift, seeds, count, zero, count, zero, zero + 1, jnp.bool_(False), jnp.int32(0))

    def _kicks(self, state: State, h: Array) -> Clouds:
        """sqrt(2 h / beta) times normal draws, the same for a particle and its copy."""
        if (beta := self.dynamics.beta) is None:
            return jax.tree.map(lambda _: jnp.zeros_like(h), state.clouds)

        def draw(seeds: Array, like: Array) -> Array:
            normal = lambda seed: noise.normal(seed, state.steps, like.shape[1:], like.dtype)
            return jnp.sqrt(2 * h / beta) * jax.vmap(normal)(seeds)

        interacting, independent, reference = state.clouds
        shared = draw(state.seeds[:-1], interacting)
        own = None if reference is None else draw(state.seeds[-1:], reference)
        return Clouds(shared, None if independent is None else shared, own)

    def _stages(self, x: Clouds, drift: Clouds, kicks: Clouds, h: Array) -> tuple[Clouds, Clouds, Clouds, Array]:
        """The new positions, the drift there, the drift of the stage before, and whether all were accurate."""
        scheme = SCHEMES[self.method]
        # The last pass forms the step itself. It also evaluates the drift that the next step starts from.
        table = np.array([(*scheme.offsets, scheme.weights[-1]), np.eye(len(scheme.weights))[-1], scheme.weights])

        def stage(carry: Any, row: Any) -> tuple[Any, None]:
            (_, slope, _, total, accurate), (offset, last, weight) = carry, row
            point = jax.tree.map(lambda x, z, k, s: x + (z + h * (offset * k + last * s)), x, kicks, slope, total)
            new, also = self.drift(point)
            return (point, new, slope, jax.tree.map(lambda s, k: s + weight * k, total, slope), accurate & also), None

        carry = x, drift, drift, jax.tree.map(jnp.zeros_like, x), jnp.bool_(True)
        rows = table.T.astype(h.dtype)
        if self._has_pair_sums:  # a loop compiles them once
            carry = lax.scan(stage, carry, rows)[0]
        else:
            for row in rows:
                carry = stage(carry, row)[0]
        return carry[0], carry[1], carry[2], carry[4]

    def _roughness(self, old: Array, new: Array, h: Array) -> Array:
        """h times the fastest rate in a noisy step, from how forces on some particles and pairs changed in it.

        One rate is the stiffness of a force. The other is how fast diffusion carries particles across its
        features, which at high temperature is the larger.
        """
        mean_square = lambda array: jnp.mean(array**2, axis=0)
        moved = mean_square(new - old).mean()

        def rates(force: Any) -> tuple[Array, Array]:
            before, after = jnp.split(force(jnp.stack([old, new])), 2)
            change, negligible = mean_square(after - before), 1e-6 * moved / h**2
            size = jnp.sum(mean_square(before) + mean_square(after) + negligible)
            return h * jnp.sqrt(change.max() / moved), change.sum() / size

        potential, interaction, total = self.dynamics.potential, self.dynamics.interaction, jnp.zeros_like(h)
        rows = lambda x: x.reshape(-1, x.shape[-1])
        if potential is not None:
            total += jnp.maximum(*rates(lambda x: gradients(potential, rows(x))))
        if interaction is not None:
            pull = lambda x: jax.vmap(jax.grad(interaction.pair))(rows(x), rows(jnp.roll(x, 1, axis=1)))
            stiffness, diffusion = rates(pull)
            total += stiffness / 2**0.5 + diffusion / 2  # both ends of a pair moved
        return jnp.where(moved > 0, total, 0)

    def _control(self, x: Clouds, new: Clouds, drifts: tuple[Clouds, ...], h: Array) -> tuple[Array, Array]:
        """Whether to accept an adaptive step, and the factor by which the ideal one is shorter."""
        first, before_last, last = drifts
        defect, travel = h * _largest(jax.tree.map(jnp.subtract, last, before_last)), h * _largest(first)
        rounding = 16 * jnp.finfo(h.dtype).eps * jnp.abs(_sample(x.interacting)).max() + jnp.finfo(h.dtype).tiny
        if self.dynamics.beta is None:
            # defect / 6 is the distance to the embedded third-order step.
            excess = (defect / 6 / (self.resolution**3 / 10 * travel + rounding)) ** (1 / 3)
            return excess < 1.5, excess
        old = _sample(x.interacting)
        excess = self._roughness(old, _sample(new.interacting), h) / self.resolution
        # A step is set before its noise is drawn. Refusing one would bias the noise, so it must stay rare.
        calm = defect <= 2 * jnp.sqrt(2 * h / self.dynamics.beta) + travel / 10 + rounding
        return calm & (excess < (2.5 if len(old) >= 32 else jnp.inf)), excess

    def _instability(self, state: State, x: Clouds, new: Clouds, drift: Clouds, h: Array) -> Array:
        """By how much the drift has grown while a fixed step was beyond the scheme's stability limit."""
        a, b, f, g = (_sample(clouds.interacting, 16) for clouds in (x, new, state.drift, drift))
        moved, change, before, after, size = jnp.linalg.norm(jnp.stack([b - a, g - f, f, g, a]), axis=(1, 2))
        beyond = h * change > SCHEMES[self.method].stability_limit * moved + 100 * jnp.finfo(h.dtype).eps * size
        return jnp.where(beyond & (before > 0), state.growth * after / before, jnp.where(h > 0, 1, state.growth))

    def _is_finite(self, new: Clouds, drift: Clouds) -> Array:
        if self.dynamics.interaction is not None and self.dynamics.potential is None and new.independent is None:
            return jnp.isfinite(drift.interacting[:, 0].sum())  # every particle acts on the first
        return jnp.isfinite(sum(jnp.sum(cloud) for cloud in jax.tree.leaves(new)))

    def running(self, state: State, span: Array) -> Array:
        return (state.elapsed < span) & (state.fault == Fault.NONE)

    def step(self, state: State, span: Array) -> State:
        """One step towards the end of an interval of length `span`. A run that is there stays as it is.

        The very first step has length zero, and only evaluates the drift.
        """
        running = self.running(state, span)
        moving, eps = running & state.primed, jnp.finfo(span.dtype).eps
        if self.step_size is None:
            planned = jnp.minimum(jnp.where(state.step_size > 0, state.step_size, span / 256), 2 * span)
            h = jnp.where(moving, jnp.minimum(planned, span - state.elapsed), 0)
            elapsed = jnp.where(planned >= span - state.elapsed, span, state.elapsed + h)
        else:
            count = jnp.ceil(span / self.step_size * (1 - 1e-6))
            h = jnp.where(moving, span / count, 0)
            elapsed = jnp.where(state.steps + 1 >= count, span, (state.steps + 1) * h)
        x = jax.tree.map(self.dynamics.wrap, state.clouds)
        new, drift, before_last, accurate = self._stages(x, state.drift, self._kicks(state, h), h)

        accepted = accurate
        if self.step_size is None:
            good, excess = self._control(x, new, (state.drift, before_last, drift), h)
            accepted &= good | ~moving
            # The next step is continuous in this one, so that rounding cannot switch a run to other noise.
            wanted = jnp.clip(jnp.log(h / planned / excess), -3, 1.5)
            following = jnp.where(good, planned * jnp.exp(0.6 * h / planned * wanted), h / 3)
            state = state._replace(step_size=jnp.where(moving & accurate, following, state.step_size))
            stuck = moving & (following < eps * jnp.maximum(2 * state.elapsed, eps**3 * span))
            fault = jnp.where(stuck, Fault.VANISHING_STEP, Fault.NONE)
        else:
            growth = self._instability(state, x, new, drift, h)
            state = state._replace(growth=jnp.where(accurate, growth, state.growth))
            finite = self._is_finite(new, drift)
            fault = jnp.where(finite, jnp.where(growth > 4, Fault.UNSTABLE, Fault.NONE), Fault.NON_FINITE)
        fault = jnp.where(accurate, fault, Fault.INTERPOLATION)

        if self.step_size is None or self.degree:
            new, drift = select(accepted & running, (new, drift), (state.clouds, state.drift))
        return state._replace(
            clouds=new,
            drift=drift,
            elapsed=jnp.where(moving & accepted & (fault == Fault.NONE), elapsed, state.elapsed),
            steps=state.steps + (moving & accepted),
            primed=state.primed | (running & accepted),
            fault=jnp.where(running, fault, state.fault).astype(jnp.int32),
        )

    def advance(self, state: State, span: Array, budget: Array) -> tuple[State, Array]:
        """Step until the interval ends, a fault occurs or `budget` is spent. Also return what is left of it."""
        unfinished = lambda carry: pairwise.any_in_batch(self.running(carry[0], span)) & (carry[1] > 0)
        return lax.while_loop(unfinished, lambda carry: (self.step(carry[0], span), carry[1] - 1), (state, budget))


def next_interval(state: State) -> State:
    """Reset the clock, and derive fresh seeds, since the count of steps starts again."""
    seeds = jax.vmap(lambda seed: noise.derive(seed, state.interval))(state.seeds)
    zeros = jax.tree.map(jnp.zeros_like, {"elapsed": state.elapsed, "steps": state.steps})
    return state._replace(seeds=seeds, interval=state.interval + 1, **zeros)


def make_stepper(
    dynamics: Dynamics, dtype: Any, step_size: Any, method: str | None, resolution: float, environment: Any = None
) -> Stepper:
    """Check users' options."""
    default = "rk4" if dynamics.beta is None else "heun"
    allowed = ["euler", "heun", "rk4"][: 3 if dynamics.beta is None else 2]
    if (method := default if method is None else method) not in allowed:
        raise ValueError(f"method must be one of {allowed} for this system, got {method!r}.")
    if step_size is not None:
        check_positive(step_size, "step_size")
    elif method != default:
        raise ValueError(f'method="{method}" needs a step_size. Only "{default}" chooses its own.')
    cast = partial(jax.tree.map, lambda leaf: jax.device_put((np if is_concrete(leaf) else jnp).asarray(leaf, dtype)))
    return Stepper(dynamics, cast(environment), cast(step_size), cast(resolution), method)
