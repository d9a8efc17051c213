"""From a loss, a method's name and options to a minimizer, and from its state to a result."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn import validation
from jqn.constraints import derivatives  # noqa: F401 (it registers their rule)
from jqn.constraints.functions import RowLayout, trace_constraints, validate_constraints
from jqn.constraints.minimizer import ConstrainedMinimizer
from jqn.line_search.protocol import starts_at_exact_step
from jqn.messages import MessageContext
from jqn.methods import LEAST_SQUARES, LEAST_SQUARES_NAME, METHODS, MethodContext
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.result_arrays import ResultArrays
from jqn.minimizer.state import MinimizerState
from jqn.minimizer.trace import TraceRecorder
from jqn.numerics import sharding, trees
from jqn.numerics.layout import Layout
from jqn.numerics.trees import PyTree
from jqn.options import MethodOptions
from jqn.problem import frozen
from jqn.problem.bounds import BoxOptions
from jqn.problem.box import BoxConstraints
from jqn.problem.collectives import validate_collectives
from jqn.problem.least_squares import ResidualFunction, trace_least_squares
from jqn.problem.objective import Objective, trace_objective, trace_preconditioner
from jqn.result import Result, Trace
from jqn.second_order.differences import add_rules_to_key
from jqn.serialization.storage import StateMetadata
from jqn.state import State
from jqn.termination.rule import choose_max_steps

# Adapts a minimizer to another library's options.
type MinimizerAdapter = Callable[[Minimizer], Minimizer]


class TracedProblem(NamedTuple):
    """A minimizer for one form of parameters, with the values that the loss read when traced."""

    minimizer: Minimizer
    aux_structure: Any
    metadata: StateMetadata
    message_context: MessageContext
    residual_function: ResidualFunction | None = None
    rows: RowLayout | None = None  # of the option `constraints`

    def make_result(self, template: PyTree, state: MinimizerState, arrays: ResultArrays) -> Result:
        rows, state = state.trace, state._replace(trace=None)
        return Result(
            _params=trees.combine_params(template, arrays.params),
            value=arrays.value,
            grad=trees.combine_gradient(template, arrays.grad),
            _aux=self.aux_structure.unflatten(arrays.aux),
            grad_norm=arrays.grad_norm,
            status=arrays.status,
            steps=state.step_count,
            evals=state.eval_count,
            state=State._encode(state, self.metadata, template, arrays.version),
            trace=None if rows is None else Trace._from_rows(rows, template),
            _method=self.minimizer.method,
            _state_structure=jax.tree.structure(state),
            _message_context=self.message_context,
            _rows=self.rows,
            residuals=self.residual_function and self.residual_function(arrays.params),
        )


class ProblemFactory:
    """Validates a call's options at once, and traces its loss when it has parameters."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        args: tuple[Any, ...],
        method: str,
        options: Mapping[str, Any],
        adapt_minimizer: MinimizerAdapter | None = None,
    ) -> None:
        recipes = METHODS | {LEAST_SQUARES_NAME: LEAST_SQUARES}
        self._recipe = recipes[validation.validate_choice("method", method, recipes)]
        names_by_method = {name: recipe.option_names for name, recipe in recipes.items()}
        validation.validate_names(method, options, names_by_method)
        self.method, self._args = method, validation.validate_args(args)
        if self._recipe is LEAST_SQUARES:
            self._loss_fn = validation.validate_function("residual_fn", loss_fn, "of params")
            self._loss_options = validation.get_residual_options(options)
        else:
            self._loss_fn = validation.validate_function("loss_fn", loss_fn, "of params")
            self._loss_options = validation.get_loss_options(options)
        self._constraints = validate_constraints(options.get("constraints"))
        # An augmented Lagrangian is no sum of squares, so a fit with constraints runs L-BFGS.
        is_replaced = self._recipe is LEAST_SQUARES and self._constraints
        self._iteration = METHODS["lbfgs"] if is_replaced else self._recipe
        search = validation.get_validated_option(
            options, "line_search", validation.validate_line_search
        )
        self._search = self._iteration.search if search is None else search
        self._max_steps, self._max_evals = validation.get_limits(options)
        self._tolerances = validation.make_tolerances(options)
        self._trace = validation.validate_trace(options.get("trace"), self._max_steps)
        self._box_options = BoxOptions.from_options(options)
        self.method_options = MethodOptions.from_options(options)
        self._adapt_minimizer = adapt_minimizer
        used = {name for name, value in options.items() if value is not None} - {"state"}
        self._compatible_methods = frozenset(
            name for name, names in names_by_method.items() if used.issubset(names)
        )

    def trace_problem(
        self,
        leaves: list[Array],
        template: PyTree,
        metadata: StateMetadata | None = None,
        objective: Objective | None = None,
    ) -> TracedProblem:
        """`metadata` is that of a state which the problem is to fit.

        `objective` is an earlier trace of the loss, for one that has no aux and reads nothing else.
        """
        layout = Layout.from_leaves(leaves) if metadata is None else metadata.layout
        constraints, frozen_l1_term = self._box_options.pack(leaves, template, layout)
        if jax.sharding.get_abstract_mesh().manual_axes:
            axes = self._find_option_axes(leaves, template, layout, constraints)
            leaves = sharding.mark_varying(leaves, axes)
        inputs, residual_function = (self._loss_fn, leaves, template, layout, self._args), None
        if objective is not None:
            aux_structure = jax.tree.structure(None)
        elif self._recipe is LEAST_SQUARES:
            objective, aux_structure, residual_function = trace_least_squares(
                *inputs, **self._loss_options
            )
        else:
            objective, aux_structure = trace_objective(
                *inputs, offset=frozen_l1_term, **self._loss_options
            )
        validate_collectives("the loss or its aux", objective.function, objective.varying_axes)
        leaves = sharding.mark_varying(leaves, objective.varying_axes)
        options, preconditioner = self.method_options, None
        if metadata is not None and options.memory is None:
            options = options._replace(memory=metadata.memory)
        if "max_matrix_bytes" in self._recipe.option_names:
            hint = "Use jqn.lbfgs or jqn.newton_cg, which need no matrix"
            limit = options.max_matrix_bytes
            validation.validate_matrix_size(
                "This method", layout.size, objective.dtype, limit, hint
            )
        if options.preconditioner is not None:
            preconditioner = trace_preconditioner(options.preconditioner, leaves, template, layout)
        context = MethodContext(
            options=options,
            layout=layout,
            loss_work=objective.work if metadata is None else 0,  # a state keeps its representation
            preconditioner=preconditioner,
            objective=objective,
            constraints=constraints,
        )
        method = self._iteration.build(context)
        if self._constraints or method.needs_hessian or starts_at_exact_step(self._search):
            function = add_rules_to_key(objective, objective.function)
            objective = dataclasses.replace(objective, function=function)
        max_steps, recorder = self._max_steps, None
        if max_steps is None:
            max_steps = np.int32(choose_max_steps(layout.size))
        if self._trace:
            records_params = self._trace == "params"
            recorder = TraceRecorder(row_count=int(max_steps) + 1, records_params=records_params)
            full_layout = frozen.get_full_layout(template, layout)  # rows have frozen leaves too
            recorder.validate_size(dataclasses.replace(objective, layout=full_layout))
        minimizer = Minimizer(
            objective=objective,
            method=method,
            search=self._search,
            max_steps=max_steps,
            max_evals=self._max_evals,
            tolerances=self._tolerances,
            constraints=constraints,
            recorder=recorder,
            damping=options.damping,
            restart_every=options.restart_every,
        )
        minimizer, rows = (
            self._adapt_minimizer(minimizer) if self._adapt_minimizer else minimizer,
            None,
        )
        if self._constraints:
            traced = trace_constraints(self._constraints, leaves, template, self._args)
            validate_collectives("a constraint", traced.function, objective.varying_axes)
            minimizer, rows = ConstrainedMinimizer.from_minimizer(minimizer, traced), traced.rows
        metadata = StateMetadata(
            method=self.method,
            memory=method.memory,
            layout=layout,
            template_structure=jax.tree.structure(template),
        )
        message_context = MessageContext(
            method=self.method,
            has_memory=method.memory is not None,
            is_float64=objective.precision.max_eps == float(jnp.finfo(jnp.float64).eps),
            accepts_bounds="bounds" in self._recipe.option_names,
            compatible_methods=self._compatible_methods,
        )
        return TracedProblem(
            minimizer=minimizer,
            aux_structure=aux_structure,
            metadata=metadata,
            message_context=message_context,
            residual_function=residual_function,
            rows=rows,
        )

    def _find_option_axes(
        self, leaves: list[Array], template: PyTree, layout: Layout, box: BoxConstraints | None
    ) -> frozenset[Any]:
        """The axes of a `shard_map` along which an option gives the devices different problems."""
        options, functions = self.method_options, []
        if self._constraints:
            traced = trace_constraints(self._constraints, leaves, template, self._args)
            functions.append(traced.function)
        if (preconditioner := options.preconditioner) is not None:
            functions.append(
                trace_preconditioner(preconditioner, leaves, template, layout).function
            )
        arrays = box, self._max_steps, self._max_evals, self._tolerances, options.restart_every
        outputs = (output for function in functions for output in function.program.output_types)
        return sharding.get_varying_axes(arrays).union(
            *(output.manual_axis_type.varying for output in outputs)
        )
