"""Value and gradient of the squared KSD (Gaussian kernel, float32) against ksddescent and dense JAX.

Usage: python benchmarks/ksd_gradient.py [--sizes N ...] [--dims D ...]. It runs on JAX's default device.
"""

import argparse
import importlib.util
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from timing import machine, race

import ksd_jax as kj


def log_density(x):
    return -jnp.sum(x**2) / 2


def dense_loss(x, length_scale):
    """The N x N Stein matrix from matrix products, as a researcher would write it."""
    h, scores = length_scale**-2, jax.vmap(jax.grad(log_density))(x)
    with jax.default_matmul_precision("highest"):
        norms = jnp.sum(x**2, axis=1)
        distances = norms[:, None] + norms - 2 * x @ x.T
        half = jnp.sum(x * scores, axis=1)[:, None] - x @ scores.T
        factor = scores @ scores.T + h * (half + half.T + x.shape[1] - h * distances)
    return jnp.mean(jnp.exp(-h * distances / 2) * factor)


def ksddescent_call(x, length_scale):
    import torch
    from ksddescent.kernels import gaussian_stein_kernel_single

    points = torch.tensor(x, requires_grad=True, device="cuda" if jax.default_backend() == "gpu" else "cpu")

    def call():
        loss = gaussian_stein_kernel_single(points, -points, length_scale**2).sum() / len(x) ** 2
        (gradient,) = torch.autograd.grad(loss, points)
        return loss.item(), gradient  # `item` waits for the device

    return call


def cell(size, dim):
    x = np.random.default_rng(0).normal(0.3, 1.0, (size, dim)).astype(np.float32)
    points, length_scale = jnp.asarray(x), dim**0.5
    kernel = kj.Gaussian(length_scale)
    ours = jax.jit(jax.value_and_grad(lambda x: kj.ksd_squared(log_density, x, kernel=kernel)))
    dense = jax.jit(jax.value_and_grad(lambda x: dense_loss(x, length_scale)))
    contenders = {"ksd_jax": lambda: ours(points), "dense JAX": lambda: dense(points)}
    if importlib.util.find_spec("ksddescent"):
        contenders["ksddescent"] = ksddescent_call(x, length_scale)
    value, gradient = ours(points)
    for name, call in contenders.items():
        peer_value, peer_gradient = call()
        np.testing.assert_allclose(peer_value, value, rtol=1e-4, err_msg=name)
        tolerance = 1e-4 * float(jnp.abs(gradient).max())
        np.testing.assert_allclose(peer_gradient.tolist(), gradient, atol=tolerance, rtol=0, err_msg=name)
    return race(contenders)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[251, 1009, 4001])
    parser.add_argument("--dims", type=int, nargs="+", default=[2, 10, 50])
    args = parser.parse_args()
    print(machine())
    ratios = {"ksddescent": [], "dense JAX": []}
    for size in args.sizes:
        for dim in args.dims:
            times = cell(size, dim)
            line = f"N={size:<6} d={dim:<3} {1e3 * times['ksd_jax']:9.2f} ms"
            for peer in (peer for peer in ratios if peer in times):
                ratios[peer].append(times[peer] / times["ksd_jax"])
                line += f"   {ratios[peer][-1]:5.1f}x {peer}"
            print(line, flush=True)
    for peer, values in ratios.items():
        print(f"{peer}: " + (f"geometric mean {statistics.geometric_mean(values):.1f}x" if values else "absent"))


if __name__ == "__main__":
    main()
