"""How a user's kernel falls away from x = y: how fast, and whether autodiff can be trusted there."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ksd_jax.core.tracing import Lifted
from ksd_jax.kernels.factored import with_derivative


class Peak(NamedTuple):
    """What `probe` finds.

    Attributes:
        hair: An offset of about eps^(1/3) length scales.
        sharpness: Roughly 1 / length scale^2, or 1 if the kernel shows no scale.
        singular: Whether autodiff at x = y is not finite, or misses some of the curvature a hair away.
        kinked: Whether the peak is a corner, so that its curvature is infinite.
    """

    hair: Array
    sharpness: Array
    singular: Array
    kinked: Array


def probe(function: Lifted, x: Array) -> Peak:
    """Evaluate k(x - t, x + t) on a ladder of offsets t."""
    function, x = lax.stop_gradient((function, x))
    eps, zero = jnp.finfo(x.dtype).eps, jnp.zeros((), x.dtype)
    along = lambda t: function(x - t, x + t)
    offsets, top = 2.0 ** jnp.arange(-60, 30, 2, dtype=x.dtype), along(zero)
    drops = jnp.abs(jax.vmap(along)(offsets) - top)
    visible = drops > eps ** (2 / 3) * jnp.abs(top)
    rung = jnp.maximum(jnp.argmax(visible), jnp.argmax(offsets > 4 * eps * jnp.max(jnp.abs(x))))
    hair = offsets[rung]
    derivatives = jax.vmap(with_derivative(with_derivative(with_derivative(along))))
    (at_peak, beside), (third, _) = derivatives(jnp.stack([zero, hair]))[1][1]
    return Peak(
        hair,
        jnp.where(visible.any() & (top != 0), (eps ** (1 / 3) / hair) ** 2, 1),
        ~jnp.isfinite(third) | (jnp.abs(beside - at_peak) > 10 * eps ** (1 / 3) * jnp.abs(beside)),
        # Four times the offset gives 16 times the drop at a smooth peak, and 4 times at a kink.
        (drops[rung + 1] > 0) & (drops[rung + 2] < 8 * drops[rung + 1]),
    )
