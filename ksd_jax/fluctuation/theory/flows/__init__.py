"""The limit theory of deterministic flows."""
