"""Sampling a target from its log-density alone."""

from ksd_jax.sampling.algorithm import chain_algorithm
from ksd_jax.sampling.sampler import sample

__all__ = ["chain_algorithm", "sample"]
