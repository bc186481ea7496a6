"""NumPyro models as targets. Install the extra `ksd-jax[numpyro]`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ksd_jax.core.inputs import as_key, is_literal_array
from ksd_jax.runs.driver import Interrupted
from ksd_jax.runs.result import Result, SamplingError
from ksd_jax.runs.storage import PathLike
from ksd_jax.sampling import sample

Sites = dict[str, Array]


class NumPyroTarget(NamedTuple):
    """A model in unconstrained coordinates, where the Stein identity holds and every tool applies.

    Attributes:
        log_density: Of one dict of unconstrained sites, Jacobians included.
        initial_position: One such dict, at which the density and its gradient are finite.
        constrain: Maps particles, with a leading axis, to the model's own values and its deterministic sites.
        unconstrain: Maps draws with a leading axis, such as `mcmc.get_samples()`, the other way.
    """

    log_density: Callable[[Sites], Array]
    initial_position: Sites
    constrain: Callable[[Sites], Sites]
    unconstrain: Callable[[Sites], Sites]


def from_numpyro(model: Callable[..., Any], *args: Any, key: Array, **kwargs: Any) -> NumPyroTarget:
    """The posterior of `model(*args, **kwargs)`, for any function of this library. `key` seeds the start."""
    from numpyro import handlers
    from numpyro.infer import init_to_uniform, util

    key = as_key(key)
    seeded = handlers.substitute(handlers.seed(model, key), substitute_fn=init_to_uniform)
    trace = handlers.trace(seeded).get_trace(*args, **kwargs)
    latent = [name for name, site in trace.items() if site["type"] == "sample" and not site["is_observed"]]
    if not latent:
        raise ValueError("The model has no latent site: every `numpyro.sample` in it is observed.")
    if discrete := [name for name in latent if trace[name]["fn"].support.is_discrete]:
        raise ValueError(
            f"The sites {discrete} are discrete, and have no score. Pass their observed values, or sum them "
            "out, for instance with `numpyro.distributions.MixtureSameFamily`."
        )
    info = util.initialize_model(key, model, model_args=args, model_kwargs=kwargs)

    def unconstrain(sites: Sites) -> Sites:
        return util.unconstrain_fn(model, args, kwargs, {name: sites[name] for name in latent})

    def constrain(sites: Sites) -> Sites:
        return util.constrain_fn(model, args, kwargs, sites, return_deterministic=True)

    log_density = lambda sites: -info.potential_fn(sites)
    return NumPyroTarget(log_density, info.param_info.z, jax.vmap(constrain), jax.vmap(unconstrain))


def sample_numpyro(
    model: Callable[..., Any],
    *args: Any,
    key: Array,
    num_particles: int = 256,
    starts: Sites | None = None,
    max_seconds: float | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Result:
    """`sample` for `model(*args, **kwargs)`. The particles are a dict of constrained and deterministic sites.

    The result's `ksd` and `history` refer to the unconstrained coordinates. `starts` holds values of every latent
    site, as the model sees them, along a leading axis.

    >>> import numpyro
    >>> model = lambda: numpyro.sample("rate", numpyro.distributions.Gamma(3.0, 1.0))
    >>> round(float(sample_numpyro(model, key=jax.random.key(0)).particles["rate"].mean()), 1)
    3.0
    """
    target = from_numpyro(model, *args, key=key, **kwargs)
    constrained = lambda result: result.replace(particles=target.constrain(result.particles))
    options: dict[str, Any] = {"num_particles": num_particles, "checkpoint": checkpoint, "progress": progress}
    options |= {
        "starts": starts and target.unconstrain(jax.tree.map(jnp.asarray, starts, is_leaf=is_literal_array)),
        "max_seconds": max_seconds,
    }
    try:
        return constrained(sample(target.log_density, target.initial_position, key=key, **options))
    except (SamplingError, Interrupted) as error:
        error.result = None if error.result is None else constrained(error.result)
        raise
