"""From SciPy's methods and options to jqn's."""

import dataclasses
import math
import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from jqn import validation
from jqn.directions.broyden import BroydenFamily
from jqn.line_search.strong_wolfe import StrongWolfe
from jqn.methods import METHODS
from jqn.minimizer.minimizer import Minimizer
from jqn.scipy.bounds import parse_bounds
from jqn.scipy.tolerances import ScipyTolerances
from jqn.termination.rule import NO_LIMIT

DIFFERENCE_SCHEMES = ("2-point", "3-point", "cs")
# A warning names the first caller outside these directories.
LIBRARY_DIRECTORIES = tuple(
    os.path.dirname(path) + os.sep for path in (__file__, scipy.optimize.__file__)
)
# The default `maxiter` is the greater of SciPy's for BFGS and for L-BFGS-B, since the default rule
# takes more steps than SciPy's tolerances.
_DEFAULT_STEPS_PER_VARIABLE, _MIN_DEFAULT_STEPS = 200, 15_000
# `hess_inv0` may have this relative asymmetry, which is about that of an inverse in float32.
_SYMMETRY_TOLERANCE = 1e-6


class ScipyMethod(NamedTuple):
    name: str
    tolerance_names: tuple[str, ...]  # the options that `tol` sets
    option_names: tuple[str, ...]


_COMMON_OPTION_NAMES = ("maxiter", "disp", "return_all", "eps", "finite_diff_rel_step", "workers")
BFGS = ScipyMethod(
    name="BFGS",
    tolerance_names=("gtol",),
    option_names=("gtol", "norm", "xrtol", "c1", "c2", "hess_inv0", "line_search_maxiter"),
)
LBFGS = ScipyMethod(
    name="L-BFGS-B",
    tolerance_names=("gtol", "ftol"),
    option_names=("gtol", "ftol", "norm", "maxcor", "maxfun", "maxgrad", "maxls", "iprint"),
)
CG = ScipyMethod(name="CG", tolerance_names=("gtol",), option_names=("gtol", "norm", "c1", "c2"))
NEWTON = ScipyMethod(name="Newton-CG", tolerance_names=("xtol",), option_names=("xtol", "c1", "c2"))
SLSQP = ScipyMethod(name="SLSQP", tolerance_names=("ftol",), option_names=("ftol", "iprint"))
TRUST_CONSTR = ScipyMethod(
    name="trust-constr",
    tolerance_names=("gtol", "xtol"),
    option_names=(
        *("gtol", "xtol", "barrier_tol", "sparse_jacobian", "factorization_method", "verbose"),
        *("initial_constr_penalty", "initial_tr_radius"),
        *("initial_barrier_parameter", "initial_barrier_tolerance"),
    ),
)
# Both run `lbfgs` with `constraints`. They differ in their options and results.
CONSTRAINED_METHODS = {method.name.lower(): method for method in (SLSQP, TRUST_CONSTR)}

