"""The public optimizers."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jqn.line_search.protocol import LineSearch
from jqn.methods import METHODS
from jqn.optax.external_search import wrap_external_search
from jqn.optax.losses import LossOptions
from jqn.optax.methods import LbfgsFactory, MethodFactory, OptaxLbfgsFactory
from jqn.optax.transformation import make_optimizer, make_scaling
from jqn.options import MAX_MEMORY, MethodOptions
from jqn.validation import validate_bool, validate_size

type Search = LineSearch | optax.GradientTransformation | None


def lbfgs(
    learning_rate: optax.ScalarOrSchedule | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: Search = METHODS["lbfgs"].search,
    *,
    value_fn: Callable[..., Any] | None = None,
    has_aux: bool | None = None,
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS, as a replacement for `optax.lbfgs`.

    Its update is `update(updates, state, params, *, value, grad, value_fn, **extra)`, where the
    extra arguments go to `value_fn`. Conjugate complex gradients first, as for optax.

    >>> import jax, jax.numpy as jnp, jqn, optax
    >>> def loss(x):
    ...     return jnp.sum((x - 3) ** 2)
    >>> optimizer, params = jqn.optax.lbfgs(value_fn=loss), jnp.zeros(2)
    >>> state = optimizer.init(params)
    >>> for _ in range(3):
    ...     updates, state = optimizer.update(jax.grad(loss)(params), state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> [round(x, 4) for x in params.tolist()]
    [3.0, 3.0]

    Args:
        learning_rate: A number or a schedule that scales the step, or a search's first trial.
        memory_size: The number of pairs kept.
        scale_init_precond: Update the initial matrix: that of `jqn.lbfgs` with a jqn search, and
            optax's multiple of the identity with any other.
        linesearch: A jqn search, an optax search, or None. The last two give optax's iterates.
        value_fn: The loss. With it, `update(grads, state, params)` is enough.
        has_aux: Whether `value_fn` returns `(value, aux)`. By default both forms are accepted.
    """
    factory = _configure_lbfgs(memory_size, scale_init_precond, linesearch)
    return _assemble(factory, learning_rate, linesearch, value_fn, has_aux)


def scale_by_lbfgs(
    memory_size: int = 10, scale_init_precond: bool = True
) -> optax.GradientTransformation:
    """From g to Hg, as a replacement for `optax.scale_by_lbfgs`. A descent step is its negative."""
    return make_scaling(_configure_lbfgs(memory_size, scale_init_precond, None))


def bfgs(
    learning_rate: optax.ScalarOrSchedule | None = None,
    scale_init_precond: bool = True,
    linesearch: Search = METHODS["bfgs"].search,
    *,
    value_fn: Callable[..., Any] | None = None,
    has_aux: bool | None = None,
    self_scaling: bool | None = None,
    max_matrix_bytes: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """BFGS with a dense matrix. The arguments are those of `lbfgs` here, and of `jqn.bfgs`."""
    factory = _configure_dense(
        "bfgs", self_scaling, max_matrix_bytes, scale_init_precond, linesearch
    )
    return _assemble(factory, learning_rate, linesearch, value_fn, has_aux)


def dfp(
    learning_rate: optax.ScalarOrSchedule | None = None,
    scale_init_precond: bool = True,
    linesearch: Search = METHODS["dfp"].search,
    *,
    value_fn: Callable[..., Any] | None = None,
    has_aux: bool | None = None,
    max_matrix_bytes: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """DFP with a dense matrix. The arguments are those of `lbfgs` here, and of `jqn.dfp`."""
    factory = _configure_dense("dfp", None, max_matrix_bytes, scale_init_precond, linesearch)
    return _assemble(factory, learning_rate, linesearch, value_fn, has_aux)


def broyden(
    learning_rate: optax.ScalarOrSchedule | None = None,
    scale_init_precond: bool = True,
    linesearch: Search = METHODS["broyden"].search,
    *,
    value_fn: Callable[..., Any] | None = None,
    has_aux: bool | None = None,
    self_scaling: bool | None = None,
    max_matrix_bytes: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Self-scaled Broyden. The arguments are those of `lbfgs` here, and of `jqn.broyden`."""
    factory = _configure_dense(
        "broyden", self_scaling, max_matrix_bytes, scale_init_precond, linesearch
    )
    return _assemble(factory, learning_rate, linesearch, value_fn, has_aux)


def _configure_lbfgs(memory_size: Any, is_rescaled: Any, search: Any) -> MethodFactory:
    is_traced = isinstance(memory_size, jax.core.Tracer)
    memory = None if is_traced else validate_size("memory_size", memory_size, MAX_MEMORY)
    return (LbfgsFactory if isinstance(search, LineSearch) else OptaxLbfgsFactory)(
        name="lbfgs",
        options=MethodOptions(memory=memory, scaling=_choose_scaling(is_rescaled, search)),
        traced_size_name="memory_size" if is_traced else None,
    )


def _configure_dense(
    name: str, self_scaling: Any, max_bytes: Any, is_rescaled: Any, search: Any
) -> MethodFactory:
    options = {"scaling": _choose_scaling(is_rescaled, search), "self_scaling": self_scaling}
    is_traced = isinstance(max_bytes, jax.core.Tracer)
    if max_bytes is not None and not is_traced:
        options["max_matrix_bytes"] = np.asarray(max_bytes).item()
    return MethodFactory(
        name=name,
        options=MethodOptions.from_options(options),
        traced_size_name="max_matrix_bytes" if is_traced else None,
    )


def _choose_scaling(is_rescaled: Any, search: Any) -> str | None:
    if not validate_bool("scale_init_precond", is_rescaled):
        return "none"
    return None if isinstance(search, LineSearch) else "scalar"


def _assemble(
    factory: MethodFactory, learning_rate: Any, search: Any, value_fn: Any, has_aux: Any
) -> optax.GradientTransformationExtraArgs:
    loss_options = LossOptions(method_name=factory.name, value_fn=value_fn, has_aux=has_aux)
    if isinstance(search, LineSearch) and not isinstance(search, type):
        return make_optimizer(factory, search, learning_rate, loss_options)
    if search is not None and not isinstance(search, optax.GradientTransformation):
        raise TypeError(
            "linesearch must be a jqn search such as jqn.StrongWolfe(), an optax search such as "
            f"optax.scale_by_zoom_linesearch(20), or None, not {search!r}."
        )
    return optax.chain(
        make_scaling(factory),
        optax.scale_by_learning_rate(1.0 if learning_rate is None else learning_rate),
        optax.identity() if search is None else wrap_external_search(search, loss_options),
    )
