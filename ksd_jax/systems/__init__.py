"""Interacting particle systems: their definitions, initial laws, equilibria and simulation."""

from ksd_jax.systems.definitions import GradientFlow, KSDFlow, McKeanVlasov, System
from ksd_jax.systems.equilibria.solve import Equilibrium, equilibrium
from ksd_jax.systems.laws import Law, Normal, Uniform
from ksd_jax.systems.simulation.runs import SimulationError
from ksd_jax.systems.simulation.simulate import Coupled, simulate, simulate_coupled

__all__ = [
    "Coupled",
    "Equilibrium",
    "GradientFlow",
    "KSDFlow",
    "Law",
    "McKeanVlasov",
    "Normal",
    "SimulationError",
    "System",
    "Uniform",
    "equilibrium",
    "simulate",
    "simulate_coupled",
]
