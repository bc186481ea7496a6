"""Stage 4: a lower KSD is not always a better sample, so judge the polished points by the chains' draws."""

import numpy as np
from scipy.special import chdtri

from ksd_jax.sampling import evidence

# Errors are in units of those of as many independent draws.
_NEGLIGIBLE_MOMENT_ERROR, _LARGEST_QUANTILE_ERROR = 0.2, 0.9
_FALSE_ALARMS = 1e-3


def _squared_error(features: np.ndarray) -> float:
    return len(features) * float(np.mean(features.mean(axis=0) ** 2))


def _noise_allowance(features: np.ndarray) -> float:
    """How many times its mean the evidence's squared error can be by chance. Correlated columns err together."""
    covariance = features.T @ features if features.shape[1] < len(features) else features @ features.T
    freedom = np.trace(covariance) ** 2 / np.sum(covariance**2)
    return max(2, chdtri(freedom, _FALSE_ALARMS) / freedom)


def prefers_polished(polished: np.ndarray, selected: np.ndarray, draws: np.ndarray, moments: evidence.Moments) -> bool:
    """Whether the polished points have the better moments, and quantiles that beat independent draws.

    The evidence's own noise inflates the error seen in the polished points, which were not fitted to
    it, and is hidden in that of the selected draws, which were.
    """
    noise = len(polished) * np.mean(moments.errors**2, axis=1)
    seen = [[_squared_error(power) for power in np.hsplit(moments.features(x), 2)] for x in (polished, selected)]
    allowance = noise * [_noise_allowance(power) for power in np.hsplit(moments.features(selected), 2)]
    good_moments = np.all(seen[0] <= np.maximum(seen[1] + allowance, noise + _NEGLIGIBLE_MOMENT_ERROR**2))
    good_quantiles = _squared_error(evidence.quantile_features(polished, draws)) <= _LARGEST_QUANTILE_ERROR**2
    return bool(good_moments and good_quantiles)
