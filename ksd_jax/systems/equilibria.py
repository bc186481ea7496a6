"""The stationary law of a system: exp(-beta (V + W * mu)) = Z mu, solved in float64 whatever JAX's setting."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import special
from scipy.sparse import linalg

from ksd_jax.fourier import Fourier
from ksd_jax.pytree import static
from ksd_jax.systems import forces, grids
from ksd_jax.systems.definitions import GradientFlow, KSDFlow, McKeanVlasov, System, as_system
from ksd_jax.systems.grids import Function, Grid
from ksd_jax.systems.laws import Histogram, Law, Uniform

_DEPTH = 36.0  # the box reaches to where the density is exp(-_DEPTH) of its peak
_FIRST_SIZE, _LAST_SIZE = {1: 96, 2: 40, 3: 24}, {1: 2**15, 2: 512, 3: 96}
_SAMPLING_SIZE = {1: 2**15, 2: 1024, 3: 160}
_TOLERANCE, _WORST_TOLERANCE = 1e-10, 2e-3
_REMEDY = "Pass initial=, such as Normal(0.0, 1.0) or a function (key, num_particles) -> particles."


class Equilibrium(Law):
    """A stationary law on a uniform grid. Every array is NumPy float64.

    Attributes:
        grid: The box, which holds the density down to exp(-36) of its peak, or is the torus.
        weights: The mass at each of `nodes`. Sums over them are accurate to about `error`.
        stability: The lowest eigenvalue of I + sigma beta G, capped at 1. The law is stable if it is positive.
        error: The change in the mean and the covariance, in units of the spread, on a finer grid.
    """

    grid: Grid
    weights: np.ndarray
    histogram: Histogram  # far finer than `grid`, to draw from
    stability: float = static()
    error: float = static()

    @property
    def dim(self) -> int:
        return len(self.grid.lower)

    @property
    def nodes(self) -> np.ndarray:
        return self.grid.nodes

    def draw(self, key: Array, count: int, dtype: Any) -> Array:
        return self.histogram.draw(key, count, dtype)

    def bind(self, dtype: Any, sizes: tuple[int, ...]) -> Law:
        return self.histogram


class _Problem(NamedTuple):
    """The free energy on one grid, in units of 1 / beta. The unknown is the field, beta W * mu."""

    confinement: np.ndarray
    convolve: Function

    def masses(self, field: np.ndarray) -> np.ndarray:
        return special.softmax(-self.confinement - field)

    def weakened(self, share: float) -> "_Problem":
        return _Problem(self.confinement, lambda masses: share * self.convolve(masses))

    def assess(self, field: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The masses, the residual of self-consistency, and the free energy."""
        masses = self.masses(field)
        induced = self.convolve(masses)
        free_energy = masses @ (induced / 2 - field) - special.logsumexp(-self.confinement - field)
        return masses, induced - field, free_energy

    def response(self, masses: np.ndarray, shift: float) -> linalg.LinearOperator:
        """shift I + sigma beta G, which acts on sqrt(masses) times a field."""
        root = np.sqrt(masses)
        project = lambda v: v - root * (root @ v)
        apply = lambda v: shift * v + project(root * self.convolve(root * project(v)))
        return linalg.LinearOperator((len(root),) * 2, lambda v: apply(v.ravel()), dtype=float)

    def relax(self, field: np.ndarray, descend: bool = True) -> np.ndarray:
        """Implicit steps of the relaxation, which lengthen into Newton's method while they make progress."""
        (masses, residual, energy), step = self.assess(field), 1.0 if descend else 1e3
        spread = lambda masses, r: np.sqrt(masses @ (r - masses @ r) ** 2)
        for _ in range(300):
            size, floor = spread(masses, residual), 1e-14 * (1 + masses @ np.abs(field))
            if size < 10 * floor and step > 1:
                break
            root, shift = np.sqrt(masses), 1 + 1 / step
            centred = root * (residual - masses @ residual)
            solution = linalg.minres(self.response(masses, shift), centred, rtol=1e-8, maxiter=200)[0]
            trial = field + (residual - self.convolve(root * solution)) / shift
            new = self.assess(trial)
            closer = spread(*new[:2]) < size
            if (new[2] < energy - 10 * floor and descend) or (closer and (new[2] < energy + 10 * floor or not descend)):
                field, (masses, residual, energy), step = trial, new, min(4 * step, 1e12)
            elif size < 1e4 * floor:
                break
            else:
                step /= 8
        else:
            raise ValueError(f"The search for the system's equilibrium did not converge. {_REMEDY}")
        return field + residual

    def softest_mode(self, field: np.ndarray) -> tuple[float, np.ndarray]:
        """The lowest eigenvalue of I + sigma beta G, and a change of the field along it of size one."""
        masses = self.masses(field)
        start = np.sqrt(masses) * np.random.default_rng(0).standard_normal(len(field))
        # Lanczos with full reorthogonalisation: the spectrum clusters at 1, where ARPACK would stall.
        operator, basis, images = self.response(masses, 0.0), [start / np.linalg.norm(start)], []
        for _ in range(40):
            images.append(vector := operator @ basis[-1])
            for _ in range(2):
                vector = vector - (np.array(basis) @ vector) @ np.array(basis)
            if np.linalg.norm(vector) <= 1e-12 * np.linalg.norm(images[0]):
                break
            basis.append(vector / np.linalg.norm(vector))
        span = np.array(basis[: len(images)])
        eigenvalues, vectors = np.linalg.eigh(span @ np.transpose(images))
        root, mode = np.sqrt(masses), vectors[:, 0] @ span
        direction = self.convolve(root * (mode - root * (root @ mode)))
        return min(1.0, 1 + eigenvalues[0]), direction / max(abs(eigenvalues[0]), 1.0)

    def settle(self, field: np.ndarray) -> Iterator[np.ndarray]:
        """The minima of the free energy below `field`: at a saddle, those on both sides."""
        pending = [field]
        for _ in range(12):
            field = self.relax(pending.pop())
            stability, direction = self.softest_mode(field)
            if stability > -1e-7:
                yield field
            else:
                pending += [field + direction / 2, field - direction / 2]
            if not pending:
                return

    def solve(self, nodes: np.ndarray, wells: np.ndarray, stable: bool) -> np.ndarray:
        """Start from the law without interaction and, if anything attracts, from a cluster in each well."""
        free = np.zeros(len(nodes))
        if not stable:
            for share in np.linspace(0, 1, 9)[1:]:  # follow the branch as the interaction is turned on
                free = self.weakened(share).relax(free, descend=False)
            return free
        fields = list(self.settle(free))
        if self.softest_mode(free)[0] < 1 - 1e-9:
            for node in {np.argmin(np.sum((nodes - well) ** 2, axis=1)) for well in wells}:
                fields += self.settle(self.convolve((np.arange(len(nodes)) == node).astype(float)))
        if not fields:
            raise ValueError(f"The search found no stable equilibrium of the system. {_REMEDY}")
        energies = np.array([self.assess(field)[2] for field in fields])
        ties = [f for f, e in zip(fields, energies, strict=True) if e <= energies.min() + 1e-6]
        return max(ties, key=lambda field: (self.masses(field) @ nodes).sum())  # of mirror images, the upper


