"""A system with its functions traced: the pytree that crosses `jit`."""

import jax
import jax.numpy as jnp
from jax import Array

from ksd_jax import pairwise
from ksd_jax.core.pytree import Module
from ksd_jax.core.tracing import Lifted
from ksd_jax.kernels import Kernel

_BATCH_FLOATS = 2**22


def gradients(function: Lifted, x: Array, *args: Array) -> Array:
    """The gradient of a scalar function in its first argument, at each row of x, in bounded memory."""
    limit = max(1, _BATCH_FLOATS // function.program.footprint)
    return pairwise.map_rows(jax.vmap(lambda point: jax.grad(function)(point, *args)), x, limit)


class Dynamics(Module):
    """dx = -grad [potential(x) + int interaction(x, y) mu(dy) + mean_field(x, mu)] dt + sqrt(2 / beta) dB.

    An absent part is None. `mean_field` is traced once for each size of cloud, which is its key.
    `period`, of shape (d,), makes the domain a torus.
    """

    potential: Lifted | None = None
    interaction: Kernel | None = None
    mean_field: dict[int, Lifted] | None = None
    beta: Array | None = None
    period: Array | None = None

    def velocity(self, x: Array, y: Array, weights: Array) -> Array:
        """The drift at the rows of x under the weighted cloud y, by exact pair sums. It is differentiable."""
        drift = self.drift_without_pairs(x, y, weights)
        return drift if self.interaction is None else drift - pairwise.gradient_sums(self.interaction, x, y, weights)

    def drift_without_pairs(self, x: Array, y: Array, weights: Array) -> Array:
        drift = jnp.zeros_like(x) if self.potential is None else -gradients(self.potential, x)
        return drift if self.mean_field is None else drift - gradients(self.mean_field[len(y)], x, y, weights)

    def wrap(self, x: Array) -> Array:
        """Bring points on a torus into [0, period)."""
        if self.period is None:
            return x
        wrapped = x - self.period * jnp.floor(x / self.period)
        return jnp.where((wrapped < 0) | (wrapped >= self.period), 0, wrapped)  # rounding at the seam
