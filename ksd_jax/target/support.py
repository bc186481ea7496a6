"""Whether draws span the support of their target, and the change of coordinates that removes its edges."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ksd_jax.core.inputs import Layout
from ksd_jax.core.pytree import PyTree
from ksd_jax.core.tracing import Lifted, lift
from ksd_jax.target import geometry
from ksd_jax.target.bounds import Bounds
from ksd_jax.target.density import LogDensity, Target, as_target, evaluate
from ksd_jax.target.draws import Draws, GivenScores

_TAIL = 16  # the distinct values that measure how densely the draws end
_FADING = 0.25  # the least rise of the log-density across them, if it vanishes at an edge

_call = jax.jit(Lifted.__call__)


def release(log_density: LogDensity | PyTree, draws: Draws, box: Bounds) -> Draws:
    """The same draws in the free coordinates of `box`, with the Jacobian in their scores."""
    points, names = np.asarray(draws.points), draws.layout.names
    lower, upper = (end.astype(points.dtype) for end in (box.lower, box.upper))
    for row, j in np.argwhere((points < lower) | (points > upper))[:1]:
        raise ValueError(
            f"Row {row} of {draws.name} is outside bounds: {names[j]} is {points[row, j]}, and must lie between "
            f"{box.lower[j]} and {box.upper[j]}."
        )
    inside = np.clip(points.astype(np.float64), box.lower, box.upper)
    free = jax.device_put(box.release(inside, names).astype(points.dtype))
    constrain = lambda free: box.constrain(free, jnp).astype(points.dtype)
    if callable(log_density):
        density = lambda free: log_density(draws.layout.unflatten(constrain(free))) + box.log_jacobian(free)
        flat = Layout(jax.tree.structure(0), ((len(names),),))
        return draws.replace(points=free, target=as_target(density, flat, free.dtype).replace(layout=draws.layout))

    def linearised(free: Array, scores: Array) -> Array:
        return jnp.sum(scores * constrain(free)) + box.log_jacobian(free)

    given = free, draws.target.scores(draws.points)
    return draws.replace(points=free, target=GivenScores(_call(lift(jax.grad(linearised), *given), *given)))


def check_coverage(draws: Draws, scores: np.ndarray) -> None:
    """Refuse draws that no choice or weighting can turn into a sample of the target."""
    check_edges(draws, scores)
    rows = geometry.subsample(len(scores))
    points, some = np.asarray(draws.points)[rows], scores[rows]
    if np.count_nonzero(np.any(points[1:] != points[:-1], axis=1)) < 4 * _TAIL:
        return
    if np.mean(geometry.pulls(points, some) < 0) > 0.9:
        raise ValueError(
            f"The scores point away from the middle of {draws.name}. The usual cause is a negative log-density or "
            "a potential passed by mistake: flip its sign."
        )
    for j in np.flatnonzero(((some.min(axis=0) >= 0) | (some.max(axis=0) <= 0)) & (np.ptp(points, axis=0) > 0)):
        if not scores[:, j].min() < 0 < scores[:, j].max():
            raise ValueError(
                f"The score for {draws.layout.names[j]} never changes sign in {draws.name}, so they miss the "
                "target's peak. If its support has an edge there, pass bounds=(lower, upper). Otherwise run the "
                "chain for longer, or call `sample`."
            )


def check_edges(draws: Draws, scores: np.ndarray) -> None:
    """Refuse draws that end abruptly in some coordinate, with no finite log-density just beyond them."""
    if not isinstance(draws.target, Target):
        return
    rows = geometry.subsample(len(scores))
    points, scores = np.asarray(draws.points)[rows], scores[rows]
    probes, columns = [], []
    for j, column in enumerate(points.T):
        values = np.unique(column)
        if len(values) < 4 * _TAIL:
            continue
        for last, inner in (values[[0, _TAIL]], values[[-1, -1 - _TAIL]]):
            row = np.argmax(column == last)
            if scores[row, j] * (inner - last) < _FADING:
                probes.append(np.where(np.arange(points.shape[1]) == j, last + 2 * (last - inner), points[row]))
                columns.append((j, last))
    if not probes:
        return
    # Repeating the probes up to a fixed number lets other data reuse the executable.
    beyond = np.asarray(evaluate(draws.target, np.resize(probes, (2 * points.shape[1], points.shape[1])))[0])
    for (j, last), value in zip(columns, beyond, strict=False):
        if not np.isfinite(value):
            raise ValueError(
                f"The support of log_density ends near {draws.layout.names[j]} = {last:.3g}, and the density does "
                "not vanish there, which breaks the Stein identity. Pass bounds=(lower, upper), or work in "
                "unconstrained coordinates."
            )
