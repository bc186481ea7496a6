"""Kernel Stein Discrepancy Descent and fluctuations of interacting particles, in JAX."""

from ksd_jax.kernels import IMQ, Gaussian, Kernel, Linear, Matern, Radial, bandwidth
from ksd_jax.stein import ksd, ksd_squared, stein_kernel

__all__ = [
    "IMQ",
    "Gaussian",
    "Kernel",
    "Linear",
    "Matern",
    "Radial",
    "bandwidth",
    "ksd",
    "ksd_squared",
    "stein_kernel",
]
