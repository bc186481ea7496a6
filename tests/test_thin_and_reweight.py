import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chains import FIXTURE, imq_stein_matrix, metropolis, mixture, normal
from scipy import optimize, special

import ksd_jax as kj
from ksd_jax.core import budget
from ksd_jax.discrepancy.problem import read
from ksd_jax.target import geometry
from ksd_jax.tools import reweighting, simplex
from ksd_jax.tools.moments import Moments


def greedy(matrix, size):
    cost, picked = np.diag(matrix).copy(), []
    for _ in range(size):
        picked.append(int(cost.argmin()))
        cost += 2 * matrix[picked[-1]]
    return picked


def test_thin_agrees_with_stein_thinning_kernax_and_coreax():
    assert kj.thin(normal, FIXTURE, 6, kernel=kj.IMQ(1.0)).tolist() == [0, 11, 36, 9, 13, 12]


def test_regularized_thinning_agrees_with_kernax():
    two_modes = lambda x: jnp.logaddexp(-jnp.sum((x - 1) ** 2), -jnp.sum((x + 1) ** 2))
    picked = kj.thin(two_modes, FIXTURE, 12, kernel=kj.IMQ(1.0), regularize=True)
    assert picked.tolist() == [13, 3, 9, 7, 12, 23, 19, 21, 17, 24, 10, 31]  # kernax 0.3.0
    with pytest.raises(ValueError, match="needs the log-density"):
        kj.thin(-FIXTURE, FIXTURE, 12, kernel=kj.IMQ(1.0), regularize=True)


@pytest.mark.parametrize(("count", "dim"), [(1, 1), (257, 3), (300, 70)])
def test_thin_is_the_dense_greedy_rule(count, dim):
    x, scores = np.random.default_rng(dim).normal(size=(2, count, dim))
    assert kj.thin(scores, x, 20, kernel=kj.IMQ(1.5)).tolist() == greedy(imq_stein_matrix(x, scores, 1.5), 20)


def test_thin_takes_sums_and_plain_functions():
    imq = lambda x, y: (1 + jnp.sum((x - y) ** 2)) ** -0.5
    x, products = FIXTURE, FIXTURE @ FIXTURE.T
    linear = products * (1 + products) - np.diag(products)[:, None] - np.diag(products) + 2
    assert kj.thin(-x, x, 15, kernel=0.3 * kj.Linear() + imq).tolist() == greedy(
        imq_stein_matrix(x, -x) + 0.3 * linear, 15
    )


def exact_weights(matrix):
    root = np.linalg.cholesky(matrix + 1e-12 * np.eye(len(matrix)))
    weights = optimize.nnls(root.T, np.linalg.solve(root, np.ones(len(matrix))), maxiter=10**5)[0]
    return weights / weights.sum()


@pytest.mark.parametrize(
    ("x", "goodpoints"),  # the KSD that goodpoints 0.6.3 reaches by `reopt_simplex`
    [
        (FIXTURE, 0.12711116696575828),
        (np.random.default_rng(0).normal(0.3, 1, (500, 2)), 0.020318400356240413),
        (np.random.default_rng(0).normal(0.3, 1, (500, 10)), 0.24590978278853137),
    ],
)
def test_reweight_reaches_the_minimum(x, goodpoints):
    matrix, weights = imq_stein_matrix(x, -x), np.asarray(kj.reweight(-x, x, kernel=kj.IMQ(1.0)))
    best = exact_weights(matrix)
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1)
    assert weights @ matrix @ weights <= best @ matrix @ best * (1 + 1e-7) + 1e-9 * np.diag(matrix).mean()
    assert np.sqrt(weights @ matrix @ weights) <= goodpoints * (1 + 1e-7)


def test_reweight_without_storing_the_matrix(monkeypatch):
    monkeypatch.setattr(reweighting, "_STORED_ROWS", 0)
    x = np.random.default_rng(1).normal(0.3, 1, (600, 3))
    x[:3] *= 1e3  # burn-in
    x[100:200] = x[99]  # a stuck chain
    matrix, weights = imq_stein_matrix(x, -x), np.asarray(kj.reweight(-x, x, kernel=kj.IMQ(1.0), tolerance=1e-4))
    keep = np.r_[3:100, 200:600]
    best = exact_weights(matrix[np.ix_(keep, keep)])
    assert weights @ matrix @ weights <= best @ matrix[np.ix_(keep, keep)] @ best * (1 + 1e-4)


