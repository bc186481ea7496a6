"""Convolving masses on a grid with the smooth part of a kernel, by FFT.

Masses and fields have the shape (side, ..., side, channels). Zero padding to twice the side keeps the FFT from wrapping
around.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ksd_jax.kernels import matmul
from ksd_jax.pairwise import splines
from ksd_jax.pairwise.splitting import WIDTHS, Level, gaussians


@functools.lru_cache(maxsize=4)
def _axis_spectra(side: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The spectra of the Gaussians on a line, and those of their derivatives divided by the imaginary unit."""
    slopes = lambda lags: -lags[:, None] / WIDTHS**2 * gaussians(lags)
    even, odd = (splines.spectra(kernels, side, dtype) for kernels in (gaussians, slopes))
    return even.real.astype(dtype), odd.imag.astype(dtype)


def _spectrum(level: Level, masses: Array, along: Any = -1) -> Array:
    """The spectrum of the smooth part or, divided by the imaginary unit, that of its derivative `along` an axis."""
    side, (even, odd) = len(masses), _axis_spectra(len(masses), masses.dtype)
    tables = [jnp.where(along == axis, odd, even) for axis in range(masses.ndim - 1)]
    # The barrier keeps the compiler from evaluating the products, which it does slowly.
    products, *leading, last = lax.optimization_barrier([jnp.asarray(level.amplitudes, masses.dtype), *tables])
    for table in leading:
        products = products[..., None, :] * table
    return matmul(products, last[: side + 1].T)


def _forward(channel: Array) -> Array:
    return jnp.fft.rfftn(channel, [2 * side for side in channel.shape])


def _back(transform: Array) -> Array:
    return jnp.fft.irfftn(transform)[(slice(transform.shape[-1] - 1),) * transform.ndim]


def _times(transform: Array, spectrum: Array) -> Array:
    return lax.complex(transform.real * spectrum, transform.imag * spectrum)


def scalars(level: Level, masses: Array) -> Array:
    """Convolve each channel."""
    spectrum = _spectrum(level, masses)
    convolve = lambda channel: _back(_times(_forward(channel), spectrum))
    return jnp.moveaxis(lax.map(convolve, jnp.moveaxis(masses, -1, 0)), 0, -1)


def vectors(level: Level, masses: Array) -> Array:
    """Convolve d equal groups of channels, one for each axis, and append their divergence as one more group.

    The gradient of a Stein sum needs the slope of the divergence. Differentiating a stored field twice would magnify
    its rounding error by the square of its width in nodes.
    """
    spectrum, (*shape, _) = _spectrum(level, masses), masses.shape

    def component(divergence: Array, both: tuple[Array, Array]) -> tuple[Array, Array]:
        axis, transform = both[0], _forward(both[1])
        return divergence + _times(transform, _spectrum(level, masses, axis)), _back(_times(transform, spectrum))

    def convolve(vector: Array) -> Array:
        zero = lax.complex(jnp.zeros_like(spectrum), jnp.zeros_like(spectrum))
        divergence, fields = lax.scan(component, zero, (jnp.arange(len(vector)), vector))
        return jnp.concatenate([fields, _back(1j * divergence)[None]])

    fields = lax.map(convolve, jnp.moveaxis(masses.reshape(*shape, len(shape), -1), (-1, -2), (0, 1)))
    return jnp.moveaxis(fields, (0, 1), (-1, -2)).reshape(*shape, -1)
