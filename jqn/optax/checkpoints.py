"""Restoring optimizer states from the nested dicts that Flax and Orbax store.

Those libraries store the field names of the state's records, so the names are a format. Whoever
changes one adds a migration here. On one device small leaves share a block, and on several each
leaf is a block, so a change of the device count permutes the components of every vector.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqn.numerics.layout import Layout
from jqn.numerics.trees import PyTree
from jqn.numerics.vectors import get_arithmetic_dtype
from jqn.optax.line_search import SearchMemory
from jqn.optax.secants import SecantState
from jqn.serialization import schema
from jqn.serialization.migration import Arrays, migrate_method_state

# The prefixes of names in version 1, which jqn 0.2.0 wrote, and in version 2.
_SECANT_NAMES = {"x.": "x.", "ascent.": "input_updates."}
_SEARCH_NAMES = {"rest.idle": "stagnation_count", "rest.stalls": "stall_count", "end.": "end_x."}
# The first entries of `stacked_statistics`. The first two of "rest.marks" follow them.
_STATISTICS_NAMES = ("scales.reach", "scales.steepest", "scales.highest", "scales.noise")
# Arrays that are the blocks of a vector, or of a history of vectors.
_BLOCK_NAME = re.compile(r"(.*\b(?:x|end_x|input_updates|hessian_diagonal|([sy])))\.\d+")
# The axes of a dense method's arrays that run over all components.
_COMPONENT_AXES = {"matrix": (0, 1), "preconditioned_gradient": (0,)}


def restore_state(stored: Any, like: PyTree) -> PyTree:
    """An optimizer's state from a checkpoint of any release of jqn, on any number of devices.

    >>> import flax.serialization, jax.numpy as jnp, jqn
    >>> optimizer, params = jqn.optax.lbfgs(), jnp.zeros(2)
    >>> checkpoint = flax.serialization.to_bytes(optimizer.init(params))
    >>> stored = flax.serialization.msgpack_restore(checkpoint)
    >>> state = jqn.optax.restore_state(stored, optimizer.init(params))

    Args:
        stored: The nested dict that Flax or Orbax restores when it is given no target.
        like: `optimizer.init(params)`, or any pytree that contains it. The result has its
            structure, dtypes and shardings.

    Raises:
        ValueError: The checkpoint belongs to another optimizer or to other parameters.
    """
    if isinstance(stored, str | bytes) or hasattr(stored, "__fspath__"):
        raise TypeError(
            f"stored must be a nested dict of arrays, not {type(stored).__name__}. Read the "
            "checkpoint with flax.serialization.msgpack_restore, or with Orbax and no target."
        )
    arrays = {_get_name(path): leaf for path, leaf in jax.tree.leaves_with_path(stored)}
    nodes, structure = jax.tree.flatten_with_path(like, is_leaf=_is_memory)
    expected = {_get_name(path): node for path, node in nodes}
    restored = []
    for name, node in expected.items():
        if _is_memory(node):
            # The search's `grad`, if there is one, shows which leaves are complex.
            grad_prefix = name.removesuffix("0.memory") + "2.grad."
            grad = [leaf for key, leaf in expected.items() if key.startswith(grad_prefix)]
            own = {key: np.asarray(a) for key, a in _pop_subtree(arrays, f"{name}.").items()}
            restored.append(_restore_memory(own, node, grad, f"{name}."))
        else:
            restored.append(_convert_leaf(arrays.pop(name, None), node, name))
    _validate_none_left(arrays, "")
    return jax.tree.unflatten(structure, restored)


def _restore_memory(arrays: Arrays, like: Any, grad: list[Any], prefix: str) -> Any:
    expected = schema.encode(like)
    secants_prefix = "secants." if isinstance(like, SearchMemory) else ""
    pending = _pop_subtree(arrays, "pending.")
    if f"{secants_prefix}ascent_norm" in arrays:
        try:
            arrays = _migrate_version_1(arrays, secants_prefix, expected)
        except KeyError as error:
            raise _make_mismatch_error(f"it lacks {prefix}…{error.args[0]}") from None
    stored_x, expected_x = (_get_blocks(a, f"{secants_prefix}x") for a in (arrays, expected))
    if stored_x and _get_shapes(stored_x) != _get_shapes(expected_x):
        arrays = _permute_components(
            arrays, expected, _find_permutation(stored_x, expected_x, grad)
        )
    # A search that was pending in another format restarts, from the all-zero state of `init`.
    no_search = _pop_subtree(dict(expected), "pending.")
    if {k: a.shape for k, a in pending.items()} != {k: a.shape for k, a in no_search.items()}:
        pending = {name: np.zeros(array.shape) for name, array in no_search.items()}
    arrays |= {f"pending.{name}": array for name, array in pending.items()}
    restored = {}
    for name, leaf in expected.items():
        array = arrays.pop(name, None)
        if array is not None and array.size == leaf.size and _BLOCK_NAME.fullmatch(name):
            array = array.reshape(leaf.shape)  # the rows of a history may be flat
        restored[name] = _convert_leaf(array, leaf, prefix + name)
    _validate_none_left(arrays, prefix)
    return schema.decode(restored, like)


def _migrate_version_1(arrays: Arrays, secants_prefix: str, expected: dict[str, Any]) -> Arrays:
    secants = _pop_subtree(arrays, secants_prefix)
    norm, curvature = secants["ascent_norm"], _pop_subtree(secants, "curvature.")
    gradient = _join_blocks(_get_blocks(secants, "ascent")) / (norm or 1)
    method = migrate_method_state(curvature, "bfgs" if "matrix" in curvature else "lbfgs")
    model_step = 0 * gradient  # unknown for L-BFGS, where only the multiplier of γ depends on it
    if "matrix" not in method:
        method["sg"] = _join_blocks(_get_blocks(method, "s"), is_history=True) @ gradient
    elif not method["is_empty"]:
        model_step = -method["matrix_scale"] * norm * method["preconditioned_gradient"]
    is_adaptive = f"{secants_prefix}method_state.initial_hessian.biggs_factor" in expected
    if is_adaptive and (diagonal := _pop_subtree(method, "initial_hessian.")):
        components = _join_blocks(_get_blocks(diagonal, "hessian_diagonal"))
        diagonal["isotropic_scale"] = np.median(components)
        method |= {f"initial_hessian.diagonal.{name}": array for name, array in diagonal.items()}
        for name in ("gamma_multiplier", "biggs_factor"):
            method[f"initial_hessian.{name}"] = np.ones(())
    secants = _rename(secants, _SECANT_NAMES) | {f"method_state.{k}": a for k, a in method.items()}
    secants["stacked_scalars"] = np.array(
        [norm, np.inf, norm * gradient @ model_step, abs(model_step).max()]
    )
    migrated = {secants_prefix + name: array for name, array in secants.items()}
    if secants_prefix:
        statistics = [*(arrays[name] for name in _STATISTICS_NAMES), *arrays["rest.marks"][:2]]
        migrated |= _rename(arrays, _SEARCH_NAMES) | {"stacked_statistics": np.array(statistics)}
    return migrated


def _find_permutation(stored: list[Any], expected: list[Any], grad: list[Any]) -> np.ndarray:
    """For each component of the expected vector, its index in the stored one."""
    per_leaf, grouped = (stored, expected) if len(stored) > len(expected) else (expected, stored)
    offsets = np.cumsum([0, *(block.size for block in per_leaf)])
    for leaves in _enumerate_leaf_types(per_leaf, grad):
        layout = Layout.from_leaves(leaves)
        if _get_shapes(jax.eval_shape(layout.pack, leaves)) != _get_shapes(grouped):
            continue
        indices = [  # a complex block has its real parts first
            np.arange(start, stop).reshape(2 if leaf.dtype.kind == "c" else 1, -1)
            for leaf, start, stop in zip(leaves, offsets, offsets[1:], strict=False)
        ]
        order = np.hstack([np.hstack([indices[i] for i in g]).ravel() for g in layout.groups])
        return order if per_leaf is stored else np.argsort(order)
    raise _make_mismatch_error(
        f"its parameters have blocks of shapes {_get_shapes(stored)}, not {_get_shapes(expected)}"
    )


def _enumerate_leaf_types(blocks: list[Any], grad: list[Any]) -> Iterator[list[Any]]:
    """A block with a leading axis of 2 may be a real leaf, or the two parts of a complex one."""
    device = jax.sharding.make_single_device_sharding(jax.local_devices()[0])

    def get_leaf_type(block: Any, is_complex: bool) -> Any:
        if is_complex and block.shape[:1] == (2,):
            dtype = np.result_type(block.dtype, np.complex64)
            return jax.ShapeDtypeStruct(block.shape[1:], dtype, sharding=device)
        return jax.ShapeDtypeStruct(block.shape, block.dtype, sharding=device)

    if len(grad) == len(blocks):
        yield [get_leaf_type(b, g.dtype.kind == "c") for b, g in zip(blocks, grad, strict=True)]
    else:
        yield from ([get_leaf_type(b, is_complex) for b in blocks] for is_complex in (False, True))


def _permute_components(arrays: Arrays, expected: dict[str, Any], order: np.ndarray) -> Arrays:
    permuted = {name: array for name, array in arrays.items() if not _BLOCK_NAME.fullmatch(name)}
    for name in permuted:
        for axis in _COMPONENT_AXES.get(name.rpartition(".")[2], ()):
            permuted[name] = permuted[name].take(order, axis)
    matches = filter(None, map(_BLOCK_NAME.fullmatch, arrays))
    for name, is_history in {match[1]: bool(match[2]) for match in matches}.items():
        joined = _join_blocks(_get_blocks(arrays, name), is_history)[..., order]
        sizes = [math.prod(block.shape[is_history:]) for block in _get_blocks(expected, name)]
        blocks = np.split(joined, np.cumsum(sizes[:-1], dtype=int), axis=-1)
        permuted |= {f"{name}.{index}": block for index, block in enumerate(blocks)}
    return permuted


def _convert_leaf(array: Any, like: Any, name: str) -> Any:
    if array is None:
        raise _make_mismatch_error(f"it lacks {name}")
    if np.shape(array) != np.shape(like):
        raise _make_mismatch_error(f"{name} has shape {np.shape(array)}, not {np.shape(like)}")
    if not hasattr(like, "dtype") or jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return array
    array, sharding = np.asarray(array).astype(like.dtype), getattr(like, "sharding", None)
    is_placed = sharding is not None and getattr(like, "committed", True)
    return jax.device_put(array, sharding) if is_placed else jnp.asarray(array)


def _validate_none_left(arrays: Arrays, prefix: str) -> None:
    if arrays:
        raise _make_mismatch_error(f"it has {prefix}{next(iter(arrays))}, which `like` lacks")


def _make_mismatch_error(reason: str) -> ValueError:
    return ValueError(
        f"The stored state does not match `like`: {reason}. Pass the part of the checkpoint that "
        "holds the state, and like=optimizer.init(params) for the same optimizer and parameters."
    )


def _is_memory(node: Any) -> bool:
    return isinstance(node, SearchMemory | SecantState)


def _get_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _get_shapes(blocks: Sequence[Any]) -> list[tuple[int, ...]]:
    return [block.shape for block in blocks]


def _get_blocks(arrays: dict[str, Any], name: str) -> list[Any]:
    block_count = sum(key.rpartition(".")[0] == name for key in arrays)
    return [arrays[f"{name}.{index}"] for index in range(block_count)]


def _join_blocks(blocks: list[np.ndarray], is_history: bool = False) -> np.ndarray:
    dtype = get_arithmetic_dtype(*(block.dtype for block in blocks))
    return np.hstack([b.reshape(*b.shape[:is_history], -1).astype(dtype) for b in blocks])


def _pop_subtree(arrays: dict[str, Any], prefix: str) -> dict[str, Any]:
    names = [name for name in arrays if name.startswith(prefix)]
    return {name.removeprefix(prefix): arrays.pop(name) for name in names}


def _rename(arrays: Arrays, prefixes: dict[str, str]) -> Arrays:
    return {
        new + suffix: array
        for old, new in prefixes.items()
        for suffix, array in _pop_subtree(arrays, old).items()
    }
