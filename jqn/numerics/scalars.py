"""NumPy's selection functions, traced to one primitive each. `jax.numpy` is slower to trace."""

from typing import Any

import numpy as np
from jax import Array, lax


def where(condition: Array, if_true: Any, if_false: Any) -> Array:
    """`jnp.where` without broadcasting. At most one branch is a Python number."""
    like = if_false if isinstance(if_true, int | float) else if_true
    return lax.select(condition, _convert_number(if_true, like), _convert_number(if_false, like))


def maximum(array: Array, other: Any) -> Array:
    return lax.max(array, _convert_number(other, array))


def minimum(array: Array, other: Any) -> Array:
    return lax.min(array, _convert_number(other, array))


def clip(array: Array, lower: Any, upper: Any) -> Array:
    return minimum(maximum(array, lower), upper)


def invert_norm(norm: Array) -> Array:
    """The factor that normalizes a vector of this norm; 1 for a zero vector."""
    return 1 / where(norm > 0, norm, 1)


def select_first(default: Array, *cases: tuple[Array, Any]) -> Array:
    """The value of the first case whose condition holds, or else `default`."""
    for condition, value in reversed(cases):
        default = where(condition, value, default)
    return default


def _convert_number(value: Any, like: Array) -> Any:
    if not isinstance(value, int | float):
        return value
    return lax.full_like(like, value) if like.ndim else np.asarray(value, like.dtype)
