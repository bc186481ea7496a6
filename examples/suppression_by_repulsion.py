"""Brownian particles that repel one another on a circle fluctuate less than independent ones."""

import jax
import numpy as np

import ksd_jax as kj
from ksd_jax import fluctuation, plot, systems

if __name__ == "__main__":
    system = systems.McKeanVlasov(interaction=kj.Fourier({1: 1.0, 2: 0.5}), beta=2.0)
    result = fluctuation.estimate(
        system, np.linspace(0, 3, 13), key=jax.random.key(0), num_particles=200, num_runs=1000
    )
    print(result)
    print(f"The theory's limit is sum_k c_k / (1 + beta c_k / 2) = {1 / 2 + 0.5 / 1.5:.4f}.")
    plot.fluctuation(result).figure.savefig("suppression_by_repulsion.png", dpi=150)
