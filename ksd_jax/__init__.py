"""Kernel Stein Discrepancy Descent and fluctuations of interacting particles, in JAX."""

from ksd_jax import fluctuation, interop, plot, systems
from ksd_jax.descent import descend, ksd_descent
from ksd_jax.driver import Interrupted
from ksd_jax.fourier import Fourier
from ksd_jax.kernels import IMQ, Gaussian, Kernel, Linear, Matern, Radial, bandwidth
from ksd_jax.result import Result, SamplingError, Status
from ksd_jax.sampling import sample
from ksd_jax.stein import ksd, ksd_squared, stein_kernel
from ksd_jax.storage import load, save
from ksd_jax.tools.fit import FitTest, goodness_of_fit
from ksd_jax.tools.mmd import descend_mmd, mmd, mmd_descent, mmd_squared
from ksd_jax.tools.points import stein_points
from ksd_jax.tools.reweighting import reweight
from ksd_jax.tools.svgd import svgd, svgd_algorithm
from ksd_jax.tools.thinning import thin

__all__ = [
    "IMQ",
    "FitTest",
    "Fourier",
    "Gaussian",
    "Interrupted",
    "Kernel",
    "Linear",
    "Matern",
    "Radial",
    "Result",
    "SamplingError",
    "Status",
    "bandwidth",
    "descend",
    "descend_mmd",
    "fluctuation",
    "goodness_of_fit",
    "interop",
    "ksd",
    "ksd_descent",
    "ksd_squared",
    "load",
    "mmd",
    "mmd_descent",
    "mmd_squared",
    "plot",
    "reweight",
    "sample",
    "save",
    "stein_kernel",
    "stein_points",
    "svgd",
    "svgd_algorithm",
    "systems",
    "thin",
]
