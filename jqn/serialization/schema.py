"""The stored name of every array of a state. Python's field names are not part of the format.

A name is the path to an array, joined by dots: the entry of this table for a field of a record, and
the index for a block or a list element. A record that is not listed, such as the state of a user's
own method, uses its field names. Whoever changes a name, a shape or a meaning here raises
`FORMAT_VERSION` and adds a step to `migration.py`.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax.tree_util import GetAttrKey

from jqn.constraints.lagrangian import Penalty
from jqn.constraints.problem import Iterate
from jqn.constraints.scales import Scales
from jqn.constraints.state import OuterState, Subproblem
from jqn.directions.adaptive_scaling import AdaptiveState
from jqn.directions.broyden import BroydenState
from jqn.directions.conjugacy import NormalizedPair
from jqn.directions.coordinate_descent import SweepState
from jqn.directions.initial_hessian import DiagonalState
from jqn.directions.lbfgs import LbfgsState
from jqn.directions.newton import NewtonState
from jqn.directions.newton_cg import NewtonCgState
from jqn.directions.nonlinear_cg import NonlinearCgState
from jqn.directions.sr1 import Sr1State
from jqn.directions.steepest_descent import SteepestDescentState
from jqn.gauss_newton.factored import FactoredModel
from jqn.gauss_newton.method import LevenbergMarquardtState
from jqn.line_search.setup import LineSearchSetup
from jqn.minimizer.state import MinimizerState
from jqn.minimizer.trace import TraceRows
from jqn.numerics.trees import PyTree
from jqn.problem.point import Point
from jqn.termination.state import TerminationState, VerificationRecord

# For each record, the stored name of each field, in the order of the fields.
SCHEMA: dict[type, str] = {
    MinimizerState: "point method setup termination steps evals exit_code trace",
    Point: "x value grad aux x_norm grad_norm sensitivity loss_grad",
    LineSearchSetup: (
        "direction direction_norm slope initial_step_size model_step_size unit_step_size kind"
    ),
    TerminationState: (
        "initial_x initial_value best_value best_grad_norm max_x_norm noise total_step_count "
        "small_step_count stagnation_count verification measured threshold"
    ),
    VerificationRecord: "value predicted_decrease stall_count refutation_count product_count",
    TraceRows: "value grad_norm step_size evals params",
    LbfgsState: "s y sy rho norm_ratio sg pair_count initial_hessian",
    BroydenState: "matrix matrix_scale preconditioned_gradient last_decrease is_empty last_pair",
    NormalizedPair: "s y rho norm_ratio",
    Sr1State: "matrix matrix_scale radius is_step_truncated is_empty initial_hessian",
    NewtonState: "cholesky_factor jacobi_scale shift is_retry",
    NewtonCgState: "preconditioner max_grad_norm last_relative_step is_retry",
    NonlinearCgState: (
        "direction step_size current_scaling restart_scaling steps_since_restart is_retry"
    ),
    SteepestDescentState: "initial_hessian is_empty",
    SweepState: "axis inverse_curvatures decrease displacement has_moved is_truncated",
    LevenbergMarquardtState: (
        "scale radius damping model_error step_size step_norm predicted_change is_step_truncated "
        "model"
    ),
    FactoredModel: "factor needs_jacobian",
    DiagonalState: "gamma hessian_diagonal isotropic_scale",
    AdaptiveState: "diagonal gamma_multiplier biggs_factor",
    OuterState: (
        "inner point exit_code subproblem accurate_step_count constraint_values multipliers "
        "constraint_violation step_origin best"
    ),
    Subproblem: (
        "phase penalty scales initial_x starts_at_kkt_point initial_residual accuracy max_steps "
        "count stall_count failure_count"
    ),
    Penalty: "multipliers rows weight loss_weight",
    Scales: "origin length variables curvature rows",
    Iterate: "point constraint_values multipliers",
}


def encode(tree: PyTree) -> dict[str, Any]:
    """The arrays of `tree`, by stored name."""
    leaves, structure = jax.tree.flatten(tree)
    return dict(zip(get_names(structure), leaves, strict=True))


def decode(arrays: Mapping[str, Any], like: PyTree) -> PyTree:
    """Undo `encode`. `like` has the structure to return, and `arrays` may hold more."""
    return decode_structure(arrays, jax.tree.structure(like))


def decode_structure(arrays: Mapping[str, Any], structure: Any) -> PyTree:
    return structure.unflatten(arrays[name] for name in get_names(structure))


@functools.lru_cache(maxsize=256)
def get_names(structure: Any) -> list[str]:
    """The stored name of each leaf, such as "method.s.0"."""
    return _collect_names(structure.unflatten(range(structure.num_leaves)), ())


def _collect_names(node: Any, path: tuple[str, ...]) -> list[str]:
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if children and not children[0][0]:
        return [".".join(path)]
    stored_names = SCHEMA.get(type(node), "").split()
    names = []
    for (key,), child in children:
        name = jax.tree_util.keystr((key,), simple=True)
        if stored_names and isinstance(key, GetAttrKey):
            name = stored_names[node._fields.index(key.name)]
        names += _collect_names(child, (*path, name))
    return names