def _distinct(points: np.ndarray, width: np.ndarray) -> np.ndarray:
    """The first few points that differ by a fair share of the width."""
    return points[np.sort(np.unique(np.round((points - points[0]) / width * 16), axis=0, return_index=True)[1])[:8]]


def _unconfined() -> ValueError:
    return ValueError(
        "The system has no equilibrium: its potential does not confine the particles in every direction (for "
        f"KSDFlow, the density does not decay). {_REMEDY}"
    )


def _first_box(confinement: Function, dim: int) -> tuple[Grid, np.ndarray]:
    """A box round every well of the confinement that holds mass, and the wells."""
    points, energies = grids.local_minima(confinement, dim)
    if not abs(energies[0]) < 1e15:
        raise _unconfined()
    points = points[energies < energies[0] + _DEPTH]
    lower, upper = grids.reach(confinement, points[:1], energies[0] + _DEPTH)
    if not np.isfinite(upper - lower).all():
        raise _unconfined()
    wells = _distinct(points, upper - lower)
    lower, upper = grids.reach(confinement, wells, energies[0] + _DEPTH)
    if not np.isfinite(upper - lower).all():
        raise _unconfined()
    return Grid(lower, upper, _FIRST_SIZE[dim]), wells


def _refit(grid: Grid, energy: np.ndarray) -> Grid | None:
    """A better box for this energy, or None if the mass fills the present one and stays inside it."""
    held = np.argwhere((energy <= energy.min() + _DEPTH).reshape(grid.shape))
    first, last, width = held.min(axis=0), held.max(axis=0), grid.upper - grid.lower
    below, above = first == 0, last == grid.size - 1
    if not (below | above).any() and (last - first > 0.7 * grid.size).all():
        return None
    margin = grid.spacing + 0.05 * (last - first) * grid.spacing
    lower = np.where(below, grid.lower - width / 4, grid.lower + first * grid.spacing - margin)
    upper = np.where(above, grid.upper + width / 4, grid.lower + (last + 1) * grid.spacing + margin)
    return Grid(lower, upper, grid.size)


