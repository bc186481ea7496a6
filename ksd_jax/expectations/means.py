"""Means with Stein control variates, whose coefficients are cross-fitted between groups of chains.

References: Mira, Solgi and Imparato (2013); South, Oates, Mira and Drovandi (2023), Regularized zero-variance control
variates.
"""

from collections.abc import Iterator

import numpy as np

from ksd_jax.expectations.chains import Chains
from ksd_jax.target.controls import coefficients, linear_controls, polynomial_controls

_MOST_CONTROLS = 256
_ROWS_PER_CONTROL = 12
_FEW_DRAWS = 20.0  # If only this many draws dominate the residuals, the variance of their mean is doubled.
_LEAST_GAIN = 0.8  # A larger set of control variates is used only if it cuts the variance to this fraction.


def dominance(residuals: np.ndarray) -> np.ndarray:
    """The reciprocal of the effective number of draws, along the last axis, that make up the residuals' variance."""
    squares = (residuals - residuals.mean(axis=-1, keepdims=True)) ** 2
    shares = squares / (squares.sum(axis=-1, keepdims=True) + 1e-300)
    return np.einsum("...n,...n->...", shares, shares)


def corrected(
    chains: Chains, values: np.ndarray, controls: np.ndarray, few_draws: float = _FEW_DRAWS
) -> tuple[np.ndarray, np.ndarray]:
    """Subtract from values (j, f, N) their cross-fitted regression on control variates (j, c, N).

    Also return a factor that inflates the variance of their mean, for two reasons. Each fold's coefficients come from
    the other folds, so the folds' errors are correlated. And if a few draws dominate the residuals, rarer draws that
    this run did not see would add a similar amount.
    """
    folds, residuals = list(chains.folds()), values.copy()
    values = values - values.mean(axis=2, keepdims=True)
    moments = lambda y, c: (y @ c.mT, c @ c.mT, y.sum(2)[..., None], c.sum(2)[:, None], c.shape[2])
    parts = [moments(values[..., rows], controls[..., rows]) for rows in folds]
    total, fitted = [sum(part) for part in zip(*parts, strict=True)], np.zeros_like(values)

    def gains(cross: np.ndarray, gram: np.ndarray, y: np.ndarray, c: np.ndarray, count: int) -> np.ndarray:
        return coefficients(cross - y * c / count, gram - c.mT * c / count)

    for rows, part in zip(folds, parts, strict=True):
        fitted[..., rows] = gains(*(whole - own for whole, own in zip(total, part, strict=True))) @ controls[..., rows]
    residuals -= fitted
    in_sample = (values - gains(*total) @ controls).var(axis=2)  # type: ignore[arg-type]
    noise = np.clip(1 - in_sample / (residuals.var(axis=2) + 1e-300), 0, 1)
    return residuals, 1 + noise / 2 + few_draws * dominance(residuals)


def marginal_scores(chains: Chains, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standardised coordinates `axes`, and estimates of their marginal scores by preconditioning, each (j, N)."""
    points, preconditioned = chains.points[:, axes], chains.frame.precondition(chains.scores)[:, axes]
    sds = points.std(axis=0) + 1e-300
    return np.ascontiguousarray(((points - points.mean(axis=0)) / sds).T), (
        preconditioned * sds / chains.frame.sds[axes] ** 2
    ).T


def _candidates(chains: Chains, values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the (p, N) corrected values and their variance factors, for increasingly large sets of control variates."""
    (count, dim), frame, columns = chains.points.shape, chains.frame, np.ascontiguousarray(values.T)
    most = min(_MOST_CONTROLS, count // _ROWS_PER_CONTROL)
    if (quadratic := dim * (dim + 3) // 2) > most:
        for axes in (chains.nearest(values)[0], _nearest_square(chains, values)):
            u, t = marginal_scores(chains, axes)
            controls = np.stack([*linear_controls(u, t), t * np.tanh(u) + 1 - np.tanh(u) ** 2], axis=1)
            yield tuple(part[:, 0] for part in corrected(chains, columns[:, None], controls))  # type: ignore[misc]
    if dim > count // _ROWS_PER_CONTROL:
        return
    if quadratic <= most:
        controls = polynomial_controls(frame.whiten(chains.points), frame.whiten_scores(chains.scores), most).T
        sizes = {dim, quadratic, len(controls)}
    else:
        controls = np.vstack(linear_controls(*marginal_scores(chains, np.arange(dim))))
        sizes = {size for size in (dim, 2 * dim) if size <= count // _ROWS_PER_CONTROL}
    for size in sorted(sizes):
        yield tuple(part[0] for part in corrected(chains, columns[None], controls[None, :size]))


def _nearest_square(chains: Chains, values: np.ndarray) -> np.ndarray:
    """For each column, the coordinate whose distance from the centre has the highest rank correlation with it."""
    return chains._replace(points=np.abs(chains.points - chains.frame.centre)).nearest(values)[0]


def controlled(chains: Chains, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each column of (N, p) values, and its standard error."""
    best, factors = values.T, np.ones(values.shape[1])
    for residuals, own in () if chains.scores is None else _candidates(chains, values):
        # The factor is squared, to distrust a variance reduction that depends on a few draws.
        better = own**2 * residuals.var(axis=1) < _LEAST_GAIN * factors**2 * best.var(axis=1)
        best, factors = np.where(better[:, None], residuals, best), np.where(better, own, factors)
    return best.mean(axis=1), chains.floored(chains.stderr(best.T) * np.sqrt(factors), values)
