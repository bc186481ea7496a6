"""From the chains' draws to the result: select particles, polish them, and keep the polish if it is verified."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ksd_jax.runs.driver import OutOfTime
from ksd_jax.runs.result import Result, Status
from ksd_jax.sampling import diagnostics, objective, polish
from ksd_jax.sampling.chains import refit
from ksd_jax.sampling.chains.ensemble import ChainDraws
from ksd_jax.sampling.chains.funnel import Funnel
from ksd_jax.sampling.chains.metric import Metric, capacity
from ksd_jax.sampling.chains.run import ChainRun, by_chain
from ksd_jax.sampling.density import Refusal
from ksd_jax.sampling.posterior import Posterior, Record
from ksd_jax.sampling.problem import SamplingProblem
from ksd_jax.sampling.search import symmetry
from ksd_jax.sampling.select import select
from ksd_jax.sampling.settings import SETTINGS
from ksd_jax.sampling.verify import keeps_radii, prefers_polished, reference_draws
from ksd_jax.target.whitening import Frame

# If the median ratio of conditional to marginal sd is below this, the radii of whitened points are verified too.
_COLLINEAR = 0.3
_MOST_CROWDED = 0.003  # The largest share of draws that may lie within rounding error of a bound.
_COARSEST_ROUNDING = 0.05  # The largest spacing of floats, in sds. It is about the error of a quantile.


def _check_resolution(problem: SamplingProblem, pool: ChainDraws, centres: np.ndarray, sds: np.ndarray) -> None:
    """Refuse a target that float64 cannot resolve, because of a large offset or of mass very close to a bound."""
    names, crowding = problem.density.names, problem.bounds.crowding(problem.bounds.constrain(pool.points))
    for j in np.flatnonzero(crowding > _MOST_CROWDED)[:1]:
        raise Refusal(
            f"{names[j]} has mass closer to its bound than float64 can resolve. Write the model in the logarithm or "
            "the logit of that parameter.",
            pool.points,
        )
    for j in np.flatnonzero(~(np.spacing(np.abs(centres)) < _COARSEST_ROUNDING * sds))[:1]:
        raise Refusal(
            f"float64 cannot resolve {names[j]}, which is {centres[j]:.9g} with standard deviation "
            f"{sds[j]:.3g}. Subtract the offset in the model.",
            pool.points,
        )


def _one_geometry(run: ChainRun) -> tuple[Metric, Funnel]:
    """The geometry for the polish: that of the chains or, with several modes, one frame fitted to all the draws."""
    metric, funnel = run.setting.geometry
    if funnel is not None:
        return metric, funnel
    some, dim = by_chain(run.draws, SETTINGS.fit_rows), run.pool.points.shape[-1]
    frame = refit.fit_frame(some.points, some.scores, min(capacity(dim), SETTINGS.least_rank))
    return Metric.of([frame], np.zeros(1)), Funnel.identity(dim)


def _polished(
    problem: SamplingProblem, run: ChainRun, descent: polish.Descent, start: polish.PolishState
) -> tuple[polish.PolishState, bool]:
    """Run the polish, with a budget that is a share of the chains' work. Also return whether the time ran out."""
    (size, dim), work = start.z.shape, problem.density.gradient_work
    terms = size * (dim <= SETTINGS.radial_limit) + 2 * SETTINGS.polish_harmonics * dim
    step_work = 4 * SETTINGS.batch_work + size * (2 * work + SETTINGS.polish_work * terms)
    # Selection does less for each coordinate as the dimension grows, so more is left to the polish.
    cheap = SETTINGS.cheap_work / 1.5 * np.clip(dim / 32, 1, 10) / step_work
    steps = int(
        np.clip(
            SETTINGS.polish_share * run.gradients * len(run.chains.values) * work / step_work + cheap,
            *SETTINGS.polish_steps,
        )
    )
    # The Stein identity fails at a boundary, so there is no polish there.
    if run.sums.boundary_hits.any() or size < SETTINGS.fewest_polished:
        steps = 0

    def finished(state: polish.PolishState) -> bool:
        (span, share), losses = SETTINGS.polish_plateau, state.losses
        flat = len(losses) > span and losses[-1] > share * losses[-1 - span]
        low = len(losses) > cheap + 1 and losses[-1] * SETTINGS.polish_gain < losses[0]
        return bool(state.stalled or len(losses) > steps or flat or low)

    advance, count = lambda state, _: descent.step(state), lambda state: len(state.losses)
    try:
        return problem.driver.run("polish", advance, start, finished=finished, count=count, total=1 + steps), False
    except OutOfTime as late:
        return late.state, True


