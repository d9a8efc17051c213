"""Validation of option names and values, and their conversion to the solver's objects."""

import difflib
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqn.line_search.protocol import LineSearch
from jqn.problem.gradients import GRADIENT_FUNCTIONS
from jqn.problem.robust_losses import RHO_FUNCTIONS, RobustLoss
from jqn.termination.rule import NO_LIMIT
from jqn.termination.tolerances import Tolerances

_REAL_KINDS = ("integral", "real floating")


# What other libraries call our options.
_SYNONYMS = {
    "max_steps": ("maxiter", "max_iter", "max_iters", "max_iterations", "num_steps", "steps"),
    "max_evals": ("maxfun", "maxfev", "max_eval", "max_nfev"),
    "gtol": ("tol", "atol", "pgtol", "tolerance", "tolerance_grad"),
    "ftol": ("factr", "tolerance_change"),
    "memory": ("m", "maxcor", "memory_size", "history_size", "history_length"),
    "value_and_grad": ("jac", "grad"),
    "line_search": ("linesearch", "line_search_fn"),
    "progress": ("verbose", "disp", "progress_bar", "show_progress"),
    "trace": ("history", "return_all", "store_trace"),
    "state": ("init_state", "warm_start", "opt_state", "resume"),
    "frozen": ("fixed", "freeze", "mask", "trainable"),
    "scaling": ("scale_init_precond", "use_gamma"),
}


def validate_names(
    method: str, options: Mapping[str, Any], names_by_method: Mapping[str, Collection[str]]
) -> None:
    known = names_by_method[method]
    for name, value in options.items():
        if name in known:
            continue
        other_methods = [other for other, names in names_by_method.items() if name in names]
        # None asks for nothing, so one call can serve methods that have the option or not.
        if value is None and other_methods:
            continue
        suggestions = [option for option in known if name in _SYNONYMS.get(option, ())]
        suggestions += difflib.get_close_matches(name, known)
        hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
        if other_methods:
            hint = f" That is an option of {', '.join(other_methods)}."
        raise TypeError(
            f"{method} has no option {name!r}.{hint} Its options are {', '.join(known)}. "
            "Data for loss_fn goes in args."
        )


def get_validated_option(
    options: Mapping[str, Any], name: str, validate: Callable[..., Any], *arguments: Any
) -> Any:
    """An option that None leaves out."""
    return None if options.get(name) is None else validate(name, options[name], *arguments)


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def validate_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def validate_function(name: str, value: Any, form: str) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"{name} must be a function {form}, not a {type(value).__name__}.")
    return value


def validate_args(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        raise TypeError(f"args must be a tuple, not a {type(value).__name__}. Write args=(data,).")
    return value


def validate_line_search(name: str, value: Any) -> LineSearch:
    if isinstance(value, type) or not isinstance(value, LineSearch):
        raise TypeError(f"{name} must be a search such as jqn.StrongWolfe(), not {value!r}.")
    return value


def validate_size(name: str, value: Any, max_value: int) -> int:
    """A count that sets the shape of an array."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} sets the size of an array. Give a Python int, not a traced value.")
    count = int(validate_count(name, value, 1))
    if count > max_value:
        raise ValueError(f"{name} must be at most {max_value}, not {value!r}.")
    return count


def validate_matrix_size(subject: str, size: int, dtype: np.dtype, limit: float, hint: str) -> None:
    byte_count = size * size * dtype.itemsize
    if byte_count > validate_byte_limit(limit):
        raise ValueError(
            f"{subject} needs a {size:,} × {size:,} matrix of {byte_count / 2**30:.3g} GiB, and "
            f"the limit is {limit / 2**30:.3g} GiB. {hint}, or pass "
            f"max_matrix_bytes={byte_count:_}."
        )


def get_loss_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that say what the loss returns and how to differentiate it."""
    mode = options.get("autodiff_mode", "reverse")
    flags = {n: validate_bool(n, options.get(n, False)) for n in ("has_aux", "value_and_grad")}
    return flags | {"autodiff_mode": validate_choice("autodiff_mode", mode, GRADIENT_FUNCTIONS)}


def get_residual_options(
    options: Mapping[str, Any], weighs_by_curvature: bool = False
) -> dict[str, Any]:
    """The options that say what a residual function returns, and what its cost is."""
    validated, f_scale = get_loss_options(options), options.get("f_scale", 1.0)
    if validated.pop("value_and_grad"):
        raise TypeError(
            "residual_fn returns no gradient, so leave out value_and_grad. To supply the Jacobian, "
            "give residual_fn a jax.custom_jvp rule."
        )
    _validate_scalar("f_scale", f_scale)
    if not isinstance(f_scale, jax.core.Tracer):
        if not 0 < float(f_scale) < math.inf:
            raise ValueError(f"f_scale must be finite and above 0, not {f_scale!r}.")
        f_scale = float(f_scale)
    name = validate_choice("loss", options.get("loss", "linear"), RHO_FUNCTIONS)
    return validated | {"loss": RobustLoss(name, weighs_by_curvature), "f_scale": 1.0 * f_scale}


def get_limits(options: Mapping[str, Any]) -> tuple[Any, Any]:
    """`max_steps`, or None for the default, which depends on the problem; and `max_evals`."""
    max_evals = options.get("max_evals")
    return (
        validate_count("max_steps", options["max_steps"], 0) if "max_steps" in options else None,
        validate_count("max_evals", NO_LIMIT if max_evals is None else max_evals, 1),
    )


def make_tolerances(options: Mapping[str, Any]) -> Tolerances:
    names = ("gtol", "ftol", "xtol")
    return Tolerances(**{n: get_validated_option(options, n, _validate_tolerance) for n in names})


def validate_trace(trace: Any, max_steps: Any) -> bool | str | None:
    records_params = isinstance(trace, str) and trace == "params"
    if not (records_params or trace is None or isinstance(trace, bool | np.bool_)):
        raise ValueError(f"trace must be True, False or 'params', not {trace!r}.")
    if trace and isinstance(max_steps, jax.core.Tracer):
        raise TypeError(
            "With trace on, max_steps sets the size of an array. Give a Python int, not a traced "
            "value, or limit the work with max_evals."
        )
    return trace


def validate_byte_limit(limit: Any) -> float:
    if not isinstance(limit, int | float | np.integer | np.floating) or not limit > 0:
        raise ValueError(f"max_matrix_bytes must be a positive Python number, not {limit!r}.")
    return float(limit)


def validate_count(name: str, value: Any, min_value: int) -> Any:
    _validate_scalar(name, value)
    if isinstance(value, jax.core.Tracer):
        return value.astype(jnp.int32)
    count = min(float(value), NO_LIMIT)
    if not (count >= min_value and count == int(count)):
        raise ValueError(f"{name} must be a whole number of at least {min_value}, not {value!r}.")
    return np.int32(count)


def _validate_tolerance(name: str, value: Any) -> Any:
    _validate_scalar(name, value)
    if isinstance(value, jax.core.Tracer):
        return value
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, or None, not {value!r}.")
    return float(value)


def _validate_scalar(name: str, value: Any) -> None:
    if type(value) in (int, float):  # the usual case, and far quicker to tell
        return
    is_numeric = isinstance(value, int | float | np.number | np.ndarray | jax.Array)
    if not is_numeric or np.ndim(value) or not jnp.isdtype(jnp.result_type(value), _REAL_KINDS):
        hint = "Leave it out for the default" if value is None else "To try several, use jax.vmap"
        raise TypeError(f"{name} must be one real number, not {value!r}. {hint}.")
