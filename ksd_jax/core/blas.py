"""Keeping NumPy's threads out of XLA's way."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)  # finding the libraries takes milliseconds


@contextmanager
def single_threaded(active: bool = True) -> Iterator[None]:
    """For small host products between compiled calls. After each, idle BLAS threads would spin on XLA's cores."""
    with _controller().limit(limits=1 if active else None, user_api="blas"):
        yield