@pytest.mark.parametrize("x", [FIXTURE, np.random.default_rng(0).normal(size=(300, 2))], ids=["whole", "low rank"])
def test_reweight_refuses_an_indefinite_kernel(x):
    with pytest.raises(ValueError, match="positive semi-definite"):
        kj.reweight(-x, x, kernel=kj.IMQ(1.0) - 0.9 * kj.IMQ(1.1) - 0.2 * kj.IMQ(3.0))


@pytest.mark.parametrize(
    ("kernel", "count", "stored_rows"),
    [(kj.IMQ(2.0), 100, 300), (kj.IMQ(2.0), 300, 300), (kj.IMQ(2.0), 300, 0), (None, 300, 300)],
    ids=["whole", "stored", "recomputed", "default"],
)
def test_reweight_lowers_for_cuda_with_its_factorisations_and_loops(kernel, count, stored_rows, monkeypatch, float32):
    programs = {}

    def recorded(function):
        def call(*args, **options):
            if function not in programs:
                traced = jax.jit(partial(function, **options)).trace(*args)
                programs[function] = traced.lower(lowering_platforms=("cuda",)).as_text()
            assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args) if np.ndim(leaf) == 2)
            return function(*args, **options)

        return call

    step = simplex._step
    for name in ("_step", "_pivoted_cholesky"):
        monkeypatch.setattr(simplex, name, recorded(getattr(simplex, name)))
    monkeypatch.setattr(reweighting, "_STORED_ROWS", stored_rows)
    x = np.random.default_rng(0).normal(0.3, 1, (count, 4))
    kj.reweight(-x, x, kernel=kernel)
    assert step in programs
    assert len(programs) == 1 + (count == 300)
    for text in programs.values():
        assert "stablehlo.while" in text
        assert re.search("cusolver_potrf|stablehlo.cholesky", text)
        assert not re.search("callback|lapack|dot_general.*f32", text)


def test_the_low_rank_inverse_is_exact_in_blocks_that_do_not_divide_the_draws(monkeypatch):
    monkeypatch.setattr(budget, "_CPU_FLOATS", 100)
    factor, (row, b, remainder, extra) = np.split(np.random.default_rng(0).uniform(0.1, 1, (10, 53)), [6])
    solve = jax.jit(lambda model: model.inverse(row[None], extra)(b))
    matrix = factor.T @ factor + np.outer(row, row) + np.diag(remainder + extra)
    np.testing.assert_allclose(matrix @ solve(simplex.LowRank(factor, remainder)), b, rtol=1e-10)


SCALES = np.geomspace(1e-2, 1e2, 8)
SHAPES = np.linspace(1.0, 4.0, 8)
TARGETS = {
    "gaussian": (lambda x: normal(x / SCALES), np.zeros(8), SCALES),
    "skewed": (
        lambda x: jnp.sum(SHAPES * x - jnp.exp(x)),
        special.digamma(SHAPES),
        special.polygamma(1, SHAPES) ** 0.5,
    ),
}


@pytest.mark.parametrize("name", TARGETS)
def test_defaults_beat_plain_mcmc_by_the_error_of_moments(name):
    log_density, mean, sd = TARGETS[name]
    chains = metropolis(log_density, mean + 5 * sd, 0.75 * sd, 8000, chains=3)

    def errors(x, weights=None):
        centre = np.average(x, axis=0, weights=weights)
        spread = np.average((x - centre) ** 2, axis=0, weights=weights) ** 0.5
        return np.mean(((centre - mean) / sd) ** 2), np.mean((spread / sd - 1) ** 2)

    rms = lambda values: np.mean(values, axis=0) ** 0.5
    # The baselines have their burn-in removed for them. The tools get the whole chain.
    thinned = rms([errors(x[np.asarray(kj.thin(log_density, x, 100))]) for x in chains])
    assert (thinned < rms([errors(x[1000::70]) for x in chains]) / 2).all()
    weighted = rms([errors(x[::8], np.asarray(kj.reweight(log_density, x[::8]))) for x in chains])
    assert (weighted < rms([errors(x[1000::8]) for x in chains]) / 2).all()


