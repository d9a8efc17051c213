"""The table that assembles each named method from a direction method and a line search."""

import dataclasses
import functools
from collections.abc import Callable, Collection

from jqn import options
from jqn.directions import broyden
from jqn.directions.adaptive_scaling import AdaptiveScaling
from jqn.directions.conjugacy import should_conjugate_pairs
from jqn.directions.coordinate_descent import CoordinateDescent
from jqn.directions.initial_hessian import DiagonalScaling, InitialHessian, ScalarScaling
from jqn.directions.lbfgs import Lbfgs, choose_memory
from jqn.directions.newton import Newton
from jqn.directions.newton_cg import NewtonCg
from jqn.directions.nonlinear_cg import NonlinearCg
from jqn.directions.protocol import DirectionMethod
from jqn.directions.sr1 import Sr1
from jqn.directions.steepest_descent import SteepestDescent
from jqn.gauss_newton.regimes import choose_method
from jqn.line_search.protocol import LineSearch
from jqn.line_search.strong_wolfe import StrongWolfe
from jqn.line_search.trust_region import BacktrackingTrustRegion, TrustRegion
from jqn.numerics.layout import Layout
from jqn.options import MethodOptions
from jqn.problem.box import BoxConstraints
from jqn.problem.objective import Objective, Preconditioner

# Up to this many variables, an n × n matrix is cheaper than any ring buffer of pairs.
_DENSE_LBFGS_SIZE = 16
# The matrix needs 10 to 20% more evaluations, so it is used only up to this `loss_work`.
_DENSE_LBFGS_WORK = 2**14


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodContext:
    """What a direction method is built from."""

    options: MethodOptions
    layout: Layout
    loss_work: int = 0  # the array elements that an evaluation touches
    preconditioner: Preconditioner | None = None
    objective: Objective | None = None
    constraints: BoxConstraints | None = None

    def make_initial_hessian(self) -> InitialHessian:
        scaling = self.options.scaling
        if self.preconditioner is None and scaling in (None, "diagonal"):
            return DiagonalScaling()
        return ScalarScaling(self.preconditioner, is_rescaled=scaling != "none")


@dataclasses.dataclass(frozen=True)
class Method:
    options: type  # a TypedDict of all that it accepts
    build: Callable[[MethodContext], DirectionMethod]
    search: LineSearch

    @property
    def option_names(self) -> Collection[str]:
        return self.options.__annotations__


def build_lbfgs(context: MethodContext) -> DirectionMethod:
    size, given = context.layout.size, context.options
    # Whoever names an initial matrix gets the published algorithm, without the refinements.
    is_default = context.preconditioner is None and given.scaling is None
    is_small = size <= _DENSE_LBFGS_SIZE and context.loss_work <= _DENSE_LBFGS_WORK
    if is_default and given.memory is None and is_small:
        dense = build_broyden_family(broyden.choose_bfgs_parameters, context)
        return dataclasses.replace(dense, conjugates_pairs=True)
    memory = given.memory or choose_memory(size, context.loss_work)
    return Lbfgs(
        memory=memory,
        initial_hessian=AdaptiveScaling() if is_default else context.make_initial_hessian(),
        conjugates_pairs=is_default and should_conjugate_pairs(size, memory),
        flattens_rows=not context.layout.may_be_sharded,
    )


def build_broyden_family(
    rule: broyden.BroydenParameterRule, context: MethodContext
) -> broyden.BroydenFamily:
    scaling, is_self_scaling = context.options.scaling, context.options.self_scaling
    if is_self_scaling is None:
        # Whoever names an initial matrix for BFGS expects the updates to build on it as it is.
        is_default_bfgs = rule is broyden.choose_bfgs_parameters and not scaling
        is_self_scaling = is_default_bfgs or rule is broyden.choose_al_baali_parameters
    return broyden.BroydenFamily(
        parameter_rule=rule,
        is_self_scaling=is_self_scaling,
        initial_hessian=context.make_initial_hessian(),
        inflate_initial_matrix=not (is_self_scaling or scaling),
    )


def _build_sr1(context: MethodContext) -> DirectionMethod:
    inflates = not context.options.scaling
    return Sr1(initial_hessian=context.make_initial_hessian(), inflate_initial_matrix=inflates)


def _build_levenberg_marquardt(context: MethodContext) -> DirectionMethod:
    assert context.objective is not None
    return choose_method(context.objective, context.constraints)


def _make_broyden_method(
    option_type: type, rule: broyden.BroydenParameterRule, search: LineSearch
) -> Method:
    return Method(option_type, functools.partial(build_broyden_family, rule), search)


# DFP and CG lose their convergence properties under a loose search.
_LOOSE, _TIGHT = StrongWolfe(), StrongWolfe(c2=0.1)

METHODS = {
    "lbfgs": Method(options.LbfgsOptions, build_lbfgs, _LOOSE),
    "bfgs": _make_broyden_method(options.BfgsOptions, broyden.choose_bfgs_parameters, _LOOSE),
    "dfp": _make_broyden_method(options.DfpOptions, broyden.choose_dfp_parameters, _TIGHT),
    "broyden": _make_broyden_method(
        options.BroydenOptions, broyden.choose_al_baali_parameters, _LOOSE
    ),
    "sr1": Method(options.Sr1Options, _build_sr1, TrustRegion()),
    "newton": Method(options.NewtonOptions, lambda _: Newton(), _LOOSE),
    "newton_cg": Method(
        options.NewtonCgOptions, lambda context: NewtonCg(context.make_initial_hessian()), _LOOSE
    ),
    "cg": Method(
        options.CgOptions, lambda context: NonlinearCg(context.make_initial_hessian()), _TIGHT
    ),
    "gradient_descent": Method(
        options.BoundedOptions, lambda _: SteepestDescent(ScalarScaling()), _LOOSE
    ),
    "coordinate_descent": Method(options.SearchOptions, lambda _: CoordinateDescent(), _LOOSE),
}

# Its function returns residuals, so it cannot take the place of the methods above.
LEAST_SQUARES_NAME = "least_squares"
LEAST_SQUARES = Method(
    options.LeastSquaresOptions, _build_levenberg_marquardt, BacktrackingTrustRegion()
)
