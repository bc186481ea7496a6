"""The search for modes, and densities that are unsafe far from their mass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import targets
from jax.experimental.ode import odeint
from oracles import approx, standard_normal

import ksd_jax as kj
from ksd_jax.core.interpreting import with_bounded_loops
from ksd_jax.core.tracing import lift
from ksd_jax.sampling import warm_start
from ksd_jax.sampling.density import Density, unconstrained
from ksd_jax.sampling.search import modes

KEY = jax.random.key(0)


@pytest.mark.slow
def test_among_hundreds_of_maxima_a_period_is_found_on_every_key():
    rng = np.random.default_rng(3)
    times = np.sort(rng.uniform(0, 150, 25))
    signal = 15 * np.cos(2 * np.pi * times / 4.7 + 2) + rng.normal(0, 3, 25)

    def log_density(p):
        angles = 2 * jnp.pi * times / p["period"]
        fitted = p["c"][0] * jnp.sin(angles) + p["c"][1] * jnp.cos(angles)
        return standard_normal((signal - fitted) / 3) + standard_normal(p["c"] / 30) - jnp.log(p["period"])

    grid = np.linspace(4.6, 4.8, 4001)  # the amplitudes integrate out
    design = np.stack([f(2 * np.pi * times / grid[:, None]) for f in (np.sin, np.cos)], axis=-1)
    covariances = 9 * np.eye(25) + 900 * design @ design.mT
    logs = -(np.linalg.solve(covariances, signal) @ signal + np.linalg.slogdet(covariances)[1]) / 2 - np.log(grid)
    weights = np.asarray(jax.nn.softmax(logs))
    sd, bounds = np.cov(grid, aweights=weights, ddof=0) ** 0.5, ({"period": 1, "c": None}, {"period": 80, "c": None})
    for seed, start in enumerate([2.0, 9.0, 20.0, 40.0, 60.0]):
        result = kj.sample(log_density, {"period": start, "c": np.zeros(2)}, key=jax.random.key(seed), bounds=bounds)
        assert result.particles["period"].mean() == approx(weights @ grid, abs=sd / 16)


def test_a_ring_is_one_mode():
    result = kj.sample(lambda x: -((jnp.linalg.norm(x) - 4) ** 2) / 0.05, np.ones(2), key=KEY)
    assert result.diagnostics["modes"] == 1
    turns = np.exp(1j * np.arctan2(*np.asarray(result.particles).T))
    assert max(abs(np.mean(turns**k)) for k in (1, 2, 3)) < 256**-0.5


def test_further_starts_reveal_a_mode_that_no_search_can_see():
    target = targets.mixture([1, 3], [[0, 0], [4e3, -3e3]], [1, 0.01], [0, 0])
    result = kj.sample(target.log_density, target.start, key=KEY, starts=[[4e3, -3e3 + 0.1], [1.0, 1.0]])
    assert result.diagnostics["modes"] == 2
    assert np.mean(result.particles[:, 0] > 100) == approx(0.75, abs=(0.75 * 0.25 / 256) ** 0.5)
    with pytest.raises(ValueError, match="starts must hold points like"):
        kj.sample(target.log_density, target.start, key=KEY, starts=[4e3, -3e3])


def test_loops_are_bounded_at_every_depth():
    def function(x):
        halve = lambda x: jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
        step = lambda total, factor: (total + jax.lax.cond(factor > 1, jax.jit(halve), jnp.sin, factor * x), total)
        return jax.lax.scan(step, 0.0 * x, jnp.array([0.5, 3.0, 5.0]), reverse=True)

    bounded = jax.jit(with_bounded_loops)
    found = bounded(lift(function, np.float64(0)), 10, np.float64(7))
    jax.tree.map(np.testing.assert_array_equal, found, function(np.float64(7)))
    assert np.isnan(bounded(lift(function, np.float64(0)), 10, np.float64(np.inf))[0])


@pytest.mark.slow
def test_an_adaptive_solver_that_never_returns_from_far_away_is_sampled():
    times, grid = np.linspace(0, 2, 6), np.linspace(-4, 4, 4001)
    fit = lambda path, log_rate: -jnp.sum((path - np.exp(-times)) ** 2, axis=-1) / 0.05 - log_rate**2 / 2
    solved = lambda log_rate: odeint(lambda y, _, rate: -rate * y, 1 + 0 * log_rate, times, jnp.exp(log_rate))
    particles = kj.sample(lambda log_rate: fit(solved(log_rate), log_rate), 1.0, key=KEY).particles
    weights = jax.nn.softmax(fit(np.exp(-np.exp(grid)[:, None] * times), grid))
    assert particles.mean() == approx(weights @ grid, abs=np.cov(grid, aweights=weights) ** 0.5 / 50)


@pytest.mark.slow
def test_a_density_that_raises_far_from_the_mass_is_sampled_and_one_that_raises_at_the_start_is_not():
    def check(x):
        if np.abs(x).max() > 8:
            raise RuntimeError("The solver gave up.")
        return np.zeros(x.shape[:-1], np.float32)

    def log_density(x):
        zero = jax.ShapeDtypeStruct((), np.float32)
        return standard_normal(x) + jax.pure_callback(check, zero, jax.lax.stop_gradient(x), vmap_method="expand_dims")

    particles = kj.sample(log_density, np.ones(2), key=KEY).particles
    assert np.all(targets.error_ratios(particles, targets.gaussian(2).draw) < 1)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="gave up"):
        kj.sample(log_density, np.full(2, 9.0), key=KEY)


@pytest.mark.slow
def test_a_stiff_path_is_not_explained_as_noise():
    """The Lorenz system with unknown scales, from zero, where plain maximisation explains all the data as noise."""
    velocity = lambda a, b, c: jnp.stack([10 * (b - a), a * (28 - c) - b, a * b - 8 / 3 * c], axis=-1)
    rng, path = np.random.default_rng(0), [np.array([1.0, 0.5, 0.0])]
    for _ in range(24):
        path.append(path[-1] + 0.02 * np.asarray(velocity(*path[-1])) + 0.02 * rng.normal(size=3))
    observed = np.array(path)[:, 0] + 0.7 * rng.normal(size=25)

    def log_density(p):
        (innovation, noise), x = p["log_scales"], p["path"]
        kicks = (x[1:] - x[:-1] - 0.02 * velocity(*x[:-1].T)) / 0.02**0.5
        fit = standard_normal(kicks / jnp.exp(innovation)) + standard_normal((observed - x[:, 0]) / jnp.exp(noise))
        return fit - 72 * innovation - 25 * noise + standard_normal(p["log_scales"] + 1) + standard_normal(x[0])

    result = kj.sample(log_density, {"log_scales": np.zeros(2), "path": np.zeros((25, 3))}, key=KEY)
    assert abs(result.particles["log_scales"][:, 1].mean() - np.log(0.7)) < 3.5 / 50**0.5


@np.errstate(all="ignore")  # as in `sample`
def test_a_narrower_mode_between_two_others_is_found_on_every_key():
    centres = np.zeros((3, 10))
    centres[1:, :2] = [[13.5, 11], [27, 0]]
    mixture = targets.mixture([1, 1, 1], centres, [1.26, 1.03, 1.26], centres[0])
    target = targets.mapped(mixture, np.linalg.qr(np.random.default_rng(0).normal(size=(10, 10)))[0], np.full(10, 3.0))
    layout, dtype, box, starts, _ = warm_start.read(target.start, None, None)
    density = Density(unconstrained(target.log_density, layout, box, dtype).target)
    for rng in map(np.random.default_rng, range(30)):
        search = modes.Search.begin(starts)
        while not search.finished:
            search = modes.advance(density, search, rng)
        assert len(modes.significant(search.modes)) == 3


def test_evaluations_do_not_depend_on_the_number_of_threads():
    layout, dtype, box, *_ = warm_start.read(np.zeros(7), None, None)
    density = Density(unconstrained(lambda x: jnp.sum(3 * x - jnp.exp(x)), layout, box, dtype).target)
    points = np.random.default_rng(0).normal(size=(1001, 7))
    alone = density(points)
    density._batch_seconds = 1.0  # as for a slow density
    for actual, expected in zip(density(points), alone, strict=True):
        np.testing.assert_array_equal(actual, expected)
    np.testing.assert_allclose(alone[1], 3 - np.exp(points), atol=1e-13)
