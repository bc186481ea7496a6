"""`sample`: search, run the chains, select, polish, verify."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ksd_jax.core import blas
from ksd_jax.core.inputs import Layout, as_cloud, as_count, as_key, as_point, check_positive
from ksd_jax.core.pytree import PyTree, is_concrete
from ksd_jax.runs.driver import Driver, Interrupted, OutOfTime, require_memory
from ksd_jax.runs.result import Result, SamplingError, Status
from ksd_jax.runs.storage import PathLike
from ksd_jax.sampling import evidence, objective, polish, refusals
from ksd_jax.sampling.chains import refit, windows
from ksd_jax.sampling.chains.ensemble import Draws, Model
from ksd_jax.sampling.chains.kernels import Geometry
from ksd_jax.sampling.chains.metric import Metric, capacity
from ksd_jax.sampling.chains.windows import Run, Runner
from ksd_jax.sampling.density import Density, Refusal, unconstrained
from ksd_jax.sampling.search import modes, symmetry
from ksd_jax.sampling.search.modes import Search
from ksd_jax.sampling.select import select
from ksd_jax.sampling.settings import SETTINGS
from ksd_jax.sampling.verify import prefers_polished
from ksd_jax.target.bounds import Bounds
from ksd_jax.target.density import LogDensity

_MOST_CROWDED = 0.003  # the share of draws at the last digits before a bound, beyond which mass is cut off
_COARSEST_ROUNDING = 0.5  # in standard deviations, which it inflates by 1%


class _Problem(NamedTuple):
    model: Model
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


def _search(problem: _Problem, starts: np.ndarray) -> Search:
    return problem.driver.run(
        "search",
        lambda search, _: modes.advance(problem.density, search, problem.stream(0, search.rounds)),
        Search.begin(starts),
        finished=lambda search: search.finished,
        count=lambda search: int(search.rounds),
        unit="round",
        describe=lambda search: f"{len(modes.heavy(search.modes))} modes, {len(search.maxima)} other maxima",
    )


def _standing(problem: _Problem, run: Run) -> str:
    """How far the precision is, and what holds it up."""
    if run.windows == 0:
        return "starting"
    name = refusals.slowest(problem.density, run.verdict.bottleneck)
    return f"{min(1, 1 / run.verdict.shortfall):.0%} of the draws needed, slowest: {name}"


def _run_chains(problem: _Problem, runner: Runner, found: list[modes.Mode]) -> Run:
    log_masses = np.maximum([mode.log_mass for mode in found], -1e300)
    return problem.driver.run(
        "chains",
        runner.advance,
        runner.init([mode.frame for mode in found], log_masses, problem.stream(1)),
        finished=lambda run: run.verdict.accepted,
        count=lambda run: run.gradients,
        unit=" gradient",
        describe=lambda run: _standing(problem, run),
        time_share=0.9,
    )


def _check_resolution(problem: _Problem, pool: Draws, centres: np.ndarray, sds: np.ndarray) -> None:
    """Refuse a target that the particles' dtype, or float64 beside a bound, cannot hold."""
    names, crowding = problem.density.names, problem.bounds.crowding(problem.bounds.constrain(pool.points))
    for j in np.flatnonzero(crowding > _MOST_CROWDED)[:1]:
        raise Refusal(
            f"{names[j]} has mass closer to its bound than float64 can resolve. Write the model in the logarithm or "
            "the logit of that parameter.",
            pool.points,
        )
    for j in np.flatnonzero(~(np.spacing(np.abs(centres).astype(problem.dtype)) < _COARSEST_ROUNDING * sds))[:1]:
        raise Refusal(
            f"{problem.dtype} cannot resolve {names[j]}, which is {centres[j]:.9g} with standard deviation "
            f"{sds[j]:.3g}. Subtract the offset in the model, or pass a float64 start after "
            'jax.config.update("jax_enable_x64", True).',
            pool.points,
        )


