"""For each primitive, how to compute some rows of its result from some rows of its operands."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array, lax
from jax.extend.core import JaxprEqn

from jqn.tracing.jaxprs import bind_equation, get_shape

# A leading axis up to this size indexes the components of the data, not its rows.
_MAX_COMPONENT_COUNT = 4

_ELEMENTWISE_NAMES = """
abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor
ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg
not one_minus_square or polygamma pow real rem round rsqrt select_n sign sin sinh sqrt square
stop_gradient sub tan tanh xor
"""


class Window(NamedTuple):
    """Row i is the `stride` indices from `offset + i * stride` along `axis`."""

    axis: int
    offset: int
    stride: int


class RowRule(NamedTuple):
    windows: list[Window | None]  # for each operand; None is the whole operand
    # From the operands' rows and the shape of the result's rows to those rows.
    apply: Callable[[list[Any], tuple[int, ...]], Array]
    operands: list[Any] | None = None  # if it needs only some


class Split(NamedTuple):
    """The rows before this one and the others need different rules."""

    row: int


class Regroup(NamedTuple):
    """A rule needs rows that are this many times as wide."""

    factor: int


class RowRequest(NamedTuple):
    equation: JaxprEqn
    result_index: int
    window: Window
    row_count: int


type Outcome = RowRule | Split | Regroup | None


def find_rule(request: RowRequest) -> Outcome:
    """None if the rows cannot be computed apart."""
    rule = _RULES.get(request.equation.primitive.name)
    return None if rule is None else rule(request)


def _bind_with(request: RowRequest, *axes: int | None, **params: Any) -> RowRule:
    """The same primitive, where the rows are along these `axes` of the operands.

    Each of `params` is a function from the result's shape to a new value of that parameter.
    """
    equation = request.equation

    def apply(operands: list[Any], shape: tuple[int, ...]) -> Array:
        replaced = equation.params | {name: get(shape) for name, get in params.items()}
        return bind_equation(equation.replace(params=replaced), operands)[request.result_index]

    return RowRule([None if a is None else request.window._replace(axis=a) for a in axes], apply)


def _slice_elementwise(request: RowRequest) -> Outcome:
    axis = request.window.axis
    size = get_shape(request.equation.outvars[0])[axis]
    shapes = map(get_shape, request.equation.invars)
    return _bind_with(request, *(axis if s and s[axis] == size else None for s in shapes))


def _slice_barrier(request: RowRequest) -> Outcome:
    return _slice_elementwise(request) if len(request.equation.invars) == 1 else None


def _slice_broadcast(request: RowRequest) -> Outcome:
    params, axis = request.equation.params, request.window.axis
    pairs = zip(params["broadcast_dimensions"], get_shape(request.equation.invars[0]), strict=True)
    source = next(
        (i for i, pair in enumerate(pairs) if pair == (axis, params["shape"][axis])), None
    )
    return _bind_with(request, source, shape=tuple)


def _slice_reduction(request: RowRequest) -> Outcome:
    params, rank = request.equation.params, len(get_shape(request.equation.invars[0]))
    removed = params["axes"] if "axes" in params else params["dimensions"]
    return _bind_with(request, [a for a in range(rank) if a not in removed][request.window.axis])


def _slice_transpose(request: RowRequest) -> Outcome:
    return _bind_with(request, request.equation.params["permutation"][request.window.axis])


def _slice_product(request: RowRequest) -> Outcome:
    contracted, batch = request.equation.params["dimension_numbers"]
    left, right = (
        [a for a in range(len(get_shape(operand))) if a not in (*contracted[side], *batch[side])]
        for side, operand in enumerate(request.equation.invars)
    )
    sources = [*zip(*batch, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    return _bind_with(request, *sources[request.window.axis])


def _slice_slice(request: RowRequest) -> Outcome:
    params, window = request.equation.params, request.window
    starts, limits, strides = params["start_indices"], params["limit_indices"], params["strides"]
    axis = window.axis
    if strides is not None and strides[axis] != 1:
        return None
    rule = _bind_with(
        request,
        axis,
        start_indices=lambda _: (*starts[:axis], 0, *starts[axis + 1 :]),
        limit_indices=lambda shape: (*limits[:axis], shape[axis], *limits[axis + 1 :]),
    )
    return rule._replace(windows=[window._replace(offset=window.offset + starts[axis])])


def _slice_split(request: RowRequest) -> Outcome:
    params, window = request.equation.params, request.window
    if params["axis"] != window.axis:
        return _bind_with(request, window.axis)
    offset = window.offset + int(sum(params["sizes"][: request.result_index]))
    return RowRule([window._replace(offset=offset)], lambda operands, _: operands[0])


def _slice_pad(request: RowRequest) -> Outcome:
    axis = request.window.axis
    is_padded = any(request.equation.params["padding_config"][axis])
    return None if is_padded else _bind_with(request, axis, None)


def _slice_stack(request: RowRequest) -> Outcome:
    axis, new_axis = request.window.axis, request.equation.params["axis"]
    source = axis - (axis > new_axis)
    return (
        None if axis == new_axis else _bind_with(request, *[source] * len(request.equation.invars))
    )


def _slice_unstack(request: RowRequest) -> Outcome:
    axis = request.window.axis
    return _bind_with(request, axis + (axis >= request.equation.params["axis"]))


def _slice_concatenation(request: RowRequest) -> Outcome:
    equation, window = request.equation, request.window
    if equation.params["dimension"] != window.axis:
        return _bind_with(request, *[window.axis] * len(equation.invars))
    offset = window.offset
    for operand in equation.invars:
        size = get_shape(operand)[window.axis]
        if offset < size:
            break
        offset -= size
    if offset + request.row_count * window.stride > size:
        return _split_at(size - offset, window.stride)
    return RowRule([window._replace(offset=offset)], lambda operands, _: operands[0], [operand])


def _slice_reshape(request: RowRequest) -> Outcome:
    equation, (axis, offset, stride) = request.equation, request.window
    source, target = get_shape(equation.invars[0]), get_shape(equation.outvars[0])
    outer, inner = math.prod(target[:axis]), math.prod(target[axis + 1 :])
    axes = [a for a in range(len(source)) if math.prod(source[:a]) == outer]
    if len(target) == 1:
        axes += [a for a, size in enumerate(source) if size > _MAX_COMPONENT_COUNT][:1]
    if not axes or equation.params["dimensions"] is not None:
        return None
    # In elements of the flattened array. A slab is all the rows of one component.
    width, slab = math.prod(source[axes[-1] + 1 :]), math.prod(source[axes[-1] :])
    (component, offset), stride = divmod(offset * inner, slab), stride * inner
    if offset + request.row_count * stride > slab:
        return _split_at(slab - offset, stride)
    factor = width // math.gcd(width, stride)
    if offset % width or request.row_count % factor:
        return None
    if factor > 1:
        return Regroup(factor)

    def apply(operands: list[Any], shape: tuple[int, ...]) -> Array:
        components = operands[0].reshape(-1, math.prod(shape))
        return lax.index_in_dim(components, component).reshape(shape)

    return RowRule([Window(axes[-1], offset // width, stride // width)], apply)


def _split_at(index: int, stride: int) -> Split | None:
    return None if index % stride else Split(index // stride)


_RULES: dict[str, Callable[[RowRequest], Outcome]] = {
    **dict.fromkeys(_ELEMENTWISE_NAMES.split(), _slice_elementwise),
    **dict.fromkeys(
        ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "squeeze"), _slice_reduction
    ),
    "broadcast_in_dim": _slice_broadcast,
    "concatenate": _slice_concatenation,
    "dot_general": _slice_product,
    "optimization_barrier": _slice_barrier,
    "pad": _slice_pad,
    "reshape": _slice_reshape,
    "slice": _slice_slice,
    "split": _slice_split,
    "stack": _slice_stack,
    "transpose": _slice_transpose,
    "unstack": _slice_unstack,
}
