"""Running any method, to the end or step by step."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax import Array, lax

from jqn import validation
from jqn.assembly import MinimizerAdapter, ProblemFactory, TracedProblem
from jqn.constraints.minimizer import ConstrainedMinimizer
from jqn.execution import batching, eager, packed_steps, placement, stepping
from jqn.execution.callbacks import Callback
from jqn.execution.driver import Monitor
from jqn.execution.packed_steps import PackedState
from jqn.execution.progress import BarOptions, ProgressBar
from jqn.implicit_diff import entry_points
from jqn.minimizer.state import FORMAT_VERSION, MinimizerState
from jqn.numerics import sharding, trees
from jqn.numerics.trees import PyTree
from jqn.problem import frozen
from jqn.result import Result
from jqn.serialization import compatibility, schema, storage
from jqn.state import State
from jqn.tracing.cache_keys import HashableWrapper


def minimize(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    method: str = "lbfgs",
    **options: Any,
) -> Result:
    """Minimize `loss_fn(params, *args)` by the named method, with that method's options."""
    return run_solver(Solver(loss_fn, args, method, options), params)


def solver(
    loss_fn: Callable[..., Any], args: tuple[Any, ...] = (), method: str = "lbfgs", **options: Any
) -> Solver:
    """A solver to advance one step at a time. It takes the same steps as `minimize`.

    >>> import jqn
    >>> solver = jqn.solver(lambda x: (x - 2) ** 2)
    >>> state = solver.init(0.0)
    >>> while not state.done:
    ...     state = solver.step(state)
    >>> round(float(solver.result(state).params), 4)
    2.0
    """
    return Solver(loss_fn, args, method, options)


def run_solver(solver: Solver, params: PyTree) -> Result:
    """A whole solve."""
    leaves, template = frozen.partition_params(params, solver._frozen)
    problem, previous = solver._prepare(leaves, template)
    batching.validate_axes(problem.minimizer)
    bar = None if solver._bar is None else solver._bar.options
    monitor = Monitor(callback=solver._make_callback(problem, template), bar=bar)
    state, arrays = entry_points.solve(
        problem.minimizer, leaves, previous, monitor, solver._inexact
    )
    arrays = arrays._replace(params=sharding.restore_shardings(arrays.params, leaves))
    return problem.make_result(template, state, arrays)


class _StateRecord(NamedTuple):
    """What a solver knows about a state that it has made."""

    problem: TracedProblem
    current: MinimizerState | PackedState


