import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ksd_jax as kj
from ksd_jax.core.trigonometry import cos_sin
from ksd_jax.kernels.fourier import Fourier


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_polynomial_cosine_and_sine_are_exact_to_rounding(dtype):
    turns = np.linspace(-0.5, 0.5, 4001).astype(dtype)
    angles = 2 * np.pi * turns.astype(float)
    found = jax.jit(cos_sin)(turns)
    np.testing.assert_allclose(found, [np.cos(angles), np.sin(angles)], atol=5 * np.finfo(dtype).eps, rtol=0)


def test_ksd_and_its_gradient_match_the_series_written_by_hand():
    kernel = Fourier({(1, 0): 1.0, (-1, 2): 0.25, (1, -2): 0.25, (0, 0): 0.3}, period=[5.0, 3.0])

    def by_hand(x, y):
        a, b = 2 * jnp.pi * (x - y) / jnp.array([5.0, 3.0])
        return 0.3 + jnp.cos(a) + 0.5 * jnp.cos(a - 2 * b)

    x = np.random.default_rng(0).normal(size=(7, 2))
    measure = jax.value_and_grad(lambda x, k: kj.ksd_squared(lambda x: -jnp.sum(x**4), x, kernel=k))
    for found, expected in zip(jax.jit(measure)(x, kernel), measure(x, by_hand), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-11)
    np.testing.assert_allclose(jax.jit(Fourier.pair)(kernel, x[0], x[1]), by_hand(x[0], x[1]), rtol=1e-13)


@pytest.mark.parametrize("dim", [1, 2])
def test_the_periodised_gaussian_agrees_with_the_series_of_its_image_sum(dim):
    images = 3.0 * np.arange(-4, 5)[:, None]
    summed = Fourier.from_function(lambda r: jnp.exp(-2 * (r + images) ** 2).sum(0).prod(), 3.0, dim=dim)
    closed = Fourier.gaussian(0.5, 3.0, dim=dim)
    expected = dict(zip(closed.modes, closed.coefficients, strict=True))
    assert set(summed.modes) == set(expected)
    np.testing.assert_allclose(summed.coefficients, [expected[mode] for mode in summed.modes], atol=1e-14)


def test_a_high_mode_is_not_mistaken_for_its_alias():
    assert Fourier.from_function(lambda r: jnp.cos(17 * r)).modes == ((17,),)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Fourier([1.0]), "must be a dict"),
        (lambda: Fourier({0.5: 1.0}), "integer"),
        (lambda: Fourier({1: 1.0, (1, 1): 1.0}), "each axis"),
        (lambda: Fourier({1: np.nan}), "finite"),
        (lambda: Fourier({1: 1.0}, period=0), "period must be positive"),
        (lambda: Fourier({1: 1.0})([0.0, 1.0], [1.0, 1.0]), "dimension 2"),
        (lambda: Fourier.from_function(lambda r: jnp.sin(r).sum(), dim=3), "even"),
    ],
)
def test_bad_series_are_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
