"""Validating that the arrays of a state fit the solve that is to use them."""

from collections.abc import Mapping

import jax
from jax import Array

from jqn.minimizer.state import MinimizerState
from jqn.numerics.trees import PyTree
from jqn.serialization import schema, storage
from jqn.serialization.storage import StateMetadata

_DROP_HINT = "or leave out state= to start with no curvature"


def validate_method(metadata: StateMetadata, method: str, memory: int | None) -> None:
    if metadata.method != method:
        raise ValueError(
            f"The state is from {metadata.method}, and {method} cannot use its curvature. Resume "
            f"with jqn.{metadata.method}, {_DROP_HINT}."
        )
    if memory is not None and memory != metadata.memory:
        stored = "a dense matrix" if metadata.memory is None else f"memory={metadata.memory}"
        raise ValueError(
            f"The state has {stored}, not memory={memory}. Leave out memory to keep the state's, "
            f"{_DROP_HINT}."
        )


def validate_params(metadata: StateMetadata, leaves: list[Array], template: PyTree) -> None:
    is_same_structure = jax.tree.structure(template) == metadata.template_structure
    if not is_same_structure and (paths := storage.format_paths(template)) != metadata.paths:
        raise ValueError(
            "The state is for params of another structure: "
            f"{storage.describe_difference(metadata.paths, paths)}. Pass params like state.params, "
            f"{_DROP_HINT}."
        )
    for index, (leaf, like) in enumerate(
        zip(leaves, metadata.layout.get_leaf_types(), strict=True)
    ):
        for attribute, note in (("shape", ""), ("dtype", " (with x64 set as it was then)")):
            actual, expected = getattr(leaf, attribute), getattr(like, attribute)
            if actual != expected:
                raise ValueError(
                    f"params{metadata.paths[index]} has {attribute} {actual}, and the state is for "
                    f"{attribute} {expected}. Pass params like state.params{note}, {_DROP_HINT}."
                )


def validate_constraints(arrays: Mapping[str, Array], row_count: int) -> None:
    multipliers = arrays.get("method.multipliers")
    if (stored_count := 0 if multipliers is None else multipliers.size) != row_count:
        raise ValueError(
            f"The state is for constraints with {stored_count} elements, and this call has "
            f"{row_count}. Pass constraints of the same shapes, {_DROP_HINT}."
        )


def decode_for_warm_start(arrays: Mapping[str, Array], like: MinimizerState) -> MinimizerState:
    """What a new solve needs of a state. Its aux, bounds and trace may have been others."""
    like = like._replace(point=like.point._replace(aux=[], loss_grad=()), trace=None)
    return _decode(arrays, like, f"Give the same scaling and preconditioner as then, {_DROP_HINT}")


def decode_for_step(arrays: Mapping[str, Array], like: MinimizerState) -> MinimizerState:
    hint = "Step it with its own solver, or use jqn.solver(..., state=state).init(state.params)"
    return _decode(arrays, like, hint)


def _decode(arrays: Mapping[str, Array], like: MinimizerState, hint: str) -> MinimizerState:
    for name, expected in schema.encode(like).items():
        array = arrays.get(name)
        if array is None:
            raise ValueError(f"The state was made with other options: it lacks {name!r}. {hint}.")
        if array.shape != expected.shape:
            raise ValueError(
                f"The state does not fit: {name!r} has shape {array.shape}, not {expected.shape}. "
                f"If it was restored into a template, that must be of the same problem. {hint}."
            )
        if array.dtype != expected.dtype:
            raise ValueError(
                f"The state does not fit: {name!r} has dtype {array.dtype}, not {expected.dtype}. "
                f"Use the same setting of x64 and the same dtype of the loss as then, {_DROP_HINT}."
            )
    return schema.decode(arrays, like)
