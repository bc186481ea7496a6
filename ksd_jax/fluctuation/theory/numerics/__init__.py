"""Quadrature, grids and refinement, which the flows and the noisy systems share."""
