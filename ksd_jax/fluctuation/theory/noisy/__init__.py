"""The limit theory of systems with noise."""
