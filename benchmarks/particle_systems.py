"""The speed and memory of `systems.simulate` and `fluctuation.estimate`, in float32.

Usage: python benchmarks/particle_systems.py CASE, one case for each process:

  torus     Stochastic Heun on the circle, against Diffrax with the same Fourier force
  line      A Gaussian interaction at N = 4,000, against the dense pair sum in the same scheme
  plane     The same in two dimensions
  flow      RK4 for a gradient flow on the circle, against Diffrax's Tsit5 at the same accuracy
  estimate  1,000 runs of 1,000 particles on the circle, compilation included
  million   Peak memory of an estimate at N = 1,000,000
  growth    The time of an estimate of KSD Descent at R and at 10 R runs
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import machine, peak_memory_gib, race, seconds

import ksd_jax as kj
from ksd_jax import fluctuation, systems

MODES, COEFFICIENTS, BETA = np.array([1.0, 2.0], np.float32), np.array([1.0, 0.5], np.float32), 2.0
TORUS = systems.McKeanVlasov(interaction=kj.Fourier({1: 1.0, 2: 0.5}), beta=BETA)
TIMES = np.array([0, 0.25, 0.5, 1, 2, 5])
KEY = jax.random.key(0)


def exact(times):
    rates, stiffening = MODES[:, None] ** 2 / BETA, 1 + BETA * COEFFICIENTS[:, None] / 2
    return COEFFICIENTS @ (1 / stiffening + (1 - 1 / stiffening) * np.exp(-2 * rates * stiffening * times))


def fourier_force(t, x, args):
    force = 0.0
    for k, c in zip(MODES, COEFFICIENTS, strict=True):
        cos, sin = jnp.cos(k * x), jnp.sin(k * x)
        force += c * k * (sin * cos.mean() - cos * sin.mean())
    return force


def report(times, unit):
    for name, time in times.items():
        print(
            f"  {name:<28}{1e3 * time:9.1f} ms{1e9 * time / unit:9.1f} ns/particle/step{time / times['ksd_jax']:7.1f}x"
        )


def torus(runs=200, count=1000, step=0.05, end=2.0):
    import diffrax
    import lineax

    def theirs(x, key):
        noise = lambda t, x, args: lineax.DiagonalLinearOperator(jnp.full(count, (2 / BETA) ** 0.5))
        path = diffrax.UnsafeBrownianPath((count,), key)  # its fastest source of noise
        terms = diffrax.MultiTerm(diffrax.ODETerm(fourier_force), diffrax.ControlTerm(noise, path))
        return diffrax.diffeqsolve(terms, diffrax.Heun(), 0, end, step, x, adjoint=diffrax.ForwardMode()).ys

    ours = lambda x, key: systems.simulate(TORUS, x, end, key=key, step_size=step)
    starts, keys = 2 * np.pi * jax.random.uniform(KEY, (runs, count)), jax.random.split(jax.random.key(1), runs)
    solvers = {"ksd_jax": jax.jit(jax.vmap(ours)), "Diffrax": jax.jit(jax.vmap(theirs))}
    for name, solve in solvers.items():
        moments = np.exp(1j * MODES * np.asarray(solve(starts, keys))[:, 0, :, None]).mean(axis=1)
        values = count * np.abs(moments) ** 2 @ COEFFICIENTS
        assert abs(values.mean() - exact(end)[0]) < 3.5 * values.std() / runs**0.5, name
    contenders = {name: lambda solve=solve: solve(starts, keys) for name, solve in solvers.items()}
    report(race(contenders, rounds=3), runs * count * end / step)


def gaussian(dim, count=4000, step=0.05, steps=20):
    system = systems.GradientFlow(lambda x: jnp.sum(x**2) / 2, kj.Gaussian(1.0))
    start, end = jax.random.normal(KEY, (count, dim)), step * steps

    def matrix(x):
        squares = jnp.sum(x**2, axis=1, keepdims=True)
        kernel = jnp.exp(x @ x.T - squares / 2 - squares.T / 2)
        sums = kernel @ jnp.column_stack([x, jnp.ones(count)]) / count
        return x * sums[:, -1:] - sums[:, :-1] - x

    def heun(velocity):
        advance = lambda _, x: x + step / 2 * ((slope := velocity(x)) + velocity(x + step * slope))
        run = jax.jit(lambda x: jax.lax.fori_loop(0, steps, advance, x))
        return lambda: run(start)

    dynamics, weights = system.bind(dim, np.float32), jnp.full(count, 1 / count)
    contenders = {
        "ksd_jax": lambda: systems.simulate(system, start, end, step_size=step, method="heun"),
        "dense, one N x N matrix": heun(matrix),
        "dense, in tiles": heun(lambda x: dynamics.velocity(x, x, weights)),
    }
    for name, call in contenders.items():
        np.testing.assert_allclose(call().reshape(count, dim), contenders["ksd_jax"]()[0], atol=1e-5, err_msg=name)
    report(race(contenders, rounds=2), count * steps)


def flow(count=100_000, end=2.0):
    import diffrax

    start, system = jax.random.normal(KEY, (count,)) / 2 + np.pi, systems.GradientFlow(None, TORUS.interaction)
    solve = lambda x, step: diffrax.diffeqsolve(diffrax.ODETerm(fourier_force), diffrax.Tsit5(), 0, end, step, x).ys
    theirs, truth = jax.jit(solve), systems.simulate(system, start, end, step_size=0.01)
    contenders = {
        "ksd_jax": lambda: systems.simulate(system, start, end, step_size=0.1),
        "Diffrax": lambda: theirs(start, 0.25),
    }
    for name, call in contenders.items():
        print(f"  {name}: error {np.abs(np.sin(call() - truth)).max():.1e}")
    report(race(contenders, rounds=3), count * end / 0.1)


def estimate(count=1000, runs=1000, times=TIMES):
    time, result = seconds(
        lambda: fluctuation.estimate(TORUS, times, key=KEY, num_particles=count, num_runs=runs, progress=False)
    )
    scores = (result.interacting - exact(times)) / result.interacting_stderr
    print(f"  {time:.1f} s, peak {peak_memory_gib():.2f} GiB; errors in standard errors: {scores.round(1)}")


def growth():
    for dim in (1, 3):
        system = systems.KSDFlow(lambda x: -jnp.sum(x**2) / 2, kj.Gaussian(1.0))
        options = {"key": KEY, "num_particles": 64, "initial": systems.Normal(np.ones(dim), 0.5), "batch_size": 32}
        call = lambda runs, system=system, options=options: fluctuation.estimate(system, 0.5, num_runs=runs, **options)
        call(64)
        few, many = (seconds(lambda runs=runs, call=call: call(runs))[0] for runs in (64, 640))
        print(f"  d = {dim}: 64 runs {few:.2f} s, 640 runs {many:.2f} s")


CASES = {
    "torus": torus,
    "line": lambda: gaussian(1),
    "plane": lambda: gaussian(2),
    "flow": flow,
    "estimate": estimate,
    "million": lambda: estimate(1_000_000, 4, TIMES[:3]),
    "growth": growth,
}

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in CASES:
        sys.exit(__doc__)
    print(f"{sys.argv[1]}: {machine()}")
    CASES[sys.argv[1]]()
