"""Checks that detect a target which cannot be sampled, and errors that name the cause and the parameter."""

import numpy as np

from ksd_jax.sampling.chains.kernels import Positions
from ksd_jax.sampling.chains.sums import Standardiser, Sums
from ksd_jax.sampling.density import Density, Refusal
from ksd_jax.sampling.diagnostics import Mixing
from ksd_jax.sampling.settings import SETTINGS
from ksd_jax.target.whitening import Frame

_LARGEST = 1e30  # A position, or a rise in log-density, beyond this counts as infinite.
_MOST_AXES = 32  # The most coordinate axes that one check evaluates.
_FAR = 1e12  # The distance, in sds, to which the tails are followed.
_WIDEST = 1e18  # A standard deviation beyond this means that the target is improper.
_MOST_ELONGATED = 1e10  # So does a ratio of marginal to conditional standard deviation beyond this.

BOUNDS = "`bounds=(lower, upper)`"  # The NumPyro and PyMC bridges replace this advice with their own.


def leading(names: list[str], sizes: np.ndarray) -> str:
    """List the names of up to three parameters whose `sizes` are within a factor of 30 of the largest."""
    sizes = np.nan_to_num(np.abs(sizes), nan=np.inf)
    order = np.argsort(-sizes, kind="stable")
    chosen = [names[j] for j in order if sizes[j] >= sizes[order[0]] / 30]
    return ", ".join(chosen[:3]) + (f" and {len(chosen) - 3} more" if len(chosen) > 3 else "")


def nan_score(density: Density, point: np.ndarray, points: np.ndarray) -> Refusal:
    """The error for a `point` at which the log-density is finite and the score is not."""
    faulty = ~np.isfinite(density.raw(point)[1])
    return Refusal(
        f"The score is NaN or infinite for {leading(density.names, faulty * 1.0)} where log_density is finite and "
        "has mass. The usual cause is a sqrt, log or power of a negative number in the branch that a jnp.where "
        "discards. Give that branch a safe input.",
        points,
    )


def usable_start(density: Density, start: np.ndarray, rng: np.random.Generator, name: str) -> np.ndarray:
    """Return a point next to the start that has a finite score. The start itself is often a cusp or a saddle."""
    value = density.calibrate(start)
    if not np.isfinite(value):
        raise ValueError(
            f"log_density is not finite at {name}: it is {value}. Check the data for NaN. If a parameter "
            f"is constrained, start inside its range and declare that range with {BOUNDS}."
        )
    size = 1e-7 * np.maximum(np.abs(start), 1e-3)
    perturbations = size * np.vstack([np.ones_like(start), -np.ones_like(start), rng.standard_normal((14, len(start)))])
    values, scores = density.raw(start + perturbations)
    usable = np.isfinite(values) & np.isfinite(scores).all(axis=1)
    if usable.any():
        row = np.flatnonzero(usable)[-1]
        _refuse_steps(density, start + perturbations[row], values[row], np.flatnonzero(scores[row] == 0))
        return start + perturbations[row]
    if np.isfinite(values).any():
        raise nan_score(density, start + perturbations[np.argmax(np.isfinite(values))], start)
    isolated = ~np.isfinite(density.raw(start + np.multiply.outer([1, -1], np.diag(size)))[0]).any(axis=0)
    raise Refusal(
        f"log_density is finite at {name} but not next to it, along {leading(density.names, isolated * 1.0)}. "
        "A discrete parameter must be summed out, and an equality constraint solved for. If the start is in a corner "
        f"of the support, declare it with {BOUNDS}.",
        start,
    )


def _refuse_steps(density: Density, point: np.ndarray, value: float, coordinates: np.ndarray) -> None:
    """Refuse a coordinate along which the density changes while its score stays zero."""
    offsets = np.outer([1, -1], [0.1, 0.6, 1.1, 2.3, 5.7]).ravel()
    for j in coordinates[:64]:
        values, scores = density(point + np.outer(offsets, np.arange(len(point)) == j))
        if not scores[:, j].any() and np.any(np.isfinite(values) & (values != value)):
            raise Refusal(
                f"log_density changes with {density.names[j]}, but its score there is zero: the parameter is discrete "
                "(rounded, cast to an integer or only compared), or its gradient is stopped. Sum it out of the model.",
                point,
            )


def check_bounded(density: Density, start: np.ndarray, point: np.ndarray, rise: float) -> None:
    """Refuse the target if maximisation from `start` has diverged, in its position or in its `rise` in log-density."""
    if np.abs(point).max() > _LARGEST or rise > _LARGEST:
        raise Refusal(
            f"log_density is unbounded: it keeps rising along {leading(density.names, point - start)}. The usual cause "
            "is a negative log-density (a loss or a potential) passed by mistake: flip its sign. Otherwise add a "
            f"proper prior, or declare a missing limit with {BOUNDS}.",
            start,
        )


