"""A lower loss is not always a better sample, so judge the polished points on functions that they were not fitted to."""

import numpy as np
from scipy.special import chdtri

from ksd_jax.sampling.evidence import Moments
from ksd_jax.sampling.select import matched, random_cuts
from ksd_jax.sampling.settings import SETTINGS


def _held_out(reference: np.ndarray, dim: int, rng: np.random.Generator) -> list:
    """Families of functions of standardised observables, each as a map from rows to indicators or waves."""
    count = SETTINGS.verifying_functions
    axes, subsets = rng.permutation(dim)[:count], rng.random((dim, count // 4)) < rng.uniform(0.2, 1, count // 4)
    directions = (rng.standard_normal((dim, count)) / dim**0.5).astype(np.float32)
    phases, subsets = rng.uniform(0, 2 * np.pi, count).astype(np.float32), subsets.astype(np.float32)

    def below(columns, levels: int):  # type: ignore[no-untyped-def]
        cuts = random_cuts(columns(reference), levels, rng)
        return lambda rows: (columns(rows)[:, None] < cuts).reshape(len(rows), -1).astype(np.float32)

    return [
        below(lambda rows: rows[:, axes], max(4, count // len(axes))),
        lambda rows: np.cos(rows[:, :dim] @ directions + phases),
        below(lambda rows: np.minimum(rows[:, :dim] ** 2, 16) @ subsets, 4),
        below(lambda rows: rows[:, -1:], 16),
    ]


def _compare(features: list[np.ndarray], noise: float) -> tuple[float, float, float]:
    """The squared errors of the two clouds in units of independent draws', and an upper quantile of 1 such unit."""
    errors = [len(rows) * float(np.mean(rows.mean(axis=0) ** 2)) for rows in features]
    rows = features[1][:256, :: 1 + features[1].shape[1] // 256]
    covariance = rows.T @ rows
    total = np.trace(covariance) ** 2
    freedom = np.clip(total / max(np.sum(covariance**2) - total / len(rows), 1e-30), 1, features[1].shape[1])
    return errors[0], errors[1], float(chdtri(freedom, SETTINGS.false_alarms) / freedom)


def prefers_polished(
    polished: np.ndarray, selected: np.ndarray, pool: np.ndarray, moments: Moments, dim: int, rng: np.random.Generator
) -> bool:
    """Whether the polished points are no worse than the selected ones, on moments, quantiles and joint functions.

    All three are standardised observables. The noise of the pool, worth `effective` draws, inflates the error seen in
    the polished points, and hides in that of the selected ones, which were chosen to match it.
    """
    size, columns = len(polished), matched(moments, dim)
    if not np.isfinite(polished[:, columns]).all():
        return False
    debug = []
    ok = True
    for power, errors in enumerate(moments.errors):
        noise = size * float(np.mean(errors[columns] ** 2))
        new, old, chance = _compare([moments.features(rows)[power][:, columns] for rows in (polished, selected)], noise)
        ok &= new <= old + noise * chance + SETTINGS.harmless_error**2
        debug.append((new, old, noise, chance))
    rows = pool[:: -(-pool[..., 0].size // max(4096, 16 * size))].reshape(-1, pool.shape[-1])
    for family in _held_out(rows, dim, rng):
        reference = family(rows)
        mean, sd = reference.mean(axis=0), reference.std(axis=0) + 1e-6
        by_chain = reference.reshape(-1, pool.shape[1], len(mean)).mean(axis=0) / sd
        noise = size * float(by_chain.var(axis=0, ddof=1).mean()) / len(by_chain)
        new, old, chance = _compare([(family(rows.astype(np.float32)) - mean) / sd for rows in (polished, selected)], noise)
        # Any move of the points draws their error on a function that neither was fitted to afresh.
        ok &= new <= max(old, 1) + noise * chance or new <= old * chance**0.5 and new <= chance
        debug.append((new, old, noise, chance))
    if DEBUG: print("   verify", ok, np.round(debug, 2).tolist())
    return bool(ok)
DEBUG = False
