"""Stage 1: find the modes, and a Gaussian frame for each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ksd_jax.sampling import refusals, symmetry
from ksd_jax.sampling.density import Density, Refusal
from ksd_jax.sampling.frames import Frame, Mixture, matrix_power, transform

_STEP_LENGTHS = 2.0 ** np.array([0, 1, 2, 4, 6, 9, -1, -2, -3, -4, -6, -8, -11, -14, -18, -24])
_SCOUT_STEPS, _SCOUT_STRIDE = 48, 0.25  # a stride is this share of the distance to the nearest mode
_CULLS, _FEW_SCOUTS = (22, 28, 34, 40), 32  # a peak is within 22 strides, so the lowest are then adrift
_SCOUT_WORK = 2**22  # for one stride of all the scouts
_SCOUT_RANGE = 10.0, 300.0  # in standard deviations for each coordinate
_HOME = 2.0  # a scout this close to a known mode has found nothing new
_NEGLIGIBLE = 25.0  # in log-mass below the heaviest mode
_UNSEEN = 9.0  # the same for a mode that would get no particle
_MAX_MODES, _MAX_MISSES, _WITNESSES = 64, 6, 32


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...i,...i", rows, rows))  # on short rows, several times faster than `norm`


class Mode(NamedTuple):
    peak: np.ndarray
    height: float
    frame: Frame  # where the mass is, which in a hierarchical model is far from the peak
    log_mass: float
    log_volume: float  # of the frame at the peak
    converged: bool

    def distance(self, points: np.ndarray) -> np.ndarray:
        """From the peak, in standard deviations."""
        return _lengths(transform(self.frame.inverse, points - self.peak))


def _curvature(density: Density, frame: Frame, height: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Whitened secant curvature across one sd each way, which axes stayed finite, and the mean drop.

    A secant at the target's own scale sees kinks and flat tops, where the Hessian says nothing.
    """
    blocks, size, _ = frame.scale.shape
    signs = np.random.default_rng(0).choice([-1, 1], blocks)  # they keep other blocks' terms from adding up
    axes = np.kron(signs, np.eye(size))
    values, scores = density(frame.place(np.stack([axes, -axes])))
    finite = np.isfinite(values).all(axis=0)
    change = frame.whiten_scores(scores[1] - scores[0]).reshape(size, blocks, size).swapaxes(0, 1) / 2
    change = change * signs[:, None, None] * np.outer(finite, finite)
    return (change + change.mT) / 2, finite, float(np.sum(np.abs(height - values.mean(axis=0))))


def _log_mass(density: Density, frame: Frame, quadratic: float) -> float:
    """The mass under a frame, from its typical log-density by a quadratic model or by random probes.

    Each can fall far short, the first at a spike and the second on a curved ridge, so take the larger.
    """
    dim = len(frame.mean)
    z = np.random.default_rng(0).standard_normal((16, dim))
    values = density(frame.place(z * dim**0.5 / np.linalg.norm(z, axis=1, keepdims=True)))[0]
    return max(quadratic, np.logaddexp.reduce(values) - np.log(len(z))) + frame.log_volume + dim / 2


