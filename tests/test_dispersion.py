"""`thin` and `reweight` on draws that are much wider or narrower than the target."""

import jax.numpy as jnp
import numpy as np
import pytest
from chains import normal
from scipy import stats

import ksd_jax as kj

SIZE = 100


def chosen(tool, log_density, draws):
    """The points and weights that a tool returns."""
    if tool is kj.thin:
        return draws[np.asarray(kj.thin(log_density, draws, SIZE))], np.full(SIZE, 1 / SIZE)
    return draws, np.asarray(kj.reweight(log_density, draws))


def assert_as_good_as_independent_draws(points, weights, cdf):
    """The Kolmogorov distance must be below its median for `SIZE` independent draws."""
    order = np.argsort(points)
    assert np.abs(np.cumsum(weights[order]) - cdf(points[order])).max() < stats.kstwo(SIZE).median()


def two_modes(x):
    return jnp.logaddexp(np.log(0.3) - (x + 10) ** 2 / 2, np.log(0.7 / 0.3) - ((x - 10) / 0.3) ** 2 / 2)


GRIDS = {
    "normal": (normal, (-900, 900), stats.norm.cdf),
    "normal at one end": (normal, (-4, 900), stats.norm.cdf),
    "Student": (lambda x: -3 * jnp.log1p(x**2 / 5), (-700, 700), stats.t(5).cdf),
    "Student, a little wide": (lambda x: -3 * jnp.log1p(x**2 / 5), (-18, 18), stats.t(5).cdf),
    "Cauchy": (lambda x: -jnp.log1p(x**2), (-300, 300), stats.cauchy.cdf),
    "log-gamma": (lambda x: 3 * x - jnp.exp(x), (-500, 25), stats.loggamma(3).cdf),
    "two modes": (two_modes, (-200, 200), lambda x: 0.3 * stats.norm.cdf(x, -10) + 0.7 * stats.norm.cdf(x, 10, 0.3)),
}


@pytest.mark.parametrize("tool", [kj.thin, kj.reweight])
@pytest.mark.parametrize("name", GRIDS)
def test_a_wide_grid_gives_the_target(tool, name):
    log_density, ends, cdf = GRIDS[name]
    assert_as_good_as_independent_draws(*chosen(tool, log_density, np.linspace(*ends, 50_000)), cdf)


def test_a_coarse_grid_does_not_inflate_a_heavy_tail():
    points, _ = chosen(kj.thin, GRIDS["Student"][0], np.linspace(-22, 22, 1000))
    assert abs(points.var() / stats.t(5).var() - 1) < (8 / SIZE) ** 0.5  # one standard error, at a kurtosis of 9


@pytest.mark.parametrize("tool", [kj.thin, kj.reweight])
def test_draws_from_a_wide_prior_give_the_target(tool):
    points, weights = chosen(tool, normal, 20 * np.random.default_rng(0).normal(size=(50_000, 2)))
    assert_as_good_as_independent_draws(np.sum(points**2, axis=1), weights, stats.chi2(2).cdf)


@pytest.mark.parametrize("tool", [kj.thin, kj.reweight])
def test_draws_that_cannot_represent_the_target_are_refused(tool):
    draws = np.random.default_rng(0).normal(size=(2000, 2))
    with pytest.raises(ValueError, match="lie in the bulk of the target"):
        chosen(tool, normal, 300 * draws)
    with pytest.raises(ValueError, match="too narrow"):
        chosen(tool, normal, 0.2 * draws)
    with pytest.raises(ValueError, match="Pass the log-density"):
        chosen(tool, -20 * draws, 20 * draws)


@pytest.mark.parametrize("tool", [kj.thin, kj.reweight])
def test_a_run_that_is_mostly_a_slow_burn_in_gives_the_target(tool):
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(10_000, 20)) + np.r_[np.linspace(30, 0, 7000), np.zeros(3000)][:, None]
    points, weights = chosen(tool, normal, draws)
    assert abs(weights @ np.sum(points**2, axis=1) - 20) < (2 * 20 / SIZE) ** 0.5
