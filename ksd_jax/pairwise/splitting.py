"""Splitting a radial kernel into a smooth part, which a grid resolves, and a remainder of short range.

This is Ewald's method. The smooth part is a positive mixture of Gaussians, so its spectrum is a sum of products over
the axes. That is cheap to form on the device, and accurate in float32 at every frequency. The mixture equals the kernel
beyond a few nodes of the grid, and everywhere if the grid is fine enough.

Distances are in nodes, and the density of a grid is its number of nodes per length scale.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev
from scipy import optimize

from ksd_jax.core import precision
from ksd_jax.core.process import isolated
from ksd_jax.kernels import Radial
from ksd_jax.pairwise import splines

LONGEST = 2**12  # The greatest distance at which a mixture is fitted.
COARSENING, NUM_LEVELS = 1.1**2, 48  # The ratio between the spacings of successive levels, and their number.
_DENSITIES = 2 * 1.1 ** np.arange(24)  # Those that `finest` tries.
# The widths of the Gaussians. The narrow ones are at the densities, so a Gaussian kernel is a mixture of one term.
WIDTHS = (
    2 * np.r_[1.1 ** np.arange(-4, 12), np.geomspace(1.1**12, LONGEST, 67), LONGEST * 1.5 ** np.arange(1, 7) ** 1.5]
)
_REACHES = 1, 2, 3, 4, 6, 8, 9, 10, 11, 12, 14, 16, 18, 20, 23, 26, 30
_NODES, _MIDPOINTS = np.arange(-128.0, 129), np.arange(48) + 0.5


class Level(NamedTuple):
    """One splitting of a kernel or, with a leading axis on each field, several."""

    density: Any
    reach: Any  # The distance beyond which the remainder is zero.
    amplitudes: Any  # The coefficient of each Gaussian.
    polynomial: Any  # The mixture at distances r within the reach, in powers of 2 (r / reach)^2 - 1, highest first.


def gaussians(distances: np.ndarray) -> np.ndarray:
    """The terms of a mixture, with one row per distance."""
    return np.exp(-((distances[:, None] / WIDTHS) ** 2) / 2)


def _profile(structure: Any, distances: np.ndarray) -> np.ndarray:
    """The kernel with this pytree structure, in float64, at distances in units of its length scale."""
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with jax.core.eval_context(), no_mesh, precision.float64():
        return np.asarray(_compiled_profile(structure)(distances**2))


@functools.cache
def _compiled_profile(structure: Any) -> Any:
    return jax.jit(structure.unflatten([1.0]).profile)


@functools.cache
def _spline_errors(dtype: np.dtype) -> np.ndarray:
    return splines.interpolated(_NODES, gaussians(_NODES), _MIDPOINTS, dtype) - gaussians(_MIDPOINTS)


def _split(structure: Any, dtype: np.dtype, density: float, reach: float) -> Level | None:
    """The splitting with this density and reach, or None if it does not meet working precision."""
    allowed, degree = (1.5e-11, 30) if dtype == np.float64 else (7e-6, 17)
    # The gradient of a Stein kernel takes three derivatives, and each multiplies the spline's error by the frequency of
    # the grid. On a coarser grid that error is spread over more pairs.
    tolerance = allowed / (2 * np.pi * density) ** 2 * (min(1, density / 8) if reach else 1)
    height = min(1, density / 2)  # About that of the smooth part of `IMQ`, which must be accurate itself.
    tolerance = min(tolerance, allowed / 25 * height)
    misfit = max(tolerance, 3e-12 * height)
    distances = reach + np.r_[np.arange(-0.5, 30, 0.5), np.geomspace(30, LONGEST, 160)]
    values = np.column_stack([gaussians(distances), _profile(structure, distances / density)])
    # The misfit changes fastest just beyond the reach, so its third derivative is limited there.
    edge = np.diff(values[:20], 3, axis=0) / 0.5**3 / (60 * max(tolerance, 1e-14 * height))
    rows = np.vstack([values / misfit, edge, np.pad(_spline_errors(dtype), [(0, 0), (0, 1)]) / tolerance])
    system, wanted = rows[:, :-1], rows[:, -1]
    try:
        amplitudes = optimize.nnls(system, wanted, maxiter=200 * len(WIDTHS))[0]
    except RuntimeError:  # The Gaussians are nearly collinear, so the solver may not converge.
        return None
    series = chebyshev.chebinterpolate(lambda t: gaussians(reach * np.sqrt((1 + t) / 2)) @ amplitudes, degree + 2)
    if np.abs(system @ amplitudes - wanted).max() > 1 or np.abs(series[-2:]).max() > max(
        tolerance / 20, 1e-14 * height
    ):
        return None
    powers = chebyshev.cheb2poly(series[:-2])
    return Level(float(density), reach, amplitudes, np.pad(powers, (0, degree + 1 - len(powers)))[::-1])


@functools.cache
def finest(structure: Any, dtype: np.dtype) -> Level | None:
    """The level of least density that needs no remainder, or None if the kernel is too rough for every density."""
    return next(filter(None, (_split(structure, dtype, density, 0) for density in _DENSITIES)), None)


@functools.cache
def ladder(structure: Any, dtype: np.dtype) -> Level:
    """`finest` and the coarser levels that meet working precision, each with the shortest reach that does."""
    levels, index = [finest(structure, dtype)], len(_REACHES) - 1
    for density in levels[0].density / COARSENING ** np.arange(1, NUM_LEVELS):  # type: ignore[union-attr]
        # The search starts from the reach of the previous level.
        at = functools.cache(lambda k, density=density: _split(structure, dtype, density, _REACHES[k]))
        while index < len(_REACHES) - 1 and not at(index):
            index += 1
        while index > 0 and at(index - 1):
            index -= 1
        levels.append(at(index))
    return Level(*(np.array(field, dtype) for field in zip(*filter(None, levels), strict=True)))


@jax.custom_jvp
def _horner(coefficients: Array, t: Array) -> Array:
    """A polynomial with constant coefficients. Its derivatives are again polynomials, at no greater cost."""
    return functools.reduce(lambda value, coefficient: value * t + coefficient, coefficients, jnp.zeros_like(t))


@_horner.defjvp
@isolated
def _horner_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    coefficients, t = primals
    slopes = coefficients[:-1] * np.arange(len(coefficients) - 1, 0, -1, dtype=coefficients.dtype)
    return _horner(coefficients, t), _horner(slopes, t) * tangents[1]


class Remainder(Radial):
    """A radial kernel minus the mixture of one of its levels."""

    kernel: Any = None
    cutoff: Any = None  # The squared reach in length scales. It is negative if there is no remainder.
    polynomial: Any = None

    @classmethod
    def of(cls, kernel: Any, level: Level) -> "Remainder":
        cutoff = jnp.where(level.reach > 0, (level.reach / level.density) ** 2, -1)
        return cls(kernel.length_scale, kernel, cutoff, level.polynomial)

    def profile(self, u: Array) -> Array:
        is_near = u < self.cutoff
        smooth = _horner(self.polynomial, jnp.where(is_near, u, 0) * (2 / self.cutoff) - 1)
        return jnp.where(is_near, self.kernel.profile(u) - smooth, 0)
