"""The density as the sampler sees it: unconstrained, in float64, and callable from the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ksd_jax.core.inputs import Layout
from ksd_jax.core.tracing import lift, scalar_valued
from ksd_jax.target.bounds import Bounds
from ksd_jax.target.density import LogDensity, Target, as_target, evaluate

_BATCH_WORK = 2**19  # about what the dispatch of a call costs


class Refusal(Exception):
    """The target cannot be sampled. `sample` attaches these points to the `SamplingError` that it raises."""

    def __init__(self, message: str, points: np.ndarray) -> None:
        super().__init__(message)
        self.points = np.atleast_2d(points)


def unconstrained_target(log_density: LogDensity, layout: Layout, bounds: Bounds, dtype: Any) -> Target:
    """Trace the density of the free coordinates in float64, whatever the user's setting.

    In float32 a log-density of 1e7 is only known to the nearest whole number, which no acceptance test
    survives. A function that only traces in its own precision, or whose random draws would change
    with it, keeps that precision inside.
    """
    scalar = scalar_valued(log_density, "log_density")

    def trace(function: Any) -> Target:
        def density(free: Array) -> Array:
            return function(bounds.constrain(free, jnp)) + bounds.log_jacobian(free)

        with jax.enable_x64(True):
            flat = Layout(jax.tree.structure(0), ((layout.size,),))
            return as_target(density, flat, np.float64).replace(layout=layout)

    on_flat = lambda flat: scalar(layout.unflatten(flat))
    try:
        target = trace(on_flat)
        draws = any(e.primitive.name == "random_bits" for e in target.value_and_score.program.equations)
        if not draws or dtype == np.float64:
            return target
    except ValueError:
        pass  # the trace below raises again if the cause was not the precision
    native = lift(on_flat, jax.ShapeDtypeStruct((layout.size,), dtype))
    return trace(lambda flat: native(flat.astype(dtype)))


class Density:
    """Evaluates any number of points through one executable."""

    def __init__(self, target: Target) -> None:
        self.target, self.names = target, target.layout.names
        self.cost = target.value_and_score.program.work
        self._batch = int(np.clip(_BATCH_WORK // self.cost, 16, 512))

    def raw(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log-densities and scores of points with any leading axes."""
        rows = points.reshape(-1, points.shape[-1])
        padded = np.concatenate([rows, np.repeat(rows[-1:], -len(rows) % self._batch, axis=0)])
        outputs = [evaluate(self.target, batch) for batch in padded.reshape(-1, self._batch, rows.shape[1])]
        values, scores = (np.concatenate(column)[: len(rows)] for column in zip(*outputs, strict=True))
        return values.reshape(points.shape[:-1]), scores.reshape(points.shape)

    def is_smooth_at(self, points: np.ndarray, nudges: np.ndarray) -> np.ndarray:
        """Whether a small move changes the log-density as the score says.

        Far from the mass, a difference of huge terms can be rounding noise that looks like a peak.
        """
        values, scores = self(np.stack([points - nudges, points + nudges]))
        change = values[1] - values[0]
        return np.abs(change - np.sum(scores * nudges, axis=(0, 2))) < 0.05 + 0.01 * np.abs(change)

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `raw`, but a point where anything is not finite has log-density -inf and score zero."""
        values, scores = self.raw(points)
        usable = np.isfinite(values + np.einsum("...i->...", scores))
        if usable.all():
            return values, scores
        return np.where(usable, values, -np.inf), np.where(usable[..., None], scores, 0)
