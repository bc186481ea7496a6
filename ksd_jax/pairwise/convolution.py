"""Convolving masses on a grid with the smooth part of a kernel, by FFT.

Masses and fields have the shape (side, ..., side, channels). Zero padding to twice the side keeps the FFT from wrapping
around. The padded grid is never stored: after a transform along the last axis, each frequency is convolved separately.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ksd_jax.core import budget
from ksd_jax.kernels import matmul
from ksd_jax.pairwise import splines
from ksd_jax.pairwise.splitting import WIDTHS, Level, gaussians
from ksd_jax.pairwise.tiles import map_rows


@functools.lru_cache(maxsize=4)
def _axis_spectra(side: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The spectra of the Gaussians on a line, and those of their derivatives divided by the imaginary unit."""
    slopes = lambda lags: -lags[:, None] / WIDTHS**2 * gaussians(lags)
    even, odd = (splines.spectra(kernels, side, dtype) for kernels in (gaussians, slopes))
    return even.real.astype(dtype), odd.imag.astype(dtype)


def convolved(level: Level, masses: Array, with_divergence: bool = False) -> Array:
    """Convolve each channel.

    With `with_divergence`, the channels are d equal groups, one for each axis, and their divergence is appended as one
    more group. The gradient of a Stein sum needs its slope. Differentiating a stored field twice would magnify the
    rounding error by the square of the field's width in nodes.
    """
    side, dim, axes = len(masses), masses.ndim - 1, tuple(range(1, masses.ndim - 1))
    # The barrier keeps the compiler from evaluating the products of these constants, which it does slowly.
    amplitudes, even, odd = lax.optimization_barrier(
        (jnp.asarray(level.amplitudes, masses.dtype), *_axis_spectra(side, masses.dtype))
    )

    def at_frequency(given: tuple[Array, Array, Array]) -> Array:
        values, last_even, last_odd = given

        def times_spectrum(transform: Array, along: int | None = None) -> Array:
            """Multiply by the spectrum or, divided by the imaginary unit, by that of the slope `along` an axis."""
            products = amplitudes * (last_odd if along == dim - 1 else last_even)
            tables = [odd if along == axis else even for axis in range(dim - 1)]
            for table in tables[:-1]:
                products = products * table
            spectrum = matmul(products, tables[-1].T) if tables else jnp.sum(products)
            return lax.complex(transform.real * spectrum[None], transform.imag * spectrum[None])

        transform = jnp.fft.fftn(values, (2 * side,) * len(axes), axes) if axes else values
        fields = times_spectrum(transform)
        if with_divergence:
            slopes = (times_spectrum(group, axis) for axis, group in enumerate(jnp.split(transform, dim)))
            fields = jnp.concatenate([fields, 1j * functools.reduce(jnp.add, slopes)])
        return jnp.fft.ifftn(fields, axes=axes)[:, *(slice(side),) * len(axes)] if axes else fields

    planes = jnp.moveaxis(jnp.fft.rfft(jnp.moveaxis(masses, -1, 0), 2 * side), -1, 0)
    at_once = budget.rows(4 * masses.shape[-1] * (2 * side) ** (dim - 1))
    planes = map_rows(jax.vmap(at_frequency), (planes, even[: side + 1], odd[: side + 1]), at_once)
    return jnp.moveaxis(jnp.fft.irfft(jnp.moveaxis(planes, 0, -1))[..., :side], 0, -1)
