"""What the tools that select or weight draws start from: checked scores, coordinates and modes."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ksd_jax.draws import Draws
from ksd_jax.pytree import is_concrete
from ksd_jax.stein import explain_non_finite
from ksd_jax.tools import geometry


@jax.jit
def _scores(draws: Draws) -> Array:
    return draws.target.scores(draws.points)


def on_host(draws: Draws) -> tuple[np.ndarray, np.ndarray]:
    """The points and their scores, which are finite."""
    if not is_concrete(draws):
        raise TypeError("This function runs on the host. Call it outside jit, vmap and grad.")
    scores = np.asarray(_scores(draws))
    if not np.isfinite(scores).all():
        raise explain_non_finite(draws.target, draws.points, draws.name)
    return np.asarray(draws.points), scores


class Problem(NamedTuple):
    """Draws in the coordinates in which the kernel applies. A given kernel has no frame, and one mode."""

    points: np.ndarray
    scores: np.ndarray
    modes: np.ndarray
    shares: np.ndarray
    frame: geometry.Frame | None


def pose(draws: Draws, adapt: bool) -> Problem:
    """Take the draws as they are or, for a default kernel, whiten them and find their modes."""
    points, scores = on_host(draws)
    if not adapt:
        return Problem(points, scores, np.zeros(len(points), np.int8), np.ones(1), None)
    shape = geometry.survey(points, scores)
    return Problem(
        shape.frame.points(points), shape.frame.scores(scores), shape.modes(points), shape.shares, shape.frame
    )