def _axes(dim: int) -> np.ndarray:
    """Unit vectors in both directions along each axis, or along a subset of the axes in many dimensions."""
    axes = np.arange(dim) == np.arange(0, dim, 1 + dim // _MOST_AXES)[:, None]
    return np.vstack([axes, -1.0 * axes])


def check_axes(density: Density, start: np.ndarray) -> None:
    """Look along each axis for an unbounded density, which Newton's method can miss if it meets overflow first."""
    if density.calls_out:
        return
    points = start + np.vstack([distance * _axes(len(start)) for distance in (50, 150)])
    values = density(points)[0]
    highest = points[np.argmax(values)]
    if density.is_smooth_at(highest[None], 1e-5 * (highest - start)):
        check_bounded(density, start, highest, values.max() - max(float(density(start)[0]), 0))


def degeneracy(frame: Frame) -> np.ndarray:
    """For each coordinate, a ratio that exceeds 1 if the frame is too wide or too elongated for a proper target."""
    elongation = frame.sds / frame.conditional_sds
    return np.nan_to_num(np.maximum(frame.sds / _WIDEST, elongation / _MOST_ELONGATED), nan=np.inf)


def check_proper(density: Density, frame: Frame, points: np.ndarray) -> None:
    """Refuse the target as improper if its frame has grown without limit."""
    if (excess := degeneracy(frame)).max() > 1:
        raise _flat(density, excess, points)


def check_tails(density: Density, chains: Positions) -> None:
    """Refuse a density that decays more slowly than 1 / distance, along an axis or in an outlying chain's direction.

    A direction is followed only while the density has not yet decayed, so a proper density is not evaluated at extreme
    points.
    """
    units, best = Standardiser.of(chains.points), np.argmax(chains.values)
    standard, dim = units.standard(chains.points), chains.points.shape[1]
    # Along a flat coordinate, the score is small relative to the inverse of the chains' spread.
    flattest = np.argsort(np.median(np.abs(chains.scores), axis=0) * units.scale)[:_MOST_AXES]
    axes = np.arange(dim) == flattest[:, None]
    directions = np.vstack([axes, -1.0 * axes, standard[np.argsort(-np.linalg.norm(standard, axis=1))[:8]]])
    before = np.zeros(len(directions))
    for distance in np.geomspace(_FAR / 1e11, _FAR, 12):
        falls = chains.values[best] - density(chains.points[best] + distance * directions * units.scale)[0]
        slow = (falls < 0.9 * np.log(_FAR)) | (falls < before + 0.9 * np.log(10))
        if not slow.any():
            return
        directions, before = directions[slow], falls[slow]
    raise _flat(density, directions[0], chains.points)


def slowest(density: Density, index: int) -> str:
    """The name of an entry of `Mixing`."""
    return [*density.names, "the log-density", "the choice of mode"][index]


def unmixed(
    density: Density, points: np.ndarray, sums: Sums, mixing: Mixing, violation: np.ndarray, gradients: int
) -> Refusal:
    """The error for chains that do not mix, with the most likely cause."""
    drifting, num_modes = mixing.drift.max() >= 1, sums.visits.shape[1]
    faults = mixing.drift if drifting else -mixing.effective_draws
    name = density.names[int(np.argmax(violation if violation.max() >= 1 else faults[:-2]))]
    if sums.boundary_hits.sum() > SETTINGS.boundary_hit_share * sums.transitions.sum():
        sides = leading(density.names, np.abs(sums.boundary_sides.sum(axis=0)) + 1e-9)
        cause = (
            f"they keep running into a boundary, most of all along {sides}. Declare it with {BOUNDS}, "
            "or transform the constraint away"
        )
    elif num_modes > 1 and mixing.effective_draws[-1] < 2 * mixing.effective_draws.min():
        cause = (
            f"they rarely pass between the {num_modes} modes, which differ in {name}, so the modes' weights are "
            f"unknown. Sample each mode alone by {BOUNDS}"
        )
    else:
        if violation.max() >= 1:
            cause = f"{name} has a region that they cannot enter, where the curvature is far higher than elsewhere"
        elif drifting:
            cause = (
                f"{name} is still drifting. Check that its prior is proper, and that no other parameters nearly fix it"
            )
        else:
            cause = (
                f"they disagree about {name}, which has {mixing.effective_draws[:-2].min():.0f} effective draws in "
                f"{len(points)} chains. Check that the data identify it"
            )
        cause += ". If it is the scale of other parameters or is scaled by one, write the model in non-centred form"
        cause += f". Declare any boundary with {BOUNDS}" * bool(sums.boundary_hits.any())
    return Refusal(f"The chains will not mix, judging by {gradients:,} gradients each: {cause}.", points)


def _flat(density: Density, direction: np.ndarray, points: np.ndarray) -> Refusal:
    return Refusal(
        f"The target is flat along {leading(density.names, direction)}, or falls off too slowly to have finite mass. "
        "If a parameter is unused or the data do not identify it, remove it, give it a proper prior, or limit it with "
        f"{BOUNDS}. Check also that log_density is not a negative log-density.",
        points,
    )
