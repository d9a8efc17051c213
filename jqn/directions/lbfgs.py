"""Limited-memory BFGS (Nocedal and Wright, Algorithm 7.4), with the two-loop recursion in blocks.

With the m pairs as the rows of S and Y, and R the upper triangle of SYᵀ in order of age:

    α = R⁻¹Sg        r = H₀(g − αY)        δ = R⁻ᵀ(diag(R) α − Yr)        Hg = r + δS

That is four products with the history, and two triangular solves in m unknowns. A CPU substitutes
in a scan, since a LAPACK call would keep XLA from compiling a small solve to one kernel. An
accelerator would launch kernels for each pair, so it calls its triangular solver.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.directions.adaptive_scaling import AdaptiveScaling
from jqn.directions.conjugacy import NormalizedPair, conjugate_pair
from jqn.directions.history import combine_rows, multiply_rows
from jqn.directions.initial_hessian import InitialHessian, SecantPair
from jqn.directions.protocol import DirectionMethod
from jqn.line_search.setup import SearchDirection
from jqn.line_search.step_info import StepInfo
from jqn.numerics import sharding, vectors
from jqn.numerics.scalars import invert_norm, where
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point

# From this size on, a step is bound by memory traffic, so the history is stored in float32. That
# only perturbs the model: x, g and the slopes keep their precision.
_FLOAT32_HISTORY_SIZE = 2**12
# The whole model preconditions a solve if an evaluation costs this many passes over the history.
_MIN_WORK_PER_HISTORY_ELEMENT = 10


def choose_memory(size: int, loss_work: int) -> int:
    """As many pairs as cost little beside the loss, and no more than `size` variables can use.

    `loss_work` counts the array elements that an evaluation touches. The benchmark suite
    `defaults` measures the thresholds.
    """
    work_per_variable = loss_work / size
    if work_per_variable >= 300 and size <= 30_000:
        memory = 60
    elif work_per_variable >= (50 if size <= 256 else 100) and size < 10**6:
        memory = 20
    else:
        memory = 10
    # With more pairs than variables, conjugate ones solve a quadratic of any condition in about n
    # steps. That is worth its cost for a few variables, or beside a loss that couples them all.
    if size <= 16 or (size <= 128 and work_per_variable >= 2 * size):
        memory = max(memory, size + 4)
    return min(memory, 2 * size + 2)


class LbfgsState(NamedTuple):
    """Ring buffers of normalized pairs. Every array is indexed by slot, not by age."""

    s: Vector
    y: Vector
    sy: Array  # sy[j, i] = sᵢᵀyⱼ, meaningful where pair i is older than pair j
    rho: Array  # 1 / sᵀy, or zero for a slot that is empty or skipped
    norm_ratio: Array
    sg: Array  # Sg, for the gradient divided by its norm
    pair_count: Array  # the next pair goes into slot `pair_count % memory`
    initial_hessian: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Lbfgs(DirectionMethod):
    memory: int = dataclasses.field(metadata={"static": True})
    initial_hessian: InitialHessian
    conjugates_pairs: bool = dataclasses.field(default=False, metadata={"static": True})
    # XLA copies a history of higher rank at each step, but flattening would undo a sharding.
    flattens_rows: bool = dataclasses.field(default=True, metadata={"static": True})
    allows_float32_history: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def restarts_on_drift(self) -> bool:
        """Whoever names an initial matrix gets the published algorithm."""
        return isinstance(self.initial_hessian, AdaptiveScaling)

    def init(self, point: Point) -> LbfgsState:
        dtype, memory = point.value.dtype, self.memory
        like = self.cast_to_history_dtype(point.grad)
        row = tuple(block.ravel() for block in like) if self.flattens_rows else like
        rows = tuple(sharding.make_zero_rows(memory, block) for block in row)
        zeros = jnp.zeros(memory, dtype)
        return LbfgsState(
            s=rows,
            y=rows,
            sy=jnp.zeros((memory, memory), dtype),
            rho=zeros,
            norm_ratio=zeros,
            sg=zeros,
            pair_count=jnp.zeros((), jnp.uint32),
            initial_hessian=self.initial_hessian.init(like, jnp.ones((), dtype)),
        )

    def update(self, state: LbfgsState, step: StepInfo) -> LbfgsState:
        return self.update_where(None, state, step)

    def update_where(self, mask: Array | None, state: LbfgsState, step: StepInfo) -> LbfgsState:
        """The history is written in place, so it must stay out of every `select`."""
        initial_hessian, new_sy = self.initial_hessian.update_from_step(state.initial_hessian, step)
        secant, is_admitted = SecantPair.from_step(step), new_sy != 0
        pair = NormalizedPair(
            s=vectors.scale(secant.s_scale, secant.s),
            y=secant.y,
            rho=where(is_admitted, 1 / new_sy, 0),
            norm_ratio=where(is_admitted, secant.norm_ratio, 0),
        )
        slot, newest = _get_slot(state, 0), _get_slot(state, self.memory - 1)
        masked_slot = slot if mask is None else where(mask, slot, self.memory)
        norm_ratio = state.norm_ratio
        if self.conjugates_pairs:
            pair, last_norm_ratio, y_weight = conjugate_pair(pair, _read_pair(state, newest, pair))
            norm_ratio = _select_row(norm_ratio, newest, last_norm_ratio)
            if mask is not None:  # XLA would fuse the reads into the writes, and copy the history
                pair = lax.optimization_barrier(pair)

        def write_slot(rows: Array, row: Array) -> Array:
            row = row.reshape(rows.shape[1:])
            if mask is None:
                return _write_row(rows, slot, row)
            return rows.at[masked_slot].set(row, mode="drop", wrap_negative_indices=False)

        s = vectors.map_blocks(write_slot, state.s, pair.s)
        sg = multiply_rows(s, _normalize_gradient(state, step.current)).astype(state.sg.dtype)
        sy = step.compute_product_with_y(state.sg, sg, functools.partial(multiply_rows, s))
        if self.conjugates_pairs:
            with_newest = where(y_weight != 0, 0, _read_row(sy, newest))
            sy = _select_row(sy - y_weight * _read_row(state.sy, newest), newest, with_newest)
        without_history = state._replace(s=(), y=(), sy=())  # type: ignore[arg-type]
        updated = without_history._replace(
            rho=where(step.should_reset, 0, _select_row(state.rho, slot, pair.rho)),
            norm_ratio=_select_row(norm_ratio, slot, pair.norm_ratio),
            sg=sg,
            pair_count=where(is_admitted, state.pair_count + 1, state.pair_count),
            initial_hessian=initial_hessian,
        )
        if mask is None:
            sy = _write_row(state.sy, slot, sy)
        else:  # XLA would fuse this write into the gather that reads it, and then copy the matrix
            sy = lax.optimization_barrier(_select_row(state.sy, masked_slot, sy))
        return vectors.select(mask, updated, without_history)._replace(
            s=s, y=vectors.map_blocks(write_slot, state.y, pair.y), sy=sy
        )

    def compute_direction(
        self, state: LbfgsState, point: Point, objective: Objective | None
    ) -> tuple[LbfgsState, SearchDirection]:
        norm_ratio = state.norm_ratio
        if (factor := self.initial_hessian.get_biggs_factor(state.initial_hessian)) is not None:
            newest = _get_slot(state, self.memory - 1)
            norm_ratio = _select_row(norm_ratio, newest, factor * _read_row(norm_ratio, newest))
        gamma, vector = self._run_two_loop_recursion(
            state._replace(norm_ratio=norm_ratio), _normalize_gradient(state, point)
        )
        return state, SearchDirection(
            vector=vector, step_size=gamma * point.grad_norm, is_steepest_descent=~state.rho.any()
        )

    def apply_inverse_hessian(self, state: LbfgsState, vector: Vector) -> tuple[Array, Vector]:
        negated = vectors.cast(tuple(map(lax.neg, vector)), like=state.s)
        sg = multiply_rows(state.s, negated).astype(state.sg.dtype)
        gamma, product = self._run_two_loop_recursion(state._replace(sg=sg), negated)
        return gamma, vectors.cast(product, like=vector)

    def precondition(self, state: LbfgsState, vector: Vector, work: int) -> tuple[Array, Vector]:
        if work >= _MIN_WORK_PER_HISTORY_ELEMENT * self.memory * vectors.get_size(vector):
            return self.apply_inverse_hessian(state, vector)
        narrowed = vectors.cast(vector, like=state.s)
        gamma, product = self.initial_hessian.apply(state.initial_hessian, narrowed)
        return gamma, vectors.cast(product, like=vector)

    def warm_start(self, previous_state: LbfgsState, point: Point) -> LbfgsState:
        sg = multiply_rows(previous_state.s, _normalize_gradient(previous_state, point))
        return previous_state._replace(sg=sg.astype(previous_state.sg.dtype))

    def cast_to_history_dtype(self, vector: Vector) -> Vector:
        if self.allows_float32_history and vectors.get_size(vector) >= _FLOAT32_HISTORY_SIZE:
            return tuple(block.astype(np.float32) for block in vector)
        return vector

    def get_history(self, state: LbfgsState) -> tuple[Vector, Vector, Array]:
        return state.s, state.y, state.sy

    def with_memory(self, memory: int) -> Lbfgs:
        return dataclasses.replace(self, memory=memory)

    def truncate_state(self, state: LbfgsState) -> LbfgsState:
        memory = self.memory
        return state._replace(
            s=tuple(rows[:memory] for rows in state.s),
            y=tuple(rows[:memory] for rows in state.y),
            sy=state.sy[:memory, :memory],
            rho=state.rho[:memory],
            norm_ratio=state.norm_ratio[:memory],
            sg=state.sg[:memory],
        )

    def get_pair_count(self, state: LbfgsState) -> Array:
        return state.pair_count

    def _run_two_loop_recursion(self, state: LbfgsState, g: Vector) -> tuple[Array, Vector]:
        """−Hg, as a factor and a vector, for the g that `state.sg` belongs to."""
        slots = _get_slot(state, lax.iota(jnp.uint32, self.memory))
        coefficients = state._replace(s=(), y=(), initial_hessian=None)
        alpha = lax.platform_dependent(
            coefficients, slots, cpu=_run_first_loop, default=_solve_first_system
        )
        q = vectors.subtract(g, combine_rows(alpha, state.y, g))
        gamma, r = self.initial_hessian.apply(state.initial_hessian, q)
        r = vectors.materialize(r)
        yr = multiply_rows(state.y, r).astype(alpha.dtype)
        operands = coefficients, slots, alpha * (state.norm_ratio / gamma), yr
        delta = lax.platform_dependent(
            *operands, cpu=_run_second_loop, default=_solve_second_system
        )
        return gamma, vectors.materialize(vectors.subtract(combine_rows(-delta, state.s, g), r))


def _run_first_loop(state: LbfgsState, slots: Array) -> Array:
    """Newest to oldest: αᵢ = ρᵢ sᵢᵀq, and q −= αᵢyᵢ as it shows in Sq."""

    def visit_pair(carry: tuple[Array, Array], slot: Array) -> tuple[Array, Array]:
        alphas, sq = carry
        alpha = _read_row(state.rho, slot) * _read_row(sq, slot)
        return _write_row(alphas, slot, alpha), sq - alpha * _read_row(state.sy, slot)

    return _scan_pairs(visit_pair, (jnp.zeros_like(state.sg), state.sg), state.rho, slots[::-1])[0]


def _run_second_loop(state: LbfgsState, slots: Array, alpha: Array, yr: Array) -> Array:
    """Oldest to newest: δᵢ = αᵢ − ρᵢ yᵢᵀ(r + δS)."""

    def visit_pair(deltas: Array, slot: Array) -> Array:
        y_dot = _read_row(yr, slot) + (_read_row(state.sy, slot) * deltas).sum()
        delta = _read_row(alpha, slot) - _read_row(state.rho, slot) * y_dot
        return _write_row(deltas, slot, delta)

    return _scan_pairs(visit_pair, jnp.zeros_like(alpha), state.rho, slots)


def _scan_pairs[Carry](
    visit_pair: Callable[[Carry, Array], Carry], carry: Carry, rho: Array, slots: Array
) -> Carry:
    """Skips the empty slots, which are most of a long history for most of a short solve."""

    def visit_slot(carry: Carry, slot: Array) -> tuple[Carry, None]:
        is_filled = _read_row(rho, slot) != 0
        return lax.cond(is_filled, visit_pair, lambda carry, _: carry, carry, slot), None

    return lax.scan(visit_slot, carry, slots)[0]


def _solve_first_system(state: LbfgsState, slots: Array) -> Array:
    return state.rho * _solve_triangular(state, slots, state.sg, transpose=True)


def _solve_second_system(state: LbfgsState, slots: Array, alpha: Array, yr: Array) -> Array:
    return _solve_triangular(state, slots, alpha - state.rho * yr, transpose=False)


def _solve_triangular(state: LbfgsState, slots: Array, rhs: Array, transpose: bool) -> Array:
    """Solves with I + diag(ρ) T or its transpose. T is the strict lower triangle of `sy` by age."""
    matrix, size = (state.rho[:, None] * state.sy)[slots[:, None], slots], slots.size
    # The transposed system, since the library's matrices are column-major.
    solution = lax.linalg.triangular_solve(
        matrix.T, rhs[slots, None], left_side=True, transpose_a=not transpose, unit_diagonal=True
    )
    return solution[lax.rem(lax.iota(slots.dtype, size) + size - slots[0], np.uint32(size)), 0]


def _get_slot(state: LbfgsState, age_rank: Any) -> Array:
    """The slot of the pair that has `age_rank` older ones."""
    return lax.rem(state.pair_count + age_rank, np.uint32(state.rho.size))


def _read_pair(state: LbfgsState, slot: Array, like: NormalizedPair) -> NormalizedPair:
    rows = NormalizedPair(s=state.s, y=state.y, rho=state.rho, norm_ratio=state.norm_ratio)
    return jax.tree.map(lambda rows, row: _read_row(rows, slot).reshape(row.shape), rows, like)


def _read_row(array: Array, slot: Array) -> Array:
    return lax.dynamic_index_in_dim(array, slot, keepdims=False)


def _write_row(array: Array, slot: Array, row: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, row, slot, axis=0)


def _select_row(array: Array, slot: Array, row: Array) -> Array:
    """`_write_row` for a small array. It fuses, and under `vmap` it is no scatter."""
    is_slot = lax.broadcasted_iota(slot.dtype, array.shape, 0) == slot
    return where(is_slot, lax.broadcast(row, array.shape[:1]), array)


def _normalize_gradient(state: LbfgsState, point: Point) -> Vector:
    return vectors.cast(vectors.scale(invert_norm(point.grad_norm), point.grad), like=state.s)
