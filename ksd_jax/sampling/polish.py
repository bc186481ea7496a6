"""Stage 3: KSD Descent in whitened coordinates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ksd_jax.descent import flow, solver
from ksd_jax.discrepancy.stein import stein_total
from ksd_jax.kernels import IMQ, Kernel, Linear, Matched
from ksd_jax.runs.driver import Driver
from ksd_jax.sampling.frames import Frame, transform
from ksd_jax.target.density import Target

_STEPS = 30, 100  # the fewest and the most
_LEAPFROGS_PER_STEP = 20  # the curvature that slows the chains slows L-BFGS too
_BRIEF_WORK = 2**27  # pairs and floats that take less time than their compilation


class _TwoScales(IMQ):
    """The wide half fits the moments, and the narrow half the quantiles."""

    def profile(self, u: Array) -> Array:
        return (super().profile(u) + super().profile(7 * u)) / 2


def _kernel(dim: int) -> Kernel:
    """At a whitened cloud's bandwidth. The linear term pins the covariance, which IMQ alone lets shrink."""
    return Matched(_TwoScales((2 * dim) ** 0.5).terms()) + Linear()


@jax.jit
def _whitened_loss(kernel: Kernel, frame: Frame, z: Array, scores: Array) -> Array:
    return stein_total(kernel, z, transform(frame.scale.mT, scores), jnp.full(len(z), 1 / len(z)))


class _Objective(flow.Objective):
    target: Target
    frame: Frame

    def loss(self, points: Array, kernel: Kernel, score_scale: Array) -> Array:
        scores = self.target.scores(self.frame.mean + transform(self.frame.scale, points))
        return _whitened_loss(kernel, self.frame, points, scores)


def loss(frame: Frame, points: np.ndarray, scores: np.ndarray) -> float:
    """What `polish` lowers, from given scores."""
    return float(_whitened_loss(_kernel(points.shape[1]), frame, frame.whiten(points), scores))


def polish(
    target: Target, frame: Frame, points: np.ndarray, leapfrogs: int, driver: Driver
) -> tuple[np.ndarray, np.ndarray]:
    """The polished points, and the loss at each step. It is empty if the score has no finite derivative."""
    z = jax.device_put(frame.whiten(points))
    descent = flow.make_flow(_Objective(target, frame), z, target.layout, kernel=_kernel(z.shape[1]), tolerance=1e-6)
    steps = int(np.clip(leapfrogs // _LEAPFROGS_PER_STEP, *_STEPS))
    brief = steps * len(z) * (len(z) + target.value_and_score.program.work) < _BRIEF_WORK
    run = solver.drive(descent, z, target.layout, driver, "polish", steps, brief=brief)
    return frame.place(np.asarray(run.state.iterate.points)), run.losses
