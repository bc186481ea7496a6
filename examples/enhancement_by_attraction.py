"""Particles that attract one another in a double well fluctuate more than independent ones, in the same law."""

import jax
import jax.numpy as jnp
import numpy as np

import ksd_jax as kj
from ksd_jax import fluctuation, plot, systems

if __name__ == "__main__":
    system = systems.McKeanVlasov(lambda x: jnp.sum(x**4 / 4 - x**2 / 2), -kj.Gaussian(1.0), beta=2.0)
    result = fluctuation.estimate(system, np.linspace(0, 4, 17), key=jax.random.key(0), num_particles=100, num_runs=400)
    print(result)
    excess = result.difference_integrals
    print(f"The time integral is larger by {excess.mean():.2f} +- {result.stderr(excess):.2f}.")
    plot.fluctuation(result).figure.savefig("enhancement_by_attraction.png", dpi=150)
