"""Running a minimizer for an objective on the host."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqn.assembly import ProblemFactory, TracedProblem
from jqn.directions.lbfgs import Lbfgs
from jqn.execution import host
from jqn.execution.packing import PackedTree
from jqn.methods import METHODS, MethodContext
from jqn.minimizer.minimizer import Minimizer
from jqn.numerics import trees
from jqn.numerics.layout import Layout
from jqn.options import MethodOptions
from jqn.problem.objective import Objective, trace_objective
from jqn.result import Result
from jqn.scipy import host_programs
from jqn.scipy.callbacks import CallbackAdapter
from jqn.scipy.host_objective import HostObjective
from jqn.scipy.host_solve import HostSolve, active_solves
from jqn.scipy.settings import NEWTON, Settings
from jqn.tracing.closure import TracedFunction, trace_function

# A call into Python takes about as long as this many operations on array elements.
_PYTHON_CALL_WORK = 10**5
_TEMPLATE = trees.Placeholder()  # the parameters are one array


def solve_on_host(
    objective: HostObjective, x0: np.ndarray, settings: Settings, callback: CallbackAdapter
) -> Result:
    objective.evaluate(x0)  # sets `objective.dtype`, and is cached for the first request
    solve = HostSolve(objective, callback, settings.options.get("maxfun", np.inf))
    handle = active_solves.register(solve)
    try:
        with jax.enable_x64(True):
            problem = _make_problem(objective, np.array(handle, np.int32), x0, settings)
        packed = _run_to_end(solve, problem.minimizer, x0)
    finally:
        del active_solves[handle]
    with jax.enable_x64(True):
        state, arrays = host_programs.finish_solve(packed).unpack_to_numpy()
    arrays = arrays if solve.status is None else arrays._replace(status=np.int32(solve.status))
    return problem.make_result(_TEMPLATE, state, arrays)


def _run_to_end(solve: HostSolve, minimizer: Minimizer, x0: np.ndarray) -> PackedTree:
    objective, run_with_relay = solve.objective, functools.partial(_run_with_relay, solve)
    run_tell = run_with_relay if minimizer.method.needs_hessian else _run_program
    packed, request = _run_program(host_programs.init_solve, PackedTree.flatten(minimizer), x0)
    while True:
        if (reply := solve.answer_request(request)) is not None:
            packed, request = run_tell(host_programs.tell, packed, reply)
        elif solve.status is not None or solve.exit_code >= 0:
            return packed
        else:
            # Distant probes must not change the difference steps of later iterations.
            differences = copy.copy(objective.differences)
            packed, request = run_with_relay(
                host_programs.verify, packed, objective.has_gradient, objective.has_hessian
            )
            objective.differences = differences


def _run_program(program: Callable[..., Any], *args: Any) -> tuple[PackedTree, np.ndarray]:
    with jax.enable_x64(True), host.reraise_host_errors():
        packed, request = program(*args)
        return packed, np.asarray(request)


def _run_with_relay(
    solve: HostSolve, program: Callable[..., Any], packed: PackedTree, *args: Any
) -> tuple[PackedTree, np.ndarray]:
    """`_run_program`, for a program that calls the objective. It may run several times."""

    def run_on_copy() -> tuple[PackedTree, np.ndarray]:
        with jax.enable_x64(True):
            return _run_program(program, jax.device_put(packed, may_alias=False), *args)

    return solve.relay.run_program(run_on_copy)


def _make_problem(
    objective: HostObjective, handle: np.ndarray, x0: np.ndarray, settings: Settings
) -> TracedProblem:
    traced, product = _trace_host_calls(x0.size, objective.dtype, jax.sharding.get_abstract_mesh())

    def adapt_minimizer(minimizer: Minimizer) -> Minimizer:
        method, adapted = minimizer.method, minimizer.objective
        if isinstance(method, Lbfgs) and "maxcor" not in settings.options:
            layout = minimizer.objective.layout
            context = MethodContext(
                options=MethodOptions(), layout=layout, loss_work=_PYTHON_CALL_WORK
            )
            method = METHODS[settings.method].build(context)
        if settings.scipy_method is NEWTON:
            adapted = dataclasses.replace(adapted, hessian_product=product.with_constants([handle]))
        minimizer = dataclasses.replace(minimizer, objective=adapted, method=method)
        return settings.adapt_minimizer(minimizer)

    factory = ProblemFactory(
        host_programs.evaluate_objective,
        (),
        settings.method,
        settings.solver_options,
        adapt_minimizer,
    )
    traced = dataclasses.replace(traced, function=traced.function.with_constants([handle]))
    leaves: list[Any] = [x0]  # only its type is read
    return factory.trace_problem(leaves, _TEMPLATE, objective=traced)


@functools.lru_cache(maxsize=64)
def _trace_host_calls(size: int, dtype: np.dtype, _mesh: Any) -> tuple[Objective, TracedFunction]:
    """The objective and its Hessian-vector product. Tracing takes longer than a small solve."""
    x, handle = jnp.zeros(size), np.zeros((), np.int32)
    loss = functools.partial(host_programs.evaluate_objective, dtype=dtype)
    layout = Layout.from_leaves([x])
    objective, _ = trace_objective(
        loss, [x], _TEMPLATE, layout, (handle,), has_aux=False, value_and_grad=True
    )
    return objective, trace_function(host_programs.multiply_hessian, handle, [x, x])[0]
