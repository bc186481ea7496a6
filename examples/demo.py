"""How likely was O-ring damage at the launch of Challenger? A Bayesian logistic regression.

The data are the 23 earlier shuttle flights analysed by Dalal, Fowlkes and Hoadley (1989).
"""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot

import ksd_jax as kj
from ksd_jax import plot

FAHRENHEIT = np.array([66, 70, 69, 68, 67, 72, 73, 70, 57, 63, 70, 78, 67, 53, 67, 75, 70, 81, 76, 79, 75, 76, 58])
DAMAGED = np.array([0, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 1, 0, 1])
LAUNCH_DAY = 31


def log_odds(parameters, fahrenheit):
    return parameters["intercept"] + parameters["slope"] * (fahrenheit - 70)


def log_posterior(parameters):
    likelihood = jnp.sum(jax.nn.log_sigmoid((2 * DAMAGED - 1) * log_odds(parameters, FAHRENHEIT)))
    return likelihood - (parameters["intercept"] / 5) ** 2 / 2 - parameters["slope"] ** 2 / 2


def risk(particles, fahrenheit):
    return jax.nn.sigmoid(jax.vmap(log_odds, (0, None))(particles, fahrenheit))


def main():
    result = kj.sample(log_posterior, {"intercept": 0.0, "slope": 0.0}, key=jax.random.key(0))
    print(result, result.summary(), sep="\n\n")
    print(f"\nProbability of damage at {LAUNCH_DAY} F: {risk(result.particles, LAUNCH_DAY).mean():.3f}")

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
    plot.particles(result, log_posterior, ax=left)
    temperatures = np.linspace(LAUNCH_DAY, 85, 100)
    curves = risk(result.particles, temperatures)
    right.fill_between(temperatures, *np.quantile(curves, [0.05, 0.95], axis=0), alpha=0.25, label="90% interval")
    right.plot(temperatures, curves.mean(axis=0), label="posterior mean")
    right.plot(FAHRENHEIT, DAMAGED, "k.", label="earlier flights")
    right.set(xlabel="temperature (F)", ylabel="probability of damage")
    right.legend()
    figure.savefig("demo.png", dpi=120)
    print("Saved demo.png")
    return result


if __name__ == "__main__":
    main()
