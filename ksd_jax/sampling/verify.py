"""A lower loss is not always a better sample, so judge polished points on functions that they were not fitted to."""

from collections.abc import Callable

import numpy as np
from scipy.special import chdtri

from ksd_jax.sampling.evidence import Moments
from ksd_jax.sampling.select import matched, random_cuts
from ksd_jax.sampling.settings import SETTINGS

Family = Callable[[np.ndarray], np.ndarray]


def _held_out(reference: np.ndarray, dim: int, rng: np.random.Generator) -> list[Family]:
    """Random quantiles, waves along random directions, and the laws of random radii and of the log-density."""
    count = SETTINGS.verifying_functions
    axes, subsets = rng.permutation(dim)[:count], rng.random((dim, count // 4)) < rng.uniform(0.2, 1, count // 4)
    directions = (rng.standard_normal((dim, count)) / dim**0.5).astype(np.float32)
    phases, subsets = rng.uniform(0, 2 * np.pi, count).astype(np.float32), subsets.astype(np.float32)

    def below(columns: Family, levels: int) -> Family:
        cuts = random_cuts(columns(reference), levels, rng)
        return lambda rows: (columns(rows)[:, None] < cuts).reshape(len(rows), -1).astype(np.float32)

    return [
        below(lambda rows: rows[:, axes], max(4, count // len(axes))),
        lambda rows: np.cos(rows[:, :dim] @ directions + phases),
        below(lambda rows: np.minimum(rows[:, :dim] ** 2, 16) @ subsets, 4),
        below(lambda rows: rows[:, -1:], 16),
    ]


def _squared_error(features: np.ndarray) -> float:
    """Of the means of standardised features, in units of that of as many independent draws."""
    return len(features) * float(np.mean(features.mean(axis=0) ** 2))


def _chance(features: np.ndarray) -> float:
    """An upper quantile of such a squared error, as a multiple of its mean. Correlated features err together."""
    rows = features[:256, :: 1 + features.shape[1] // 256]
    covariance = rows.T @ rows
    total = np.trace(covariance) ** 2
    freedom = np.clip(total / max(np.sum(covariance**2) - total / len(rows), 1e-30), 1, features.shape[1])
    return float(chdtri(freedom, SETTINGS.false_alarms) / freedom)


def prefers_polished(
    polished: np.ndarray, selected: np.ndarray, pool: np.ndarray, moments: Moments, dim: int, rng: np.random.Generator
) -> bool:
    """Whether the polished points are no worse than the selected ones, on moments, quantiles and joint functions.

    All three hold standardised observables, the pool with the axes (time, chain). Its noise inflates the error seen
    in the polished points, and hides in that of the selected ones, which were chosen to match it.
    """
    size, columns = len(polished), matched(moments, dim)
    if not np.isfinite(polished[:, columns]).all():
        return False
    for new, old, errors in zip(moments.features(polished), moments.features(selected), moments.errors, strict=True):
        noise = size * float(np.mean(errors[columns] ** 2)) * _chance(old[:, columns])
        if _squared_error(new[:, columns]) > _squared_error(old[:, columns]) + noise + SETTINGS.harmless_error**2:
            return False
    rows = pool[:: -(-pool[..., 0].size // max(4096, 16 * size))].reshape(-1, pool.shape[-1])
    for family in _held_out(rows, dim, rng):
        reference = family(rows)
        mean, sd = reference.mean(axis=0), reference.std(axis=0) + 1e-6
        by_chain = reference.reshape(-1, pool.shape[1], len(mean)).mean(axis=0) / sd
        new, old = ((family(cloud.astype(np.float32)) - mean) / sd for cloud in (polished, selected))
        noise, chance = size * float(by_chain.var(axis=0, ddof=1).mean()) / len(by_chain), _chance(old)
        # It must beat independent draws, unless the selection did not either and chance explains the difference.
        excused = min(_squared_error(old) * chance**0.5, chance)
        if _squared_error(new) > max(1 + noise * chance, _squared_error(old) + noise * chance, excused):
            return False
    return True
