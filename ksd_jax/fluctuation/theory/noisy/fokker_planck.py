"""A noisy system from any start: the nonlinear Fokker-Planck equation, and the covariance of the SPDE along it.

The covariance is that of independent particles, diag(p) - p p^T for masses p, plus an excess. The first
holds all of the white noise, and is known. The excess is smooth, starts at zero, and obeys

    excess' = J excess + R (diag(p) - p p^T) + transposes,

where J is the equation's Jacobian and R is the part of J that comes from the change in the field.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ksd_jax.fluctuation.theory.numerics import boxes, matrices, spectral
from ksd_jax.fluctuation.theory.numerics.extrapolation import State, extrapolate
from ksd_jax.fluctuation.theory.numerics.quadrature import Bins
from ksd_jax.fluctuation.theory.numerics.refinement import ConvergenceError, Level, Unresolved, ladder
from ksd_jax.fluctuation.theory.problem import Problem
from ksd_jax.systems.equilibria.grids import Grid

LEVELS = {
    1: ladder((48, 64, 96, 128, 192, 256, 384, 512), 1e-5, dear_from=192),
    2: ladder((22**2, 28**2, 34**2, 42**2), 1.2e-3, dear_from=28**2, gain=1.8),
}
_MOST_STEPS = 4000
_HOPELESS_SIZE = 192  # a grid this fine that cannot hold tails that drift outwards is not worth refining


class _Field(NamedTuple):
    """The gradient of the potential (d, M) and of the interaction (d, M, M) at the nodes."""

    gradient: np.ndarray
    slopes: np.ndarray

    def drift(self, masses: np.ndarray) -> np.ndarray:
        return -self.gradient - self.slopes @ masses


class _Equation:
    """The equation in one box. A state is the masses, and optionally the excess."""

    def __init__(self, problem: Problem, grid: Grid, accuracy: float) -> None:
        # Products of dense matrices are all of the cost, and a loose level has no use for their last digits.
        self.accuracy, self.dtype = accuracy, np.float32 if accuracy > 1e-4 else np.float64
        self.problem, self.grid, axes, still = problem, grid, range(problem.dim), np.zeros(problem.dim)
        self.field, self.identity = self._field(still, 0.0), np.eye(grid.size**problem.dim, dtype=self.dtype)
        if not all(np.isfinite(part).all() for part in self.field):
            raise ConvergenceError("The force is not finite everywhere that the law reaches. Use fluctuation.estimate.")
        heat = lambda k: -(k**2) / problem.beta
        operator = lambda axis, symbol: spectral.operator(grid, axis, symbol).astype(self.dtype)
        self.derivatives = [operator(axis, lambda k: 1j * k) for axis in axes]
        self.diffusion = sum(spectral.along(operator(axis, heat), axis, self.identity) for axis in axes)
        self.advection = [spectral.along(self.derivatives[axis], axis, self.identity) for axis in axes]

    def _field(self, velocity: np.ndarray, time: float) -> _Field:
        """As seen from the box, after it has travelled for this long."""
        nodes, dynamics = self.grid.nodes + time * velocity, self.problem.dynamics
        gradient = matrices.derivatives(dynamics.potential, nodes)[0] + velocity[:, None]
        return _Field(
            gradient.astype(self.dtype), matrices.first_order(dynamics.interaction, nodes, nodes)[1].astype(self.dtype)
        )

    def _divergence(self, flux: np.ndarray) -> np.ndarray:
        return np.sum(
            [spectral.along(matrix, axis, flux[axis]) for axis, matrix in enumerate(self.derivatives)], axis=0
        )

    def _rate(self, field: _Field, masses: np.ndarray) -> np.ndarray:
        return self.diffusion @ masses - self._divergence(field.drift(masses) * masses)

    def _jacobian(self, field: _Field, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """J, and R times the covariance of independent particles."""
        response = self._divergence(masses[:, None] * field.slopes)
        total = response + self.diffusion
        for matrix, drift in zip(self.advection, field.drift(masses), strict=True):
            total -= matrix * drift
        return total, (response - (response @ masses)[:, None]) * masses

    def pace(self, masses: np.ndarray) -> float:
        """The share of the mass that moves in unit time."""
        return np.abs(self._rate(self.field, masses)).sum()

    def velocity(self, masses: np.ndarray) -> np.ndarray:
        """For the box: that of the law's mean if the law mostly travels, and otherwise zero."""
        mean = self.field.drift(masses) @ masses * boxes.open_axes(self.grid, self.problem.period)
        rest = self._rate(self.field._replace(gradient=self.field.gradient + mean[:, None]), masses)
        return mean * (4 * np.abs(rest).sum() < self.pace(masses))

    def step(self, state: State, length: float, velocity: np.ndarray) -> tuple[State | None, float]:
        """Linearly implicit Euler steps, extrapolated. The excess takes the implicit factor from both sides."""
        state = tuple(part.astype(self.dtype, copy=False) for part in state)
        field_at = lambda time: self._field(velocity, time) if velocity.any() else self.field
        frozen, first_source = self._jacobian(field_at(0.0), state[0])
        pushed = frozen @ state[1] if state[1:] else None

        def substeps(count: int) -> State:
            size, masses, growth = float(length) / count, state[0], 0
            inverse = np.linalg.inv(self.identity - size * frozen)
            for index in range(count):
                field = field_at(index * size)
                if pushed is not None:
                    total, source = self._jacobian(field, masses) if index else (None, first_source)
                    half = size * (pushed + source + ((total - frozen) @ (state[1] + growth) if index else 0))
                    growth = inverse @ (growth + half + half.T) @ inverse.T
                masses = masses + size * inverse @ self._rate(field, masses)
            return masses, *(excess + growth for excess in state[1:])

        with np.errstate(over="ignore", invalid="ignore"):
            return extrapolate(substeps, _distance, self.accuracy)


