"""Time stepping of particle systems."""
