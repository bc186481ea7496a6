"""Tests run in float64, unless they ask for the `float32` fixture."""

import jax
import matplotlib
import pytest

jax.config.update("jax_enable_x64", True)
matplotlib.use("agg")


@pytest.fixture
def float32():
    """JAX's default setting."""
    with jax.enable_x64(False):
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry each time XLA compiles."""
    events = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
