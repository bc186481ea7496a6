import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import targets
from jax.scipy import stats
from oracles import approx, cloud, standard_normal

import ksd_jax as kj
from ksd_jax.core.inputs import as_point
from ksd_jax.sampling import sampler
from ksd_jax.target.bounds import Bounds

KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("float32")


def assert_beats_independent_draws(particles, draw):
    assert np.all(targets.error_ratios(particles, draw) < 1)


def regression(seed):
    """A year as the regressor gives a condition number near 1e11. The posterior is a Student t."""
    design = np.column_stack([np.ones(40), 4000.0 + np.arange(40)])
    response = design @ [-70, 0.02] + cloud(40, 1, seed)[:, 0]
    fit, (residual,), *_ = np.linalg.lstsq(design, response)
    sds = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * residual / (38 - 2))
    return lambda p: jnp.sum(stats.norm.logpdf(response, design @ p["beta"], p["sd"])) - jnp.log(p["sd"]), fit, sds


def fit_regression(log_density, key=KEY):
    return kj.sample(log_density, {"beta": [0, 0], "sd": 1}, key=key, bounds=({"beta": None, "sd": 0}, np.inf))


def test_an_ill_conditioned_regression_is_as_accurate_as_ten_thousand_draws():
    log_density, means, sds = regression(0)
    result = fit_regression(log_density)
    beta = np.asarray(result.particles["beta"], float)
    assert np.all(np.abs(beta.mean(axis=0) - means) < 0.01 * sds)
    np.testing.assert_allclose(beta.std(axis=0), sds, rtol=0.007)
    assert result.diagnostics["polished"]
    # The line search only guarantees some decrease. The polish must at least halve the error of the selection.
    assert result.history[-1] < result.history[0] / 4
    assert 0 < result.relative_error < (256 / 10_000) ** 0.5
    assert (result.particles["sd"].shape, result.particles["sd"].dtype) == ((256,), np.float32)
    assert list(result.summary()) == ["beta[0]", "beta[1]", "sd"]
    assert result.summary()["beta[1]"]["mean"] == approx(beta[:, 1].mean(), abs=0.03 * beta[:, 1].std())
    assert "256 particles of dimension 3" in repr(result)
    assert not jax.config.jax_enable_x64


def test_new_data_compiles_nothing_and_either_kind_of_key_repeats_a_run(compilations):
    first, old_key = fit_regression(regression(0)[0]), jax.random.PRNGKey(0)
    compilations.clear()
    log_density, means, sds = regression(1)
    other = fit_regression(log_density)
    again = fit_regression(regression(0)[0], old_key)
    assert compilations == []
    assert np.all(np.abs(np.asarray(other.particles["beta"], float).mean(axis=0) - means) < 0.01 * sds)
    jax.tree.map(np.testing.assert_array_equal, again.particles, first.particles)


