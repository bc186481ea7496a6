"""Convergence tests at the end of a window: accept it, extend it, discard it as burn-in, or refuse the target."""

import numpy as np

from ksd_jax.sampling import diagnostics, refusals
from ksd_jax.sampling.chains.run import Assessment, ChainRun, SampleRequest
from ksd_jax.sampling.density import Density
from ksd_jax.sampling.settings import SETTINGS


def _needs_a_deeper_map(run: ChainRun) -> bool:
    """Whether the chains now go further into a funnel than its map was fitted, so that its neck may stop them."""
    funnel = run.setting.geometry.funnel
    if funnel is None or not funnel.active or run.length > SETTINGS.early_length:
        return False
    hypers = funnel.indices
    rates = np.diagonal(funnel.exponents)[: len(hypers)]
    inwards = np.sign(rates) * (run.draws.points[..., hypers] - funnel.origin[hypers]) / funnel.units[hypers]
    reach = np.quantile(inwards, 0.84, axis=(0, 1))  # This is about 1 for the draws that the map was fitted to.
    return bool(np.any((reach > SETTINGS.refit_depth) & (reach * np.abs(rates) > SETTINGS.shallow_funnel)))


def _violation(run: ChainRun, density: Density, mixing: diagnostics.Mixing) -> np.ndarray | None:
    """`diagnostics.identity_violation`, or None if a boundary, a discontinuity or several modes rule the test out."""
    funnel, sums = run.setting.geometry.funnel, run.sums
    if (
        funnel is None
        or sums.boundary_hits.any()
        or not (run.assessment.smooth or diagnostics.score_matches_density(density, run.chains))
    ):
        return None
    return diagnostics.identity_violation(sums, np.union1d(funnel.indices, np.argmin(mixing.effective_draws[:-2])))


def _imprecision(run: ChainRun, smooth: bool, num_particles: int) -> tuple[float, float]:
    """The factors by which the draws must grow to reach the required precision, and the optional higher one."""
    moments, dim = diagnostics.moments(run.sums, run.setting.geometry, run.draws, smooth), run.pool.points.shape[-1]
    overall, worst = diagnostics.error_bound(moments, dim), moments.errors[0, :dim].max()
    required = max(overall / SETTINGS.error_bound, worst / SETTINGS.worst_error)
    optional = diagnostics.errors(moments, dim).max() / SETTINGS.error_if_cheap
    return (
        num_particles / SETTINGS.usual_particles * required**2,
        num_particles / SETTINGS.usual_particles * optional**2,
    )


def assess(run: ChainRun, density: Density, request: SampleRequest) -> Assessment:
    """Test the window that has just ended. Raise a `Refusal` if the target cannot be sampled."""
    mixing, chains = diagnostics.mixing(run.earlier, run.later), run.chains
    num_particles = max(request.num_particles, SETTINGS.usual_particles)
    count, stationary = len(chains.values), mixing.drift.max() < 1
    fewest, typical = mixing.effective_draws.min(), float(np.median(mixing.effective_draws[:-2]))
    needed = np.maximum(np.multiply(SETTINGS.draws_per_particle, num_particles), SETTINGS.draws_per_chain * count)
    unmixed = float(np.max(needed / [fewest, typical]))
    slowest = np.argmin(mixing.effective_draws) if stationary else np.argmax(mixing.drift)
    assessment = Assessment(unmixed, int(slowest), min(typical, float(run.length * count)))
    if run.windows < SETTINGS.least_windows:
        return assessment

    settled = stationary and fewest >= SETTINGS.draws_per_chain / 2 * count and not _needs_a_deeper_map(run)
    violation = _violation(run, density, mixing) if settled else None
    assessment = assessment._replace(
        smooth=violation is not None, biased=violation is not None and violation.max() >= 1
    )
    spent = (run.gradients - run.burn_in) * count
    allowed = SETTINGS.gradient_limit(density.gradient_work) * num_particles / SETTINGS.usual_particles
    allowed *= max(1, request.effective_draws / needed[1])
    if settled := settled and not assessment.biased:
        required, optional = _imprecision(run, assessment.smooth, num_particles)
        # Mixing is always required, but the precision target is dropped once it costs too many gradients, as it does
        # for a standard deviation that does not exist.
        affordable = SETTINGS.precision_gradients * num_particles / SETTINGS.usual_particles / spent
        optional = max(optional, SETTINGS.draws_if_cheap / (run.length * count))
        cheap = SETTINGS.cheap_work / (1.2 * spent * density.gradient_work)
        shortfall = max(unmixed, min(required, affordable), min(optional, cheap))
        # A window that is at least a third done may grow four times as long, since a restart would waste its draws. The
        # limit is still needed, because one stuck chain can keep the shortfall just above 1 for ever.
        extend = run.length * shortfall <= SETTINGS.longest_extension * run.first_length * (4 if shortfall < 3 else 1)
        shortfall = max(shortfall, request.effective_draws / assessment.effective_draws)
        assessment = assessment._replace(
            shortfall=shortfall, adequate=unmixed <= 1, extend=extend, accepted=shortfall <= 1
        )
    if assessment.accepted or not stationary or (not settled and run.length > SETTINGS.early_length):
        refusals.check_tails(density, chains)
    over_budget = spent * max(unmixed, 4 * (not settled)) > allowed and run.gradients * count > allowed / 16
    if over_budget and not assessment.accepted:
        faults = np.zeros(1) if violation is None else violation
        raise refusals.unmixed(density, chains.points, run.sums, mixing, faults, run.gradients)
    return assessment