def _finish(problem: _Problem, runner: Runner, run: Run, symmetries: np.ndarray, descend: Any) -> Result:
    """Select particles from the draws, polish them, and keep whichever the evidence favours."""
    dim, size, units, verdict = runner.dim, problem.num_particles, run.setting.observable_units, run.verdict
    pool = jax.tree.map(lambda rows: rows.reshape(-1, *rows.shape[2:]), run.draws)
    moments = evidence.moments(run.sums, run.setting.geometry, run.draws, verdict.smooth)
    _check_resolution(problem, pool, (units.centre + units.scale * moments.means)[:dim], (units.scale * moments.sds)[:dim])
    geometry = run.setting.geometry
    if runner.num_modes > 1:
        some = windows.by_chain(run.draws, SETTINGS.fit_rows)
        frame = refit.fit_frame(some.points, some.scores, min(capacity(dim), SETTINGS.least_rank))
        geometry = Geometry(Metric.of([frame], np.zeros(1)), runner.no_funnel)
    frame = geometry.metric.frame(0)
    release = lambda rows: geometry.funnel.release(*(field[rows] for field in pool[:3]))[0]
    chosen = select(pool, moments, lambda: frame.whiten(release(slice(None))), size, problem.stream(3))
    loss = objective.scaled(problem.model, geometry, units, moments, pool)

    # At a wall the Stein identity fails, so the loss is only measured.
    step_cost = 4 * SETTINGS.batch_work + 2 * size * runner.gradient_cost + SETTINGS.polish_work * size * (size * (dim <= SETTINGS.radial_limit) + 12 * dim)
    cheap_steps = SETTINGS.cheap_work / 3 * np.clip(dim / 32, 1, 10) / step_cost
    steps = SETTINGS.polish_share * run.gradients * runner.num_chains * runner.gradient_cost / step_cost + cheap_steps
    steps = int(np.clip(steps, *SETTINGS.polish_steps)) * (not run.sums.walls.any() and size > 8)
    descent = polish.Descent(descend, loss, problem.density, geometry.funnel)

    def enough(losses: np.ndarray) -> bool:
        span, share = SETTINGS.polish_plateau
        flat = len(losses) > span and losses[-1] > share * losses[-1 - span]
        return flat or (len(losses) > cheap_steps + 1 and losses[-1] * SETTINGS.polish_gain < losses[0])

    status = Status.CONVERGED if verdict.accepted else Status.TIME_LIMIT
    try:
        state = problem.driver.run(
            "polish",
            lambda state, _: descent.step(state),
            polish.State.at(frame.whiten(release(chosen)), pool.points[chosen], pool.observed[chosen]),
            finished=lambda state: state.stalled or len(state.losses) > steps or enough(state.losses),
            count=lambda state: len(state.losses),
            total=1 + steps,
        )
    except OutOfTime as late:
        state, status = late.state, Status.TIME_LIMIT
    points, losses = state.points, state.losses
    polished = len(losses) > 1 and prefers_polished(
        state.observed,
        pool.observed[chosen],
        run.draws.observed,
        moments,
        dim,
        problem.stream(5),
    )
    points, losses = (points, losses) if polished else (pool.points[chosen], losses[:1])
    if len(symmetries):
        points = symmetry.spread(points, symmetries, problem.stream(4))
    counts = {"modes": runner.num_modes, "symmetries": len(symmetries), "chains": runner.num_chains}
    counts |= {"effective_draws": round(verdict.effective_draws), "leapfrog_steps": run.gradients}
    return problem.result(points, status, losses, polished=polished, **counts)


def _further_starts(starts: PyTree, layout: Layout, box: Bounds) -> np.ndarray:
    if starts is None:
        return np.zeros((0, layout.size))
    points, given = as_cloud(starts, "starts")
    if given != layout:
        raise ValueError(
            f"starts must hold points like initial_position, along a leading axis: {layout.structure} with "
            f"{layout.shapes}. Its points are {given.structure} with {given.shapes}."
        )
    return np.array([box.release(row, layout.names) for row in np.asarray(points, np.float64)])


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
    starts: PyTree = None,
    max_seconds: float | None = None,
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
    size = 48 * SETTINGS.pool_per_particle[0] * max(256, num_particles) * layout.size
    require_memory(size, f"{num_particles:,} particles of dimension {layout.size:,}", "Ask for fewer.")
    if max_seconds is not None and max_seconds != math.inf:
        check_positive(max_seconds, "max_seconds")
    box = Bounds.parse(bounds, layout)
    starts = np.vstack([box.release(np.asarray(position, np.float64), layout.names), _further_starts(starts, layout, box)])
    seed = np.asarray(jax.random.key_data(as_key(key))).tolist()
    stream = lambda *use: np.random.default_rng([*seed, *use])
    model = unconstrained(log_density, layout, box, position.dtype)
    identity = "sample", model.target, starts, seed, num_particles, repr(SETTINGS)
    driver = Driver(identity, checkpoint, progress, math.inf if max_seconds is None else float(max_seconds))

    reached, symmetries = starts, np.zeros(0)
    # Far trial points overflow, and are rejected.
    with jax.enable_x64(True), np.errstate(all="ignore"), blas.single_threaded():
        problem = _Problem(model, Density(model.target, driver.pulse), box, position.dtype, num_particles, driver, stream)
        chains_for = lambda num_modes: Runner(stream(2), model, problem.density, num_modes, num_particles)
        try:
            runner = chains_for(1)  # the usual case compiles during the search, and the polish during the chains
            descend = polish.compile_ahead(model, runner.blank.setting.geometry.metric, num_particles, problem.density.is_cheap)
            search = _search(problem, starts)
            found, symmetries = modes.heavy(search.modes), search.symmetries
            runner = runner if len(found) == 1 else chains_for(len(found))
            try:
                run = _run_chains(problem, runner, found)
            except OutOfTime as late:
                if not (run := late.state).verdict.adequate:
                    raise
            reached = run.chains.points
            return _finish(problem, runner, run, symmetries, descend)
        except Refusal as refusal:
            partial = problem.result(refusal.points[:num_particles], Status.REFUSED)
            raise SamplingError(str(refusal) + _other_causes(problem, starts[0], symmetries), partial) from None
        except OutOfTime as late:
            stage = "the search for modes"
            if isinstance(late.state, Run):
                reached, stage = late.state.chains.points, f"the chains' run ({_standing(problem, late.state)})"
            raise SamplingError(
                f"max_seconds={max_seconds:g} passed during {stage}, before there was a sample to trust. Allow more "
                "time. With `checkpoint=`, a second call goes on from where the first one stopped.",
                problem.result(reached[:num_particles], Status.REFUSED),
            ) from None
        except KeyboardInterrupt as interruption:
            if isinstance(last := getattr(interruption, "result", None), Run):
                reached = last.chains.points
            raise Interrupted(problem.result(reached[:num_particles], Status.INTERRUPTED)) from None
