"""`sample`: explore, warm up, polish, verify."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ksd_jax.core.inputs import as_count, as_key, as_point
from ksd_jax.core.pytree import PyTree, is_concrete
from ksd_jax.runs.driver import Driver, Interrupted, require_memory
from ksd_jax.runs.result import Result, SamplingError, Status
from ksd_jax.runs.storage import PathLike
from ksd_jax.sampling import polish, symmetry, warmup
from ksd_jax.sampling.density import Density, Refusal, unconstrained_target
from ksd_jax.sampling.explore import explore
from ksd_jax.sampling.frames import Frame, Mixture
from ksd_jax.sampling.select import select
from ksd_jax.sampling.verify import prefers_polished
from ksd_jax.target.bounds import Bounds
from ksd_jax.target.density import LogDensity

_MIN_CHAINS = 256
_MOST_CROWDED = 0.003  # the share of draws at the last digits before a bound, beyond which mass is cut off
_COARSEST_ROUNDING = 0.5  # in standard deviations, which it inflates by 1%


class _Problem(NamedTuple):
    density: Density
    bounds: Bounds
    dtype: np.dtype
    num_particles: int
    driver: Driver
    stream: Callable[..., np.random.Generator]  # a generator for each use, so that a resumed run repeats it

    def result(self, points: np.ndarray, status: Status, history: Any = (), **diagnostics: Any) -> Result:
        """Free points in the user's coordinates, structure and dtype. With no history, the KSD is infinite."""
        points = self.bounds.inside(self.bounds.constrain(points).astype(self.dtype))
        history = np.asarray(history, self.dtype)
        ksd = np.sqrt(np.maximum(history[-1], 0)) if len(history) else self.dtype.type(np.inf)
        result = Result(self.density.target.layout.unflatten(points), ksd, status, history)
        return jax.device_put(result).replace(diagnostics=diagnostics)


def _explore(problem: _Problem, start: np.ndarray) -> tuple[Mixture, np.ndarray]:
    nothing = Mixture(Frame(*[np.zeros(0)] * 3), np.zeros(0)), np.zeros(0)
    count = lambda found: len(found[0].log_weights)
    search = lambda *_: explore(problem.density, start, problem.stream(0))
    return problem.driver.run("explore", search, nothing, finished=lambda m: count(m) > 0, count=count, unit="mode")


def _warm_up(problem: _Problem, mixture: Mixture) -> warmup.Ensemble:
    density, stream = problem.density, problem.stream
    return problem.driver.run(
        "warm up",
        lambda state, _: warmup.step(density, problem.bounds, state, stream(2, state.transitions)),
        warmup.init(density, mixture, max(_MIN_CHAINS, problem.num_particles), stream(1)),
        finished=lambda state: state.effective_draws > 0,
        count=lambda state: int(state.leapfrogs),
    )


def _finish(problem: _Problem, state: warmup.Ensemble, symmetries: np.ndarray) -> Result:
    """Select particles from the draws, polish them, and keep whichever the evidence favours."""
    pool, (frame, *other_modes) = warmup.pooled(state.draws), state.mixture.frames
    if other_modes:
        frame = frame.refit(pool.points, pool.scores)[0]
    draws = problem.bounds.constrain(pool.points)
    for j in np.flatnonzero(problem.bounds.crowding(draws) > _MOST_CROWDED)[:1]:
        raise Refusal(
            f"{problem.density.names[j]} has mass closer to its bound than float64 can resolve. Write the model in the "
            "logarithm or the logit of that parameter.",
            state.chains.points,
        )
    rounding = np.spacing(np.abs(state.moments.centre).astype(problem.dtype)) / state.moments.scale
    for j in np.flatnonzero(~(rounding < _COARSEST_ROUNDING))[:1]:
        raise Refusal(
            f"{problem.dtype} cannot resolve {problem.density.names[j]}, which is {state.moments.centre[j]:.9g} with "
            f"standard deviation {state.moments.scale[j]:.3g}. Subtract the offset in the model, or pass a float64 "
            'start after jax.config.update("jax_enable_x64", True).',
            state.chains.points,
        )
    chosen = select(pool, draws, state.moments, frame, problem.num_particles, problem.stream(3))
    points, losses = pool.points[chosen], np.zeros(0)
    # At a wall the Stein identity fails, and with few particles the linear kernel cannot hold the variance.
    if not state.wall_hits.any() and len(points) > 2 * points.shape[1]:
        with contextlib.suppress(NotImplementedError, ValueError):  # a score that JAX cannot differentiate
            points, losses = polish.polish(problem.density.target, frame, points, state.leapfrogs, problem.driver)
    polished = len(losses) > 1 and prefers_polished(
        problem.bounds.constrain(points), draws[chosen], draws, state.moments
    )
    if not polished:
        points = pool.points[chosen]
        losses = losses[:1] if len(losses) else np.array([polish.loss(frame, points, pool.scores[chosen])])
    if len(symmetries):
        points = symmetry.spread(points, symmetries, problem.stream(4))
    counts = {"modes": 1 + len(other_modes), "symmetries": len(symmetries)}
    counts |= {"effective_draws": round(state.effective_draws), "leapfrog_steps": int(state.leapfrogs)}
    return problem.result(points, Status.CONVERGED, losses, polished=polished, **counts)


