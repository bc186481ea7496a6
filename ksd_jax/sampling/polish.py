"""The polish: KSD Descent on the selected particles, by L-BFGS on the host.

Derivatives of the score are taken by finite differences. The polish can therefore reuse the density that was compiled
for the search, and the density need not be twice differentiable in JAX.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ksd_jax.core.compiling import ahead
from ksd_jax.sampling import objective, quasi_newton
from ksd_jax.sampling.chains.ensemble import Model
from ksd_jax.sampling.chains.funnel import Funnel
from ksd_jax.sampling.density import Density
from ksd_jax.sampling.objective import PolishObjective
from ksd_jax.sampling.settings import SETTINGS

_DECREASE, _MAX_TRIALS = 1e-4, 6  # The sufficient decrease and the most trials of Armijo's line search.


def _partials(loss: PolishObjective, *arrays: jax.Array) -> Any:
    return jax.value_and_grad(loss.loss, range(len(arrays)), has_aux=True)(*arrays)


def compile_ahead(model: Model, count: int, quick: bool) -> Callable[..., Any]:
    """Start compiling the loss of `count` particles with its partial derivatives, and return that function."""
    cloud = np.zeros((count, model.target.layout.size))
    return ahead(_partials, objective.example(model), cloud, cloud, cloud, np.zeros(count), quick=quick)


class PolishState(NamedTuple):
    z: np.ndarray  # The whitened particles.
    points: np.ndarray
    observed: np.ndarray
    gradient: np.ndarray
    scaling: np.ndarray  # A diagonal preconditioner for z, which roughly equalises the curvature of the loss.
    steps: np.ndarray  # The L-BFGS history: past steps, and in `changes` the changes of the gradient along them.
    changes: np.ndarray
    losses: np.ndarray  # The loss at the start and after each step.
    stalled: bool = False

    @classmethod
    def at(cls, z: np.ndarray, points: np.ndarray, observed: np.ndarray) -> "PolishState":
        return cls(
            z, points, observed, 0 * z, np.ones(z.shape[1]), np.zeros((0, z.size)), np.zeros((0, z.size)), np.zeros(0)
        )


class Descent:
    """Evaluates the loss of one polish, and takes its L-BFGS steps."""

    def __init__(self, partials: Callable[..., Any], loss: PolishObjective, density: Density, funnel: Funnel) -> None:
        self._frame, self._funnel, self._density = loss.metric.frame(0), funnel, density
        loss = jax.device_put(loss)
        self._partials = lambda *arrays: jax.tree.map(np.asarray, partials(loss, *arrays))

    def _scores(self, z: np.ndarray, extra: Any = 0.0) -> tuple[np.ndarray, ...]:
        """The whitened scores, with `extra` added to the score of x, and then x, its log-density and its score."""
        y = self._frame.unwhiten(z)
        points = self._funnel.to_points(y) if self._funnel.active else y
        values, scores = self._density.raw(points)
        mapped = self._funnel.pull_back(y, values, scores + extra)[1] if self._funnel.active else scores + extra
        return self._frame.whiten_scores(mapped), points, values, scores

    def loss_of_draws(self, points: np.ndarray, values: np.ndarray, scores: np.ndarray) -> float:
        """The loss of points whose log-densities and scores are known."""
        y, _, slopes = self._funnel.to_mapped(points, values, scores)
        return float(self._partials(self._frame.whiten(y), self._frame.whiten_scores(slopes), points, values)[0][0])

    def evaluate(self, z: np.ndarray, ceiling: float = np.inf) -> tuple[float, Any]:
        """The loss and, if it is below `ceiling`, the points, their observables and the gradient."""
        whitened, points, values, scores = self._scores(z)
        (loss, observed), (by_z, by_score, by_point, by_value) = self._partials(z, whitened, points, values)
        if not loss < ceiling:
            return loss, None
        sizes = np.maximum(np.linalg.norm(by_score, axis=1, keepdims=True), 1e-3 * np.sqrt(loss) / len(z) + 1e-100)
        nudges = SETTINGS.polish_difference / sizes
        # The pull-back is linear in the score, so the same finite difference also applies the chain rule to the partial
        # derivatives in x and in the log-density.
        moved = self._scores(z + nudges * by_score, nudges * (by_point + by_value[:, None] * scores))[0]
        gradient = by_z + (moved - whitened) / nudges
        return loss, (points, observed, gradient) if np.isfinite(gradient).all() else None

    def step(self, state: PolishState) -> PolishState:
        """Take one step of L-BFGS. The first call only evaluates the loss and sets the preconditioner."""
        if len(state.losses) == 0:
            loss, found = self.evaluate(state.z)
            state = state._replace(losses=np.array([loss]), stalled=found is None)
            if found is None:
                return state
            # A parameter on which many derived quantities depend has a far larger gradient and curvature than the
            # others.
            sizes = np.linalg.norm(found[2], axis=0) + 1e-300
            return state._replace(
                gradient=found[2], scaling=np.minimum(np.median(sizes) / sizes, 1) ** SETTINGS.polish_scaling_power
            )
        move = quasi_newton.direction(state.steps, state.changes, (state.gradient * state.scaling).ravel())
        move = -state.scaling * move.reshape(state.z.shape)
        before, slope = state.losses[-1], np.vdot(move, state.gradient)
        # Limit the first trial step. The loss cannot fall below zero, and no whitened coordinate may move by more than
        # 1.
        size = min(
            before / -slope * (2 if len(state.steps) else 1), 1 if len(state.steps) else np.inf, 1 / np.abs(move).max()
        )
        for _ in range(_MAX_TRIALS):
            loss, found = self.evaluate(state.z + size * move, before + _DECREASE * size * slope)
            if found is not None:
                start = max(0, len(state.steps) + 1 - int(np.clip(SETTINGS.polish_memory_floats // move.size, 2, 10)))
                steps = np.vstack([state.steps[start:], (size / state.scaling * move).ravel()])
                changes = np.vstack([state.changes[start:], ((found[2] - state.gradient) * state.scaling).ravel()])
                return PolishState(
                    state.z + size * move, *found, state.scaling, steps, changes, np.append(state.losses, loss)
                )  # type: ignore[call-arg]
            size *= np.clip(np.nan_to_num(-slope * size / (2 * (loss - before - slope * size))), 0.1, 0.5)
        return state._replace(steps=state.steps[:0], changes=state.changes[:0], stalled=len(state.steps) == 0)
