from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import targets
from oracles import approx, cloud, standard_normal
from scipy import optimize

import ksd_jax as kj
from ksd_jax.descent import lbfgs

KERNEL, START = kj.Gaussian(1.0), cloud(30, 2)


def descend(particles=START, **options):
    return kj.descend(standard_normal, particles, **{"kernel": KERNEL} | options)


def test_sgd_is_algorithm_1():
    result = descend([-1.0, 0.5, 2.0], optimizer=optax.sgd(0.1 / 2), max_steps=1, trajectory=True)
    np.testing.assert_allclose(
        result.particles, [-0.985384882028164, 0.4827208831231707, 1.9786593996688273], atol=1e-12
    )
    np.testing.assert_array_equal(result.trajectory, [[-1.0, 0.5, 2.0], result.particles])
    assert result.history[0] == approx(0.40081956176536065, abs=1e-12)
    assert (result.status, result.num_steps) == (kj.Status.STEP_LIMIT, 1)


def test_lbfgs_converges_to_a_minimum_that_scipy_cannot_improve():
    result = descend()
    assert result.status == kj.Status.CONVERGED
    assert np.all(np.diff(result.history) <= 0)
    assert result.ksd == approx(kj.ksd(standard_normal, result.particles, kernel=KERNEL), rel=1e-10)
    loss = jax.jit(jax.value_and_grad(lambda x: kj.ksd_squared(standard_normal, x.reshape(-1, 2), kernel=KERNEL)))
    refined = optimize.minimize(loss, result.particles.ravel(), jac=True, method="L-BFGS-B", options={"ftol": 1e-13})
    assert refined.fun == approx(result.history[-1], rel=1e-3)


def test_lbfgs_takes_the_directions_of_optax():
    curvatures = np.logspace(0, 2, START.size).reshape(START.shape)
    evaluate = lambda x: lbfgs.Iterate(x, jnp.sum(curvatures * x**2) / 2, curvatures * x)
    step = jax.jit(partial(lbfgs.step, evaluate, reach=1.0, restart=np.False_))
    directions, unit = optax.scale_by_lbfgs(memory_size=10), lambda x: x / np.linalg.norm(x)
    old, memory, theirs, update = evaluate(START), lbfgs.init(START), directions.init(START), jax.jit(directions.update)
    for _ in range(25):  # enough to overwrite the whole memory
        new, memory, _ = step(old, memory)
        ascent, theirs = update(old.gradient, theirs, old.points)
        np.testing.assert_allclose(unit(old.points - new.points), unit(ascent), atol=1e-11)
        old = new


def test_a_restart_at_the_optimum_stays_there():
    first = descend(tolerance=0.0, max_steps=20_000)
    again = descend(first.particles, tolerance=0.0)
    assert first.status == again.status == kj.Status.STALLED
    # The loss is a sum of terms of order 1, and its rounding leaves the flattest directions of the particles free.
    assert abs(again.ksd**2 - first.ksd**2) < 100 * np.finfo(float).eps
    assert kj.mmd(again.particles, first.particles, kernel=KERNEL) < 1e-6
    assert descend([0.0]).status in (kj.Status.CONVERGED, kj.Status.STALLED)  # an exactly zero gradient


def test_float32_stalls_early_and_near_the_float64_minimum(float32):
    result = descend()
    assert result.status == kj.Status.STALLED
    assert result.num_steps < 1000
    assert result.particles.dtype == result.history.dtype == result.ksd.dtype == np.float32
    with jax.enable_x64(True):
        assert result.ksd == approx(descend(np.float64(result.particles)).ksd, rel=1e-3)


@pytest.mark.parametrize("start", [START, 0 * START, 0.01 * START + 3, START + 100, 100 * START], ids=range(5))
def test_the_default_kernel_follows_the_cloud_from_any_start(start):
    result = kj.descend(standard_normal, start)
    assert np.all(targets.error_ratios(result.particles, targets.gaussian(2).draw) < 1)
    assert result.ksd == approx(kj.ksd(standard_normal, result.particles), rel=1e-9)


@pytest.mark.parametrize("start", [START, cloud(6, 4)], ids=["many particles", "few particles"])
def test_the_final_ksd_has_no_penalty_no_annealing_and_no_program_of_its_own(start, compilations):
    result = kj.descend(standard_normal, start, annealing=[0.1], max_steps=4)
    assert not any("discrepancy" in event["fun_name"] for event in compilations)
    assert result.ksd == approx(kj.ksd(standard_normal, result.particles), rel=1e-10)


def test_a_final_ksd_near_the_rounding_error_is_that_of_ksd(float32):
    result = descend(cloud(100, 1), max_steps=300)
    assert result.ksd == kj.ksd(standard_normal, result.particles, kernel=KERNEL)


@pytest.mark.slow
def test_float32_follows_the_gradient_below_the_rounding_of_the_loss():
    start, kernel = cloud(200, 1) + 0.3, kj.Gaussian(1.0)
    runs = (kj.descend(standard_normal, x, kernel=kernel, max_steps=300) for x in (np.float32(start), start))
    single, double = (kj.ksd(standard_normal, np.float64(run.particles), kernel=kernel) for run in runs)
    assert single < 1.5 * double


def test_float32_descends_alike_in_any_units(float32):
    def run(unit):
        unit = np.array([unit], np.float32)
        return kj.descend(lambda x: standard_normal(x / unit), unit * (1 + START / 2)).ksd * unit[0]

    np.testing.assert_allclose([run(1e-8), run(1e8), run(1e14)], run(1.0), rtol=0.05)  # minima may differ a little


