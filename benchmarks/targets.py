"""Awkward targets with exact samplers, and the error of a cloud beside that of independent draws."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

LEVELS = np.array([0.05, 0.25, 0.75, 0.95])
LIMIT = 1.25  # a cloud is wrong if any of its `error_ratios` is above this


class Target(NamedTuple):
    log_density: Callable
    draw: Callable  # (generator, count) -> (count, d)
    start: np.ndarray


def gaussian(dim):
    return Target(lambda x: -jnp.sum(x**2) / 2, lambda rng, n: rng.standard_normal((n, dim)), np.zeros(dim))


def skewed(dim, shape):
    """Logarithms of gamma variables."""
    shape = np.full(dim, shape)
    return Target(
        lambda x: jnp.sum(shape * x - jnp.exp(x)), lambda rng, n: np.log(rng.gamma(shape, size=(n, dim))), np.zeros(dim)
    )


def heavy_tailed(dim, freedom):
    freedom = np.full(dim, freedom)
    log_density = lambda x: -jnp.sum((freedom + 1) / 2 * jnp.log1p(x**2 / freedom))
    return Target(log_density, lambda rng, n: rng.standard_t(freedom, (n, dim)), np.zeros(dim))


def kinked(dim):
    return Target(lambda x: -jnp.sum(jnp.abs(x)), lambda rng, n: rng.laplace(size=(n, dim)), np.zeros(dim))


def curved(dim, bend):
    """A Gaussian whose second coordinate is shifted by the square of the first."""
    shear = bend * (np.arange(dim) == 1)

    def draw(rng, n):
        z = rng.standard_normal((n, dim))
        return z + shear * z[:, :1] ** 2

    return Target(lambda x: -jnp.sum((x - shear * x[0] ** 2) ** 2) / 2, draw, np.zeros(dim))


def funnel(dim, depth):
    """The first coordinate, of standard deviation `depth`, is the log-variance of the others."""
    gains = depth / 2 * (np.arange(dim) > 0)

    def draw(rng, n):
        z = rng.standard_normal((n, dim))
        return z * np.exp(gains * z[:, :1])

    return Target(lambda x: -jnp.sum((x * jnp.exp(-gains * x[0])) ** 2 / 2 + gains * x[0]), draw, np.zeros(dim))


def mixture(weights, centres, widths, start):
    weights, centres, widths = (np.array(values, float) for values in (weights, centres, widths))
    heights = np.log(weights) - centres.shape[1] * np.log(widths)

    def log_density(x):
        return jax.nn.logsumexp(heights - jnp.sum((x - centres) ** 2, axis=1) / (2 * widths**2))

    def draw(rng, n):
        labels = rng.choice(len(weights), n, p=weights / weights.sum())
        return rng.normal(centres[labels], widths[labels, None])

    return Target(log_density, draw, np.array(start, float))


def mapped(target, matrix, shift):
    """The law of matrix @ x + shift."""
    inverse = np.linalg.inv(matrix)
    return Target(
        lambda x: target.log_density(inverse @ (x - shift)),
        lambda rng, n: target.draw(rng, n) @ matrix.T + shift,
        matrix @ target.start + shift,
    )


def error_ratios(particles, draw):
    """Errors of the means, the sds and four tail probabilities, each over that of as many independent draws.

    Each error is a root mean square over the coordinates; the truth is 100,000 exact draws.
    """
    particles, rng = np.asarray(particles, float), np.random.default_rng(0)
    truth = draw(rng, 100_000 if particles.shape[1] <= 50 else 20_000)
    mean, sd, cuts = truth.mean(axis=0), truth.std(axis=0), np.quantile(truth, LEVELS, axis=0)

    def squared_errors(cloud):
        below = np.mean(cloud < cuts[:, None], axis=1) - LEVELS[:, None]
        return [np.mean(gap**2) for gap in ((cloud.mean(0) - mean) / sd, cloud.std(0) / sd - 1, below)]

    independent = np.mean([squared_errors(draw(rng, len(particles))) for _ in range(100)], axis=0)
    return np.sqrt(squared_errors(particles) / independent)