def _other_causes(problem: _Problem, start: np.ndarray, symmetries: np.ndarray) -> str:
    """What may lie behind a refusal that the stage which refused cannot know."""
    value, equations = problem.density(start)[0], problem.density.target.value_and_score.program.equations
    single = any(getattr(output.aval, "dtype", None) == np.float32 for e in equations for output in e.outvars)
    if single and np.spacing(np.float32(abs(value))) > 0.1:
        return f" Also, log_density uses float32, which blurs its value of {value:.3g}: drop constants, or enable x64."
    if len(symmetries):
        return " The modes are copies, and chains that leak between them do this too: keep one copy by `bounds`."
    return ""


def sample(
    log_density: LogDensity,
    initial_position: PyTree,
    *,
    key: jax.Array,
    num_particles: int = 256,
    bounds: tuple[PyTree, PyTree] | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Result:
    """Particles that represent a target far better than as many independent draws. Nothing needs tuning.

    It finds the modes, runs an ensemble of Hamiltonian chains until tests show that they have mixed, selects
    particles from their draws, polishes those by KSD Descent, and keeps the polish only if the draws
    confirm it. It computes in float64 whatever JAX's setting, and leaves that setting alone.

    Args:
        log_density: Maps one point, an array or any pytree, to a scalar, up to a constant.
        initial_position: One point where the density is positive. It fixes the particles' structure
            and dtype, and need not be near the mass.
        key: A JAX random key.
        num_particles: How many particles to return.
        bounds: `(lower, upper)`, each a scalar or a pytree prefix of the position. An infinite end, or
            `None`, is free. `log_density` is written in your own coordinates, with no Jacobian.
        checkpoint: A file to save to as the run goes, and to resume from if it exists.
        progress: Whether a long run shows a bar.

    Returns:
        A `Result` whose particles have a leading axis of length `num_particles`. They are not
        independent, so errors do not follow the 1 / sqrt(N) rule.

    Raises:
        SamplingError: If the target cannot be sampled or the chains do not mix. The message names the
            parameter and the remedy.
        Interrupted: On Ctrl-C. Both errors carry the partial `result`.

    >>> result = sample(lambda x: -(x - 3) ** 2 / 8, 0.0, key=jax.random.key(0))
    >>> round(float(result.particles.mean()), 2), round(float(result.particles.std()), 2)
    (3.0, 2.0)
    """
    if not is_concrete(initial_position, key):
        raise TypeError("`sample` decides on the host when to stop, so it cannot run under jit or vmap. Use a loop.")
    position, layout = as_point(initial_position, "initial_position")
    num_particles = as_count(num_particles, "num_particles")
    size = warmup.BYTES_PER_COORDINATE * max(_MIN_CHAINS, num_particles) * layout.size
    require_memory(size, f"{num_particles:,} particles of dimension {layout.size:,}", "Ask for fewer.")
    box = Bounds.parse(bounds, layout)
    start = box.release(np.asarray(position, np.float64), layout.names)
    seed = np.asarray(jax.random.key_data(as_key(key))).tolist()
    target = unconstrained_target(log_density, layout, box, position.dtype)
    driver = Driver(("sample", target, start, seed, num_particles), checkpoint, progress)
    stream = lambda *use: np.random.default_rng([*seed, *use])
    problem = _Problem(Density(target), box, position.dtype, num_particles, driver, stream)

    reached, symmetries = start[None], np.zeros(0)
    with jax.enable_x64(True), np.errstate(all="ignore"):  # far trial points overflow, and are rejected
        try:
            mixture, symmetries = _explore(problem, start)
            state = _warm_up(problem, mixture)
            reached = state.chains.points
            return _finish(problem, state, symmetries)
        except Refusal as refusal:
            partial = problem.result(refusal.points[:num_particles], Status.REFUSED)
            raise SamplingError(str(refusal) + _other_causes(problem, start, symmetries), partial) from None
        except KeyboardInterrupt as interruption:
            if isinstance(last := getattr(interruption, "result", None), warmup.Ensemble):
                reached = last.chains.points
            raise Interrupted(problem.result(reached[:num_particles], Status.INTERRUPTED)) from None
