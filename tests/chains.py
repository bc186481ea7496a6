"""Draws for the tests of the Stein tools, made without the library."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import signal

FIXTURE = np.random.default_rng(0).normal(size=(40, 2))  # on which other packages were run


def normal(x):
    return -jnp.sum(x**2) / 2


def imq_stein_matrix(x, s, length_scale=1.0):
    """The dense Stein matrix of IMQ, from the closed form."""
    h, gaps = length_scale**-2, x[:, None] - x
    u, b = h * np.sum(gaps**2, axis=-1), np.sum(gaps * (s[:, None] - s), axis=-1)
    return s @ s.T * (1 + u) ** -0.5 + h * (b + x.shape[1]) * (1 + u) ** -1.5 - 3 * h * u * (1 + u) ** -2.5


def autoregressive(rng, shape, correlation):
    """A stationary AR(1) chain along the last axis but one, whose marginal is N(0, I)."""
    noise = rng.normal(size=shape)
    noise[..., 1:, :] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=-2)


def metropolis(log_density, start, step, length, chains):
    """Random-walk chains of shape (chains, length, d), burn-in included."""

    def move(state, noise):
        (x, value), (jump, threshold) = state, noise
        trial = log_density(x + step * jump)
        state = jax.tree.map(lambda a, b: jnp.where(trial - value > threshold, a, b), (x + step * jump, trial), state)
        return state, state[0]

    rng = np.random.default_rng(0)
    noise = rng.normal(size=(chains, length, len(start))), -rng.exponential(size=(chains, length))
    return np.asarray(jax.jit(jax.vmap(lambda noise: jax.lax.scan(move, (start, log_density(start)), noise)[1]))(noise))


def mixture(rng, size, means, scales, weights):
    """Independent draws of a Gaussian mixture, their scores, and a function that gives a point's component."""
    means, scales, dim = np.asarray(means, float), np.asarray(scales, float), len(means[0])
    component = rng.choice(len(weights), size, p=weights)
    x = means[component] + scales[component, None] * rng.normal(size=(size, dim))
    logits = lambda x: np.log(weights) - dim * np.log(scales) - np.sum((x[:, None] - means) ** 2, -1) / 2 / scales**2
    shares = np.exp(logits(x) - logits(x).max(axis=1, keepdims=True))
    scores = np.einsum("nk,nkd->nd", shares / shares.sum(1, keepdims=True), (means - x[:, None]) / scales[:, None] ** 2)
    return x, scores, lambda x: np.argmax(logits(np.asarray(x)), axis=1)
