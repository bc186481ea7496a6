"""Error bars, quantiles and evidence after a fit, warm starts, and many data sets at once."""

import pickle

import coverage_study
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import targets
from scipy import signal, special, stats

import ksd_jax as kj
from ksd_jax import plot

pytestmark = pytest.mark.usefixtures("float32")

KEY = jax.random.key(0)
NORMAL = lambda x: -jnp.sum(x**2) / 2
BOUNDS = {"rate": 0, "share": 0}, {"rate": None, "share": 2}


def product(shape):
    """A Gamma law, and a Beta(3, 5) on (0, 2)."""
    return lambda p: (
        (shape - 1) * jnp.log(p["rate"]) - p["rate"] + 2 * jnp.log(p["share"]) + 4 * jnp.log(2 - p["share"])
    )


LAWS = {"rate": stats.gamma(3.5), "share": stats.beta(3, 5, scale=2)}


@pytest.fixture(scope="module")
def result():
    with jax.enable_x64(False):
        return kj.sample(product(3.5), {"rate": 1.0, "share": 1.0}, key=KEY, bounds=BOUNDS)


def assert_holds(measured, exact, largest_error):
    for value, stderr, right in zip(*map(jax.tree.leaves, (measured.value, measured.stderr, exact)), strict=True):
        assert np.all(np.abs(value - right) < 3.5 * stderr), (value - right) / stderr
        assert np.all(stderr < largest_error)


def test_means_beat_the_draws_that_they_come_from(result):
    plain = LAWS["rate"].std() / result.draws["rate"].size ** 0.5
    assert_holds(result.expect(), {name: law.mean() for name, law in LAWS.items()}, plain / 5)
    both = result.expect(lambda p: {"log": jnp.log(p["rate"]), "tails": p["rate"] > np.array([2, 8])})
    assert_holds(both, {"log": special.digamma(3.5), "tails": LAWS["rate"].sf([2, 8])}, 0.01)


def test_quantiles_of_parameters_and_of_functions(result):
    levels = np.array([0.005, 0.5, 0.995])
    assert_holds(result.quantile(levels), {name: law.ppf(levels) for name, law in LAWS.items()}, 0.3)
    assert_holds(result.quantile(0.1, lambda p: 1 / p["rate"]), 1 / LAWS["rate"].ppf(0.9), 0.01)
    assert result.quantile(0.5, lambda p: jnp.floor(p["rate"] / 2)).value == 1


def test_the_summary_has_errors_and_the_diagnostics_of_arviz(result):
    import arviz

    row, data = result.summary()["rate"], kj.interop.to_arviz(result)
    for name, exact in {"mean": 3.5, "sd": 3.5**0.5, "95%": LAWS["rate"].ppf(0.95)}.items():
        assert abs(row[name] - exact) < 3.5 * row[f"{name}_stderr"]
    assert row["r_hat"] == pytest.approx(float(arviz.rhat(data)["rate"]), abs=1e-4)
    assert row["ess"] == pytest.approx(float(arviz.ess(data)["rate"]), rel=3.5 * (2 / len(result.draws["rate"])) ** 0.5)
    assert data.particles["rate"].shape == (1, 256)
    assert f"({row['mean_stderr']:.1g})" in repr(result.summary())


def test_the_evidence_counts_bounds_and_constants(result):
    exact = special.gammaln(3.5) + special.betaln(3, 5) + 7 * np.log(2)
    assert_holds(kj.log_evidence(product(3.5), result, key=KEY), exact, 0.01)
    assert_holds(kj.log_evidence(lambda p: product(3.5)(p) - 100, result, key=KEY), exact - 100, 0.01)


def test_a_posterior_survives_a_file_and_a_pickle(result, tmp_path):
    result.save(tmp_path / "fit.npz")
    for copy in (kj.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(result))):
        assert copy.expect().value == pytest.approx(result.expect().value, rel=1e-9)


def test_a_warm_start_gives_more_draws_or_fits_other_data(result):
    longer = kj.sample(product(3.5), result, key=jax.random.key(1), effective_draws=40_000)
    assert longer.diagnostics["effective_draws"] >= 40_000
    assert_holds(longer.quantile(0.3), {name: law.ppf(0.3) for name, law in LAWS.items()}, 0.005)
    for shape in (4.5, 4000.0):  # near the earlier draws, and far from them
        assert_holds(kj.sample(product(shape), result, key=KEY).expect(lambda p: p["rate"]), shape, 0.02 * shape**0.5)
    draws = {name: law.rvs(500, random_state=0) for name, law in LAWS.items()}
    warm = kj.sample(product(4.5), {"rate": 1.0, "share": 1.0}, key=KEY, bounds=BOUNDS, starts=draws)
    assert_holds(warm.expect(lambda p: p["rate"]), 4.5, 0.02)


