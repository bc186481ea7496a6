"""Fluctuations of interacting particles: E||sqrt(N)(mu_N - mu)||^2 over time, beside that of independent ones."""

from ksd_jax.fluctuation.estimates import Estimate
from ksd_jax.fluctuation.estimation import estimate, from_clouds
from ksd_jax.theory.descent import SteinSpectrum, stein_spectrum
from ksd_jax.theory.modes import Eigenmodes, eigenmodes
from ksd_jax.theory.prediction import Prediction, predict
from ksd_jax.theory.refinement import ConvergenceError

__all__ = [
    "ConvergenceError",
    "Eigenmodes",
    "Estimate",
    "Prediction",
    "SteinSpectrum",
    "eigenmodes",
    "estimate",
    "from_clouds",
    "predict",
    "stein_spectrum",
]
