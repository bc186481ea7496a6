"""A noisy system from any start: the nonlinear Fokker-Planck equation, and the covariance of the SPDE along it.

The covariance is that of independent particles, diag(p) - p p^T for masses p, plus an excess. The first
holds all of the white noise, and is known. The excess is smooth, starts at zero, and obeys

    excess' = J excess + R (diag(p) - p p^T) + transposes,

where J is the equation's Jacobian and R is the part of J that comes from the change in the field.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ksd_jax.systems.grids import Grid
from ksd_jax.theory import boxes, matrices, spectral
from ksd_jax.theory.extrapolation import State, extrapolate
from ksd_jax.theory.problem import Problem
from ksd_jax.theory.quadrature import Cells
from ksd_jax.theory.refinement import ConvergenceError, Level, Unresolved, ladder

LEVELS = {
    1: ladder((48, 64, 96, 128, 192, 256, 384, 512), 1e-5, dear_from=192),
    2: ladder((18**2, 22**2, 27**2, 33**2, 40**2), 1e-3, dear_from=27**2),
}
_MOST_STEPS = 4000


class _Equation:
    """The equation in one box. A state is the masses, and optionally the excess."""

    def __init__(self, problem: Problem, grid: Grid) -> None:
        nodes, axes, self.grid = grid.nodes, range(problem.dim), grid
        self.slopes = matrices.first_order(problem.dynamics.interaction, nodes, nodes)[1]
        self.gradient = matrices.derivatives(problem.dynamics.potential, nodes)[0]
        if not (np.isfinite(self.gradient).all() and np.isfinite(self.slopes).all()):
            raise ConvergenceError("The force is not finite everywhere that the law reaches. Use fluctuation.estimate.")
        self.derivatives = [spectral.operator(grid, axis, lambda k: 1j * k) for axis in axes]
        self.identity, heat = np.eye(len(nodes)), lambda k: -(k**2) / float(problem.dynamics.beta)  # type: ignore[arg-type]
        self.diffusion = sum(spectral.along(spectral.operator(grid, axis, heat), axis, self.identity) for axis in axes)
        self.advection = [spectral.along(self.derivatives[axis], axis, self.identity) for axis in axes]

    def _divergence(self, flux: np.ndarray) -> np.ndarray:
        return sum(spectral.along(matrix, axis, flux[axis]) for axis, matrix in enumerate(self.derivatives))  # type: ignore[return-value]

    def rate(self, masses: np.ndarray) -> np.ndarray:
        return self._divergence((self.gradient + self.slopes @ masses) * masses) + self.diffusion @ masses

    def jacobian(self, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """J and R."""
        response = self._divergence(masses[:, None] * self.slopes)
        total = response + self.diffusion
        for matrix, gradient in zip(self.advection, self.gradient + self.slopes @ masses, strict=True):
            total += matrix * gradient
        return total, response

    def step(self, state: State, length: float, accuracy: float) -> tuple[State | None, float]:
        """Linearly implicit Euler steps, extrapolated. The excess takes the implicit factor from both sides."""
        frozen, first_response = self.jacobian(state[0])
        source = lambda response, masses: (response - (response @ masses)[:, None]) * masses
        pushed = [frozen @ excess for excess in state[1:]]

        def substeps(count: int) -> State:
            size, masses, growth = length / count, state[0], None
            inverse = np.linalg.inv(self.identity - size * frozen)
            for _ in range(count):
                if pushed and growth is None:
                    half = size * (pushed[0] + source(first_response, masses))
                    growth = inverse @ (half + half.T) @ inverse.T
                elif pushed:
                    total, response = self.jacobian(masses)
                    half = size * (pushed[0] + (total - frozen) @ (state[1] + growth) + source(response, masses))
                    growth = inverse @ (growth + half + half.T) @ inverse.T
                masses = masses + size * inverse @ self.rate(masses)
            return (masses, state[1] + growth) if pushed else (masses,)

        with np.errstate(over="ignore", invalid="ignore"):
            return extrapolate(substeps, _distance, accuracy)


def _distance(first: State, second: State) -> float:
    return np.max([np.abs(a - b).sum() / max(1, np.abs(a).sum()) for a, b in zip(first, second, strict=True)])


def evolve(
    problem: Problem, times: np.ndarray, cells: Cells | None, level: Level, covariance: bool
) -> Iterator[tuple[Grid, State]]:
    """The box and the state at each time. `cells` holds draws of a start that has no formula."""
    earliest, period, accuracy = times[times > 0].min(initial=times[-1] or 1.0), problem.period, level.accuracy
    grid, masses = boxes.tabulate(problem, cells, level, 0.01 * np.sqrt(earliest / float(problem.dynamics.beta)))  # type: ignore[arg-type]
    state: State = (masses, np.zeros((len(masses),) * 2))[: 1 + covariance]
    equation, now, steps = _Equation(problem, grid), 0.0, 0
    length = 0.1 / max(np.abs(equation.rate(masses)).sum(), 0.1 / earliest)
    for time in times:
        while now < time:
            if (steps := steps + 1) > _MOST_STEPS + len(times) or now + length == now:
                raise ConvergenceError(
                    f"The law blows up, or travels thousands of times its width: {steps:,} steps reached only "
                    f"t = {now:.4g}. Ask for earlier times, or use fluctuation.estimate."
                )
            taken = (time - now) / np.ceil((time - now) / length / 1.05)
            trial, factor = equation.step(state, taken, accuracy)
            if trial is not None:
                first, last = boxes.extent(grid, trial[0], 100 * accuracy)
                if (boxes.open_axes(grid, period) & ((first == 0) | (last == grid.size - 1))).any():
                    trial, factor = None, 0.5  # mass has reached an end of the box
                    if np.abs(equation.rate(state[0])).sum() * taken < 1e-3 * accuracy:
                        raise Unresolved("The law has tails far longer than its finest features.")
            length = max(length, taken * factor) if trial is not None and factor > 1 else taken * factor
            if trial is None:
                continue
            state, now = trial, time if taken == time - now else now + taken
            if box := boxes.refit(grid, state[0], accuracy, period):
                move = partial(boxes.carry, grid, box, period)
                masses = move(state[0])
                state = (masses / masses.sum(), *(move(move(excess).T) for excess in state[1:]))
                grid, equation = box, _Equation(problem, box)
        yield grid, state


def curves(problem: Problem, times: np.ndarray, cells: Cells | None, level: Level) -> np.ndarray:
    """The interacting and the independent fluctuation at one resolution."""
    columns = []
    for grid, (masses, excess) in evolve(problem, times, cells, level, covariance=True):
        matrix = matrices.centred(matrices.gram(problem.norm, problem.wrap(grid.nodes)), masses)
        independent = masses @ np.diag(matrix)
        columns.append([independent + np.vdot(matrix, excess), independent])
    return np.transpose(columns)
