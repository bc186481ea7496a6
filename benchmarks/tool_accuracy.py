"""The level and power of `goodness_of_fit`, and what `thin` and `reweight` gain on MCMC output.

Usage: python benchmarks/tool_accuracy.py {level,power,mcmc} [--trials N]. It needs blackjax and scikit-learn.
"""

import argparse

import jax
import numpy as np
import targets
from korba import nuts
from scipy import signal

import ksd_jax as kj

LEVELS = np.array([0.05, 0.25, 0.75, 0.95])


def rejections(draw, trials, score=np.negative, **options):
    """The share of p-values at or below 0.05."""
    samples = (draw(np.random.default_rng(trial)) for trial in range(trials))
    tests = (kj.goodness_of_fit(score(x), x, key=jax.random.key(k), **options) for k, x in enumerate(samples))
    return np.mean([test.p_value <= 0.05 for test in tests])


def level(trials=1000):
    def autoregressive(rng, dim=2, correlation=0.9):
        noise = rng.normal(size=(500, dim))
        noise[1:] *= np.sqrt(1 - correlation**2)
        return signal.lfilter([1], [1, -correlation], noise, axis=0)

    cases = {
        "independent Gaussian, d = 2": (lambda rng: rng.normal(size=(500, 2)), np.negative),
        "independent Laplace, d = 2": (lambda rng: rng.laplace(size=(500, 2)), lambda x: -np.sign(x)),
        "AR(1) with correlation 0.9, d = 2": (autoregressive, np.negative),
        "AR(1) with correlation 0.9, d = 10": (lambda rng: autoregressive(rng, 10), np.negative),
    }
    print(f"Rejections of the true target at 0.05 with 500 draws; standard error {(0.05 * 0.95 / trials) ** 0.5:.3f}")
    for name, (draw, score) in cases.items():
        print(f"{name:<36}{rejections(draw, trials, score):.3f}", flush=True)


def power(trials=100):
    """Gorham and Mackey (2017): 500 draws of N(0, I), with Uniform(0, 1) added to the first coordinate."""
    dims = 2, 5, 10, 15, 20, 25
    print(f"{'d':<12}" + "".join(f"{dim:6}" for dim in dims))
    for name, kernel in {"IMQ(1.0)": kj.IMQ(1.0), "default": None}.items():
        draws = (lambda rng, d=d: rng.normal(size=(500, d)) + rng.uniform(size=(500, 1)) * np.eye(d)[0] for d in dims)
        print(f"{name:<12}" + "".join(f"{rejections(draw, trials, kernel=kernel):6.2f}" for draw in draws), flush=True)


def mcmc(trials=10):
    cases = {
        "Gaussian, d = 10": targets.gaussian(10),
        "log-gamma, d = 10": targets.skewed(10, 1.0),
        "Student, d = 5": targets.heavy_tailed(5, 6.0),
        "curved, d = 3": targets.curved(3, 0.5),
        "funnel, d = 5": targets.funnel(5, 1.0),
    }
    print("Errors of the means, sds and quantiles on 2,000 NUTS draws, as a ratio to the plain alternative")
    print(f"{'':<20}{'thin to 100 / every 20th':<28}reweight / equal weights")
    for name, (log_density, draw, start) in cases.items():
        truth = draw(np.random.default_rng(0), 1_000_000)
        reference = truth.mean(axis=0), truth.std(axis=0), np.quantile(truth, LEVELS, axis=0)
        run, errors = jax.jit(lambda key, f=log_density, x=start: nuts(f, x, key, 2000)), []
        for trial in range(trials):
            x = np.asarray(run(jax.random.key(trial)))
            picked, weights = kj.thin(log_density, x, 100, progress=False), kj.reweight(log_density, x, progress=False)
            clouds = (x[picked], None), (x[::20], None), (x, np.asarray(weights)), (x, None)
            errors.append([squared_errors(*cloud, *reference) for cloud in clouds])
        thinned, spaced, weighted, equal = np.sqrt(np.mean(errors, axis=0))
        print(f"{name:<20}{(thinned / spaced).round(2)!s:<28}{(weighted / equal).round(2)}", flush=True)


def squared_errors(x, weights, mean, sd, cuts):
    centre = np.average(x, 0, weights)
    spread = np.average((x - centre) ** 2, 0, weights) ** 0.5
    below = np.average(x[:, None] < cuts, 0, weights) - LEVELS[:, None]
    return [np.mean(gap**2) for gap in ((centre - mean) / sd, spread / sd - 1, below)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["level", "power", "mcmc"])
    parser.add_argument("--trials", type=int)
    args = parser.parse_args()
    experiment = {"level": level, "power": power, "mcmc": mcmc}[args.experiment]
    experiment(args.trials) if args.trials else experiment()


if __name__ == "__main__":
    main()
