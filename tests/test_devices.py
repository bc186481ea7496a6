"""Four devices give one device's answers, in one process and in two.

JAX fixes its devices when it starts, so each test runs this file as a script in new processes.
"""

import json
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from oracles import cloud, lopsided

import ksd_jax as kj
from ksd_jax import pairwise

pytestmark = pytest.mark.slow


def answers():
    """No size here is a multiple of four."""
    points, ring = cloud(37, 2), kj.systems.McKeanVlasov(interaction=kj.Fourier({1: 1.0}), beta=2.0)
    runs = kj.fluctuation.estimate(ring, [0.0, 0.2], key=jax.random.key(0), num_particles=10, num_runs=35)
    chains = kj.chain_algorithm(lopsided)
    results = {
        "chains": chains.step(jax.random.key(0), chains.init(points))[0].particles,
        "descend": kj.descend(lopsided, points, max_steps=5).particles,
        "svgd": kj.svgd(lopsided, points, max_steps=5).particles,
        "three points": kj.ksd(lopsided, points[:3], kernel=lambda x, y: jnp.exp(x @ y)),
        "fit": kj.goodness_of_fit(lopsided, cloud(1201, 2), key=jax.random.key(0)).statistics,
        "estimate": runs.interacting_runs,
    }
    # Rounding steers a whole run of `sample`, so its answers agree only as far as they are accurate.
    spread = np.std(np.asarray(kj.sample(lambda x: -(x**2) / 18, 0.0, key=jax.random.key(0)).particles))
    results["sample"] = np.round(spread, 1)
    return {name: np.asarray(value).tolist() for name, value in results.items()}


def general_answers():
    """A general system, a singular one, a line search of Optax's, and a batch of data sets."""
    key, points, start = jax.random.key(0), cloud(37, 2), kj.systems.Normal([0.0, 1.0], 1.0)
    options = {"key": key, "num_particles": 10, "num_runs": 35, "initial": start, "test_function": jnp.sin}
    runs = kj.fluctuation.estimate(kj.systems.models.cucker_smale(noise=0.5), 0.2, step_size=0.1, **options)
    fits = kj.sample_many(lambda x, centre: -((x - centre) ** 2) / 2, 0.0, np.arange(9.0), key=key)
    results = {
        "flock": runs.values,
        "gas": kj.systems.simulate(kj.systems.models.log_gas(50.0, 2), points, 0.02, key=key, step_size=0.01),
        "lbfgs": kj.descend(lopsided, points, optimizer=optax.lbfgs(), max_steps=3).particles,
        "sets": np.r_[np.round(np.mean(np.asarray(fits.particles), axis=1), 1), fits.batched],
    }
    return {name: np.asarray(value).tolist() for name, value in results.items()}


def grid_answers():
    """Sums on the FFT grid: one with a few points beyond it, and one that needs the wide grid."""
    points = cloud(32_001, 1) * np.where(np.arange(32_001) % 9000 == 0, 3000, 1)[:, None]
    normal, results = lambda x: -jnp.sum(x**2) / 2, {}
    gradient = jax.jit(jax.grad(lambda x, kernel: kj.ksd_squared(normal, x, kernel=kernel)))
    force = jax.jit(lambda x, kernel: pairwise.gradient_sums(kernel, x, x, jnp.ones(len(x)) / len(x)))
    for scale in (1.0, 0.003):
        kernel = kj.Gaussian(scale)
        results[f"ksd {scale}"] = gradient(points, kernel)
        results[f"force {scale}"] = force(points, kernel)
    return {name: np.asarray(value).tolist() for name, value in results.items()}


def check_that_the_work_is_divided(mesh):
    """Sharded input, under jit: each device's program holds a quarter of the pairs in each direction."""
    gradient = jax.jit(jax.grad(lambda x: kj.ksd_squared(lopsided, x)))
    expected = np.asarray(gradient(cloud(128, 2)))
    with jax.set_mesh(mesh):
        points = jax.device_put(cloud(128, 2), NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
        program = gradient.lower(points).compile()
        np.testing.assert_allclose(program(points), expected, atol=1e-13)
    assert "f64[32,32]" in program.as_text()
    assert "f64[128,128]" not in program.as_text()


def launch(*commands):
    children = [subprocess.Popen([sys.executable, __file__, *args], stdout=subprocess.PIPE) for args in commands]
    try:
        outputs = [child.communicate(timeout=900)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0] * len(children)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize(
    ("processes", "compute"), [(1, answers), (2, answers), (1, general_answers), (1, grid_answers)]
)
def test_four_devices_agree_with_one(processes, compute):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    expected = compute()
    for found in launch(*([address, str(processes), str(index), compute.__name__] for index in range(processes))):
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, rtol=1e-9, atol=1e-12, err_msg=name)


if __name__ == "__main__":
    address, processes, index = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4 // processes)
    if processes == 1:
        mesh = jax.make_mesh((2, 2), ("rows", "columns"))  # explicit axes
        check_that_the_work_is_divided(mesh)
    else:
        loopback = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, processes, index, **loopback)
        mesh = Mesh(jax.devices(), ("devices",))  # an automatic axis
    with jax.set_mesh(mesh):
        print(json.dumps(globals()[sys.argv[4]]()), flush=True)
