"""Refitting the preconditioner and the funnel map to a window of draws. Candidates are compared on held-out chains."""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ksd_jax.sampling.chains import funnel_fit
from ksd_jax.sampling.chains.ensemble import ChainDraws
from ksd_jax.sampling.chains.funnel import Funnel
from ksd_jax.sampling.chains.metric import capacity
from ksd_jax.sampling.density import Density
from ksd_jax.sampling.settings import SETTINGS
from ksd_jax.target import whitening
from ksd_jax.target.whitening import Frame, thinned


def fit_frame(points: Any, scores: Any, rank: int, has_boundary: Any = False, curvature: Any = None) -> Frame:
    """Fit an outlier-robust frame of at most this rank to NumPy or JAX rows that are grouped by chain."""
    xp, (count, dim) = whitening.namespace(points), points.shape
    floor = xp.where(has_boundary, *SETTINGS.variance_floors).astype(points.dtype)
    rough = whitening.fit(thinned(points, 128), thinned(scores, 128), 0, floor=floor)
    return whitening.fit(
        points,
        scores,
        min(rank, count // 3),
        weights=whitening.robust_weights(rough, points, scores),
        floor=floor,
        held_out=count // 3 * (count < SETTINGS.ample_draws * dim),
        threshold=SETTINGS.least_stretch * (dim > SETTINGS.block_rank),
        curvature=curvature,
    )


def _curvature(density: Density, points: np.ndarray, scores: np.ndarray) -> Any:
    """A function that multiplies rows of about one sd in length by minus the Hessian, averaged over a few draws.

    It is None if there are enough draws to estimate the curvature from their scores alone.
    """
    if len(points) > SETTINGS.draws_for_curvature * points.shape[1]:
        return None
    bases = np.linspace(0, len(points) - 1, SETTINGS.curvature_draws).astype(int)
    return lambda rows: np.mean(scores[bases, None] - density(points[bases, None] + 0.01 * rows)[1], axis=0) / 0.01


def _misfit(frame: Frame, points: np.ndarray, scores: np.ndarray) -> float:
    """`whitening.misfit` on the last third of the rows."""
    points, scores = points[-len(points) // 3 :], scores[-len(points) // 3 :]
    misfit = whitening.misfit(frame, points, scores, whitening.robust_weights(frame, points, scores))
    return float(np.nan_to_num(misfit, nan=np.inf))


def next_rank(frame: Frame, rank: int) -> int:
    """The rank of the next fit, which doubles if a large share of the current directions are stretched."""
    saturated = np.count_nonzero(frame.stretches != 1) > SETTINGS.saturation * len(frame.stretches)
    return min(rank * (2 if saturated and len(frame.stretches) >= rank else 1), capacity(len(frame.centre)))


def without_costly_directions(frame: Frame, gradient_work: float) -> Frame:
    """Drop the narrow directions of a frame that add more work to a step than they add to its length.

    The energy error grows with the sum of the fourth powers of the frequencies. So in d dimensions, leaving in a
    direction of frequency w shortens the step by the share (w^4 - 1) / 4 d.
    """
    dim, stretches = len(frame.centre), frame.stretches
    is_worthwhile = (stretches**-4 - 1) / (4 * dim) > SETTINGS.direction_work * dim / gradient_work
    return frame._replace(stretches=np.where(is_worthwhile | (stretches > 1), stretches, 1))


def improved(
    old: Frame | None, points: np.ndarray, scores: np.ndarray, rank: int, has_boundary: bool, curvature: Any = None
) -> Frame:
    """A newly fitted frame, or the old one if the draws are too few for its rank and it still fits them better."""
    new = fit_frame(points, scores, rank, has_boundary, curvature)
    if old is None:
        return new
    if not all(np.isfinite(field).all() for field in new):
        return old
    had_more = np.count_nonzero(old.stretches != 1) > len(new.stretches) or len(points) < 8 * len(new.stretches)
    if had_more and not has_boundary and _misfit(old, points, scores) < _misfit(new, points, scores):
        return old._replace(centre=new.centre)
    return new


class _Candidate(NamedTuple):
    """A funnel map and a frame in its coordinates, with a `cost` that is lower if the chains should mix faster."""

    funnel: Funnel
    frame: Frame
    coupling: float  # Roughly the autocorrelation time of the slowest hyperparameter. It is 1 if there is no funnel.
    cost: float


def _candidate(funnel: Funnel, frame: Frame, hypers: list[int], points: np.ndarray, scores: np.ndarray) -> _Candidate:
    held = slice(-len(points) // 3, None)
    slopes = frame.precondition(scores[held])[:, hypers] / frame.sds[hypers] ** 2
    coupling = float(np.nan_to_num(np.max(points[:, hypers].var(axis=0) * slopes.var(axis=0)), nan=np.inf))
    penalty = SETTINGS.funnel_penalty ** (int(funnel.active) + int(funnel.rotated))
    return _Candidate(funnel, frame, coupling, penalty * max(coupling, 1) * _misfit(frame, points, scores))


def with_funnel(
    density: Density, old: Funnel, frame: Frame, draws: ChainDraws, rank: int, allowance: int
) -> tuple[Funnel, Frame, int]:
    """Choose the funnel map, possibly the identity, under which the chains should mix fastest.

    At most `allowance` new maps are fitted. Return the map, a frame in its coordinates, and the number of fits.
    """
    points, values, scores = draws[:3]
    hierarchy = funnel_fit.find_hierarchy(density, points, scores, old.indices) if allowance > 0 else None
    if hierarchy is None and old.active:
        y, _, slopes = old.to_mapped(points, values, scores)
        return old, improved(frame, y, slopes, rank, False), 0
    none, plain = (
        Funnel.identity(points.shape[1]),
        improved(None if old.active else frame, points, scores, rank, False, _curvature(density, points, scores)),
    )
    if hierarchy is None:
        return none, plain, 0

    def tried(funnel: Funnel) -> list[_Candidate]:
        y, _, slopes = funnel.to_mapped(points, values, scores)
        if not np.isfinite(np.vdot(y, y) * np.vdot(slopes, slopes)) or not funnel_fit.extrapolates(
            density, funnel, points
        ):
            return []
        return [_candidate(funnel, fit_frame(y, slopes, rank), hierarchy.hypers, y, slopes)]

    trials, fits = [_candidate(none, plain, hierarchy.hypers, points, scores)], 0
    training = slice(0, 2 * len(points) // 3, max(1, len(points) // 2 // SETTINGS.funnel_rows))
    funnels = islice(
        funnel_fit.candidates(density, hierarchy, points[training], scores[training], not old.rotated), allowance
    )
    # Without a map, few draws have entered the neck of the funnel, so the measured coupling is too low.
    depth = max(np.abs(np.diagonal(hierarchy.exponents)).max(), 1)
    trials[0] = trials[0]._replace(coupling=trials[0].coupling * depth**2, cost=trials[0].cost * depth)
    # Stop at the first map that removes most of the coupling.
    enough = max(SETTINGS.harmless_coupling, trials[0].coupling ** SETTINGS.remaining_coupling)
    while min(trial.coupling for trial in trials) > enough and (funnel := next(funnels, None)):
        trials, fits = trials + tried(funnel), fits + 1
    if old.active and min(trial.coupling for trial in trials) > enough:
        trials += tried(old)
    return *min(trials, key=lambda trial: trial.cost)[:2], fits
