"""Stationary laws of particle systems."""
