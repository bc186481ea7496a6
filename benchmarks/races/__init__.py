"""What `benchmarks/run.py` times. A module here registers functions that each set up one race."""

from collections.abc import Callable
from typing import NamedTuple

REGISTERED = {}


class Race(NamedTuple):
    """One job at one size. Setting it up must neither compile our call nor import a peer.

    Attributes:
        ours: The call, as a user would make it.
        peers: By name, a function that imports and sets up a peer, and returns its call.
        agree: Given our answer and a peer's, it raises if they differ.
        flops: The matrix-product arithmetic of one call, to compare with the machine's rate.
    """

    ours: Callable
    peers: dict[str, Callable[[], Callable]] | None = None
    agree: Callable | None = None
    flops: float | None = None


def benchmark(cpu, gpu=()):
    """Register a function that returns a `Race`, with the lists of keyword arguments to run on each device.

    The harness itself handles `x64=True`, by enabling float64.
    """

    def register(function):
        REGISTERED[function.__name__] = function, {"cpu": cpu, "gpu": gpu}
        return function

    return register
