"""Choose, from many draws, a few whose averages match those of the whole."""

import numpy as np

from ksd_jax.sampling import evidence
from ksd_jax.sampling.frames import Frame
from ksd_jax.sampling.hmc import Chains

_LEVELS = np.array([0.015, 0.05, 0.13, 0.25, 0.5, 0.75, 0.87, 0.95, 0.985])
_MAX_PRODUCTS, _SWEEPS = 128, 12


def _standardised(columns: np.ndarray) -> np.ndarray:
    return (columns - columns.mean(axis=0)) / (columns.std(axis=0) + 1e-300)


def _features(
    pool: Chains, points: np.ndarray, moments: evidence.Moments, frame: Frame, rng: np.random.Generator
) -> np.ndarray:
    """Functions of each draw with mean zero under the target, scaled by how much each matters."""
    dim = points.shape[1]
    z = evidence.tamed(frame.whiten(pool.points))
    left, right = (
        np.triu_indices(dim) if dim * (dim + 1) <= 2 * _MAX_PRODUCTS else rng.integers(dim, size=(2, _MAX_PRODUCTS))
    )
    # Scores follow the combinations of parameters that the data pin down, however curved those are.
    scores = evidence.tamed(pool.scores)
    marginals = np.column_stack([points, pool.values])
    y = (points - moments.centre) / moments.scale
    tails = np.maximum(np.hstack([y, -y]) - 1, 0) ** 2
    groups = [
        (1.0, moments.features(points)),
        (0.5, _standardised(tails)),
        (0.3, evidence.quantile_features(marginals, marginals, _LEVELS)),
        (0.3, _standardised(np.hstack([z, z[:, left] * z[:, right], scores, scores**2]))),
    ]
    return np.hstack([weight * group.astype(np.float32) for weight, group in groups])


def balance(candidates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """From (groups, members, features), the index of one member of each group, so that they sum to nearly zero."""
    size, depth, _ = candidates.shape
    norms, choice = np.einsum("ijk,ijk->ij", candidates, candidates), rng.integers(depth, size=(size,))
    error = candidates[np.arange(size), choice].sum(axis=0)
    for _ in range(_SWEEPS):
        before = choice.copy()
        for i in range(size - 1, -1, -1):
            error -= candidates[i, choice[i]]
            choice[i] = np.argmin(2 * (candidates[i] @ error) + norms[i])
            error += candidates[i, choice[i]]
        if np.array_equal(before, choice):
            break
    return choice


def select(
    pool: Chains, points: np.ndarray, moments: evidence.Moments, frame: Frame, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Indices of `size` draws. `points` are the pool's draws in the user's coordinates.

    The draws are sorted by mode and by how unusual they are, and cut into `size` strata. One is taken
    from each, and exchanged in turn for whichever of its stratum best cancels the features' error.
    Without the strata, such exchanges would favour central draws and thin out the tails.
    """
    features = _features(pool, points, moments, frame, rng)
    order = np.lexsort((np.einsum("ij,ij->i", features, features), pool.modes))
    depth = len(order) // size
    strata = order[np.linspace(0, len(order) - 1, size * depth).astype(int)].reshape(size, depth)
    return rng.permutation(strata[np.arange(size), balance(features[strata], rng)])
