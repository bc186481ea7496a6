"""Base kernels, and the rule that picks a length scale."""

from ksd_jax.kernels.base import Custom, Kernel, KernelLike, Linear, Sum, as_kernel, bind
from ksd_jax.kernels.definite import check_definite
from ksd_jax.kernels.factored import matmul
from ksd_jax.kernels.pair_function import PairFunction, Stationary
from ksd_jax.kernels.radial import IMQ, FittedIMQ, Gaussian, Matern, Radial, bandwidth, default_kernel

__all__ = [
    "IMQ",
    "Custom",
    "FittedIMQ",
    "Gaussian",
    "Kernel",
    "KernelLike",
    "Linear",
    "Matern",
    "PairFunction",
    "Radial",
    "Stationary",
    "Sum",
    "as_kernel",
    "bandwidth",
    "bind",
    "check_definite",
    "default_kernel",
    "matmul",
]
