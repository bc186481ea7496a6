"""The limit N -> infinity of particle systems, in NumPy float64. `ksd_jax.fluctuation` exports what users call."""
