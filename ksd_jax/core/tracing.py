"""Users' functions as pytrees: the program is the structure and the captured arrays are the leaves.

Passing a function to `jit` as a static argument goes wrong in both directions. A fresh closure
recompiles though nothing changed, and a function whose captured data did change gets the old answer.
`lift` traces the function on every call instead, which takes milliseconds. Equal programs then share
one executable, new data is only a new argument, and captured tracers can be differentiated.
"""

import contextlib
import hashlib
import math
import os
import re
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, linear_util

from ksd_jax.core import devices
from ksd_jax.core.pytree import Module, PyTree, is_concrete, static

_NO_MESH = jax.sharding.AbstractMesh((), ())  # a program traced on a mesh could not run on one of its devices


def _describe(value: Any) -> Hashable:
    """Describe a jaxpr, or one of its parameters, so that equal descriptions compute the same thing."""
    if isinstance(value, core.ClosedJaxpr):
        return _describe_equations(value.jaxpr), _describe(value.consts)
    if isinstance(value, core.Jaxpr):
        return _describe_equations(value)
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    if isinstance(value, linear_util.WrappedFun):  # a custom derivative rule, wrapped anew by each trace
        return value.debug_info.func_src_info
    if hasattr(value, "__array__") and not isinstance(value, type):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        return array.shape, array.dtype.name, hashlib.sha256(array.tobytes()).digest()
    return value


def _describe_equations(jaxpr: core.Jaxpr) -> Hashable:
    numbers: dict[core.Var, int] = {}

    def name(atoms: Any) -> Hashable:
        return tuple(
            (_describe(a.val) if isinstance(a, core.Literal) else numbers.setdefault(a, len(numbers)), a.aval)
            for a in atoms
        )

    def parameters(equation: core.JaxprEqn) -> Hashable:
        # `out_trees` is a thunk of `custom_vjp` that only restates the rule's output structure.
        return tuple((key, _describe(value)) for key, value in equation.params.items() if key != "out_trees")

    inputs = name([*jaxpr.constvars, *jaxpr.invars])
    body = tuple((e.primitive.name, name(e.invars), parameters(e), name(e.outvars)) for e in jaxpr.eqns)
    return inputs, body, name(jaxpr.outvars)


def _walk(equations: list[core.JaxprEqn], repeats: int = 1) -> Iterator[tuple[core.JaxprEqn, int]]:
    """Equations at every depth, each with the number of times that the scans around it run it."""
    for equation in equations:
        yield equation, repeats
        for inner in core.jaxprs_in_params(equation.params):
            yield from _walk(inner.eqns, repeats * equation.params.get("length", 1))


class Program:
    """A jaxpr that compares equal to any other trace of the same computation."""

    def __init__(
        self, jaxpr: core.Jaxpr, output: jax.tree_util.PyTreeDef, num_captured: int, hidden: Hashable = None
    ) -> None:
        self.jaxpr, self.output, self._num_captured = jaxpr, output, num_captured
        self._description = (_describe_equations(jaxpr), output, num_captured, hidden)
        self._hash = hash(self._description)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._description == other._description

    def __repr__(self) -> str:
        """A digest that is the same in every process, so that a checkpoint can recognise its problem."""
        text = re.sub(r" at \S+", "", repr(self._description))  # addresses and source locations
        return f"Program({hashlib.sha256(text.encode()).hexdigest()[:16]})"

    @cached_property
    def equations(self) -> list[core.JaxprEqn]:
        """Every equation, those of inner jaxprs included."""
        return [equation for equation, _ in _walk(self.jaxpr.eqns)]

    @cached_property
    def primitives(self) -> frozenset[str]:
        """The names of the primitives that it uses, at every depth."""
        return frozenset(equation.primitive.name for equation in self.equations)

    @cached_property
    def has_foreign_rules(self) -> bool:
        """Whether a derivative rule comes from outside JAX. It may capture data that the program does not show."""
        rules = (v for e in self.equations for v in e.params.values() if isinstance(v, linear_util.WrappedFun))
        sources = (rule.debug_info.func_src_info for rule in rules)
        # `custom_gradient` and `defjvps` wrap a user's rule in a function of JAX's.
        return any(os.path.dirname(jax.__file__) + os.sep not in s or "custom_derivatives.py" in s for s in sources)

    @cached_property
    def _sizes(self) -> list[tuple[int, int]]:
        """The size of each value that depends on the arguments, and how often it is computed."""
        varying, sizes = set(self.jaxpr.invars[self._num_captured :]), [(1, 1)]
        for equation in self.jaxpr.eqns:
            if any(atom in varying for atom in equation.invars if not isinstance(atom, core.Literal)):
                varying.update(equation.outvars)
                sizes += [(math.prod(getattr(v.aval, "shape", ())), n) for e, n in _walk([equation]) for v in e.outvars]
        return sizes

    @property
    def footprint(self) -> int:
        """The floats in the largest intermediate value: the memory that `vmap` multiplies."""
        return max(size for size, _ in self._sizes)

    @cached_property
    def work(self) -> int:
        """The floats that one call computes: a measure of its time that is the same on every machine."""
        return sum(size * repeats for size, repeats in self._sizes)


@lru_cache(maxsize=256)
def _interned(program: Program) -> Program:
    """The first of equal programs, so that `jit` recognises it by identity and not by a long comparison."""
    return program


