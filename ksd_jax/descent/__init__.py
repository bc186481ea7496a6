"""Particles that follow a gradient: the step, its run, and the KSD, SVGD and MMD methods."""
