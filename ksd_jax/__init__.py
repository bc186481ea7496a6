"""Kernel Stein Discrepancy Descent and fluctuations of interacting particles, in JAX."""

from ksd_jax.descent import descend, ksd_descent
from ksd_jax.driver import Interrupted
from ksd_jax.kernels import IMQ, Gaussian, Kernel, Linear, Matern, Radial, bandwidth
from ksd_jax.result import Result, SamplingError, Status
from ksd_jax.stein import ksd, ksd_squared, stein_kernel
from ksd_jax.storage import load, save

__all__ = [
    "IMQ",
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
    "ksd",
    "ksd_descent",
    "ksd_squared",
    "load",
    "save",
    "stein_kernel",
]
