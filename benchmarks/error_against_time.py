"""Error against compiled wall time for `sample` and NUTS, on a regression with known moments.

Usage: python benchmarks/error_against_time.py [FIGURE]
With the prior 1 / sigma, the coefficients have a Student t posterior. NUTS is shown plain and with linear control
variates, which subtract from each average its regression on the score.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from races.sampling import nuts
from timing import machine, seconds

import ksd_jax as kj

ROWS, COLUMNS, REPEATS = 200, 6, 6
rng = np.random.default_rng(0)
DESIGN = rng.normal(size=(ROWS, COLUMNS)) + rng.normal(size=(ROWS, 1))
RESPONSE = DESIGN @ rng.normal(size=COLUMNS) + rng.normal(size=ROWS)
MEANS, (RESIDUAL,), *_ = np.linalg.lstsq(DESIGN, RESPONSE)
SDS = np.sqrt(np.diag(np.linalg.inv(DESIGN.T @ DESIGN)) * RESIDUAL / (ROWS - COLUMNS - 2))


def log_density(x):
    return jnp.sum(jax.scipy.stats.norm.logpdf(RESPONSE, DESIGN @ x[:-1], jnp.exp(x[-1])))


def moments(points, scores=None):
    """Means and sds of the coefficients."""
    points = np.asarray(points)[:, :-1]
    centre = points.mean(axis=0)
    controls = np.column_stack([np.ones(len(points)), *([] if scores is None else [scores])])
    first, second = (np.linalg.lstsq(controls, (points - centre) ** power)[0][0] for power in (1, 2))
    return centre + first, np.sqrt(second - first**2)


def measure(estimator):
    """The median time, and the root-mean-square errors of the means and the sds."""
    estimator(jax.random.key(REPEATS))
    times, estimates = zip(*(seconds(lambda k=k: estimator(jax.random.key(k))) for k in range(REPEATS)), strict=True)
    return np.median(times), *np.sqrt(np.mean(((np.array(estimates) - [MEANS, SDS]) / SDS) ** 2, axis=(0, 2)))


def main(path="error_against_time.png"):
    jax.config.update("jax_enable_x64", True)
    chains = {draws: nuts(log_density, COLUMNS + 1, draws) for draws in (1000, 10_000, 100_000)}
    sample = lambda key, size: kj.sample(log_density, np.zeros(COLUMNS + 1), key=key, num_particles=size).particles
    methods = {
        "sample": (lambda key, size: moments(sample(key, size)), (64, 256, 1024)),
        "NUTS": (lambda key, size: moments(chains[size](key)[0]), chains),
        "NUTS with control variates": (lambda key, size: moments(*chains[size](key)), chains),
    }
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    # Each method has its labels on a different side of its points, since the two NUTS curves share their times.
    for (label, (method, sizes)), offset in zip(methods.items(), ((5, 5), (5, 5), (-5, -11)), strict=True):
        times, *errors = np.transpose([measure(lambda key, n=n, f=method: f(key, n)) for n in sizes])
        print(label, list(sizes), "seconds", times.round(3), "errors", np.round(errors, 5).tolist(), flush=True)
        for ax, error in zip(axes, errors, strict=True):
            ax.loglog(times, error, "o-", label=label)
            for size, *position in zip(sizes, times, error, strict=True):
                side = "left" if offset[0] > 0 else "right"
                ax.annotate(f"{size:,}", position, xytext=offset, textcoords="offset points", fontsize=7, ha=side)
    for ax, title in zip(axes, ("Means", "Standard deviations"), strict=True):
        ax.set(title=title, xlabel="seconds, compiled")
        ax.margins(0.12)
        ax.xaxis.set_minor_formatter(NullFormatter())
    axes[0].set_ylabel("error, in posterior sds")
    axes[1].legend(title=machine(), title_fontsize=7, fontsize=8)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
