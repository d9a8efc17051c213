"""Problem types. The submodules define the instances."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Task(NamedTuple):
    """Minimize `loss(params, *args)`."""

    loss: Callable[..., jax.Array]
    initial_params: Any
    args: tuple[Any, ...] = ()
    min_value: float | None = None  # the infimum, where it is known
    bounds: tuple[Any, Any] | None = None
    min_tolerance: float = 0  # a lower limit on the target for (f - f*) / (f₀ - f*)

    def to_device(self) -> Task:
        """Convert `initial_params` and `args` to device arrays of JAX's current dtype."""
        params, args = jax.tree.map(jnp.asarray, (self.initial_params, self.args))
        return self._replace(initial_params=params, args=args)

    def flatten(self) -> Task:
        """Return the same problem with one vector as its parameters, of any floating dtype."""
        leaves, structure = jax.tree.flatten(self.initial_params)
        offsets = np.cumsum([leaf.size for leaf in leaves])[:-1]

        def compute_loss(x, *args):
            parts = zip(jnp.split(x, offsets), leaves, strict=True)
            return self.loss(
                structure.unflatten([p.reshape(leaf.shape) for p, leaf in parts]), *args
            )

        x0 = np.concatenate([np.ravel(leaf) for leaf in leaves])
        return self._replace(loss=compute_loss, initial_params=x0)


class Batch(NamedTuple):
    """Element i minimizes `loss(params, element_data[i], shared_data)` from `initial_params[i]`."""

    loss: Callable[..., jax.Array]
    initial_params: Any
    element_data: Any
    shared_data: Any = None

    def to_device(self) -> Batch:
        return Batch(self.loss, *jax.tree.map(jnp.asarray, self[1:]))


class Bilevel(NamedTuple):
    """Differentiate `outer_loss(argmin inner_loss(params, hyperparams, data), data)`."""

    inner_loss: Callable[..., jax.Array]
    outer_loss: Callable[..., jax.Array]
    initial_params: Any
    hyperparams: Any
    data: Any
    is_batch: bool = False  # `data` has a leading batch axis


def count_params(problem: Task | Bilevel) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(problem.initial_params))


def index_by_name(*factories: Callable) -> dict[str, Callable]:
    """Map each case name to its factory, which is named `make_<case name>`."""
    return {factory.__name__.removeprefix("make_"): factory for factory in factories}