# Each of jqn's methods takes the options of the most similar one in SciPy.
SCIPY_METHODS = {
    **dict.fromkeys(("bfgs", "dfp", "broyden", "sr1"), BFGS),
    **dict.fromkeys(("cg", "gradient_descent", "coordinate_descent"), CG),
    **dict.fromkeys(("newton", "newton_cg"), NEWTON),
    "lbfgs": LBFGS,
}
_JAX_LBFGS_NAME = "l-bfgs-experimental-do-not-rely-on-this"
_ALIASES = dict.fromkeys(("l-bfgs-b", "l-bfgs", _JAX_LBFGS_NAME), "lbfgs") | {
    "newton-cg": "newton_cg"
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The validated arguments of one call."""

    method: str
    scipy_method: ScipyMethod
    options: Mapping[str, Any]  # under SciPy's names, without those that are None
    solver_options: Mapping[str, Any]  # under jqn's names
    is_ftol_absolute: bool

    @property
    def takes_constraints(self) -> bool:
        return self.scipy_method in CONSTRAINED_METHODS.values()

    @property
    def bounds(self) -> tuple[Any, Any]:
        return self.solver_options.get("bounds", (-math.inf, math.inf))

    def adapt_minimizer(self, minimizer: Minimizer) -> Minimizer:
        """Apply the options that `solver_options` cannot express."""
        changes: dict[str, Any] = {
            "tolerances": ScipyTolerances(
                gtol=minimizer.tolerances.gtol,
                ftol=minimizer.tolerances.ftol,
                xtol=minimizer.tolerances.xtol,
                norm_order=float(self.options.get("norm", np.inf)),
                is_ftol_absolute=self.is_ftol_absolute,
                is_xtol_relative=self.scipy_method is not NEWTON,
            )
        }
        for name in self.options.keys() & {"maxls", "line_search_maxiter"}:
            changes["max_trials"] = validation.validate_size(name, self.options[name], NO_LIMIT)
        if "hess_inv0" in self.options:
            if not isinstance(minimizer.method, BroydenFamily):
                raise TypeError("hess_inv0 is an option of BFGS, dfp and broyden only.")
            objective = minimizer.objective
            matrix = _validate_initial_matrix(self.options["hess_inv0"], objective.layout.size)
            matrix = matrix.astype(objective.dtype)
            changes["method"] = dataclasses.replace(minimizer.method, initial_matrix=matrix)
        return dataclasses.replace(minimizer, **changes)


def resolve_method(name: Any) -> str:
    """jqn's name for a method."""
    method = _ALIASES.get(name.lower(), name.lower()) if isinstance(name, str) else None
    if method not in SCIPY_METHODS:
        raise ValueError(
            f"jqn has no method {name!r}. Use 'BFGS', 'L-BFGS-B', 'CG' or 'Newton-CG', or one of "
            f"jqn's own names: {', '.join(SCIPY_METHODS)}. jqn.scipy.minimize also has 'SLSQP' and "
            "'trust-constr'."
        )
    return method


def parse_derivative(name: str, value: Any) -> Any:
    """The function that was passed as `jac`, `hess` or `hessp`, or None if jqn is to compute it."""
    if callable(value):
        return value
    is_scheme = isinstance(value, str) and value in DIFFERENCE_SCHEMES
    is_strategy = name == "hess" and isinstance(value, scipy.optimize.HessianUpdateStrategy)
    if value is None or value is False or is_scheme or is_strategy:
        return None
    error_type = TypeError if name == "jac" else _InvalidHessianError
    raise error_type(
        f"{name} must be a function, None or one of {', '.join(map(repr, DIFFERENCE_SCHEMES))}, "
        f"not {value!r}."
    )


class _InvalidHessianError(TypeError, ValueError):
    """A wrong type, for which SciPy's callers catch `ValueError`."""


def parse_hessian(hess: Any, hessp: Any) -> tuple[Any, Any]:
    """`hess` and `hessp`, of which at most one is a function. Any `hess` takes precedence."""
    return parse_derivative("hess", hess), parse_derivative(
        "hessp", hessp if hess is None else None
    )


def has_constraints(constraints: Any) -> bool:
    return not (constraints is None or (isinstance(constraints, tuple | list) and not constraints))


def parse_settings(
    name: str,
    size: int,
    *,
    bounds: Any,
    constraints: Any,
    has_hessian: bool,
    tol: Any,
    options: Mapping[str, Any] | None,
) -> Settings:
    constrained = CONSTRAINED_METHODS.get(name.lower()) if isinstance(name, str) else None
    method = "lbfgs" if constrained else resolve_method(name)
    scipy_method = constrained or SCIPY_METHODS[method]
    if has_constraints(constraints) and not constrained:
        raise ValueError(
            f"The method {name!r} cannot honor constraints. Use 'SLSQP' or 'trust-constr': in "
            "jqn.scipy.minimize for functions written in JAX, or else SciPy's own."
        )
    if has_hessian and scipy_method not in (NEWTON, TRUST_CONSTR):
        message = f"{scipy_method.name} does not use Hessian information (hess or hessp)."
        warnings.warn(message, RuntimeWarning, skip_file_prefixes=LIBRARY_DIRECTORIES)
    known_names = (*scipy_method.option_names, *_COMMON_OPTION_NAMES)
    if unknown_names := [option for option in options or {} if option not in known_names]:
        raise TypeError(
            f"{scipy_method.name} has no option {unknown_names[0]!r}. Its options are "
            f"{', '.join(known_names)}."
        )
    options = dict.fromkeys(scipy_method.tolerance_names, tol) | dict(options or {})
    options = {option: value for option, value in options.items() if value is not None}
    if not isinstance(options.get("xrtol"), jax.core.Tracer) and options.get("xrtol") == 0:
        del options["xrtol"]  # SciPy's default, which disables the test
    solver_options = _translate_options(method, size, options)
    if bounds is not None:
        solver_options["bounds"] = parse_bounds(bounds, size)
    return Settings(
        method=method,
        scipy_method=scipy_method,
        options=options,
        solver_options=solver_options,
        is_ftol_absolute=name.lower() == _JAX_LBFGS_NAME,
    )


def _translate_options(method: str, size: int, options: Mapping[str, Any]) -> dict[str, Any]:
    default_max_steps = max(_DEFAULT_STEPS_PER_VARIABLE * size, _MIN_DEFAULT_STEPS)
    translated = {
        "max_steps": _round_limit(options.get("maxiter", default_max_steps), 0),
        "gtol": options.get("gtol"),
        "ftol": options.get("ftol"),
        "xtol": options.get("xtol", options.get("xrtol")),
        "memory": options.get("maxcor"),
    }
    if limits := [options[name] for name in ("maxfun", "maxgrad") if name in options]:
        translated["max_evals"] = _round_limit(min(limits), 1)
    if "c1" in options or "c2" in options:
        search = METHODS[method].search
        default = search if isinstance(search, StrongWolfe) else StrongWolfe()
        c1 = options.get("c1", default.c1)
        c2 = options.get("c2", default.c2 if c1 < default.c2 else (1 + c1) / 2)
        translated["line_search"] = StrongWolfe(c1=c1, c2=c2)
    return translated


def _round_limit(limit: Any, min_value: int) -> Any:
    """SciPy continues while a count is below its limit, which may be any real number."""
    if type(limit) is int:  # the usual case, which is then validated far more quickly
        return max(limit, min_value)
    namespace: Any = jnp if isinstance(limit, jax.core.Tracer) else np
    return namespace.maximum(namespace.ceil(limit), min_value)


def _validate_initial_matrix(matrix: Any, size: int) -> Any:
    if np.shape(matrix) != (size, size):
        raise ValueError(f"hess_inv0 must have shape {(size, size)}, not {np.shape(matrix)}.")
    if isinstance(matrix, jax.core.Tracer):
        return matrix
    matrix = np.array(matrix, float)
    symmetric = (matrix + matrix.T) / 2
    is_symmetric = np.abs(matrix - symmetric).max() <= _SYMMETRY_TOLERANCE * np.abs(matrix).max()
    if not (is_symmetric and np.linalg.eigvalsh(symmetric)[0] > 0):
        raise ValueError("The 'hess_inv0' matrix isn't positive definite, or is not symmetric.")
    return symmetric