def _change(old: tuple[Grid, np.ndarray], new: tuple[Grid, np.ndarray], periodic: bool) -> float:
    """How much the low moments of two laws on one box differ."""

    def moments(grid: Grid, masses: np.ndarray) -> np.ndarray:
        angles = 2 * np.pi * grid.nodes / (grid.upper - grid.lower)
        z = np.hstack([np.cos(angles), np.sin(angles)]) if periodic else (grid.nodes - centre) / scale
        return np.vstack([masses @ z, (masses * z.T) @ z, masses @ np.cos(2 * z)])

    centre = new[1] @ new[0].nodes
    scale = np.sqrt(new[1] @ (new[0].nodes - centre) ** 2) + new[0].spacing / 100
    unresolved = new[1].max() > 0.5  # all the mass on one node looks converged on any grid
    return np.inf if unresolved else float(np.abs(moments(*old) - moments(*new)).max())


def _on_grid(system: McKeanVlasov, dim: int, stable: bool) -> Equilibrium:
    with jax.enable_x64(True):
        dynamics = system.bind(dim, np.float64)
    beta, periodic = float(system.beta), system.period is not None

    def confinement(points: np.ndarray) -> np.ndarray:
        energy = np.zeros(len(points)) if dynamics.potential is None else grids.values(dynamics.potential, points)
        return np.where(np.isnan(energy), np.inf, beta * np.clip(energy, -1e250, None))

    def pose(grid: Grid) -> _Problem:
        energy = confinement(grid.nodes)
        if dynamics.interaction is None:
            return _Problem(energy - energy.min(), np.zeros_like)
        convolve = grids.convolution(dynamics.interaction, grid)
        if not np.isfinite(convolve(np.ones(len(energy)))).all():
            raise ValueError("The interaction is singular: it is not finite at every distance. Smooth it at zero.")
        return _Problem(energy - energy.min(), lambda masses: beta * convolve(masses))

    if periodic:
        grid = Grid(np.zeros(dim), np.asarray(dynamics.period), _FIRST_SIZE[dim])
        wells = _distinct(grids.local_minima(confinement, dim)[0] % grid.upper, grid.upper)
    else:
        grid, wells = _first_box(confinement, dim)

    best, error, previous, refits = None, np.inf, None, 0
    while grid.size <= _LAST_SIZE[dim]:
        try:
            problem = pose(grid)
        except grids.TooFine:
            break
        if dynamics.interaction is None:
            field = np.zeros(len(problem.confinement))
        elif previous is None or error > 1e-2:
            field = problem.solve(grid.nodes, wells, stable)
        else:
            field = problem.relax(previous[0].resample(previous[2], grid), stable)
        if not periodic and (box := _refit(grid, problem.confinement + field)):
            if (refits := refits + 1) > 30:
                raise _unconfined()
            grid, previous, error = box._replace(size=grid.size + refits // 8), None, np.inf
            continue
        current = grid, problem.masses(field), field, problem
        if previous is not None:
            best, error = previous, _change(previous[:2], current[:2], periodic)
            if error < _TOLERANCE:
                break
        grid, previous = grid._replace(size=int(1.5 * grid.size)), current
    if best is None or error > _WORST_TOLERANCE:
        raise ValueError(
            "No grid resolves the system's equilibrium: its tails are too heavy, or its features too narrow for its "
            f"extent. {_REMEDY}"
        )

    grid, masses, field, problem = best
    fine = grid._replace(size=_SAMPLING_SIZE[dim])
    cumulative = np.cumsum(special.softmax(-confinement(fine.nodes) - grid.resample(field, fine)))
    edges = tuple(np.linspace(grid.lower, grid.upper, fine.size + 1, axis=1))
    histogram = Histogram(edges, cumulative / cumulative[-1])
    return Equilibrium(grid, masses, histogram, float(problem.softest_mode(field)[0]), error)


def is_homogeneous(system: System) -> bool:
    """Whether the system is on a torus and looks the same from every point, so that the uniform law is stationary."""
    if not isinstance(system, GradientFlow | McKeanVlasov) or system.period is None or system.potential is not None:
        return False
    if getattr(system, "mean_field", None) is not None:
        return False
    if (rest := forces.without(system.interaction, Fourier)) is None:
        return True
    dim = system.dimension()
    x, y, shift = np.random.default_rng(0).random((3, 256, dim)) * system.period
    with jax.enable_x64(True):
        kernel = rest.bind(jax.ShapeDtypeStruct((dim,), np.float64))
    here, there = grids.pair_values(kernel, x, y), grids.pair_values(kernel, x + shift, y + shift)
    return bool(np.abs(here - there).max() <= 1e-9 * np.abs(here).max())


def equilibrium(system: System, *, stable: bool = True) -> Law:
    """The stationary law of the mean-field limit, with `sample(key, num_particles)` for independent draws.

    For `KSDFlow` it is the target. On a torus with no potential it is `Uniform`, also above the critical
    beta, where the fluctuation then grows. Otherwise it is an `Equilibrium`, which solves
    mu = exp(-beta (V + W * mu)) / Z on a grid that is refined until it no longer changes.

    Args:
        system: Any system with a stationary density.
        stable: Where there are several solutions, whether to take the stable one of lowest free energy.
            If not, take the one that continues the law without interaction, which keeps its symmetry.

    >>> law = equilibrium(McKeanVlasov(lambda x: x**2 / 2, lambda r: r**2 / 2, beta=2.0))
    >>> round(float(law.weights @ law.nodes[:, 0] ** 2), 9)
    0.25
    """
    dim = as_system(system).dimension()
    if isinstance(system, KSDFlow):
        log_density = system.log_density
        system.bind(dim, np.float32)  # so that an error names log_density
        system = McKeanVlasov(lambda x: -log_density(x))
    assert isinstance(system, GradientFlow | McKeanVlasov)
    if is_homogeneous(system):
        return Uniform(np.zeros(dim), system.period)
    if isinstance(system, GradientFlow):
        raise ValueError(f"A GradientFlow has no equilibrium density to start from. {_REMEDY}")
    if system.potential is None and system.period is None:
        raise ValueError(
            f"The system has no equilibrium: no potential confines it, and it is not on a torus. {_REMEDY}"
        )
    if dim not in _FIRST_SIZE:
        raise ValueError(f"An equilibrium is solved in up to three dimensions, and this system has {dim}. {_REMEDY}")
    return _on_grid(system, dim, stable)
