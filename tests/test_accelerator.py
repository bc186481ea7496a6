"""The choices made for a GPU: they give the CPU's answers, and the program lowered for CUDA has the intended form."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import cloud, lopsided, standard_normal

import ksd_jax as kj
from ksd_jax.core import budget, noise


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


def for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def nested_primitives(jaxpr, in_loop=False):
    """Each primitive's name, and whether it lies inside a loop."""
    for equation in jaxpr.eqns:
        yield equation.primitive.name, in_loop
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from nested_primitives(inner, in_loop or equation.primitive.name in ("scan", "while"))


class Polynomial(kj.Kernel):
    def pair(self, x, y):
        return (1 + x @ y) ** 2


@pytest.mark.parametrize("kernel", [None, kj.Gaussian(1.0) + kj.Linear(), lambda x, y: (1 + x @ y) ** 2, Polynomial()])
def test_every_matrix_product_has_full_precision(kernel, float32):
    algorithm = kj.ksd_descent(lambda x: standard_normal(cloud(7, 4) @ x), kernel=kernel)
    text = for_cuda(lambda x: algorithm.step(None, algorithm.init(x)), jnp.zeros((600, 4)))
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(products) >= 4
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("dim", [2, 6])
def test_the_tiles_give_the_same_answer_with_no_branch_inside_their_loop(dim):
    gradient = jax.grad(lambda x: kj.ksd_squared(lopsided, x, kernel=kj.IMQ(1.1), tile_size=9))
    expected = jax.jit(jax.grad(lambda x: oracles.stein_matrix(lopsided, oracles.imq(1.1), x).mean()))(cloud(21, dim))
    np.testing.assert_allclose(jax.jit(gradient)(cloud(21, dim)), expected, atol=1e-12)
    text = for_cuda(gradient, cloud(21, dim))
    assert ("dot_general" in text) == (dim == 6)  # a few coordinates are summed directly
    assert "callback" not in text
    assert ("cond", True) not in set(nested_primitives(jax.make_jaxpr(gradient)(cloud(21, dim)).jaxpr))


@pytest.mark.usefixtures("as_on_a_gpu")
def test_tiles_shrink_with_the_footprint_of_a_function_kernel(float32):
    frequencies = np.float32(cloud(256, 3))
    kernel = lambda x, y: jnp.mean(jnp.cos(frequencies @ (x - y)))
    gradient = jax.jit(jax.grad(lambda x: kj.ksd_squared(standard_normal, x, kernel=kernel)))
    memory = gradient.lower(jax.ShapeDtypeStruct((8192, 3), np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * 2**30


def test_noise_comes_from_the_native_generator_and_sine_with_the_same_values(monkeypatch):
    seed, draw = np.uint32([3, 5]), lambda seed: noise.normal(seed, np.uint32(7), (50, 3), jnp.float64)
    on_cpu, rows = draw(seed), budget.rows(1000)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    np.testing.assert_allclose(draw(seed), on_cpu, atol=1e-13)
    assert {"threefry2x32", "cos"} <= {name for name, _ in nested_primitives(jax.make_jaxpr(draw)(seed).jaxpr)}
    assert budget.rows(1000) > 50 * rows


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("kernel", [None, pytest.param(kj.IMQ(0.1), marks=pytest.mark.slow)])
def test_the_grid_lowers_with_full_precision(kernel, float32):
    gradient = jax.grad(lambda x: kj.ksd_squared(standard_normal, x, kernel=kernel))
    text = for_cuda(gradient, jax.ShapeDtypeStruct((10**6, 2), "float32"))
    assert "callback" not in text
    assert "stablehlo.fft" in text
    assert all("HIGHEST" in line for line in re.findall(r"stablehlo\.dot_general.*", text))