@pytest.mark.slow
def test_the_line_search_backs_away_from_nan():
    outside = []

    def gamma(x):
        jax.debug.callback(lambda x: outside.append(x <= 0), x)
        return 4 * jnp.log(x) - x

    result = kj.descend(gamma, np.linspace(8, 30, 20), kernel=kj.IMQ(5.0))
    assert any(outside)
    assert result.particles.mean() == approx(5, abs=0.1)


def test_divergence_raises_and_keeps_the_last_finite_particles():
    with pytest.raises(kj.SamplingError, match="Lower the optimiser's learning rate") as caught:
        descend(optimizer=optax.sgd(1e9))
    assert caught.value.result.status == kj.Status.NON_FINITE
    assert np.isfinite(caught.value.result.particles).all()
    assert np.isfinite(caught.value.result.history).all()


@pytest.mark.slow
def test_annealing_frees_particles_from_a_symmetry_plane():
    two_modes = targets.mixture([1, 1], [[-1, -1], [1, 1]], [0.1**0.5] * 2, [0, 0]).log_density

    def stuck(seed, **options):
        particles = kj.descend(two_modes, 0.3 * cloud(50, 2, seed), kernel=kj.Gaussian(0.3), **options).particles
        return np.sum(np.abs(particles.sum(axis=1)) < 0.3)

    # The particles start around the saddle. Which minimum a run ends in depends on rounding, so compare several.
    plain, annealed = np.transpose([(stuck(seed), stuck(seed, annealing=[0.1])) for seed in range(8)])
    assert np.mean(plain - annealed) > 4 * np.std(plain - annealed, ddof=1) / 8**0.5


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.05), optax.lbfgs()], ids=["default", "adam", "optax lbfgs"])
def test_single_steps_equal_one_run(optimizer):
    algorithm = kj.ksd_descent(standard_normal, kernel=KERNEL, optimizer=optimizer)
    state = start = algorithm.init(START)
    for _ in range(10):
        state, info = algorithm.step(None, state)
    result = descend(optimizer=optimizer, max_steps=10)
    np.testing.assert_allclose(state.particles, result.particles, atol=1e-11)
    assert info.loss == approx(result.history[-1], rel=1e-10)
    assert jax.tree.map(jax.typeof, jax.tree.leaves(state)) == jax.tree.map(jax.typeof, jax.tree.leaves(start))


@pytest.mark.slow
def test_a_jitted_step_traces_once_and_keeps_shapes_and_dtypes(float32):
    algorithm = kj.ksd_descent(standard_normal, kernel=KERNEL)
    step = jax.jit(chex.assert_max_traces(algorithm.step, n=1))
    state = start = algorithm.init(START)
    for _ in range(3):
        state, _ = step(None, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, start)


@pytest.mark.slow
def test_many_runs_under_jit_scan_and_vmap():
    algorithm = kj.ksd_descent(standard_normal, kernel=KERNEL)
    run = lambda x: jax.lax.scan(lambda state, _: algorithm.step(None, state), algorithm.init(x), length=8)
    starts = np.stack([cloud(30, 2, seed) for seed in range(3)])
    states, infos = jax.jit(jax.vmap(run))(starts)
    for start, particles, losses in zip(starts, states.particles, infos.loss, strict=True):
        alone = descend(start, max_steps=8)
        np.testing.assert_allclose(particles, alone.particles, atol=1e-10)
        np.testing.assert_allclose(losses, alone.history[1:], rtol=1e-10)
    with pytest.raises(TypeError, match="pure `init` and `step`"):
        jax.vmap(descend)(starts)


def test_an_optimiser_sees_the_users_structure():
    frozen = optax.partition({"move": optax.sgd(1.0), "hold": optax.set_to_zero()}, {"a": "move", "b": "hold"})
    start = {"a": START[:, 0], "b": START[:, 1]}
    result = kj.descend(lambda p: -(p["a"] ** 2) - p["b"] ** 2, start, kernel=KERNEL, optimizer=frozen, max_steps=3)
    np.testing.assert_array_equal(result.particles["b"], start["b"])
    assert np.all(result.particles["a"] != start["a"])


def test_a_second_call_compiles_nothing_and_inherits_nothing(compilations):
    first = descend(optimizer=optax.adam(0.05), max_steps=20)
    compilations.clear()
    descend(START + 1, kernel=kj.Gaussian(2.0), optimizer=optax.adam(0.05), max_steps=7)
    again = descend(optimizer=optax.adam(0.05), max_steps=20)
    assert compilations == []
    np.testing.assert_array_equal(again.particles, first.particles)


@pytest.mark.slow
def test_ksd_falls_at_the_published_rate_in_two_dimensions():
    sizes = [16, 30, 128]
    values = [kj.descend(lambda x: -x @ x, cloud(n, 2) / 2**0.5, kernel=KERNEL).ksd for n in sizes]
    assert np.polyfit(np.log(sizes), np.log(values), 1)[0] < -1.46 + 0.1  # Xu, Korba and Slepcev (2022)


@pytest.mark.parametrize("kernel", [None, kj.Gaussian(1.5)])
@pytest.mark.parametrize("method", ["ksd", "mmd"])
def test_independent_draws_have_a_relative_error_of_one(method, kernel):
    rng = np.random.default_rng(0)
    samples = 3 * rng.normal(size=(500, 2))
    target = {"ksd": partial(kj.descend, lambda x: standard_normal(x / 3)), "mmd": partial(kj.descend_mmd, samples)}
    draw = lambda: rng.choice(samples, 60) if method == "mmd" else 3 * rng.normal(size=(60, 2))
    squares = [target[method](draw(), kernel=kernel, max_steps=0).relative_error ** 2 for _ in range(100)]
    assert abs(np.mean(squares) - 1) < 3.5 * np.std(squares) / len(squares) ** 0.5
    assert target[method](draw(), kernel=kernel, max_steps=100).relative_error < np.min(squares) ** 0.5
