"""The results of Chen and Li (2022) as five figures, each with theory over simulation.

python examples/gallery.py docs/gallery
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot, ticker
from PIL import Image  # comes with matplotlib

import ksd_jax as kj
from ksd_jax import fluctuation, plot, systems

COLOURS = "#0072B2", "#009E73", "#E69F00", "#CC79A7"
SIZE = r"$\mathbb{E}\,\|\eta_t\|^2$"
THEORY = {"color": "0.15", "linestyle": "--", "linewidth": 1, "zorder": 3}
KSD = systems.KSDFlow(lambda x: -jnp.sum(x**2) / 2, kj.Gaussian(1.0))


def circle(strength, beta):
    return systems.McKeanVlasov(interaction=strength * kj.Fourier({1: 1.0}), beta=beta)


def double_well(x):
    return jnp.sum(x**4 / 4 - x**2 / 2)


def panels(rows=1):
    figure, axes = pyplot.subplots(rows, 2, figsize=(9, 3.3 * rows**0.8), layout="constrained")
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def dots(ax, x, values, errors, **style):
    ax.errorbar(x, values, 1.96 * np.asarray(errors), fmt="o", markersize=3, linewidth=1, **style)


def ksd_descent(measure):
    """Descent keeps lowering the error of a sample, while that of Monte Carlo stays."""
    figure, axes = panels()
    for ax, initial, title in zip(axes, (None, systems.Normal(1.0, 0.5)), ("the target", "N(1, 0.25)"), strict=True):
        theory = fluctuation.predict(KSD, np.linspace(0, 5, 101), initial=initial)
        result = measure(KSD, [0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 5], 400, initial=initial)
        plot.fluctuation(result, theory=theory, log=True, ax=ax).set(title=f"KSD Descent from {title}", ylabel=SIZE)
    return figure


def repulsion(measure):
    """Theorem 1 (i): repulsion lowers the curve, to nothing as beta grows."""
    figure, (left, right) = panels()
    fine, betas = np.linspace(0, 8, 101), np.geomspace(0.3, 200)
    for beta, colour in zip((1, 4, 16, 64), COLOURS, strict=True):
        result = measure(circle(1, beta), [0, 0.5, 1, 2, 3, 4, 6, 8], 200)
        dots(
            left, result.times, result.interacting, result.interacting_stderr, color=colour, label=rf"$\beta$ = {beta}"
        )
        left.plot(fine, fluctuation.predict(circle(1, beta), fine).interacting, **THEORY)
        dots(right, beta, result.interacting[-1], result.interacting_stderr[-1], color=colour)
    right.loglog(betas, [fluctuation.predict(circle(1, beta), 0).limit for beta in betas], label="theory", **THEORY)
    left.set(xlabel="time", ylabel=SIZE, title="Repulsion on the circle", ylim=0)
    right.set(xlabel=r"$\beta$", ylabel=SIZE, title="The limit at late times")
    left.legend(frameon=False, ncols=2)
    right.legend(frameon=False)
    return figure


def attraction(measure):
    """Theorem 1 (ii): the curve diverges from the critical beta on, until finite N stops it."""
    figure, (left, right) = panels()
    critical, fine, count = fluctuation.critical_beta(circle(-1, 1.0)), np.linspace(0, 30, 241), 200
    for ratio, colour in zip((0.5, 0.8, 1, 1.5), COLOURS, strict=True):
        system, label = circle(-1, ratio * critical), rf"$\beta/\beta_c$ = {ratio}"
        result = measure(system, [0, 1, 2, 4, 6, 9, 12, 16, 20, 25, 30, 80], count)
        dots(left, result.times, result.interacting, result.interacting_stderr, color=colour, label=label)
        curve = fluctuation.predict(system, fine).interacting
        left.plot(fine[curve < 200], curve[curve < 200], **THEORY)
        dots(right, ratio, result.interacting[-1], result.interacting_stderr[-1], color=colour)
    ratios = np.linspace(0.3, 1.7, 57)
    right.plot(
        ratios,
        [fluctuation.saturation(circle(-1, r * critical), count) for r in ratios],
        "0.5",
        label=f"theory, N = {count}",
    )
    ratios = 1 - np.geomspace(0.7, 1e-3)
    right.plot(
        ratios,
        [fluctuation.predict(circle(-1, r * critical), 0).limit for r in ratios],
        label=r"theory, $N\to\infty$",
        **THEORY,
    )
    shared = {"yscale": "log", "ylim": (0.8, 1000), "ylabel": SIZE}
    left.set(xlabel="time", xlim=(-1, 31), title=f"Attraction on the circle, N = {count}", **shared)
    right.set(xlabel=r"$\beta/\beta_c$", title="The limit at late times", **shared)
    left.legend(frameon=False, loc="upper right", ncols=2, columnspacing=0.5, handletextpad=0)
    right.legend(frameon=False, loc="upper left")
    return figure


def paths(measure):
    """Theorem 2: on every coupled path, the time integral of the difference keeps its sign."""
    figure, (top, bottom) = panels(rows=2)
    times, fine = np.linspace(0, 4, 81), np.linspace(0, 4, 401)
    for ax, sign, title in zip(top, (1, -1), ("Repulsion", "Attraction"), strict=True):
        system = systems.McKeanVlasov(double_well, sign * kj.Gaussian(1.0), beta=2.0)
        drawn = fluctuation.spde_paths(fluctuation.eigenmodes(system, 12), fine, key=jax.random.key(0), num_paths=20)
        runs, mean = (
            measure(system, times, 400, runs=32).difference_runs[:20],
            fluctuation.predict(system, times).difference,
        )
        integral = lambda values: np.cumsum((values[..., 1:] + values[..., :-1]) / 2 * times[1], axis=-1).T
        lines = [
            ax.plot(times[1:], integral(runs), color=COLOURS[2], linewidth=0.7)[0],
            ax.plot(fine, drawn.difference_integrals.T, color=COLOURS[0], linewidth=0.7)[0],
            ax.plot(times[1:], integral(mean), **THEORY | {"linewidth": 2})[0],
        ]
        ax.axhline(0, color="0.6", linewidth=0.8)
        ax.set(xlabel="T", ylabel=r"$\int_0^T (\|\eta\|^2 - \|\bar\eta\|^2)\,dt$", title=f"{title} in a double well")
    ax.legend(lines, ["400 particles", "SPDE", "mean, in theory"], frameon=False)
    for ax, independent in zip(bottom, (False, True), strict=True):
        plot.field(drawn, independent=independent, path=drawn.difference_integrals[:, -1].argmax(), ax=ax).set(
            ylim=(-2.2, 2.2)
        )
        ax.set_title(f"The top SPDE path: {ax.get_title()}")
    return figure


def convergence(measure):
    """Measurements approach the limit as N grows."""
    figure, (left, right) = panels()
    cases = (
        (left, circle(-1, 1.6), None, "Attraction on the circle"),
        (right, KSD, systems.Normal(1.0, 0.5), "KSD Descent from N(1, 0.25)"),
    )
    for ax, system, initial, title in cases:
        for count, colour in zip((4, 16, 64, 256), COLOURS, strict=True):
            result = measure(system, np.arange(9.0), count, runs=2000, initial=initial)
            dots(ax, result.times, result.interacting, result.interacting_stderr, color=colour, label=f"N = {count}")
        theory = fluctuation.predict(system, np.linspace(0, 8, 161), initial=initial)
        ax.plot(theory.times, theory.interacting, label=r"theory, $N\to\infty$", **THEORY)
        ax.set(xlabel="time", ylabel=SIZE, title=title)
    right.set_yscale("log")
    right.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    right.legend(frameon=False)
    return figure


def main(folder, measure):
    """Draw every figure. `measure(system, times, num_particles, runs=, initial=)` returns an estimate."""
    folder.mkdir(parents=True, exist_ok=True)
    for draw in (ksd_descent, repulsion, attraction, paths, convergence):
        figure = draw(measure)
        figure.savefig(path := folder / f"{draw.__name__}.png", dpi=100)
        Image.open(path).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(path, optimize=True)
        pyplot.close(figure)


def simulated(system, times, count, runs=1000, **options):
    return fluctuation.estimate(system, times, key=jax.random.key(0), num_particles=count, num_runs=runs, **options)


def quick(system, times, count, runs=None, **options):
    """Too few particles and runs to show anything, to check that the gallery runs."""
    return simulated(system, times, 16, 8, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("gallery"))
    parser.add_argument("--quick", action="store_true", help=quick.__doc__)
    arguments = parser.parse_args()
    main(arguments.folder, quick if arguments.quick else simulated)
