"""Fluctuations of interacting particles: E||sqrt(N)(mu_N - mu)||^2 over time, beside that of independent ones."""

from ksd_jax.fluctuation.estimates import Estimate
from ksd_jax.fluctuation.estimation import estimate, from_clouds

__all__ = [
    "Estimate",
    "estimate",
    "from_clouds",
]
