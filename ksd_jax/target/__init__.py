"""The target law: its density, bounds and draws, and the geometry that they show."""
