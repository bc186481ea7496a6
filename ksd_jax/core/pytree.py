"""Immutable dataclasses that JAX treats as pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp

PyTree = Any
Scalar = float | jax.Array


def static(**options: Any) -> Any:
    """Declare a field as structure: hashable, and part of the compilation cache's key."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Module:
    """Base class whose subclasses are frozen dataclasses and pytrees.

    `__post_init__` runs when a user constructs one, and never when JAX rebuilds it: a gradient with
    respect to a kernel is a kernel too, and its length scale may well be negative.
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(cls, frozen=True, eq=False))  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        leaves = [field.name for field in fields if field.name not in fixed]

        def flatten(module: Module) -> tuple[list[Any], tuple[Any, ...]]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(module, name)) for name in leaves]
            return children, tuple(getattr(module, name) for name in fixed)

        def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Module:
            module = object.__new__(cls)
            vars(module).update(zip(fixed + leaves, (*structure, *children), strict=True))
            return module

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def select(condition: Any, if_true: PyTree, if_false: PyTree) -> PyTree:
    """`jnp.where` over two pytrees of one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def is_concrete(*trees: PyTree) -> bool:
    """Whether every leaf has a value now, so that it can be checked on the host."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
