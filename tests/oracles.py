"""Slow, obvious versions of what the library computes fast, and targets that several test files share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def standard_normal(x):
    return -jnp.sum(x**2) / 2


def lopsided(x):
    """A target whose Hessian is neither constant nor diagonal."""
    return -jnp.sum(x**2) / 2 - jnp.sum(jnp.exp(x / 2)) + jnp.sin(jnp.sum(x))


def cloud(size, dim, seed=0):
    return np.random.default_rng(seed).normal(size=(size, dim))


def stein_pair(log_density, kernel, x, y):
    """The Stein kernel from its definition."""
    score_x, score_y = jax.grad(log_density)(x), jax.grad(log_density)(y)
    mixed = jnp.trace(jax.jacfwd(jax.grad(kernel, 0), 1)(x, y))
    return (
        score_x @ score_y * kernel(x, y)
        + score_x @ jax.grad(kernel, 1)(x, y)
        + score_y @ jax.grad(kernel, 0)(x, y)
        + mixed
    )


def stein_matrix(log_density, kernel, points):
    return jax.vmap(lambda x: jax.vmap(lambda y: stein_pair(log_density, kernel, x, y))(points))(points)


def gaussian(scale):
    return lambda x, y: jnp.exp(-jnp.sum((x - y) ** 2) / (2 * scale**2))


def imq(scale, power=0.5):
    return lambda x, y: (1 + jnp.sum((x - y) ** 2) / scale**2) ** -power


def matern(scale):
    """Matern 5/2, by its Taylor series where the two points coincide."""

    def kernel(x, y):
        square = 5 * jnp.sum((x - y) ** 2) / scale**2
        t = jnp.sqrt(jnp.where(square > 0, square, 1))
        return jnp.where(square > 0, (1 + t + t**2 / 3) * jnp.exp(-t), 1 - square / 6 + square**2 / 24)

    return kernel


def approx(expected, **tolerances):
    """`pytest.approx` of a scalar that may be a JAX array."""
    return pytest.approx(float(expected), **tolerances)
