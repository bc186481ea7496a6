"""Nodes and weights that stand in for a law, at any resolution and on the law's own scales."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy import special, stats

from ksd_jax.systems import grids, noise
from ksd_jax.systems.equilibria import Equilibrium
from ksd_jax.systems.grids import Function, Grid
from ksd_jax.systems.laws import Law, Normal, Uniform
from ksd_jax.theory.problem import Problem
from ksd_jax.theory.refinement import Level
from ksd_jax.tracing import lift, scalar_valued

_STRETCH = 4.0  # a target's lattice is even within this many of its widths, and geometric beyond
_DRAWS = 2**17


class Nodes(NamedTuple):
    """Points (M, d) and positive weights (M,) that sum to one."""

    points: np.ndarray
    weights: np.ndarray

    @property
    def root(self) -> np.ndarray:
        return np.sqrt(self.weights)


def principal_axes(law: Normal) -> np.ndarray:
    """A (d, rank) square root of the covariance."""
    axes, lengths, _ = np.linalg.svd(np.asarray(law.factor))
    return (axes * lengths)[:, lengths > 1e-12 * lengths[0]]


def intrinsic_dim(law: Law) -> int:
    return principal_axes(law).shape[1] if isinstance(law, Normal) else law.dim


def has_density(problem: Problem) -> bool:
    """Whether the law is known by a formula, and not only by draws."""
    return problem.at_target or isinstance(problem.law, Normal | Uniform | Equilibrium)


def _lattice(place: Callable[[Grid], tuple[np.ndarray, np.ndarray]], box: Grid, level: Level) -> Nodes:
    """The trapezoid rule where the mass is. `place` gives the points of a grid and their log-weights."""
    depth, dim, fill = 7 - np.log(level.accuracy), len(box.lower), 1.0
    for size in (box.size, 0):
        grid = box._replace(size=size or min(int((level.size / fill) ** (1 / dim)), int(2**20 ** (1 / dim))))
        points, logs = place(grid)
        held = logs > logs.max() - depth
        if size:
            corners = grid.nodes[held].min(axis=0) - grid.spacing, grid.nodes[held].max(axis=0) + grid.spacing
            lower, upper = np.maximum(corners[0], box.lower), np.minimum(corners[1], box.upper)
            box, fill = Grid(lower, upper, 0), held.sum() * np.prod(grid.spacing / (upper - lower))
    held[np.argsort(-logs)[level.size :]] = False
    return Nodes(points[held], special.softmax(logs[held]))


def _normal(law: Normal, level: Level) -> Nodes:
    axes = principal_axes(law)
    if not (rank := axes.shape[1]):
        return Nodes(np.asarray(law.mean)[None], np.ones(1))
    place = lambda grid: (law.mean + grid.nodes @ axes.T, -np.sum(grid.nodes**2, axis=1) / 2)
    return _lattice(place, Grid(np.full(rank, -9.0), np.full(rank, 9.0), 256 // rank**2), level)


def _uniform(law: Uniform, level: Level) -> Nodes:
    points, weights = special.roots_legendre(int(level.size ** (1 / law.dim) + 1e-9))
    product = lambda values: np.stack(np.meshgrid(*[values] * law.dim, indexing="ij"), -1).reshape(-1, law.dim)
    return Nodes(law.lower + (law.upper - law.lower) * product(points + 1) / 2, product(weights / 2).prod(axis=1))


def _tabulated(law: Equilibrium, level: Level) -> Nodes:
    def place(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        return grid.nodes, 2 * np.log(np.abs(law.grid.resample(np.sqrt(law.weights), grid)) + 1e-150)

    return _lattice(place, law.grid, level)


def _target(problem: Problem) -> Callable[[Level], Nodes]:
    """A lattice that widens in the tails, which may be heavy. Its error there is quadratic in their mass."""
    function = lift(scalar_valued(problem.system.log_density, "log_density"), problem.points[0])  # type: ignore[attr-defined]
    log_density: Function = lambda points: np.nan_to_num(grids.values(function, points), nan=-np.inf, neginf=-np.inf)
    lower, centre, upper = np.quantile(problem.points, [0.1, 0.5, 0.9], axis=0)
    width = _STRETCH * (upper - lower) / 2.56

    def place(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        points = centre + width * np.sinh(grid.nodes)
        return points, log_density(points) + np.log(np.cosh(grid.nodes)).sum(axis=1)

    law = problem.law
    reach = np.array(law.grid[:2]) - centre if isinstance(law, Equilibrium) else np.outer([-1e10, 1e10], width)
    return partial(_lattice, place, Grid(*np.arcsinh(reach / width), {1: 2048, 2: 128}[problem.dim]))


def rule(problem: Problem) -> Callable[[Level], Nodes]:
    """Deterministic quadrature, for a law that has a density in at most two dimensions."""
    if problem.at_target:
        return _target(problem)
    makers: dict[type, Callable[..., Nodes]] = {Normal: _normal, Uniform: _uniform, Equilibrium: _tabulated}
    return partial(next(make for kind, make in makers.items() if isinstance(problem.law, kind)), problem.law)


@jax.jit(static_argnames="count")
def _draw(law: Law, seed: jax.Array, count: int) -> jax.Array:
    return law.draw(noise.as_key(seed), count, np.float64)


def draws(law: Law, replicate: int, count: int = _DRAWS) -> np.ndarray:
    seed = np.random.SeedSequence(replicate).generate_state(2)
    return np.asarray(_draw(law.bind(np.float64, (count,)), seed, count))


def _with_moments(nodes: Nodes, mean: np.ndarray, covariance: np.ndarray) -> Nodes:
    """Move the nodes by the affine map, near the identity, that gives them this mean and covariance."""
    scale = np.sqrt(np.diag(covariance)) + 1e-300
    values, axes = np.linalg.eigh(covariance / scale / scale[:, None])
    axes, lengths = axes[:, values > 1e-10], np.sqrt(values[values > 1e-10])
    white = (nodes.points - nodes.weights @ nodes.points) / scale @ (axes / lengths)
    left, _, right = np.linalg.svd(nodes.root[:, None] * white, full_matrices=False)
    return nodes._replace(points=mean + (left @ right / nodes.root[:, None]) @ (axes * lengths).T * scale)


class Cells:
    """Draws in a binary tree of cells, each split at its mean along its widest axis."""

    def __init__(self, points: np.ndarray) -> None:
        self.points, self._labels = points, [np.zeros(len(points), int)]
        self._moments = points.mean(axis=0), np.atleast_2d(np.cov(points.T, ddof=0))

    def _means(self, labels: np.ndarray, values: np.ndarray) -> np.ndarray:
        counts = np.maximum(np.bincount(labels), 1)
        return np.stack([np.bincount(labels, column) / counts for column in values.T], axis=1)

    def nodes(self, count: int) -> Nodes:
        """One node for each of at most `count` cells: its mean on the line and the plane, and otherwise a member."""
        while len(self._labels) < count.bit_length():
            labels = self._labels[-1]
            offsets = self.points - self._means(labels, self.points)[labels]
            widest = self._means(labels, offsets**2).argmax(axis=1)[labels]
            self._labels.append(2 * labels + (offsets[np.arange(len(labels)), widest] > 0))
        labels = self._labels[count.bit_length() - 1]
        used = np.flatnonzero(sizes := np.bincount(labels))
        if self.points.shape[1] <= 2:
            points = self._means(labels, self.points)[used]
        else:
            points = self.points[np.unique(labels, return_index=True)[1]]
        return _with_moments(Nodes(points, sizes[used] / len(labels)), *self._moments)


def scatter(law: Law, replicate: int) -> Callable[[int], Nodes]:
    """Randomised nodes in any dimension: Sobol' points where the law allows, and otherwise stratified draws."""
    if not isinstance(law, Normal | Uniform):
        return Cells(draws(law, replicate, 2**13)).nodes

    def nodes(count: int) -> Nodes:
        cube, weights = stats.qmc.Sobol(law.dim, seed=replicate).random(count) + 2.0**-31, np.full(count, 1 / count)
        if isinstance(law, Uniform):
            return Nodes(law.lower + (law.upper - law.lower) * cube, weights)
        white = _with_moments(Nodes(special.ndtri(cube), weights), np.zeros(law.dim), np.eye(law.dim))
        return Nodes(law.mean + white.points @ law.factor.T, weights)

    return nodes
