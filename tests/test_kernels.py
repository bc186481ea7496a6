import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import approx, cloud, lopsided, standard_normal
from scipy import spatial, special

import ksd_jax as kj
from ksd_jax.kernels import bind, distance

X, Y = np.array([0.3, -0.7]), np.array([1.1, 0.4])


@pytest.mark.parametrize("nu", [2.5, 3.5, 6.5])
def test_matern_is_the_bessel_formula(nu):
    t = np.sqrt(2 * nu) * np.linalg.norm(X - Y) / 1.3
    assert kj.Matern(1.3, nu)(X, Y) == approx(2 ** (1 - nu) / special.gamma(nu) * t**nu * special.kv(nu, t), rel=1e-12)


def test_sums_multiples_and_plain_functions_combine():
    kernel = (
        np.float64(2) * kj.Gaussian(0.7) - kj.IMQ(2, power=1.5) * 0.5 + sum([kj.Linear(), lambda x, y: x[0] * y[0]])
    )
    expected = 2 * oracles.gaussian(0.7)(X, Y) - oracles.imq(2, 1.5)(X, Y) / 2 + 1 + X @ Y + X[0] * Y[0]
    assert kernel(X, Y) == approx(expected, rel=1e-12)


def test_a_gradient_in_a_kernel_is_a_kernel_and_is_not_validated():
    gradient = jax.grad(lambda kernel: -kernel(X, Y))(kj.IMQ(1.0))
    assert isinstance(gradient, kj.IMQ)
    assert gradient.length_scale == approx(-jax.grad(lambda scale: oracles.imq(scale)(X, Y))(1.0))


@pytest.mark.parametrize("scale", [0, -1.0, np.nan, np.inf, jnp.array(0.0), [1.0, 2.0]])
@pytest.mark.parametrize("family", [kj.Gaussian, kj.IMQ, kj.Matern])
def test_a_length_scale_must_be_one_positive_number(family, scale):
    with pytest.raises(ValueError, match="length_scale must be"):
        family(scale)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="nu must be"):
        kj.Matern(1.0, 1.5)
    with pytest.raises(TypeError, match="scalar only"):
        kj.Gaussian() * kj.IMQ()
    with pytest.raises(TypeError, match="such as IMQ"):
        kj.ksd(standard_normal, cloud(3, 2), kernel=kj.IMQ)
    with pytest.raises(ValueError, match="one shape"):
        kj.Gaussian()(X, np.zeros(3))


def test_bandwidth_is_the_rms_distance_and_treats_repeats_as_weights():
    points = cloud(9, 3) + 1e6
    assert kj.bandwidth(points) == approx(np.sqrt(spatial.distance.cdist(points, points, "sqeuclidean").mean()))
    counts = np.arange(1, 10)
    assert kj.bandwidth(points, counts / 1.0) == approx(kj.bandwidth(np.repeat(points, counts, axis=0)))
    assert kj.bandwidth(np.full((7, 2), 0.1)) == 1


def root_of_squares(r):
    return jnp.sqrt(r @ r)


def guarded(norm):
    """The usual cure for the NaN of a root at zero. It leaves autodiff finite there, and wrong."""
    return lambda r: jnp.where(r @ r > 0, norm(jnp.where(r @ r > 0, r, 1)), 0)


def guarded_root(r):
    return jnp.where(r @ r > 0, jnp.sqrt(jnp.where(r @ r > 0, r @ r, 1)), 0)


