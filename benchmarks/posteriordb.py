"""Eight posteriors of posteriordb (Magnusson et al., BSD-3), read from a clone of stan-dev/posteriordb.

A model takes the data and returns the number of free coordinates and a function of them, which gives
the log-density and the parameters in the order of the reference draws.
"""

import json
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import cauchy, gamma, multivariate_normal, norm, t


def _linear_model(design, response, prior=lambda coefficients, noise: 0.0):
    def model(free):
        coefficients, noise = free[:-1], jnp.exp(free[-1])
        likelihood = jnp.sum(norm.logpdf(response, design @ coefficients, noise))
        return likelihood + prior(coefficients, noise) + free[-1], jnp.append(coefficients, noise)

    return design.shape[1] + 1, model


def _with_intercept(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def kidscore_momiq(data):
    return _linear_model(_with_intercept(data["mom_iq"]), data["kid_score"], lambda _, s: cauchy.logpdf(s, scale=2.5))


def logmesquite(data):
    sizes = np.log([data[name] for name in ["diam1", "diam2", "canopy_height", "total_height", "density"]])
    return _linear_model(_with_intercept(*sizes, data["group"]), np.log(data["weight"]))


def autoregression(data):
    windows = np.lib.stride_tricks.sliding_window_view(data["y"], int(data["K"]) + 1)[:, ::-1]
    prior = lambda b, s: jnp.sum(norm.logpdf(b, scale=10)) + cauchy.logpdf(s, scale=2.5)
    return _linear_model(_with_intercept(windows[:, 1:]), windows[:, 0].copy(), prior)


def blr(data):
    return _linear_model(data["X"], data["y"], lambda b, s: jnp.sum(norm.logpdf(jnp.append(b, s), scale=10)))


def diamonds(data):
    design = np.roll(_with_intercept((data["X"] - data["X"].mean(axis=0))[:, 1:]), -1, axis=1)
    prior = lambda b, s: jnp.sum(norm.logpdf(b[:-1])) + t.logpdf(b[-1], 3, loc=8, scale=10) + t.logpdf(s, 3, scale=10)
    return _linear_model(design, data["Y"], prior)


def eight_schools(data):
    def model(free):
        mean, spread, standard = free[0], jnp.exp(free[1]), free[2:]
        effects = mean + spread * standard
        value = jnp.sum(norm.logpdf(data["y"], effects, data["sigma"]) + norm.logpdf(standard))
        value += norm.logpdf(mean, scale=5) + cauchy.logpdf(spread, scale=5) + free[1]
        return value, jnp.append(effects, jnp.array([mean, spread]))

    return 10, model


def gp_regr(data):
    separation = data["x"][:, None] - data["x"]

    def model(free):
        length, amplitude, noise = parameters = jnp.exp(free)
        covariance = amplitude**2 * jnp.exp(-((separation / length) ** 2) / 2) + noise * np.eye(len(separation))
        value = multivariate_normal.logpdf(data["y"], 0 * data["y"], covariance) + jnp.sum(free)
        prior = gamma.logpdf(length, 25, scale=0.25) + norm.logpdf(amplitude, scale=2) + norm.logpdf(noise)
        return value + prior, parameters

    return 3, model


def gauss_mix(data):
    def model(free):
        means, sds = free[0] + jnp.exp(free[1]) * np.arange(2), jnp.exp(free[2:4])
        shares = jax.nn.log_sigmoid(free[4] * np.array([1, -1]))
        first, second = (shares[k] + norm.logpdf(data["y"], means[k], sds[k]) for k in range(2))
        prior = jnp.sum(norm.logpdf(means, scale=2) + norm.logpdf(sds, scale=2) + 5 * shares) + jnp.sum(free[1:4])
        return jnp.sum(jnp.logaddexp(first, second)) + prior, jnp.hstack([means, sds, jnp.exp(shares[0])])

    return 5, model


MODELS = {
    "kidiq-kidscore_momiq": kidscore_momiq,
    "mesquite-logmesquite": logmesquite,
    "arK-arK": autoregression,
    "sblrc-blr": blr,
    "diamonds-diamonds": diamonds,
    "eight_schools-eight_schools_noncentered": eight_schools,
    "gp_pois_regr-gp_regr": gp_regr,
    "low_dim_gauss_mix-low_dim_gauss_mix": gauss_mix,
}


def load(name, clone):
    """The dimension, the model and the reference draws of a posterior."""

    def read(pattern):
        path = next(Path(clone).glob(pattern + ".json.zip"))
        return json.loads(zipfile.Path(path, path.stem).read_text())

    data = {key: np.array(value, float) for key, value in read(f"**/data/data/{name.partition('-')[0]}").items()}
    draws = np.hstack([list(chain.values()) for chain in read(f"**/draws/draws/{name}")]).T
    return *MODELS[name](data), draws


def errors(points, reference):
    """Root-mean-square errors of the means and of the sds, in the reference's sds."""
    points = np.asarray(points, float)
    gaps = (points.mean(0) - reference.mean(0), points.std(0) - reference.std(0)) / reference.std(0)
    return np.sqrt(np.mean(gaps**2, axis=1))
