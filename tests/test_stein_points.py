import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chains import imq_stein_matrix, mixture, normal
from scipy import stats

import ksd_jax as kj
from ksd_jax.tools.points import stein_points

KEY = jax.random.key(0)


def test_each_point_is_the_greedy_one_and_a_set_extends():
    options = {"key": KEY, "pilot": np.linspace(-3, 3, 64), "kernel": kj.IMQ(1.0)}
    points = np.asarray(stein_points(normal, 0.0, 12, existing=[0.3, 2.5], **options))
    assert points[:2].tolist() == [0.3, 2.5]
    for count in range(2, 12):
        x = np.r_[points[: count + 1], np.linspace(-4, 4, 801)][:, None]
        matrix = imq_stein_matrix(x, -x)
        cost = (np.diag(matrix) + 2 * matrix[:count].sum(axis=0))[count:]
        assert cost[0] <= cost[1:].min() + 1e-3
    np.testing.assert_array_equal(stein_points(normal, 0.0, 12, existing=points[:7], **options), points)


def test_default_points_keep_mode_weights_and_beat_independent_draws(float32):
    def log_density(p):
        return jnp.logaddexp(jnp.log(0.25) + normal(p["x"] + 4), jnp.log(0.75) + normal(p["x"] - 4))

    pilot, _, component = mixture(np.random.default_rng(0), 2000, [[-4, -4], [4, 4]], [1, 1], [0.25, 0.75])
    points = np.asarray(stein_points(log_density, {"x": [0, 0]}, 80, key=KEY, pilot={"x": pilot})["x"])
    assert points.dtype == np.float32
    for size in (40, 80):  # every prefix is a good set
        assert component(points[:size]).mean() == pytest.approx(component(pilot).mean(), abs=0.6 / size)
    offsets = points - np.where(component(points), 4, -4)[:, None]
    np.testing.assert_allclose([offsets.mean(axis=0), offsets.std(axis=0) - 1], 0, atol=0.05)  # independent: 0.11


def test_bad_requests_name_their_cause():
    with pytest.raises(ValueError, match="counts the 3 existing"):
        stein_points(normal, 0.0, 2, key=KEY, existing=[0.0, 1.0, 2.0])
    with pytest.raises(ValueError, match="points like initial_position"):
        stein_points(normal, [0.0, 0.0], 5, key=KEY, existing=[0.0, 1.0])


def test_points_of_a_uniform_stay_within_bounds_and_an_extension_compiles_nothing(compilations):
    options = {"key": KEY, "pilot": np.random.default_rng(0).uniform(2, 3, 200), "bounds": (2, 3)}
    first = stein_points(lambda x: 0 * x, 2.5, 20, existing=np.linspace(2.1, 2.4, 20)[::-1], **options)
    stein_points(lambda x: 0 * x, 2.5, 21, existing=first, **options)
    compilations.clear()
    points = np.asarray(stein_points(lambda x: 0 * x, 2.5, 60, existing=first, **options))
    assert compilations == []
    np.testing.assert_array_equal(points[:20], first)
    assert 2 < points.min() < points.max() < 3
    assert stats.kstest(points, stats.uniform(2, 1).cdf).statistic < 0.11  # typical of 60 independent draws
