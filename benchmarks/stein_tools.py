"""Each Stein tool beside its fastest peer, at equal settings. A peer that is not installed is listed as absent.

Usage: python benchmarks/stein_tools.py [JOB ...]. The peers are blackjax, kernax, goodpoints with
qpsolvers[proxqp], ksddescent and hyppo. Run `thin-memory` alone, because it reads the process's peak.
"""

import argparse
import contextlib
import importlib.util
import io
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import machine, peak_memory_gib, race, seconds

import ksd_jax as kj


def log_density(x):
    return -jnp.sum(x**2) / 2


def draws(size, dim, dtype=np.float32, shift=0.3):
    return np.random.default_rng(0).normal(shift, 1.0, (size, dim)).astype(dtype)


def report(label, ours, peers, rounds=3):
    """Print our first call, our later calls, and how many times slower each peer's later calls are."""
    first = seconds(ours)[0]
    times = race({"ours": ours, **peers}, rounds=rounds, window=0.05)
    ratios = {name: times[name] / times["ours"] for name in peers}
    versus = "".join(f"  {ratio:6.1f}x {name}" for name, ratio in ratios.items())
    print(f"{label:<44} first {first:5.2f} s, then {1e3 * times['ours']:8.1f} ms{versus}", flush=True)
    return ratios


def svgd():
    import blackjax

    def cell(size, dim, steps=100):
        x, kernel, optimizer = jnp.asarray(draws(size, dim)), kj.Gaussian(dim**0.5), optax.sgd(0.1)
        peer = blackjax.svgd(jax.grad(log_density), optimizer, update_kernel_parameters=lambda state: state)
        start, step = peer.init(x, {"length_scale": 2.0 * dim}), jax.jit(peer.step)
        ours = lambda steps: kj.svgd(
            log_density, x, kernel=kernel, optimizer=optimizer, max_steps=steps, progress=False
        )
        first = seconds(lambda: ours(steps))[0]
        np.testing.assert_allclose(ours(1).particles, step(start).particles, atol=1e-5)
        times = race({"ours": lambda: ours(steps), "peer": lambda: step(start)}, rounds=2, window=0.05)
        ratio = steps * times["peer"] / times["ours"]  # our whole call against the peer's bare steps
        label = f"svgd N={size} d={dim}, {steps} steps"
        print(
            f"{label:<44} first {first:5.2f} s, then {1e3 * times['ours']:8.1f} ms  {ratio:6.1f}x BlackJAX", flush=True
        )
        return {"BlackJAX": ratio}

    return [cell(size, dim) for size in (1000, 2000) for dim in (2, 10, 50)]


def thin():
    from kernax import SteinThinning

    def cell(dim, size):
        x = jnp.asarray(draws(100_000, dim))
        scores, kernel = -x, kj.IMQ(dim**0.5)
        ours = lambda: kj.thin(log_density, x, size, kernel=kernel, progress=False)
        peer = lambda: SteinThinning(x, scores, dim**0.5)(size)
        ratios = report(f"thin N=100000 d={dim} to {size}", ours, {"kernax": peer}, rounds=2)
        np.testing.assert_allclose(*(kj.ksd(log_density, x[f()], kernel=kernel) for f in (ours, peer)), rtol=0.1)
        return ratios

    cells = [cell(2, 100), cell(10, 100), cell(10, 500), cell(50, 100)]
    x = draws(100_000, 10)
    report("thin N=100000 d=10 to 100, default kernel", lambda: kj.thin(log_density, x, 100, progress=False), {})
    return cells


def thin_memory():
    x = draws(1_000_000, 10)
    time, _ = seconds(lambda: kj.thin(log_density, x, 100, progress=False))
    print(f"thin N=1000000 d=10 to 100, default kernel: {time:.1f} s, peak {peak_memory_gib():.2f} GiB")
    return []


def reweight():
    from goodpoints.jax.kernel.precond_stein import PrecondSteinKernel
    from goodpoints.jax.kernel.scalar import imq
    from goodpoints.jax.reopt import reopt_simplex

    def cell(size, dim):
        x, kernel, weights = draws(size, dim, np.float64), kj.IMQ(dim**0.5), {}
        stein = PrecondSteinKernel(imq, np.eye(dim), float(dim))
        ours = lambda: weights.update(ours=kj.reweight(log_density, x, kernel=kernel, progress=False))
        peer = lambda: weights.update(peer=reopt_simplex(stein, stein.prepare_input(x, -x)))
        ratios = report(f"reweight N={size} d={dim}", ours, {"goodpoints": peer}, rounds=1)
        reached = {name: float(kj.ksd(log_density, x, kernel=kernel, weights=w)) for name, w in weights.items()}
        print(f"    KSD {reached['ours']:.7f} against {reached['peer']:.7f}")
        assert reached["ours"] <= reached["peer"] * (1 + 1e-6)
        return ratios

    with jax.enable_x64(True):
        return [cell(size, dim) for size in (500, 1500) for dim in (2, 10)]


def reweight_large():
    for size, kernel in ((50_000, None), (8_000, kj.IMQ(3.0))):
        x = draws(size, 10)
        time, _ = seconds(lambda x=x, kernel=kernel: kj.reweight(log_density, x, kernel=kernel, progress=False))
        name = "default" if kernel is None else "given"
        print(f"reweight N={size} d=10, {name} kernel: {time:.1f} s, peak so far {peak_memory_gib():.2f} GiB")
    return []


