"""Learn a map that carries a Gaussian to a curved target, by lowering the KSD of its outputs.

Nothing needs the map's inverse or its Jacobian determinant, so any network would do. This one is a
quadratic, which can represent the target exactly.
"""

import jax
import jax.numpy as jnp
import optax

import ksd_jax as kj


def log_density(x):
    """x0 ~ N(0, 1) and x1 ~ N(x0^2 / 2, 1 / 4): the means are (0, 1 / 2) and the variances (1, 3 / 4)."""
    return -(x[0] ** 2) / 2 - 2 * (x[1] - x[0] ** 2 / 2) ** 2


def transport(parameters, noise):
    return parameters["shift"] + noise @ parameters["linear"] + noise**2 @ parameters["quadratic"]


def loss(parameters, key):
    outputs = transport(parameters, jax.random.normal(key, (256, 2)))
    return kj.ksd_squared(log_density, outputs, kernel=kj.IMQ(0.5), statistic="u")  # unbiased at any batch size


def main(steps=2000):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, steps), b2=0.9999)

    def step(carry, key):
        parameters, state = carry
        updates, state = optimizer.update(jax.grad(loss)(parameters, key), state)
        return (optax.apply_updates(parameters, updates), state), None

    start = {"shift": jnp.zeros(2), "linear": jnp.eye(2), "quadratic": jnp.zeros((2, 2))}
    (parameters, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), jax.random.split(jax.random.key(0), steps))
    draws = transport(parameters, jax.random.normal(jax.random.key(1), (100_000, 2)))
    print("means    ", draws.mean(axis=0), "should be [0, 0.5]")
    print("variances", draws.var(axis=0), "should be [1, 0.75]")
    return draws


if __name__ == "__main__":
    main()
