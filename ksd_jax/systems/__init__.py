"""Interacting particle systems: their definitions, initial laws, equilibria and simulation."""

from ksd_jax.systems.definitions import GradientFlow, KSDFlow, McKeanVlasov, System
from ksd_jax.systems.equilibria import Equilibrium, equilibrium
from ksd_jax.systems.laws import Law, Normal, Uniform

__all__ = [
    "Equilibrium",
    "GradientFlow",
    "KSDFlow",
    "Law",
    "McKeanVlasov",
    "Normal",
    "System",
    "Uniform",
    "equilibrium",
]
