"""Systems whose fluctuation is known, from closed forms or from spectral solvers that share no code with ours."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import ksd_jax as kj
from ksd_jax import systems

NOISY_TIMES, FLOW_TIMES = np.array([0, 0.25, 0.5, 1, 2, 5]), np.array([0, 0.5, 1, 2, 5, 10])


class Case(NamedTuple):
    system: systems.System
    times: np.ndarray
    interacting: np.ndarray
    independent: np.ndarray
    options: dict


def torus(series, sign, beta, period=2 * np.pi, times=NOISY_TIMES):
    c, modes = np.array(list(series.values())), np.array(list(series)).reshape(len(series), -1)
    rates, a = np.sum((2 * np.pi * modes / period) ** 2, axis=1) / beta, 1 + sign * beta * c / 2
    exact = (1 / a + (1 - 1 / a) * np.exp(-2 * np.outer(times, rates * a))) @ c
    system = systems.McKeanVlasov(interaction=sign * kj.Fourier(series, period), beta=beta)
    return Case(system, times, exact, c.sum(), {})


def quadratic(kappa, a=1.0, beta=2.0, length_scale=1.0, times=NOISY_TIMES, centre=0.0, dim=1):
    variance = 1 / (beta * (a + kappa))
    overlap = length_scale / np.sqrt(length_scale**2 + 2 * variance)
    excess = (1 / (beta * a) - variance) * (1 - np.exp(-2 * a * times))
    data = np.array([a, kappa, centre])
    potential, interaction = lambda x: data[0] * jnp.sum((x - data[2]) ** 2) / 2, lambda r: data[1] * jnp.sum(r**2) / 2
    exact = 1 - overlap**dim + dim * excess * overlap ** (dim + 2) / length_scale**2
    system = systems.McKeanVlasov(potential, interaction, beta, dim=dim)
    return Case(system, times, exact, 1 - overlap**dim, {"norm": kj.Gaussian(length_scale)})


def double_well(sign, exact):
    system = systems.McKeanVlasov(lambda x: jnp.sum(x**4 / 4 - x**2 / 2), sign * kj.Gaussian(1.0), beta=2)
    return Case(system, NOISY_TIMES, np.array(exact), exact[0], {})


def ksd_flow(interacting, independent, **options):
    system = systems.KSDFlow(lambda x: -jnp.sum(x**2) / 2, kj.Gaussian(1.0))
    return Case(system, FLOW_TIMES, np.array(interacting), np.array(independent), options)


CASES = {
    "ksd_at_target": ksd_flow([2, 0.59743479312, 0.2984164769, 0.1248272802, 0.030839451516, 0.010901309598], 2),
    "ksd_off_target": ksd_flow(
        [1.1273172012, 0.23748778875, 0.11315659207, 0.053093616369, 0.01918612061, 0.0091150831015],
        [1.1273172012, 1.822287483, 1.9443874911, 2.007376353, 2.0214085014, 2.01444045],
        initial=systems.Normal([1], 0.5),
    ),
    "circle_repulsive": torus({1: 1, 2: 0.5}, 1, 2),
    "circle_period_5": torus({1: 1, 2: 0.5}, 1, 2, period=5),
    "circle_attractive": torus({1: 1, 2: 0.5}, -1, 1),
    "torus_2d": torus({(1, 0): 1, (0, 1): 1, (1, 1): 0.5}, 1, 2),
    "well_repulsive": double_well(
        1, [0.44632417663, 0.40189072228, 0.37577643569, 0.34452311903, 0.3174995397, 0.30504119461]
    ),
    "well_attractive": double_well(
        -1, [0.38362527288, 0.43706196751, 0.47652369737, 0.53643518511, 0.6163642429, 0.71093626125]
    ),
    "quadratic_attractive": quadratic(1.0),
    "quadratic_repulsive": quadratic(-0.5),
    "circle_cold": torus({1: 1, 2: 0.5}, 1, 50, times=NOISY_TIMES * 2),
    "circle_hot": torus({1: 30, 2: 10}, 1, 0.02, times=NOISY_TIMES / 30),
    "quadratic_stiff": quadratic(3e3, a=1e3, length_scale=0.02, times=NOISY_TIMES / 1e3),
    "quadratic_far": quadratic(1.0, centre=1e5),
    "quadratic_2d": quadratic(1.0, dim=2, times=NOISY_TIMES[:4]),
    "quadratic_5d": quadratic(1.0, dim=5, times=NOISY_TIMES[:3]),
}

# No closed form is known for these, so `predict` and `estimate` check each other.
UNSOLVED = {
    "banana_2d": (
        systems.KSDFlow(lambda x: -(x[0] ** 2) / 2 - (x[1] - 0.3 * x[0] ** 2) ** 2 / 2, kj.Gaussian(1.5)),
        np.array([0, 0.2, 0.5]),
        {"initial": systems.Normal([0.5, 0.0], 0.8)},
    ),
    "well_from_one_side": (CASES["well_attractive"].system, NOISY_TIMES[:5], {"initial": systems.Normal(1.0, 0.5)}),
}


def scores(case, result):
    """The errors of both curves and of their difference, in standard errors."""
    exact = case.interacting, case.independent, case.interacting - case.independent
    names = "interacting", "independent", "difference"
    found = [(getattr(result, name), getattr(result, f"{name}_stderr")) for name in names]
    return np.array([(mean - value) / (error + 1e-7) for (mean, error), value in zip(found, exact, strict=True)])
