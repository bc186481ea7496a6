"""Stage 2: run an ensemble of chains, in blocks, until one block is evidence enough.

The frames are refitted between blocks. Each block is judged alone, and those before it are its burn-in.
"""

from typing import NamedTuple

import numpy as np

from ksd_jax.sampling import evidence, hmc, refusals
from ksd_jax.sampling.density import Density, Refusal
from ksd_jax.sampling.frames import Frame, Mixture
from ksd_jax.sampling.hmc import Chains
from ksd_jax.target.bounds import Bounds

_MAX_KEPT = 96  # draws stored for each chain in a block
BYTES_PER_COORDINATE = 100 * _MAX_KEPT  # of each chain: the draws and what is computed from them
_MIXED = 4.0  # effective draws for each chain, on every coordinate
_PRECISE = 40.0  # the same for the moments, after control variates: 10,000 draws in all for 256 chains
_ACCURACY = 0.8  # the mean acceptance probability that step sizes aim at
_WALL_RATE = 0.6  # the share of trajectories that may end outside the support before they are shortened
_EARLY = 64  # the longest block that still counts as the start
_MAX_LEAPFROGS = 256  # in a trajectory
_PRECISION_BUDGET, _MIXING_BUDGET = 25_000, 150_000  # in leapfrog steps, after which each goal is given up
_TRANSITION_COST = 6  # in the same unit
_HEMMED_IN = 0.5  # the caution below which walls are to blame, and `bounds` a better remedy than patience
_VIOLATION = 5.0  # of the Stein identity, in standard errors: the chains are missing part of the target


class Ensemble(NamedTuple):
    chains: Chains
    mixture: Mixture
    step_sizes: np.ndarray  # by mode
    width: float  # the chains' largest sd in their frames, which sets how long a trajectory lasts
    caution: float  # the share of that time that walls allow
    draws: Chains  # the block so far, with a leading axis over time
    wall_hits: np.ndarray  # in this block, by coordinate
    length: int  # of this block, in transitions
    position: int  # within it
    transitions: int
    leapfrogs: int
    effective_draws: float = 0.0  # positive once a block has been accepted
    moments: evidence.Moments = evidence.Moments(*[np.zeros(0)] * 5)


def _no_draws(chains: Chains) -> Chains:
    return Chains(*(array[None][:0] for array in chains))


def init(density: Density, mixture: Mixture, num_chains: int, rng: np.random.Generator) -> Ensemble:
    """Draw the chains from the frames, nearer to the centre wherever a frame overreaches."""
    count, dim = mixture.stacked.mean.shape
    modes = rng.choice(count, num_chains, p=mixture.proposal)
    floor = density(mixture.stacked.mean)[0][modes] - 2 * dim - 10
    z = rng.standard_normal((num_chains, dim))
    for shrinkage in [*np.full(60, 0.6), 0, 0]:
        points = mixture.by_mode(Frame.place, modes, z)
        chains = Chains(points, *density(points), modes)
        if not (low := chains.values < floor).any():
            break
        z[low] *= shrinkage
    return Ensemble(chains, mixture, np.full(count, dim**-0.25), 1.0, 1.0, _no_draws(chains), np.zeros(dim), 2, 0, 0, 0)


