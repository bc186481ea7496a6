"""Test, thin, reweight and polish the output of NumPyro's NUTS. Needs the extra `ksd-jax[numpyro]`."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import ksd_jax as kj
from ksd_jax import interop

COUNTS = np.array([3, 0, 7, 2, 12])
SHAPE, RATE = 2.0 + COUNTS, 1.5  # of the posterior, which is Gamma


def model(counts, prior_rate=0.5):
    rates = numpyro.sample("rates", dist.Gamma(2.0, prior_rate).expand(counts.shape))
    numpyro.sample("counts", dist.Poisson(rates), obs=counts)


def main():
    nuts_key, key = jax.random.split(jax.random.key(0))
    mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=300, num_samples=2000, progress_bar=False)
    mcmc.run(nuts_key, COUNTS)

    # The Stein tools work in unconstrained coordinates, where the density vanishes at the edges.
    target = interop.from_numpyro(model, COUNTS, key=key)
    draws = target.unconstrain(mcmc.get_samples())
    other = interop.from_numpyro(model, COUNTS, key=key, prior_rate=0.7)
    p_values = [kj.goodness_of_fit(each.log_density, draws, key=key).p_value for each in (target, other)]
    print("p = {} under the model, and {} under another prior".format(*p_values))

    indices = kj.thin(target.log_density, draws, 100)
    thinned = jax.tree.map(lambda array: array[indices], draws)
    clouds = {
        "every 20th draw": (jax.tree.map(lambda array: array[::20], draws), None),
        "100 thinned": (thinned, None),
        "100 thinned and polished": (kj.descend(target.log_density, thinned, max_steps=100).particles, None),
        "all 2,000 draws": (draws, None),
        "all 2,000 reweighted": (draws, kj.reweight(target.log_density, draws)),
    }
    errors = {}
    for name, (cloud, weights) in clouds.items():
        means = np.average(target.constrain(cloud)["rates"], axis=0, weights=weights)
        errors[name] = np.sqrt(np.mean((means - SHAPE / RATE) ** 2 / (SHAPE / RATE**2)))
        print(f"{name:<26} error of the means: {errors[name]:.1e} posterior sds")
    return p_values, errors


if __name__ == "__main__":
    main()
