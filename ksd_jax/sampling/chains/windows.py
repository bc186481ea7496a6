"""The host loop of the chains, which runs windows of transitions until one passes the convergence tests.

The geometry is fixed within a window. A window that is stationary, and already has a fair share of the draws needed, is
extended. Any other window is discarded as burn-in: the geometry is refitted to its draws, and a longer window follows.
"""

from collections.abc import Sequence
from operator import itemgetter

import jax
import numpy as np

from ksd_jax.core import devices
from ksd_jax.core.budget import on_cpu
from ksd_jax.core.compiling import ahead, side_by_side
from ksd_jax.sampling import refusals
from ksd_jax.sampling.chains import ensemble, refit
from ksd_jax.sampling.chains.convergence import assess
from ksd_jax.sampling.chains.ensemble import ChainDraws, Ensemble, Model, WindowSetting
from ksd_jax.sampling.chains.funnel import Funnel
from ksd_jax.sampling.chains.kernels import Geometry, Positions
from ksd_jax.sampling.chains.metric import Metric, capacity
from ksd_jax.sampling.chains.run import ChainRun, SampleRequest, by_chain, joined
from ksd_jax.sampling.chains.sums import Standardiser, Sums
from ksd_jax.sampling.chains.tuning import Tuning, rescaled
from ksd_jax.sampling.density import CALLBACK_ERRORS, Density
from ksd_jax.sampling.settings import SETTINGS
from ksd_jax.target.whitening import Frame


def num_chains(density: Density, num_modes: int) -> int:
    """Enough chains for one batch of gradients to outweigh the cost of its dispatch. More would only add burn-in."""
    work, fewest, most = SETTINGS.cpu_chains if on_cpu() else SETTINGS.accelerator_chains
    fewest = max(fewest * min(num_modes, 4), 4 * devices.count())
    return int(max(min(2 ** int(np.log2(work / density.gradient_work)), most), fewest))