@pytest.mark.parametrize(
    ("means", "scales", "weights"),
    [
        ([[-3, 0], [3, 0]], [1, 1], [0.2, 0.8]),
        ([[-500, 500], [500, 0]], [1, 0.05], [0.9, 0.1]),
    ],
)
def test_defaults_keep_the_weights_of_modes(means, scales, weights):
    x, scores, component = mixture(np.random.default_rng(0), 2000, means, scales, weights)
    share = np.mean(component(x))
    assert np.mean(component(x[np.asarray(kj.thin(scores, x, 100))])) == pytest.approx(share, abs=0.011)
    assert kj.reweight(scores, x) @ component(x) == pytest.approx(share, abs=0.011)
    if scales == [1, 1]:  # the published rule evens them out
        assert np.mean(component(x[np.asarray(kj.thin(scores, x, 100, kernel=kj.IMQ(2.0)))])) < share - 0.15


@pytest.mark.parametrize("seed", range(8))
def test_survey_finds_random_modes_and_ignores_burn_in(seed):
    rng = np.random.default_rng(seed)
    dim, count = rng.choice([1, 2, 5, 20]), rng.integers(1, 6)
    directions = rng.normal(size=(count, dim))
    means = 12 * np.arange(count)[:, None] * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    x, scores, component = mixture(rng, 3000, means, rng.uniform(0.3, 1, count), rng.dirichlet(np.full(count, 5)))
    expected = np.sort(np.bincount(component(x))) / len(x)
    away = np.geomspace(1e4, 1e3, 60)[:, None] * rng.normal(size=dim)
    x, scores = np.vstack([away, x]), np.vstack([-away, scores])
    mixing = np.linalg.qr(rng.normal(size=(dim, dim)))[0] * 10 ** rng.uniform(-1, 1, dim)
    shares = geometry.estimate_shape(x @ mixing.T + 1e4, scores @ np.linalg.inv(mixing)).shares
    np.testing.assert_allclose(np.sort(shares), expected, atol=0.005)


def test_whitening_is_exact_for_a_gaussian_from_biased_draws():
    rng = np.random.default_rng(0)
    root, x = rng.normal(size=(4, 4)), rng.exponential(size=(50, 4))
    frame = geometry.whiten(x, -x @ np.linalg.inv(root @ root.T))
    np.testing.assert_allclose(frame.matrix @ frame.matrix.T, root @ root.T, rtol=1e-8)


def test_float32_with_a_large_offset(float32):
    z = np.random.default_rng(0).normal(0.5, 1.3, (2000, 2))
    x, log_density = (1e4 + z).astype(np.float32), lambda x: normal(x - 1e4) + 1e6
    picked, weights = z[np.asarray(kj.thin(log_density, x, 100))], kj.reweight(log_density, x)
    assert weights.dtype == np.float32
    np.testing.assert_allclose([picked.mean(0), picked.std(0) - 1], 0, atol=0.03)
    np.testing.assert_allclose([np.asarray(weights) @ z, np.asarray(weights) @ z**2 - 1], 0, atol=0.01)
    assert not jax.config.jax_enable_x64


def test_new_data_compiles_nothing_and_changes_the_answer(compilations):
    x = np.random.default_rng(0).normal(0, 2, (2000, 2))
    for centre in (np.array([1.0, 0.0]), np.array([-1.0, 0.5])):
        compilations.clear()
        log_density = lambda point, centre=centre: normal(point - centre)
        picked, weights = np.asarray(kj.thin(log_density, x, 100)), np.asarray(kj.reweight(log_density, x))
        np.testing.assert_allclose([x[picked].mean(0), weights @ x], [centre, centre], atol=0.03)
    assert compilations == []