class Lifted(Module):
    """A traced function, callable on arguments with the shapes and dtypes that it was traced for."""

    captured: tuple[jax.Array, ...]
    program: Program = static()

    def __call__(self, *args: PyTree) -> PyTree:
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, (), *self.captured, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.program.output, outputs)


@contextlib.contextmanager
def _checked_indices() -> Iterator[None]:
    """Make `x[2]` an error on two coordinates. JAX would quietly read `x[1]`, and so change the model."""
    previous = jax.config.values["jax_check_static_indices"]
    jax.config.update("jax_check_static_indices", True)
    try:
        yield
    finally:
        jax.config.update("jax_check_static_indices", previous)


def trace(function: Callable[..., PyTree], *args: PyTree, bound: tuple[jax.Array, ...] = ()) -> Lifted:
    """Trace `function(*bound, *args)`. The result takes `args`, and counts `bound` among what it captured."""
    with jax.default_matmul_precision("highest"), _checked_indices(), jax.sharding.use_abstract_mesh(_NO_MESH):
        # The lambda is new each time, which keeps JAX from answering out of its own tracing cache.
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*bound, *args)
    jaxpr = closed.jaxpr.replace(constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars])
    # Holding on to JAX's view of a NumPy array would hide later in-place edits from the next trace.
    captured = [devices.gathered(c) if isinstance(c, jax.Array) else jax.device_put(np.array(c)) for c in closed.consts]
    return Lifted((*captured, *bound), Program(jaxpr, jax.tree.structure(shapes), len(captured) + len(bound)))


def _transformed(transform: Callable[[Lifted], Callable[..., PyTree]], lifted: Lifted, *args: PyTree) -> Lifted:
    """Trace a transformation of a lifted function. What that captured comes last in what this one captures."""
    count = len(lifted.captured)
    function = lambda *flat: transform(lifted.replace(captured=flat[:count]))(*flat[count:])
    return trace(function, *args, bound=lifted.captured)


def _hidden(lifted: Lifted, args: PyTree, orders: int = 2) -> Hashable:
    """What a function's own derivative rules compute and capture, which only its derivatives show."""
    if orders == 0 or not lifted.program.has_foreign_rules:
        return None

    def gradient(function: Lifted) -> Callable[..., PyTree]:
        floats = lambda tree: [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
        return lambda *args: floats(jax.grad(lambda a: sum(map(jnp.sum, floats(function(*a)))), allow_int=True)(args))

    try:
        derivative = _transformed(gradient, lifted, *args)
    except (NotImplementedError, TypeError, ValueError):  # it has none
        return None
    data = derivative.captured[: len(derivative.captured) - len(lifted.captured)]
    return derivative.program, _describe(data) if is_concrete(data) else object(), _hidden(derivative, args, orders - 1)


def lift(function: Callable[..., PyTree], *args: PyTree) -> Lifted:
    """Trace `function` on arrays or `ShapeDtypeStruct`s, with its matrix products in full precision."""
    lifted = trace(function, *args)
    program = lifted.program
    if (hidden := _hidden(lifted, args)) is not None:
        program = Program(program.jaxpr, program.output, len(lifted.captured), hidden)
    return lifted.replace(program=_interned(program))


@lru_cache(maxsize=256)
def _differentiated(program: Program, x64: bool) -> tuple[Program, tuple[jax.Array, ...]]:
    """The value and gradient of a program of one argument, and the constants that JAX's own rules add."""
    inputs: list[Any] = [variable.aval for variable in program.jaxpr.invars]
    *captured, point = (jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in inputs)
    both = _transformed(jax.value_and_grad, Lifted(tuple(captured), program), point)  # type: ignore[arg-type]
    return both.program, both.captured[: len(both.captured) - len(captured)]


def lift_with_gradient(function: Callable[[jax.Array], jax.Array], point: jax.ShapeDtypeStruct) -> Lifted:
    """`lift(jax.value_and_grad(function), point)`, with the costly differentiation done once for each program."""
    forward = trace(function, point)
    if forward.program.has_foreign_rules:
        return lift(jax.value_and_grad(function), point)
    program, constants = _differentiated(forward.program, jax.enable_x64.value)
    return Lifted(constants + forward.captured, program)


_NOT_TRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def scalar_valued(function: Callable[..., Any], name: str) -> Callable[..., jax.Array]:
    """Wrap a user's function so that it returns a float scalar, or fails with the cause and the remedy."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}.")

    def wrapped(*args: PyTree) -> jax.Array:
        try:
            value = function(*args)
        except _NOT_TRACEABLE as error:
            raise TypeError(
                f"{name} cannot be traced by JAX. Write it with jax.numpy in place of numpy, scipy or math, "
                "and with jnp.where in place of an `if` on its argument."
            ) from error
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            if "Indexer must have integer" in str(error):
                raise TypeError(f"{name} uses its argument as an index. Sum discrete parameters out.") from error
            shapes = ", ".join(str(jax.tree.map(jnp.shape, arg)) for arg in args)
            raise ValueError(
                f"{name} failed on input of shape {shapes}: {type(error).__name__}: {error}\n"
                "It receives one point at a time, and particles have a leading axis of length N. A 1-D array "
                "is read as N scalar points: pass x[:, None] for points of shape (1,), x[None] for one point."
            ) from error
        if not (jnp.isscalar(value) or getattr(value, "size", None) == 1):
            got = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise ValueError(f"{name} must return a scalar, got {got}. Sum over the coordinates.")
        return jnp.reshape(value, ()).astype(jnp.result_type(*jax.tree.leaves(args)))

    return wrapped
