"""The pair force of a cloud, each term of the kernel by its fastest route."""

import jax.numpy as jnp
from jax import Array

from ksd_jax import pairwise
from ksd_jax.kernels import Kernel, Sum, matmul
from ksd_jax.kernels.fourier import Fourier
from ksd_jax.pairwise import interpolation
from ksd_jax.pairwise.sums import equal_weights, gradient_sums, sum_blocks

_BLOCK_FLOATS = 2**18
_FEW_HARMONICS = 16  # the most steps of angle addition that are worth unrolling


def without(kernel: Kernel | None, *kinds: type) -> Kernel | None:
    """The terms of a kernel that are of none of these kinds, if any."""
    terms = tuple(part for part in (kernel.terms() if kernel else ()) if not isinstance(part[1], kinds))
    return Sum(terms) if terms else None


def fourier_moments(kernel: Fourier, y: Array, weights: Array) -> Array:
    """The weighted sums of each mode's cosine and sine, of shape (2, modes)."""
    share = lambda y, weights: jnp.stack([matmul(wave, weights) for wave in kernel.waves(y)])
    return sum_blocks(share, y, weights, max(1, _BLOCK_FLOATS // len(kernel.modes)))


def _fourier_force(kernel: Fourier, factor: Array, x: Array, y: Array, weights: Array | None) -> Array:
    """sum_k c_k q_k Im(exp(i q_k . x) conj(m_k)), where m_k is the cloud's mean of exp(i q_k . y)."""
    pulls = factor * kernel.coefficients[:, None] * kernel.wave_vectors
    if sum(abs(k) for mode in kernel.modes for k in mode) > _FEW_HARMONICS:
        cos_mean, sin_mean = fourier_moments(kernel, y, equal_weights(y) if weights is None else weights)

        def block(x: Array) -> Array:
            cos, sin = kernel.waves(x)
            return matmul(pulls.T, cos_mean[:, None] * sin - sin_mean[:, None] * cos).T

        return pairwise.map_rows(block, x, max(1, _BLOCK_FLOATS // len(kernel.modes)))
    sources = kernel.harmonics(y)
    mean = lambda wave: jnp.mean(wave) if weights is None else jnp.sum(wave * weights)
    force = jnp.zeros_like(x)
    for pull, (cos, sin), source in zip(pulls, sources if x is y else kernel.harmonics(x), sources, strict=True):
        force += (mean(source[0]) * sin - mean(source[1]) * cos)[:, None] * pull
    return force


def pair_force(kernel: Kernel, x: Array, y: Array, weights: Array | None, degree: int) -> tuple[Array, Array]:
    """-sum_j w_j grad_1 k(x_i, y_j), and whether interpolation of this degree, if any, was accurate."""
    force, accurate = jnp.zeros_like(x), jnp.bool_(True)
    for coefficient, term in kernel.terms():
        if isinstance(term, Fourier):
            force += _fourier_force(term, jnp.asarray(coefficient, x.dtype), x, y, weights)
    if rest := without(kernel, Fourier):
        weights = equal_weights(y) if weights is None else weights
        if degree:
            sums, accurate = interpolation.gradient_sums(rest, x, y, weights, degree)
        else:
            sums = gradient_sums(rest, x, y, weights)
        force -= sums
    return force, accurate