def _relative_error(problem: SamplingProblem, descent: polish.Descent, pool: ChainDraws, losses: np.ndarray) -> Any:
    """The root of the last loss over the mean loss of as many random draws."""
    # In many dimensions the loss has many terms, and one set of draws is enough to estimate its mean.
    sets = -(-SETTINGS.baseline_terms // pool.points.shape[1])
    rows = problem.stream(9).integers(len(pool.values), size=(min(sets, SETTINGS.baseline_sets), problem.num_particles))
    baseline = np.mean([descent.loss_of_draws(*(field[some] for field in pool[:3])) for some in rows])
    return jax.device_put(np.sqrt(max(losses[-1], 0) / baseline).astype(problem.dtype))


def _with_draws(
    problem: SamplingProblem, run: ChainRun, symmetries: np.ndarray, frame: Frame, funnel: Funnel, result: Result
) -> Posterior:
    """Attach the chains' draws to a result."""
    points, values, scores, modes = (rows.swapaxes(0, 1) for rows in run.draws[:4])
    is_smooth = run.assessment.smooth or (
        not run.sums.boundary_hits.any()
        and run.setting.geometry.funnel is None
        and diagnostics.score_matches_density(problem.density, run.chains)
    )
    position, box = jax.tree.map(lambda leaf: np.asarray(leaf)[0], result.particles), problem.bounds
    if not funnel.active:
        funnel = funnel._replace(basis=funnel.basis[:0])
    geometry = tuple(funnel), tuple(frame)
    record = Record(
        points,
        values,
        scores,
        modes,
        *geometry,
        position,
        box.lower,
        box.upper,
        bool(is_smooth and not len(symmetries)),
    )
    free = symmetry.scattered(points, symmetries, problem.stream(8)) if len(symmetries) else points
    return Posterior(**vars(result), draws=problem.density.target.layout.unflatten(box.constrain(free)), record=record)


def finish(problem: SamplingProblem, run: ChainRun, symmetries: np.ndarray, partials: Callable[..., Any]) -> Posterior:
    """Build the result from a run whose last window is adequate. `partials` comes from `polish.compile_ahead`."""
    units, assessment, dim = run.setting.observable_units, run.assessment, run.pool.points.shape[-1]
    pool = jax.tree.map(lambda rows: rows.reshape(-1, *rows.shape[2:]), run.draws)
    moments = diagnostics.moments(run.sums, run.setting.geometry, run.draws, assessment.smooth)
    _check_resolution(
        problem, pool, (units.centre + units.scale * moments.means)[:dim], (units.scale * moments.sds)[:dim]
    )
    metric, funnel = _one_geometry(run)
    whitened = lambda rows: metric.frame(0).whiten(funnel.to_mapped(*(field[rows] for field in pool[:3]))[0])
    chosen = select(pool, moments, lambda: whitened(slice(None)), problem.num_particles, problem.stream(3))

    loss = objective.scaled(problem.model, metric, funnel, units, moments, pool, problem.num_particles)
    start = polish.PolishState.at(whitened(chosen), pool.points[chosen], pool.observed[chosen])
    descent = polish.Descent(partials, loss, problem.density, funnel)
    state, late = _polished(problem, run, descent, start)
    polished = len(state.losses) > 1 and prefers_polished(
        state.observed, start.observed, run.draws.observed, moments, dim, problem.stream(5)
    )
    if (
        polished
        and dim > SETTINGS.radial_limit
        and np.median(metric.frame(0).conditional_sds / metric.sds[0]) < _COLLINEAR
    ):
        rows = reference_draws(np.arange(len(pool.values)).reshape(*run.draws.values.shape, 1))[..., 0]
        polished = keeps_radii(state.z, start.z, whitened(rows.ravel()).reshape(*rows.shape, dim), problem.stream(7))
    points, losses = (state.points, state.losses) if polished else (start.points, state.losses[:1])
    if len(symmetries):
        points = symmetry.spread(points, symmetries, problem.stream(4))
    result = problem.result(
        points,
        Status.CONVERGED if assessment.accepted and not late else Status.TIME_LIMIT,
        losses,
        polished=polished,
        modes=run.setting.geometry.metric.num_modes,
        symmetries=len(symmetries),
        chains=len(run.chains.values),
        hyperparameters=len(funnel.indices),
        effective_draws=round(assessment.effective_draws),
        leapfrog_steps=run.gradients,
    )
    if len(losses) and not run.sums.boundary_hits.any():
        result = result.replace(relative_error=_relative_error(problem, descent, pool, losses))
    return _with_draws(problem, run, symmetries, metric.frame(0), funnel, result)