class Runner:
    """Runs the chains of one problem. Constructing it starts their compilation in the background."""

    def __init__(
        self, rng: np.random.Generator, model: Model, density: Density, num_modes: int, request: SampleRequest
    ) -> None:
        self.model, self.density, self.num_modes, self.request = model, density, num_modes, request
        self.dim, self.num_chains = model.target.layout.size, num_chains(density, num_modes)
        # Each thread runs one ensemble, with a seed of its own.
        self._seeds = rng.integers(2**32, size=(density.num_threads, 2), dtype=np.uint32)
        self._slots = max(4, request.pool_size(self.dim, model.num_observables) // self.num_chains)
        frames, points = [Frame.diagonal(np.zeros(self.dim), np.ones(self.dim))], np.zeros((self.num_chains, self.dim))
        blank = self.start(
            frames * num_modes, np.zeros(num_modes), points, points[:, 0], points, points[:, 0].astype(np.int32)
        )
        example = self._seeds[0], model, blank.setting, blank.ensembles[0], np.int32(0)
        self._advance = ahead(ensemble.advance, *example, quick=density.is_cheap)

    def init(self, frames: list[Frame], log_weights: np.ndarray, rng: np.random.Generator) -> ChainRun:
        """Draw initial points from the frames' Gaussians, and shrink those of very low density towards the centre."""
        metric = Metric.of(frames, log_weights)
        modes = rng.choice(len(frames), self.num_chains, p=metric.proposal).astype(np.int32)
        floor = self.density(metric.centres)[0][modes] - 2 * self.dim - 10
        z = rng.standard_normal((self.num_chains, self.dim))
        offsets = np.array([frames[k].scale * frames[k].stretch(row) for k, row in zip(modes, z, strict=True)])
        for shrinkage in [*np.full(60, 0.6), 0, 0]:
            values, scores = self.density(points := metric.centres[modes] + offsets)
            if not (low := values < floor).any():
                break
            offsets[low] *= shrinkage
        return self.start(frames, log_weights, points, values, scores, modes)

    def start(
        self, frames: list[Frame], log_weights: np.ndarray, *rows: np.ndarray, funnel: Funnel | None = None
    ) -> ChainRun:
        """Begin the first window, from chains with the given points, log-densities, scores and modes."""
        points, values = rows[:2]
        funnel = funnel or Funnel.identity(self.dim) if self.num_modes == 1 else None
        # The derived quantities are not standardised until the first window has measured their scales.
        others = np.zeros((len(points), self.model.num_observables - self.dim - 1))
        units = (Standardiser.of(np.column_stack(columns)) for columns in ((points, values), (points, others, values)))
        setting = WindowSetting(Geometry(Metric.of(frames, log_weights), funnel), *units)
        run = self._window(setting, rows, SETTINGS.first_window, Tuning.initial(self.num_modes, self.dim))
        is_dense = self.dim <= SETTINGS.dense_search_limit
        return run._replace(rank=min(capacity(self.dim), self.dim if is_dense else SETTINGS.least_rank))

    def _window(self, setting: WindowSetting, rows: Sequence[np.ndarray], length: int, tuning: Tuning) -> ChainRun:
        """Begin a window, from chains with the given points, log-densities, scores and modes."""
        (metric, funnel), (points, values, scores, modes) = setting.geometry, rows
        y, y_values, y_scores = (points, values, scores) if funnel is None else funnel.to_mapped(points, values, scores)
        preconditioned = np.zeros_like(points)
        for mode in np.unique(modes):
            preconditioned[modes == mode] = metric.frame(mode).precondition(y_scores[modes == mode])
        chains = Positions(points, values, scores, modes, y, y_values, y_scores, preconditioned)
        sums = Sums.zeros(self.num_chains, self.dim, self.model.num_observables, self.num_modes)
        size, zero = self.num_chains // len(self._seeds), np.int32(0)
        shares = (jax.tree.map(itemgetter(slice(k, k + size)), (chains, sums)) for k in range(0, len(points), size))
        ensembles = tuple(Ensemble(own, tuning, empty, zero, zero, np.full(self.dim, np.nan)) for own, empty in shares)
        observed = np.zeros((self.num_chains, self.model.num_observables), np.float32)
        pool = jax.tree.map(lambda row: row[None][:0], ChainDraws(points, values, scores, modes, observed))
        return ChainRun(setting, ensembles, sums, pool, 1, 0, 0, length).lengthened(length, self._slots)

    def advance(self, run: ChainRun, budget: int) -> ChainRun:
        """Take up to `budget` transitions, and run the convergence tests if they complete the window."""
        stop = run.length if run.earlier.transitions[0] else run.length // 2
        count = min(budget, stop - run.position)
        ensembles, draws = zip(*side_by_side(lambda k: self._take(run, k, count), len(run.ensembles)), strict=True)
        filled = slice(run.position // run.stride, (run.position + count) // run.stride)
        for rows, new in zip(run.pool, joined(draws, 1), strict=True):
            rows[filled] = new  # These rows are not yet part of `run.draws`, so an interrupt leaves `run` valid.
        run = run._replace(ensembles=ensembles, position=run.position + count)
        for group in ensembles:
            # Treating such a point as outside the support would cut off real mass.
            if not np.isnan(group.bad_point).all():
                raise refusals.nan_score(self.density, group.bad_point, run.chains.points)
        if run.position < run.length:
            return run.halved() if run.position == stop else run
        run = run._replace(assessment=assess(run, self.density, self.request))
        if run.assessment.accepted:
            return run
        if not run.assessment.extend:
            return self._next_window(run)
        work = (run.gradients - run.burn_in) * self.num_chains * self.density.gradient_work
        wanted = run.assessment.shortfall ** (1 if work < SETTINGS.cheap_work / 2 else SETTINGS.extension_power)
        growth = np.clip(1.1 * wanted, *SETTINGS.extension_growth)
        return run.halved().lengthened(int(np.ceil(run.length * growth)), self._slots)

    def _take(self, run: ChainRun, index: int, count: int) -> tuple[Ensemble, ChainDraws]:
        """Advance one ensemble by `count` transitions, and return it with the draws that the pool keeps."""
        group, parts = run.ensembles[index], []
        block = (
            1 if self.density.calls_out else ensemble.block_length(len(group.chains.values), self.model.num_observables)
        )
        for done in range(0, count, block):
            length = min(block, count - done)
            group, draws = self._block(self._seeds[index], run.setting, group, length)
            kept = np.arange(-(run.position + done + 1) % run.stride, length, run.stride)
            parts.append(ChainDraws(*(np.asarray(rows)[kept] for rows in draws)))
        return jax.tree.map(np.asarray, group), joined(parts)

    def _block(
        self, seed: np.ndarray, setting: WindowSetting, group: Ensemble, length: int
    ) -> tuple[Ensemble, ChainDraws]:
        """Make one compiled call. If the density raises an exception, retry with a new and shorter trajectory."""
        for _ in range(SETTINGS.retries * self.density.calls_out):
            try:
                return jax.block_until_ready(self._advance(seed, self.model, setting, group, np.int32(length)))
            except CALLBACK_ERRORS:
                shorter = group.tuning._replace(duration=0.7 * group.tuning.duration)
                group = group._replace(tuning=shorter, transitions=group.transitions + 1)
        return self._advance(seed, self.model, setting, group, np.int32(length))

    def _refitted(self, run: ChainRun, draws: ChainDraws) -> tuple[list[Frame], Funnel | None, int]:
        """The refitted frame of each mode, the funnel map, and the number of map fits to charge to the budget."""
        metric, funnel = run.setting.geometry
        frames = [metric.frame(mode) for mode in range(self.num_modes)]
        has_boundary = run.sums.boundary_hits.mean() > 0.01 * run.length
        if funnel is not None and not has_boundary:
            work = run.gradients * self.num_chains * self.density.gradient_work
            allowance = int(
                (4 * SETTINGS.cheap_work + SETTINGS.funnel_share * work) / (SETTINGS.funnel_work * self.dim)
            )
            funnel, frame, fits = refit.with_funnel(
                self.density, funnel, frames[0], draws, run.rank, allowance - run.funnel_fits
            )
            return [frame], funnel, fits * (1 if funnel.active else SETTINGS.failed_fits)
        for mode in np.flatnonzero(np.bincount(draws.modes) >= SETTINGS.fewest_fit_rows):
            old, own = None if funnel is not None and funnel.active else frames[mode], draws.modes == mode
            frames[mode] = refit.improved(old, draws.points[own], draws.scores[own], run.rank, has_boundary)
        return frames, funnel and Funnel.identity(self.dim), 0

    def _next_window(self, run: ChainRun) -> ChainRun:
        """Discard this window as burn-in, refit the geometry to its draws, and begin a longer one."""
        chains, recent = run.chains, jax.tree.map(lambda rows: rows[len(rows) // 4 :], run.draws)
        draws = by_chain(recent, self.num_modes * max(SETTINGS.fit_rows, 4 * run.rank))
        frames, funnel, fits = self._refitted(run, draws)
        for frame in frames if funnel is None or not funnel.active else ():
            refusals.check_proper(self.density, frame, chains.points)
        lean = [refit.without_costly_directions(frame, self.density.gradient_work) for frame in frames]
        old, new = run.setting.observable_units, Standardiser.of(draws.observed.astype(np.float64))
        setting = WindowSetting(
            Geometry(Metric.of(lean, run.setting.geometry.metric.log_weights), funnel),
            Standardiser.of(np.column_stack([draws.points, draws.values])),
            Standardiser(old.centre + old.scale * new.centre, old.scale * new.scale),
        )
        source = _replacements(recent, chains, setting.units, early=run.length <= SETTINGS.early_length)
        tuning = jax.tree.map(lambda *values: np.mean(values, axis=0), *(group.tuning for group in run.ensembles))
        _, rise, top = SETTINGS.accuracy
        tuning = tuning._replace(accuracy=np.minimum(tuning.accuracy + run.assessment.biased * rise, top))
        following = self._window(
            setting, [rows[source] for rows in chains[:4]], int(np.ceil(run.length * SETTINGS.window_growth)), tuning
        )
        tuning = rescaled(tuning, chains, following.chains)
        return following._replace(
            ensembles=tuple(
                after._replace(tuning=tuning, transitions=before.transitions, gradients=before.gradients)
                for before, after in zip(run.ensembles, following.ensembles, strict=True)
            ),
            windows=run.windows + 1,
            rank=max(refit.next_rank(frame, run.rank) for frame in frames),
            funnel_fits=run.funnel_fits + fits,
            burn_in=run.gradients,
            assessment=run.assessment._replace(adequate=False),
        )


def _replacements(draws: ChainDraws, chains: Positions, units: Standardiser, early: bool) -> np.ndarray:
    """For each chain, the index of the chain whose state it continues from: its own, unless it is stuck.

    A chain is stuck if its log-density stayed far below that of the others in its mode. In an `early` window it is also
    stuck if it has hardly moved, as after a start deep in the neck of a funnel. Later windows keep their slow chains,
    because a region of real mass that traps chains must make the convergence tests fail.
    """
    source = np.arange(len(chains.values))
    for mode in np.unique(chains.modes):
        here = np.flatnonzero(chains.modes == mode)
        low, high = np.quantile(chains.values[here], [0.25, 0.75])
        stuck = draws.values[:, here].max(axis=0) < low - 4 * (high - low) - 10
        if early:
            travel = np.sum(
                (np.diff(draws.points[:: 1 + len(draws.points) // 8, here], axis=0) / units.scale[:-1]) ** 2,
                axis=(0, 2),
            )
            stuck |= travel < 0.01 * np.quantile(travel, 0.75)
        if not stuck.all():
            source[here[stuck]] = np.resize(here[~stuck], stuck.sum())
    return source
