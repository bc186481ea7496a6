"""Fit an unnormalised model to data by minimum KSD. The normalising constant never appears.

Reference: Barp, Briol, Duncan, Girolami and Mackey (2019), Minimum Stein discrepancy estimators.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import ksd_jax as kj

TRUTH = np.array([0.5, 0.8, -0.6])


def log_density(parameters, x):
    """Two coupled quartic wells."""
    quartic, coupling, tilt = parameters
    return -quartic * (x[0] ** 4 + x[1] ** 4) + coupling * x[0] * x[1] + tilt * x[0]


def simulate(size, seed):
    """Draws of the true model, from a fine grid."""
    axis = np.linspace(-3, 3, 601)
    grid = np.stack(np.meshgrid(axis, axis)).reshape(2, -1)
    mass = np.exp(log_density(TRUTH, grid))
    return grid.T[np.random.default_rng(seed).choice(len(mass), size, p=mass / mass.sum())]


@jax.jit
@jax.value_and_grad
def loss(parameters, data):
    return kj.ksd_squared(lambda x: log_density(parameters, x), data, kernel=kj.IMQ(0.5), statistic="u")


def fit(data):
    data = jnp.asarray(data)
    return optimize.minimize(lambda p: jax.device_get(loss(p, data)), np.zeros(3), jac=True, method="BFGS").x


def main():
    estimate = fit(simulate(2000, seed=0))
    print("estimate", estimate.round(2), "truth", TRUTH)
    held_out = simulate(1000, seed=1)
    for name, parameters in {"fitted": estimate, "uncoupled": estimate * np.array([1, 0, 1])}.items():
        test = kj.goodness_of_fit(lambda x, p=parameters: log_density(p, x), held_out, key=jax.random.key(0))
        print(f"{name} model on held-out data: p = {test.p_value}")


if __name__ == "__main__":
    main()