HARD = {
    "too many dimensions for a dense frame": targets.mapped(
        targets.gaussian(600), np.diag(np.geomspace(0.1, 10, 600)), 0
    ),
    "skewed": targets.skewed(20, 2.0),
    "curved": targets.curved(2, 1.0),
    "a deep funnel": targets.funnel(20, 3.0),
    "a centred hierarchy": targets.hierarchy(1 + cloud(18, 1)[:, 0], np.linspace(0.7, 1.5, 18)),
    "kinked": targets.kinked(3),
    "modes from the saddle": targets.mixture([1, 1], [[-1, -1], [1, 1]], [0.3, 0.3], [0, 0]),
    "a narrow mode from a wide one": targets.mixture([1, 3], [[0, 0], [9, -4]], [1, 0.15], [0, 0]),
    "a spike on a slab": targets.mixture([1, 1], [[0, 0], [0, 0]], [1, 0.03], [0, 0]),
    "far modes in 20 dimensions": targets.mixture([3, 7], 6 * cloud(2, 20), [0.5, 1], 6 * cloud(2, 20)[0]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HARD)
def test_hard_targets(name):
    target = HARD[name]
    assert_beats_independent_draws(kj.sample(target.log_density, target.start, key=KEY).particles, target.draw)


def wells(tilt):
    """Two wells on each of eight axes: 256 modes. A tilt makes the last axis lopsided."""
    centres, odds = np.arange(4.0, 12), np.r_[np.zeros(7), tilt]
    return lambda x: jnp.sum(jnp.logaddexp(odds - (x - centres) ** 2, -((x + centres) ** 2)))


@pytest.mark.slow
def test_modes_too_many_to_list_are_sampled_if_they_are_copies_and_refused_if_not():
    result = kj.sample(wells(0.0), np.ones(8), key=KEY)
    assert result.diagnostics["symmetries"] > 0
    draw = lambda rng, n: rng.normal(np.arange(4.0, 12), 0.5**0.5, (n, 8)) * rng.choice([-1, 1], (n, 8))
    assert_beats_independent_draws(result.particles, draw)
    assert_beats_independent_draws(np.abs(result.particles), lambda rng, n: np.abs(draw(rng, n)))
    with pytest.raises(kj.SamplingError, match="more than 64 separate modes"):
        kj.sample(wells(1.0), np.ones(8), key=KEY)


@pytest.mark.slow
def test_large_offsets_and_extreme_scales_change_nothing():
    for constant, mean, sd in [(1e9, [1e5, -3], [1, 1e-3]), (-1e9, [0, 0], [1e9, 1e-9])]:
        target = targets.mapped(targets.gaussian(2), np.diag(sd), np.array(mean, float))
        offset = np.array([constant])
        result = kj.sample(lambda x: target.log_density(x) + offset, np.ones(2), key=KEY)  # noqa: B023
        assert np.all(targets.error_ratios(result.particles, target.draw)[:2] < 0.2)


@pytest.mark.slow
def test_bounds_of_every_kind_from_a_start_on_them():
    Point = collections.namedtuple("Point", "above below between free")
    log_density = lambda p: -p.above + p.below + stats.beta.logpdf((p.between + 1) / 3, 0.5, 2) - p.free**2 / 2
    bounds = Point(2, None, -1, -np.inf), Point(np.inf, 0, 2, None)
    particles = kj.sample(log_density, Point(2, 0, -1, 0), key=KEY, bounds=bounds).particles
    assert min(particles.above.min() - 2, -particles.below.max(), particles.between.min() + 1) > 0

    def draw(rng, n):
        return np.c_[
            2 + rng.exponential(size=n), -rng.exponential(size=n), 3 * rng.beta(0.5, 2, n) - 1, rng.normal(size=n)
        ]

    assert_beats_independent_draws(np.transpose(particles), draw)


@pytest.mark.slow
def test_bounds_are_read_as_written_or_refused():
    read = lambda bounds, start: vars(Bounds.parse(bounds, as_point(start)[1]))
    np.testing.assert_equal(read(([0, None], None), np.ones(2)), {"lower": [0, -np.inf], "upper": [np.inf] * 2})
    np.testing.assert_equal(read(([0, 1], 2), [np.ones(2)] * 2), {"lower": [0, 0, 1, 1], "upper": [2] * 4})
    with pytest.raises(ValueError, match="ambiguous"):
        read([(0, 1), (2, 5)], np.ones(2))
    with pytest.raises(kj.SamplingError, match="closer to its bound"):
        kj.sample(lambda x: stats.beta.logpdf(x, 0.05, 0.05), 0.5, key=KEY, bounds=(0, 1))


def half_normal(x):
    return jnp.where(jnp.all(x > 0), standard_normal(x), jnp.nan)


@pytest.mark.slow
def test_an_undeclared_boundary_is_respected():
    particles = kj.sample(half_normal, np.ones(2), key=KEY).particles
    assert_beats_independent_draws(particles, lambda rng, n: np.abs(rng.normal(size=(n, 2))))


@pytest.mark.slow
def test_an_undeclared_boundary_in_many_dimensions_is_right_or_points_to_bounds():
    particles = kj.sample(half_normal, np.ones(30), key=KEY).particles
    assert_beats_independent_draws(particles, lambda rng, n: np.abs(rng.normal(size=(n, 30))))
    with pytest.raises(kj.SamplingError, match="bounds="):
        kj.sample(half_normal, np.ones(300), key=KEY)


def test_a_step_in_the_density_is_respected_though_the_score_cannot_see_it():
    particles = kj.sample(lambda x: -(x**2) / 2 + 0.5 * (x > 0), 0, key=KEY).particles
    draw = lambda rng, n: np.abs(rng.normal(size=(n, 1))) * np.where(rng.random((n, 1)) < jax.nn.sigmoid(0.5), 1, -1)
    assert_beats_independent_draws(particles[:, None], draw)


@pytest.mark.slow
def test_a_gaussian_process_matches_quadrature_and_does_not_deadlock():
    inputs, outputs = np.linspace(-3, 3, 11), np.sin(np.linspace(-3, 3, 11)) + 0.2 * cloud(11, 1)[:, 0]

    def log_density(x):
        covariance = jnp.exp(-(np.subtract.outer(inputs, inputs) ** 2) * jnp.exp(x[0])) + jnp.exp(x[1]) * np.eye(11)
        return stats.multivariate_normal.logpdf(outputs, 0 * outputs, covariance) + standard_normal(x + 2)

    particles = kj.sample(log_density, np.zeros(2), key=KEY).particles
    grid = np.reshape(np.meshgrid(*[np.linspace(-8, 3, 50)] * 2), (2, -1)).T
    weights = np.asarray(jax.nn.softmax(jax.lax.map(log_density, grid)), float)
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    assert np.all(np.abs(particles.mean(axis=0) - mean) < 0.01 * sd)
    np.testing.assert_allclose(particles.std(axis=0), sd, rtol=0.007)


@pytest.mark.slow
def test_a_function_tied_to_float32_keeps_its_meaning():
    noise = lambda: jax.random.normal(jax.random.key(1))
    zero = jnp.zeros(())
    by_random_draw = lambda x: -((x - noise()) ** 2) / 2
    by_scan = lambda x: jax.lax.scan(lambda total, _: (total - (x - 2) ** 2 / 4, None), zero, length=2)[0]
    for log_density, mean in [(by_random_draw, noise()), (by_scan, 2)]:
        assert kj.sample(log_density, 0.0, key=KEY).particles.mean() == approx(mean, abs=0.01)


@pytest.mark.slow
def test_a_score_from_outside_jax_is_enough():
    @jax.custom_vjp
    def log_density(x):
        return standard_normal(x)

    outside = lambda x: jax.pure_callback(np.negative, x, x, vmap_method="expand_dims")
    log_density.defvjp(lambda x: (standard_normal(x), outside(x)), lambda score, cotangent: (score * cotangent,))
    result = kj.sample(log_density, np.ones(2), key=KEY)
    assert result.diagnostics["polished"]
    assert_beats_independent_draws(result.particles, targets.gaussian(2).draw)


@pytest.mark.slow
@pytest.mark.parametrize(("constant", "suffices"), [(0.0, True), (1e8, False)])
def test_on_a_gpu_the_chains_use_float32_only_where_it_is_enough(constant, suffices, monkeypatch):
    verdicts, original, offset = [], sampler.float32_suffices, np.array([constant])
    monkeypatch.setattr(sampler, "float32_suffices", lambda *args: verdicts.append(original(*args)) or verdicts[-1])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    result = kj.sample(lambda x: standard_normal(x) + offset, np.ones(2), key=KEY)
    assert (verdicts, result.diagnostics["chains"]) == ([suffices], 1024)
    assert_beats_independent_draws(result.particles, targets.gaussian(2).draw)


@pytest.mark.parametrize("count", [1, 2, 700])
def test_any_number_of_particles(count):
    particles = kj.sample(standard_normal, [1.0], key=KEY, num_particles=count).particles
    assert particles.shape == (count, 1)
    assert abs(particles.mean()) < count**-0.5


DESIGN = cloud(40, 2)
UNSAMPLEABLE = {
    "unused": (lambda p: standard_normal(p["a"]), "flat along b,"),
    "unidentified": (lambda p: -((p["a"][0] + p["b"]) ** 2) - p["a"][1] ** 2, r"flat along (a\[0\], b|b, a\[0\]),"),
    "flat one way": (lambda p: jax.nn.log_sigmoid(p["b"]) + standard_normal(p["a"]), "flat along b,"),
    "slow tail": (lambda p: -0.4 * jnp.log1p(p["b"] ** 2) + standard_normal(p["a"]), "flat along b,"),
    "negated": (lambda p: p["b"] ** 2 + jnp.sum(p["a"] ** 2), "unbounded.*negative log-density"),
    "negated regression": (
        lambda p: -jnp.sum(stats.norm.logpdf(DESIGN[:, 0] ** 2, DESIGN @ p["a"], jnp.exp(p["b"]))),
        "unbounded.*negative log-density",
    ),
    "rounded": (lambda p: -(jnp.round(p["b"]) ** 2) + standard_normal(p["a"]), "changes with b.*discrete"),
    "counts": (lambda p: stats.poisson.logpmf(p["b"], 3.0) + standard_normal(p["a"]), "along b. A discrete"),
    "nan score": (
        lambda p: jnp.where(p["b"] > -1, jnp.sqrt(p["b"] + 1), 0) - p["b"] ** 2 / 2 + standard_normal(p["a"]),
        "score is NaN or infinite for b ",
    ),
    "periodic": (lambda p: 3 * jnp.cos(p["b"]) + standard_normal(p["a"]), "modes, spread along b"),
}


@pytest.mark.parametrize("name", UNSAMPLEABLE)
def test_a_target_that_cannot_be_sampled_is_refused_by_name(name):
    log_density, cause = UNSAMPLEABLE[name]
    with pytest.raises(kj.SamplingError, match=cause) as caught:
        kj.sample(log_density, {"a": np.zeros(2), "b": 0}, key=KEY)
    assert caught.value.result.status == kj.Status.REFUSED
    assert caught.value.result.particles["a"].shape[1:] == (2,)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"key": 0}, TypeError, "jax.random.key"),
        ({"num_particles": 0}, ValueError, "at least 1"),
        ({"num_particles": 2.5}, TypeError, "whole number"),
        ({"num_particles": 1e9}, MemoryError, "GiB"),
        ({"max_seconds": 0}, ValueError, "max_seconds must be positive"),
        ({"bounds": (1, 0)}, ValueError, "lower < upper"),
        ({"bounds": (1, 2)}, ValueError, r"outside bounds: x\[0\]"),
        ({"bounds": ([0, 0], 1)}, ValueError, "match the position"),
        ({"bounds": [(0, 1)] * 4}, ValueError, "must be a pair"),
    ],
)
def test_bad_options_are_named(options, error, cause):
    with pytest.raises(error, match=cause):
        kj.sample(standard_normal, np.zeros(3), **{"key": KEY} | options)