def test_pairs_and_intervals_show_the_draws(result):
    axes, ax = plot.pairs(result), plot.intervals(result, "share", level=0.9)
    np.testing.assert_allclose(axes[1, 0].collections[1].get_offsets()[:, 0], result.particles["rate"])
    np.testing.assert_allclose(ax.collections[0].get_segments()[0][:, 0], LAWS["share"].ppf([0.05, 0.95]), atol=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: result.quantile([5, 95]), "between 0 and 1"),
        (lambda result: result.quantile(1e-6), "effective_draws"),
        (lambda result: result.expect(lambda p: np.log(p["rate"])), "jax.numpy"),
        (lambda result: result.expect(lambda p: jnp.log(p["rate"] - 1)), "not finite"),
        (lambda result: kj.log_evidence(product(5.0), result, key=KEY), "not the function"),
        (lambda result: plot.pairs(result, "mu"), "among the parameters"),
        (lambda _: kj.expect(NORMAL, np.cumsum(np.random.default_rng(0).normal(size=300)) / 9), "too few|longer"),
        (lambda _: kj.sample_many(NORMAL, 0.0, (np.zeros(3), np.zeros(4)), key=KEY), "same leading axis"),
        (lambda _: jax.vmap(lambda x: kj.sample(NORMAL, x, key=KEY))(np.zeros(2)), "sample_many"),
    ],
)
def test_bad_input_is_refused(result, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(result)


def test_intervals_from_someone_elses_chains_cover():
    """Correlated normal chains, mapped to a Gamma law."""
    rng, law, misses = np.random.default_rng(0), stats.gamma(3.0), 0
    grid, log_density = np.linspace(-7, 7, 20_001), lambda x: 2 * jnp.log(x) - x
    table, options = law.ppf(special.ndtr(grid)), {"bounds": (0, None), "chains": True}
    for _ in range(60):
        normal = signal.lfilter([0.6], [1, -0.8], rng.normal(size=(4, 1050)))[:, 50:]
        draws = np.interp(normal, grid, table)
        mean, cut = kj.expect(log_density, draws, jnp.cos, **options), kj.quantile(log_density, draws, 0.9, **options)
        errors = np.array([mean.value - ((1 - 1j) ** -3).real, cut.value - law.ppf(0.9)])
        misses += np.abs(errors) > 1.96 * np.array([mean.stderr, cut.stderr])
    assert np.all(stats.binom.sf(misses - 1, 60, 0.05) > 2e-4)


def test_the_test_of_fit_names_what_misfits():
    draws = np.random.default_rng(0).normal([0, 0.4, 0, 0], [1, 1, 0.7, 1], (1000, 4))
    misfits = dict(kj.goodness_of_fit(NORMAL, draws, key=KEY).misfits)
    assert {name: text.split(" (")[0] for name, text in misfits.items()} == {"x[1]": "too high", "x[2]": "too narrow"}


@pytest.mark.slow
def test_intervals_cover_in_a_hierarchy():
    for kind, rows in coverage_study.study("hierarchy", range(30)).items():
        misses = np.sum(np.abs(rows[:, 0]) > 1.96 * rows[:, 1], axis=0)
        assert np.all(stats.binom.sf(misses - 1, 30, 0.05) > 2e-4), (kind, misses)


@pytest.mark.slow
def test_the_evidence_of_several_modes():
    target = targets.mixture([1, 4], [[0, 0, 0], [30, 5, 0]], [1, 2], [0, 0, 0])
    result = kj.sample(target.log_density, target.start, key=KEY)
    assert_holds(kj.log_evidence(target.log_density, result, key=KEY), np.log(5 * (2 * np.pi) ** 1.5), 0.01)
    assert_holds(result.expect(lambda x: x[0] > 12), 0.8, 0.02)


@pytest.mark.slow
def test_many_sets_each_get_their_posterior_or_their_cause():
    """Set 3 has a second mode, and set 5 has missing data."""
    rng = np.random.default_rng(0)
    data = {"counts": rng.poisson(np.geomspace(0.5, 1e4, 20)[:, None], (20, 6)) * 1.0, "other": np.full(20, -1e3)}
    data["other"][3], data["counts"][5, 0] = 0, np.nan

    def log_density(p, datum):
        both = jnp.logaddexp(-(p["m"] ** 2) / 2, datum["other"] - (p["m"] - 20) ** 2 / 2)
        return jnp.sum(datum["counts"] * jnp.log(p["rate"]) - p["rate"]) + both

    bounds = {"m": None, "rate": 0}, None
    fits = kj.sample_many(log_density, {"m": 0.0, "rate": 1.0}, data, key=KEY, bounds=bounds)
    assert np.flatnonzero(fits.status != kj.Status.CONVERGED).tolist() == list(fits.errors) == [5]
    assert np.flatnonzero(~fits.batched).tolist() == [3, 5]
    rates, shapes = (np.delete(array, 5, axis=0) for array in (fits.particles["rate"], data["counts"].sum(axis=1) + 1))
    np.testing.assert_allclose((rates.mean(axis=1) - shapes / 6) / (shapes**0.5 / 6), 0, atol=0.03)
    np.testing.assert_allclose(rates.std(axis=1), shapes**0.5 / 6, rtol=0.03)
    assert np.mean(fits.particles["m"][3] > 10) == pytest.approx(0.5, abs=0.03)


def test_a_tail_with_few_draws_beyond_it_is_as_good_as_4000_draws():
    shape, level = 400, 0.005  # nearly Gaussian, like a posterior from much data
    law, rng = stats.loggamma(shape), np.random.default_rng(0)
    runs = law.rvs((40, 16, 80, 1), random_state=rng)
    found = [kj.quantile(shape - np.exp(draws), draws, level, chains=True) for draws in runs]
    errors = np.ravel([each.value for each in found]) - law.ppf(level)
    assert np.mean(errors**2) * law.pdf(law.ppf(level)) ** 2 < level * (1 - level) / 4000
    assert np.sum(np.abs(errors) > 1.96 * np.ravel([each.stderr for each in found])) <= stats.binom(40, 0.05).isf(0.001)
