"""The slope of log KSD against log N after `descend`, in the setting of Xu, Korba and Slepcev (2022).

The target is N(0, I / d), the start is drawn from it, and the kernel is Gaussian(1). The same particles are
also scored with Gaussian(0.5), which they were not fitted to. Independent draws have slope -0.5.
"""

import jax
import numpy as np

import ksd_jax as kj

PUBLISHED = {2: -1.46, 3: -1.44, 4: -1.39, 8: -1.16}
SIZES, REPEATS = [16, 32, 64, 128, 256], 3


def log_discrepancies(size, dim, seed):
    log_density = lambda x: -dim * x @ x / 2
    start = np.random.default_rng(seed).normal(0, dim**-0.5, (size, dim))
    result = kj.descend(log_density, start, kernel=kj.Gaussian(1.0), progress=False)
    return np.log([result.ksd, kj.ksd(log_density, result.particles, kernel=kj.Gaussian(0.5))])


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print("| d | Published | Measured | With a held-out bandwidth |\n|---|---|---|---|")
    for dim, published in PUBLISHED.items():
        logs = np.mean([[log_discrepancies(size, dim, seed) for size in SIZES] for seed in range(REPEATS)], axis=0)
        print(
            "| {} | {} | {:.2f} | {:.2f} |".format(dim, published, *np.polyfit(np.log(SIZES), logs, 1)[0]), flush=True
        )