def goodness_of_fit():
    """No package on PyPI has this test. hyppo has the linear-time FSSD test, for independent draws only."""
    from hyppo import kgof
    from kernax.kernels import SteinIMQ

    @jax.jit
    def dense(x, key, length_scales):
        """The aggregated wild bootstrap as published, on kernax's Stein kernel."""
        signs = jax.random.rademacher(key, (len(x), 999), x.dtype)

        def statistics(scale):
            matrix = jax.vmap(lambda a: jax.vmap(lambda b: SteinIMQ(a, -a, b, -b, scale))(x))(x)
            matrix *= 1 - jnp.eye(len(x))
            return jnp.append(jnp.sum(signs * (matrix @ signs), axis=0), matrix.sum()) / jnp.linalg.norm(matrix)

        largest = jax.lax.map(statistics, length_scales).max(axis=0)
        return jnp.mean(largest >= largest[-1])

    def fssd(x):
        locations = kgof.fit_gaussian_draw(x, 5, seed=0)
        kernel = kgof.KGauss(kgof.meddistance(x, subsample=1000) ** 2)
        return kgof.FSSD(kgof.IsotropicNormal(np.zeros(x.shape[1]), 1.0), kernel, locations).test(x)["pvalue"]

    def cell(size, dim):
        x, key, scales = draws(size, dim), jax.random.key(0), np.array([0.1, 1 / 3, 1], np.float32) * (2 * dim) ** 0.5
        ours = lambda: kj.goodness_of_fit(log_density, x, key=key).p_value
        peers = {"dense JAX on kernax": lambda: dense(x, key, scales), "hyppo's FSSD": lambda: fssd(x)}
        ratios = report(f"goodness_of_fit N={size} d={dim}", ours, peers)
        assert max(ours(), *(peer() for peer in peers.values())) < 0.05
        return ratios

    return [cell(size, dim) for size in (500, 2000) for dim in (2, 10)]


def mmd():
    import torch
    from ksddescent.contenders import gaussian_kernel, mmd_lbfgs

    def peer_mmd(x, y):
        mean = lambda a, b: gaussian_kernel(torch.tensor(a), torch.tensor(b), 4.0).mean()
        return float(mean(x, x) - 2 * mean(x, y) + mean(y, y)) ** 0.5

    def peer_descent(x, y):
        with contextlib.redirect_stdout(io.StringIO()):
            return mmd_lbfgs(torch.tensor(x), torch.tensor(y), bw=4.0, max_iter=50).numpy()

    kernel, x, y = kj.Gaussian(2.0), draws(2000, 10), draws(2000, 10, shift=0.0)[::-1].copy()
    value = report("mmd N=2000 d=10", lambda: kj.mmd(x, y, kernel=kernel), {"ksddescent": lambda: peer_mmd(x, y)})
    np.testing.assert_allclose(kj.mmd(x, y, kernel=kernel), peer_mmd(x, y), rtol=1e-3)
    x, y = x[:500], y[:500]
    ours = lambda: kj.descend_mmd(y, x, kernel=kernel, max_steps=50, progress=False).particles
    descent = report("descend_mmd N=500 d=10, 50 steps", ours, {"ksddescent": lambda: peer_descent(x, y)})
    print(f"    MMD {peer_mmd(np.asarray(ours()), y):.5f} against {peer_mmd(peer_descent(x, y), y):.5f}")
    return [value, descent]


def stein_points():
    """No package on PyPI has Stein points. The nearest job is thinning a large exact sample."""
    from kernax import SteinThinning

    pool, key, kernel = jnp.asarray(draws(100_000, 10, shift=0.0)), jax.random.key(0), kj.IMQ(3.0)
    ours = lambda: kj.stein_points(log_density, pool[0], 100, key=key, pilot=pool[:256], kernel=kernel, progress=False)
    peer = lambda: pool[SteinThinning(pool, -pool, 3.0)(100)]
    ratios = report("stein_points d=10, 100 points", ours, {"kernax on 100000 draws": peer})
    print("    KSD {:.4f} against {:.4f}".format(*(kj.ksd(log_density, f(), kernel=kernel) for f in (ours, peer))))
    return [ratios]


JOBS = {
    "thin-memory": (thin_memory, []),
    "reweight-large": (reweight_large, []),
    "svgd": (svgd, ["blackjax"]),
    "thin": (thin, ["kernax"]),
    "reweight": (reweight, ["goodpoints", "qpsolvers", "proxsuite"]),
    "goodness_of_fit": (goodness_of_fit, ["hyppo", "kernax"]),
    "mmd": (mmd, ["ksddescent", "torch"]),
    "stein_points": (stein_points, ["kernax"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    print(machine())
    for name in parser.parse_args().jobs or JOBS:
        job, packages = JOBS[name]
        if absent := [package for package in packages if not importlib.util.find_spec(package)]:
            print(f"{name}: {', '.join(absent)} absent")
            continue
        cells = job()
        for peer in cells[0] if cells else ():
            print(f"{name}: geometric mean {statistics.geometric_mean(cell[peer] for cell in cells):.1f}x {peer}")


if __name__ == "__main__":
    main()
