"""Sums on the FFT grid, against dense matrices and against the tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import cloud, lopsided, standard_normal

import ksd_jax as kj
from ksd_jax import pairwise
from ksd_jax.pairwise import grid, neighbours, splitting, sums, tiles


@pytest.fixture
def small_grids(monkeypatch):
    """Send even a hundred points to the grid, with tiles so small that most of them hold no outlier."""
    monkeypatch.setattr(grid, "_GAIN", 0)
    monkeypatch.setattr(grid, "_SIDES", {1: (64, 112), 2: (64, 112), 3: (28, 48)})
    monkeypatch.setattr(tiles, "_CPU_TILE", 16)
    yield
    jax.clear_caches()


@pytest.fixture
def wide_grids(small_grids, monkeypatch):
    """Also compile the wide grids, and use them whenever there is an outlier."""
    plan = grid.plan
    monkeypatch.setattr(grid, "plan", lambda *args: plan(*args)._replace(wide_side=96, most_outliers=0))
    monkeypatch.setattr(grid, "_REMAINDER_COST", 1)
    monkeypatch.setattr(neighbours, "_CPU_TILE", 4)


def wide_cloud(size, dim, seed=0):
    """Clumps of about one length scale, spread over many, and one far outlier."""
    points = 8 * cloud(20, dim)[np.arange(size) % 20] + 0.7 * cloud(size, dim, seed + 1)
    points[7] += 200
    return points


def with_outliers(size, dim, seed=0):
    points = 5.0 + 0.4 * cloud(size, dim, seed)
    points[[3, 40, 41], 0] += 60, -25, -25.5
    return points


GRIDS = [("small_grids", with_outliers), pytest.param("wide_grids", wide_cloud, marks=pytest.mark.slow)]


def losses(log_density):
    """The squared KSD as a function of the points: the library's, and the dense oracle's."""
    ours = lambda x: kj.ksd_squared(log_density, x, kernel=kj.IMQ(1.0))
    return ours, lambda x: oracles.stein_matrix(log_density, oracles.imq(1.0), x).mean()


def twice(function):
    return jax.jit(jax.grad(lambda x: jnp.sum(jax.grad(function)(x) ** 2)))


def assert_close(found, expected, tolerance):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max(), rtol=0)


@pytest.mark.parametrize(
    ("dim", "kernel", "oracle", "is_wide"),
    [
        (1, kj.IMQ, oracles.imq, False),
        pytest.param(2, kj.Gaussian, oracles.gaussian, False, marks=pytest.mark.slow),
        pytest.param(3, kj.IMQ, oracles.imq, False, marks=pytest.mark.slow),
        pytest.param(2, kj.IMQ, oracles.imq, True, marks=pytest.mark.slow),
    ],
)
def test_the_ksd_and_all_its_gradients_match_nested_autodiff(dim, kernel, oracle, is_wide, request):
    request.getfixturevalue("wide_grids" if is_wide else "small_grids")

    def dense(x, scale, factor, centre, w):
        matrix = oracles.stein_matrix(lambda z: standard_normal(z - centre), oracle(scale), x)
        return factor * w @ matrix @ w / w.sum() ** 2

    def ours(x, scale, factor, centre, w):
        return kj.ksd_squared(lambda z: standard_normal(z - centre), x, kernel=factor * kernel(scale), weights=w)

    args = (wide_cloud if is_wide else with_outliers)(110, dim), 1.3, 0.7, 5.1, np.linspace(1, 2, 110)
    assert "fft" in str(jax.make_jaxpr(ours)(*args))
    assert_close(*(jax.jit(jax.value_and_grad(f, range(5)))(*args) for f in (ours, dense)), 1e-10)


@pytest.mark.slow
@pytest.mark.usefixtures("small_grids")
def test_second_derivatives_and_vmap():
    ours, dense = losses(lopsided)
    assert_close(twice(ours)(cloud(50, 2)), twice(dense)(cloud(50, 2)), 1e-9)
    in_a_loop = lambda f: lambda x: jax.lax.scan(lambda _, x: (None, f(x)), None, x[None])[1][0]
    assert_close(*(twice(f)(with_outliers(50, 2) / 5) for f in (in_a_loop(ours), dense)), 1e-9)
    batch = np.stack([0.3 * cloud(50, 2), 30 * cloud(50, 2).clip(max=0)])  # all on the grid, and most beyond it
    assert_close(*(jax.jit(jax.vmap(jax.grad(f)))(batch) for f in (ours, dense)), 1e-10)


@pytest.mark.slow
@pytest.mark.usefixtures("wide_grids")
def test_second_derivatives_and_vmap_of_wide_clouds():
    ours, dense = losses(standard_normal)
    assert_close(twice(ours)(wide_cloud(50, 1)), twice(dense)(wide_cloud(50, 1)), 1e-9)
    batch = np.stack([0.3 * cloud(50, 1), wide_cloud(50, 1), np.minimum(5 * wide_cloud(50, 1), 200)])
    for found, expected in zip(*(jax.jit(jax.vmap(jax.grad(f)))(batch) for f in (ours, dense)), strict=True):
        assert_close(found, expected, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("grids", "points"), GRIDS)
def test_row_sums_between_two_clouds_and_their_derivatives(grids, points, request):
    request.getfixturevalue(grids)
    x, y, weights = points(70, 2), points(95, 2, seed=1), cloud(95, 3, seed=2)
    kernel = kj.Gaussian(0.8) + 0.5 * kj.IMQ(2.0)
    pair = lambda a, b: oracles.gaussian(0.8)(a, b) + 0.5 * oracles.imq(2.0)(a, b)
    dense = lambda x, y, w: jax.vmap(jax.vmap(pair, (None, 0)), (0, None))(x, y) @ w
    ours = lambda x, y, w: pairwise.matvec(kernel, x, y, w)
    both = lambda f: jax.jit(lambda *args: (f(*args), jax.grad(lambda *a: jnp.sum(f(*a) ** 2), (0, 1, 2))(*args)))
    assert_close(both(ours)(x, y, weights), both(dense)(x, y, weights), 1e-10)


@pytest.mark.parametrize(("grids", "points"), GRIDS)
def test_the_force_of_ksd_descent(grids, points, request):
    request.getfixturevalue(grids)
    x = points(70, 2) - 5
    kernel = kj.kernels.bind(kj.stein_kernel(standard_normal, kj.Gaussian(1.0)), x)
    expected = jax.jit(jax.grad(lambda x: oracles.stein_matrix(standard_normal, oracles.gaussian(1.0), x).sum() / 2))(x)
    assert grid.plan(kernel, x, x)
    assert_close(jax.jit(lambda x: pairwise.gradient_sums(kernel, x, x, jnp.ones(70)))(x), expected, 1e-10)


@pytest.mark.slow
@pytest.mark.usefixtures("small_grids")
def test_inner_products_of_several_clouds_with_and_without_outliers():
    clouds, weights = 0.5 * cloud(150, 2).reshape(3, 50, 2), cloud(3, 50, seed=1)
    kernel = kj.kernels.bind(kj.stein_kernel(lopsided, kj.Gaussian(1.0)), clouds[0])
    ours = jax.jit(lambda clouds: sums.between_clouds(kernel, clouds, jnp.asarray(weights), np.triu_indices(3), 1))
    dense = jax.jit(lambda x: oracles.stein_matrix(lopsided, oracles.gaussian(1.0), x.reshape(-1, 2)))
    for x in (clouds, np.where(clouds < -1.1, -40, clouds)):
        assert_close(ours(x), np.einsum("ri,risj,sj->rs", weights, dense(x).reshape(3, 50, 3, 50), weights), 1e-10)


@pytest.mark.parametrize(
    ("size", "dim", "tails"), [(5000, 2, np.inf), (3000, 1, 2.0), pytest.param(24_000, 3, 5.0, marks=pytest.mark.slow)]
)
def test_float32_with_the_default_kernel_at_the_sizes_that_choose_the_grid(size, dim, tails, monkeypatch):
    x = np.float32(0.3 + np.random.default_rng(0).standard_t(min(tails, 1e9), (size, dim)))
    evaluate = lambda x: jax.value_and_grad(lambda x: kj.ksd_squared(standard_normal, x))(x)
    with jax.enable_x64(False):
        traced = jax.jit(evaluate).trace(x)
        found = jax.device_get(traced.lower().compile()(x))
    assert "fft" in str(traced.jaxpr)
    monkeypatch.setattr(grid, "plan", lambda *_: None)
    jax.clear_caches()
    for ours, exact in zip(found, jax.jit(evaluate)(np.float64(x)), strict=True):
        assert np.linalg.norm(ours - exact) < 1e-5 * np.linalg.norm(exact)
    jax.clear_caches()


@pytest.mark.slow
def test_float32_with_a_narrow_kernel_at_a_size_that_compiles_the_wide_grid(float32):
    x, rows = np.float32(0.3 + cloud(40_000, 2)), np.arange(50)
    gradient = jax.jit(jax.grad(lambda x, scale: kj.ksd_squared(standard_normal, x, kernel=kj.IMQ(scale))))
    placed = jax.jit(lambda k: grid.placed(grid.plan(k, x, x), k, x, lambda box: jnp.mean(box.holds(x))))

    def exact_row(point, scale):  # The Stein kernel of IMQ and a standard normal, in closed form.
        u = jnp.sum((point - x) ** 2, axis=1) / scale**2
        root = (1 + u) ** -0.5
        return 2 * jnp.mean(root * (x @ point) + root**3 * (2 / scale**2 - u) - 3 * u * root**5 / scale**2) / len(x)

    for scale in np.float32([0.5, 0.1, 0.03, 0.003]):
        assert placed(kj.IMQ(scale)) > 0.99
        found = np.asarray(gradient(x, scale))[rows]
        with jax.enable_x64(True):
            expected = jax.vmap(jax.grad(exact_row), (0, None))(np.float64(x[rows]), float(scale))
        assert_close(found, np.asarray(expected), tiles._TOLERANCE)


@pytest.mark.parametrize("kernel", [kj.IMQ(), kj.IMQ(power=1.5), kj.Gaussian()])
def test_the_two_parts_of_every_level_add_up_to_the_kernel(kernel):
    ladder = splitting.ladder(jax.tree.structure(kernel), np.dtype(np.float32))
    distances = np.r_[0, np.geomspace(0.01, splitting.LONGEST, 300)]
    u = (distances / np.float64(ladder.density[:, None])) ** 2
    remainders = jax.vmap(lambda level, u: splitting.Remainder.of(kernel, level).profile(u))(ladder, u)
    assert len(ladder.density) > 0.8 * splitting.NUM_LEVELS
    np.testing.assert_allclose(
        ladder.amplitudes @ splitting.gaussians(distances).T + remainders, kernel.profile(u), atol=3e-7
    )


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_the_hilbert_curve_moves_to_an_adjacent_cell_at_every_step(dim):
    cells = np.indices((8,) * dim).reshape(dim, -1).T
    path = cells[np.argsort(jax.jit(neighbours.hilbert_keys)((cells + 0.5) / 8))]
    assert np.all(np.abs(np.diff(path, axis=0)).sum(axis=1) == 1)


def test_only_sums_that_the_grid_holds_and_speeds_up_go_there():
    large, small, wide = (np.zeros(shape, np.float32) for shape in ((10**5, 3), (1000, 2), (10**5, 4)))
    assert grid.plan(kj.IMQ(1.0), large, large)
    assert grid.plan(kj.IMQ(1.0), large, large).wide_side > 0
    assert grid.plan(kj.kernels.default_kernel(small), large, large).wide_side == 0
    assert not grid.plan(kj.IMQ(1.0), large, large[:10])
    assert not grid.plan(kj.IMQ(1.0), small, small)
    assert not grid.plan(kj.IMQ(1.0), wide, wide)
    assert not grid.plan(kj.Matern(1.0), large, large)  # its spectrum decays too slowly


def test_a_million_points_compile_to_little_memory(float32):
    gradient = jax.jit(jax.grad(lambda x: kj.ksd_squared(standard_normal, x)))
    memory = gradient.lower(jax.ShapeDtypeStruct((10**6, 3), np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**29
