"""Running the chains from the host, in windows, until one window is evidence enough.

The geometry is fixed within a window. At its end, a window that is stationary and has done a fair part of the work
is extended. Any other becomes burn-in: it improves the geometry, and a longer one follows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ksd_jax.core import devices
from ksd_jax.core.compiling import ahead, side_by_side
from ksd_jax.sampling import evidence, refusals
from ksd_jax.sampling.chains import ensemble, refit
from ksd_jax.sampling.chains.ensemble import Draws, Ensemble, Model, Setting
from ksd_jax.sampling.chains.funnel import Funnel
from ksd_jax.sampling.chains.kernels import Chains, Geometry
from ksd_jax.sampling.chains.metric import Metric, capacity
from ksd_jax.sampling.chains.sums import Sums, Units
from ksd_jax.sampling.chains.tuning import Tuning, rescaled
from ksd_jax.sampling.density import Density
from ksd_jax.sampling.settings import SETTINGS
from ksd_jax.target.whitening import Frame


def _joined(parts: Sequence[Any], axis: int = 0) -> Any:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis), *parts)


class Verdict(NamedTuple):
    """On the last window that was judged."""

    shortfall: float = np.inf  # how many times as long it would have to be
    bottleneck: int = 0  # the coordinate that mixes slowest, or d for the log-density, or d + 1 for the modes
    effective_draws: float = 0.0  # of the median coordinate
    adequate: bool = False  # whether particles from it would beat independent draws
    accepted: bool = False
    smooth: bool = False  # whether the Stein identity holds


class Run(NamedTuple):
    """All that the host keeps between compiled calls."""

    setting: Setting
    teams: tuple[Ensemble, ...]  # their sums start where `earlier` ends
    earlier: Sums
    pool: Draws  # (slots, chains, ...): every `stride`-th transition of the window
    stride: int
    position: int  # in the window
    length: int
    first_length: int  # before any extension
    windows: int = 0
    rank: int = 0  # of the next frame
    funnel_fits: int = 0
    burn_in: int = 0  # gradients of each chain before this window
    verdict: Verdict = Verdict()

    @property
    def chains(self) -> Chains:
        return _joined([team.chains for team in self.teams])

    @property
    def later(self) -> Sums:
        return _joined([team.sums for team in self.teams])

    @property
    def sums(self) -> Sums:
        return self.earlier.plus(self.later)

    @property
    def gradients(self) -> int:
        """Of each chain."""
        return int(np.mean([team.gradients for team in self.teams]))

    @property
    def draws(self) -> Draws:
        return jax.tree.map(lambda rows: rows[: self.position // self.stride], self.pool)


def by_chain(draws: Draws, limit: int) -> Draws:
    """About `limit` evenly spaced draws at most, as rows grouped by chain."""
    stride = -(-draws.values.size // limit)
    pick = lambda rows: rows[len(rows) - 1 :: -stride].swapaxes(0, 1).reshape(-1, *rows.shape[2:])
    return jax.tree.map(pick, draws)


class Runner:
    """The chains of one problem. Building it starts their compilation."""

    def __init__(self, rng: np.random.Generator, model: Model, density: Density, num_modes: int, num_particles: int) -> None:
        self.model, self.density, self.num_modes, self.num_particles = model, density, num_modes, num_particles
        self.dim = model.target.layout.size
        self.no_funnel = Funnel.identity(self.dim)
        self.gradient_cost = density.cost + SETTINGS.work_per_coordinate * self.dim + SETTINGS.work_per_gradient
        on_cpu = jax.default_backend() == "cpu"
        self.num_teams = density.num_threads
        work, fewest, most = SETTINGS.cpu_chains if on_cpu else SETTINGS.accelerator_chains
        count = np.clip(2 ** int(np.log2(work / self.gradient_cost)), fewest * (2 if num_modes > 1 else 1), most)
        self.num_chains = int(max(count, 4 * devices.count() * self.num_teams))
        self._seeds = rng.integers(2**32, size=(self.num_teams, 2), dtype=np.uint32)
        floats = 2 * self.dim + model.num_observables // 2
        draws = np.clip(SETTINGS.pool_floats // floats, *np.multiply(SETTINGS.pool_per_particle, max(num_particles, 256)))
        self._slots = 2 * max(2, int(draws) // (2 * self.num_chains))

        frames, points = [Frame.diagonal(np.zeros(self.dim), np.ones(self.dim))] * num_modes, np.zeros((self.num_chains, self.dim))
        blank = self._start(frames, np.zeros(num_modes), points, points[:, 0], points, np.zeros(len(points), np.int32))
        self.blank = blank  # it has the structure of every `Run`
        self._advance = ahead(ensemble.advance, self._seeds[0], model, blank.setting, blank.teams[0], np.int32(0), quick=density.is_cheap)

    def _start(self, frames: list[Frame], log_weights: np.ndarray, *rows: np.ndarray) -> Run:
        points, values = rows[:2]
        funnel = self.no_funnel if self.num_modes == 1 else None
        others = np.zeros((len(points), self.model.num_observables - self.dim - 1))
        units = (Units.of(np.column_stack(columns)) for columns in ((points, values), (points, others, values)))
        setting = Setting(Geometry(Metric.of(frames, log_weights), funnel), *units)
        zero, tuning = np.int32(0), Tuning.initial(self.num_modes, self.dim)
        teams = [Ensemble(None, tuning, None, zero, zero, np.full(self.dim, np.nan))] * self.num_teams  # type: ignore[arg-type]
        rank = min(capacity(self.dim), self.dim if self.dim <= SETTINGS.dense_search_limit else SETTINGS.least_rank)
        return self._window(setting, teams, rows, SETTINGS.first_window)._replace(rank=rank)

    def _window(self, setting: Setting, teams: Sequence[Ensemble], rows: Sequence[np.ndarray], length: int) -> Run:
        """A new window from chains at the given points, values, scores and modes."""
        (metric, funnel), modes = setting.geometry, rows[3]
        mapped = rows[:3] if funnel is None else funnel.release(*rows[:3])
        pulls = np.zeros_like(rows[0])
        for mode in np.unique(modes):
            pulls[modes == mode] = metric.frame(mode).precondition(mapped[2][modes == mode])
        chains, size = Chains(*rows, *mapped, pulls), self.num_chains // self.num_teams  # type: ignore[call-arg]
        share = lambda k: jax.tree.map(lambda array: array[k * size : (k + 1) * size], chains)
        teams = tuple(team._replace(chains=share(k), sums=self._no_sums(size)) for k, team in enumerate(teams))
        example = Draws(*rows, np.zeros((self.num_chains, self.model.num_observables), np.float32))  # type: ignore[call-arg]
        pool = jax.tree.map(lambda row: row[None][:0], example)
        return self._lengthened(Run(setting, teams, self._no_sums(self.num_chains), pool, 1, 0, 0, length), length)

    def _no_sums(self, count: int) -> Sums:
        return Sums.zeros(count, self.dim, self.model.num_observables, self.num_modes)

    def _lengthened(self, run: Run, length: int) -> Run:
        """Make room in the pool, thinning what it holds if need be."""
        thinning = -(-length // (run.stride * self._slots))

        def regrown(rows: np.ndarray) -> np.ndarray:
            kept, room = rows[thinning - 1 :: thinning], np.zeros((length // (run.stride * thinning), *rows.shape[1:]), rows.dtype)
            room[: len(kept)] = kept
            return room

        return run._replace(pool=jax.tree.map(regrown, run.draws), stride=run.stride * thinning, length=length)

    def init(self, frames: list[Frame], log_weights: np.ndarray, rng: np.random.Generator) -> Run:
        """Draw the chains from the frames, nearer to the centre wherever a frame overreaches."""
        metric = Metric.of(frames, log_weights)
        modes = rng.choice(len(frames), self.num_chains, p=metric.proposal).astype(np.int32)
        floor = self.density(metric.centres)[0][modes] - 2 * self.dim - 10
        z = rng.standard_normal((self.num_chains, self.dim))
        for shrinkage in [*np.full(60, 0.6), 0, 0]:
            points = np.array([frames[mode].place(row) for mode, row in zip(modes, z, strict=True)])
            values, scores = self.density(points)
            if not (low := values < floor).any():
                break
            z[low] *= shrinkage
        return self._start(frames, log_weights, points, values, scores, modes)

    def advance(self, run: Run, budget: int) -> Run:
        """Take up to `budget` transitions, and judge the window if they end it."""
        half = run.length // 2 if not run.earlier.transitions[0] else run.length
        count = min(budget, half - run.position)
        teams, draws = zip(*side_by_side(lambda k: self._take(run, k, count), self.num_teams), strict=True)
        filled = slice(run.position // run.stride, (run.position + count) // run.stride)
        for rows, new in zip(run.pool, _joined(draws, 1), strict=True):
            rows[filled] = new  # beyond what `run` holds, so an interruption spoils nothing
        run = run._replace(teams=teams, position=run.position + count)
        for team in teams:
            if not np.isnan(team.bad_point).all():  # treating this as a wall would cut real mass off
                raise refusals.nan_score(self.density, team.bad_point, run.chains.points)
        if run.position == run.length:
            return self._judge(run)
        return self._closed(run) if run.position == half else run

    def _take(self, run: Run, index: int, count: int) -> tuple[Ensemble, Draws]:
        """One team's next transitions, and those of their draws that the pool keeps."""
        team, parts = run.teams[index], []
        block = ensemble.block_length(len(team.chains.values), self.model.num_observables)
        for done in range(0, count, block):
            length = min(block, count - done)
            team, draws = self._advance(self._seeds[index], self.model, run.setting, team, np.int32(length))
            kept = np.arange(-(run.position + done + 1) % run.stride, length, run.stride)
            parts.append(Draws(*(np.asarray(rows)[kept] for rows in draws)))
        return jax.tree.map(np.asarray, team), _joined(parts)

    def _closed(self, run: Run) -> Run:
        """Count all transitions so far as the earlier ones."""
        teams = tuple(team._replace(sums=self._no_sums(len(team.chains.values))) for team in run.teams)
        return run._replace(teams=teams, earlier=run.sums)

    def _judge(self, run: Run) -> Run:
        """Accept the window, extend it, or start a longer one in a better geometry."""
        sums, mixing = run.sums, evidence.mixing(run.earlier, run.later)
        fewest, stationary = mixing.effective_draws.min(), mixing.drift.max() < 1
        needed = np.multiply(SETTINGS.draws_per_particle, max(self.num_particles, 256))
        unmixed = np.max(np.maximum(needed, SETTINGS.draws_per_chain * self.num_chains) / [fewest, np.median(mixing.effective_draws[:-2])])
        slowest = np.argmin(mixing.effective_draws) if stationary else np.argmax(mixing.drift)
        verdict = Verdict(unmixed, int(slowest), min(float(np.median(mixing.effective_draws[:-2])), sums.transitions.sum()))
        settled = stationary and run.windows >= SETTINGS.least_windows
        settled &= fewest >= SETTINGS.draws_per_chain / 2 * self.num_chains
        spent = (run.gradients - run.burn_in) * self.num_chains
        allowed = SETTINGS.gradient_limit(self.gradient_cost) * max(1, self.num_particles / 256)
        violation = np.zeros(1)
        if settled:
            smooth = self.num_modes == 1 and not sums.walls.any()
            smooth = smooth and (run.verdict.smooth or evidence.score_is_faithful(self.density, run.chains))
            violation = evidence.identity_violation(sums, self.dim) if smooth else violation
            settled, verdict = violation.max() < 1, verdict._replace(smooth=smooth)
        if settled:
            moments = evidence.moments(sums, run.setting.geometry, run.draws, verdict.smooth)
            gain = max(1, self.num_particles / 256)
            required = gain * (evidence.error_bound(moments, self.dim) / SETTINGS.error_bound) ** 2
            required = max(required, gain * (moments.errors[0, : self.dim].max() / SETTINGS.worst_error) ** 2)
            wished = gain * (evidence.errors(moments, self.dim).max() / SETTINGS.error_if_cheap) ** 2
            cheap = SETTINGS.cheap_work / (spent * self.gradient_cost)
            shortfall = max(unmixed, min(required, allowed / 4 / spent), min(wished, cheap / 1.2))
            verdict = verdict._replace(shortfall=shortfall, adequate=bool(fewest > needed[0]))
            if shortfall <= 1:
                refusals.check_tails(self.density, run.chains)
                return run._replace(verdict=verdict._replace(accepted=True))
        elif run.windows >= SETTINGS.least_windows and (not stationary or run.length > SETTINGS.early_length):
            refusals.check_tails(self.density, run.chains)
        if self.debug: print(f"   w{run.windows} len {run.length} grads {run.gradients} ess {fewest:.0f}/{verdict.effective_draws:.0f} slow {verdict.bottleneck} drift {mixing.drift.max():.2f} viol {violation.max():.2f} smooth {verdict.smooth} short {verdict.shortfall:.2f} eps {run.teams[0].tuning.step_sizes[0]:.3f} dur {run.teams[0].tuning.duration:.2f} rank {np.sum(run.setting.geometry.metric.stretches!=1)}/{run.rank} funnel {None if (f:=run.setting.geometry.funnel) is None or not f.active else (bool(f.rotated), f.hypers.argmax(1)[f.hypers.any(1)].tolist())} t {__import__('time').time()%100:.3f}")
        if spent * max(unmixed, 4 * (not settled)) > allowed and run.gradients * self.num_chains > allowed / 16:
            raise refusals.unmixed(self.density, run.chains.points, sums, mixing, violation, run.gradients)
        in_proportion = run.length * verdict.shortfall <= SETTINGS.longest_extension * run.first_length
        if settled and (in_proportion or verdict.shortfall < 2):
            growth = np.clip(1.1 * verdict.shortfall, 1.2, SETTINGS.largest_growth)
            return self._lengthened(self._closed(run), int(np.ceil(run.length * growth)))._replace(verdict=verdict)
        return self._next_window(run, more_care=violation.max() >= 1)._replace(verdict=verdict._replace(adequate=False))
    debug = False

    def _next_window(self, run: Run, more_care: bool) -> Run:
        (metric, funnel), chains, has_walls = run.setting.geometry, run.chains, run.sums.walls.mean() > 0.01 * run.length
        recent = jax.tree.map(lambda rows: rows[len(rows) // 4 :], run.draws)
        draws = by_chain(recent, self.num_modes * max(SETTINGS.fit_rows, 4 * run.rank))
        frames, fits = [metric.frame(mode) for mode in range(self.num_modes)], 0
        if funnel is not None and not has_walls:
            credit = 2 * SETTINGS.cheap_work + SETTINGS.funnel_share * run.gradients * self.num_chains * self.gradient_cost
            allowance = int(credit / (SETTINGS.funnel_work * self.dim)) - run.funnel_fits
            funnel, frames[0], fits = refit.with_funnel(self.density, funnel, frames[0], draws, run.rank, allowance)
        else:
            for mode in np.flatnonzero(np.bincount(draws.modes) >= SETTINGS.fewest_fit_rows):
                old = None if funnel is not None and funnel.active else frames[mode]
                own = draws.modes == mode
                frames[mode] = refit.improved(old, draws.points[own], draws.scores[own], run.rank, has_walls)
            funnel = funnel and self.no_funnel
        for frame in frames if funnel is None or not funnel.active else ():
            refusals.check_proper(self.density, frame, chains.points)

        old, new = run.setting.observable_units, Units.of(draws.observed.astype(np.float64))
        units = Units.of(np.column_stack([draws.points, draws.values]))
        observable_units = Units(old.centre + old.scale * new.centre, old.scale * new.scale)
        setting = Setting(Geometry(Metric.of(frames, metric.log_weights), funnel), units, observable_units)
        source = _replacements(recent, chains, units, early=run.length <= SETTINGS.early_length)
        length = int(np.ceil(run.length * SETTINGS.window_growth))
        following = self._window(setting, run.teams, [rows[source] for rows in chains[:4]], length)

        tuning = rescaled(jax.tree.map(lambda *values: np.mean(values, axis=0), *(t.tuning for t in run.teams)), chains, following.chains)
        tuning = tuning._replace(accuracy=np.minimum(tuning.accuracy + more_care * SETTINGS.accuracy[1], SETTINGS.accuracy[2]))
        teams = tuple(team._replace(tuning=tuning) for team in following.teams)
        rank = max(refit.next_rank(frame, run.rank) for frame in frames)
        return following._replace(teams=teams, windows=run.windows + 1, rank=rank, burn_in=run.gradients, funnel_fits=run.funnel_fits + fits)


def _replacements(draws: Draws, chains: Chains, units: Units, early: bool) -> np.ndarray:
    """For each chain, itself or another, if it stayed far below the others in its mode or, early on, all but frozen.

    A start deep in the neck of a funnel would hold up the rest. Later windows keep their slow chains, since a region
    that traps them and has real mass must fail the test of mixing.
    """
    source = np.arange(len(chains.values))
    for mode in np.unique(chains.modes):
        here = np.flatnonzero(chains.modes == mode)
        low, high = np.quantile(chains.values[here], [0.25, 0.75])
        stranded = draws.values[:, here].max(axis=0) < low - 4 * (high - low) - 10
        if early:
            travel = np.sum((np.diff(draws.points[:: 1 + len(draws.points) // 8, here], axis=0) / units.scale[:-1]) ** 2, axis=(0, 2))
            stranded |= travel < 0.01 * np.quantile(travel, 0.75)
        if not stranded.all():
            source[here[stranded]] = np.resize(here[~stranded], stranded.sum())
    return source
