"""Converting the arrays of format version 1, written by jqn 0.2.0, to version 2.

An array may have the axes of a batch in front. tests/states/ holds states of every method.
"""

import re
from collections.abc import Mapping

import numpy as np

from jqn.line_search.setup import SearchKind

type Arrays = dict[str, np.ndarray]

# Path components, from version 1 to version 2, for the initial matrix and for each method.
_INITIAL_HESSIAN_NAMES = {
    "initial": "initial_hessian",
    "stiffness": "hessian_diagonal",
    "level": "isotropic_scale",
    "boost": "gamma_multiplier",
    "stretch": "biggs_factor",
}
_BROYDEN_NAMES = {
    "unit": "matrix_scale",
    "image": "preconditioned_gradient",
    "last_fall": "last_decrease",
    "initial": None,
}
# None marks what version 2 computes again, such as the next direction.
_METHOD_NAMES: dict[str, dict[str, str | None]] = {
    "lbfgs": {"units": "norm_ratio", "written": "pair_count"},
    **dict.fromkeys(("bfgs", "dfp", "broyden"), _BROYDEN_NAMES),
    "sr1": {"unit": "matrix_scale", "was_cut": "is_step_truncated", "step": None, "is_stale": None},
    "newton": {
        "lower": "cholesky_factor",
        "units": "jacobi_scale",
        **dict.fromkeys(("full_t", "direction", "is_stale")),
    },
    "newton_cg": {
        "initial": "preconditioner",
        "steepest": "max_grad_norm",
        "last_share": "last_relative_step",
        **dict.fromkeys(("full_t", "direction", "is_stale", "is_empty")),
    },
    "cg": {
        "alpha": "step_size",
        "learnt": "current_scaling",
        "fixed": "restart_scaling",
        "age": "steps_since_restart",
    },
    "gradient_descent": {},
    "coordinate_descent": {
        "fall": "decrease",
        "shift": "displacement",
        "moved": "has_moved",
        "was_blocked": "is_truncated",
    },
}
_TERMINATION_NAMES = {
    "progress.start_value": "initial_value",
    "progress.record_value": "best_value",
    "progress.record_grad_norm": "best_grad_norm",
    "progress.reach": "max_x_norm",
}


def migrate_version_1(arrays: Mapping[str, np.ndarray], method: str) -> Arrays:
    migrated = {
        re.sub(r"^frame\.", "template.", name): array
        for name, array in arrays.items()
        if re.match(r"(point|trace|frame)\.|(steps|evals)$", name)
    }
    migrated["exit_code"] = arrays["status"]
    zero, count = np.zeros_like(arrays["point.value"]), np.zeros_like(arrays["steps"])
    termination = {new: arrays[old] for old, new in _TERMINATION_NAMES.items()} | {
        # It was an upper bound for the last line, and need not hold near this point.
        "noise": zero,
        "total_step_count": arrays["progress.age"].astype(count.dtype),
        "small_step_count": count,
        "stagnation_count": count,
        "verification.value": zero + np.inf,
        "verification.predicted_decrease": zero + np.inf,
        "verification.stall_count": count,
        "verification.refutation_count": count,
        "verification.product_count": count,
        "measured": zero + np.nan,
        "threshold": zero + np.nan,
    }
    termination |= _add_prefix("initial_x.", _get_subtree(arrays, "point.x."))
    # Version 1 kept no next search. An evaluation of x itself makes the solver prepare one.
    directions = {i: np.zeros_like(y) for i, y in _get_subtree(arrays, "response.y.").items()}
    setup = _add_prefix("direction.", directions) | {
        **dict.fromkeys(("slope", "initial_step_size", "model_step_size"), zero),
        **dict.fromkeys(("direction_norm", "unit_step_size"), zero + 1),
        "kind": count + SearchKind.SINGLE_TRIAL.value,
    }
    method_state = migrate_method_state(_get_subtree(arrays, "curvature."), method)
    if "curvature" in arrays:  # a user's method whose state is one array
        migrated["method"] = arrays["curvature"]
    for prefix, part in (
        ("termination.", termination),
        ("setup.", setup),
        ("method.", method_state),
    ):
        migrated |= _add_prefix(prefix, part)
    return migrated


def migrate_method_state(arrays: Mapping[str, np.ndarray], method: str) -> Arrays:
    """The state of a method alone. Both versions' names are relative to that state."""
    # `damping` and `restart_every` wrapped the state, with a count that termination also keeps.
    arrays = _get_subtree(arrays, "inner.") or dict(arrays)
    if method not in _METHOD_NAMES:
        return dict(arrays)
    if "rows.rho" in arrays:
        arrays = _convert_to_ring_buffers(arrays)
    names = _INITIAL_HESSIAN_NAMES | _METHOD_NAMES[method]
    migrated = {}
    for name, array in arrays.items():
        path = [names.get(part, part) for part in name.removeprefix("guide.").split(".")]
        if None not in path:
            migrated[".".join(map(str, path))] = array
    for name in [name for name in migrated if name.endswith(".gamma")]:
        migrated.setdefault(f"{name[: -len('gamma')]}isotropic_scale", np.ones_like(migrated[name]))
    return migrated


def _convert_to_ring_buffers(arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Up to 16 variables, the pairs were in order of age, without their table of products.

    That is a ring buffer whose next slot is 0. Sg is left at zero, since whoever resumes computes
    it for the new gradient.
    """
    rho = arrays["rows.rho"]
    s, y = (
        {
            i: rows.reshape(*rho.shape, -1)
            for i, rows in _get_subtree(arrays, f"rows.{name}.").items()
        }
        for name in "sy"
    )
    converted = {name: array for name, array in arrays.items() if not name.startswith("rows.")}
    return (
        converted
        | _add_prefix("s.", s)
        | _add_prefix("y.", y)
        | {
            "sy": np.sum([y[i] @ s[i].swapaxes(-1, -2) for i in s], axis=0, dtype=rho.dtype),
            "rho": rho,
            "units": arrays["rows.units"],
            "sg": np.zeros_like(rho),
            "written": np.zeros(rho.shape[:-1], np.uint32),
        }
    )


def _get_subtree(arrays: Mapping[str, np.ndarray], prefix: str) -> Arrays:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def _add_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}
