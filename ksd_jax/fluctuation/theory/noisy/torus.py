"""The uniform law on a torus, where each Fourier mode fluctuates on its own."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import special

from ksd_jax.fluctuation.theory.numerics import averaging, matrices, smoothness
from ksd_jax.fluctuation.theory.numerics.averaging import Curves
from ksd_jax.fluctuation.theory.numerics.quadrature import Nodes
from ksd_jax.fluctuation.theory.numerics.refinement import Level
from ksd_jax.fluctuation.theory.problem import Problem
from ksd_jax.kernels.fourier import Fourier, Mode
from ksd_jax.systems.simulation import forces

Series = dict[Mode, float]

CRITICAL = 1e-13  # a margin of stability that is only rounding


def _add_up(terms: list[tuple[float, Fourier]]) -> Series:
    series: Series = {}
    for factor, term in terms:
        for mode, coefficient in zip(term.modes, np.asarray(term.coefficients), strict=True):
            series[mode] = series.get(mode, 0.0) + float(factor) * coefficient
    return {mode: coefficient for mode, coefficient in series.items() if any(mode) and coefficient}


def interaction_series(problem: Problem) -> Series | None:
    """The interaction's cosine series, if the law is uniform and the series is short."""
    if not problem.uniform:
        return None
    kernel = problem.dynamics.interaction
    terms = [(factor, term) for factor, term in (kernel.terms() if kernel else ()) if isinstance(term, Fourier)]
    if rest := forces.without(kernel, Fourier):
        try:
            terms.append((1.0, Fourier.from_function(lambda r: rest.pair(r, jnp.zeros_like(r)), problem.period)))
        except ValueError:  # an odd part couples the cosine of a mode to its sine
            return None
    return _add_up(terms)  # type: ignore[arg-type]


def _norm_series(problem: Problem) -> Series | None:
    norm: Any = problem.norm
    fits = lambda term: isinstance(term, Fourier) and np.allclose(term.period, problem.period, 1e-6, 0)
    return _add_up(list(norm.terms())) if all(fits(term) for _, term in norm.terms()) else None


def _wave_vectors(problem: Problem, series: Series) -> np.ndarray:
    return 2 * math.pi * np.reshape(list(series), (-1, problem.dim)) / problem.period


def _variances(problem: Problem, series: Series, times: np.ndarray) -> np.ndarray:
    """The variance of each mode (times, modes), over that of independent particles."""
    temperature = 1 / problem.beta
    squares, margins = (
        np.sum(_wave_vectors(problem, series) ** 2, axis=1),
        temperature + np.array([*series.values()]) / 2,
    )
    margins[np.abs(margins) <= CRITICAL * temperature] = 0
    finite = np.where(np.isfinite(times), times, 0)[:, None]
    exponents = -2 * finite * squares * margins
    with np.errstate(over="ignore"):
        values = np.exp(exponents) + (
            2 * temperature * squares * finite * special.exprel(exponents) if temperature else 0
        )
    limits = np.divide(temperature, margins, out=np.full(len(margins), np.inf), where=margins > 0)
    return np.where(np.isfinite(times)[:, None], values, np.where((margins == 0) & (temperature == 0), 1, limits))


def curves(problem: Problem, series: Series, times: np.ndarray, tolerance: float | None) -> Curves:
    """In closed form for a norm that is a cosine series. Any other is projected on the interaction's modes."""
    weights = {mode: abs(c) for mode, c in series.items()} if problem.own_norm else _norm_series(problem)
    if weights is not None:
        seen = {mode: weight for mode, weight in weights.items() if weight > 0}
        variances = _variances(problem, {mode: series.get(mode, 0.0) for mode in seen}, times)
        return Curves(np.array([variances @ [*seen.values()], np.full(len(times), sum(seen.values()))], float))
    excess, vectors = _variances(problem, series, times) - 1, _wave_vectors(problem, series)

    def solve(nodes: Nodes, level: Level) -> np.ndarray:
        matrix = matrices.centred(matrices.gram(problem.norm, nodes.points), nodes.weights)
        waves = nodes.weights[:, None] * np.exp(1j * nodes.points @ vectors.T)
        shares = 2 * np.sum(waves.real * (matrix @ waves.real) + waves.imag * (matrix @ waves.imag), axis=0)
        independent = nodes.weights @ np.diag(matrix)
        seen = shares > 1e-13 * independent  # a mode that the norm cannot see may diverge
        return np.array([independent + excess[:, seen] @ shares[seen], np.full(len(times), independent)])

    inside = problem._replace(law=problem.law.replace(lower=np.zeros(problem.dim), upper=problem.period))
    rough = smoothness.has_jump(problem, problem.norm, 1, np.outer([0.02, 0.98], problem.period))
    return averaging.over_start(inside, solve, tolerance, rough)
