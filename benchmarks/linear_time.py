"""How the cost grows with N in two and three dimensions, where large sums run on a grid.

The tiled sum is timed at 20,000 points and scaled by N^2. Its fastest call counts, since a slow one would flatter the
grid. The gradient is checked on 500 rows, against a direct sum in float64 at the same length scale.
"""

import jax
import jax.numpy as jnp
import numpy as np
from races.core import cloud, log_density
from timing import in_new_process, machine, peak_memory_gib, seconds

import ksd_jax as kj
from ksd_jax import fluctuation, systems
from ksd_jax.pairwise import grid

TILED_SIZE, CHECKED_ROWS = 20_000, 500
# The dimension, the degrees of freedom of the tails, and a length scale in place of the default.
CASES = (2, None, None), (3, None, None), (3, 3, None), (2, None, 0.01), (3, None, 0.5), (3, None, 0.05)


def value_and_gradient(x, kernel=None, repeats=1):
    compiled = jax.jit(jax.value_and_grad(lambda x: kj.ksd_squared(log_density, x, kernel=kernel)))
    first, answer = seconds(lambda: compiled(x))
    return first, min(seconds(lambda: compiled(x))[0] for _ in range(repeats)), answer


def exact_rows(x, scale, rows):
    def stein(a, y):
        u = jnp.sum((a - y) ** 2, axis=1) / scale**2
        root = (1 + u) ** -0.5
        return jnp.sum(root * (y @ a) + root**3 * (len(a) / scale**2 - u) - 3 * u * root**5 / scale**2)

    with jax.enable_x64(True):
        y = jnp.asarray(np.float64(x))
        return np.asarray(jax.lax.map(lambda a: jax.grad(stein)(a, y), y[rows])) * 2 / len(x) ** 2


def by_tiles(x, scale):
    grid.plan = lambda *_: None
    return value_and_gradient(x, scale and kj.IMQ(scale), repeats=15)[1]


def ksd(size, dim, tails, scale):
    rng, kernel = np.random.default_rng(0), scale and kj.IMQ(scale)
    x = cloud(size, dim) if tails is None else np.float32(0.3 + rng.standard_t(tails, (size, dim)))
    tiled = in_new_process(by_tiles, x[:TILED_SIZE], scale) * (size / TILED_SIZE) ** 2
    first, compiled, (_, gradient) = value_and_gradient(x, kernel)
    memory, rows = peak_memory_gib(), rng.choice(size, CHECKED_ROWS)
    law = "Normal" if tails is None else f"Student, {tails} degrees of freedom"
    if kernel is None:  # The exact rows hold the length scale fixed.
        scale = float(kj.bandwidth(x))
        gradient = jax.jit(jax.grad(lambda x: kj.ksd_squared(log_density, x, kernel=kj.IMQ(scale))))(x)
    else:
        law += f", `IMQ({scale})`"
    exact = exact_rows(x, scale, rows)
    error = np.abs(gradient[rows] - exact).max() / np.abs(exact).max()
    times = f"{first:.1f} s | {compiled:.2f} s | {tiled / compiled:.0f}x"
    return f"| {law} | {dim} | {times} | {memory:.2f} GiB | {error:.0e} |"


def estimate(size):
    system = systems.KSDFlow(log_density, kj.Gaussian(1.0))
    options = {
        "key": jax.random.key(0),
        "num_particles": size,
        "num_runs": 3,
        "method": "euler",
        "step_size": 0.05,
        "progress": False,
    }
    run = lambda: fluctuation.estimate(system, [0.05], initial=systems.Normal(np.zeros(3), 1.0), **options)
    return f"One step of estimate of KSD Descent, d = 3, N = {size:,}: {seconds(run)[0]:.1f} s"


if __name__ == "__main__":
    print(
        machine(),
        "\n\n| Cloud | d | First call | Compiled | Speed-up over tiles | Peak memory | Error of the gradient |",
    )
    for case in CASES:
        print(in_new_process(ksd, 1_000_000, *case), flush=True)
    for size in (20_000, 80_000):
        print(in_new_process(estimate, size), flush=True)
