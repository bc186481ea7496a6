"""`sample` against BlackJAX NUTS (under jit, dense mass, 1,000 + 10,000 draws) on posteriordb, in float64.

Usage: python benchmarks/sample_vs_nuts.py PATH_TO_POSTERIORDB [--only SUBSTRING ...]
Errors are those of the means, in reference sds, and of the sds, relative.
"""

import argparse
import statistics

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import posteriordb
from timing import machine, seconds

import ksd_jax as kj


def nuts(log_density, dim, num_draws=10_000, num_warmup=1000):
    """A compiled function from a key to the draws and their scores."""

    def run(key):
        warm_key, draw_key = jax.random.split(key)
        adaptation = blackjax.window_adaptation(
            blackjax.nuts,
            log_density,
            is_mass_matrix_diagonal=False,
            adaptation_info_fn=blackjax.adaptation.base.get_filter_adapt_info_fn(),
        )
        (state, parameters), _ = adaptation.run(warm_key, jnp.zeros(dim), num_warmup)
        kernel = blackjax.nuts(log_density, **parameters)

        def step(state, key):
            state = kernel.step(key, state)[0]
            return state, (state.position, state.logdensity_grad)

        return jax.lax.scan(step, state, jax.random.split(draw_key, num_draws))[1]

    return jax.jit(run)


def compare(name, clone):
    dim, model, reference = posteriordb.load(name, clone)
    log_density = lambda free: model(free)[0]
    chain = nuts(log_density, dim)
    samplers = {
        "sample": lambda key: kj.sample(log_density, np.zeros(dim), key=key, progress=False).particles,
        "NUTS": lambda key: chain(key)[0],
    }
    jax.clear_caches()
    times, line = {}, f"{name.partition('-')[2][:17]:<17}"
    for label, sampler in samplers.items():
        runs = [seconds(lambda: sampler(jax.random.key(seed))) for seed in range(4)]  # noqa: B023
        times[label] = runs[0][0], statistics.median(time for time, _ in runs[1:])
        points = np.asarray(jax.vmap(model)(runs[0][1])[1])
        gaps = (points.mean(0) - reference.mean(0), points.std(0) - reference.std(0)) / reference.std(0)
        errors = np.sqrt(np.mean(gaps**2, axis=1))
        line += "  {}: first {:5.2f} s, compiled {:5.2f} s, errors {:.3f} {:.3f}".format(label, *times[label], *errors)
    print(line, flush=True)
    return np.divide(times["NUTS"], times["sample"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone")
    parser.add_argument("--only", nargs="+", default=[""])
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(machine())
    ratios = [compare(name, args.clone) for name in posteriordb.MODELS if any(part in name for part in args.only)]
    first, compiled = map(statistics.geometric_mean, np.transpose(ratios))
    print(f"NUTS time / sample time, geometric mean: first call {first:.2f}x, compiled {compiled:.2f}x")


if __name__ == "__main__":
    main()
