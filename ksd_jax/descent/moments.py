"""The linear term of the default kernels, which keeps the variances of the particles from shrinking.

With a radial kernel alone, the cloud comes out too narrow by a fraction of about d / N, because the sum over pairs
includes each particle's term with itself. The Stein identity for linear functions, Cov(x, score) = -I, has no such
bias, so its squared residual is added to the loss.

With few particles per dimension, the d^2 equations of that identity cannot all hold. In that case the score is
preconditioned by an estimate of the target's covariance, and only the diagonal is used: one equation per variance.
"""

import jax.numpy as jnp
from jax import Array

from ksd_jax.kernels import matmul
from ksd_jax.target.density import Target

# The weight of a covariance relative to a variance. It is small because there are about d times as many covariances.
_OFF_DIAGONAL = 0.1
# With at most this many particles per dimension, the full identity has spurious local minima.
_FEW = 3
# The largest dimension for a dense covariance matrix. Its eigendecomposition then takes seconds.
_MOST_DIMENSIONS = 4096


def spread(points: Array) -> Array:
    """The standard deviation of each coordinate, or 1 if the coordinate is constant."""
    sds = jnp.std(points - points[0], axis=0)
    return jnp.where(sds > 0, sds, 1)


def blank_covariance(points: Array) -> Array | None:
    """An array with the shape of `covariance`, or None if there are enough particles to use the full identity."""
    count, dim = points.shape
    if not 1 < count <= (_FEW * dim if dim <= _MOST_DIMENSIONS else dim):
        return None
    if dim > _MOST_DIMENSIONS:
        raise ValueError(
            f"With no more particles than dimensions, the default kernel holds the variances up to d = "
            f"{_MOST_DIMENSIONS:,}; here d = {dim:,}. Call `sample`, or pass a kernel, which will shrink the cloud."
        )
    return points.__array_namespace__().eye(dim, dtype=points.dtype)


def covariance(target: Target, points: Array) -> Array:
    """Estimate the target's covariance by inverting a finite-difference Hessian across the width of the cloud.

    It serves only as a preconditioner. The Stein identity holds for any matrix, so an error here causes no bias.
    """
    sds, dim = spread(points), points.shape[1]
    scores = target.scores(jnp.mean(points, axis=0) + jnp.concatenate([jnp.diag(-sds), jnp.diag(sds)]))
    curvature = jnp.nan_to_num(scores[:dim] - scores[dim:], posinf=0, neginf=0) / (2 * sds[:, None])
    diagonal = jnp.abs(jnp.diagonal(curvature))
    units = jnp.where(diagonal > 0, diagonal**-0.5, sds)
    values, vectors = jnp.linalg.eigh(jnp.fill_diagonal(curvature * units * units[:, None], 1, inplace=False))
    vectors *= units[:, None]
    return matmul(vectors / jnp.maximum(jnp.abs(values), 1e-5), vectors.T)


def _residuals(points: Array, scores: Array, covariance: Array | None) -> tuple[Array, Array]:
    """The centred points, and the residual of the Stein identity.

    The residual is a (d, d) matrix or, if `covariance` is given, the diagonal of the preconditioned one.
    """
    shifted = points - points[0]
    centred = shifted - jnp.mean(shifted, axis=0)
    if covariance is None:
        return centred, matmul(centred.T, scores) / len(points) + jnp.eye(points.shape[1], dtype=points.dtype)
    return centred, jnp.mean(centred * matmul(scores, covariance), axis=0) / jnp.diagonal(covariance) + 1


def penalty(points: Array, estimates: Array, covariance: Array | None) -> Array:
    """The squared residual of the Stein identity, from the exact scores or from two independent estimates of them.

    It is zero for a single particle, which has no variance to match.
    """
    residuals = [_residuals(points, scores, covariance)[1] for scores in estimates]
    squares = residuals[0] * residuals[-1] * (len(points) > 1)
    return jnp.sum(squares) if covariance is not None else jnp.trace(squares) + _OFF_DIAGONAL * jnp.sum(squares)


def velocity(points: Array, scores: Array, covariance: Array | None) -> Array:
    """The SVGD velocity of the linear functions, with each coordinate in units of its spread."""
    (centred, residuals), variances = _residuals(points, scores, covariance), spread(points) ** 2
    if covariance is None:
        return matmul(centred / variances, residuals)
    return matmul(centred * residuals / jnp.diagonal(covariance), covariance) / variances
