"""SciPy's forms of `bounds`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.optimize

from jqn.numerics.trees import is_traced


def parse_bounds(bounds: Any, size: int) -> tuple[Any, Any]:
    """The lower and upper vectors, from a `Bounds` or from an iterable of (min, max) pairs."""
    if isinstance(bounds, scipy.optimize.Bounds):
        sides = [bounds.lb, bounds.ub]
    elif getattr(bounds, "shape", ())[1:] == (2,) and bounds.dtype != np.dtype(object):
        sides = [bounds[:, 0], bounds[:, 1]]
    else:
        try:
            pairs = [(_to_scalar(low, -np.inf), _to_scalar(high, np.inf)) for low, high in bounds]
        except (TypeError, ValueError) as error:
            raise ValueError(
                "bounds must be a scipy.optimize.Bounds, or a (min, max) pair for each entry of "
                "x0, with None for no bound."
            ) from error
        sides = [[pair[index] for pair in pairs] for index in (0, 1)]
    namespace: Any = jnp if is_traced(sides) else np
    lower, upper = (namespace.asarray(side, float).ravel() for side in sides)
    if not {lower.size, upper.size} <= {1, size}:
        raise ValueError(
            "The number of bounds is not compatible with the length of `x0`: bounds has "
            f"{max(lower.size, upper.size)} entries, but x0 has {size}."
        )
    if namespace is np and not np.all(lower <= upper):
        raise ValueError(
            "An upper bound is less than the corresponding lower bound, or a bound is NaN. Each "
            "lower bound must be at most its upper bound."
        )
    return namespace.broadcast_to(lower, size), namespace.broadcast_to(upper, size)


def _to_scalar(bound: Any, default: float) -> Any:
    if bound is None:
        return default
    return bound if isinstance(bound, int | float) else np.reshape(bound, ())