def _distance(first: State, second: State) -> float:
    return np.max([np.abs(a - b).sum() / max(1, np.abs(a).sum()) for a, b in zip(first, second, strict=True)])


def evolve(
    problem: Problem, times: np.ndarray, bins: Bins | None, level: Level, covariance: bool
) -> Iterator[tuple[Grid, State]]:
    """The box and the state at each time. `bins` holds draws of a start that has no formula."""
    earliest, period, accuracy = times[times > 0].min(initial=times[-1] or 1.0), problem.period, level.accuracy
    grid, masses = boxes.tabulate(problem, bins, level, 0.01 * np.sqrt(earliest / problem.beta))
    state: State = (masses, np.zeros((len(masses),) * 2))[: 1 + covariance]
    equation, now, steps = _Equation(problem, grid, accuracy), 0.0, 0
    length = 0.1 / max(equation.pace(masses), 0.1 / earliest)
    for time in times:
        while now < time:
            if (steps := steps + 1) > _MOST_STEPS + len(times) or now + length == now:
                raise ConvergenceError(
                    f"The law blows up, or changes very fast: {steps:,} steps reached only t = {now:.4g}. "
                    "Ask for earlier times, or use fluctuation.estimate."
                )
            taken, velocity = (time - now) / np.ceil((time - now) / length / 1.05), equation.velocity(state[0])
            trial, factor = equation.step(state, taken, velocity)
            if trial is not None and boxes.spills(grid, trial[0], accuracy, period):
                trial, factor = None, 0.5
                if equation.pace(state[0]) * taken < 1e-3 * accuracy:
                    cause = f"At t = {now:.4g} the law's tails run away, or are far longer than its finest features."
                    drift = equation.field.drift(state[0])[0]
                    if grid.size >= _HOPELESS_SIZE and (drift[0] < 0 or drift[-1] > 0):
                        raise ConvergenceError(f"{cause} Ask for earlier times, or use fluctuation.estimate.")
                    raise Unresolved(cause)
            length = max(length, taken * factor) if factor > 1 else taken * factor
            if trial is None:
                continue
            state, now = trial, time if taken == time - now else now + taken
            grid = Grid(grid.lower + taken * velocity, grid.upper + taken * velocity, grid.size)
            if box := boxes.refit(grid, state[0], accuracy, period):
                move = partial(boxes.carry, grid, box, period)
                grid, masses = box, move(state[0])
                state = (masses / masses.sum(), *(move(move(excess).T) for excess in state[1:]))
            if box or velocity.any():
                equation = _Equation(problem, grid, accuracy)
        yield grid, tuple(part.astype(float, copy=False) for part in state)


def curves(problem: Problem, times: np.ndarray, bins: Bins | None, level: Level) -> np.ndarray:
    """The interacting and the independent fluctuation at one resolution."""
    columns = []
    for grid, (masses, excess) in evolve(problem, times, bins, level, covariance=True):
        matrix = matrices.centred(matrices.gram(problem.norm, problem.wrap(grid.nodes)), masses)
        independent = masses @ np.diag(matrix)
        columns.append([independent + np.vdot(matrix, excess), independent])
    return np.transpose(columns)
