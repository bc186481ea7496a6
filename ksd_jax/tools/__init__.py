"""The jobs that share the Stein kernel, one to a file. Their public names are exported by `ksd_jax`."""