def climb(density: Density, frame: Frame, max_steps: int = 100, known: Sequence[Mode] = ()) -> Mode:
    """Newton's method from `frame.mean`, in coordinates that it whitens as it goes.

    Of the frames on the way it keeps the one with the most mass under it, as Pathfinder does. It gives up
    on nearing a `known` mode.
    """
    start, size = frame.mean, frame.scale.shape[-1]
    height, score = density(start)
    first_height, best, best_mass, last_growth = height, frame, -np.inf, 0.0
    visited = []
    for _ in range(max_steps):
        curvature, finite, drop = _curvature(density, frame, float(height))
        if np.all(frame.conditional_sds > 100 * np.spacing(np.abs(frame.mean))):
            visited.append((frame, float(height), drop))
        # Axis by axis first: `eigh` would lose the small curvatures beside a huge one.
        diagonal = np.where(finite, np.abs(np.diagonal(curvature, axis1=1, axis2=2)), 100)
        axis_scales = np.maximum(diagonal, 0.1) ** -0.5
        balanced = curvature * axis_scales[:, None] * axis_scales[..., None] + np.diag(~finite)
        factor = np.maximum(axis_scales, 1e-3)[..., None] * matrix_power(balanced, -0.5, (1e-2, 1e4))
        newton = frame.stretched(factor)
        growth = newton.log_volume - frame.log_volume
        settled = np.abs(factor - np.eye(size)).max() < 0.2
        # A wall steeper than quadratic makes the scale overshoot each way in turn.
        overshot = growth * last_growth < 0 and not settled
        frame = frame.stretched(matrix_power(factor @ factor.mT, 0.25)) if overshot else newton
        last_growth = growth

        direction = transform(newton.scale, newton.whiten_scores(score))
        trials = frame.mean + np.outer(_STEP_LENGTHS, direction)
        values, scores = density(trials)
        pick = np.argmax(values)
        rise = values[pick] - height
        if rise > 0:
            frame, height, score = frame._replace(mean=trials[pick]), values[pick], scores[pick]
        refusals.check_bounded(density, start, frame.mean, height - max(first_height, 0))
        converged = bool(rise < 1e-2 and settled)
        # A frame degenerates on a plateau, where the best one does too, and down the neck of a funnel.
        degenerate = rise < 1e-2 and refusals.degeneracy(frame).max() > 1e3
        home = [m for m in known if m.distance(frame.mean) < _HOME and height <= m.height]
        if converged or degenerate or home:
            break
    # A frame on the way to a known mode matters only if it may hold more mass than that mode's own.
    floor = max((m.log_mass for m in home), default=-np.inf)
    for candidate, top, drop in visited:
        if top + candidate.log_volume + len(start) / 2 > floor:
            mass = _log_mass(density, candidate, top - drop)
            best, best_mass = (candidate, mass) if mass >= best_mass else (best, best_mass)
    return Mode(frame.mean, float(height), best, float(best_mass), frame.log_volume, converged)