class Solver:
    """A loss, its arguments and a method. Make one with `jqn.solver`."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        args: tuple[Any, ...],
        method: str,
        options: Mapping[str, Any],
        adapt_minimizer: MinimizerAdapter | None = None,
    ) -> None:
        self._factory = ProblemFactory(loss_fn, args, method, options, adapt_minimizer)
        self._frozen = options.get("frozen")
        inexact = options.get("inexact_derivatives", False)
        self._inexact = validation.validate_bool("inexact_derivatives", inexact)
        has_bar = validation.get_validated_option(options, "progress", validation.validate_bool)
        self._bar = ProgressBar(BarOptions(method, "max_steps" in options)) if has_bar else None
        self._callback = validation.get_validated_option(
            options, "callback", validation.validate_function, "of one argument, info"
        )
        self._previous_state = state = options.get("state")
        if state is not None:
            if not isinstance(state, State):
                raise TypeError(
                    f"state must be a jqn.State, not a {type(state).__name__}. Pass result.state, "
                    "or jqn.State.from_dict(stored, like=params) for one that was stored."
                )
            storage.validate_version(state.version)
            compatibility.validate_method(
                state._metadata, method, self._factory.method_options.memory
            )
        # A state keeps the values that the loss read at its `init`. One that has crossed `jit` or
        # `vmap` is a new object, and gets those of the latest `init`.
        self._records: weakref.WeakKeyDictionary[State, _StateRecord] = weakref.WeakKeyDictionary()
        self._latest_problem: TracedProblem | None = None

    def init(self, params: PyTree) -> State:
        """Evaluate the loss at `params`, with the values that it reads now."""
        leaves, template = frozen.partition_params(params, self._frozen)
        problem, previous = self._prepare(leaves, template)
        minimizer = self._remember(problem).minimizer
        if self._bar is not None:
            self._bar.close()
        if packed_steps.is_supported((minimizer, leaves, previous, template)):
            return self._encode_packed(
                problem, PackedState.init(minimizer, leaves, previous), template
            )
        state = entry_points.init(minimizer, leaves, previous, self._inexact)
        return self._encode(problem, state, template)

    def step(self, state: State) -> State:
        """One line search, or one sweep of coordinate descent.

        A state that is done comes back unchanged.
        """
        problem, stepped = self._run_step(state)
        if self._callback is None and self._bar is None:
            return stepped
        minimizer, template = problem.minimizer, state._template
        previous, current = self._decode(state)[1], self._decode(stepped)[1]
        monitored = current
        if (callback := self._make_callback(problem, template)) is not None:
            monitored = stepping.call_after_step(callback, minimizer, previous.step_count, current)
        if self._bar is not None:
            stepping.show_after_step(self._bar, minimizer, previous, monitored)
        if monitored is current:
            return stepped
        return self._encode(problem, monitored, template)

    def result(self, state: State) -> Result:
        """The result so far. Its status is `STOPPED` if the state is not done."""
        problem, current = self._decode(state)
        arrays = entry_points.get_result_arrays(problem.minimizer, current, self._inexact)
        return problem.make_result(state._template, current, arrays)

    def _run_step(self, state: State) -> tuple[TracedProblem, State]:
        record = self._records.get(state) if isinstance(state, State) else None
        if record and isinstance(record.current, PackedState) and record.current.can_step():
            problem, packed = record.problem, record.current
        else:
            problem, previous = self._decode(state)
            if not packed_steps.is_supported((problem.minimizer, state)):
                current = entry_points.step(problem.minimizer, previous, self._inexact)
                return problem, self._encode(problem, current, state._template)
            packed = PackedState.pack(problem.minimizer, previous)
        return problem, self._encode_packed(problem, packed.step(), state._template)

    def _make_callback(self, problem: TracedProblem, template: PyTree) -> Callback | None:
        if self._callback is None:
            return None
        function = HashableWrapper(self._callback)
        return Callback(function=function, aux_structure=problem.aux_structure, template=template)

    def _prepare(
        self, leaves: list[Array], template: PyTree
    ) -> tuple[TracedProblem, MinimizerState | None]:
        """The problem of a new solve, and what it takes over from `state=`."""
        state = self._previous_state
        if state is None:
            return self._factory.trace_problem(leaves, template), None
        if state.steps.ndim:
            raise ValueError(
                f"The state holds a batch of shape {state.steps.shape}. Pass it through jax.vmap "
                "as an argument, or take one element with jax.tree.map(lambda x: x[i], state)."
            )
        frozen.validate_same_leaves(state._template, template)
        compatibility.validate_params(state._metadata, leaves, template)
        leaves = sharding.mark_varying(leaves, sharding.get_varying_axes(state.steps))
        problem = self._factory.trace_problem(leaves, template, state._metadata)
        compatibility.validate_constraints(
            state._arrays, problem.rows.row_count if problem.rows else 0
        )
        like = eager.init_state.eval_shape(problem.minimizer, leaves)
        previous = compatibility.decode_for_warm_start(state._arrays, like)
        if isinstance(problem.minimizer, ConstrainedMinimizer):  # its outer loop applies the state
            return problem._replace(minimizer=problem.minimizer.with_previous(previous)), None
        return problem, previous

    def _remember(self, problem: TracedProblem) -> TracedProblem:
        """Spare later steps the tracing, unless that would let a tracer outlive its trace."""
        self._latest_problem = None if trees.is_traced(problem.minimizer) else problem
        return problem

    def _encode(self, problem: TracedProblem, current: MinimizerState, template: PyTree) -> State:
        # A buffer of its own, or donating one state would delete the version of another.
        is_deferred = placement.has_plain_arrays(current.step_count)
        version = None if is_deferred else lax.full_like(current.step_count, FORMAT_VERSION)
        state = State._encode(current, problem.metadata, template, version)
        self._records[state] = _StateRecord(problem, current)
        return state

    def _encode_packed(
        self, problem: TracedProblem, packed: PackedState, template: PyTree
    ) -> State:
        state = State._from_packed(packed, problem.metadata, template)
        self._records[state] = _StateRecord(problem, packed)
        return state

    def _decode(self, state: State) -> tuple[TracedProblem, MinimizerState]:
        if not isinstance(state, State):
            raise TypeError(f"Expected a state from solver.init, not a {type(state).__name__}.")
        if (record := self._records.get(state)) is not None:
            problem, current = record
            if isinstance(current, PackedState):
                current = schema.decode_structure(state._arrays, current.structure)
            return problem, current
        if state.steps.ndim:
            raise ValueError(
                f"This state holds a batch of shape {state.steps.shape}. Use jax.vmap(solver.step) "
                "and jax.vmap(solver.result), as for solver.init."
            )
        storage.validate_version(state.version)
        metadata = state._metadata
        if metadata.method != self._factory.method:
            raise ValueError(
                f"The state is from {metadata.method}, and this solver is {self._factory.method}. "
                "Begin with solver.init(state.params)."
            )
        latest = self._latest_problem
        if latest is None or latest.metadata != metadata or metadata.template_structure.num_leaves:
            traced = self._factory.trace_problem(
                state._unpack("point.x"), state._template, metadata
            )
            latest = self._remember(traced)
        like = eager.init_state.eval_shape(latest.minimizer, metadata.layout.get_leaf_types())
        return latest, compatibility.decode_for_step(state._arrays, like)
