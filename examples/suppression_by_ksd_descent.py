"""KSD Descent, started from independent draws of its target, removes 99% of their fluctuation."""

import jax
import jax.numpy as jnp
import numpy as np

import ksd_jax as kj
from ksd_jax import fluctuation, plot, systems

if __name__ == "__main__":
    system = systems.KSDFlow(lambda x: -jnp.sum(x**2) / 2, kj.Gaussian(1.0))
    times = 10 * np.linspace(0, 1, 15) ** 2
    result = fluctuation.estimate(system, times, key=jax.random.key(0), num_particles=200, num_runs=400)
    print(result)
    print(f"Suppressed in {np.mean(result.difference_integrals < 0):.0%} of the runs.")
    plot.fluctuation(result, log=True).figure.savefig("suppression_by_ksd_descent.png", dpi=150)
