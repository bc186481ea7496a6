"""Fluctuations of interacting particles: E||sqrt(N)(mu_N - mu)||^2 over time, beside that of independent ones."""

from ksd_jax.fluctuation.clouds import from_clouds
from ksd_jax.fluctuation.estimates import Estimate
from ksd_jax.fluctuation.estimation import estimate
from ksd_jax.theory.descent import SteinSpectrum, stein_spectrum
from ksd_jax.theory.linearisation import Linearisation, linearise
from ksd_jax.theory.mean_field import MeanField, mean_field
from ksd_jax.theory.modes import Eigenmodes, eigenmodes
from ksd_jax.theory.prediction import Prediction, predict
from ksd_jax.theory.refinement import ConvergenceError
from ksd_jax.theory.spde import Paths, spde_paths
from ksd_jax.theory.transitions import Stability, critical_beta, saturation, stability

__all__ = [
    "ConvergenceError",
    "Eigenmodes",
    "Estimate",
    "Linearisation",
    "MeanField",
    "Paths",
    "Prediction",
    "Stability",
    "SteinSpectrum",
    "critical_beta",
    "eigenmodes",
    "estimate",
    "from_clouds",
    "linearise",
    "mean_field",
    "predict",
    "saturation",
    "spde_paths",
    "stability",
    "stein_spectrum",
]