def test_defaults_keep_a_spike_inside_a_slab():
    x, scores, component = mixture(np.random.default_rng(0), 2000, [[0, 0], [0, 0]], [1, 0.1], [0.5, 0.5])
    # Each limit is two standard errors of as many independent draws.
    assert np.mean(component(x[np.asarray(kj.thin(scores, x, 100))])) == pytest.approx(np.mean(component(x)), abs=0.1)
    assert kj.reweight(scores, x) @ component(x) == pytest.approx(np.mean(component(x)), abs=0.022)


def test_thin_corrects_biased_draws_of_a_skewed_target():
    mean, sd = special.digamma(0.7), special.polygamma(1, 0.7) ** 0.5
    x = mean + 0.25 * sd + 1.25 * (np.log(np.random.default_rng(0).gamma(0.7, size=(2000, 2))) - mean)
    picked = (x[np.asarray(kj.thin(0.7 - np.exp(x), x, 100))] - mean) / sd
    np.testing.assert_allclose([picked.mean(axis=0), picked.std(axis=0) - 1], 0, atol=0.05)  # independent: 0.1


@pytest.mark.parametrize("tool", [lambda scores, x: kj.thin(scores, x, 10), kj.reweight], ids=["thin", "reweight"])
def test_draws_that_cannot_be_mended_are_refused(tool):
    x = np.random.default_rng(0).normal(size=(300, 2))
    with pytest.raises(ValueError, match="flip its sign"):
        tool(x, x)
    for missing in (x + np.array([0, 30]), np.column_stack([x[:, 0], np.abs(x[:, 1])])):
        with pytest.raises(ValueError, match=r"x\[1\] never changes sign.*bounds="):
            tool(-missing, missing)


@pytest.mark.parametrize("spacing", [np.linspace, np.geomspace])
def test_a_chain_that_is_mostly_burn_in(spacing):
    x = np.random.default_rng(0).normal(size=(2000, 2))
    x[:1600] += spacing(1e3, 3, 1600)[:, None] * np.array([1, -1])
    picked, weights = x[np.asarray(kj.thin(-x, x, 100))], np.asarray(kj.reweight(-x, x))
    errors = [picked.mean(axis=0), picked.std(axis=0) - 1, weights @ x, weights @ x**2 - 1]
    np.testing.assert_allclose(errors, 0, atol=0.05)  # the standard error of the 400 good draws


def test_streamed_moment_features_are_the_stored_ones():
    rng = np.random.default_rng(0)
    moments = Moments(rng.normal(size=(3, 20)), rng.normal(size=40), rng.uniform(1, 2, 40))
    points, modes, other = rng.normal(size=(20, 50)), rng.integers(3, size=50), rng.normal(size=41)
    features = jax.jit(Moments.features)(moments, points, modes)
    np.testing.assert_allclose(jax.jit(Moments.squares)(moments, points, modes), np.sum(features**2, axis=0))
    np.testing.assert_allclose(jax.jit(Moments.products)(moments, points, modes, other), other @ features)


def test_every_row_is_scored_and_checked_in_blocks_that_do_not_divide_the_draws(monkeypatch):
    monkeypatch.setattr(budget, "_CPU_FLOATS", 3000)
    x, log_density = np.random.default_rng(0).normal(size=(10_003, 3)), lambda x: normal(x) + 0 * jnp.log(50 - x[0])
    np.testing.assert_allclose(read(log_density, x, None)[1], -x)
    x[-1, 0] = 60
    with pytest.raises(ValueError, match="not finite at row 10002"):
        kj.thin(log_density, x, 10)


def test_thinning_finds_the_few_useful_draws_among_much_burn_in():
    draws = np.r_[np.linspace(2e3, 3, 199_700), np.random.default_rng(0).normal(size=300)]
    picked = draws[np.asarray(kj.thin(lambda x: -(x**2) / 2, draws, 40))]
    assert len(set(picked)) > 24  # twice the useful draws that a random subset of 8,192 would hold
    assert abs(picked.mean()) < 3 * 40**-0.5
    assert abs(picked.std() - 1) < 3 * 80**-0.5
