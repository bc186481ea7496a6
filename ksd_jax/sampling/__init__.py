"""Sampling a target from its log-density alone."""

from ksd_jax.sampling.sampler import sample

__all__ = ["sample"]