def _scout_starts(density: Density, frame: Frame, start: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Far points all around a mode, as many as the density's cost allows, and some around the user's start."""
    dim = len(start)
    count = int(np.clip(_SCOUT_WORK // (density.cost + 100 * dim), 64, 4096))
    # Symmetries put modes along an axis, along the diagonal, or opposite the origin.
    axes = np.arange(dim) == rng.permutation(dim)[: count // 8, None]
    special = frame.whiten(frame.mean + np.vstack([axes * frame.sds, frame.sds, frame.mean]))
    directions = np.vstack([special, -special, rng.standard_normal((count, dim))])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-300
    radii = rng.permutation(np.geomspace(*_SCOUT_RANGE, len(directions))) * dim**0.5
    radii[: 2 * len(special)] = _SCOUT_RANGE[1]
    nearby = start + rng.uniform(-2, 2, (count // 8, dim))
    return np.vstack([frame.place(radii[:, None] * directions), nearby, -frame.mean])


def _scout(density: Density, points: np.ndarray, frame: Frame, modes: list[Mode]) -> tuple[np.ndarray, np.ndarray]:
    """Walk uphill in short strides, so as not to step over a narrow mode. Return those who never got home."""
    values, scores = density(points)
    rates = np.full(len(points), 1e300)
    floor = min(mode.height for mode in modes) - _NEGLIGIBLE - 4 * points.shape[1]  # a heavy mode 50 times as wide
    for step in range(_SCOUT_STEPS):
        away = np.min([mode.distance(points) for mode in modes], axis=0) > _HOME
        if step in _CULLS and len(points) > _FEW_SCOUTS:
            away &= values >= min(np.median(values), floor)
        if not away.any():
            break
        points, values, scores, rates = (array.compress(away, axis=0) for array in (points, values, scores, rates))
        ascent = frame.whiten_scores(scores)
        stride = _SCOUT_STRIDE * _lengths(frame.whiten(points))
        slopes = _lengths(ascent)
        rates = np.minimum(rates, stride / (slopes + 1e-150))
        lost = np.isinf(values)  # outside the support: head for the mode
        trials = points + np.where(lost[:, None], _SCOUT_STRIDE * (frame.mean - points), 0)
        trials += transform(frame.scale, rates[:, None] * ascent)
        new_values, new_scores = density(trials)
        # The Barzilai-Borwein rate: the reciprocal of the curvature along the last step.
        bend = np.einsum("ij,ij->i", ascent, ascent - frame.whiten_scores(new_scores))
        better = lost | (new_values > values)
        rates = np.where(better, np.where(bend > 0, rates * slopes**2 / bend, 1e300), rates / 4)
        values = np.where(better, new_values, values)
        points, scores = np.where(better[:, None], trials, points), np.where(better[:, None], new_scores, scores)
    else:
        away = np.isfinite(values)
    if away.any():
        away[away] = density.is_smooth_at(points[away], 1e-4 * (frame.place(np.ones(len(frame.mean))) - frame.mean))
    return points[away], values[away]


def _beyond_a_valley(density: Density, points: np.ndarray, values: np.ndarray, mode: Mode) -> np.ndarray:
    """Whether the straight line from each point to a mode dips below both its ends."""
    if len(points) == 0:
        return np.zeros(0, bool)
    shares = np.array([0.03, 0.15, 0.35, 0.5, 0.7, 0.92])[:, None, None]
    along = density(points + shares * (mode.peak - points))[0]
    return along.min(axis=0) < np.minimum(values, mode.height) - 0.05


def _nested(density: Density, mode: Mode) -> list[Mode]:
    """A spike on this mode, or a slab beneath it: other widths at which the same peak looks Gaussian."""
    if not mode.converged:
        return []
    identity = Frame.standard(mode.peak).scale
    others = (climb(density, mode.frame.stretched(f * identity)._replace(mean=mode.peak), 12) for f in (1e-3, 30))
    return [m for m in others if m.converged and abs(m.log_volume - mode.log_volume) > 1 + 0.3 * len(mode.peak)]


def _one_copy(
    density: Density, modes: list[Mode], start: np.ndarray, rng: np.random.Generator
) -> tuple[Mixture, np.ndarray]:
    """Of too many modes, one, with the symmetries that make the others its copies. Or a refusal."""
    frame = modes[0].frame
    # The search takes the highest scouts first, so modes of another kind must be looked for at random.
    scouts = _scout(density, _scout_starts(density, frame, start, rng), frame, modes)[0]
    witnesses = (climb(density, frame._replace(mean=point)) for point in rng.permutation(scouts)[:_WITNESSES])
    modes = sorted([*modes, *(mode for mode in witnesses if mode.converged)], key=lambda mode: -mode.log_mass)
    modes = [mode for mode in modes if mode.log_mass > modes[0].log_mass - _UNSEEN]
    peaks = np.array([mode.peak for mode in modes])
    if (symmetries := symmetry.find(density, peaks, [mode.frame for mode in modes], rng)) is None:
        raise Refusal(
            f"The target has more than {_MAX_MODES} separate modes, spread along "
            f"{refusals.leading(density.names, peaks.std(axis=0) / frame.sds)}. If they are copies, break "
            "the symmetry: order the labels of a mixture, and limit an angle with `bounds=(lower, upper)`.",
            peaks,
        )
    return Mixture.of([modes[0].frame], np.zeros(1)), symmetries


def explore(density: Density, start: np.ndarray, rng: np.random.Generator) -> tuple[Mixture, np.ndarray]:
    """Climb from the start, then send scouts out from each mode found until they find no more.

    Return the modes, and the symmetries that copy them, if they were too many to list.
    """
    start = refusals.usable_start(density, start, rng)
    first = climb(density, Frame.standard(start))
    if not first.converged:
        refusals.check_axes(density, start)
    refusals.check_proper(density, first.frame, start)
    modes, searched = [first, *_nested(density, first)], 0
    is_heavy = lambda mode: mode.log_mass >= max(m.log_mass for m in modes) - _NEGLIGIBLE
    while searched < len(modes):
        base, searched = modes[searched], searched + 1
        if not is_heavy(base):
            continue
        points, values = _scout(density, _scout_starts(density, base.frame, start, rng), base.frame, modes)
        unexplained, misses = list(modes), 0
        while misses < _MAX_MISSES:
            for mode in unexplained:
                apart = _beyond_a_valley(density, points, values, mode)
                points, values = points[apart], values[apart]
            if len(points) == 0:
                break
            highest = np.argmax(values)
            found = climb(density, base.frame._replace(mean=points[highest]), known=modes)
            points, values = np.delete(points, highest, axis=0), np.delete(values, highest)
            peak, height = found.peak[None], np.array([found.height])
            distinct = found.converged and all(_beyond_a_valley(density, peak, height, m)[0] for m in modes)
            heavier = found.log_mass > max(m.log_mass for m in modes) + 3
            # Far from the mass, many a density is clamped or underflows to a plateau.
            if ((distinct and is_heavy(found)) or heavier) and refusals.degeneracy(found.frame).max() < 1:
                modes, misses = [*modes, found], 0
            else:
                misses += 1
            unexplained = [found]
            if sum(map(is_heavy, modes)) > _MAX_MODES:
                return _one_copy(density, modes, start, rng)
    heavy = list(filter(is_heavy, modes))
    log_masses = np.maximum([mode.log_mass for mode in heavy], -1e300)
    return Mixture.of([mode.frame for mode in heavy], log_masses), np.zeros((0, len(start)), int)
