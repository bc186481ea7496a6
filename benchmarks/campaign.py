"""Check that `sample` either is accurate or raises an error, on random targets with known answers, in float32.

Usage: python benchmarks/campaign.py [--seeds FIRST END] [--families NAME ...]
Each target is an affine map of a family in targets.py, with d from 1 to 500 and a scale from 1e-3 to 1e3 on each axis.
Hierarchies, and funnels above d = 50, keep their own axes. A result is wrong if any of its `error_ratios` is above the
99th percentile of that ratio for independent draws, either in the user's coordinates or with the map undone.
"""

import argparse
import collections
import itertools
import time

import jax
import numpy as np
import targets
from timing import machine

import ksd_jax as kj

DIMS = {1: 12, 2: 14, 3: 14, 5: 14, 10: 14, 20: 14, 50: 11, 150: 5, 500: 2}  # with their shares, in percent


def separated_modes(rng, dim):
    """Three modes 8 to 30 widths apart, started in one of them or between two.

    Their volumes differ up to twentyfold. A mode much narrower than its neighbours in many dimensions
    has a basin that no search can hit: see docs/sampling.md.
    """
    widths = rng.uniform(1, min(20, 4**dim), 3) ** (1 / dim)
    steps = rng.standard_normal((3, dim)) if dim > 1 else np.ones((3, 1))
    steps *= rng.uniform(8, 30, (3, 1)) * widths.max() / np.linalg.norm(steps, axis=1, keepdims=True)
    centres = np.cumsum(steps, axis=0)
    start = centres[rng.integers(3)] if rng.random() < 0.7 else centres[:2].mean(axis=0)
    return targets.mixture(rng.uniform(1, 6, 3), centres, widths, start)


def hierarchy(rng, dim):
    """A hierarchical model whose between-group sd is 0.1 to 2 times the noise, so its funnel is deep to absent."""
    errors = rng.uniform(0.7, 1.5, max(dim - 2, 2))
    return targets.hierarchy(rng.normal(1, np.hypot(errors, 10 ** rng.uniform(-1, 0.3))), errors)


FAMILIES = {
    "gaussian": lambda rng, dim: targets.gaussian(dim),
    "skewed": lambda rng, dim: targets.skewed(dim, rng.uniform(0.7, 4)),
    "heavy-tailed": lambda rng, dim: targets.heavy_tailed(dim, rng.uniform(4, 10)),
    "kinked": lambda rng, dim: targets.kinked(dim),
    "curved": lambda rng, dim: targets.curved(max(dim, 2), rng.uniform(0.3, 1.5)),
    "funnel": lambda rng, dim: targets.funnel(max(dim, 2), rng.uniform(0.7, 2)),
    "hierarchy": hierarchy,
    "modes": separated_modes,
}


def kind(seed):
    """The family and the dimension, which together fix the compiled program."""
    dim = np.random.default_rng([seed, 1]).choice(list(DIMS), p=np.array(list(DIMS.values())) / 100)
    return list(FAMILIES)[seed % len(FAMILIES)], int(dim)


def trial(seed):
    rng, (family, dim) = np.random.default_rng(seed), kind(seed)
    base = FAMILIES[family](rng, dim)
    dim = len(base.start)
    rotation, scales = np.linalg.qr(rng.standard_normal((dim, dim)))[0], 10 ** rng.uniform(-3, 3, dim)
    # Rotating after the scaling hides the scales in the correlations. Float32 cannot store six decades of those.
    matrix = scales[:, None] * rotation if rng.random() < 0.5 else rotation * np.sqrt(scales * scales[0])
    if family == "hierarchy" or (family == "funnel" and dim > 50):
        matrix = np.diag(scales)
    shift = matrix @ rng.normal(0, 3, dim)
    target = targets.mapped(base, matrix, shift)
    start = target.start if family == "modes" else np.zeros(dim)
    label = f"{seed:3d} {family:<12} d={dim:<3}"
    started = time.perf_counter()
    try:
        result = kj.sample(target.log_density, start, key=jax.random.key(seed), progress=False)
    except kj.SamplingError as error:
        print(label, "refused:", error, flush=True)
        return "refused", None
    seconds = time.perf_counter() - started
    undone = np.linalg.solve(matrix, (np.asarray(result.particles, float) - shift).T).T
    clouds = (result.particles, target.draw), (undone, base.draw)
    ratios, limits = np.stack([targets.graded(cloud, draw, seed) for cloud, draw in clouds], axis=1)
    verdict, ratios = "right" if np.all(ratios <= limits) else "WRONG", ratios.max(axis=0)
    figures = ratios.round(2), "limits", limits.min(axis=0).round(2), f"{seconds:.1f} s"
    print(label, verdict, *figures, *result.diagnostics.values(), flush=True)
    return verdict, ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 1000])
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=list(FAMILIES))
    print(machine())
    args, outcomes = parser.parse_args(), []
    seeds = sorted((seed for seed in range(*args.seeds) if kind(seed)[0] in args.families), key=kind)
    for _, alike in itertools.groupby(seeds, kind):
        outcomes += map(trial, alike)
        jax.clear_caches()  # some hundreds of executables would use up the process's memory maps
    verdicts, ratios = zip(*outcomes, strict=True)
    ratios = [ratio for ratio in ratios if ratio is not None]
    print(dict(collections.Counter(verdicts)))
    if ratios:
        print("error ratios: median", np.median(ratios, axis=0).round(2), "largest", np.max(ratios, axis=0).round(2))


if __name__ == "__main__":
    main()