@pytest.mark.parametrize(
    ("scale", "norm"),
    [
        *itertools.product([1e-3, 1.0, 300.0], [jnp.linalg.norm, root_of_squares]),
        (1.0, guarded(jnp.linalg.norm)),
        (1.0, guarded_root),
    ],
)
def test_a_kernel_written_with_a_norm_has_the_right_derivatives_at_coincident_points(scale, norm):
    def by_norm(x, y):
        t = np.sqrt(5) * norm(x - y) / length
        return (1 + t + t**2 / 3) * jnp.exp(-t)

    length, points = np.array([scale]), scale * cloud(6, 2)[[0, 1, 2, 3, 4, 5, 5]]
    log_density = lambda x: standard_normal(x / length)
    loss = lambda kernel: jax.value_and_grad(lambda x: kj.ksd_squared(log_density, x, kernel=kernel))(points)
    (value, gradient), (expected, expected_gradient) = loss(by_norm), loss(kj.Matern(scale))
    assert value == approx(expected, rel=1e-8)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-7 * np.abs(expected_gradient).max())


@pytest.mark.parametrize("norm", [jnp.linalg.norm, root_of_squares, lambda r: jnp.sum(jnp.abs(r))])
def test_a_kernel_with_a_kink_has_no_stein_kernel(norm):
    with pytest.raises(ValueError, match="not smooth"):
        kj.ksd(standard_normal, cloud(5, 1), kernel=lambda x, y: jnp.exp(-norm(x - y)))


RADIAL = [
    lambda x, y, s: jnp.exp(jnp.sum(-jnp.square((y - x) / s) / 2)),
    lambda x, y, s: (
        (s + (x - y) @ (3 * (x - y))) ** -0.5 + jnp.exp(-np.arange(1, 3) * jnp.sum((x - y) * (x - y))).sum()
    ),
]
NOT_RADIAL = [
    lambda x, y, s: jnp.exp(-jnp.sum(((x - y) * np.arange(1, 4)) ** 2) / s),
    lambda x, y, s: jnp.exp(-jnp.sum((x - y) ** 4) / s),
    lambda x, y, s: jnp.exp(-jnp.sum((x - y) ** 2) / s) * (1 + x @ y),
    lambda x, y, s: jnp.exp(-(jnp.sum(x - y) ** 2) / s),
    lambda x, y, s: jnp.sum(jnp.exp(-((x - y) ** 2) / s)),
]


@pytest.mark.parametrize("function", RADIAL + NOT_RADIAL)
def test_only_a_function_of_the_distance_is_treated_as_one(function):
    points, at_scale = cloud(7, 3), lambda s: lambda x, y: function(x, y, s)
    assert distance.is_radial(bind(at_scale(1.3), points).function) == (function in RADIAL)
    if function in RADIAL:
        losses = (
            lambda x, s: kj.ksd_squared(lopsided, x, kernel=at_scale(s), tile_size=4),
            lambda x, s: oracles.stein_matrix(lopsided, at_scale(s), x).mean(),
        )
        ours, expected = (jax.jit(jax.value_and_grad(loss, (0, 1)))(points, 1.3) for loss in losses)
        chex.assert_trees_all_close(ours, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("scale", [1e-10, 1e9])
def test_a_function_of_the_distance_works_in_any_units_in_float32(scale, float32):
    def scaled_loss(unit, kernel):
        loss = lambda x: kj.ksd_squared(lambda z: standard_normal(z / unit), x * unit, kernel=kernel) * unit**2
        return jax.value_and_grad(loss)(np.float32(cloud(12, 6)))

    unit = np.float32(scale)
    ours = scaled_loss(unit, lambda x, y: 1 / (1 + jnp.sum(((x - y) / unit) ** 2)))
    chex.assert_trees_all_close(ours, scaled_loss(1.0, kj.IMQ(1.0, power=1)), rtol=1e-4, atol=1e-6)


def test_a_function_of_the_distance_may_have_its_own_reverse_rule():
    decay = jax.custom_vjp(lambda u: jnp.exp(-u))
    decay.defvjp(lambda u: (jnp.exp(-u),) * 2, lambda value, cotangent: (-value * cotangent,))
    measure = lambda kernel: kj.ksd(lopsided, cloud(5, 3), kernel=kernel)
    assert measure(lambda x, y: decay(jnp.sum((x - y) ** 2) / 2)) == approx(measure(kj.Gaussian(1.0)), rel=1e-12)
