"""Markov chains: their geometry, their kernels, their adaptation and their running sums."""
