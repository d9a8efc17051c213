"""Validating and packing the options `bounds` and `l1`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import keystr

from jqn.numerics import sharding, trees, vectors
from jqn.numerics.layout import Layout
from jqn.numerics.trees import PyTree
from jqn.problem import prefixes
from jqn.problem.box import Box, BoxConstraints

_FORM_HINT = (
    "Give bounds=(lower, upper), where each is None, a number, an array, or a tree like params."
)


class BoxOptions(NamedTuple):
    """Each is a prefix of the parameters' tree."""

    lower: PyTree
    upper: PyTree
    l1: PyTree

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> BoxOptions:
        bounds = options.get("bounds")
        bounds = (None, None) if bounds is None else bounds
        is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
        if not is_pair or (
            isinstance(bounds, list) and any(isinstance(b, tuple | list) for b in bounds)
        ):
            raise TypeError(
                f"bounds is not a pair of limits, nor is a pair for each entry. {_FORM_HINT}"
            )
        return cls(lower=bounds[0], upper=bounds[1], l1=options.get("l1"))

    def pack(
        self, leaves: list[Array], template: PyTree, layout: Layout
    ) -> tuple[BoxConstraints | None, Array | None]:
        """The constraints on the variables, and the L1 term of the frozen elements."""
        if all(tree is None for tree in self):
            return None, None
        columns = [
            prefixes.broadcast_prefix(name, tree, template, "" if name == "l1" else _FORM_HINT)
            for name, tree in zip(_NAMES, self, strict=True)
        ]
        boxes, frozen_terms, variables = [], [], iter(leaves)
        placeholders = trees.get_placeholders(template).items()
        for (path, node), *values in zip(placeholders, *columns, strict=True):
            leaf = next(variables) if node.has_variable else node.start
            box = _validate_box(f"params{keystr(path)}", leaf, values)
            if node.start is not None and box.l1 is not None:
                terms = box.compute_l1_terms(node.start)
                frozen_terms.append(terms.sum(where=node.mask))
            if node.has_variable:
                boxes.append(box if node.mask is None else _fix_frozen(box, node.mask))
        constraints = None
        if jax.tree.leaves(boxes):
            constraints = _pack_boxes(layout, boxes, lax.stop_gradient(leaves))
        return constraints, functools.reduce(jnp.add, frozen_terms) if frozen_terms else None


_NAMES = ("The lower bound", "The upper bound", "l1")
_DEFAULTS = (-np.inf, np.inf, 0.0)


def _fix_frozen(box: Box, mask: Array) -> Box:
    """A frozen element has no bounds, and its variable stays at zero."""
    return jax.tree.map(lambda value: jnp.where(mask, 0, value), box)


def _validate_box(leaf_name: str, leaf: Array, values: Sequence[Any]) -> Box:
    validate = functools.partial(_validate_array, leaf_name, leaf)
    box = Box(*map(validate, _NAMES, values, strict=True))
    for error_message, is_invalid in _find_errors(box, np, _is_concrete):
        if is_invalid:
            raise ValueError(error_message.format(leaf_name))
    return box


def _validate_array(leaf_name: str, leaf: Array, name: str, value: Any) -> Any:
    if value is None:
        return None
    is_array = isinstance(value, int | float | np.number | np.ndarray | Array)
    if not is_array or not jnp.isdtype(
        jnp.result_type(value), ("bool", "integral", "real floating")
    ):
        raise TypeError(f"{name} for {leaf_name} must be a real number or array, not {value!r}.")
    if leaf.dtype.kind == "c":
        raise TypeError(
            f"{name} cannot apply to {leaf_name}, which is complex. Give None for it, or optimize "
            "its real and imaginary parts."
        )
    prefixes.validate_shape(name, value, leaf_name, leaf.shape)
    return float(value) if isinstance(value, int) else trees.snapshot_array(value)


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, Array) or sharding.is_readable(value)


def _find_errors(box: Box, xp: Any, is_known: Callable[[Any], bool]) -> list[tuple[str, Any]]:
    """Each error message, and whether it applies, computed with the array module `xp`."""
    lower, upper, l1 = (
        xp.asarray(value if value is not None and is_known(value) else default)
        for value, default in zip(box, _DEFAULTS, strict=True)
    )
    conditions = {
        "The lower bound for {} is NaN or +inf. For no bound give None or -inf.": lower < np.inf,
        "The upper bound for {} is NaN or -inf. For no bound give None or inf.": upper > -np.inf,
        "The bounds for {} cross. Give (lower, upper), with lower <= upper.": lower <= upper,
        "l1 for {} must be finite and at least 0.": (l1 >= 0) & (l1 < np.inf),
    }
    return [(error_message, ~holds.all()) for error_message, holds in conditions.items()]


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)  # the leaves bring their devices
@sharding.with_argument_mesh
def _pack_boxes(layout: Layout, boxes: list[Box], leaves: list[Array]) -> BoxConstraints:
    def pack_field(group: Sequence[int], field: int) -> Array | None:
        if all(boxes[index][field] is None for index in group):
            return None
        pieces = []
        for index in group:
            value, leaf = boxes[index][field], leaves[index]
            value = jnp.asarray(_DEFAULTS[field] if value is None else value)
            if Box._fields[field] == "l1":
                leaf = vectors.promote_block(leaf)
                value = value.astype(leaf.dtype)
            else:
                value = _round_inward(value, leaf.dtype, -_DEFAULTS[field])
            if len(group) == 1:
                return value + jnp.zeros_like(leaf) if value.ndim else value
            pieces.append(jnp.broadcast_to(value, leaf.shape).ravel())
        return jnp.concatenate(pieces)

    def pack_box(group: Sequence[int]) -> Box:
        lower, upper, l1 = (pack_field(group, field) for field in range(3))
        if lower is not None and upper is not None:
            lower = jnp.where(lower > upper, upper, lower)  # equal bounds that rounding has crossed
        return Box(lower, upper, l1)

    errors = [error for box in boxes for _, error in _find_errors(box, jnp, lambda _: True)]
    packed = tuple(map(pack_box, layout.groups))
    width = functools.reduce(jnp.maximum, map(_compute_max_width, lax.stop_gradient(packed)))
    return BoxConstraints(
        boxes=packed, max_width=width, is_valid=~functools.reduce(jnp.logical_or, errors)
    )


def _compute_max_width(box: Box) -> Array:
    if box.lower is None or box.upper is None:
        return jnp.float32(np.inf)
    return jnp.max(vectors.promote_block(box.upper) - vectors.promote_block(box.lower), initial=0)


def _round_inward(bound: Array, dtype: np.dtype, inward: float) -> Array:
    """A Python number rounds as it would in the loss. A more precise array is never exceeded."""
    rounded = bound.astype(dtype)
    if jnp.result_type(bound, rounded) == dtype:
        return rounded
    constant = lax.stop_gradient(rounded)
    is_outside = (constant < bound) if inward > 0 else (constant > bound)
    step = jnp.nextafter(constant, jnp.full_like(constant, inward)) - constant
    return rounded + jnp.where(is_outside & jnp.isfinite(constant), step, 0)