def step(density: Density, bounds: Bounds, state: Ensemble, rng: np.random.Generator) -> Ensemble:
    """One transition of every chain, and the verdict on the block if that ends it."""
    # A quarter period carries a Gaussian to an independent point. The jitter in step size spreads the rest.
    duration = np.pi / 2 * state.width * state.caution
    num_steps = int(
        np.clip(duration / np.median(state.step_sizes[state.chains.modes]) + rng.random(), 1, _MAX_LEAPFROGS)
    )
    chains, outcome = hmc.hamiltonian(density, state.mixture, state.chains, state.step_sizes, num_steps, rng)

    # With hundreds of chains behind each average, adapting to the end biases no single chain measurably.
    count, free = len(state.step_sizes), ~outcome.hit_wall
    surplus = np.bincount(chains.modes, (outcome.accuracy - _ACCURACY) * free, count)
    gaps = surplus / (np.bincount(chains.modes, free, count) + 8)
    step_sizes = np.minimum(state.step_sizes * np.exp(2 * gaps / (1 + state.position / 8)), duration)
    caution = min(1.0, state.caution * np.exp((_WALL_RATE - outcome.hit_wall.mean()) / (1 + state.position / 8)))
    wall_hits = state.wall_hits + np.abs(np.sum(np.sign(outcome.displacement[~free]), axis=0)) + (~free).any() * 1e-9
    if count > 1:
        chains = hmc.jump(density, state.mixture, chains, rng)

    draws, position = state.draws, state.position + 1
    if (state.length - position) % -(-state.length // _MAX_KEPT) == 0:
        draws = Chains(*(np.concatenate([kept, new[None]]) for kept, new in zip(draws, chains, strict=True)))
    state = state._replace(chains=chains, step_sizes=step_sizes, caution=caution, draws=draws, wall_hits=wall_hits)
    state = state._replace(position=position, transitions=state.transitions + 1, leapfrogs=state.leapfrogs + num_steps)
    return _judge(density, bounds, state, rng) if position == state.length else state


def pooled(draws: Chains) -> Chains:
    """Merge the axes over time and chains."""
    return Chains(*(array.reshape(-1, *array.shape[2:]) for array in draws))


def _refit(density: Density, state: Ensemble) -> tuple[Mixture, float]:
    pool = pooled(state.draws)
    frames, width = state.mixture.frames, 1.0
    for k, frame in enumerate(frames):
        if np.count_nonzero(here := pool.modes == k) >= 64:
            frames[k], spread = frame.refit(pool.points[here], pool.scores[here])
            refusals.check_proper(density, frames[k], state.chains.points)
            width = max(width, spread)
    return Mixture.of(frames, state.mixture.log_weights), width


def _rescue(state: Ensemble, rng: np.random.Generator) -> Chains:
    """Replace chains that spent the block far below the others in their mode, or early on, all but frozen.

    A start deep in the neck of a funnel would hold up the rest. Later blocks keep their slow chains,
    since a region that traps them and has real mass must fail the test of mixing.
    """
    chains, draws = state.chains, state.draws
    source = np.arange(len(chains.values))
    for mode, frame in enumerate(state.mixture.frames):
        if len(here := np.flatnonzero(chains.modes == mode)) == 0:
            continue
        low, high = np.quantile(chains.values[here], [0.25, 0.75])
        stranded = draws.values[:, here].max(axis=0) < low - 4 * (high - low) - 10
        if 8 <= state.length <= _EARLY:
            travel = frame.whiten(draws.points[:, here]).var(axis=0).sum(axis=-1)
            stranded |= travel < 0.01 * np.quantile(travel, 0.75)
        if not stranded.all():
            source[here[stranded]] = rng.choice(here[~stranded], stranded.sum())
    return Chains(*(array[source] for array in chains))


def _judge(density: Density, bounds: Bounds, state: Ensemble, rng: np.random.Generator) -> Ensemble:
    """Accept the block that just ended, or refit the frames and choose the length of the next."""
    mixture, width = _refit(density, state)
    state, chains = state._replace(mixture=mixture, width=width), state.chains
    mixing = evidence.mixing(state.draws)
    worst, growth, violation = mixing.draws_per_chain.min(), 1.4, np.zeros(1)
    effort = state.leapfrogs + _TRANSITION_COST * state.transitions
    affordable = lambda budget: (budget - effort) / effort * state.transitions / state.length
    if not mixing.is_stationary:
        refusals.check_tails(density, mixture.frames[0], chains.points, chains.values)
    elif worst < _MIXED:
        growth = 2 if worst < 1.3 else 1.4 * _MIXED / worst
    else:
        controls = None
        if len(mixture.frames) == 1 and not state.wall_hits.any() and evidence.score_is_faithful(density, *chains[:2]):
            controls = evidence.stein_controls(state.draws, mixture.frames[0])
            violation = evidence.identity_violation(controls)
        if violation.max() < _VIOLATION:
            moments = evidence.moments(bounds.constrain(state.draws.points), controls)
            precision = 1 / (len(chains.values) * np.mean(moments.errors**2, axis=1).max() + 1e-300)
            growth = min(1.3 * _PRECISE / precision, affordable(_PRECISION_BUDGET))
            if precision >= _PRECISE or growth < 1.3:
                refusals.check_tails(density, mixture.frames[0], chains.points, chains.values)
                effective = len(chains.values) * float(np.median(mixing.draws_per_chain[:-2]))
                return state._replace(effective_draws=effective, moments=moments)
    growth = min(growth, affordable(_PRECISION_BUDGET if state.caution < _HEMMED_IN else _MIXING_BUDGET))
    if growth < 1:
        raise _failure(density, state, mixing, violation)
    if state.length >= 4:
        chains = _rescue(state, rng)
    length = int(np.ceil(state.length * growth))
    return state._replace(
        chains=chains, draws=_no_draws(chains), wall_hits=0 * state.wall_hits, length=length, position=0
    )


def _failure(density: Density, state: Ensemble, mixing: evidence.Mixing, violation: np.ndarray) -> Refusal:
    """Name what kept the chains from mixing."""
    faults = -mixing.draws_per_chain[:-2] if mixing.is_stationary else mixing.drift[:-2]
    name = density.names[int(np.argmax(violation if violation.max() >= _VIOLATION else faults))]
    if state.caution < _HEMMED_IN:
        cause = (
            f"they keep running into a boundary, most of all along {refusals.leading(density.names, state.wall_hits)}. "
            "Declare it with `bounds=(lower, upper)`, or transform the constraint away"
        )
    elif mixing.draws_per_chain[-1] < _MIXED:
        cause = (
            f"they rarely pass between the {len(state.step_sizes)} modes, which differ in {name}, so the modes' "
            "weights are unknown. Sample each mode alone by `bounds=(lower, upper)`"
        )
    else:
        cause = (
            f"{name} is still drifting, or has a region that they cannot enter. Check that its prior is proper. If it "
            "is the scale of other parameters or is scaled by one, write the model in non-centred form"
        )
        cause += ". Declare any boundary with `bounds=(lower, upper)`" * bool(state.wall_hits.any())
    return Refusal(f"The chains did not mix in {state.leapfrogs:,} leapfrog steps: {cause}.", state.chains.points)
