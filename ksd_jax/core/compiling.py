"""Wrappers of `jax.jit` that bound the number of cached programs, compile faster or compile in the background."""

import collections
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from ksd_jax.core import budget, internals
from ksd_jax.core.process import isolation

# Each compiled program holds some hundreds of memory maps, and by default Linux allows a process 65,530 of them.
_MOST_PROGRAMS = 96

# With these compiler options, a loop of small operations compiles in a third of the time and runs about as fast.
_QUICK: dict[str, Any] = {"xla_backend_optimization_level": 1}
# By default the code is compiled in 32 parts. Each has a fixed cost, so more parts than cores only waste time.
_QUICK["xla_cpu_parallel_codegen_split_count"] = min(os.cpu_count() or 1, 32)
if jax.__version_info__ < (0, 11):
    _QUICK["xla_cpu_use_fusion_emitters"] = False
# XLA splits every sum of over 32 terms into a tree of partial sums, and compiles each level as a function of its own.
_PLAIN_SUMS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}

# The number of compiled programs that each jitted function holds in its cache.
_programs: collections.Counter[Any] = collections.Counter()
_counting = threading.Lock()


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Like `jax.jit`, but the function is traced in `isolation` and the number of cached programs is bounded.

    When the bound is reached, the cache of the function that holds the most programs is cleared.
    """

    @functools.wraps(function)
    def traced(*args: Any, **keywords: Any) -> Any:
        with _counting:
            if _programs.total() >= _MOST_PROGRAMS:
                _programs.pop(fullest := _programs.most_common(1)[0][0])
                fullest.clear_cache()
            _programs[compiled] += 1
        with isolation():
            return function(*args, **keywords)

    compiled = jax.jit(traced, **options)
    return compiled


@functools.cache
def _jitted(function: Callable[..., Any], quick: bool, short_sums: bool, **options: Any) -> Any:
    """A cached `jit(function)`. With `quick`, the CPU compiler optimises less, so that it finishes sooner."""
    settings = _QUICK | _PLAIN_SUMS if short_sums else _QUICK
    return jit(function, compiler_options=settings if quick and budget.on_cpu() else None, **options)


def quick_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jit` for a function that usually takes longer to compile than to run, so that it is compiled with less effort.

    A caller can pass `quick=False` to get full optimisation for a long computation. Inside another JAX transformation
    `quick` has no effect, since only the outermost `jit` accepts compiler options. With `short_sums=True` it
    compiles faster still, but adds terms one after another, so that a long sum has a larger rounding error.
    """

    def call(*args: Any, quick: bool = True, short_sums: bool = False, **keywords: Any) -> Any:
        quick = quick and internals.is_outside_traces()
        return _jitted(function, quick, quick and short_sums, **options)(*args, **keywords)

    return call


def ahead(function: Callable[..., Any], *example: Any, quick: bool) -> Callable[..., Any]:
    """Start compiling `function` on a background thread, for arguments with the shapes and dtypes of `example`.

    The function that is returned waits for the compilation to finish and then runs. XLA releases the GIL while it
    compiles, so the caller can do other work in the meantime.
    """
    compiled, done = _jitted(function, quick, False), Future[None]()
    lowered = compiled.lower(*example)

    def compile_() -> None:
        try:
            lowered.compile()  # `compiled` finds the executable in JAX's own cache
        finally:
            done.set_result(None)

    threading.Thread(target=compile_, name="ksd_jax compiler").start()

    def call(*args: Any) -> Any:
        done.result()
        return compiled(*args)

    return call


def side_by_side(work: Callable[[int], Any], count: int) -> list[Any]:
    """Return `[work(k) for k in range(count)]`, with each call on its own thread.

    A compiled loop of small operations uses only one core, so several such loops can run in parallel.
    """
    x64 = jax.enable_x64.value

    def as_here(index: int) -> Any:
        with isolation(), jax.enable_x64(x64):  # each thread has its own settings
            return work(index)

    with ThreadPoolExecutor(max(count - 1, 1)) as threads:
        others = [threads.submit(as_here, index) for index in range(1, count)]
        return [work(0), *(other.result() for other in others)]
