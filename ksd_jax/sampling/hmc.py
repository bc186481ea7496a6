"""One transition of many Markov chains: Hamiltonian Monte Carlo within a mode, then a jump between modes.

The chains live on pairs (x, mode), with density target(x) share(mode | x). Both moves leave it
invariant whatever the frames are, so a poor frame costs time and never accuracy.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ksd_jax.core.pytree import select
from ksd_jax.sampling import refusals
from ksd_jax.sampling.density import Density
from ksd_jax.sampling.frames import Frame, Mixture, transform
from ksd_jax.target.density import Target

_JITTER = 0.2  # the scale of the logistic distribution of a log step size
_PLAUSIBLE = 10.0  # a trajectory whose energy has risen by less than this is still where the mass is


class Chains(NamedTuple):
    points: np.ndarray
    values: np.ndarray
    scores: np.ndarray
    modes: np.ndarray


class Outcome(NamedTuple):
    accuracy: np.ndarray  # each chain's acceptance probability from the energy error alone
    hit_wall: np.ndarray  # whether it ran out of the support with its energy intact
    displacement: np.ndarray  # how far it tried to move


@jax.jit
def _leapfrog(
    target: Target, scales: Array, chains: Chains, momenta: Array, step_sizes: Array, num_steps: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Integrate in each chain's own frame. A chain stops at the first point that is not finite."""

    def apply(blocks: Array, rows: ArrayLike) -> Array:
        if len(blocks) == 1:
            return transform(blocks[0], rows)
        return jax.vmap(transform, (0, None))(blocks, rows)[chains.modes, jnp.arange(len(momenta))]

    def step(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        points, values, _, momenta, forces, _ = carry
        half = momenta + step_sizes[:, None] / 2 * forces
        moved = points + step_sizes[:, None] * apply(scales, half)
        new_values, new_scores = target.evaluate(moved)
        new_forces = apply(scales.mT, new_scores)
        energy = jnp.sum(momenta**2, axis=1) / 2 - values
        new = moved, new_values, new_scores, half + step_sizes[:, None] / 2 * new_forces, new_forces, energy
        return jax.vmap(select)(jnp.isfinite(energy), new, carry)

    start = *chains[:3], momenta, apply(scales.mT, chains.scores), jnp.zeros(len(momenta))
    points, values, scores, momenta, _, last_energy = lax.fori_loop(0, num_steps, step, start)
    return points, values, scores, momenta, last_energy


def _log_damping(mixture: Mixture, modes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """How much smaller steps must be at each point. A score far above its usual size means high curvature."""
    squares = np.sum(mixture.by_mode(Frame.whiten_scores, modes, scores) ** 2, axis=1)
    return -np.log1p((squares / (3 * scores.shape[1] + 6)) ** 2) / 4


def _logistic(x: np.ndarray) -> np.ndarray:
    return -np.logaddexp(0, x) - np.logaddexp(0, -x)


def _accept(log_ratio: np.ndarray, new: Chains, old: Chains, rng: np.random.Generator) -> Chains:
    accepted = -rng.standard_exponential(len(log_ratio)) < log_ratio  # NaN rejects
    return Chains(*(np.where(accepted, a.T, b.T).T for a, b in zip(new, old, strict=True)))


def _log_share(mixture: Mixture, chains: Chains) -> np.ndarray:
    return mixture.log_shares(chains.points)[np.arange(len(chains.modes)), chains.modes]


def hamiltonian(
    density: Density, mixture: Mixture, chains: Chains, step_sizes: np.ndarray, num_steps: int, rng: np.random.Generator
) -> tuple[Chains, Outcome]:
    """One trajectory for each chain, with `step_sizes` by mode.

    Each chain draws its step size around a value that depends on its position, so that it can enter
    and leave the neck of a funnel. The acceptance ratio corrects for that (Bou-Rabee, Carpenter and
    Marsden 2024, Gibbs self-tuning).
    """
    momenta = rng.standard_normal(chains.points.shape)
    jitter = rng.logistic(size=len(momenta))
    damping = _log_damping(mixture, chains.modes, chains.scores)
    sizes = step_sizes[chains.modes] * np.exp(damping + _JITTER * jitter)
    outputs = _leapfrog(density.target, mixture.stacked.scale, chains, momenta, sizes, num_steps)
    points, values, scores, final_momenta, last_energy = map(np.asarray, outputs)
    proposed = Chains(points, values, scores, chains.modes)

    energy = np.sum(momenta**2, axis=1) / 2 - chains.values
    error = np.sum(final_momenta**2, axis=1) / 2 - values - energy
    error = np.where(np.isfinite(error), error, np.inf)
    faulty = np.isfinite(values) & ~np.isfinite(scores).all(axis=1) & (-values < energy + _PLAUSIBLE)
    if faulty.any():  # treating this as a wall would cut real mass off
        raise refusals.nan_score(density, points[np.argmax(faulty)], chains.points)
    reverse_jitter = jitter + (damping - _log_damping(mixture, chains.modes, scores)) / _JITTER
    log_ratio = -error + _logistic(reverse_jitter) - _logistic(jitter)
    log_ratio += _log_share(mixture, proposed) - _log_share(mixture, chains)
    hit_wall = ~np.isfinite(values) & (np.abs(last_energy - energy) < _PLAUSIBLE)
    outcome = Outcome(np.exp(-np.maximum(error, 0)), hit_wall, points - chains.points)
    return _accept(log_ratio, proposed, chains, rng), outcome


def jump(density: Density, mixture: Mixture, chains: Chains, rng: np.random.Generator) -> Chains:
    """Propose the same whitened point in another mode. This is what gives modes their true weights."""
    shares = mixture.log_shares(chains.points)
    chains = chains._replace(modes=np.argmax(shares + rng.gumbel(size=shares.shape), axis=1))
    modes = rng.choice(shares.shape[1], len(shares), p=mixture.proposal)
    points = mixture.by_mode(Frame.place, modes, mixture.by_mode(Frame.whiten, chains.modes, chains.points))
    proposed = Chains(points, *density(points), modes)
    offsets = np.array([frame.log_volume for frame in mixture.frames]) - np.log(mixture.proposal)
    new, old = (c.values + _log_share(mixture, c) + offsets[c.modes] for c in (proposed, chains))
    return _accept(new - old, proposed, chains, rng)
